"""Any worker as a pool of Ray actors.

Each replica of the pool is an `_Actor` here and a `host.Host` there. After `ray.shutdown()`,
any call to Ray would start a new cluster with none of our settings, so each asks first.
"""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import fields
from typing import Any

from scaffold.core.base import loop
from scaffold.core.base.errors import ConfigError, WorkerError, check_count, describe
from scaffold.core.contracts.partial import PartialGeneration, current_partial
from scaffold.core.contracts.worker import Worker
from scaffold.workers.pool import Replaced, Replica, WorkerPool
from scaffold.workers.shared.resume import Items

try:
    import ray
    from ray.exceptions import (
        ActorUnschedulableError,
        NodeDiedError,
        OutOfMemoryError,
        RayActorError,
        RayError,
    )
except ModuleNotFoundError as missing:
    raise ConfigError("RayWorker needs Ray. Install it with: pip install ray") from missing

from scaffold.workers.ray import cluster
from scaffold.workers.ray.gpus import Place, find_places, on_node
from scaffold.workers.ray.host import Host, Update, pack

_CLOSING_SECONDS = 10
_NO_CAP = 1_000_000  # The worker caps its own tasks. At Ray's cap, a cancellation would queue.


class RayWorker(WorkerPool):
    """Runs `factory()` in each of several Ray actors, and routes as a `WorkerPool` does.

    It uses the cluster that `ray.init` has joined or `RAY_ADDRESS` names, or else starts a private
    one on this machine. It returns when every replica is ready. A lost actor is replaced.

    Args:
        factory: Makes a worker. It is pickled and called in the actor.
        replicas: The number of actors.
        num_gpus: The GPUs that each actor reserves, all on one machine. A fraction shares one.
            Without it, the actors reserve none, and each sees an even share of the cluster's.
    """

    def __init__(
        self, factory: Callable[[], Worker], *, replicas: int = 1, num_gpus: float = 0
    ) -> None:
        if not callable(factory):
            raise ConfigError(
                "RayWorker needs a function that makes a worker: RayWorker(lambda: MyWorker(...))."
            )
        check_count("replicas", replicas)
        if not (isinstance(num_gpus, int | float) and num_gpus >= 0):
            raise ConfigError(f"num_gpus must be a number from 0 up, not {num_gpus!r}.")
        loop.refuse_on_loop("RayWorker()", "Make it before the ScaffoldingLlm.")
        packed = pack(factory, "The factory")
        home = cluster.connect()
        gpus = ray.cluster_resources().get("GPU", 0)
        if home is not None and replicas * num_gpus > gpus:  # Another cluster may grow to fit.
            raise ConfigError(
                f"{replicas} replica(s) need {replicas * num_gpus:g} GPU(s), and this machine has "
                f"{gpus:g}. Ask for fewer, or join a cluster with ray.init(address=...)."
            )
        places = [None] * replicas if num_gpus else find_places(replicas)
        self._actors = [
            _Actor(packed, num_gpus, home, place, (number, replicas))
            for number, place in enumerate(places)
        ]
        opening = loop.spawn(_all_ready(self._actors))
        try:
            opening.result()
        except BaseException:
            opening.cancel()
            for actor in self._actors:
                actor.kill()
            raise
        for actor in self._actors:
            actor.defaults = self._actors[0].defaults  # Copies of a watcher are not equal.
        super().__init__(self._actors)

    def _present(self, replicas: list[Replica]) -> list[Replica]:
        return [each for each in replicas if not self._actors[each.number].is_opening]


class _Actor(Worker):
    """The near side of one actor, and of each that takes its place."""

    _stops_unstarted = True

    def __init__(
        self,
        factory: bytes,
        num_gpus: float,
        home: str | None,
        place: Place | None = None,
        rank: tuple[int, int] = (0, 1),
    ) -> None:
        self._place, self._rank = place, rank
        self._arguments = (factory, home)
        self._options = {"num_cpus": 0, "num_gpus": num_gpus, "max_concurrency": _NO_CAP}
        self._handle: Any = None
        self._opening: asyncio.Task[Any] | None = None
        self._numbers = itertools.count()
        self._fingerprint = ""
        self._killed = False

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    @property
    def is_opening(self) -> bool:
        return self._opening is not None and not self._opening.done()

    async def ready(self) -> Any:
        """The handle of an actor whose worker has started."""
        self._check_open()
        return await asyncio.shield(self._opening or self._replace())

    async def stop(self) -> None:
        self._killed = True
        try:
            if self._opening is not None and self._opening.done() and ray.is_initialized():
                with suppress(RayError, TimeoutError):
                    await asyncio.wait_for(self._handle.close.remote(), _CLOSING_SECONDS)
        finally:
            self.kill()

    def kill(self) -> None:
        self._killed = True
        if self._handle is not None and ray.is_initialized():
            ray.kill(self._handle)

    async def run_task(self, task: Any) -> Any:
        async with aclosing(self._call(task, stream=False)) as items:
            [result] = [item async for item in items]
        return result

    def stream_task(self, task: Any) -> Items:
        return self._call(task, stream=True)

    def _check_open(self) -> None:
        if self._killed or not ray.is_initialized():
            raise WorkerError("This RayWorker or its cluster was shut down. Make a new one.")

    def _lost(self, handle: Any) -> None:
        if handle is self._handle and not self._killed and ray.is_initialized():
            self._replace()

    def _replace(self) -> asyncio.Task[Any]:
        if self._handle is not None:
            ray.kill(self._handle)  # It may be only out of reach, and still hold its GPUs.
        where = on_node(self._place.node) if self._place else {}
        self._handle = ray.remote(Host).options(**self._options, **where).remote()
        self._opening = asyncio.create_task(self._open(self._handle))
        self._opening.add_done_callback(self._forget_if_failed)
        return self._opening

    async def _open(self, handle: Any) -> Any:
        try:
            gpus = self._place.gpus if self._place else None
            update: Update = await handle.open.remote(*self._arguments, gpus)
        except RayError as error:
            if self._place and isinstance(error, ActorUnschedulableError):  # Its machine is gone.
                number, replicas = self._rank
                self._place = (await asyncio.to_thread(find_places, replicas))[number]
            raise WorkerError(f"A Ray actor could not start: {describe(error)}") from None
        if update.error is None:
            self.defaults, self._fingerprint = update.items
            # A lost machine takes idle actors too, and a task must not find them one by one.
            call_soon = asyncio.get_running_loop().call_soon_threadsafe
            handle.live.remote().future().add_done_callback(lambda _: call_soon(self._lost, handle))
            return handle
        if self._fingerprint:  # The factory has worked before, so let the pool fail over.
            raise WorkerError(f"A new Ray actor failed: {describe(update.error)}") from update.error
        raise update.error

    def _forget_if_failed(self, opening: asyncio.Task[Any]) -> None:
        if opening.cancelled() or opening.exception() is not None:
            self._opening = None

    async def _call(self, task: Any, *, stream: bool) -> Items:
        packed, number = pack(task, f"The {type(task).__name__}"), next(self._numbers)
        handle = await self.ready()
        partial = current_partial.get() or PartialGeneration()
        pending = asyncio.wrap_future(handle.begin.remote(number, packed, stream).future())
        update = Update()
        try:
            while True:
                update = await asyncio.shield(pending)
                _copy(update.partial, partial)
                for item in update.items:
                    yield item
                if update.done:
                    break
                self._check_open()
                pending = asyncio.wrap_future(handle.more.remote(number).future())
        except (RayActorError, NodeDiedError, OutOfMemoryError) as error:
            self._lost(handle)
            raise Replaced(f"A Ray actor was lost: {describe(error)}") from None
        except RayError as error:
            raise WorkerError(f"Ray could not carry the task: {describe(error)}") from None
        except (asyncio.CancelledError, GeneratorExit):
            if not update.done and ray.is_initialized():
                await _cancel(handle, number, pending, partial)
            raise
        if update.engine_died:
            self._lost(handle)
            raise Replaced(f"A Ray actor's engine died: {update.error}") from update.error
        if update.error is not None:
            raise update.error


async def _all_ready(actors: list[_Actor]) -> None:
    await asyncio.gather(*(actor.ready() for actor in actors))


async def _cancel(
    handle: Any, number: int, pending: asyncio.Future[Update], partial: PartialGeneration
) -> None:
    pending.add_done_callback(lambda done: done.exception())  # Or asyncio would log a lost actor.
    with suppress(RayError):
        # An actor's calls may overtake each other, so the task may not have arrived.
        while (reached := await handle.cancel.remote(number)) is None and not pending.done():
            await asyncio.wait([pending], timeout=0.05)
        if reached is None and not pending.result().done:
            reached = await handle.cancel.remote(number)
        _copy(reached or pending.result().partial, partial)


def _copy(source: PartialGeneration, target: PartialGeneration) -> None:
    # The scheduler counts streamed tokens by itself, and the actor's worker may not.
    counted = max(source.completion_tokens, target.completion_tokens)
    first = target.time_to_first_token or source.time_to_first_token
    for field in fields(source):
        setattr(target, field.name, getattr(source, field.name))
    target.completion_tokens, target.time_to_first_token = counted, first
