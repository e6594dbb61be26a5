"""Waits for the many requests of one `generate` or `generate_iter` call, on the caller's thread."""

import asyncio
import reprlib
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sized
from concurrent.futures import Future
from typing import Any, Self

from scaffold.core.base.errors import CostLimitReached, RequestCancelled, describe
from scaffold.core.base.loop import logger, refuse_on_loop
from scaffold.core.progress_bar import progress_bar
from scaffold.core.scheduler.handle import NESTING_HINT, ScaffoldingResult, cancel_all
from scaffold.core.scheduler.scheduler import Scheduler

OnDone = Callable[[ScaffoldingResult], None]
Submit = Callable[[list[Any], OnDone | None], list[ScaffoldingResult]]
Steps = Generator[ScaffoldingResult | Future[ScaffoldingResult], None, None]
"""Finished handles, and between them the futures that the reader must wait for."""


class Results(Generator[ScaffoldingResult, None, None]):
    """What `generate_iter` returns: a generator that `async for` can read too."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def send(self, value: None) -> ScaffoldingResult:
        refuse_on_loop("generate_iter()", f"Use `async for`. {NESTING_HINT}")
        while isinstance(step := next(self._steps), Future):
            try:
                step.result()
            except BaseException:  # Ctrl-C
                self.close()
                raise
        return step

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> ScaffoldingResult:
        self.close()
        raise error

    def close(self) -> None:
        self._steps.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ScaffoldingResult:
        while isinstance(step := next(self._steps, None), Future):
            try:
                await asyncio.wrap_future(step)
            except BaseException:
                self.close()
                raise
        if step is None:
            raise StopAsyncIteration
        return step

    async def aclose(self) -> None:
        self.close()


def wait_for_all(
    scheduler: Scheduler, submit: Submit, prompts: list[Any], progress: bool | None
) -> list[ScaffoldingResult]:
    finished = 0
    all_done = threading.Event()

    def on_done(handle: ScaffoldingResult) -> None:
        nonlocal finished
        finished += 1
        _log_failure(handle)
        if finished == len(prompts):
            all_done.set()

    handles = submit(prompts, on_done)
    try:
        with progress_bar(progress, len(handles)) as show:
            while handles and not all_done.wait(0.1):
                show(finished)
    except BaseException:  # Ctrl-C
        cancel_all(scheduler, handles)
        raise
    return handles


def iterate(
    scheduler: Scheduler,
    submit: Submit,
    prompts: Iterable[Any],
    *,
    window: int,
    ordered: bool,
    progress: bool | None,
) -> Steps:
    """Yield finished handles, with at most `window` prompts read but not yet yielded."""
    source = iter(prompts)
    # A turn is for its own request, or without `ordered` for whichever request ends next.
    turns: deque[Future[ScaffoldingResult]] = deque()
    open_turns: deque[Future[ScaffoldingResult]] = deque()
    owed: set[ScaffoldingResult] = set()
    reading, source_error, count = True, None, 0

    def take_next_turn(handle: ScaffoldingResult) -> None:
        open_turns.popleft().set_result(handle)

    try:
        with progress_bar(progress, len(prompts) if isinstance(prompts, Sized) else None) as show:
            while reading or owed:
                if reading and len(owed) < window:
                    turn: Future[ScaffoldingResult] = Future()
                    turn.set_running_or_notify_cancel()  # A cancelled reader must not cancel it.
                    if not ordered:
                        open_turns.append(turn)
                    try:
                        on_done = turn.set_result if ordered else take_next_turn
                        [handle] = submit([next(source)], on_done)
                    except StopIteration:
                        reading = False
                    except Exception as error:  # First deliver the work that is under way.
                        reading, source_error = False, error
                    else:
                        owed.add(handle)
                        turns.append(turn)
                    # A slow source, such as a pipe, must not hold back what has finished.
                    if not (turns and turns[0].done()):
                        continue
                if not turns[0].done():
                    yield turns[0]
                handle = turns.popleft().result()
                owed.remove(handle)
                _log_failure(handle)
                count += 1
                show(count)
                yield handle
    finally:
        if owed:
            cancel_all(scheduler, owed)
    if source_error is not None:
        raise source_error


def _log_failure(handle: ScaffoldingResult) -> None:
    error = handle.error
    if error is not None and not isinstance(error, RequestCancelled | CostLimitReached):
        prompt = reprlib.repr(handle.request.prompt)
        # An error can quote a model, whose text must not reach a terminal as control codes.
        cause = "".join(c if c.isprintable() else repr(c)[1:-1] for c in describe(error))
        logger.warning("The request for %s failed: %s", prompt, cause)
