"""Puts a result's `prompt_token_ids` together again from the lines that hold its parts."""

from typing import Any

from scaffold.core.journal.records import TaskEnd
from scaffold.core.trace.repeats import PROMPT_IDS

_REMEMBERED = 64  # The next step mostly continues one of the last few.


class PromptIds:
    def __init__(self) -> None:
        self._lines: dict[tuple[str, str], TaskEnd] = {}
        self._latest: dict[str, TaskEnd] = {}
        self._whole: dict[tuple[str, str], list[int]] = {}

    def add(self, record: TaskEnd) -> None:
        if _part(record) is not None:
            self._lines[_name(record)] = self._latest[record["key"]] = record

    def of(self, record: TaskEnd) -> list[int] | None:
        """None if a line that holds a part is lost."""
        chain: dict[tuple[str, str], TaskEnd] = {}
        line: TaskEnd | None = record
        while line is not None and _name(line) not in self._whole:
            if _name(line) in chain:  # Only damage makes a circle.
                return None
            chain[_name(line)] = line
            if _repeated(line):
                # The task of a lost line runs again, and its new line has the same ids.
                base = line.get("ids_from", "")
                line = self._lines.get((line["attempt"], base)) or self._latest.get(base)
                if line is None:
                    return None
            else:
                line = None
        ids = [] if line is None else self._whole[_name(line)].copy()
        for link in reversed(chain.values()):
            part, count = _part(link), _repeated(link)
            if part is None or not 0 <= count <= len(ids):
                return None
            ids[count:] = part
        self._whole[_name(record)] = ids
        if len(self._whole) > _REMEMBERED:
            del self._whole[next(iter(self._whole))]
        return ids.copy()


def _name(record: TaskEnd) -> tuple[str, str]:
    return record["attempt"], record["key"]


def _repeated(record: TaskEnd) -> int:
    repeat = record.get("repeats", {}).get(PROMPT_IDS)
    return 0 if repeat is None else repeat["count"]


def _part(record: TaskEnd) -> list[int] | None:
    result: Any = record.get("result")
    ids = result.get(PROMPT_IDS) if isinstance(result, dict) else None
    return ids if isinstance(ids, list) and {int}.issuperset(map(type, ids)) else None
