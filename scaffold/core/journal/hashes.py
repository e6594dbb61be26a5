"""Hashes of a task's long fields, cheap enough that a replay does not feel their length."""

import hashlib
import json
import marshal
from collections import deque
from typing import Any

from scaffold.core.base.plain import plain

_LONG_TEXT, _LONG_LIST = 1024, 8
_REMEMBERED = 32


class Hashes:
    """One request's hashes. That of a list goes on from a recent list which it starts with."""

    def __init__(self) -> None:
        self._recent: deque[tuple[bytes, int, Any]] = deque(maxlen=_REMEMBERED)

    def condense(self, value: Any) -> Any:
        """A hash in place of a long text or list. Raises `NotJson`."""
        if isinstance(value, str) and len(value) > _LONG_TEXT:
            return {"text": hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()}
        if isinstance(value, list) and len(value) > _LONG_LIST:
            return {"list": self._of_list(value)}
        return value

    def _of_list(self, items: list[Any]) -> str:
        image = _image(items)
        count, state = 0, hashlib.sha256()
        for earlier, length, reached in self._recent:
            if image.startswith(earlier):
                count, state = length, reached.copy()
                break
        if rest := items[count:]:
            state.update(f"{json.dumps(plain(rest))[1:-1]}, ".encode())
            if image:
                self._recent.appendleft((image, len(items), state))
        return str(state.hexdigest())


def _image(items: list[Any]) -> bytes:
    """The items end to end, or nothing. It is many times quicker than JSON, and is never stored.

    Comparing the lists themselves would miss a message that was changed in place.
    """
    try:
        return marshal.dumps(items, 2)[5:]  # Without the length. Version 2 has no back references.
    except ValueError:
        return b""
