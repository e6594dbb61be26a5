"""The pending queue and the cap. Any thread may submit and cancel, and the loop does the rest."""

import asyncio
import itertools
from collections import deque
from collections.abc import Iterable, Mapping

from scaffold.core.base.errors import RequestCancelled
from scaffold.core.base.loop import get_loop
from scaffold.core.contracts.controller import AnyController
from scaffold.core.contracts.tasks import Tag, tag_name
from scaffold.core.contracts.threads import CallWorker
from scaffold.core.contracts.worker import Worker
from scaffold.core.scheduler.run import Run
from scaffold.core.scheduler.state import RequestState, Setup


class Scheduler:
    """Admits requests first in, first out. Only a request holds a slot, never a branch or task."""

    def __init__(self, controller: AnyController, workers: Mapping[Tag, Worker], cap: int) -> None:
        routes = {tag_name(tag): (tag, worker) for tag, worker in workers.items()}
        routes.setdefault("call", ("call", CallWorker()))
        self.setup = Setup(get_loop(), controller, routes)
        self._admissions = itertools.count()
        self._cap = cap
        self._pending: deque[RequestState] = deque()
        self._running: dict[RequestState, Run] = {}
        self._admitting = False

    def submit(self, requests: Iterable[RequestState]) -> None:
        self.setup.loop.call_soon_threadsafe(self._queue, requests)

    def cancel(self, requests: Iterable[RequestState]) -> None:
        self.setup.loop.call_soon_threadsafe(self._cancel, requests, "The request was cancelled.")

    async def close(self) -> None:
        self._cancel([*self._pending, *self._running], "The request was cancelled by shutdown().")
        await asyncio.gather(*(state.wait_async() for state in list(self._running)))

    def _queue(self, requests: Iterable[RequestState]) -> None:
        self._pending.extend(requests)
        self._admit()

    def _release(self, state: RequestState) -> None:
        del self._running[state]
        self._admit()

    def _cancel(self, requests: Iterable[RequestState], why: str) -> None:
        # The pending ones go first, or each freed slot would start one of them.
        runs = []
        for state in requests:
            if state in self._running:
                runs.append(self._running[state])
            elif not state.done:
                state.resolve(None, RequestCancelled(why))
        for run in runs:
            run.abort(RequestCancelled(why))

    def _admit(self) -> None:
        if self._admitting:  # A request that ends as it starts comes back here.
            return
        self._admitting = True
        try:
            while self._pending and len(self._running) < self._cap:
                state = self._pending.popleft()
                if not state.done:
                    state.rank = next(self._admissions)
                    run = self._running[state] = Run(state, self._release)
                    run.start()
        finally:
            self._admitting = False
