"""The caller's view of one request. It works from any thread and any asyncio loop."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping
from typing import Any, Self

from scaffold.core.base.errors import ConfigError
from scaffold.core.base.loop import refuse_on_loop
from scaffold.core.contracts.request import Request
from scaffold.core.contracts.results import Usage, total_usage
from scaffold.core.contracts.tasks import Tag
from scaffold.core.scheduler.scheduler import Scheduler
from scaffold.core.scheduler.state import Chunk, RequestState
from scaffold.core.trace.tree import Trace

NESTING_HINT = "In a controller use `yield from`; in a worker, `await llm.generate_async(prompt)`."


class ScaffoldingResult:
    """The handle of a request. `ScaffoldingLlm` makes these."""

    __slots__ = ("__weakref__", "_scheduler", "_state")

    def __init__(self, scheduler: Scheduler, state: RequestState) -> None:
        self._scheduler = scheduler
        self._state = state

    @property
    def request(self) -> Request:
        return self._state.request

    @property
    def done(self) -> bool:
        return self._state.done

    @property
    def error(self) -> BaseException | None:
        """Why the request failed, or None if it has not. Does not wait."""
        return self._state.error

    @property
    def output(self) -> Any:
        """What the controller returned. Waits, and raises the request's error."""
        return self.result()._state.output

    @property
    def text(self) -> str:
        """The output if it is a string, else its `.text`, else its `str`. None gives ""."""
        text = getattr(self.output, "text", self.output)
        return "" if text is None else str(text)

    @property
    def trace(self) -> Trace | None:
        """The tree of generators and tasks so far. None if the request has not been admitted."""
        return self._state.trace

    @property
    def usage(self) -> Usage:
        """The total of the tasks that have ended, failed and cancelled ones included."""
        return total_usage(self.usage_by_worker.values())

    @property
    def usage_by_worker(self) -> dict[Tag, Usage]:
        parts = defaultdict(list)
        for node in () if self._state.trace is None else self._state.trace.walk():
            if node.worker_tag is not None and node.usage.calls:
                parts[node.worker_tag].append(node.usage)
        return {tag: total_usage(usages) for tag, usages in parts.items()}

    @property
    def task_collections(self) -> Mapping[str, Any]:
        """The request's `TaskCollection`s by name, after `enable_output_task_collection()`."""
        return self._state.collections if self._state.shows_collections else {}

    def result(self, timeout: float | None = None) -> Self:
        """Wait, and return this handle or raise the request's error.

        After `timeout` seconds it raises `TimeoutError`, and the request goes on.
        """
        if not self._wait(timeout):
            raise TimeoutError(f"The request is still running after {timeout:g} s.")
        if self._state.error is not None:
            raise self._state.error
        return self

    async def aresult(self) -> Self:
        """Like `result`, without blocking. Cancelling the wait cancels the request."""
        await self._wait_async()
        return self.result()

    def cancel(self) -> None:
        """Stop the request, which then fails with `RequestCancelled`. Does not wait."""
        if not self._state.done:
            self._scheduler.cancel([self._state])

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator[Chunk]:
        """Every chunk from the start, and then the request's error if it has one."""
        chunks, seen = self._streamed(), 0
        while self._wait(None, seen) and seen < len(chunks):
            yield chunks[seen]
            seen += 1
        self.result()

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        chunks, seen = self._streamed(), 0
        while await self._wait_async(seen) and seen < len(chunks):
            yield chunks[seen]
            seen += 1
        self.result()

    def __repr__(self) -> str:
        if not self._state.done:
            state = "pending" if self._state.trace is None else "running"
        else:
            state = (
                f"text={self.text!r}"
                if self._state.error is None
                else f"error={self._state.error!r}"
            )
        return f"<ScaffoldingResult {state}>"

    def _repr_html_(self) -> str | None:
        return (
            None
            if self._state.trace is None
            else self._state.trace._repr_html_(self.request.prompt)
        )

    def _streamed(self) -> list[Chunk]:
        if self._state.chunks is None:
            raise ConfigError("To iterate over a result, use generate_async(prompt, stream=True).")
        return self._state.chunks

    def _wait(self, timeout: float | None, seen: int | None = None) -> bool:
        """Wait for the end, or for more than `seen` chunks."""
        if self._state.is_ready(seen):
            return True
        refuse_on_loop("Waiting for a result", NESTING_HINT)
        return self._state.wait(timeout, seen)

    async def _wait_async(self, seen: int | None = None) -> bool:
        try:
            await self._state.wait_async(seen)
        except asyncio.CancelledError:
            self.cancel()
            raise
        return True


def cancel_all(scheduler: Scheduler, handles: Iterable[ScaffoldingResult]) -> None:
    scheduler.cancel([handle._state for handle in handles])
