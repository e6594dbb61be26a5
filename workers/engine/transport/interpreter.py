"""Keeps a busy Python thread from starving the engine's.

The engine gives up the interpreter's lock for every tensor operation, dozens of times a step. To
get it back from a thread that is computing, it waits for Python's switch interval: 5 ms by default.
So that interval is shortened for as long as any engine in this process has work.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SECONDS = 20e-6

_lock = threading.Lock()
_busy = 0
_usual = 0.0


@contextmanager
def quick_turns() -> Iterator[None]:
    global _busy, _usual
    with _lock:
        if not _busy:
            _usual = sys.getswitchinterval()
            sys.setswitchinterval(min(_usual, _SECONDS))
        _busy += 1
    try:
        yield
    finally:
        with _lock:
            _busy -= 1
            if not _busy:
                sys.setswitchinterval(_usual)
