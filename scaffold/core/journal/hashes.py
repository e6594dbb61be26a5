"""Hashes of a task's long fields, cheap enough that a replay does not feel their length."""

import hashlib
import json
import marshal
from collections import deque
from typing import Any, NamedTuple

from scaffold.core.base.plain import plain

_LONG_TEXT, _LONG_LIST = 1024, 8
_REMEMBERED = 32


class _Hashed(NamedTuple):
    image: str | bytes
    length: int
    state: Any


class Hashes:
    """One request's hashes. Each goes on from that of a recent value which its own starts with."""

    def __init__(self) -> None:
        self._texts: deque[_Hashed] = deque(maxlen=_REMEMBERED)
        self._lists: deque[_Hashed] = deque(maxlen=_REMEMBERED)

    def condense(self, value: Any) -> Any:
        """A hash in place of a long text or list. Raises `NotJson`."""
        if isinstance(value, str) and len(value) > _LONG_TEXT:
            return {"text": _hash(value, value, self._texts)}
        if isinstance(value, list) and len(value) > _LONG_LIST:
            return {"list": _hash(value, _image(value), self._lists)}
        return value


def _hash(value: str | list[Any], image: Any, recent: deque[_Hashed]) -> str:
    count, state = 0, hashlib.sha256()
    for earlier in recent:
        if image.startswith(earlier.image):
            count, state = earlier.length, earlier.state.copy()
            break
    if rest := value[count:]:
        text = rest if isinstance(rest, str) else f"{json.dumps(plain(rest))[1:-1]}, "
        state.update(text.encode(errors="surrogatepass"))
        if image:
            recent.appendleft(_Hashed(image, len(value), state))
    return state.hexdigest()


def _image(items: list[Any]) -> bytes:
    """The items end to end, or nothing. It is many times quicker than JSON, and is never stored.

    Comparing the lists themselves would miss a message that was changed in place.
    """
    try:
        return marshal.dumps(items, 2)[5:]  # Without the length. Version 2 has no back references.
    except ValueError:
        return b""
