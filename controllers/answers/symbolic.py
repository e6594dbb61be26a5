"""What the Math-Verify child runs. The parent never imports this module, and so never sympy."""

import contextlib
import dataclasses
import functools
import logging
import resource
import signal
import warnings
from collections.abc import Iterator
from typing import Any

import psutil
import sympy
from math_verify import LatexExtractionConfig, parse, verify

from scaffold.controllers.answers.magnitude import log_magnitudes
from scaffold.core.base.channel import Channel

_EXTRA_MEMORY = 1 << 30
_RELATIONS = (sympy.Rel, sympy.And)

# Between them these take a value through rounding, evaluation and simplification.
_PROBES = (sympy.Float(0.5), sympy.sqrt(2))

# Its list of units holds single letters, which turns `4t` into 4.
_LATEX = LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=dataclasses.replace(
        LatexExtractionConfig().normalization_config, units=False
    ),
)


def serve(channel: Channel) -> None:
    """Say when ready. Then reply to each `Question` of verifier.py."""
    logging.disable()
    warnings.simplefilter("ignore")
    # The first calls import and build much, which no answer should be charged for.
    if not (_usable(r"\frac{1+\sqrt{5}}{2}") and _equal("(x+1)^2", "x^2+2x+1")):
        raise RuntimeError("Math-Verify fails on a known pair. Reinstall math-verify.")
    _limit_memory()
    # The default action ends the process, even in C code. Both settings are inherited.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    channel.send("ready")
    while True:
        question, cpu_seconds = channel.receive()
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            verdict = _reply(question)
        except Exception:  # sympy raises all sorts on nonsense, MemoryError among them
            verdict = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        channel.send(verdict)


def _reply(question: str | tuple[str, ...]) -> bool | list[float]:
    if not isinstance(question, str):
        return _usable(*question) if len(question) == 1 else _equal(*question)
    parsed = _parse(question)
    # True stands for an answer that can be compared, but whose magnitude is unknown.
    return parsed is not None and (log_magnitudes(parsed) or True)


def _limit_memory() -> None:
    limit = psutil.Process().memory_info().vms + _EXTRA_MEMORY
    with contextlib.suppress(ValueError, OSError):  # on macOS, or under a lower limit
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


@functools.lru_cache(maxsize=1024)
def _parse(answer: str) -> Any:
    found = parse(
        rf"\boxed{{{answer}}}",
        [_LATEX],
        fallback_mode="no_fallback",
        extraction_mode="first_match",  # or it settles for any piece that parses
        parsing_timeout=None,
    )
    return found[0] if found else None


def _usable(answer: str) -> bool:
    """Do the work that a comparison would, so that an endless answer runs out of time alone."""
    parsed = _parse(answer)
    for value in _values(parsed):
        for probe in _PROBES:
            verify(value, probe, timeout_seconds=None)
    return parsed is not None


def _values(parsed: Any) -> Iterator[Any]:
    """The expressions inside a tuple, set, interval, relation or matrix."""
    if isinstance(parsed, sympy.MatrixBase):
        yield from parsed.flat()
    elif isinstance(parsed, sympy.Expr):
        yield parsed
    elif isinstance(parsed, sympy.Basic):
        for part in parsed.args:
            yield from _values(part)


def _equal(a: str, b: str) -> bool:
    x, y = _parse(a), _parse(b)
    # It is lenient in one direction: to `x = 1` for `1`, which we want, but also to the pair
    # `(2, 1)` for the set `{1, 2}`, which we do not.
    agree = any if isinstance(x, _RELATIONS) or isinstance(y, _RELATIONS) else all
    both_ways = (verify(*pair, timeout_seconds=None) for pair in ((x, y), (y, x)))
    return agree(both_ways) and not _far_apart(x, y)


def _far_apart(x: Any, y: Any) -> bool:
    """Its tolerance is absolute, so it finds all tiny numbers equal."""
    if not all(isinstance(value, sympy.Expr) and value.doit().is_number for value in (x, y)):
        return False
    try:
        u, v = (value.doit().evalf(strict=True) for value in (x, y))
        return bool(abs(u - v) > 1e-4 * max(abs(u), abs(v)))  # As a float, 1/500! would be 0.
    except (TypeError, ArithmeticError):  # no number that it can tell from 0
        return False
