"""JSON can hold half of a surrogate pair, and UTF-8 cannot."""

from typing import Any

from pydantic import BaseModel


def mend(value: Any) -> Any:
    """The value with each pair joined, and with U+FFFD for each half that has no partner."""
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
