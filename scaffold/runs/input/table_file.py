"""Reads CSV and TSV as spreadsheets and people write them. Every cell stays text."""

import csv
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from scaffold.core.base.loop import logger
from scaffold.runs.input.text_file import RECORD_LIMIT, TOO_LONG, TextFile

_DELIMITERS = ",\t;|"
_TITLE_LINES = 20
# A spreadsheet quotes only its own separator, so in a single column a comma may stand bare.
_NO_DELIMITER = "\x1f"


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    padded: bool  # A space follows each delimiter.


def find_header(file: TextFile, is_wanted: Callable[[str], bool]) -> Header | None:
    """The first line near the top that names a wanted column, under any delimiter."""
    for number, line in enumerate(islice(file.lines(), _TITLE_LINES), 1):
        found = []
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                names = next(_reader([line], delimiter, padded=True))
                if any(map(is_wanted, names)):
                    found.append((names, delimiter))
        if found:
            names, delimiter = max(found, key=lambda pair: len(pair[0]))
            if len(names) == 1:
                return Header(number, names, _NO_DELIMITER, padded=False)
            return Header(number, names, delimiter, f"{delimiter} " in line)
    return None


def check_title(file: TextFile, header: Header) -> None:
    """Announce what is skipped. Refuse if the header may be a row that holds a word like "text"."""
    above = [line for line in islice(file.lines(), header.line - 1) if line.strip()]
    for line in above:
        cells = line.split(header.delimiter)
        # Two cells may be a title with a comma in it.
        if len(cells) == len(header.names) > 2 and all(map(str.strip, cells)):
            raise file.error(
                header.line,
                "this names the prompt's column, but a line above looks like a header too. "
                "Name the column with --prompt-column, or delete the lines above.",
            )
    if above:
        logger.warning("%s: the header is line %d; skipping the above.", file.name, header.line)


def table_rows(file: TextFile, header: Header) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not blank, with the line that it starts on."""
    names = _column_names(file, header)
    line, size = header.line + 1, 0  # Of the record that is being read.

    def lines() -> Iterator[str]:
        """The csv module has a limit too, but any code in the process can raise that one."""
        nonlocal size
        for text in islice(file.lines(), header.line, None):
            if (size := size + len(text)) > RECORD_LIMIT:
                raise file.error(line, f"{TOO_LONG} Is a quote left open?")
            yield text

    reader = _reader(lines(), header.delimiter, header.padded)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
                    raise file.error(line, _explain_width(len(cells), len(names), header))
                yield line, dict(zip(names, cells, strict=False))
            line, size = header.line + reader.line_num + 1, 0
    except csv.Error as error:
        raise file.error(line, _explain(error)) from None


def _reader(lines: Any, delimiter: str, padded: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)


def _column_names(file: TextFile, header: Header) -> list[str]:
    names = [name.strip() for name in header.names]
    while not names[-1]:
        names.pop()
    names = [name or f"column_{index}" for index, name in enumerate(names, 1)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise file.error(header.line, f"two columns are called {twice!r}. Rename one.")
    return names


def _explain_width(cells: int, columns: int, header: Header) -> str:
    counts = f"the row has {cells} cell(s), but the header on line {header.line} has {columns}."
    return f"{counts} Put quotes around text that holds {header.delimiter!r} or a line break."


def _explain(error: csv.Error) -> str:
    if "end of data" in str(error):
        return "a quote is opened and never closed."
    return 'text follows a closing quote. Inside a quoted cell, write a quote twice: "".'
