"""Waits for the many requests of one `generate` or `generate_iter` call, on the caller's thread."""

import reprlib
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sized
from queue import SimpleQueue
from typing import Any

from scaffold.core.base.errors import RequestCancelled, describe
from scaffold.core.base.loop import logger
from scaffold.core.progress_bar import progress_bar
from scaffold.core.scheduler.handle import OnDone, ScaffoldingResult
from scaffold.core.scheduler.scheduler import Scheduler

Submit = Callable[[list[Any], OnDone | None], list[ScaffoldingResult]]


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
        scheduler.loop.call_soon_threadsafe(scheduler.cancel, handles)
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
) -> Generator[ScaffoldingResult, None, None]:
    """Yield finished handles, with at most `window` prompts read but not yet yielded."""
    source = iter(prompts)
    in_order: deque[ScaffoldingResult] = deque()
    arrived: SimpleQueue[ScaffoldingResult] = SimpleQueue()
    owed: set[ScaffoldingResult] = set()
    reading, source_error, count = True, None, 0
    try:
        with progress_bar(progress, len(prompts) if isinstance(prompts, Sized) else None) as show:
            while reading or owed:
                if reading and len(owed) < window:
                    try:
                        [handle] = submit([next(source)], None if ordered else arrived.put)
                    except StopIteration:
                        reading = False
                    except Exception as error:  # First deliver the work that is under way.
                        reading, source_error = False, error
                    else:
                        owed.add(handle)
                        if ordered:
                            in_order.append(handle)
                    # A slow source, such as a pipe, must not hold back what has finished.
                    if not (in_order and in_order[0].done) and arrived.empty():
                        continue
                handle = in_order.popleft() if ordered else arrived.get()
                handle._wait(None)
                owed.remove(handle)
                _log_failure(handle)
                count += 1
                show(count)
                yield handle
    finally:
        if owed:
            scheduler.loop.call_soon_threadsafe(scheduler.cancel, owed)
    if source_error is not None:
        raise source_error


def _log_failure(handle: ScaffoldingResult) -> None:
    error = handle.error
    if error is not None and not isinstance(error, RequestCancelled):
        prompt = reprlib.repr(handle.request.prompt)
        # An error can quote a model, whose text must not reach a terminal as control codes.
        cause = "".join(c if c.isprintable() else repr(c)[1:-1] for c in describe(error))
        logger.warning("The request for %s failed: %s", prompt, cause)
