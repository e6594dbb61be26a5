"""Reads back the rows of an output, so that a rerun can keep those that it cannot better."""

import csv
import json
import re
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from scaffold.runs.output.writers import Cell, check_suffix

_LONGEST_CELL = 2**31 - 1


class Unreadable(Exception):
    """A line before the last is no row. A kill tears only the last."""


def stored_rows(path: Path) -> Generator[dict[str, Any], None, None]:
    """The whole rows, by column. Those of a table hold `Cell`s."""
    suffix = check_suffix(path)
    if path.exists():
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            if suffix in (".csv", ".tsv"):
                yield from _table_rows(file, "," if suffix == ".csv" else "\t")
            else:
                yield from _json_rows(file)


def results_in(row: dict[str, Any], wanted: Iterable[str]) -> dict[str, Any]:
    """A row's results, under their plain names. They stand after any input column of that name."""
    values = {}
    for name in wanted:
        columns = [column for column in row if re.fullmatch(f"(output_)*{name}", column)]
        values[name] = row[columns[-1]] if columns else None
    if isinstance(values["usage"], Cell):
        values["usage"], values["error"] = json.loads(values["usage"]), values["error"] or None
    return values


def _json_rows(lines: Iterator[str]) -> Iterator[dict[str, Any]]:
    for line in lines:
        if (text := line.strip().removesuffix(",")) not in ("", "[", "]"):
            try:
                row = json.loads(text)
            except (RecursionError, ValueError):
                row = None
            if isinstance(row, dict):
                yield row
            elif any(map(str.strip, lines)):
                raise Unreadable


def _table_rows(lines: Iterator[str], delimiter: str) -> Iterator[dict[str, Any]]:
    last = ""

    def tracked() -> Iterator[str]:
        nonlocal last
        for last in lines:  # noqa: UP028
            yield last

    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(tracked(), delimiter=delimiter, strict=True)
    try:
        names = next(reader, [])
        for cells in reader:
            if len(cells) != len(names) or not last.endswith("\n"):
                break
            yield dict(zip(names, map(Cell, cells), strict=True))
    except csv.Error:
        pass
    if any(map(str.strip, lines)):
        raise Unreadable
