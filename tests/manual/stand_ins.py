"""What a snippet gets in place of the models and the addresses that it names."""

import inspect
import socket
from contextlib import contextmanager

from scaffold import Worker
from scaffold.controllers import MajorityVote, Sample
from scaffold.workers import LocalRewardWorker, LocalWorker
from tests.models import SMOL, byte_tokenizer, tiny_model
from tests.server.harness import serving


class Borrowed(Worker):
    """A worker that the tests share, which goes on running when a snippet shuts this one down."""

    def __init__(self, worker, defaults):
        self._worker = worker
        self.defaults = {"max_tokens": 64, **(defaults or {})}

    async def run_task(self, task):
        return await self._worker.run_task(task)

    def stream_task(self, task):
        return self._worker.stream_task(task)

    def __getattr__(self, name):
        return getattr(self._worker, name)


def replace_models(patch, smol):
    """Every `LocalWorker` is the shared SmolLM2, and every reward model a tiny random one."""

    def local(*args, **kwargs):
        inspect.signature(LocalWorker).bind(*args, **kwargs)
        return Borrowed(smol, kwargs.get("defaults"))

    patch.setattr("scaffold.workers.LocalWorker", local)
    patch.setattr("scaffold.workers.local.LocalWorker", local)
    replace_reward_models(patch)


def replace_reward_models(patch):
    def reward(model, **kwargs):
        from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

        by_step = "step_separator" in kwargs
        head = AutoModelForTokenClassification if by_step else AutoModelForSequenceClassification
        config = tiny_model(max_position_embeddings=4096).config
        return LocalRewardWorker(head.from_config(config), tokenizer=byte_tokenizer(), **kwargs)

    patch.setattr("scaffold.workers.LocalRewardWorker", reward)


@contextmanager
def tiny_server(folder):
    """Our own server on a free port, with a tiny random model under the names that pages use."""
    methods = {SMOL: Sample(), "sample": Sample(), "vote": MajorityVote(n=2)}
    with (
        LocalWorker(folder, device="cpu", dtype="float32", defaults={"max_tokens": 64}) as worker,
        serving(worker, methods) as site,
    ):
        yield site


def allow_only(patch, port):
    """Refuse every connection but to this port on loopback. Returns the list of those refused."""
    refused = []

    def guard(function, address_of):
        def guarded(*args, **kwargs):
            address = address_of(*args, **kwargs)
            if address[:2] != ("127.0.0.1", port):
                refused.append(address)
                raise PermissionError(f"A snippet may reach only the tests' server, not {address}.")
            return function(*args, **kwargs)

        return guarded

    for name in ("connect", "connect_ex"):
        connect = getattr(socket.socket, name)
        patch.setattr(socket.socket, name, guard(connect, lambda sock, address: address))
    resolve = guard(socket.getaddrinfo, lambda host, port, *_, **__: (host, port))
    patch.setattr(socket, "getaddrinfo", resolve)
    return refused
