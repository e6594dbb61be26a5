"""Which checkpoint a server has behind a worker's name and address.

That cannot be part of a fingerprint, since a finished run must replay while its server is down. So
a task's line notes it, and is passed over only if the server now shows another.
"""

import asyncio
from collections.abc import Mapping
from time import monotonic

from scaffold.core.contracts.worker import Worker
from scaffold.core.journal.codec import digest

FRESH_SECONDS = 30.0

Marks = Mapping[str, str]
"""A hash of a checkpoint, by a hash of the model's name and address."""


class Checkpoints:
    """What the workers' servers have shown during one call of `generate`. Used on the loop only."""

    def __init__(self) -> None:
        self._asked: dict[int, tuple[float, asyncio.Task[Marks | None]]] = {}

    async def of(self, worker: Worker, *, insist: bool) -> Marks:
        """With `insist`, a server that did not answer is asked again."""
        if not _has_servers(worker):
            return {}
        when, asking = self._asked.get(id(worker), (0.0, None))
        if asking is None or (
            asking.done()
            and (monotonic() - when > FRESH_SECONDS or (insist and asking.result() is None))
        ):
            asking = asyncio.create_task(_marks(worker, asking.result() if asking else None))
            self._asked[id(worker)] = (monotonic(), asking)
        return await asyncio.shield(asking) or {}


async def shown_by(worker: Worker) -> dict[str, str] | None:
    """Each server's checkpoint, by the model's name and address. None if no server answers."""
    answers = await asyncio.gather(*map(shown_by, worker._pooled_workers()))
    if not answers:
        return await worker._checkpoints()
    known = [answer for answer in answers if answer is not None]
    return {place: each for answer in known for place, each in answer.items()} if known else None


def changed(then: Marks, now: Marks) -> str | None:
    """A place that both know, with another checkpoint in each."""
    return next((place for place, mark in then.items() if now.get(place, mark) != mark), None)


async def _marks(worker: Worker, before: Marks | None) -> Marks | None:
    if (shown := await shown_by(worker)) is None:
        return before
    return {digest(place)[:8]: digest(checkpoint)[:12] for place, checkpoint in shown.items()}


def _has_servers(worker: Worker) -> bool:
    asks = type(worker)._checkpoints is not Worker._checkpoints
    return asks or any(map(_has_servers, worker._pooled_workers()))
