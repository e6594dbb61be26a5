"""The far side of a `RayWorker`: one worker inside one actor.

The driver pulls. `begin` and `more` each return all that a task has made since the last call, so
a plain task costs one round trip, and a fast stream sends its tokens in batches.
"""

import asyncio
import os
import traceback
from collections.abc import Coroutine, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ray import cloudpickle

from scaffold.core.base import loop
from scaffold.core.base.errors import ConfigError, WorkerError, describe
from scaffold.core.contracts.partial import PartialGeneration, current_partial
from scaffold.core.contracts.worker import Lifecycle, Worker, stop_worker

T = TypeVar("T")


@dataclass
class Update:
    """Errors travel as values. Raised, they would come back wrapped in a class of Ray's."""

    items: list[Any] = field(default_factory=list)
    partial: PartialGeneration = field(default_factory=PartialGeneration)
    done: bool = False
    error: BaseException | None = None
    engine_died: bool = False


class Host:
    """Ray calls the public methods on a loop of its own, and the worker runs on ours."""

    def __init__(self) -> None:
        self._jobs: dict[int, _Job] = {}

    async def open(self, factory: bytes, home: str | None, gpus: list[str] | None) -> Update:
        """Build and start the worker. The items are its defaults and its fingerprint."""
        if home is not None:
            os.environ["HOME"] = home  # Before the factory's imports look at it.
        if gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        try:
            worker = await asyncio.to_thread(lambda: cloudpickle.loads(factory)())
            if not isinstance(worker, Worker):
                raise ConfigError(f"The factory must return a Worker, not {type(worker).__name__}.")
            self._worker = worker
            await _on_our_loop(_start(worker))
        except Exception as error:
            return Update(error=_portable(error))
        defaults: Mapping[str, Any] = dict(worker.defaults)
        return Update([defaults, worker.fingerprint])

    async def live(self) -> None:
        """Never returns, so it fails when the actor is lost, busy or not."""
        await asyncio.Event().wait()

    async def close(self) -> None:
        await _on_our_loop(stop_worker(self._worker))

    async def begin(self, number: int, task: bytes, stream: bool) -> Update:
        self._jobs[number] = _Job(self._worker, task, stream)
        return await self.more(number)

    async def more(self, number: int) -> Update:
        if number not in self._jobs:  # A cancellation overtook this call.
            return Update(done=True)
        update = await _on_our_loop(self._jobs[number].take())
        if update.done:
            self._jobs.pop(number, None)
        return update

    async def cancel(self, number: int) -> PartialGeneration | None:
        """Stop a task and say how far it got. None: it has ended, or has not yet arrived."""
        job = self._jobs.pop(number, None)
        return None if job is None else await _on_our_loop(job.cancel())


class _Job:
    def __init__(self, worker: Worker, task: bytes, stream: bool) -> None:
        self._update = Update()
        self._news = asyncio.Event()
        self._running: asyncio.Task[None] | None = None
        self._work = (worker, task, stream)

    async def take(self) -> Update:
        if self._running is None and not self._update.done:
            self._running = asyncio.create_task(self._run(*self._work))
        await self._news.wait()
        update = self._update
        if not update.done:
            self._news.clear()
            self._update = Update(partial=update.partial)
        return update

    async def cancel(self) -> PartialGeneration:
        if self._running is not None:
            self._running.cancel()
            await asyncio.wait([self._running])
        self._end()
        return self._update.partial

    async def _run(self, worker: Worker, packed: bytes, stream: bool) -> None:
        current_partial.set(self._update.partial)
        try:
            task = cloudpickle.loads(packed)
            if stream:
                async with aclosing(worker.stream_task(task)) as items:
                    async for item in items:
                        self._update.items.append(item)
                        self._news.set()
            else:
                result = await worker.run_task(task)
                self._update.items.append(result)
        except (Exception, SystemExit) as error:
            self._update.error = _portable(error)
            self._update.engine_died = _engine_died(worker)
        finally:
            self._end()

    def _end(self) -> None:
        self._update.done = True
        self._news.set()


def pack(value: object, name: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))  # type: ignore[no-untyped-call]
    except Exception as error:
        raise ConfigError(f"{name} cannot be sent to a Ray actor: {describe(error)}") from None


def _engine_died(worker: Worker) -> bool:
    """After a fault of its GPU, a `LocalWorker` fails every task while its actor lives on."""
    stats = getattr(worker, "stats", None)
    return callable(stats) and getattr(stats(), "alive", True) is False


async def _start(worker: Worker) -> None:
    await Lifecycle.of(worker).start(worker)


async def _on_our_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(loop.spawn(coroutine))


def _portable(error: BaseException) -> BaseException:
    """The error with its traceback as a note, or a stand-in if it would not survive pickling."""
    note = "In the Ray actor:\n" + "".join(traceback.format_exception(error)).rstrip()
    try:
        error = cloudpickle.loads(pack(error, "The error"))
    except Exception:
        error = WorkerError(describe(error))
    error.add_note(note)
    return error
