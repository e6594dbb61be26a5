"""Runs a job of the local engine's on vLLM, which only turns token ids into more token ids.

The job renders the prompt and reads the reply, so both workers treat templates, stop strings,
thoughts and tools alike.

Most jobs are one request. vLLM can apply a schema only from a request's first token, though, and a
thought or a mark may have to come before the JSON. Each such part is a request of its own, whose
prompt is all the tokens so far.
"""

import json
import math
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from typing import Any

import numpy as np
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

from scaffold.core.base.errors import ConfigError
from scaffold.workers.engine.requests.jobs import GenerationJob, Job, ScoreJob
from scaffold.workers.engine.sampling.sampler import SampledTokens

Ask = Callable[[list[int], Any], AsyncGenerator[Any, None]]
"""Sends vLLM a prompt and `SamplingParams`, and yields its outputs. Closing it aborts them."""

Draws = AsyncGenerator[tuple[int, SampledTokens], None]
"""The job must take each token before the next is asked for, and close this when it has ended."""

_NO_LOGPROBS = SampledTokens([], [], np.empty((1, 0), np.int32), np.empty((1, 0)))
_SEEDS = 2**63


def draws(job: Job, ask: Ask, vocabulary: int, suppressed: Collection[int]) -> Draws:
    wanted = job.source.sampling.logprobs
    alternatives = None if wanted is None else min(wanted, vocabulary)
    if isinstance(job, ScoreJob):
        return _score(job, ask, alternatives)
    sampling = job.source.sampling
    settings = {
        "temperature": sampling.temperature,
        "top_k": min(sampling.top_k, vocabulary),
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition,
        "presence_penalty": sampling.presence,
        "frequency_penalty": sampling.frequency,
        "logit_bias": {token: -math.inf for token in suppressed if token < vocabulary} or None,
        "logprobs": alternatives,
        "ignore_eos": not job.eos,
        "stop_token_ids": [token for token in job.eos if token < vocabulary],
    }
    return _Generating(job, ask, settings).draws()


async def _score(job: ScoreJob, ask: Ask, alternatives: int | None) -> Draws:
    targets = list(job.source.forced or ())
    ids = job.sequence.tokens[: job.sequence.prompt_length] + targets
    params = SamplingParams(max_tokens=1, prompt_logprobs=alternatives, detokenize=False)
    [output] = [output async for output in ask(ids, params)]
    job.sequence.prefilled = job.sequence.prompt_length  # vLLM scores without its prefix cache.
    for token, logprobs in zip(targets, output.prompt_logprobs[-len(targets) :], strict=True):
        yield token, _drawn(token, logprobs)


class _Generating:
    def __init__(self, job: GenerationJob, ask: Ask, settings: dict[str, Any]) -> None:
        self._job, self._ask, self._settings = job, ask, settings
        self._requests = 0

    async def draws(self) -> Draws:
        rule: dict[str, Any] = {}
        if (grammar := self._job.source.grammar) is not None:
            if grammar.has_begun:
                raise ConfigError(
                    "vLLM cannot apply json_schema to a prefix that has begun the JSON. "
                    "End the prefix before the JSON, or use LocalWorker."
                )
            while grammar.is_free or grammar.leads:
                if grammar.is_free:
                    async with aclosing(self._request()) as thought:
                        while grammar.is_free:
                            yield await anext(thought)
                    continue
                allowed = grammar.lead_tokens if grammar.needs_lead else None
                [draw] = [d async for d in self._request(max_tokens=1, allowed_token_ids=allowed)]
                if draw[0] in grammar.lead_tokens:
                    yield draw
                else:  # The model would rather answer at once, so that token is drawn again.
                    grammar.leads = ()
            [compiled] = json.loads(grammar.source)["grammars"]  # The schema, with our layout.
            rule["structured_outputs"] = StructuredOutputsParams(json=compiled["json_schema"])
        async with aclosing(self._request(**rule)) as answer:
            async for draw in answer:
                yield draw

    async def _request(self, **more: Any) -> Draws:
        sequence, seed = self._job.sequence, getattr(self._job.command.task, "seed", None)
        is_first = self._requests == 0
        params = SamplingParams(
            **self._settings | {"max_tokens": sequence.limit - sequence.num_output_tokens} | more,
            # With the same seed, each request would repeat the luck of the first.
            seed=None if seed is None else (seed + (self._requests << 40)) % _SEEDS,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        self._requests += 1
        async with aclosing(self._ask(sequence.tokens.copy(), params)) as outputs:
            async for output in outputs:
                if is_first and not sequence.num_output_tokens:
                    sequence.prefilled = sequence.prompt_length - (output.num_cached_tokens or 0)
                [new] = output.outputs
                for at, token in enumerate(new.token_ids):
                    yield token, _drawn(token, new.logprobs[at]) if new.logprobs else _NO_LOGPROBS


def _drawn(token: int, logprobs: dict[int, Any]) -> SampledTokens:
    """vLLM lists the token itself beside the likeliest ones. The job reads as many as it wants."""
    ids = sorted(logprobs, key=lambda each: (-logprobs[each].logprob, logprobs[each].rank))
    values = [logprobs[each].logprob for each in ids]
    return SampledTokens(
        [token], [logprobs[token].logprob], np.array([ids], np.int32), np.array([values])
    )
