"""Tells whether the text that a user's controller returned is that of a generation that was cut.

A string carries no `finish_reason`. So it is compared with the generations that the controller
received, and the one with which it ends decides.
"""

import inspect
import reprlib
from collections.abc import Iterable
from typing import Any

from scaffold import ConfigError, Generation, GenerationTask, ParallelProcess, Steps, Task
from scaffold.controllers.answers.extract import extract_answer, is_cut, last_statement
from scaffold.controllers.base.relay import relay, wrap_branch

Exchange = tuple[object, Generation]
"""A generation, and its task if that is known."""


def watch(steps: Steps[Any], seen: list[Exchange]) -> Steps[Any]:
    """Like `yield from steps`, but adds each generation that they or their branches get."""
    if not inspect.isgenerator(steps):
        raise ConfigError(f"An inner controller returned {reprlib.repr(steps)} without yielding.")
    return relay(
        steps,
        lambda work, place: wrap_branch(work, lambda branch: watch(branch, seen)),
        lambda item, result: seen.extend(_exchanges(item, result)),
    )


def _exchanges(item: Any, result: Any) -> list[Exchange]:
    """The generations that workers gave for one yield. A branch may return one that it made up."""
    if isinstance(item, Task):
        pairs = [(item, result)]
    elif isinstance(item, ParallelProcess) and not item.ordered:
        has_task = any(isinstance(branch, Task) for branch in item.branches)
        return [(None, each) for each in result if has_task and isinstance(each, Generation)]
    else:
        pairs = list(zip(getattr(item, "branches", item), result, strict=False))
    return [pair for pair in pairs if isinstance(pair[0], Task) and isinstance(pair[1], Generation)]


def as_cut(text: str, seen: Iterable[Exchange]) -> Generation | None:
    """The text as far as it goes before a cut, or None if it ends in no cut generation."""
    own = text.strip().lower()
    sources = [(_written(task, each).strip().lower(), each) for task, each in seen]
    whole = [written for written, each in sources if not is_cut(each)]
    if own in whole or len(whole) == len(sources):
        return None

    source = next((each for written, each in sources if written == own), None)
    end = len(text.rstrip())
    if source is None:
        if not own or any(own in written for written in whole):
            return None
        source, end = _last_quoted(text, sources)
    if source is None or not is_cut(source) or extract_answer(source) == text.strip():
        return None
    added = text[end:]
    if any(map(str.isdigit, added)) or last_statement(f"{added}\n"):
        return None  # The controller has put an answer of its own after the cut.
    return Generation(
        text=text[:end] + source.text[len(source.text.rstrip()) :],
        # Without its thought, a generation that stopped within one would look whole.
        finish_reason="length" if source.finish_reason == "stop" else source.finish_reason,
        budget_exceeded=source.budget_exceeded,
    )


def _written(task: object, generation: Generation) -> str:
    """A generation's text. One that ends at once shows that its prefix was the whole answer."""
    if isinstance(task, GenerationTask) and not generation.raw_text.strip():
        return task.prefix or ""
    return generation.text


def _last_quoted(text: str, sources: list[tuple[str, Generation]]) -> tuple[Generation | None, int]:
    """The generation whose end comes last in the text, and where. The longest match wins a tie."""
    lowered = text.rstrip().lower()
    found = []
    for written, each in sources:
        quoted = lowered.lstrip() if written.endswith(lowered.lstrip()) else written
        if quoted and (start := lowered.rfind(quoted)) >= 0:
            found.append((start + len(quoted), len(quoted), not is_cut(each), each))
    if not found:
        return None, 0
    end, _, _, source = max(found, key=lambda match: match[:3])
    return source, end
