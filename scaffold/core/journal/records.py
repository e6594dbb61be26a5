"""The lines of a journal, as docs/journal.md describes them.

Stored journals must open in every later release. Readers ignore a record's unknown fields, so
adding one is safe. Any other change, here or to a key, needs a new VERSION and must keep reading
the old one.
"""

import functools
import json
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field, TypeAdapter
from typing_extensions import TypedDict

from scaffold.core.base.plain import plain
from scaffold.core.trace.snapshot import Node

FORMAT = "scaffold-journal"
VERSION = 2


class _Record(TypedDict):
    request: str
    attempt: str


class Start(_Record):
    type: Literal["start"]
    time: float
    controller: str
    prompt: Any
    settings: dict[str, float | int]
    version: NotRequired[int]


class TaskEnd(_Record, Node):
    type: Literal["task"]
    key: str
    replayable: NotRequired[bool]
    watched: NotRequired[dict[str, Any] | list[dict[str, Any]]]
    ids_from: NotRequired[str]
    moved_from: NotRequired[str]
    checkpoints: NotRequired[dict[str, str]]


class Reference(Node):
    """A node. With `attempt`, its content is in that attempt's task record of the same path."""

    attempt: NotRequired[str]


class End(_Record):
    type: Literal["end"]
    digest: str
    nodes: Annotated[list[Reference], Field(min_length=1)]


Record = Start | TaskEnd | End

_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def to_line(data: object) -> bytes:
    try:
        text = _encoder.encode(data)
    except (TypeError, ValueError):  # An infinite log-probability, say.
        text = _encoder.encode(plain(data, lenient=True))
    # UTF-8 cannot hold a lone surrogate, but its backslash form is JSON's escape for it.
    return text.encode(errors="backslashreplace") + b"\n"


def from_line(line: bytes) -> Record:
    """Raises `ValueError` if the line is damaged or of an unknown type."""
    return _adapter().validate_python(json.loads(line.decode()))


@functools.cache
def _adapter() -> TypeAdapter[Record]:
    return TypeAdapter(Annotated[Record, Field(discriminator="type")])
