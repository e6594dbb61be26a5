"""The worker contract, and a worker's life on the loop."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable
from typing import Any, Self

from scaffold.core.base import loop
from scaffold.core.base.errors import WorkerError
from scaffold.core.identity.subject import Subject


class Worker(Subject, ABC):
    """Carries out tasks. A subclass writes `run_task`, and need not call `super().__init__`.

    Attributes:
        defaults: Values for the fields that a `GenerationTask` leaves unset.
    """

    _lifecycle: "Lifecycle | None" = None
    _stops_unstarted = False  # True where `__init__` takes something that `stop` must free.
    _model_name: str | None = None  # What a journal calls its model. It decides nothing.
    _not_in_fingerprint: tuple[str, ...] = ("_lifecycle", "defaults")

    @abstractmethod
    async def run_task(self, task: Any) -> Any:
        """Return the task's result. Many calls run at once; cancelling one must stop its work."""

    async def stream_task(self, task: Any) -> AsyncGenerator[Any, None]:
        """Yield a generation's `Token`s as they come, and then the result."""
        yield await self.run_task(task)

    async def start(self) -> None:
        """Called on the loop before the first task. If it raises, the next task tries again."""

    async def stop(self) -> None:
        """Called on the loop at `shutdown`, if the worker has started."""

    @property
    def fingerprint(self) -> str:
        """A string that changes when the worker's answers would.

        By default it is a hash of the worker's code and attributes, and of all that they reach.
        """
        if self._given_fingerprint is not None:
            return self._given_fingerprint
        from scaffold.core.identity.pins import default_fingerprint

        return default_fingerprint(self)

    def _review(self, task: Any, result: Any) -> Any:
        """A result from a journal as it stands today. Raises `ValueError` if it does not."""
        for worker in self._pooled_workers():
            result = worker._review(task, result)
        return result

    async def _checkpoints(self) -> dict[str, str] | None:
        """What a server shows of its weights, by model and address. None if it does not answer."""
        return {}

    async def _shows_life(self, seconds: float) -> bool:
        """False if its server has sent nothing for this long, though it was asked."""
        return True

    def _pooled_workers(self) -> Iterable["Worker"]:
        return ()

    def shutdown(self) -> None:
        """Stop the worker for good. Safe to call twice."""
        loop.refuse_on_loop("Worker.shutdown()", "Use `async with worker:`.")
        loop.spawn(stop_worker(self)).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.wrap_future(loop.spawn(stop_worker(self)))


class Lifecycle:
    """Starts and stops a worker once, however many schedulers share it. Used on the loop only."""

    def __init__(self, worker: Worker) -> None:
        self.ready = False
        self._loop = asyncio.get_running_loop()
        self._name = type(worker).__name__
        self._starting: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None

    @staticmethod
    def of(worker: Worker) -> "Lifecycle":
        life = worker._lifecycle
        # A forked child has a new loop, on which the worker has not started.
        if life is None or life._loop is not asyncio.get_running_loop():
            life = Lifecycle(worker)
            object.__setattr__(worker, "_lifecycle", life)  # The worker may be frozen.
        return life

    async def start(self, worker: Worker) -> None:
        if self._stopping is None:
            if self._starting is None:
                self._starting = asyncio.create_task(self._start(worker))
            await asyncio.shield(self._starting)
        if self._stopping is not None:
            raise WorkerError(f"This {self._name} was shut down. Make a new one.")

    def abandon_start(self) -> None:
        """Before a stop, which would otherwise wait for a start that hangs."""
        if self._starting is not None:
            self._starting.cancel()

    async def stop(self, worker: Worker) -> None:
        if self._stopping is None:
            self._stopping = asyncio.create_task(self._stop(worker))
            await asyncio.shield(self._stopping)
        else:
            await asyncio.wait([self._stopping])

    async def _start(self, worker: Worker) -> None:
        try:
            await worker.start()
        except BaseException:
            self._starting = None
            raise
        self.ready = self._stopping is None

    async def _stop(self, worker: Worker) -> None:
        self.ready = False
        if self._starting is not None:
            await asyncio.wait([self._starting])
        if self._starting is not None or worker._stops_unstarted:
            await worker.stop()


async def start_worker(worker: Worker) -> None:
    life = Lifecycle.of(worker)
    if not life.ready:
        await life.start(worker)


async def stop_worker(worker: Worker) -> None:
    await Lifecycle.of(worker).stop(worker)
