"""JSON as the server writes it."""

from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_json

Json = dict[str, Any]


def dump(value: Any) -> bytes:
    try:
        return to_json(value, inf_nan_mode="null", fallback=str)
    except PydanticSerializationError:  # Rare, so only then is every string looked at.
        return to_json(mend(value), inf_nan_mode="null", fallback=lambda other: mend(str(other)))


def mend(value: Any) -> Any:
    """The value with U+FFFD for each half of a surrogate pair, which UTF-8 cannot hold."""
    match value:
        case str():
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case dict():
            return {mend(key): mend(item) for key, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return [*map(mend, value)]
        case BaseModel():
            return mend(dict(value))
    return value
