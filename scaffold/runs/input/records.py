"""Any supported file as a series of records, which can be read more than once."""

import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic_core import from_json, to_json

from scaffold.core.base.errors import ConfigError, describe
from scaffold.runs.input.json_file import json_values
from scaffold.runs.input.table_file import check_title, find_header, table_rows
from scaffold.runs.input.text_file import RECORD_LIMIT, TOO_LONG, TextFile

Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "lines"]
Records = Callable[[], Iterator[tuple[str, dict[str, Any]]]]
"""Gives (place, columns) pairs from the start. A place reads "prompts.csv, line 3"."""

_SUFFIXES: dict[str, Format] = {
    ".csv": "csv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".tsv": "tsv",
}
_PACKED = {
    b"PK\x03\x04": "a workbook or a ZIP archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it, or pipe it in: zcat FILE | scaffold run -",
}
_JSON_START = re.compile(r'\s*(?:\{\s*"|\[\s*[{\["])')


@contextmanager
def open_records(
    path: Path,
    is_wanted: Callable[[str], bool],
    wanted: str,
    *,
    format: Format | None = None,
    encoding: str | None = None,
) -> Iterator[Records]:
    """Open a file, or standard input for "-".

    A table's header is the line with a column that `is_wanted`. `wanted` says which, for errors.
    """
    name = "standard input" if str(path) == "-" else str(path)
    format = format or _SUFFIXES.get(path.suffix.lower())
    with ExitStack() as stack:
        if str(path) == "-" or not path.is_file():  # A pipe can be read only once.
            pipe = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
            path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "input"
            with path.open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
        with path.open("rb") as file:
            head = file.read(4)
        for magic, what in _PACKED.items():
            if head.startswith(magic):
                raise ConfigError(f"{name} is {what}.")
        if format == "parquet" or (format is None and head == b"PAR1"):
            yield partial(_parquet, path, name)
        else:
            yield _text_records(TextFile(path, name, encoding), format, is_wanted, wanted)


def _text_records(
    file: TextFile, format: Format | None, is_wanted: Callable[[str], bool], wanted: str
) -> Records:
    start = next(file.blocks(), "")
    if format in ("json", "jsonl") or (format is None and _JSON_START.match(start)):
        return partial(_placed, file, partial(json_values, file))
    header = None if format == "lines" else find_header(file, is_wanted)
    if format is None and header and (header.line > 1 or len(header.names) == 1):
        header = None  # Too little to go by: a line of text may hold the word "question".
    if header is not None:
        check_title(file, header)
        return partial(_placed, file, partial(table_rows, file, header))
    if format in ("csv", "tsv") and start.strip():
        first = start.strip().partition("\n")[0][:200]
        raise ConfigError(f"{file.name} has no header with {wanted} It starts with {first!r}.")
    return partial(_placed, file, partial(_lines, file))


def _lines(file: TextFile) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield number, line.rstrip()


def _placed(
    file: TextFile, values: Callable[[], Iterator[tuple[int, Any]]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    for line, value in values():
        yield f"{file.name}, line {line}", value if isinstance(value, dict) else {"prompt": value}


def _parquet(path: Path, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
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
