"""Reads JSON Lines, a JSON array or indented objects, without holding the file in memory."""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from scaffold.core.base.errors import ConfigError
from scaffold.runs.input.text_file import RECORD_LIMIT, TOO_LONG, TextFile

_SPACE = re.compile(r"\s*")
_CONTENT_FIRST = r'\[\s*\{\s*"content"\s*:\s*"(?:[^"\\]|\\.)*+'
# A list that opens with a message is one chat. Any other holds the file's records.
_CHAT = re.compile(
    rf'{_CONTENT_FIRST}"\s*,\s*"role"'
    r'|\[\s*\{\s*"role"\s*:\s*"(?:(?:system|developer|user|assistant)"|\w+"\s*,\s*"content")'
)
_LIST_START = re.compile(rf"{_CONTENT_FIRST}|\[")
# What is in memory must reach this far on, or a number or the start of a chat might be cut short.
_AHEAD = 1000


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError("a number is too large")
    return number


# pandas writes a gap as NaN.
_decoder = json.JSONDecoder(parse_float=_finite, parse_constant=lambda name: None)


def json_values(file: TextFile, under: str | None = None) -> Iterator[tuple[int, Any]]:
    """Each record, with the line that it starts on. `under` is the key of the records' list."""
    cursor = _Cursor(file)
    while cursor.peek():
        if under is not None and cursor.peek() == "{":
            for key in cursor.keys():  # noqa: SIM118
                for item in cursor.records():
                    if key == under:
                        yield item
        else:
            yield from cursor.records()


def key_of_records(file: TextFile, is_wanted: Callable[[str], bool]) -> str | None:
    """The key under which the first object lists the records, unless it is a record itself."""
    cursor, found = _Cursor(file), []
    if cursor.peek() != "{":
        return None
    with suppress(ConfigError):  # Reading the records reports it.
        for key in cursor.keys():  # noqa: SIM118
            is_list, holds_records = cursor.at_list_of_records(), False
            for _, item in cursor.records():
                if is_list and isinstance(item, dict) and not item.keys() & {"role", "from"}:
                    holds_records = holds_records or any(map(is_wanted, item))
            if holds_records:
                found.append(key)
            elif is_wanted(key):
                return None
        if cursor.peek():  # More objects follow, so each is a record.
            return None
    if len(found) > 1:
        lists = " and ".join(map(repr, found[:2]))
        raise ConfigError(f"{file.name} has rows under both {lists}. Save one list as a file.")
    return found[0] if found else None


class _Cursor:
    def __init__(self, file: TextFile) -> None:
        self.line = 1
        self._file = file
        self._blocks = file.blocks()
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self.skip(len(space[0]))
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, count: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def records(self) -> Iterator[tuple[int, Any]]:
        """The items of the list of records that comes next, or else the one value that does."""
        if self.at_list_of_records():
            for _ in self._members("]"):
                yield self.value()
        else:
            yield self.value()

    def keys(self) -> Iterator[str]:
        """The keys of the object that comes next. After each, the caller must read its value."""
        for _ in self._members("}"):
            line, key = self.value()
            if not isinstance(key, str) or self.peek() != ":":
                raise self._file.error(line, "invalid JSON: expected a key and a colon.")
            self.skip(1)
            yield key

    def _members(self, end: str) -> Iterator[None]:
        self.skip(1)
        while self.peek() != end:
            yield
            if self.peek() == ",":
                self.skip(1)
            elif self.peek() != end:
                raise self._file.error(self.line, f"invalid JSON: expected a comma or {end}.")
        self.skip(1)

    def at_list_of_records(self) -> bool:
        if self.peek() != "[":
            return False
        while start := _LIST_START.match(self._text, self._at):
            if len(start[0]) > RECORD_LIMIT or not self._read_past(start.end()):
                break
        return not _CHAT.match(self._text, self._at)

    def value(self) -> tuple[int, Any]:
        line = self.line
        while True:
            try:
                value, end = _decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so more text can only help if the fault is in the last.
                if self._text.find("\n", error.pos) < 0:
                    if len(self._text) - self._at > RECORD_LIMIT:
                        raise self._file.error(line, TOO_LONG) from None
                    if self._read_more():
                        continue
                raise self._file.error(line, self._explain(error)) from None
            except (RecursionError, ValueError) as error:
                raise self._file.error(line, f"invalid JSON: {error}.") from None
            if end - self._at > RECORD_LIMIT:
                raise self._file.error(line, TOO_LONG)
            if isinstance(value, int | float) and self._read_past(end):
                continue
            self.skip(end - self._at)
            return line, value

    def _explain(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._text.count("\n", self._at, error.pos)
        place = f"column {error.colno}" if line == self.line else f"line {line}"
        fault = error.msg.removesuffix(" at").removesuffix(" starting")
        if self._text[error.pos : error.pos + 1] == "\n":
            fault = "the line ends inside a string"
        return f"invalid JSON: {fault[0].lower()}{fault[1:]} ({place})."

    def _read_past(self, position: int) -> bool:
        """Whether more had to be read, and could be."""
        return len(self._text) - position < _AHEAD and self._read_more()

    def _read_more(self) -> bool:
        """At least double the unread text, so that a long record takes linear time."""
        parts, size = [self._text[self._at :]], 0
        for block in self._blocks:
            parts.append(block)
            size += len(block)
            if size > len(parts[0]):
                break
        if size:
            self._text, self._at = "".join(parts), 0
        return size > 0
