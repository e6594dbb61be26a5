"""Which stream gets what, and how others' text gets to a terminal safely."""

import ctypes
import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cache
from typing import TextIO

from rich.console import Console

# Controls but tab and newline, the overrides of writing direction, and halves of a character.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_REPEATS = 5


def printable(text: str) -> str:
    """Spell out what a terminal would obey, by character, so a stream may split anywhere."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


@contextmanager
def reserve_stdout() -> Iterator[TextIO]:
    """Give standard output to the caller alone. What others print meanwhile goes to stderr."""
    shared: TextIO = sys.stdout
    data = shared
    with ExitStack() as stack:
        if sys.stdout is sys.__stdout__:  # Child processes and C code write to the descriptor.
            data.flush()
            descriptor = data.fileno()
            copy = os.dup(descriptor)
            data = stack.enter_context(open(copy, "w", encoding=data.encoding, errors=data.errors))
            os.dup2(sys.stderr.fileno(), descriptor)
            stack.callback(os.dup2, copy, descriptor)
            stack.callback(_flush, shared)
        stack.enter_context(redirect_stdout(sys.stderr))
        yield data


def _flush(stdout: TextIO) -> None:
    """Empty Python's buffer and C's, or what they hold would follow the data at exit."""
    stdout.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)


def console(*, stderr: bool) -> Console:
    return _console(stderr, (sys.stderr if stderr else sys.stdout).isatty())


@cache
def _console(stderr: bool, is_terminal: bool) -> Console:
    """One for each stream, so that a note goes above a progress bar and not through it."""
    return Console(
        stderr=stderr,
        markup=False,
        emoji=False,
        highlight=False,
        width=None if is_terminal else 200,
    )


def note(message: str, style: str = "dim") -> None:
    """One line on standard error."""
    console(stderr=True).print(one_line(message), style=style, soft_wrap=True)


class Warnings(logging.Handler):
    """Shows the library's warnings, but not the same one for each of 10,000 rows."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._seen: Counter[object] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        self._seen[record.msg] += 1
        if self._seen[record.msg] <= _REPEATS:
            note(f"Warning: {record.getMessage()}", "yellow")
        elif self._seen[record.msg] == _REPEATS + 1:
            note("More warnings of this kind are not shown.", "yellow")
