"""What the list shows of a request, which is all that the page reads before it opens."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scaffold.core.trace.shown import candidates_of
from scaffold.core.trace.snapshot import Node
from scaffold.runs.view.attempts import Attempt

PREVIEW = 240
SAMPLING = ("temperature", "top_p", "max_tokens")
_WORTH_DROPPING = 40  # Characters that all questions start with.
_COST_LIMIT = re.compile(r"Spent \S+ of a limit of \S+")  # A journal keeps only an error's text.


@dataclass(eq=False)
class Entry:
    """One line of the list: an attempt, a row of an output, or the two together.

    Attributes:
        listed: The fields that the page gets.
        prompt: All the prompt's text.
        question: The part of it that the user wrote last.
        text: The output's text.
        settings: None is a setting that was left unset. One that is absent is unknown.
    """

    listed: dict[str, Any]
    prompt: str = ""
    question: str = ""
    text: str | None = None
    time: float = 0.0
    controller: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    models: dict[str, str] = field(default_factory=dict)


def entry_of(attempt: Attempt, trace: int) -> Entry:
    """`trace` is the number under which the page holds the attempt's tree."""
    start, nodes = attempt
    root, result = nodes[0], nodes[0].get("result")
    output = result if isinstance(result, Mapping) else {}
    text = as_text(output.get("text", result))
    tasks = [node for node in nodes if "task" in node]
    usage: Counter[str] = Counter()
    for task in tasks:
        usage.update(task.get("usage", {}))
    listed = {
        "trace": trace,
        "key": start["request"],
        "status": _status(root),
        "answer": as_text(output.get("answer"))[:PREVIEW],
        "gist": root.get("error", text)[:PREVIEW],
        "usage": dict(usage),
        "seconds": _finite(max(node["ended"] or node["started"] for node in nodes)),
        "failed": max(_failures(nodes), _count(output.get("failed"))),
        "cut": _count(output.get("cut_short")) or int(output.get("finish_reason") == "length"),
        "cancelled": sum(task["status"] == "cancelled" for task in tasks),
        "counted": _counted_note(root),
    }
    first = next((task["task"] for task in tasks if task["name"] == "GenerationTask"), None)
    sampling = {} if first is None else {name: first.get(name) for name in SAMPLING}
    return Entry(
        listed,
        prompt=as_text(start["prompt"]),
        question=_question(start["prompt"]),
        text=text,
        time=_finite(start["time"]),
        controller=start["controller"],
        settings=sampling | {"seed": None} | start["settings"],
        models={task.get("worker", ""): task["model"] for task in tasks[::-1] if "model" in task},
    )


def questions(entries: Sequence[Entry]) -> list[str]:
    """The start of each question, less the instructions or examples that all of them open with."""
    texts = [entry.question for entry in entries]
    known = set(filter(None, texts))
    shared = os.path.commonprefix(list(known)) if len(known) > 1 else ""  # noqa: RUF071
    cut = shared.rfind("\n") + 1
    if len(shared) - cut > PREVIEW // 2:
        cut = shared.rfind(" ", 0, -_WORTH_DROPPING) + 1
    if cut < _WORTH_DROPPING:
        return [text[:PREVIEW] for text in texts]
    return [f"… {text[cut : cut + PREVIEW]}" if text else "" for text in texts]


def as_text(value: Any) -> str:
    """A prompt, an answer or a cell, as a person would read it."""
    if isinstance(value, str):
        return value
    if _is_chat(value):
        return "\n\n".join(as_text(message.get("content")) for message in value)
    if isinstance(value, list) and value and all(map(_is_part, value)):
        return " ".join(as_text(part.get("text", f"[{part['type']}]")) for part in value)
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _status(root: Node) -> str:
    """A request that the cost limit stopped has not failed. It goes on when its run is resumed."""
    is_stopped = _COST_LIMIT.fullmatch(root.get("error", ""))
    return "unfinished" if root["status"] == "running" or is_stopped else root["status"]


def _question(prompt: Any) -> str:
    asked = [turn for turn in prompt if turn["role"] == "user"] if _is_chat(prompt) else None
    return as_text(asked[-1:] if asked else prompt)


def _is_chat(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(item, Mapping) and "role" in item for item in value)


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) and "type" in value


def _failures(nodes: Sequence[Node]) -> int:
    """The places below the root where an error arose. A spent budget is no failure."""
    failed = [node for node in nodes[1:] if node["status"] == "failed"]
    passed_on = {tuple(node["path"][:-2]) for node in failed}
    return sum(
        tuple(node["path"]) not in passed_on and node.get("task", {}).get("max_tokens") != 0
        for node in failed
    )


def _counted_note(root: Node) -> int | None:
    """The place of the note whose samples are the output's candidates, which a row grades."""
    answers = [candidate.get("answer") for candidate in candidates_of(root)]
    notes = root.get("notes", [])
    for place in reversed(range(len(notes))):
        stored, listed = notes[place].get("samples", []), notes[place]["facts"].get("samples")
        try:
            samples = [stored[each["$sample"]] for each in listed or ()]
        except (LookupError, TypeError):  # A user's fact of that name.
            continue
        if answers and answers == [each.get("answer") for each in samples if "error" not in each]:
            return place
    return None


def _count(value: Any) -> int:
    return value if type(value) is int else 0


def _finite(number: float) -> float:
    return number if math.isfinite(number) else 0.0
