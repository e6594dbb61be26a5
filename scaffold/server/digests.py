"""What `/v1/models` shows of the things behind a model's name, for the journals of clients.

A digest is one hash of all that decides the model's answers, so it shows no path, address or key.
"""

import asyncio
import hashlib
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress

from scaffold.core.base import loop
from scaffold.core.contracts.worker import Worker, start_worker
from scaffold.core.identity.starting import learns_at_start
from scaffold.core.identity.subject import Subject
from scaffold.core.identity.walk import Walk
from scaffold.core.journal.checkpoints import shown_by

_UPSTREAM_SECONDS = 2.0  # Less than a client's journal waits for the list.


class Digests:
    """Made when the server starts, and then used on the web server's loop only.

    Args:
        makings: By model name, the values, code and workers that decide its answers.
        workers: All the workers. A server behind one may get new weights at any time.
    """

    def __init__(self, makings: Mapping[str, object], workers: Iterable[Worker]) -> None:
        self._workers = list(workers)
        for worker in filter(learns_at_start, self._workers):
            with suppress(Exception):  # Its first task will meet the error again, and report it.
                loop.spawn(start_worker(worker)).result()
        self._hashes = {name: _hash(each) for name, each in makings.items()}
        self._checkpoints: dict[int, dict[str, str]] = {}

    async def now(self) -> dict[str, str]:
        """Each model's digest. There are none while a server behind this one has never answered."""
        await asyncio.gather(*map(self._ask, range(len(self._workers))))
        if len(self._checkpoints) < len(self._workers):
            return {}
        # Without the addresses, so that it does not matter which replicas of a pool have answered.
        shown = [sorted({*places.values()}) for _, places in sorted(self._checkpoints.items())]
        return {
            name: hashlib.sha256(own + ascii(shown).encode()).hexdigest()[:16]
            for name, own in self._hashes.items()
        }

    async def _ask(self, number: int) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_UPSTREAM_SECONDS):
                shown = await asyncio.wrap_future(loop.spawn(shown_by(self._workers[number])))
            if shown is not None:
                self._checkpoints.setdefault(number, {}).update(shown)


class _Holder(Subject):
    def __init__(self, value: object) -> None:
        self.value = value


def _hash(value: object) -> bytes:
    """Random if a part cannot be read, since nothing then tells that it is the same as before."""
    mark = Walk(_Holder(value)).result()
    return secrets.token_bytes(16) if mark.opaque else mark.digest
