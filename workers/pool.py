"""Several replicas of one model as one worker."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager, nullcontext
from dataclasses import dataclass
from time import monotonic
from typing import Any

from scaffold.core.base.errors import ConfigError, WorkerError, describe
from scaffold.core.contracts.tasks import ToolCallTask
from scaffold.core.contracts.worker import Lifecycle, Worker, start_worker, stop_worker
from scaffold.workers.shared.hangs import HangWatch, Hung, can_hang
from scaffold.workers.shared.resume import Items, Resumable

logger = logging.getLogger("scaffold")

# A replica is overloaded once it runs this many tasks more than the idlest one.
SLACK = 8
# A failed replica rests this long, and twice as long after each further failure.
FIRST_REST, LONGEST_REST = 1.0, 30.0
_REMEMBERED_PROMPTS = 65_536
_END = object()


class Replaced(WorkerError):
    """The replica was lost and a new one is on its way, so the task may come back to it."""


@dataclass(eq=False)
class Replica:
    number: int
    worker: Worker
    watch: HangWatch | None = None
    load: int = 0
    last_turn: int = 0
    rest: float = 0.0  # Zero while it is healthy.
    rests_until: float = 0.0

    def failed(self, error: BaseException) -> None:
        if not self.rest:
            logger.warning("Replica %d failed, and will rest: %s", self.number, describe(error))
            self.rest_longer()

    def rest_longer(self) -> None:
        self.rest = min(2 * self.rest, LONGEST_REST) or FIRST_REST
        self.rests_until = monotonic() + self.rest


class WorkerPool(Worker):
    """Spreads tasks over replicas, and shuts them down when it is shut down.

    A prompt's tasks go to the replica that has its prefix cached, unless that one is overloaded.
    When a replica raises a `WorkerError` or an `OSError`, or its server hangs, the task runs on
    another, and the replica gets a single task now and then until one succeeds.
    """

    _stops_unstarted = True  # Its replicas may be running all the same.

    def __init__(self, workers: Iterable[Worker]) -> None:
        workers = list(workers) if isinstance(workers, Iterable) else []
        if not workers or not all(isinstance(worker, Worker) for worker in workers):
            raise ConfigError("WorkerPool needs a list of one or more workers.")
        if any(worker.defaults != workers[0].defaults for worker in workers):
            raise ConfigError("The replicas of a pool must all have the same defaults.")
        self.defaults = workers[0].defaults
        self._replicas = [
            Replica(number, worker, HangWatch(worker, workers) if can_hang(worker) else None)
            for number, worker in enumerate(workers)
        ]
        self._homes: OrderedDict[int, Replica] = OrderedDict()
        self._turns = 0

    @property
    def fingerprint(self) -> str:
        return " | ".join(sorted({replica.worker.fingerprint for replica in self._replicas}))

    def _pooled_workers(self) -> list[Worker]:
        return [replica.worker for replica in self._replicas]

    async def start(self) -> None:
        async def start(replica: Replica) -> None:
            async with self._waiting_for(replica, []):
                await start_worker(replica.worker)

        errors = await asyncio.gather(*map(start, self._replicas), return_exceptions=True)
        if errors[0] is not None and all(errors):
            raise errors[0]
        for replica, error in zip(self._replicas, errors, strict=True):
            if error is not None:
                replica.failed(error)
        started = self._replicas[
            errors.index(None)
        ].worker  # It may have set its defaults just now.
        self.defaults = {**started.defaults, **self.defaults}

    async def stop(self) -> None:
        for replica in self._replicas:
            if replica.watch is not None:
                await replica.watch.stop()
                if replica.watch.has_hung:
                    Lifecycle.of(replica.worker).abandon_start()
        stops = (stop_worker(replica.worker) for replica in self._replicas)
        for error in await asyncio.gather(*stops, return_exceptions=True):
            if error is not None:
                raise error

    async def run_task(self, task: Any) -> Any:
        tried: list[tuple[Replica, Exception]] = []
        while True:
            with self._attempt(task, tried) as replica:
                async with self._waiting_for(replica, tried):
                    await start_worker(replica.worker)
                    return await replica.worker.run_task(task)

    async def stream_task(self, task: Any) -> Items:
        tried: list[tuple[Replica, Exception]] = []
        stream = Resumable(task)
        while True:
            with self._attempt(task, tried) as replica:
                async with self._waiting_for(replica, tried):
                    await start_worker(replica.worker)
                async with aclosing(stream.attempt(replica.worker.stream_task)) as items:
                    while True:
                        # Not around the yield, where it would cancel the reader instead.
                        async with self._waiting_for(replica, tried):
                            item = await anext(items, _END)
                        if item is _END:
                            return
                        yield item

    def _waiting_for(
        self, replica: Replica, tried: list[tuple[Replica, Exception]]
    ) -> AbstractAsyncContextManager[None]:
        """A task leaves few replicas as hung, since some servers answer nothing while they work."""
        moves = sum(isinstance(error, Hung) for _, error in tried)
        may_move = moves < min(3, len(self._replicas) - 1)
        return replica.watch.waiting() if replica.watch and may_move else nullcontext()

    @contextmanager
    def _attempt(self, task: Any, tried: list[tuple[Replica, Exception]]) -> Iterator[Replica]:
        """Lend a replica. Its failure is swallowed, and raised when no replica is left to try."""
        replica = self._choose(task, self._untried(tried))
        replica.load += 1
        try:
            yield replica
        except (WorkerError, OSError) as error:
            # The first is the task's own fault. The second may have had its effect already.
            if isinstance(error, ConfigError) or isinstance(task, ToolCallTask):
                raise
            replica.failed(error)
            tried.append((replica, error))
        except GeneratorExit:  # The reader has what it wanted.
            replica.rest = 0
            raise
        else:
            replica.rest = 0
        finally:
            replica.load -= 1

    def _untried(self, tried: list[tuple[Replica, Exception]]) -> list[Replica]:
        if not tried:
            return self._replicas
        # A task that has seen three replicas die or time out is likely the cause.
        at_fault = sum(isinstance(error, Replaced | TimeoutError) for _, error in tried) >= 3
        spent = {replica for replica, error in tried if not isinstance(error, Replaced | Hung)}
        if at_fault or len(spent) == len(self._replicas):
            error = tried[-1][1]
            error.add_note(f"The task failed {len(tried)} time(s) in the pool. This was the last.")
            raise error
        left = [replica for replica in self._replicas if replica not in spent]
        hung = {replica for replica, error in tried if isinstance(error, Hung)}
        return [replica for replica in left if replica not in hung] or left

    def _present(self, replicas: list[Replica]) -> list[Replica]:
        """Those that would begin a task at once. A subclass may know of some that would not."""
        return replicas

    def _choose(self, task: Any, replicas: list[Replica]) -> Replica:
        now = monotonic()
        replicas = self._present(replicas) or replicas
        fit = [each for each in replicas if not each.rest or each.rests_until <= now] or replicas
        chosen = min(fit, key=lambda each: (each.load, each.last_turn))
        if keys := _prefix_keys(task):
            home = next(filter(None, map(self._homes.get, reversed(keys))), None)
            if home is not None and home.load < chosen.load + SLACK and home in fit:
                chosen = home
            self._homes[keys[-1]] = chosen
            self._homes.move_to_end(keys[-1])
            if len(self._homes) > _REMEMBERED_PROMPTS:
                self._homes.popitem(last=False)
        if chosen.rest and chosen.rests_until <= now:
            chosen.rest_longer()  # So that this task alone finds out whether it is back.
        self._turns += 1
        chosen.last_turn = self._turns
        return chosen


def _prefix_keys(task: Any) -> list[int]:
    """A key for each prompt that this one may have grown from, ending with its own."""
    prompt = getattr(task, "prompt", None)
    if prompt is None:
        return []
    # Text and `system` count as the turns that they become, since a chat often grows from them.
    is_chat = isinstance(prompt, list) and all(isinstance(turn, Mapping) for turn in prompt)
    turns = [(t.get("role"), t.get("content")) for t in prompt] if is_chat else [("user", prompt)]
    if (system := getattr(task, "system", None)) is not None:
        turns.insert(0, ("system", system))
    keys = [0]
    for role, content in turns:
        keys.append(hash((keys[-1], role, content if isinstance(content, str) else repr(content))))
    return keys[1:]
