"""Any OpenAI-compatible server as a worker.

`profiles` says what each kind of server honours. By it, `request` turns a task into a body,
`connection` carries that, and `reply` turns the chunks into tokens and a result. On the way,
`vocabulary` keeps a chat's text from making turns, and `llama_cpp` and `ollama` make up for their
servers' defaults. This module adds what spans several tries: the cap on requests, the deadline and
the retries.
"""

import asyncio
import copy
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import openai

from scaffold.core.base.errors import ConfigError, WorkerError, check_count, check_seconds, describe
from scaffold.core.contracts.progress import Progress, current_progress
from scaffold.core.contracts.results import Generation
from scaffold.core.contracts.tasks import (
    GenerationTask,
    RewardTask,
    ScoreTask,
    check_sampling,
    with_defaults,
)
from scaffold.core.contracts.worker import Lifecycle, Worker
from scaffold.workers.remote.checkpoint import checkpoint_in
from scaffold.workers.remote.connection import Connection, Json, address_of
from scaffold.workers.remote.errors import Expired, NotFound, Refused, Transient
from scaffold.workers.remote.ollama import Ollama
from scaffold.workers.remote.pacing.retries import Retries
from scaffold.workers.remote.profiles import PROFILES, Profile, recognise, recognise_routes
from scaffold.workers.remote.reply.reply import Reply
from scaffold.workers.remote.request import body as request
from scaffold.workers.remote.self_hosted.llama_cpp import LlamaSampling
from scaffold.workers.remote.self_hosted.scoring import Scorer
from scaffold.workers.remote.self_hosted.template import Template
from scaffold.workers.remote.self_hosted.vocabulary import Vocabulary
from scaffold.workers.shared.resume import Items, Resumable

logger = logging.getLogger("scaffold")

_LISTING_SECONDS = 3.0  # The longest that a replay waits for a server that may be gone.


def _earlier_address(url: object) -> str:
    if not isinstance(url, str) or not url.startswith(("http://", "https://")):
        raise ConfigError(
            "same_as must be the model's earlier address, such as http://host:8000/v1."
        )
    return address_of(url)


class OpenAIWorker(Worker):
    """Sends tasks to OpenAI, vLLM, SGLang, llama.cpp, Ollama or any server with their API.

    Args:
        model: The name by which the server knows the model.
        base_url: Usually ends in /v1. By default `OPENAI_BASE_URL`, or else OpenAI.
        api_key: By default the variable that is meant for the address, such as `OPENAI_API_KEY`.
        defaults: Values for the fields that a `GenerationTask` leaves unset.
        max_concurrency: The most requests in flight. The others wait in order.
        timeout: Seconds that a task may take, with its retries but without that wait.
        max_retries: How often to try again after a fault that may pass.
        client: An `openai.AsyncOpenAI` of your own, in place of `base_url` and `api_key`.
        server: The kind of server, such as "vllm". By default its list of models tells.
        same_as: The address at which this model was served when a journal or an output was begun.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        defaults: Mapping[str, Any] | None = None,
        max_concurrency: int = 256,
        timeout: float | None = None,
        max_retries: int = 2,
        client: openai.AsyncOpenAI | None = None,
        server: str | None = None,
        same_as: str | None = None,
    ) -> None:
        if not isinstance(model, str) or not model:
            raise ConfigError(f"model must be the server's name for a model, not {model!r}.")
        check_count("max_concurrency", max_concurrency)
        check_seconds("timeout", timeout)
        if not isinstance(max_retries, int) or max_retries < 0:
            raise ConfigError(f"max_retries must be a whole number from 0, not {max_retries!r}.")
        if server is not None and server not in PROFILES:
            raise ConfigError(f"server must be one of {', '.join(PROFILES)}, not {server!r}.")
        self.defaults = check_sampling("OpenAIWorker's defaults", defaults or {})
        self._model = model
        self._connection = Connection(base_url, api_key, client)
        self._server = server or ("openai" if self._connection.is_openai else None)
        self._same_as = None if same_as is None else _earlier_address(same_as)
        self._max_concurrency = max_concurrency
        self._timeout = timeout
        self._max_retries = max_retries
        self._warned_of_seed = False

    @property
    def fingerprint(self) -> str:
        return f"{self._model} at {self._same_as or self._connection.name}"

    async def _checkpoints(self) -> dict[str, str] | None:
        connection = self._connection
        if connection.is_openai or self._same_as == connection.name:
            return {}
        # A start would keep trying a server that is down, though a replay does not need it.
        if is_borrowed := not Lifecycle.of(self).ready:
            connection = copy.copy(connection)
            connection.open(None)
        try:
            async with asyncio.timeout(_LISTING_SECONDS):
                checkpoint = checkpoint_in(await connection.fetch("/models"), self._model)
        except (WorkerError, TimeoutError) as error:
            may_pass = isinstance(error, Transient) and error.status != 500
            return None if may_pass or isinstance(error, TimeoutError) else {}
        finally:
            if is_borrowed:
                await connection.close()
        return {f"{self._model} at {connection.name}": checkpoint} if checkpoint else {}

    async def start(self) -> None:
        self._slots = asyncio.Semaphore(self._max_concurrency)
        self._connection.open(self._timeout)
        try:
            async with self._until(self._deadline()):
                self._profile = await Retries(self._max_retries).run(self._identify)
        except BaseException:
            await self._connection.close()
            raise
        self._connection.keep_alive = self._profile.keep_alive
        self._connection.needs_v1 = self._profile.needs_v1
        model, connection, profile = self._model, self._connection, self._profile
        ollama = Ollama(model, connection)
        self._send = ollama.stream if profile.name == "ollama" else connection.stream
        self._llama = LlamaSampling(model, connection) if profile.name == "llama.cpp" else None
        self._vocabulary = Vocabulary(model, connection, profile)
        self._template = Template(model, connection, profile, ollama)
        self._scorer = Scorer(model, connection, profile, self._template, self._vocabulary)

    async def stop(self) -> None:
        await self._connection.close()

    async def run_task(self, task: Any) -> Any:
        attempt: Any
        if isinstance(task, GenerationTask):
            attempt = self._generate
        elif isinstance(task, ScoreTask):
            attempt = self._scorer.score
        elif isinstance(task, RewardTask):
            attempt = self._scorer.reward
        else:
            raise Refused(f"OpenAIWorker cannot run tasks of type {type(task).__name__}.")
        async with self._slots, self._until(self._deadline()):
            return await Retries(self._max_retries).run(partial(attempt, task))

    async def stream_task(self, task: Any) -> Items:
        if not isinstance(task, GenerationTask):
            yield await self.run_task(task)
            return
        task = with_defaults(task, self.defaults)
        async with self._slots, aclosing(self._stream_with_retries(task)) as items:
            deadline = self._deadline()
            while True:
                # Not around the yield, where it would cancel the reader instead.
                async with self._until(deadline):
                    item = await anext(items, None)
                if item is None:
                    return
                yield item

    async def _stream_with_retries(self, task: GenerationTask) -> Items:
        stream, retries = Resumable(task), Retries(self._max_retries)
        while True:
            try:
                async with aclosing(stream.attempt(self._stream)) as items:
                    async for item in items:
                        yield item
                return
            except Transient as fault:
                await retries.pause(fault)

    async def _generate(self, task: GenerationTask) -> Generation:
        # A stream all the same: it alone can be counted when cancelled, and cut at a stop string.
        async with aclosing(self._stream(with_defaults(task, self.defaults))) as items:
            results = [item async for item in items if isinstance(item, Generation)]
        return results[-1]

    async def _stream(self, task: GenerationTask) -> Items:
        plain = await self._vocabulary.plain_task(task)
        route, body, prompt_end = await self._request(plain, self._profile)
        if self._llama:
            body = await self._llama.complete(body)
        progress = current_progress.get() or Progress()
        reply = Reply(task, progress, prompt_end, calls_as_text=self._profile.calls_as_text)
        async with aclosing(self._chunks(task, route, body)) as batches:
            async for chunks in batches:
                for chunk in chunks:
                    for token in reply.feed(chunk):
                        yield token
                if reply.overrun:
                    break
        tokens, result = reply.end()
        for token in tokens:
            yield token
        yield result

    async def _chunks(
        self, task: GenerationTask, route: str, body: Json
    ) -> AsyncGenerator[list[Json], None]:
        """`max_tokens` is a cap, as on a local model, though some servers want room for it all."""
        began = False
        try:
            async with aclosing(self._send(route, body)) as batches:
                async for chunks in batches:
                    began = True
                    yield chunks
            return
        except Refused as refusal:
            if began:
                raise
            if (fitting := request.within_room(route, body, refusal)) is None:
                raise request.explain(task, body, refusal) from None
        async with aclosing(self._send(route, fitting)) as batches:
            async for chunks in batches:
                yield chunks

    async def _request(self, task: GenerationTask, profile: Profile) -> tuple[str, Json, str]:
        """The route, the body, and the text in which the prompt ends, as far as we know it."""
        route, body = request.build(self._model, task, profile)
        if task.seed is not None and profile.doubtful_seed and not self._warned_of_seed:
            self._warned_of_seed = True
            logger.warning("The server (%s) may ignore seed, so reruns may differ.", profile.name)
        if task.tools and profile.drops_tools:
            await self._template.check_tools(body["tools"])
        if route == request.CHAT and task.prefix and profile.appends_prefix:
            _, body = request.build(
                self._model, await self._template.without_second_mark(task), profile
            )
        if route == request.CHAT and task.prefix and profile.prefix == "turn":
            await self._template.check_last_turn(body)
        if route == request.COMPLETIONS and "prompt" not in body:
            try:
                body["prompt"], so_far = await self._template.continuing(task)
                return route, body, so_far
            except NotFound:  # A gateway may pass on OpenAI's routes alone.
                if profile.prefix is None:
                    raise
                return await self._request(task, replace(profile, render=None))
        prompt = body.get("prompt")
        return route, body, prompt if isinstance(prompt, str) else task.prefix or ""

    async def _identify(self) -> Profile:
        if self._server is not None:
            return PROFILES[self._server]
        profile = recognise(await self._list_models())
        if profile.name != "generic":
            return profile
        try:
            routes = await self._connection.fetch(self._connection.beside_api("openapi.json"))
        except WorkerError as error:
            if isinstance(error, Transient) and error.status is None:
                raise
            return profile  # A gateway answers in any way for a route that it does not have.
        return recognise_routes(routes)

    async def _list_models(self) -> Any:
        try:
            return await self._connection.fetch("/models")
        except WorkerError as error:
            if isinstance(error, Transient) and error.status != 500:
                raise
            return None  # It keeps no list, or not for this key.

    def _deadline(self) -> float | None:
        return self._timeout and asyncio.get_running_loop().time() + self._timeout

    @asynccontextmanager
    async def _until(self, deadline: float | None) -> AsyncIterator[None]:
        """Talk to the server until the deadline, and blame it for a reply of the wrong shape."""
        tell = self._connection.tell
        try:
            async with asyncio.timeout_at(deadline):
                yield
        except TimeoutError:
            raise Expired(tell(f"did not finish within timeout={self._timeout:g} s.")) from None
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
            raise WorkerError(
                tell(f"sent a reply that is not OpenAI's: {describe(error)}")
            ) from error
