"""A prompt with its own arguments, and the name under which a request draws its seeds."""

import dataclasses
import hashlib
import json
import reprlib
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from scaffold.core.base.errors import ConfigError, check_count, check_seconds
from scaffold.core.base.scratch import Occurrences
from scaffold.core.contracts.tasks import is_chat_or_ids

TreePath = tuple[int, ...]
"""(step, index) pairs from the request's controller down: which yield, and which item of it."""


@dataclass(frozen=True, slots=True, init=False)
class Request:
    """One prompt with keyword arguments that override those of the call: `Request(q, data=x)`."""

    prompt: Any
    kwargs: Mapping[str, Any]

    def __init__(self, prompt: Any, /, **kwargs: Any) -> None:
        object.__setattr__(self, "prompt", prompt)
        object.__setattr__(self, "kwargs", kwargs)


@dataclass(frozen=True, slots=True)
class Settings:
    """The arguments that belong to the scheduler, not to the controller."""

    seed: int | None = None
    timeout: float | None = None
    token_budget: int | None = None

    def __post_init__(self) -> None:
        if self.seed is not None and not isinstance(self.seed, int):
            raise ConfigError(f"seed must be a whole number or None, not {self.seed!r}.")
        check_seconds("timeout", self.timeout)
        check_count("token_budget", self.token_budget, optional=True)

    def override(self, **values: Any) -> "Settings":
        given = {name: value for name, value in values.items() if value is not None}
        return replace(self, **given) if given else self


def is_one_prompt(prompts: object) -> bool:
    if isinstance(prompts, str | Mapping | Request):
        return True
    if isinstance(prompts, bytes) or not isinstance(prompts, Iterable):
        raise ConfigError(
            f"{reprlib.repr(prompts)} is neither a prompt nor an iterable of prompts. "
            "To hand the controller any other object, wrap it: Request(value)."
        )
    return isinstance(prompts, list) and is_chat_or_ids(prompts)


def request_key(prompt: Any, seen: Occurrences) -> str:
    """Name a request by its prompt and by how often that prompt came before."""
    try:
        text = json.dumps(prompt, sort_keys=True, default=_plain)
    except (TypeError, ValueError):  # Keys that JSON cannot hold or sort, or a cycle.
        text = ascii(_in_order(prompt) if _has_hash_order(prompt) else prompt)
    digest = hashlib.blake2b(text.encode(), digest_size=16).digest()
    return f"{digest.hex()}-{seen.add(digest)}"


def _plain(value: Any) -> Any:
    """Stand in for what JSON cannot hold, without addresses or hash order, which vary by run."""
    if isinstance(value, set | frozenset):
        return sorted(repr(_in_order(item) if _has_hash_order(item) else item) for item in value)
    if isinstance(value, Mapping):
        return dict(value)
    if " at 0x" in repr(value) and not callable(value):
        return [type(value).__qualname__, getattr(value, "__dict__", None)]
    if _has_hash_order(value):
        return _in_order(value)
    return to_jsonable_python(
        value, fallback=lambda item: getattr(item, "__qualname__", None) or repr(item)
    )


def _parts(value: Any) -> list[Any] | None:
    """What a container or an object holds. None for any other value."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | set | frozenset | deque | BaseModel):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    shows_a_set = hasattr(value, "__dict__") and not callable(value) and "{" in repr(value)
    return list(vars(value).items()) if shows_a_set else None


def _has_hash_order(value: Any) -> bool:
    """Whether it holds a set whose order differs by process. That of numbers does not."""
    stack, seen = [value], {}
    while stack:
        item = stack.pop()
        if id(item) not in seen and (parts := _parts(item)) is not None:
            seen[id(item)] = item  # Kept alive, or another object could get its id.
            is_set = isinstance(item, set | frozenset) and len(parts) > 1
            if is_set and not all(isinstance(part, int | float) for part in parts):
                return True
            stack += parts
    return False


def _in_order(value: Any, above: tuple[int, ...] = ()) -> str:
    """The value as text, with every set sorted."""
    if id(value) in above:
        return "..."
    if (parts := _parts(value)) is None:
        return ascii(value if isinstance(value, str | bytes | int | float) else _plain(value))
    texts = [_in_order(part, (*above, id(value))) for part in parts]
    if isinstance(value, set | frozenset | Mapping):
        texts.sort()
    return f"{type(value).__qualname__}({', '.join(texts)})"


def task_seed(seed: int, key: str, path: TreePath) -> int:
    """31 bits, which every server accepts."""
    digest = hashlib.blake2b(f"{seed}/{key}/{path}".encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1
