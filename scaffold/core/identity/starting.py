"""Tells whether a worker must start before its fingerprint and defaults can be trusted."""

import functools
from types import FunctionType

from scaffold.core.identity.code import library_of, mentions
from scaffold.core.identity.subject import Subject

_IDENTIFYING = ("fingerprint", "defaults")


def learns_at_start(worker: Subject) -> bool:
    kind: type = type(worker)
    return _assigns_identity(kind) or any(map(learns_at_start, worker._pooled_workers()))


@functools.lru_cache(maxsize=256)
def _assigns_identity(kind: type) -> bool:
    """Whether a method assigns the fingerprint, the defaults, or what their properties read."""
    read, stored = set(_IDENTIFYING), set()
    bases = [base for base in kind.__mro__ if library_of(base.__module__) != "scaffold"]
    for name, member in (item for base in bases for item in vars(base).items()):
        getter = member.fget if isinstance(member, property) else None
        if name in _IDENTIFYING and isinstance(getter, FunctionType):
            read |= mentions(getter.__code__).names
        elif isinstance(member, FunctionType) and name not in ("__init__", "__post_init__"):
            stored |= mentions(member.__code__).stored
    return any("start" in vars(base) for base in bases) and bool(read & stored)
