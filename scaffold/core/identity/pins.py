"""When a worker is looked at: as a call of `generate` begins, and as its last request ends.

In between, its fingerprint is *pinned*, so a task costs no walk. What differs at the end was done
by the worker's own calls, and goes to `drift`. What differs at the next beginning is the user's.
"""

import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar

from scaffold.core.identity import drift
from scaffold.core.identity.places import Places
from scaffold.core.identity.subject import Subject, unknown
from scaffold.core.identity.walk import Walk

_identities: dict[int, "_Identity"] = {}
# Set while a pin reads fingerprints. So it also finds the workers inside a pool or a wrapper.
_opening: ContextVar["Pin | None"] = ContextVar("scaffold_pin", default=None)


class Pin:
    """Holds the fingerprints of one call's workers still, until its last user lets go."""

    def __init__(self, workers: Iterable[Subject]) -> None:
        self.requests = 0
        self.pinned: dict[_Identity, Subject] = {}
        self._is_held = True
        self._lock = threading.RLock()  # The collector may close an iterator, and so release it.
        token = _opening.set(self)
        try:
            for worker in workers:
                with suppress(Exception):  # It may have none until it has started.
                    _ = worker.fingerprint
        except BaseException:
            self.release()
            raise
        finally:
            _opening.reset(token)

    def count(self, requests: int) -> None:
        """Add requests that have been submitted, or take away one that has ended."""
        with self._lock:
            self.requests += requests
            while self.pinned and not (self.requests or self._is_held):
                identity, worker = self.pinned.popitem()
                identity.unpin(self, worker)

    def release(self) -> None:
        """The call submits no more."""
        self._is_held = False
        self.count(0)


def default_fingerprint(worker: Subject) -> str:
    fresh = _Identity()
    identity = _identities.setdefault(id(worker), fresh)
    if identity is fresh:
        weakref.finalize(worker, _identities.pop, id(worker), None)
    return identity.read(worker)


def identified(workers: Iterable[Subject]) -> list[Subject]:
    """Those whose default fingerprint has been read, and so must not drift in any later run."""
    found = []
    for worker in workers:
        found += [worker] if id(worker) in _identities else identified(worker._pooled_workers())
    return found


class _Identity:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pins: set[Pin] = set()
        self._fingerprint = ""
        self._stand_in = ""
        self._walked: tuple[Places, Callable[[], bool]] | None = None  # Kept while pinned.

    def read(self, worker: Subject) -> str:
        pin = _opening.get()
        with self._lock:
            is_new = pin is not None and pin not in self._pins
            # An iterator that was left open still pins, though none of its requests is running.
            is_idle = is_new and not any(each.requests for each in self._pins)
            if pin is not None:
                self._pins.add(pin)
                pin.pinned[self] = worker
            if self._walked is None or is_idle or self._walked[1]():
                self._look(worker)
            return self._fingerprint

    def unpin(self, pin: Pin, worker: Subject) -> None:
        with self._lock:
            self._pins.discard(pin)
            if self._walked is not None and not any(each.requests for each in self._pins):
                places = Walk(worker, before=self._walked[0]).places
                if not places.user_changed:
                    drift.remember(places.changes)
                self._walked = None

    def _look(self, worker: Subject) -> None:
        token = _opening.set(None)  # The walk covers the workers inside this one by itself.
        try:
            walk = Walk(worker)
        finally:
            _opening.reset(token)
        mark, name = walk.result(), type(worker).__name__
        if mark.opaque:
            self._stand_in = self._stand_in or f"{name}-{secrets.token_hex(8)}"
            self._fingerprint = unknown(self._stand_in, mark.opaque)
        else:
            self._fingerprint = f"{name}-{mark.digest[:16].hex()}"
        self._walked = (walk.places, walk.places.watch()) if self._pins else None


if hasattr(os, "register_at_fork"):  # The parent's requests never end in the child.
    os.register_at_fork(after_in_child=_identities.clear)
