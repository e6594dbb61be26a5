"""JSON as the server writes it."""

from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from scaffold.core.base.surrogates import mend

Json = dict[str, Any]


def dump(value: Any) -> bytes:
    try:
        return to_json(value, inf_nan_mode="null", fallback=str)
    except PydanticSerializationError:  # Rare, so only then is every string looked at.
        return to_json(mend(value), inf_nan_mode="null", fallback=lambda other: mend(str(other)))
