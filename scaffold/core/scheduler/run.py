"""One request, from admission to its resolved handle."""

import reprlib
from asyncio import TimerHandle
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import GeneratorType
from typing import Any

from scaffold.core.base.errors import ConfigError, RequestCancelled
from scaffold.core.base.loop import logger
from scaffold.core.contracts.tasks import Tag, current_defaults, tag_name
from scaffold.core.scheduler.budget import Budget
from scaffold.core.scheduler.frame import Frame
from scaffold.core.scheduler.generators import GeneratorFrame
from scaffold.core.scheduler.state import RequestState, Setup
from scaffold.core.trace.span import Status
from scaffold.core.trace.tree import Trace, end_trace

# How long a finished request waits for its cancelled tasks to stop and report their tokens.
GRACE_SECONDS = 2.0


class Run:
    """The `Driver` of a request's frames, and the parent of its root."""

    __slots__ = ("_calls", "_on_end", "_outcome", "_root", "_steps", "_timer", "context", "state")

    def __init__(self, state: RequestState, on_end: Callable[[RequestState], None]) -> None:
        self.state = state
        self.context = state.context.copy()
        self.context.run(current_defaults.set, partial(_defaults_of, state.setup))
        self._on_end = on_end
        self._calls: set[Frame] = set()  # Those with a job, which this also keeps alive.
        self._steps: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._root: GeneratorFrame | None = None
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._timer: TimerHandle | None = None

    def start(self) -> None:
        state, settings = self.state, self.state.settings
        controller, request = state.setup.controller, state.request
        trace = state.trace = Trace((), getattr(controller, "__name__", type(controller).__name__))
        if settings.token_budget is not None:
            state.budget = Budget(settings.token_budget)
        try:
            if state.open_replay is not None:
                state.replay = state.open_replay(state, trace)
            for name, factory in getattr(controller, "task_collections", {}).items():
                state.collections[name] = factory()
            state.shows_collections = state.setup.shows_collections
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
            if settings.timeout is not None:
                self._timer = self.state.setup.loop.call_later(settings.timeout, self._time_out)
            self._root = GeneratorFrame(self, self, generator, trace, ())
            self._root.start()
        self._drain()

    def abort(self, error: BaseException) -> None:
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

        return self.state.setup.loop.call_later(seconds, fire)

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
        loop = self.state.setup.loop
        self._timer = loop.call_later(GRACE_SECONDS, self._give_up) if self._calls else None

    def call_began(self, call: Frame) -> None:
        self._calls.add(call)

    def call_ended(self, call: Frame) -> None:
        self._calls.discard(call)
        self._drain()

    def _drain(self) -> None:
        steps = self._steps
        while steps:
            step, args = steps.popleft()
            step(*args)
        # Only now, so that the next step of a branch competes for what its last step refunded.
        if self.state.budget is not None:
            self.state.budget.grant()
        self.state.replay.advance()
        if self._outcome is not None and not self._calls:
            self._resolve(*self._outcome)

    def _time_out(self) -> None:
        seconds = self.state.settings.timeout
        self.abort(TimeoutError(f"The request did not finish in {seconds:g} s."))

    def _give_up(self) -> None:
        logger.warning(
            "%d cancelled task(s) still run after %g s. A worker's run_task must stop when it is "
            "cancelled.",
            len(self._calls),
            GRACE_SECONDS,
        )
        if self._outcome is not None:
            self._resolve(*self._outcome)

    def _resolve(self, output: Any, error: BaseException | None) -> None:
        self._outcome = None
        if self._timer is not None:
            self._timer.cancel()
        try:
            self.state.replay.end()
        except Exception as failure:
            output, error = None, error or failure
        self.state.resolve(output, error)
        self._on_end(self.state)


def _defaults_of(setup: Setup, tag: Tag) -> Mapping[str, Any]:
    route = setup.routes.get(tag_name(tag))
    return {} if route is None else route[1].defaults
