"""Output rows as text, in the format that a file's name asks for."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from scaffold.core.base.errors import ConfigError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")

_NUMBER = re.compile(r"[-+]?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")
_FORMULA = re.compile(r"[\t\r]|[\s\0]*[-=+@]")


class Cell(str):
    """A table's cell as it was written, which must not be guarded twice."""


class JsonLines:
    header = footer = ""

    def row(self, row: Mapping[str, Any]) -> str:
        return json.dumps(row, ensure_ascii=False) + "\n"


class JsonArray:
    header, footer = "[", "\n]\n"
    _separator = "\n"

    def row(self, row: Mapping[str, Any]) -> str:
        separator, self._separator = self._separator, ",\n"
        return separator + json.dumps(row, ensure_ascii=False)


class Table:
    footer = ""

    def __init__(self, columns: Sequence[str], delimiter: str) -> None:
        self._columns = columns
        self._delimiter = delimiter
        self._inner_formula = _inner_formula(",;\t".replace(delimiter, ""))
        self.header = "\ufeff" + self._line(columns)  # Without the mark, Excel garbles UTF-8.

    def row(self, row: Mapping[str, Any]) -> str:
        return self._line(map(row.get, self._columns))

    def _line(self, values: Iterable[Any]) -> str:
        line = io.StringIO()
        # All in quotes, or a spreadsheet that also splits at semicolons would find new cells.
        writer = csv.writer(line, delimiter=self._delimiter, quoting=csv.QUOTE_ALL)
        writer.writerow(map(self._cell, values))
        return line.getvalue()

    def _cell(self, value: Any) -> str:
        """The value as text that a spreadsheet will not run, whichever separator it splits at."""
        if value is None or isinstance(value, Cell):
            return value or ""
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        guard = "'" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else ""
        return guard + self._inner_formula.sub(r"\g<0>'", text)


Writer = JsonLines | JsonArray | Table


def check_suffix(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ConfigError(f"The output's name must end in .jsonl, .json, .csv or .tsv: {path}.")
    return suffix


def writer_for(path: Path, columns: Sequence[str]) -> Writer:
    suffix = check_suffix(path)
    if suffix in (".csv", ".tsv"):
        return Table(columns, "," if suffix == ".csv" else "\t")
    return JsonArray() if suffix == ".json" else JsonLines()


def _inner_formula(separators: str) -> re.Pattern[str]:
    """Matches up to where a formula would start, if the file were split at one of these.

    Our quotes then count for nothing, so a line break in a cell starts a row as well. A number or
    a list item of plain words can call nothing, and is too common to disfigure.
    """
    start = rf'(?:(?P<cut>[{separators}])|[\r\n])(?:[^\S{separators}\r\n]|["\0])*+'
    harmless = r"[-+][ \d][\w .,:\]}]*?(?:(?P=cut)|[\r\n]|\Z)"
    return re.compile(rf"{start}(?=[-=+@])(?!{harmless})")
