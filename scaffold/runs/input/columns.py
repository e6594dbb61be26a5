"""Finds a column by its name in any spelling, and a nested value by its dotted path."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from scaffold.core.base.errors import ConfigError

Tiers = Sequence[Sequence[str]]
"""Column names, likeliest first. Two that are present in one tier are ambiguous."""


class Columns:
    """The columns of a file, in the order in which they first appear.

    Attributes:
        nested: The paths one level down, such as `question.stem`.
    """

    def __init__(self, file: str, records: Iterable[dict[str, Any]]) -> None:
        self.file = file
        self.rows = 0
        names: dict[str, None] = {}
        self.nested: set[str] = set()
        for record in records:
            self.rows += 1
            for name, value in record.items():
                if name not in names and isinstance(value, dict):
                    self.nested.update(f"{name}.{key}" for key in value)
                names.setdefault(name)
        self.names = list(names)

    def among(self, wanted: Collection[str]) -> list[str]:
        """The columns and paths that have one of these names."""
        return [name for name in (*self.names, *sorted(self.nested)) if is_among(name, wanted)]

    def find(self, given: str | None, tiers: Tiers = (), flag: str = "") -> str:
        """The column or path that was `given`, or else the likeliest."""
        if given in self.names:
            return given
        for tier in tiers if given is None else [[given]]:
            found = self.among(tier)
            if len(found) == 1:
                return found[0]
            if found:
                fix = f"Choose with {flag}." if flag else "Write the name exactly."
                raise ConfigError(f"{self.file} has both {found[0]!r} and {found[1]!r}. {fix}")
        if given is not None and "." in given:
            column, _, rest = given.partition(".")
            if found := self.among([column]):
                return f"{found[0]}.{rest}"
        listed = ", ".join(map(repr, [*self.names, *sorted(self.nested)][:30]))
        lacks = describe_wanted([given] if given else [], tiers, flag)
        raise ConfigError(f"{self.file} lacks {lacks} Its columns are {listed}.")


def value_at(record: dict[str, Any], path: str) -> Any:
    """The value of a column, or of a path such as `answers.text.0`. None if there is none."""
    if path in record:
        return record[path]
    value: Any = record
    for step in path.split("."):
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step):
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
        else:
            return None
    return value


def overlaps(path: str, other: str) -> bool:
    """Whether the two are the same, or one holds the other."""
    return f"{path}.".startswith(f"{other}.") or f"{other}.".startswith(f"{path}.")


def describe_wanted(named: Sequence[str], tiers: Tiers, flag: str) -> str:
    if named:
        return f"the column {named[0]!r}."
    return f"a column such as {' or '.join(map(repr, tiers[0][:2]))}. Name yours with {flag}."


def is_among(name: str, names: Collection[str]) -> bool:
    return fold(name) in map(fold, names)


def fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
