"""The named places that a walk passes, and who changed them since an earlier walk."""

from collections.abc import Callable
from types import CellType
from typing import Any, NamedTuple

from scaffold.core.identity import drift
from scaffold.core.identity.drift import Key, Mark

ABSENT = object()
NOTHING = Mark(b"")


class Place(NamedTuple):
    holder: object
    value: object
    mark: Mark


class Places:
    """With `before`, the places are those at the end of a run that began with `before`.

    Attributes:
        stored: The names that the worker's code assigns.
        weights: The hashes of what only the user changes, by `id`: weights and named workers.
        changes: What has changed since `before`, as `drift.remember` takes it.
        user_changed: Something has changed since `before` that the worker's code cannot change.
    """

    def __init__(self, before: "Places | None") -> None:
        self.all: dict[Key, Place] = {}
        self.holders: dict[int, object] = {}
        self.stored: set[str] = set()
        self.weights: dict[int, tuple[object, bytes]] = {}
        self.changes: list[tuple[object, str, Mark, Mark]] = []
        self.user_changed = False
        self._before = before

    def visit(self, holder: object, name: str, value: object, now: Mark, is_own: bool) -> Mark:
        """What the place counts as. With `is_own`, a library's code may assign it."""
        before, key = self._before, (id(holder), name)
        if before is None or id(holder) not in before.holders:
            mark = drift.counts_as(holder, name, now)
        else:
            was = before.all.get(key, Place(holder, value, NOTHING))
            mark = was.mark
            self.changes.append((holder, name, mark, now))
            if value is not was.value and now.digest != mark.digest:
                self.user_changed |= not (is_own or name in before.stored)
        self.all[key] = Place(holder, value, mark)
        self.holders[id(holder)] = holder
        return mark

    def weigh(self, owner: object, mark: Mark) -> Mark:
        self.weights[id(owner)] = (owner, mark.digest)
        if self._before is not None and id(owner) in self._before.weights:
            self.user_changed |= self._before.weights[id(owner)][1] != mark.digest
        return mark

    def watch(self) -> Callable[[], bool]:
        """A quick test of whether the user has assigned a global or closure variable since."""
        variables = [
            (place.holder, name, place.value)
            for (_, name), place in self.all.items()
            if isinstance(place.holder, dict | CellType) and name not in self.stored
        ]
        return lambda: any(read(holder, name) is not value for holder, name, value in variables)


def read(holder: Any, name: str) -> object:
    """The value in a module's namespace, a closure's cell or a slot."""
    if isinstance(holder, dict):
        return holder.get(name, ABSENT)
    try:
        return holder.cell_contents if isinstance(holder, CellType) else getattr(holder, name)
    except (AttributeError, ValueError):
        return ABSENT
