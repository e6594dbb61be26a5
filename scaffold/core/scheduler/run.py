"""One request, from admission to its resolved handle."""

import reprlib
from asyncio import TimerHandle
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from scaffold.core.base.errors import ConfigError, RequestCancelled
from scaffold.core.base.loop import logger
from scaffold.core.contracts.task_collections import TaskCollection
from scaffold.core.contracts.tasks import Tag, current_defaults, tag_name
from scaffold.core.scheduler.budget import Budget
from scaffold.core.scheduler.call import Call
from scaffold.core.scheduler.frame import Frame
from scaffold.core.scheduler.handle import ScaffoldingResult
from scaffold.core.scheduler.process import Process
from scaffold.core.trace.span import Status
from scaffold.core.trace.tree import Trace, end_trace

if TYPE_CHECKING:
    from scaffold.core.journal.attempt import Attempt
    from scaffold.core.journal.turns import Turns
    from scaffold.core.scheduler.scheduler import Scheduler

# How long a finished request waits for its cancelled tasks to stop and report their tokens.
GRACE_SECONDS = 2.0


class Run:
    __slots__ = (  # noqa: RUF023
        "scheduler", "loop", "handle", "settings", "key", "streams", "budget", "collections",
        "rank", "context", "calls", "attempt", "turns", "_steps", "_root", "_outcome", "_timer",
    )  # fmt: skip

    def __init__(self, scheduler: "Scheduler", handle: ScaffoldingResult) -> None:
        self.scheduler = scheduler
        self.loop = scheduler.loop
        self.handle = handle
        self.settings = settings = handle._settings
        self.key = handle._key
        self.rank = next(scheduler.admissions)
        self.context = handle._context.copy()
        self.context.run(current_defaults.set, partial(_defaults_of, scheduler))
        self.streams = handle._chunks is not None
        self.budget = None if settings.token_budget is None else Budget(settings.token_budget)
        self.collections: dict[str, TaskCollection] = {}
        self.calls: set[Call] = set()  # Those with a job, which this also keeps alive.
        self.attempt: Attempt | None = None  # With a journal.
        self.turns: Turns | None = None  # With a journal that knows this request.
        self._steps: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._root: Process | None = None
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._timer: TimerHandle | None = None

    def start(self) -> None:
        controller, request = self.scheduler.controller, self.handle.request
        trace = self.handle._trace = Trace((), self.scheduler.controller_name)
        try:
            self._begin_attempt(trace)
            for name, factory in getattr(controller, "task_collections", {}).items():
                self.collections[name] = factory()
            if self.scheduler.output_collections:
                self.handle._collections = self.collections
            generator = self.context.run(controller, request.prompt, **request.kwargs)
            if not isinstance(generator, GeneratorType):
                raise ConfigError(
                    f"{trace.name} returned {reprlib.repr(generator)} without yielding. "
                    "A controller is a generator: `result = yield GenerationTask(prompt=prompt)`."
                )
        except BaseException as error:
            end_trace(trace, "failed", None, error)
            self._outcome = (None, error)
        else:
            if self.settings.timeout is not None:
                self._timer = self.loop.call_later(self.settings.timeout, self._time_out)
            self._root = Process(self, self, generator, trace, ())
            self._root.start()
        self._drain()

    def abort(self, error: BaseException) -> None:
        """Cancel the whole tree, and fail the request with this error."""
        if self._root is not None:
            root = self._root
            self.cancel_frames([root])
            status: Status = "cancelled" if isinstance(error, RequestCancelled) else "failed"
            end_trace(root.trace, status, None, error)
            self.settle(root, None, error)
            self._drain()

    def soon(self, step: Callable[..., None], *args: Any) -> None:
        self._steps.append((step, args))

    def later(self, seconds: float, step: Callable[[], None]) -> TimerHandle:
        def fire() -> None:
            step()
            self._drain()

        return self.loop.call_later(seconds, fire)

    def cancel_frames(self, frames: Iterable[Frame]) -> None:
        stack = list(frames)
        while stack:
            frame = stack.pop()
            if frame.live:
                frame.live = False
                stack.extend(frame.close())

    def settle(self, child: Frame, value: Any, error: BaseException | None) -> None:
        self._root = None
        self._outcome = (value, error)
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self.loop.call_later(GRACE_SECONDS, self._give_up) if self.calls else None

    def call_ended(self, call: Call) -> None:
        self.calls.discard(call)
        self._drain()

    def _begin_attempt(self, trace: Trace) -> None:
        recording, prompt = self.handle._recording, self.handle.request.prompt
        if recording is not None:
            from scaffold.core.journal.attempt import Attempt

            self.attempt = Attempt(*recording, self.key, prompt, self.settings, trace)
            self.turns = self.attempt.turns

    def _drain(self) -> None:
        steps = self._steps
        while steps:
            step, args = steps.popleft()
            step(*args)
        # Only now, so that the next step of a branch competes for what its last step refunded.
        if self.budget is not None:
            self.budget.grant()
        if self.turns is not None:
            self.turns.advance()
        if self._outcome is not None and not self.calls:
            self._resolve(*self._outcome)

    def _time_out(self) -> None:
        self.abort(TimeoutError(f"The request did not finish in {self.settings.timeout:g} s."))

    def _give_up(self) -> None:
        logger.warning(
            "%d cancelled task(s) still run after %g s. A worker's run_task must stop when it is "
            "cancelled.",
            len(self.calls),
            GRACE_SECONDS,
        )
        if self._outcome is not None:
            self._resolve(*self._outcome)

    def _resolve(self, output: Any, error: BaseException | None) -> None:
        self._outcome = None
        if self._timer is not None:
            self._timer.cancel()
        if self.attempt is not None:
            try:
                self.attempt.end()
            except Exception as failure:
                output, error = None, error or failure
        self.handle._resolve(output, error)
        self.scheduler.release(self.handle)


def _defaults_of(scheduler: "Scheduler", tag: Tag) -> Mapping[str, Any]:
    route = scheduler.routes.get(tag_name(tag))
    return {} if route is None else route[1].defaults
