"""One pool of samples for all the methods of an evaluation.

A seeded task has one result. So the first method to ask for it pays, and the others are given the
same result with the same usage, which makes each row cost what its method would cost alone.

A vote that is decided cancels its other samples. If they stopped, a wider vote would pay for them
again, and a row's cost would depend on what happened to be in the pool. So such samples run to
their end, and the row is charged for them in full.

Everything here runs on the scheduler's loop.
"""

import asyncio
import hashlib
import json
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext, suppress
from pathlib import Path
from typing import Any

from scaffold.core.base import loop
from scaffold.core.base.errors import CostLimitReached
from scaffold.core.base.plain import NotJson, plain
from scaffold.core.contracts.partial import PartialGeneration, current_partial
from scaffold.core.contracts.results import NO_USAGE, Generation, Reward, Score, Usage
from scaffold.core.contracts.tasks import (
    GenerationTask,
    RewardTask,
    ScoreTask,
    deciding_fields,
    tag_name,
    with_defaults,
)
from scaffold.core.contracts.tools import json_schema_of, tool_schema
from scaffold.core.contracts.worker import Worker, start_worker
from scaffold.core.journal.checkpoints import Checkpoints, changed
from scaffold.core.scheduler.cost import Meter
from scaffold.core.trace.tree import Trace
from scaffold.runs.evaluation.sample_store import SampleStore

_RESULTS: dict[type, Any] = {GenerationTask: Generation, RewardTask: Reward, ScoreTask: Score}


class Pool:
    """The samples are kept in the file at `path`, or without one until `close`.

    Only the pool knows which calls are really made, so it is the pool that runs the `meter`.

    Attributes:
        saved: The usage that rows report for samples that an earlier row has paid for.
    """

    def __init__(
        self, workers: Mapping[str, Worker], path: Path | None, meter: Meter | None = None
    ) -> None:
        self.saved = NO_USAGE
        self._meter = meter
        self._workers = workers
        self._store = SampleStore(path)
        self._fingerprints: dict[str, str] = {}
        self._checkpoints = Checkpoints()
        self._jobs: dict[str, asyncio.Task[Any]] = {}

    def workers(self, *, finishing: bool) -> dict[str, Worker]:
        """Stand-ins for the workers. With `finishing`, a cancelled sample runs to its end."""
        return {tag: _Pooled(self, each, finishing) for tag, each in self._workers.items()}

    def settle(self, trace: Trace, *, finishing: bool, paid_alone: bool) -> None:
        """Enter a finished request in the accounts, and wait for the samples that it cancelled.

        Their nodes then hold their results and their whole usage. `paid_alone` says that the
        journal's calls were made without a pool, and so saved nothing.
        """
        loop.spawn(self._settle(trace, finishing, paid_alone)).result()

    def lend(self, task: GenerationTask, result: Generation) -> None:
        """Add a sample that was paid for elsewhere."""

        async def lend() -> None:
            key = self._key(with_defaults(task, self._workers[tag_name(task.worker_tag)].defaults))
            if key is not None and not self._store.has(key):
                self._keep(key, result, {})

        loop.spawn(lend()).result()

    def close(self) -> None:
        async def close() -> None:
            for job in self._jobs.values():
                job.cancel()
            await asyncio.gather(*self._jobs.values(), return_exceptions=True)
            self._store.close()

        loop.spawn(close()).result()

    async def draw(self, task: Any, worker: Worker, finishing: bool) -> Any:
        key = self._key(task)
        if key is None:
            return await self._ask(task, worker)
        await asyncio.sleep(0)  # Or a vote could end before its other samples had begun.
        if (result := await self._stored(key, task, worker)) is not None:
            return result
        if not (finishing and isinstance(task, GenerationTask)):
            return await self._pay(key, task, worker)
        if key not in self._jobs:
            self._jobs[key] = asyncio.create_task(self._pay(key, task, worker))
            self._jobs[key].add_done_callback(lambda job: self._forget(key))
        return await asyncio.shield(self._jobs[key])

    async def _stored(self, key: str, task: Any, worker: Worker) -> Any:
        """The pool's result, unless a server now shows other weights than those that gave it."""
        if (stored := self._store.get(key)) is None:
            return None
        then = stored["checkpoints"]
        if not (then and changed(then, await self._checkpoints.of(worker, insist=False))):
            with suppress(ValueError):
                return worker._review(task, _RESULTS[type(task)].model_validate(stored["result"]))
        return None

    def _keep(self, key: str, result: Any, checkpoints: Mapping[str, str]) -> None:
        dumped = result.model_dump(exclude_defaults=True)
        self._store.put(key, {"result": dumped, "checkpoints": dict(checkpoints)})

    async def _pay(self, key: str, task: Any, worker: Worker) -> Any:
        partial = current_partial.get() or PartialGeneration()
        current_partial.set(partial)
        await start_worker(worker)
        checkpoints = await self._checkpoints.of(worker, insist=False)
        result = await self._ask(task, worker)
        if type(result) is _RESULTS[type(task)]:
            usage = partial.usage if result.usage is NO_USAGE else result.usage
            counted = usage.model_copy(update={"calls": usage.calls or 1})
            result = result.model_copy(update={"usage": counted})
            self._keep(key, result, checkpoints)
        return result

    async def _ask(self, task: Any, worker: Worker) -> Any:
        result = None
        async with self.paying(task, lambda: result):
            result = await worker.run_task(task)
        return result

    def paying(self, task: Any, outcome: Callable[[], Any]) -> AbstractAsyncContextManager[None]:
        if self._meter is None:
            return nullcontext()
        return self._meter.paying(task, current_partial.get() or PartialGeneration(), outcome)

    def _forget(self, key: str) -> None:
        job = self._jobs.pop(key)
        if not job.cancelled():
            job.exception()  # Nobody may be waiting, and asyncio would then log it.

    async def _settle(self, trace: Trace, finishing: bool, paid_alone: bool) -> None:
        nodes = [node for node in trace.walk() if node.worker_tag is not None]
        if finishing:
            await asyncio.gather(*(self._finish(n) for n in nodes if n.status == "cancelled"))
        for node in nodes:
            key = self._key(node.task)
            if key is not None and type(node.result) is _RESULTS[type(node.task)]:
                if node.replayed and not self._store.has(key):
                    self._keep(key, node.result, {})
                if self._store.use(key) and not (paid_alone and node.replayed):
                    self.saved += node.usage

    async def _finish(self, node: Trace) -> None:
        if isinstance(node.task, GenerationTask) and self._key(node.task) is not None:
            worker = self._workers[tag_name(node.task.worker_tag)]
            try:
                node.result = await self.draw(node.task, worker, finishing=True)
            except CostLimitReached:
                raise
            except Exception as error:
                node.status, node.error = "failed", error
            else:
                node.usage = getattr(node.result, "usage", Usage(calls=1))
                if self._meter is not None:
                    node.usage = self._meter.priced(node.task, node.usage, node.result)

    def _key(self, task: Any) -> str | None:
        """A hash of all that decides the task's result, or None if it cannot be shared."""
        if type(task) not in _RESULTS:
            return None
        fields = deciding_fields(task)
        if isinstance(task, GenerationTask):
            if task.seed is None or task.stop_when is not None:
                return None
            if task.tools is not None:
                fields["tools"] = [tool_schema(tool) for tool in task.tools]
            if task.json_schema is not None:
                fields["json_schema"] = json_schema_of(task.json_schema)
        tag = fields["worker_tag"] = tag_name(task.worker_tag)
        if tag not in self._fingerprints:
            self._fingerprints[tag] = str(self._workers[tag].fingerprint)
        try:
            data = [type(task).__name__, self._fingerprints[tag], sorted(plain(fields).items())]
        except NotJson:
            return None
        return hashlib.blake2b(json.dumps(data).encode(), digest_size=16).hexdigest()


class _Pooled(Worker):
    """A worker that asks the pool first. To a journal it is the worker that it stands for."""

    def __init__(self, pool: Pool, worker: Worker, finishing: bool) -> None:
        self._pool = pool
        self._worker = worker
        self._finishing = finishing

    @property
    def fingerprint(self) -> str:
        return self._worker.fingerprint

    @property
    def defaults(self) -> Mapping[str, Any]:
        return self._worker.defaults

    @defaults.setter
    def defaults(self, defaults: Mapping[str, Any]) -> None:
        object.__setattr__(self._worker, "defaults", defaults)

    async def start(self) -> None:
        await start_worker(self._worker)

    async def run_task(self, task: Any) -> Any:
        return await self._pool.draw(task, self._worker, self._finishing)

    async def stream_task(self, task: Any) -> AsyncGenerator[Any, None]:
        item = None
        async with (
            self._pool.paying(task, lambda: item),
            aclosing(self._worker.stream_task(task)) as items,
        ):
            async for item in items:
                yield item

    def _pooled_workers(self) -> Iterable[Worker]:
        return (self._worker,)
