"""Remembers what workers' own calls have changed, so that it does not count as a change.

A *place* is a global, a closure variable or an attribute. When a run ends, each place that its
calls changed is noted with what it was and what it is now. While it stays as it is now, it counts
as what it was. The notes serve every worker, since a new one may share an old one's list of calls.
"""

import sys
import threading
import weakref
from dataclasses import dataclass
from typing import NamedTuple

Key = tuple[int, str]  # The `id` of what holds the place, and its name.


class Mark(NamedTuple):
    """A value's hash, the name of a part that cannot be hashed, and the paths that it names."""

    digest: bytes
    opaque: str = ""
    paths: frozenset[str] = frozenset()


@dataclass
class _Note:
    holder: object  # Or a weak reference to it. Either way, no other object has its `id`.
    was: Mark
    now: bytes


_notes: dict[Key, _Note] = {}
_lock = threading.RLock()


def counts_as(holder: object, name: str, mark: Mark) -> Mark:
    note = _notes.get((id(holder), name))
    if note is None or note.now != mark.digest:
        return mark
    held = note.holder() if isinstance(note.holder, weakref.ref) else note.holder
    return note.was if held is holder else mark


def remember(changes: list[tuple[object, str, Mark, Mark]]) -> None:
    """Note each place, by its holder and name, with what it was and what it is now."""
    with _lock:
        for key in [key for key, note in list(_notes.items()) if _is_orphan(note)]:
            _notes.pop(key, None)
        for holder, name, was, now in changes:
            held = weakref.ref(holder) if type(holder).__weakrefoffset__ else holder
            if was.digest == now.digest:
                _notes.pop((id(holder), name), None)
            else:
                _notes[id(holder), name] = _Note(held, was, now.digest)


def _is_orphan(note: _Note) -> bool:
    if isinstance(note.holder, weakref.ref):
        return note.holder() is None
    return sys.getrefcount(note.holder) <= 2  # A cell takes no weak reference.
