"""Makes room on a GPU for one more local worker, in whichever process each of them runs.

An engine's default cache takes most of the free memory, and nobody knows what a model needs until
it is loaded. So while a worker loads, the engines on its card give up their caches and hold back
new tasks. Afterwards they size their caches again, to what is left.
"""

import asyncio
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from scaffold.core.base import loop
from scaffold.core.base.errors import ConfigError, ScaffoldError
from scaffold.workers.engine.messages import Update
from scaffold.workers.engine.transport.client import Client

# By worker, since the engine of a worker that was collected answers no more.
_tenants: "weakref.WeakKeyDictionary[object, Client]" = weakref.WeakKeyDictionary()
_locks: dict[int, threading.Lock] = {}  # By card, or two newcomers would count the same memory.


def move_in(worker: object, client: Client) -> None:
    if client.link.ready.cards:
        _tenants[worker] = client


def cards_wanted(
    model: Any, device: Any, model_kwargs: Mapping[str, Any] | None, ranks: int = 1
) -> set[int]:
    """The GPUs that a worker with these arguments may use. It does not load torch to find out."""
    if "device_map" in (model_kwargs or {}):
        return {card for client in list(_tenants.values()) for card in client.link.ready.cards}
    place = getattr(model, "device", device)
    kind, _, index = (f"cuda:{place}" if isinstance(place, int) else str(place)).partition(":")
    if kind not in ("cuda", "auto", "None"):
        return set()
    return {int(index)} if index.isdigit() else set(range(ranks))


@contextmanager
def making_room(cards: set[int], undo: Callable[[], object]) -> Iterator[int]:
    """Load a worker within it. It gives the number of engines that wait for their share.

    `undo` frees the newcomer's memory, if it leaves too little for those that were there first.
    """
    if loop.is_on_loop():  # The engines could not answer.
        yield 0
        return
    with ExitStack() as stack:
        for card in sorted(cards):
            stack.enter_context(_locks.setdefault(card, threading.Lock()))
        tenants = {
            worker: client
            for worker, client in list(_tenants.items())
            if client.stats.alive and cards.intersection(client.link.ready.cards)
        }
        clients = list(tenants.values())
        if not clients:
            yield 0
            return
        stack.callback(loop.get_loop().call_soon_threadsafe, _reopen, clients)
        try:
            loop.spawn(_vacate(clients)).result()
            _give_back_memory()
            yield len(clients)
        except BaseException as error:
            _forget_tensors(error)
            _refill(clients)
            raise
        if failure := _refill(clients):
            undo()
            loop.spawn(_vacate(clients)).result()
            _refill(clients)
            raise ConfigError(
                "This model leaves too little of the GPU for the LocalWorker that is already "
                "there. Give it another device, or use a smaller model."
            ) from failure


async def _vacate(clients: list[Client]) -> None:
    for client in clients:
        client.is_open.clear()
    await asyncio.gather(*(_tell(client, vacates=True) for client in clients))


def _refill(clients: list[Client]) -> Exception | None:
    """One after another, so that each sees what the last took. Returns the first failure."""
    _give_back_memory()
    failures = [
        loop.spawn(_tell(client, neighbours=len(clients) - done)).result()
        for done, client in enumerate(clients, 1)
    ]
    return next(filter(None, failures), None)


def _reopen(clients: list[Client]) -> None:
    for client in clients:
        client.is_open.set()


async def _tell(client: Client, **fields: Any) -> Exception | None:
    try:
        async for _ in client.ask(lambda id: Update(id, None, **fields), while_closed=True):
            pass
    except ScaffoldError as error:
        return error if client.stats.alive else None  # One that was shut down needs no room.
    return None


def _give_back_memory() -> None:
    """What torch keeps in reserve in this process is of no use to an engine in another."""
    if "torch" in sys.modules:
        from scaffold.workers.shared.devices import empty_reserve

        empty_reserve()


def _forget_tensors(error: BaseException | None) -> None:
    """The frames of a load that failed hold the weights that it had read."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def _forget_after_fork() -> None:
    _tenants.clear()
    _locks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
