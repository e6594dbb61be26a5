"""Reads JSON Lines, a JSON array or indented objects, without holding the file in memory."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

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


def json_values(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Each record, with the line that it starts on."""
    cursor = _Cursor(file)
    while cursor.peek():
        if not cursor.at_list_of_records():
            yield cursor.value()
            continue
        cursor.skip(1)
        while cursor.peek() != "]":
            yield cursor.value()
            if cursor.peek() == ",":
                cursor.skip(1)
            elif cursor.peek() != "]":
                raise file.error(cursor.line, "invalid JSON: expected a comma or ].")
        cursor.skip(1)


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
