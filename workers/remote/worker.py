"""Any OpenAI-compatible server as a worker.

`profiles` says what each kind of server honours. By it, `request` turns a task into a body,
`connection` carries that, and `reply` turns the chunks into tokens and a result. `generation` joins
these three, with `responses` and `ollama` for the routes that are not OpenAI's chat. This module
adds what spans several tries: the cap on requests, the deadline and the retries.
"""

import asyncio
import copy
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any, Literal

import openai

from scaffold.core.base.errors import ConfigError, WorkerError, check_count, check_seconds, describe
from scaffold.core.contracts.results import Generation, Reward, Score
from scaffold.core.contracts.tasks import (
    GenerationTask,
    RewardTask,
    ScoreTask,
    check_sampling,
    with_defaults,
)
from scaffold.core.contracts.worker import Lifecycle, Worker
from scaffold.workers.remote.checkpoint import checkpoint_of
from scaffold.workers.remote.connection import Connection, address_of
from scaffold.workers.remote.errors import Expired, Refused, Transient
from scaffold.workers.remote.generation import Generator
from scaffold.workers.remote.pacing.pacer import Pacer
from scaffold.workers.remote.pacing.retries import Deadline, Retries
from scaffold.workers.remote.profile import Profile
from scaffold.workers.remote.profiles import PROFILES
from scaffold.workers.remote.recognise import recognise
from scaffold.workers.remote.self_hosted.scoring import Scorer
from scaffold.workers.shared.resume import Items, Resumable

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
        server: The kind of server, such as "vllm". By default its address or its models tell.
        same_as: The address at which this model was served when a journal or an output was begun.
        api: The route for chats, "chat" or "responses". By default it is the chat route, unless
            the model needs the other.
        requests_per_minute: The most requests to send. With or without it, a 429 slows all down.
        tokens_per_minute: The most tokens to use, those of prompts and of answers together.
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
        api: Literal["chat", "responses"] | None = None,
        requests_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
    ) -> None:
        if not isinstance(model, str) or not model:
            raise ConfigError(f"model must be the server's name for a model, not {model!r}.")
        check_count("max_concurrency", max_concurrency)
        check_seconds("timeout", timeout)
        if not isinstance(max_retries, int) or max_retries < 0:
            raise ConfigError(f"max_retries must be a whole number from 0, not {max_retries!r}.")
        if server is not None and server not in PROFILES:
            raise ConfigError(f"server must be one of {', '.join(PROFILES)}, not {server!r}.")
        if api not in (None, "chat", "responses"):
            raise ConfigError(f'api must be "chat", "responses" or None, not {api!r}.')
        check_count("requests_per_minute", requests_per_minute, optional=True)
        check_count("tokens_per_minute", tokens_per_minute, optional=True)
        self.defaults = check_sampling("OpenAIWorker's defaults", defaults or {})
        self._model = self._model_name = model
        self._connection = Connection(base_url, api_key, client)
        self._server = server or self._connection.server
        self._same_as = None if same_as is None else _earlier_address(same_as)
        self._max_concurrency = max_concurrency
        self._timeout = timeout
        self._max_retries = max_retries
        self._api = api
        self._limits = requests_per_minute, tokens_per_minute

    @property
    def fingerprint(self) -> str:
        return f"{self._model} at {self._same_as or self._connection.name}"

    async def _checkpoints(self) -> dict[str, str] | None:
        connection = self._connection
        if connection.is_openai or self._same_as == connection.name:
            return {}
        try:
            async with self._connected() as connection, asyncio.timeout(_LISTING_SECONDS):
                checkpoint = await checkpoint_of(self._model, connection, self._server)
        except (WorkerError, TimeoutError) as error:
            may_pass = isinstance(error, Transient) and error.status != 500
            return None if may_pass or isinstance(error, TimeoutError) else {}
        return {f"{self._model} at {connection.name}": checkpoint} if checkpoint else {}

    async def _shows_life(self, seconds: float) -> bool:
        def was_heard() -> bool:
            return monotonic() - self._connection.last_heard < seconds

        with suppress(TimeoutError):
            async with self._connected() as connection, asyncio.timeout(seconds):
                while not was_heard():
                    try:
                        await connection.fetch("/models")
                    except WorkerError as error:  # Any status is an answer.
                        if isinstance(error, Transient) and error.status is None:
                            await asyncio.sleep(seconds / 10)
                            continue
                    return True
        return was_heard()

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Connection]:
        """Without starting the worker, since a start keeps trying a server that is down."""
        if Lifecycle.of(self).ready:
            yield self._connection
            return
        borrowed = copy.copy(self._connection)
        borrowed.open(None)
        try:
            yield borrowed
        finally:
            await borrowed.close()

    async def start(self) -> None:
        self._slots = asyncio.Semaphore(self._max_concurrency)
        self._connection.open(self._timeout)
        try:
            async with self._until(Deadline(self._timeout)):
                profile = await Retries(self._max_retries).run(self._identify)
            if self._api == "responses" and profile.name == "ollama":
                raise Refused("Ollama's Responses API cuts a long chat with no error. Drop api.")
        except BaseException:
            await self._connection.close()
            raise
        model, connection = self._model, self._connection
        connection.keep_alive, connection.needs_v1 = profile.keep_alive, profile.needs_v1
        self._pacer = Pacer(*self._limits)
        self._generator = generator = Generator(model, connection, profile, self._pacer, self._api)
        self._scorer = Scorer(model, connection, profile, generator.template, generator.vocabulary)

    async def stop(self) -> None:
        await self._connection.close()

    async def run_task(self, task: Any) -> Any:
        if not isinstance(task, GenerationTask | ScoreTask | RewardTask):
            raise Refused(f"OpenAIWorker cannot run tasks of type {type(task).__name__}.")
        attempt: Any = self._generate if isinstance(task, GenerationTask) else self._score
        async with self._slots, self._until(deadline := Deadline(self._timeout)):
            return await Retries(self._max_retries).run(partial(attempt, task, deadline))

    async def stream_task(self, task: Any) -> Items:
        if not isinstance(task, GenerationTask):
            yield await self.run_task(task)
            return
        task = with_defaults(task, self.defaults)
        async with self._slots:
            deadline = Deadline(self._timeout)
            async with aclosing(self._stream_with_retries(task, deadline)) as items:
                while True:
                    # Not around the yield, where it would cancel the reader instead.
                    async with self._until(deadline):
                        item = await anext(items, None)
                    if item is None:
                        return
                    yield item

    async def _stream_with_retries(self, task: GenerationTask, deadline: Deadline) -> Items:
        stream, retries = Resumable(task), Retries(self._max_retries)
        source = partial(self._generator.stream, deadline=deadline)
        while True:
            try:
                async with aclosing(stream.attempt(source)) as items:
                    async for item in items:
                        yield item
                return
            except Transient as fault:
                await retries.pause(fault)

    async def _generate(self, task: GenerationTask, deadline: Deadline) -> Generation:
        # A stream all the same: it alone can be counted when cancelled, and cut at a stop string.
        task = with_defaults(task, self.defaults)
        async with aclosing(self._generator.stream(task, deadline)) as items:
            results = [item async for item in items if isinstance(item, Generation)]
        return results[-1]

    async def _score(self, task: ScoreTask | RewardTask, deadline: Deadline) -> Score | Reward:
        result: Score | Reward
        async with self._pacer.request(task, deadline) as ticket:
            if isinstance(task, ScoreTask):
                result = await self._scorer.score(task)
            else:
                result = await self._scorer.reward(task)
            self._pacer.taken(ticket)
            ticket.used = result.usage
        return result

    async def _identify(self) -> Profile:
        return PROFILES[self._server] if self._server else await recognise(self._connection)

    @asynccontextmanager
    async def _until(self, deadline: Deadline) -> AsyncIterator[None]:
        """Talk to the server until the deadline, and blame it for a reply of the wrong shape."""
        tell = self._connection.tell
        try:
            async with deadline.enforced():
                yield
        except TimeoutError:
            raise Expired(tell(f"did not finish within timeout={self._timeout:g} s.")) from None
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
            raise WorkerError(
                tell(f"sent a reply that is not OpenAI's: {describe(error)}")
            ) from error
