"""A file as text, read a bounded piece at a time, with errors that name the line."""

import codecs
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from scaffold.core.base.errors import ConfigError
from scaffold.core.base.loop import logger

RECORD_LIMIT = 8_000_000
"""The most characters in one record: about two million tokens."""

TOO_LONG = f"the record is longer than the limit of {RECORD_LIMIT:,} characters."

_BLOCK = 1 << 16
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark it starts with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_HIGH_BYTES = re.compile(rb"[\x80-\xff]+")
_UNDECODED = re.compile("[\udc80-\udcff]")
# Nearly any bytes are valid Windows-1252. UTF-8 and other scripts read that way look like this.
_NOT_WESTERN = re.compile("[\udc80-\udcff]|[^\x00-\x7f\xa0]{4}|Ã[\xa0-\xbf]|â€")


class TextFile:
    """`name` is what messages call the file. Every kind of line end is read as a newline."""

    def __init__(self, path: Path, name: str, encoding: str | None = None) -> None:
        self.path = path
        self.name = name
        self._encoding = encoding or _detect(path)
        self._wrong = _UNDECODED
        try:
            "".encode(self._encoding).decode(self._encoding)
        except LookupError:
            raise ConfigError(f"There is no encoding {encoding!r}.") from None
        if encoding is None and self._encoding == "cp1252":
            self._wrong = _NOT_WESTERN
            logger.warning("%s is not UTF-8, so it is read as Windows-1252 (--encoding).", name)

    def error(self, line: int, cause: str) -> ConfigError:
        return ConfigError(f"{self.name}, line {line}: {cause}")

    def lines(self) -> Iterator[str]:
        for number, line in enumerate(self._read(lambda f: f.readline(RECORD_LIMIT + 1)), 1):
            if len(line) > RECORD_LIMIT:
                raise self.error(number, TOO_LONG)
            yield line

    def blocks(self) -> Iterator[str]:
        return self._read(lambda file: file.read(_BLOCK))

    def _read(self, read: Callable[[TextIO], str]) -> Iterator[str]:
        line = 1
        cause = f"the text is not {self._encoding}. Save the file as UTF-8, or give its --encoding."
        # With strict errors the decoder would fail a buffer ahead of the line that is read.
        with self.path.open(encoding=self._encoding, errors="surrogateescape") as file:
            try:
                for piece in iter(partial(read, file), ""):
                    if wrong := self._wrong.search(piece):
                        raise self.error(line + piece.count("\n", 0, wrong.start()), cause)
                    # Files that were joined have a byte-order mark at each seam.
                    yield piece.removeprefix("\ufeff").replace("\n\ufeff", "\n")
                    line += piece.count("\n")
            except UnicodeError:
                raise self.error(line, cause) from None


def _detect(path: Path) -> str:
    """By the byte-order mark, or else by the first character that is not ASCII."""
    with path.open("rb") as file:
        head = file.read(4)
        for mark, encoding in _MARKS:
            if head.startswith(mark):
                return encoding
        if 0 in head[:2]:
            return "utf-16-be" if head[0] == 0 else "utf-16-le"
        file.seek(0)
        for block in iter(partial(file.read, _BLOCK), b""):
            if not block.isascii() and (found := _HIGH_BYTES.search(block + file.read(3))):
                return "cp1252" if found[0].decode(errors="replace")[0] == "\ufffd" else "utf-8"
    return "utf-8"
