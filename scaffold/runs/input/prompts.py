"""A file of prompts: which column or template makes the prompt, and what stays beside it."""

import hashlib
import json
import re
import reprlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.tasks import Message
from scaffold.runs.input.records import Format, Records, open_records

Tiers = Sequence[Sequence[str]]
"""Column names, likeliest first. Two that are present in one tier are ambiguous."""

_PROMPT_COLUMNS: Tiers = (
    ("prompt", "question", "problem", "messages", "instruction", "query", "input"),
    ("text", "prompts", "questions"),
)
# `{name}` is a field and `{{name}}` is the text `{name}`. LaTeX and JSON keep their braces.
_NAME = r"[^\W\d][\w -]*"
_BRACES = re.compile(
    rf"\\[a-zA-Z]{{2,}}(?:\{{[^{{}}]*\}})+|\{{(?P<text>\{{{_NAME}\}})\}}|\{{(?P<field>{_NAME})\}}"
)
_JSON_LIST = re.compile(r"\s*\[\s*[{\]]")


@dataclass(frozen=True)
class Row:
    """`columns` is the whole record, and `data` is the record without the prompt's column."""

    place: str
    prompt: str | list[Message]
    columns: dict[str, Any]
    data: dict[str, Any]


class Prompts:
    """Iterates over a file's rows. All are checked first, so a broken one costs no compute.

    Attributes:
        columns: Every column's name, in the order in which they first appear.
        used: The columns from which the prompts are made.
    """

    def __init__(
        self,
        name: str,
        records: Records,
        column: str | None,
        template: str | None,
        limit: int | None,
    ) -> None:
        self.name = name
        self._records = records
        self._template = template
        names: dict[str, None] = {}
        self._count = 0
        for _, columns in islice(records(), limit):
            names.update(dict.fromkeys(columns))
            self._count += 1
        if not self._count:
            raise ConfigError(f"{name} holds no prompts.")
        self.columns = list(names)
        if template is None:
            found = self.find_column(column, _PROMPT_COLUMNS, "--prompt-column")
            self._fields = {found: found}
        else:
            self._fields = {each: self.find_column(each) for each in _fields_of(template)}
        self.used = list(self._fields.values())
        self._digests: dict[int, str] = {}
        self.digest(self._count)  # Which makes every prompt.

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        for place, columns in islice(self._records(), self._count):  # The file may be growing.
            if self._template is None:
                [name] = self.used
                data = {key: value for key, value in columns.items() if key != name}
                yield Row(place, _as_prompt(place, name, columns.get(name)), columns, data)
            else:
                yield Row(place, self._fill(self._template, place, columns), columns, columns)

    def digest(self, count: int) -> str:
        """A hash of the first `count` rows, whatever the format that they were saved in."""
        if count not in self._digests:
            digest = hashlib.sha256()
            for row in islice(self, count):
                digest.update(json.dumps([row.prompt, row.columns], sort_keys=True).encode())
            self._digests[count] = digest.hexdigest()
        return self._digests[count]

    def find_column(self, given: str | None, tiers: Tiers = (), flag: str = "") -> str:
        """The column that was `given`, or else the likeliest, in any letter case."""
        if given in self.columns:
            return given
        for tier in tiers if given is None else [[given]]:
            found = [name for name in self.columns if _is_among(name, tier)]
            if len(found) == 1:
                return found[0]
            if found:
                fix = f"Choose with {flag}." if flag else "Write the name exactly."
                raise ConfigError(f"{self.name} has both {found[0]!r} and {found[1]!r}. {fix}")
        listed = ", ".join(map(repr, self.columns[:30]))
        lacks = _describe([given] if given else [], tiers, flag)
        raise ConfigError(f"{self.name} lacks {lacks} Its columns are {listed}.")

    def _fill(self, template: str, place: str, columns: dict[str, Any]) -> str:
        def replace(found: re.Match[str]) -> str:
            if found["field"] is None:
                return found["text"] or found[0]
            value = columns.get(self._fields[found["field"]])
            if value is None:
                raise ConfigError(f"{place}: the template needs {found[0]}, which is missing.")
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

        return _BRACES.sub(replace, template)


@contextmanager
def open_prompts(
    path: Path,
    *,
    column: str | None = None,
    template: str | None = None,
    limit: int | None = None,
    format: Format | None = None,
    encoding: str | None = None,
) -> Iterator[Prompts]:
    """Open a file of prompts, or standard input for "-"."""
    if column is not None and template is not None:
        raise ConfigError("Give --prompt-column or --template, not both.")
    named = _fields_of(template) if template is not None else [column] if column else []
    names = named or [name for tier in _PROMPT_COLUMNS for name in tier]
    with open_records(
        path,
        lambda name: _is_among(name, names),
        _describe(named, _PROMPT_COLUMNS, "--prompt-column"),
        format=format,
        encoding=encoding,
    ) as records:
        name = "standard input" if str(path) == "-" else str(path)
        yield Prompts(name, records, column, template, limit)


def _describe(named: Sequence[str], tiers: Tiers, flag: str) -> str:
    if named:
        return f"the column {named[0]!r}."
    return f"a column such as {' or '.join(map(repr, tiers[0][:2]))}. Name yours with {flag}."


def _is_among(name: str, names: Collection[str]) -> bool:
    return _fold(name) in map(_fold, names)


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _fields_of(template: str) -> list[str]:
    fields = [found["field"] for found in _BRACES.finditer(template) if found["field"]]
    if not fields:
        raise ConfigError('The template names no column. Write one in braces: "Solve: {problem}".')
    return fields


def _as_prompt(place: str, name: str, value: Any) -> str | list[Message]:
    if isinstance(value, str) and _fold(name) == "messages" and _JSON_LIST.match(value):
        try:  # A chat in a cell of a table.
            value = json.loads(value)
        except (RecursionError, ValueError) as error:
            raise ConfigError(f"{place}: {name!r} is invalid JSON: {error}.") from None
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise ConfigError(f"{place}: {name!r} is empty or missing. Fill it in, or drop the row.")
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(map(_is_message, value)):
        # Parquet gives every message the fields of all, and templates ask which are present.
        return [{k: v for k, v in m.items() if v is not None or k == "content"} for m in value]
    raise ConfigError(
        f"{place}: {name!r} must be text or a list of messages that each have a 'role', "
        f"not {reprlib.repr(value)}."
    )


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str)
