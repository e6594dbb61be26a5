"""What this folder knows of a worker, and how a fingerprint says that it could not be taken."""

import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

# Part of the fingerprint itself, so that a pool, a Ray actor or a user's wrapper passes it on.
_UNKNOWN = re.compile(r" <unknown: (.*?)>(?![.\w])")
HOW_TO_NAME = "FunctionWorker(fn, name={0!r}), or `fingerprint = {0!r}` in a Worker's class"


class Subject:
    """The base of `Worker`, which adds the default `fingerprint`."""

    defaults: Mapping[str, Any] = MappingProxyType({})
    _given_fingerprint: str | None = None
    _not_in_fingerprint: tuple[str, ...] = ()

    @property
    def fingerprint(self) -> str:
        raise NotImplementedError

    def _pooled_workers(self) -> Iterable["Subject"]:
        return ()


def has_default_fingerprint(worker: Subject) -> bool:
    """Whether neither a name nor a subclass of `Worker` has replaced the default."""
    owners = [kind for kind in type(worker).__mro__ if "fingerprint" in vars(kind)]
    return worker._given_fingerprint is None and Subject in owners[0].__bases__


def unknown(name: str, culprit: str) -> str:
    """The fingerprint of a worker that cannot be told from another. `name` is random."""
    return f"{name} <unknown: {culprit}>"


def is_unknown(fingerprint: str) -> bool:
    return bool(culprit_in(fingerprint))


def culprit_in(fingerprint: str) -> str:
    found = _UNKNOWN.search(fingerprint)
    return found[1] if found else ""


def as_name(fingerprint: str) -> str:
    """The name by which a user vouches that a worker is the one with this fingerprint."""
    return _UNKNOWN.sub("", fingerprint)
