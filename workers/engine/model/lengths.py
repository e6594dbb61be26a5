"""How long a text may be, by a model's config and by the cache."""

from typing import Any, NamedTuple

_UNSTATED_CONTEXT = 1 << 20  # State-space models have none.


class Limits(NamedTuple):
    context: int
    capacity: int  # The longest sequence that fits in the cache as well.
    vocabulary: int


def _stated_length(config: Any) -> int:
    stated = (getattr(config, name, 0) for name in ("max_position_embeddings", "max_seq_len"))
    length: int = next(filter(None, stated), _UNSTATED_CONTEXT)
    return length


def context_length(config: Any) -> int:
    length = _stated_length(config)
    if yarn := _rope(config, "yarn"):  # Users turn it on and leave the stated length as it was.
        original = yarn.get("original_max_position_embeddings") or length
        return max(length, int(original * (yarn.get("factor") or 1)))
    return int(length * max(1, _rope(config, "dynamic").get("factor") or 1))


def fixed_length(config: Any) -> int:
    """The part of the context in which dynamic RoPE changes nothing."""
    return _stated_length(config) if _rope(config, "dynamic") else context_length(config)


def short_context(config: Any) -> int | None:
    """The length past which LongRoPE encodes all positions differently, if it is in reach."""
    length: int | None = _rope(config, "longrope").get("original_max_position_embeddings")
    return length if length and length < context_length(config) else None


def _rope(config: Any, kind: str) -> dict[str, Any]:
    """Its parameters, if the model or one type of its layers uses this kind."""
    rope = getattr(config, "rope_parameters", None) or {}
    found = (each for each in (rope, *rope.values()) if isinstance(each, dict))
    return next((each for each in found if each.get("rope_type") == kind), {})
