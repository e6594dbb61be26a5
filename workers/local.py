"""A model on this machine, behind the batched engine."""

import asyncio
import os
import secrets
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from scaffold.core.base import loop
from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.results import Generation
from scaffold.core.contracts.tasks import check_sampling
from scaffold.core.contracts.worker import Worker
from scaffold.workers.engine.messages import EngineStats, Submit, Update, plain_task
from scaffold.workers.engine.options import Options
from scaffold.workers.engine.scheduling.admission import Batching
from scaffold.workers.engine.transport import room
from scaffold.workers.engine.transport.client import Client, Link, Listener

if TYPE_CHECKING:
    from scaffold.workers.shared.weight_watch import WeightWatch


class LocalWorker(Worker):
    """Runs `GenerationTask`s and `ScoreTask`s in batches, and computes shared text once.

    The model is loaded and checked at once. docs/engine.md has the details.

    Args:
        model: A hub name, a folder or a loaded transformers model, which is left as it is.
        tokenizer: A name, a folder or a tokenizer. By default the model's own.
        device: By default CUDA, else MPS, else the CPU.
        dtype: "float32", "bfloat16" or "float16". By default what the device does best.
        model_kwargs: More arguments for `from_pretrained`.
        defaults: Values for the fields that a `GenerationTask` leaves unset.
        batching: With "static" a batch runs to its end before the next; "none" runs one at a time.
        max_batch_size: The most sequences that run at once: by default 256 on CUDA, else 64.
        kv_cache_tokens: The size of the cache, which also bounds a sequence's length.
        memory_fraction: Size the cache as this share of the memory that the weights leave free.
        process: Run the engine in a child process. By default a model that is given by name does
            on CUDA, so that no Python code of the caller's can keep the GPU waiting.
        tensor_parallel: Split the model over this many devices, each with a process.
        quantization: With "int8", a CPU keeps the weights in 8 bits. Answers change a little.
    """

    _stops_unstarted = True
    _watch: "WeightWatch | None" = None  # Set for a model that the caller passed in.
    _make_link: Callable[[Listener], Link] | None

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        model_kwargs: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
        batching: Batching = "continuous",
        max_batch_size: int | None = None,
        kv_cache_tokens: int | None = None,
        memory_fraction: float | None = None,
        process: bool | None = None,
        tensor_parallel: int = 1,
        quantization: Literal["int8"] | None = None,
    ) -> None:
        self.defaults = check_sampling("defaults", defaults or {})
        loading = {
            "tokenizer": tokenizer,
            "device": device,
            "dtype": dtype,
            "revision": revision,
            "trust_remote_code": trust_remote_code,
            "model_kwargs": model_kwargs,
        }
        sizes = (max_batch_size, kv_cache_tokens, memory_fraction)
        options = Options(model, loading, batching, *sizes, tensor_parallel, quantization)
        self._variant = f"-{quantization}" if quantization else ""
        self._model_name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self._updates = self._updating = 0
        in_child = tensor_parallel > 1 or (
            _suits_a_child(model, device) if process is None else process
        )
        cards = room.cards_wanted(model, device, model_kwargs, tensor_parallel)
        with room.making_room(cards, undo=self._let_go) as neighbours:
            self._load(replace(options, neighbours=neighbours), in_child)

    @property
    def fingerprint(self) -> str:
        if self._updating:  # A task that starts now must not be recorded under the old weights.
            return f"changing-{secrets.token_hex(8)}"
        digest = self._client.link.ready.fingerprint
        if self._watch is not None:
            digest = self._watch.fingerprint(by_values=self._client.is_idle)
        return digest + self._variant + (f"-{self._updates}" if self._updates else "")

    def stats(self) -> EngineStats:
        """The engine's counts as of its last step. It does not block."""
        return self._client.stats

    def update_weights(self, state_dict: Mapping[str, Any] | None = None) -> None:
        """Let the tasks under way finish, take new weights and empty the cache.

        `state_dict` may hold only some of the weights, and is copied into the model. Without one,
        the model's own are read again at once, and not only when the next task comes.
        """
        loop.refuse_on_loop("update_weights()", "Call it from your own thread.")
        if state_dict is not None and not isinstance(state_dict, Mapping):
            raise ConfigError("update_weights takes a state dict, such as model.state_dict().")
        loop.spawn(self._update(state_dict)).result()

    async def start(self) -> None:
        if self._pid != os.getpid() and self._make_link is not None:  # Threads do not survive fork.
            await asyncio.to_thread(self._connect, self._make_link)

    async def stop(self) -> None:
        self._make_link = self._watch = None  # They hold the weights.
        self._client.fail_all("This LocalWorker was shut down. Make a new one.")
        await asyncio.to_thread(self._close)

    async def run_task(self, task: Any) -> Any:
        return await self._result(self._submission(task, stream=False))

    async def stream_task(self, task: Any) -> AsyncGenerator[Any, None]:
        async with aclosing(self._client.ask(self._submission(task, stream=True))) as items:
            async for item in items:
                yield item

    def _review(self, task: Any, result: Any) -> Any:
        """Journals of the first release hold answers that the cache cut, as if a limit had."""
        if isinstance(result, Generation) and result.finish_reason == "length":
            ready, usage = self._client.link.ready, result.usage
            room = ready.context - usage.prompt_tokens
            if usage.completion_tokens < min(task.max_tokens or ready.max_tokens or room, room):
                raise ValueError("The cache cut this answer.")
        return result

    def _load(self, options: Options, in_child: bool) -> None:
        if in_child:
            from scaffold.workers.engine.transport.process_link import ProcessLink

            self._make_link = partial(ProcessLink, options)
        else:  # Only this branch loads torch into the caller's process.
            from scaffold.workers.engine.engine import Engine
            from scaffold.workers.engine.loading import load_model
            from scaffold.workers.engine.transport.thread_link import ThreadLink
            from scaffold.workers.shared.weight_watch import WeightWatch

            loaded = load_model(options)
            if loaded.model is options.model:
                self._watch = WeightWatch(loaded)
            self._make_link = partial(ThreadLink, partial(Engine, loaded, options, self._watch))
        self._connect(self._make_link)

    def _let_go(self) -> None:
        self._make_link = self._watch = None
        self._client.stats = replace(self._client.stats, alive=False)
        self._close()

    def _connect(self, make_link: Callable[[Listener], Link]) -> None:
        self._pid = os.getpid()
        self._client = Client(make_link)
        self._close = weakref.finalize(self, self._client.link.close)
        room.move_in(self, self._client)

    async def _update(self, state_dict: Mapping[str, Any] | None) -> None:
        self._updating += 1
        try:
            link, digest = self._client.link, await self._result(lambda id: Update(id, state_dict))
            link.ready = link.ready._replace(fingerprint=digest)
            self._updates += 1
        finally:
            self._updating -= 1

    async def _result(self, make: Callable[[int], Submit | Update]) -> Any:
        async with aclosing(self._client.ask(make)) as items:
            return await anext(items)

    def _submission(self, task: Any, stream: bool) -> Callable[[int], Submit]:
        plain = plain_task(task, self.defaults, "LocalWorker")
        return lambda id: Submit(id, plain, stream, time.monotonic())


def _suits_a_child(model: Any, device: Any) -> bool:
    from scaffold.workers.engine import transfers
    from scaffold.workers.shared.devices import pick_device

    is_named = isinstance(model, str | os.PathLike)
    return is_named and os.name == "posix" and transfers.has_own_queue(pick_device(device))
