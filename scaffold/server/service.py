"""Which requests are let in, and the account of those that were."""

import asyncio
import inspect
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from scaffold.controllers import Sample
from scaffold.core.base.errors import ScaffoldError, describe
from scaffold.core.contracts.controller import AnyController, Controller
from scaffold.core.contracts.request import Request
from scaffold.core.contracts.tasks import GenerationTask
from scaffold.core.llm import ScaffoldingLlm
from scaffold.server.bodies import Body, ChatBody, CompletionBody
from scaffold.server.digests import Digests
from scaffold.server.echo import echoing
from scaffold.server.errors import ApiError, as_api_error
from scaffold.server.exchange import Exchange
from scaffold.server.metrics import Metrics
from scaffold.server.replies import CompletionReply, Reply
from scaffold.server.responses.body import ResponseBody
from scaffold.server.responses.reply import ResponseReply
from scaffold.server.responses.store import Store

logger = logging.getLogger("scaffold.server")

_CLIENT_LEFT = 499  # nginx's number for it.


@dataclass(frozen=True)
class Limits:
    """`requests` counts those that run, those that wait, and those whose reply is not yet read.

    A client that sends or reads nothing for `stall_seconds`, when it is its turn, is dropped.
    `stored_bytes` is the memory for the responses that a later request may name.
    """

    body_bytes: int
    n: int
    tokens: int
    requests: int
    stall_seconds: float = 30
    stored_bytes: int = 64 * 2**20


class Service:
    """The methods on offer. Used on the web server's loop only.

    Args:
        llm: Made with `exchange.answer` as its controller.
        methods: By model name. The first also serves a request that names none.
        system: The system message for chats that have none.
        engine_stats: `LocalWorker.stats`, for the metrics and the health check.
        digests: For the list of models.
    """

    def __init__(
        self,
        llm: ScaffoldingLlm,
        methods: Mapping[str, AnyController],
        limits: Limits,
        *,
        system: str | None = None,
        engine_stats: Callable[[], Any] | None = None,
        digests: Digests | None = None,
    ) -> None:
        self.methods = methods
        self.limits = limits
        self.digests = digests or Digests({}, ())
        self.metrics = Metrics(engine_stats)
        self.store = Store(limits.stored_bytes)
        self._engine_stats = engine_stats
        self._llm = llm
        self._system = system
        self._active: dict[Exchange, asyncio.Task[None]] = {}
        self.metrics.active.set_function(lambda: len(self._active))

    @property
    def is_healthy(self) -> bool:
        """False when only a restart helps. That is no cure for a remote server that is down."""
        return self._engine_stats is None or bool(self._engine_stats().alive)

    def find(self, name: str) -> AnyController:
        if name not in self.methods:
            message = f"There is no model {name[:100]!r}. The models are {', '.join(self.methods)}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return self.methods[name]

    def admit(self, body: Body | ResponseBody) -> Exchange:
        """Start the request, or raise."""
        name = body.model or next(iter(self.methods))
        if isinstance(body, Body):
            return self._start(name, body, CompletionReply(body, name), "max_tokens")
        items = self.store.conversation(body, self.limits.body_bytes)
        chat = body.as_chat(items)
        keep = partial(self.store.keep, items) if body.store else None
        reply = ResponseReply(chat, name, body.settings(), keep)
        return self._start(name, chat, reply, "max_output_tokens")

    def cancel_all(self) -> None:
        for exchange in self._active:
            exchange.handle.cancel()

    def _start(self, name: str, body: Body, reply: Reply, limit_field: str) -> Exchange:
        """`limit_field` is the route's name for `max_tokens`."""
        method = self.find(name)
        prompts, fields = body.prompts(self._system), body.task_fields()
        echoes = isinstance(body, CompletionBody) and body.echo
        only_echoes = echoes and body.max_tokens == 0
        GenerationTask(prompt="", **(fields | {"max_tokens": None} if only_echoes else fields))
        self._check(len(prompts) * body.n, fields.get("max_tokens", 0), limit_field)
        if not only_echoes:
            _check_takes(name, method, fields)
        if echoes:
            method = partial(echoing, method)

        exchange = Exchange(reply, stream=body.stream)
        is_live = _is_live(body, method)
        choices = [
            (prompt, fields | {"stop_when": exchange.watcher(index)} if is_live else fields)
            for index, prompt in enumerate(each for each in prompts for _ in range(body.n))
        ]
        request = Request(prompts[0], method=method, choices=choices)
        exchange.handle = self._llm.generate_async(request, seed=body.seed)
        self._active[exchange] = asyncio.create_task(self._account(name, exchange))
        return exchange

    def _check(self, choices: int, tokens: int, limit_field: str) -> None:
        limits = self.limits
        if choices > limits.n:
            message = (
                f"The prompts and n make {choices} choices in all, and the limit is {limits.n}. "
                "Send fewer at a time, or raise the server's --max-choices."
            )
            raise ApiError(400, message, param="n")
        if tokens > limits.tokens:
            # In OpenAI's words, by which OpenAIWorker knows to ask for less.
            message = f"{limit_field} is too large. This server allows at most {limits.tokens}."
            raise ApiError(400, message, param=limit_field)
        if len(self._active) >= limits.requests:
            message = f"The server already has {limits.requests} requests. Try again shortly."
            raise ApiError(429, message, code="rate_limit_exceeded")

    async def _account(self, name: str, exchange: Exchange) -> None:
        """A request keeps its place until its work has stopped and its client is done or gone."""
        started = time.monotonic()
        await exchange.see_out()
        error = exchange.handle.error
        status = 200
        if error is not None:
            status = _CLIENT_LEFT if exchange.client_left else as_api_error(error).status
            if status == 500:
                trace = None if isinstance(error, ScaffoldError) else error
                logger.error("A request for %s failed: %s", name, describe(error), exc_info=trace)
        self.metrics.record(name, status, time.monotonic() - started, exchange.handle.usage)
        await exchange.is_closed.wait()
        del self._active[exchange]


def _is_live(body: Body, method: AnyController) -> bool:
    """Only a plain sample is the answer while it is written. A tool call is read at its end."""
    if isinstance(body, ChatBody) and body.tools and body.tool_choice != "none":
        return False
    return body.stream and type(method) is Sample and "stop_when" not in method.sampling


def _check_takes(name: str, method: AnyController, fields: Mapping[str, Any]) -> None:
    """An operator's own method need not take keyword arguments."""
    function = method.generate if isinstance(method, Controller) else method
    try:
        inspect.signature(function).bind_partial("prompt", **fields)
    except TypeError as error:
        message = (
            f"The model {name} cannot take this request: {error}. Leave that field out, or give "
            "the method a **sampling parameter and pass it on to each GenerationTask."
        )
        raise ApiError(400, message) from None
