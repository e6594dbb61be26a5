"""Finds the request that answered each row of an output. Neither file names the other's lines.

Rows and requests are mostly in one order, but a resumed run or a reordered input breaks it. So a
row gets a request whose prompt holds the row's question, from where the last row's was found on.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from scaffold.runs.view.entries import Entry

Place = tuple[object, ...]
"""Where in a row a text stands: a column, and then keys and indexes."""

_SAMPLED = 20  # Rows that show where the question stands.
_RIVALS = 32  # Requests after the first that holds the question, which may fit better.
_GUARDS = re.compile(r"'+(?=[\s\0]*[-=+@])|\A'+")


def match(
    rows: Sequence[Mapping[str, Any]], texts: Sequence[object], entries: Sequence[Entry]
) -> Iterator[Entry | None]:
    """The entry of each row, given the rows' input columns and the texts that they were given."""
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.time):
        groups[entry.listed["key"]].append(entry)
    requests = list(groups.values())
    prompts = [_unguarded(attempts[0].prompt) for attempts in requests]
    place = _place_of_question(rows[:_SAMPLED], prompts)
    cursor = 0
    for row, text in zip(rows, texts, strict=True):
        cells = dict(_texts(row, ()))
        question = cells.get(place, "")
        order = chain(range(cursor, len(requests)), range(cursor))
        first = next((at for at in order if question in prompts[at]), None)
        if first is None:
            yield None
            continue
        near = chain(range(first, len(requests)), range(first))
        rivals = (at for at in islice(near, _RIVALS) if question in prompts[at])
        wanted = cells if question else None
        cursor = max(rivals, key=lambda at: _fit(requests[at], prompts[at], wanted, text))
        del prompts[cursor]
        yield max(reversed(requests.pop(cursor)), key=lambda attempt: gave(attempt, text))


def gave(entry: Entry, text: object) -> bool:
    """Whether a row's text is the entry's output."""
    return isinstance(text, str) and _unguarded(text) == _unguarded(entry.text or "")


def _unguarded(text: str) -> str:
    """A text to compare with. A table puts an apostrophe wherever a formula could start in it."""
    return _GUARDS.sub("", text) if "'" in text else text


def _fit(
    attempts: list[Entry], prompt: str, cells: Mapping[Place, str] | None, text: object
) -> tuple[bool, int]:
    """The row's own answer counts first, and then how little of the prompt the row lacks."""
    explained = sum(len(cell) for cell in (cells or {}).values() if cell in prompt)
    return any(gave(attempt, text) for attempt in attempts), explained - len(prompt) if cells else 0


def _place_of_question(rows: Sequence[Mapping[str, Any]], prompts: list[str]) -> Place:
    """The place whose texts make up most of the prompts. One that all rows share counts once."""
    found: dict[Place, set[str]] = defaultdict(set)
    for row in rows:
        for place, text in _texts(row, ()):
            if any(text in prompt for prompt in prompts):
                found[place].add(text)
    return max(found, key=lambda at: (len(found[at]) > 1, sum(map(len, found[at]))), default=())


def _texts(value: Any, place: Place) -> Iterator[tuple[Place, str]]:
    """Indexes count from the end, where a chat has its question."""
    if isinstance(value, str) and value.startswith("[{"):  # A chat in a cell of a table.
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _texts(item, (*place, name))
    elif isinstance(value, list):
        for index, item in enumerate(value, -len(value)):
            yield from _texts(item, (*place, index))
    elif value is not None:
        yield place, _unguarded(str(value)).strip()
