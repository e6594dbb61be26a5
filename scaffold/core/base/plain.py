"""Python values as JSON data: exactly, to tell tasks apart, or roughly, to show them."""

import dataclasses
import datetime
import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel

_AS_TEXT = (Decimal, Fraction, PurePath, UUID, datetime.date, datetime.time, datetime.timedelta)
_RAW = (bytes, bytearray, memoryview, range)

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


class NotJson(Exception):
    """JSON cannot hold a value. The message is the name of its type."""


def plain(value: Any, *, lenient: bool = False) -> Any:
    """The value as strict JSON data, the same in every process.

    What JSON cannot hold raises `NotJson`, or with `lenient` becomes its `repr`. Pydantic's
    serialiser will not do: it uses up iterators, and writes sets in hash order.
    """
    try:
        return _convert(value, lenient)
    except RecursionError:
        if lenient:
            return _brief.repr(value)
        raise NotJson(f"{type(value).__name__} that contains itself") from None


def _convert(value: Any, lenient: bool) -> Any:
    if isinstance(value, Enum):
        return _convert(value.value, lenient)
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int):  # Python writes no more than 4,300 decimal digits.
        return value if value.bit_length() < 14_280 else hex(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)  # "NaN", "-Infinity"
    if isinstance(value, Sequence) and not isinstance(value, _RAW):
        return [_convert(item, lenient) for item in value]
    if isinstance(value, Mapping):
        return {_key(key, lenient): _convert(item, lenient) for key, item in value.items()}
    if isinstance(value, BaseModel):
        return _convert(dict(value), lenient)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: _convert(getattr(value, name, None), lenient) for name in names}
    if isinstance(value, set | frozenset):
        return sorted((_convert(item, lenient) for item in value), key=json.dumps)
    if isinstance(value, _AS_TEXT):
        return str(value)
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return _convert(value.item(), lenient)
    if lenient:
        return _brief.repr(value)
    raise NotJson(type(value).__name__)


def _key(key: Any, lenient: bool) -> str:
    key = _convert(key, lenient)
    return key if isinstance(key, str) else json.dumps(key)
