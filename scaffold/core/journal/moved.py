"""Finds the calls of version 1 that a method now makes at another path.

A path counts yields, and a vote yields once for each wave and each new answer. So when a later
release reads a sample otherwise, the calls after it move, though they ask for just the same.

A record is one sample, and a request must never count it twice. So whichever path takes a record
first has it. A task's own path goes first, since `resume.py` searches here only when no recorded
task is waiting. The task then gets a line of its own, which names the record that it took.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from scaffold.core.base.plain import plain
from scaffold.core.contracts.request import TreePath
from scaffold.core.contracts.tasks import Task
from scaffold.core.journal import codec
from scaffold.core.journal.records import TaskEnd

Placed = tuple[int, TaskEnd]
"""A record, after its place in the order."""

_SIZED = ("prompt", "prefix", "response", "continuation")


class Moved:
    def __init__(self, prompt: Any) -> None:
        self._prompt = plain(prompt, lenient=True)
        self._by_sizes: dict[tuple[int, ...], list[Placed]] = defaultdict(list)
        self._by_task: dict[str, list[Placed]] = {}
        self._takers: dict[str, TreePath] = {}

    def add(self, order: int, record: TaskEnd) -> None:
        self._by_sizes[self._sizes(record.get("task", {}))].append((order, record))

    def find(self, path: TreePath, task: Task[Any], fingerprint: str) -> list[Placed]:
        """The records of this task at any path. Those whose paths end alike come first."""
        name = codec.task_key((), task, fingerprint, None)
        if name not in self._by_task:
            # A key can only be tested. The sizes spare most tests, each of which hashes the task.
            self._by_task[name] = [
                (order, record)
                for order, record in self._by_sizes.get(self._sizes(dict(task)), ())
                if codec.task_key(tuple(record["path"]), task, fingerprint, None) == record["key"]
            ]
        return sorted(self._by_task[name], key=lambda each: _distance(path, each[1]["path"]))

    def is_free(self, record: TaskEnd, path: TreePath) -> bool:
        return self._takers.get(first_line(record), path) == path

    def take(self, record: TaskEnd, path: TreePath) -> None:
        self._takers[first_line(record)] = path

    def _sizes(self, fields: Mapping[str, Any]) -> tuple[int, ...]:
        """A record leaves out a prompt that is the request's."""
        values = map({"prompt": self._prompt, **fields}.get, _SIZED)
        return tuple(len(each) if isinstance(each, str | list | tuple) else 0 for each in values)


def first_line(record: TaskEnd) -> str:
    """Names the line that first held the result. A key alone may have several samples."""
    return record.get("moved_from", f"{record['attempt']}/{record['key']}")


def _distance(path: TreePath, other: list[int]) -> tuple[list[bool], list[int]]:
    """Orders records so that the n-th sample of a wave that moved is still its n-th."""
    return [a != b for a, b in zip(reversed(path), reversed(other), strict=False)], other
