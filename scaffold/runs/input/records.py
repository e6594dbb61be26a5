"""Any supported file as a series of records, which can be read more than once."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic_core import from_json, to_json

from scaffold.core.base.errors import ConfigError, describe
from scaffold.runs.input.json_file import json_values, key_of_records
from scaffold.runs.input.sources import Source, sources_of
from scaffold.runs.input.table_file import check_title, find_header, table_rows
from scaffold.runs.input.text_file import RECORD_LIMIT, TOO_LONG, TextFile

Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "lines"]
Placed = Iterator[tuple[str, dict[str, Any]]]
"""Records with their places. A place reads "prompts.csv, line 3"."""

_SUFFIXES: dict[str, Format] = {
    ".csv": "csv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".tsv": "tsv",
}
_JSON_START = re.compile(r'\s*(?:\{\s*"|\[\s*[{\["])')


@dataclass(frozen=True)
class Wanted:
    """The prompt's column, by which a header or a list of rows is recognised.

    Attributes:
        description: How an error names the column.
    """

    matches: Callable[[str], bool]
    description: str


@dataclass(frozen=True)
class _Shard:
    read: Callable[[], Placed]
    delimiter: str | None = None


@dataclass(frozen=True)
class Records:
    """Each iteration starts from the first record."""

    shards: list[_Shard]

    def __iter__(self) -> Placed:
        for shard in self.shards:
            yield from shard.read()

    @property
    def has_semicolons(self) -> bool:
        """A spreadsheet separates cells by semicolons where the comma is the decimal mark."""
        return any(shard.delimiter == ";" for shard in self.shards)


@contextmanager
def open_records(
    path: Path, wanted: Wanted, format: Format | None, encoding: str | None
) -> Iterator[Records]:
    """Open a file, a folder of them, or standard input for "-"."""
    with tempfile.TemporaryDirectory() as scratch:
        sources = sources_of(path, Path(scratch))
        yield Records([_shard(source, wanted, format, encoding) for source in sources])


def _shard(source: Source, wanted: Wanted, format: Format | None, encoding: str | None) -> _Shard:
    format = format or _SUFFIXES.get(source.suffix)
    if format == "parquet" or (format is None and source.head().startswith(b"PAR1")):
        return _Shard(partial(_parquet, source.path, source.name))
    file = TextFile(source.path, source.name, encoding)
    start = next(file.blocks(), "")
    if format in ("json", "jsonl") or (format is None and _JSON_START.match(start)):
        under = key_of_records(file, wanted.matches)
        return _Shard(lambda: _placed(file, json_values(file, under)))
    header = None if format == "lines" else find_header(file, wanted.matches)
    if format is None and header and (header.line > 1 or len(header.names) == 1):
        header = None  # Too little to go by: a line of text may hold the word "question".
    if header is not None:
        check_title(file, header)
        return _Shard(lambda: _placed(file, table_rows(file, header)), header.delimiter)
    if format in ("csv", "tsv") and start.strip():
        first = start.strip().partition("\n")[0][:200]
        raise ConfigError(
            f"{file.name} has no header with {wanted.description} It starts with {first!r}."
        )
    return _Shard(lambda: _placed(file, _lines(file)))


def _lines(file: TextFile) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield number, line.rstrip()


def _placed(file: TextFile, values: Iterator[tuple[int, Any]]) -> Placed:
    for line, value in values:
        yield f"{file.name}, line {line}", value if isinstance(value, dict) else {"prompt": value}


def _parquet(path: Path, name: str) -> Placed:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                place = f"{name}, row {number}"
                data = to_json(row, bytes_mode="base64", inf_nan_mode="null", fallback=str)
                if len(data) > RECORD_LIMIT:
                    raise ConfigError(f"{place}: {TOO_LONG}")
                yield place, from_json(data)
    except (pyarrow.ArrowException, OSError, OverflowError, ValueError) as error:
        raise ConfigError(f"{name} cannot be read as Parquet. {describe(error)}") from None
