"""Tensor parallelism: one process for each share of the model, on transformers' own plan.

Rank 0 is the engine. It starts the others and sends them each batch, and they do nothing but run
it. Ranks that fall out of step would wait for each other for ever, so any failure ends them all.
"""

import os
import tempfile
import threading
from dataclasses import replace
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoConfig
from transformers.distributed.configuration_utils import DistributedConfig

from scaffold.core.base.channel import Channel
from scaffold.core.base.child import Child
from scaffold.core.base.errors import ConfigError, WorkerError, describe
from scaffold.workers.engine.build import Builder
from scaffold.workers.engine.engine import Engine
from scaffold.workers.engine.loading import load_model
from scaffold.workers.engine.messages import Update
from scaffold.workers.engine.model.weights import load_weights
from scaffold.workers.engine.options import Options
from scaffold.workers.engine.scheduling.batch import Batch
from scaffold.workers.engine.scheduling.batcher import Batcher
from scaffold.workers.engine.scheduling.sequence import Runner
from scaffold.workers.shared.devices import pick_device
from scaffold.workers.shared.pretrained import Loaded, from_pretrained, whereabouts


def lead(options: Options, parent: Channel) -> Engine:
    _check_split(options)
    followers = [Child(f"{__name__}:follow") for _ in range(1, options.tensor_parallel)]
    # A file, since torch's TCP store listens on every interface.
    with tempfile.TemporaryDirectory() as folder:
        meeting = os.path.join(folder, "ranks")
        for rank, follower in enumerate(followers, 1):
            follower.send((options, rank, meeting))
            threading.Thread(target=_watch, args=(rank, follower, parent), daemon=True).start()
        return _LeadEngine(_load_share(options, 0, meeting), options, followers, parent)


def follow(channel: Channel) -> None:
    options, rank, meeting = channel.receive()
    loaded = _load_share(options, rank, meeting)
    torch.set_grad_enabled(False)
    builder = Builder(loaded, options)
    while True:
        forward = _paged(builder.build()).forward
        while isinstance(message := channel.receive(), Batch):
            forward(message)
        del forward
        while message.vacates:
            builder.vacate()
            message = channel.receive()
        builder.neighbours = message.neighbours
        load_weights(loaded.model, message.state_dict or {})
        del message


class _LeadEngine(Engine):
    def __init__(
        self, loaded: Loaded, options: Options, followers: list[Child], parent: Channel
    ) -> None:
        self._followers, self._parent = followers, parent
        super().__init__(loaded, options)

    def _build(self) -> Runner:
        runner = _paged(super()._build())
        forward = runner.forward

        def together(batch: Batch) -> Tensor:
            try:
                self._tell(batch)
                return forward(batch)
            except Exception as error:
                _end(self._parent, f"A step failed across the ranks: {describe(error)}")

        runner.forward = together
        return runner

    def _update(self, command: Update) -> None:
        try:
            self._tell(command)
            super()._update(command)
        except Exception as error:
            _end(self._parent, f"An update failed across the ranks: {describe(error)}")

    def _tell(self, message: Batch | Update) -> None:
        for follower in self._followers:
            follower.send(message)


def _check_split(options: Options) -> None:
    ranks, loading = options.tensor_parallel, options.loading
    device = pick_device(loading["device"])
    kind = device.type
    if device.index:
        raise ConfigError(
            f"tensor_parallel takes the first {ranks} GPUs, not {device}. "
            "Choose them with CUDA_VISIBLE_DEVICES."
        )
    if kind not in ("cpu", "cuda") or (kind == "cuda" and torch.cuda.device_count() < ranks):
        raise ConfigError(f"tensor_parallel={ranks} needs {ranks} CUDA devices, or device='cpu'.")
    source = whereabouts({**loading, **(loading.get("model_kwargs") or {})})
    name = os.path.expanduser(options.model)
    config = from_pretrained(AutoConfig, name, source).get_text_config()
    if not getattr(config, "base_model_tp_plan", None):
        raise ConfigError(f"transformers has no tensor-parallel plan for {config.model_type}.")
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    if heads % ranks or key_heads % ranks:
        sizes = [n for n in range(1, heads + 1) if not (heads % n or key_heads % n)]
        raise ConfigError(
            f"{name} has {heads} attention heads and {key_heads} key heads, which do not divide "
            f"by tensor_parallel={ranks}. These do: {', '.join(map(str, sizes))}."
        )


def _load_share(options: Options, rank: int, meeting: str) -> Loaded:
    ranks = options.tensor_parallel
    on_gpu = pick_device(options.loading["device"]).type == "cuda"
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, loopback)
    if on_gpu:
        torch.cuda.set_device(rank)
    else:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, f"file://{meeting}", world_size=ranks, rank=rank)
    split: dict[str, Any] = {"distributed_config": DistributedConfig(tp_size=ranks)}
    loading = {
        **options.loading,
        "model_kwargs": {**(options.loading["model_kwargs"] or {}), **split},
    }
    return load_model(replace(options, loading=loading))


def _paged(runner: Runner) -> Batcher:
    assert isinstance(runner, Batcher)  # A split model that needs the other runner is refused.
    return runner


def _watch(rank: int, follower: Child, parent: Channel) -> None:
    try:
        follower.receive()  # It sends nothing.
    except WorkerError as error:
        _end(parent, f"Rank {rank} has stopped. {error}")


def _end(parent: Channel, reason: str) -> NoReturn:
    """At once, since the main thread may be stuck in a collective. The other ranks go with us."""
    try:
        parent.send(WorkerError(reason))
    finally:
        os._exit(1)
