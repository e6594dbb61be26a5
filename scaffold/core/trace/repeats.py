"""Cuts from a task the start that an earlier task of its request has too.

Each step of a long answer repeats all that came before, in its prefix, its chat or its token ids.
Stored whole, the steps would grow with the square of the answer. Among sorted values, the one that
shares the longest start with a new value is one of its two neighbours, so a search is a bisection.
"""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import to_json

from scaffold.core.trace.snapshot import Node, Repeat

PROMPT_IDS = "prompt_token_ids"
_WORTH_CUTTING = 64  # Characters, about what it takes to name the earlier task.


class _Seen(NamedTuple):
    text: str
    path: list[int]


class Repeats:
    def __init__(self) -> None:
        self._seen: dict[tuple[str, type], list[_Seen]] = defaultdict(list)  # Sorted.

    def cut_task(self, node: Node) -> None:
        """Shorten the text and the lists among the fields of the node's task."""
        if "task" in node:
            fields = node["task"] = dict(node["task"])
            for name, value in fields.items():
                if isinstance(value, str):
                    fields[name] = self._cut(node, name, value, value)
                elif isinstance(value, list):
                    lines = "".join(json.dumps(item) + "\n" for item in value)
                    fields[name] = self._cut(node, name, value, lines)

    def cut_ids(self, node: Node, ids: list[int]) -> Sequence[int]:
        lines = to_json(ids)[1:-1].replace(b",", b"\n").decode() + "\n"
        return self._cut(node, PROMPT_IDS, ids, lines)

    def _cut(self, node: Node, name: str, value: Sequence[Any], text: str) -> Sequence[Any]:
        """`text` is the value itself, or for a list one line for each item."""
        if len(text) < _WORTH_CUTTING:
            return value
        seen = self._seen[name, type(value)]
        place = bisect_left(seen, (text,))
        neighbours = range(max(place - 1, 0), min(place + 1, len(seen)))
        shared, nearest = max(
            ((_shared(text, seen[each].text), each) for each in neighbours), default=(0, place)
        )
        new = _Seen(text, node["path"])
        if shared < _WORTH_CUTTING:
            seen.insert(place, new)
            return value
        base = seen[nearest]
        if shared < len(text):
            # One that the new value nearly covers is forgotten, or memory would be quadratic.
            if len(base.text) - shared <= min(256, shared // 64):
                seen[nearest] = new
            else:
                seen.insert(place, new)
        count = shared if isinstance(value, str) else text.count("\n", 0, shared)
        if count:
            node["repeats"] = {**node.get("repeats", {}), name: Repeat(path=base.path, count=count)}
        return value[count:]


def _shared(one: str, other: str) -> int:
    """The length of their common start."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one.startswith(other[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low
