"""One task's way to its worker and back: defaults, seed, budget, journal, result and usage."""

import asyncio
import reprlib
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from scaffold.core.base.errors import BudgetExceeded, CostLimitReached, UnknownTag, WorkerError
from scaffold.core.contracts.progress import Progress, current_progress
from scaffold.core.contracts.request import Path, task_seed
from scaffold.core.contracts.results import NO_USAGE, Generation, Reward, Score, Usage
from scaffold.core.contracts.tasks import (
    CallTask,
    GenerationTask,
    RewardTask,
    ScoreTask,
    Tag,
    Task,
    tag_name,
    with_defaults,
    with_derived_seed,
)
from scaffold.core.contracts.tokens import TokenLog
from scaffold.core.contracts.worker import Lifecycle, Worker, start_worker
from scaffold.core.identity.starting import learns_at_start
from scaffold.core.scheduler.cost import never_free
from scaffold.core.scheduler.frame import Frame, Parent
from scaffold.core.scheduler.streaming import stream
from scaffold.core.trace.tree import Trace, end_trace

if TYPE_CHECKING:
    from scaffold.core.journal.attempt import Attempt, Entry
    from scaffold.core.journal.turns import Turns
    from scaffold.core.scheduler.run import Run

_ONE_CALL = Usage(calls=1)
_COUNTS = Usage.model_fields.keys() - {"cost"}
_RESULT_TYPES = ((GenerationTask, Generation), (RewardTask, Reward), (ScoreTask, Score))


class Call(Frame):
    __slots__ = ("allowance", "entry", "job", "progress", "saw_start", "task", "trace")

    def __init__(
        self, run: "Run", parent: Parent, task: Task[Any], path: Path, above: Trace, branch: Path
    ) -> None:
        super().__init__(run, parent, branch)
        self.task = task
        self.trace = Trace(path, type(task).__name__, task)
        above.children.append(self.trace)
        self.allowance: int | None = None  # Set when the budget gave less than the task wanted.
        self.entry: Entry | None = None  # Set under a journal.
        self.job: asyncio.Task[None] | None = None
        self.progress: Progress | None = None  # Set once the job runs.
        self.saw_start = False  # Whether the worker had started when the entry was found.

    def start(self) -> None:
        if not self.live:
            return
        budget = self.run.budget
        if budget is None or not isinstance(self.task, GenerationTask):
            self._launch()
            return
        try:
            self.task = self._prepare(self.task, self._route()[1])
            wanted = self.task.max_tokens
        except Exception:
            self._launch()  # The job meets the same error, and reports it.
            return

        def granted(tokens: int) -> None:
            self.allowance = None if tokens == wanted else tokens
            self._launch()

        budget.ask(self.trace.path, wanted, granted)

    def close(self) -> Iterable[Frame]:
        end_trace(self.trace, "cancelled", None, None)
        if self.run.turns is not None:
            self.run.turns.withdraw(self)
        if self.trace.worker_tag is None and (self.entry is None or self.entry.record is None):
            self._settle_budget()  # At once, since no record will tell a rerun when it was.
        if self.job is not None and self.progress is not None:
            # A job that has not begun would be cancelled without ever running its clean-up.
            # That one finds `live` false instead.
            self.job.cancel()
        return ()

    def _launch(self) -> None:
        self.job = asyncio.Task(self._job(), loop=self.run.loop, context=self.context)
        self.run.calls.add(self)
        if self.run.turns is not None:
            self.run.turns.expect(self)

    async def _job(self) -> None:
        self.progress = progress = Progress()
        result = None
        error: BaseException | None = None
        if self.live:
            current_progress.set(progress)
            try:
                result = await self._dispatch(progress)
            except GeneratorExit:  # The interpreter is exiting.
                raise
            except asyncio.CancelledError:
                error = WorkerError(f"The worker for {self.trace.name} was cancelled from outside.")
            except BaseException as failure:
                error = failure
        if self.trace.worker_tag is not None and self.trace.usage is NO_USAGE:
            self._charge(self._usage_of(None, progress), None)
        self._settle_budget()
        if self.live and isinstance(error, CostLimitReached):
            # Not thrown into the controller, which might answer from fewer samples.
            self.run.abort(error)
        if self.live:
            end_trace(self.trace, "done" if error is None else "failed", result, error)
            self.finish(result, error)
        self.job = None
        if self.run.attempt is not None:
            self._record(self.run.attempt)
        self.run.call_ended(self)

    async def _dispatch(self, progress: Progress) -> Any:
        run = self.run
        tag, worker = self._route()
        if run.turns is None:
            await start_worker(worker)
            task = self._look_up(worker)
        else:
            if run.attempt is not None:
                await run.attempt.check_server(worker)
            task = await self._look_up_unstarted(worker)
        if run.turns is None or self.entry is None:
            result = await self._send(task, tag, worker, progress)
        else:
            result = await self._resume(task, tag, self.entry, run.turns, progress)
        if self.live:
            for collection in run.collections.values():
                collection.on_result(task, result)
        return result

    def _look_up(self, worker: Worker) -> Task[Any]:
        """The task as this worker gets it. Under a journal, this also finds its entry."""
        task, self.saw_start = self.task, Lifecycle.of(worker).ready
        if isinstance(task, GenerationTask):
            self.trace.task = task = self._prepare(task, worker)
        if self.run.attempt is not None:
            self.entry = self.run.attempt.look_up(self.trace.path, task, worker)
        return task

    async def _look_up_unstarted(self, worker: Worker) -> Task[Any]:
        """A replay needs no running worker, unless only its start tells what it is."""
        if not Lifecycle.of(worker).ready and learns_at_start(worker):
            with suppress(Exception):  # If the journal lacks the task, `_send` meets this again.
                await start_worker(worker)
        try:
            return self._look_up(worker)
        except Exception:  # Its fingerprint may read what its start makes.
            await start_worker(worker)
            return self._look_up(worker)

    async def _send(self, task: Task[Any], tag: Tag, worker: Worker, progress: Progress) -> Any:
        if self.allowance == 0:
            budget = self.run.settings.token_budget
            raise BudgetExceeded(f"The request's budget of {budget} tokens is spent.")
        if self.run.turns is not None:
            await start_worker(worker)
            if not self.saw_start:  # The start may have changed its fingerprint or defaults.
                task = self._look_up(worker)
                if self.entry is not None and self.entry.replays:
                    return self._replay(task, tag, self.entry)
        if self.run.attempt is not None and self.entry is not None:
            await self.run.attempt.note_server(self.entry)
        meter = self.run.scheduler.meter
        if meter is None:
            return await self._ask(task, tag, worker, progress)

        def used() -> Usage:
            return progress.usage if self.trace.usage is NO_USAGE else self.trace.usage

        async with meter.paying(task, used, self.run.rank):
            return await self._ask(task, tag, worker, progress)

    async def _ask(self, task: Task[Any], tag: Tag, worker: Worker, progress: Progress) -> Any:
        self._announce(task, tag)
        streams = self.run.streams
        if isinstance(task, GenerationTask) and (streams or task.stop_when is not None):
            tokens = TokenLog()
            result = await stream(worker, task, progress, self._show if streams else None, tokens)
            if self.entry is not None:
                self.entry.tokens = tokens.array()
        else:
            result = await worker.run_task(task)
        self._charge(self._usage_of(result, progress), result)
        return self._with_cost(self._check(result, worker))

    def _charge(self, usage: Usage, result: Any) -> None:
        meter = self.run.scheduler.meter
        if meter is not None or self.run.budget is not None:
            usage = never_free(usage, result)
        self.trace.usage = usage if meter is None else meter.priced(self.task, usage)

    def _with_cost(self, result: Any) -> Any:
        """A replayed result gets today's cost too, in place of the one that was recorded."""
        cost = self.trace.usage.cost
        if isinstance(result, Generation | Reward | Score) and result.usage.cost != cost:
            usage = result.usage.model_copy(update={"cost": cost})
            return result.model_copy(update={"usage": usage})
        return result

    async def _resume(
        self, task: Task[Any], tag: Tag, entry: "Entry", turns: "Turns", progress: Progress
    ) -> Any:
        """Like `_send`, for a request that the journal has seen before."""
        turn = turns.queue(self, entry.order)
        if entry.runs_again:
            try:
                result = await self._send(task, tag, entry.worker, progress)
            except Exception:
                if self.live:
                    await turn
                raise
            await turn
            return result
        try:
            await turn
        except asyncio.CancelledError:
            if entry.record is not None and not entry.replays:
                # Cancelled as before, so it is charged as before and refunds at the same moment.
                await turns.queue(self, entry.stopped)
                self._recall(tag, entry)
            raise
        if not entry.replays:
            return await self._send(task, tag, entry.worker, progress)
        return self._replay(task, tag, entry)

    def _replay(self, task: Task[Any], tag: Tag, entry: "Entry") -> Any:
        self._announce(task, tag)
        self._recall(tag, entry)
        if self.run.streams and isinstance(task, GenerationTask) and entry.result.raw_text:
            self._show(entry.result.raw_text)
        return self._with_cost(entry.result)

    def _announce(self, task: Task[Any], tag: Tag) -> None:
        for collection in self.run.collections.values():
            collection.on_task(task)
        self.trace.worker_tag = tag

    def _recall(self, tag: Tag, entry: "Entry") -> None:
        if entry.record is not None:
            recorded = entry.record.get("usage", {}).items()
            counts = {name: count for name, count in recorded if name in _COUNTS}
            self._charge(Usage.model_validate(counts), entry.result)
            self.trace.worker_tag, self.trace.replayed = tag, True

    def _record(self, attempt: "Attempt") -> None:
        if attempt.turns is not None:
            attempt.turns.leave(self)
        entry, self.entry = self.entry, None
        if entry is not None:
            try:
                attempt.record(self.trace, entry)
            except Exception as error:  # Not thrown into the controller, which might go on.
                self.run.abort(error)

    def _route(self) -> tuple[Tag, Worker]:
        routes = self.run.scheduler.routes
        name = tag_name(self.task.worker_tag)
        if name not in routes:
            raise UnknownTag(
                f"No worker has the tag {name!r}, which a {self.trace.name} asks for. "
                f"The known tags are {', '.join(map(repr, routes))}."
            )
        return routes[name]

    def _prepare(self, task: GenerationTask, worker: Worker) -> GenerationTask:
        if worker.defaults:
            task = with_defaults(task, worker.defaults)
        seed = self.run.settings.seed
        if seed is not None and task.seed is None:
            task = with_derived_seed(task, task_seed(seed, self.run.key, self.trace.path))
        if self.allowance is not None:
            task = task.model_copy(update={"max_tokens": self.allowance})
        return task

    def _check(self, result: Any, worker: Worker) -> Any:
        for task_type, expected in _RESULT_TYPES:
            if isinstance(self.task, task_type):
                if isinstance(result, expected):
                    break
                raise WorkerError(
                    f"{type(worker).__name__} answered a {self.trace.name} with "
                    f"{reprlib.repr(result)}. It must return a {expected.__name__}."
                )
        if self.allowance and isinstance(result, Generation) and result.finish_reason == "length":
            spent = self.trace.usage.completion_tokens >= self.allowance
            return result.model_copy(update={"budget_exceeded": spent})
        return result

    def _usage_of(self, result: Any, progress: Progress) -> Usage:
        if isinstance(self.task, CallTask):
            return NO_USAGE  # Not a model call, and its result is the user's own.
        usage = getattr(result, "usage", None)
        if not isinstance(usage, Usage) or usage is NO_USAGE:
            counted = progress.prompt_tokens or progress.completion_tokens
            return progress.usage if counted else _ONE_CALL
        return usage if usage.calls else usage.model_copy(update={"calls": 1})

    def _settle_budget(self) -> None:
        if self.run.budget is not None:
            self.run.budget.settle(self.trace.path, self.trace.usage.completion_tokens)

    def _show(self, text: str) -> None:
        if self.live:
            self.run.handle._add_chunk(text, self.branch)
