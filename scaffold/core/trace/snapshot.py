"""A trace as JSON data, which is what the journal stores and what a page is made from."""

import dataclasses
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NotRequired, cast

from pydantic import BaseModel
from typing_extensions import TypedDict  # Pydantic reads no other before Python 3.12.

from scaffold.core.base.errors import describe
from scaffold.core.base.plain import plain
from scaffold.core.contracts.results import Generation, ScaffoldingOutput, Score
from scaffold.core.contracts.tasks import CallTask, Task, deciding_fields, tag_name
from scaffold.core.trace.span import Span, Status

# These can hold a gold answer or a key, so they are never written out.
_PRIVATE = frozenset({"data", "extra_body"})
_PER_TOKEN = {"token_ids", "prompt_token_ids", "logprobs"}
_DEFAULTS = {
    "tool_calls": [], "finish_reason": "stop", "budget_exceeded": False, "failed": 0, "cut_short": 0
}  # fmt: skip
BRIEF = 200  # Characters of a text.
_FEW = 20  # Items of a list.
_DEEPEST = 8


class Repeat(TypedDict):
    """A field starts with so many characters or items of that field of the task at `path`."""

    path: list[int]
    count: int


class Counts(TypedDict, total=False):
    """The fields of a `Usage` that are not at their defaults."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    calls: int
    reasoning_tokens: int
    cost: float


class StoredNote(TypedDict):
    """One call of `note`, as notes.py writes it."""

    title: str
    facts: dict[str, Any]
    samples: NotRequired[list[dict[str, Any]]]


class Node(TypedDict):
    """One generator or task. Times are seconds since its request was admitted."""

    path: list[int]
    name: str
    status: Status
    started: float
    ended: float | None
    task: NotRequired[dict[str, Any]]
    worker: NotRequired[str]
    model: NotRequired[str]
    usage: NotRequired[Counts]
    result: NotRequired[Any]
    error: NotRequired[str]
    replayed: NotRequired[bool]
    repeats: NotRequired[dict[str, Repeat]]
    notes: NotRequired[list[StoredNote]]


def outline(trace: Span, origin: float) -> Node:
    """Where a node stands, and when it ran."""
    node = Node(
        path=list(trace.path),
        name=trace.name,
        status=trace.status,
        started=round(trace.started - origin, 4),
        ended=None if trace.ended is None else round(trace.ended - origin, 4),
    )
    if trace.replayed:
        node["replayed"] = True
    return node


def snapshot(trace: Span, origin: float, prompt: Any = None) -> Node:
    """The outline with the node's content. A task's prompt is left out if it is `prompt`."""
    node = outline(trace, origin)
    if trace.task is not None:
        node["task"] = public_fields(trace.task, prompt)
    if trace.worker_tag is not None:
        node["worker"] = tag_name(trace.worker_tag)
    if trace.usage.calls:
        node["usage"] = cast(Counts, trace.usage.model_dump(exclude_defaults=True))
    if trace.error is not None:
        node["error"] = describe(trace.error)
    elif trace.result is not None:
        # A branch mostly passes on what its tasks hold already.
        is_branch = bool(trace.path) and trace.task is None
        is_brief = is_branch or isinstance(trace.task, CallTask)
        node["result"] = plain((_shorten if is_brief else _summary)(trace.result), lenient=True)
    return node


def public_fields(task: Task[Any], prompt: Any = None) -> dict[str, Any]:
    """What may be written out of a task. Its prompt is left out if it is `prompt`."""
    if isinstance(task, CallTask):  # Its arguments are the user's own, as `data` is.
        return {"fn": _name(task.fn)}
    fields = {}
    for name, value in deciding_fields(task).items():
        if name in _PRIVATE or name == "worker_tag":
            continue
        if name == "tools" and isinstance(value, list | tuple):
            value = [_name(tool) if callable(tool) else tool for tool in value]
        fields[name] = _name(value) if callable(value) else plain(value, lenient=True)
    if "prompt" in fields and fields["prompt"] == plain(prompt, lenient=True):
        del fields["prompt"]
    return fields


def _name(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


def _summary(value: Any) -> Any:
    """Our own results without their bulk."""
    if isinstance(value, Generation | Score):
        return _stated(value, _PER_TOKEN | {"raw_text", "usage", "provider_fields"})
    if isinstance(value, ScaffoldingOutput):
        summary = _stated(value, {"generation", "candidates", "messages"})
        if value.candidates:
            summary["candidates"] = [
                {"text": _shorten(each.text), "answer": each.answer, "score": each.score}
                for each in value.candidates
            ]
        return summary
    if isinstance(value, list | tuple) and any(isinstance(item, BaseModel) for item in value):
        return [_summary(item) for item in value]
    return value


def _stated(model: BaseModel, but: set[str]) -> dict[str, Any]:
    return {
        name: value
        for name, value in model
        if name not in but and value is not None
        if name not in _DEFAULTS or value != _DEFAULTS[name]
    }


def _shorten(value: Any, depth: int = 0) -> Any:
    """The start of a value, found without going through the whole of it."""
    if isinstance(value, str):
        return value[:BRIEF] + "…" if len(value) > BRIEF else value
    if value is None or isinstance(value, int | float | bytes | bytearray | memoryview | range):
        return value
    if depth > _DEEPEST:
        return "…"
    if isinstance(value, Generation | Score | ScaffoldingOutput):
        summary = _summary(value)  # Its candidates are short, and the page counts their votes.
        return {
            name: item if name == "candidates" else _shorten(item, depth + 1)
            for name, item in summary.items()
        }
    if isinstance(value, BaseModel):
        value = dict(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {name: _shorten(item, depth + 1) for name, item in islice(value.items(), BRIEF)}
    if isinstance(value, Sequence | set | frozenset):
        return [_shorten(item, depth + 1) for item in islice(value, _FEW)]
    return value
