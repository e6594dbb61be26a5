"""A request's handle, with the output under the names of each release of TensorRT-LLM."""

import asyncio
from collections.abc import AsyncIterator, Generator, Mapping
from contextlib import suppress
from typing import Any, Self

import scaffold
from scaffold import Trace, Usage
from scaffold.trtllm.bridge import Bridge
from scaffold.trtllm.tasks import ScaffoldingOutput


class ScaffoldingResult:
    """`ScaffoldingLlm` makes these. What is not described here is as in the library's handle."""

    def __init__(self, handle: scaffold.ScaffoldingResult) -> None:
        self._handle = handle
        self._bridge: Bridge = handle.request.kwargs["_bridge"]

    @property
    def output(self) -> Any:
        """What the controller's `generate` returned. Waits, and raises the request's error."""
        return self._handle.output

    @property
    def outputs(self) -> list[ScaffoldingOutput]:
        """A list of the one output. While the request runs, that is the text streamed so far."""
        if not self.done:
            tokens = list(self._bridge.streamed)
            ids = [token.id for token in tokens if token.id is not None]
            return [ScaffoldingOutput("".join(token.text for token in tokens), ids)]
        output = self.output
        is_shaped = isinstance(output, ScaffoldingOutput)
        return [output if is_shaped else ScaffoldingOutput(self._handle.text)]

    @property
    def task_collections(self) -> Mapping[str, Any] | None:
        """The controller's collections by name, after `enable_output_task_collection()`."""
        return self._bridge.task_collections

    @property
    def done(self) -> bool:
        return self._handle.done

    @property
    def error(self) -> BaseException | None:
        return self._handle.error

    @property
    def usage(self) -> Usage:
        return self._handle.usage

    @property
    def trace(self) -> Trace | None:
        return self._handle.trace

    def result(self, timeout: float | None = None) -> Self:
        self._handle.result(timeout)
        return self

    async def aresult(self) -> Self:
        await self._handle
        return self

    def cancel(self) -> None:
        self._handle.cancel()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    async def __aiter__(self) -> AsyncIterator[Self]:
        """Yield as streamed text grows, and once at the end. Leaving early cancels the request."""
        changed, loop = asyncio.Event(), asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # The reader's loop has closed.
                loop.call_soon_threadsafe(changed.set)

        ending = asyncio.gather(self.aresult(), return_exceptions=True)  # Raised below.
        ending.add_done_callback(lambda _: changed.set())
        self._bridge.listeners.append(wake)
        if self._bridge.streamed:
            changed.set()
        try:
            while await changed.wait() and not self.done:
                changed.clear()
                yield self
            yield self.result()
        finally:
            self._bridge.listeners.remove(wake)
            self.cancel()

    def __repr__(self) -> str:
        return repr(self._handle)
