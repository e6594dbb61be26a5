"""The pending queue and the cap. Everything here runs on the loop."""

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
from scaffold.core.scheduler.cost import Meter
from scaffold.core.scheduler.handle import ScaffoldingResult
from scaffold.core.scheduler.run import Run


class Scheduler:
    """Admits requests first in, first out. Only a request holds a slot, never a branch or task."""

    def __init__(self, controller: AnyController, workers: Mapping[Tag, Worker], cap: int) -> None:
        self.loop = get_loop()
        self.controller = controller
        self.controller_name: str = getattr(controller, "__name__", type(controller).__name__)
        self.routes = {tag_name(tag): (tag, worker) for tag, worker in workers.items()}
        self.routes.setdefault("call", ("call", CallWorker()))
        self.output_collections = False
        self.meter: Meter | None = None
        self.admissions = itertools.count()
        self._cap = cap
        self._pending: deque[ScaffoldingResult] = deque()
        self._running: dict[ScaffoldingResult, Run] = {}
        self._admitting = False

    def submit(self, handles: Iterable[ScaffoldingResult]) -> None:
        self._pending.extend(handles)
        self._admit()

    def release(self, handle: ScaffoldingResult) -> None:
        del self._running[handle]
        self._admit()

    def cancel(
        self, handles: Iterable[ScaffoldingResult], why: str = "The request was cancelled."
    ) -> None:
        # The pending ones go first, or each freed slot would start one of them.
        runs = []
        for handle in handles:
            if handle in self._running:
                runs.append(self._running[handle])
            elif not handle.done:
                handle._resolve(None, RequestCancelled(why))
        for run in runs:
            run.abort(RequestCancelled(why))

    async def close(self) -> None:
        handles = [*self._pending, *self._running]
        self.cancel(handles, "The request was cancelled by shutdown().")
        await asyncio.gather(*(handle._wait_async() for handle in list(self._running)))

    def _admit(self) -> None:
        if self._admitting:  # A request that ends as it starts comes back here.
            return
        self._admitting = True
        try:
            while self._pending and len(self._running) < self._cap:
                handle = self._pending.popleft()
                if not handle.done:
                    run = self._running[handle] = Run(self, handle)
                    run.start()
        finally:
            self._admitting = False
