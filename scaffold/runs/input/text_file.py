"""A file as text, read a bounded piece at a time, with errors that name the line."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

import chardet

from scaffold.core.base.errors import ConfigError
from scaffold.core.base.loop import logger

RECORD_LIMIT = 8_000_000
"""The most characters in one record: about two million tokens."""

TOO_LONG = f"the record is longer than the limit of {RECORD_LIMIT:,} characters."

_BLOCK = 1 << 16
_ENCODINGS = [
    "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be",
    "cp1252", "ascii",
]  # fmt: skip
_HIGH_BYTES = re.compile(rb"[\x80-\xff]+")
# A zero at the very start is UTF-16 that was too short to be recognised.
_UNDECODED = re.compile("[\udc80-\udcff]|^.?\0.\0")
# Nearly any bytes are valid Windows-1252. UTF-8 and other scripts read that way look like this.
_NOT_WESTERN = re.compile("[\udc80-\udcff]|[^\x00-\x7f\xa0]{4}|Ã[\xa0-\xbf]|â€")


class TextFile:
    """`name` is what messages call the file. Every kind of line end is read as a newline."""

    def __init__(self, path: Path, name: str, encoding: str | None = None) -> None:
        self.path = path
        self.name = name
        self._encoding = encoding or _detect(_sample(path))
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


def _detect(sample: bytes) -> str:
    found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)
    # It gives None for text with control characters. ASCII is UTF-8, and the file may be growing.
    return "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])


def _sample(path: Path) -> bytes:
    """The text around the first character that is not ASCII, however far into the file that is."""
    with path.open("rb") as file:
        start = block = file.read(_BLOCK)
        while block and block.isascii():
            block = file.read(_BLOCK)
        block += file.read(16)
    found = _HIGH_BYTES.search(block)
    # Both ends are multiples of four, so that the units of UTF-16 and UTF-32 stay whole.
    return block[max(0, found.start() - 64) & ~3 : (found.end() + 12) & ~3] if found else start
