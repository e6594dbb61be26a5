"""The process's one event loop, on a background thread. Every scheduler and worker runs on it."""

import asyncio
import logging
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from scaffold.core.base.errors import ConfigError

T = TypeVar("T")

logger = logging.getLogger("scaffold")

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_thread: threading.Thread | None = None


def get_loop() -> asyncio.AbstractEventLoop:
    global _loop, _thread
    with _lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            _thread = threading.Thread(target=_serve, args=(_loop,), name="scaffold", daemon=True)
            _thread.start()
        return _loop


def spawn(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Run a coroutine on the loop, from any thread."""
    return asyncio.run_coroutine_threadsafe(coroutine, get_loop())


def is_on_loop() -> bool:
    return threading.current_thread() is _thread


def refuse_on_loop(call: str, instead: str) -> None:
    """Guard a blocking call: on the loop's own thread it would wait for itself."""
    if is_on_loop():
        raise ConfigError(
            f"{call} blocks, so on the scheduler's thread it would never return. {instead}"
        )


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    # anyio ties its worker threads to the task that the loop is run for.
    root = loop.create_task(asyncio.Event().wait())
    while not root.done():
        try:
            loop.run_until_complete(root)
        except (SystemExit, KeyboardInterrupt):
            # asyncio lets these out of any task. The task has failed; the others must go on.
            logger.debug("A task tried to end the scheduler's thread.", exc_info=True)


def _forget_after_fork() -> None:
    """Threads do not survive a fork, so a child starts a loop of its own."""
    global _lock, _loop, _thread
    _lock, _loop, _thread = threading.Lock(), None, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
