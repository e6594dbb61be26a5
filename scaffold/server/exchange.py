"""One admitted request, from its submission until the client has the answer or has left."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from scaffold.controllers.base.relay import relay, wrap_branch
from scaffold.core.contracts.controller import AnyController, Steps, run_parallel
from scaffold.core.contracts.partial import PartialGeneration, current_partial
from scaffold.core.contracts.tasks import GenerationTask
from scaffold.core.contracts.tokens import Token
from scaffold.core.scheduler.handle import ScaffoldingResult
from scaffold.server.errors import as_api_error
from scaffold.server.pieces import Step
from scaffold.server.replies import Reply
from scaffold.server.wire import dump

# Well within the idle time-outs of common proxies and clients.
KEEP_ALIVE_SECONDS = 5.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # For nginx.
]

Choice = tuple[Any, Mapping[str, Any]]


def answer(prompt: Any, *, method: AnyController, choices: list[Choice]) -> Steps[list[Any]]:
    """The controller of the server's one `ScaffoldingLlm`: a run of the method for each choice.

    `prompt` only names the request. Each choice has its own, and its keyword arguments.
    """
    runs = [
        _effort_as_a_wish(method(each, **kwargs), kwargs.get("reasoning_effort"))
        for each, kwargs in choices
    ]
    if len(runs) == 1:  # With no level of its own, so that a seed means what it does in Python.
        return [(yield from runs[0])]
    return (yield from run_parallel(runs))


def _effort_as_a_wish(work: Any, effort: str | None) -> Any:
    """Many clients send an effort to every model, so one that cannot follow it still answers."""
    if effort is None:
        return work
    if isinstance(work, GenerationTask) and work.reasoning_effort == effort:
        return work.model_copy(update={"optional": (*(work.optional or ()), "reasoning_effort")})
    return wrap_branch(
        work, lambda steps: relay(steps, lambda inner, _: _effort_as_a_wish(inner, effort))
    )


class Exchange(Response):
    """A response that waits for the request's result, and cancels it if the client leaves."""

    handle: ScaffoldingResult

    def __init__(self, reply: Reply, *, stream: bool) -> None:
        super().__init__()
        self._reply = reply
        self._stream = stream
        self._loop = asyncio.get_running_loop()
        self._steps: list[Step] = []
        self._news = asyncio.Event()
        self._ended = False  # Unlike `handle.done`, it is set after the last step has been added.
        self.client_left = False
        self.is_closed = asyncio.Event()  # The client has taken the reply, or has left.

    def watcher(self, choice: int) -> Callable[[Token], None]:
        """A `stop_when` that never stops. Unlike a `Chunk`, it sees log-probabilities."""

        def watch(token: Token) -> None:
            partial = current_partial.get() or PartialGeneration()
            step = Step(choice, token, partial.open_thought, partial.usage)
            self._loop.call_soon_threadsafe(self._add, step)

        return watch

    def _add(self, step: Step) -> None:
        self._steps.append(step)
        self._news.set()

    async def see_out(self) -> None:
        """Wait for the request to end, in any way, and wake the response."""
        with suppress(BaseException):  # A method's SystemExit is only its request's error.
            await self.handle
        self._ended = True
        self._news.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        listener = asyncio.create_task(self._listen(receive))
        try:
            await self._wait()
            while not (self._stream or self._ended):
                await self._wait()
            # A stream begins only now, so that a quick failure still gets its status code.
            if self._ended and self.handle.error is not None and not self._steps:
                await as_api_error(self.handle.error).response()(scope, receive, send)
            elif self._stream:
                await self._send_stream(send)
            else:
                whole = dump(self._reply.whole(self.handle.output, self.handle.usage))
                headers = Response(whole, media_type="application/json").raw_headers
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                await _send_last(send, whole)
        except OSError:  # How newer versions of ASGI say that the client has left.
            self.client_left = True
        finally:
            self.is_closed.set()
            listener.cancel()
            self.handle.cancel()

    async def _listen(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.client_left = True
        self.handle.cancel()

    async def _wait(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                await self._news.wait()
        self._news.clear()

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        data = self._reply.start() + self._take_steps()
        while not self._ended:
            body = data or b": keep-alive\n\n"
            await send({"type": "http.response.body", "body": body, "more_body": True})
            await self._wait()
            data = self._take_steps()
        if self.handle.error is None:
            data += self._reply.rest(self.handle.output, self.handle.usage)
        else:
            data += self._reply.failure(as_api_error(self.handle.error))
        await _send_last(send, data)

    def _take_steps(self) -> bytes:
        steps, self._steps = self._steps, []
        return b"".join(map(self._reply.step, steps))


async def _send_last(send: Send, data: bytes) -> None:
    """A send waits only for the data before it. The second one waits for a client that lags."""
    await send({"type": "http.response.body", "body": data, "more_body": True})
    await send({"type": "http.response.body"})
