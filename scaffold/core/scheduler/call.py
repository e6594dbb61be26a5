"""One task's way to its worker and back: defaults, seed, budget, journal, result and usage."""

import asyncio
import reprlib
from collections.abc import Iterable
from typing import Any

from scaffold.core.base.errors import BudgetExceeded, CostLimitReached, UnknownTag, WorkerError
from scaffold.core.contracts.partial import PartialGeneration, current_partial
from scaffold.core.contracts.request import TreePath, task_seed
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
from scaffold.core.contracts.tokens import TokenArray, TokenLog
from scaffold.core.contracts.worker import Worker
from scaffold.core.scheduler.cost import never_free
from scaffold.core.scheduler.frame import Driver, Frame, Parent
from scaffold.core.scheduler.streaming import stream
from scaffold.core.trace.tree import Trace, end_trace

_ONE_CALL = Usage(calls=1)
_RESULT_TYPES = ((GenerationTask, Generation), (RewardTask, Reward), (ScoreTask, Score))


class Call(Frame):
    __slots__ = ("allowance", "job", "partial", "task", "trace", "watched")

    def __init__(
        self,
        run: Driver,
        parent: Parent,
        task: Task[Any],
        path: TreePath,
        above: Trace,
        branch: TreePath,
    ) -> None:
        super().__init__(run, parent, branch)
        self.task = task
        self.trace = Trace(path, type(task).__name__, task)
        above.children.append(self.trace)
        self.allowance: int | None = None  # Set when the budget gave less than the task wanted.
        self.job: asyncio.Task[None] | None = None
        self.partial: PartialGeneration | None = None  # Set once the job runs.
        self.watched: TokenArray | None = None

    def start(self) -> None:
        if not self.live:
            return
        budget = self.state.budget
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
        refunds_on_its_turn = self.state.replay.call_cancelled(self)
        if self.trace.worker_tag is None and not refunds_on_its_turn:
            # No record will tell a rerun when this refund came, so it must not depend on timing.
            self._settle_budget()
        if self.job is not None and self.partial is not None:
            # A job that has not begun would be cancelled without ever running its clean-up.
            # That one finds `live` false instead.
            self.job.cancel()
        return ()

    def prepare(self, worker: Worker) -> Task[Any]:
        if not isinstance(self.task, GenerationTask):
            return self.task
        self.trace.task = task = self._prepare(self.task, worker)
        return task

    def check_budget(self) -> None:
        if self.allowance == 0:
            budget = self.state.settings.token_budget
            raise BudgetExceeded(f"The request's budget of {budget} tokens is spent.")

    async def send(self, task: Task[Any], worker: Worker) -> Any:
        meter, partial = self.state.setup.meter, self.partial or PartialGeneration()
        if meter is None:
            return await self._ask(task, worker, partial)

        result = None
        async with meter.paying(task, partial, lambda: result, self.state.rank):
            result = await self._ask(task, worker, partial)
        return result

    def recall(self, usage: Usage, result: Any) -> Any:
        self._announce()
        self._charge(usage, result)
        self.trace.replayed = True
        if isinstance(self.task, GenerationTask) and result.raw_text:
            self._show(result.raw_text)
        return self._with_cost(result)

    def recall_cancelled(self, usage: Usage) -> None:
        self._charge(usage, None)
        self.trace.worker_tag, self.trace.replayed = self._route()[0], True

    def _launch(self) -> None:
        self.job = asyncio.Task(self._job(), loop=self.state.setup.loop, context=self.context)
        self.run.call_began(self)
        self.state.replay.call_began(self)

    async def _job(self) -> None:
        self.partial = partial = PartialGeneration()
        result = None
        error: BaseException | None = None
        if self.live:
            current_partial.set(partial)
            try:
                result = await self._dispatch()
            except GeneratorExit:  # The interpreter is exiting.
                raise
            except asyncio.CancelledError:
                error = WorkerError(f"The worker for {self.trace.name} was cancelled from outside.")
            except BaseException as failure:
                error = failure
        if self.trace.worker_tag is not None and self.trace.usage is NO_USAGE:
            self._charge(self._usage_of(None, partial), None)
        self._settle_budget()
        if self.live and isinstance(error, CostLimitReached):
            # Not thrown into the controller, which might answer from fewer samples.
            self.run.abort(error)
        if self.live:
            end_trace(self.trace, "done" if error is None else "failed", result, error)
            self.finish(result, error)
        self.job = None
        try:
            self.state.replay.call_ended(self)
        except Exception as failure:  # Not thrown into the controller, which might go on.
            self.run.abort(failure)
        self.run.call_ended(self)

    async def _dispatch(self) -> Any:
        result = await self.state.replay.result(self, self._route()[1])
        if self.live:
            for collection in self.state.collections.values():
                collection.on_result(self.trace.task or self.task, result)
        return result

    async def _ask(self, task: Task[Any], worker: Worker, partial: PartialGeneration) -> Any:
        self._announce()
        streams = self.state.chunks is not None
        if isinstance(task, GenerationTask) and (streams or task.stop_when is not None):
            tokens = TokenLog()
            result = await stream(worker, task, partial, self._show if streams else None, tokens)
            self.watched = tokens.array()
        else:
            result = await worker.run_task(task)
        usage = self._usage_of(result, partial)
        self._charge(usage if self.state.budget is None else never_free(usage, result), result)
        return self._with_cost(self._check(result, worker))

    def _charge(self, usage: Usage, result: Any) -> None:
        meter = self.state.setup.meter
        if meter is not None:
            billed = self.partial.billed if self.partial else NO_USAGE
            usage = meter.priced(self.task, usage, result, billed)
        self.trace.usage = usage

    def _with_cost(self, result: Any) -> Any:
        """A replayed result gets today's cost too, in place of the one that was recorded."""
        cost = self.trace.usage.cost
        if isinstance(result, Generation | Reward | Score) and result.usage.cost != cost:
            usage = result.usage.model_copy(update={"cost": cost})
            return result.model_copy(update={"usage": usage})
        return result

    def _announce(self) -> None:
        for collection in self.state.collections.values():
            collection.on_task(self.trace.task or self.task)
        self.trace.worker_tag = self._route()[0]

    def _route(self) -> tuple[Tag, Worker]:
        routes = self.state.setup.routes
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
        seed = self.state.settings.seed
        if seed is not None and task.seed is None:
            task = with_derived_seed(task, task_seed(seed, self.state.key, self.trace.path))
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

    def _usage_of(self, result: Any, partial: PartialGeneration) -> Usage:
        if isinstance(self.task, CallTask):
            return NO_USAGE  # Not a model call, and its result is the user's own.
        usage = getattr(result, "usage", None)
        if not isinstance(usage, Usage) or usage is NO_USAGE:
            counted = partial.prompt_tokens or partial.completion_tokens
            return partial.usage if counted else _ONE_CALL
        return usage if usage.calls else usage.model_copy(update={"calls": 1})

    def _settle_budget(self) -> None:
        if self.state.budget is not None:
            self.state.budget.settle(self.trace.path, self.trace.usage.completion_tokens)

    def _show(self, text: str) -> None:
        if self.live:
            self.state.add_chunk(text, self.branch)
