"""A started vLLM engine, as the loop sees it: tasks go in, and tokens and results come out."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

from vllm.exceptions import VLLMClientError, VLLMError
from vllm.inputs import tokens_input

from scaffold.core.base.errors import ConfigError, WorkerError, describe
from scaffold.core.contracts.partial import PartialGeneration, current_partial
from scaffold.core.contracts.tasks import GenerationTask, ScoreTask
from scaffold.workers.engine.messages import EngineStats, Submit
from scaffold.workers.engine.model.lengths import Limits
from scaffold.workers.engine.requests.intake import Intake
from scaffold.workers.vllm.launch import Setup, launch
from scaffold.workers.vllm.requests import draws

_GRACE_SECONDS = 30  # Then vLLM kills its processes, which leaves their shared memory behind.
_MORE_CACHE = "Give vLLM more memory, as with gpu_memory_utilization or tensor_parallel"
_SHUT_DOWN = "This VllmWorker was shut down. Make a new one."
_DEAD = "vLLM's engine has died, and its log above may say why. Make a new VllmWorker."


class Runner:
    def __init__(self, setup: Setup) -> None:
        self._engine = launch(setup)
        model = self._engine.model_config
        stated = SimpleNamespace(**model.try_get_generation_config())
        self._intake = Intake(setup.tokenizer, stated, _MORE_CACHE)
        self._intake.limits = Limits(setup.context, model.max_model_len, model.get_vocab_size())
        # Off the loop, which a long prompt would hold up. `Intake` is not thread-safe.
        self._reader = ThreadPoolExecutor(1, "scaffold-vllm")
        self._ids = itertools.count()
        self._has_begun: dict[str, bool] = {}  # By the id of each request that vLLM has.
        self._generated = self._prefilled = 0
        self._is_closed = False

    @property
    def stats(self) -> EngineStats:
        begun = list(self._has_begun.values())
        running, alive = sum(begun), not (self._is_closed or self._engine.errored)
        return EngineStats(
            self._generated, self._prefilled, running, len(begun) - running, alive=alive
        )

    async def run(
        self, task: GenerationTask | ScoreTask, stream: bool
    ) -> AsyncGenerator[Any, None]:
        """Yield the task's tokens, if it streams, and then its result."""
        self._check_alive()
        command = Submit(0, task, stream, time.monotonic())
        job = await asyncio.wrap_future(self._reader.submit(self._intake.job, command))
        partial, outcome = current_partial.get() or PartialGeneration(), None
        vocabulary, suppressed = self._intake.limits.vocabulary, self._intake.suppressed.always
        with self._own_errors():
            async with aclosing(draws(job, self._ask, vocabulary, suppressed)) as drawing:
                async for token, drawn in drawing:
                    event = job.take(token, drawn, 0)
                    if isinstance(task, GenerationTask):
                        partial.completion_tokens = job.sequence.num_output_tokens
                    if event is None:
                        continue
                    for field in fields(event.partial) if event.partial else ():
                        setattr(partial, field.name, getattr(event.partial, field.name))
                    for shown in event.tokens:
                        yield shown
                    if (outcome := event.outcome) is not None:
                        break
        if isinstance(outcome, Exception):
            raise outcome
        if outcome is None:
            raise WorkerError("vLLM ended the answer before its end or its limit.")
        yield outcome

    async def close(self) -> None:
        self._is_closed = True
        self._reader.shutdown(wait=False)
        if not self._engine.errored:  # Its shutdown would leave them waiting for ever.
            await self._engine.abort(list(self._has_begun))
        await asyncio.to_thread(self._engine.shutdown, _GRACE_SECONDS)

    async def _ask(self, ids: list[int], params: Any) -> AsyncGenerator[Any, None]:
        self._check_alive()
        name = str(next(self._ids))
        self._has_begun[name] = False
        try:
            async with aclosing(self._engine.generate(tokens_input(ids), params, name)) as outputs:
                async for output in outputs:
                    [new] = output.outputs
                    if new.finish_reason not in (None, "stop", "length"):
                        self._check_alive()
                        raise WorkerError(
                            f"vLLM ended the task with the reason {new.finish_reason!r}. "
                            "Its log above may say why."
                        )
                    if not self._has_begun[name]:
                        self._has_begun[name] = True
                        self._prefilled += len(ids) - (output.num_cached_tokens or 0)
                    self._generated += len(new.token_ids)
                    yield output
        finally:
            del self._has_begun[name]

    def _check_alive(self) -> None:
        if self._is_closed or self._engine.errored:
            raise WorkerError(_SHUT_DOWN if self._is_closed else _DEAD)

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except VLLMClientError as error:
            raise ConfigError(f"vLLM refused the task: {error}") from error
        except VLLMError as error:
            self._check_alive()
            raise WorkerError(f"vLLM failed. {describe(error.__cause__ or error)}") from error
