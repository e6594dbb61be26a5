"""Ways to score a sample: a worker, a function, a judge, or the model's own confidence."""

import inspect
import logging
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from statistics import fmean
from typing import Annotated, Any

from pydantic import PlainValidator

from scaffold import (
    BudgetExceeded,
    CallTask,
    ConfigError,
    Controller,
    Reward,
    RewardTask,
    ScaffoldingOutput,
    Steps,
)
from scaffold.controllers.base.method import Inner, sampling_of, standing
from scaffold.controllers.scoring.judge import Judge
from scaffold.core.contracts.results import as_reward
from scaffold.core.contracts.scales import Rated
from scaffold.core.contracts.tokens import TokenArray


@dataclass(frozen=True)
class SelfConfidence:
    """Scores a sample by the mean log-probability of its tokens. It costs no further call."""


@dataclass(frozen=True)
class ConfidenceOrJudge(SelfConfidence):
    """The commands' default. A `Judge` steps in if the model gives no log-probabilities."""


def _check(scorer: object) -> None:
    if isinstance(scorer, type):
        raise ConfigError(f"scorer is a class. Pass an instance: {scorer.__name__}().")
    if inspect.iscoroutinefunction(scorer):
        raise ConfigError("Wrap an async scorer in a FunctionWorker, and pass its tag as scorer.")
    if not (isinstance(scorer, str | Enum | SelfConfidence | Judge) or callable(scorer)):
        raise ConfigError(
            "scorer must be a worker's tag, a function of the RewardTask, SelfConfidence() or "
            f"a Judge, not {reprlib.repr(scorer)}."
        )


Scorer = Annotated[
    str | Enum | SelfConfidence | Judge | Callable[[RewardTask], float | Reward],
    PlainValidator(_check),
]


def sampling_for(scorer: Scorer | None, inner: Inner, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments for `inner`, with log-probabilities if the scorer needs them."""
    if not isinstance(scorer, SelfConfidence) or "logprobs" in sampling_of(inner, kwargs):
        return kwargs
    function = inner.generate if isinstance(inner, Controller) else inner
    wanted: dict[str, Any] = {"logprobs": 0}
    if isinstance(scorer, ConfidenceOrJudge):
        wanted["optional"] = (*(sampling_of(inner, kwargs).get("optional") or ()), "logprobs")
    for added in (wanted, {"logprobs": 0}):
        with suppress(TypeError):
            inspect.signature(function).bind_partial(**added)
            return kwargs | added
    return kwargs  # It may ask for them itself.


def reward_task(prompt: Any, response: str, kwargs: Mapping[str, Any], **more: Any) -> RewardTask:
    # Not validated, since the prompt is whatever `inner` takes: a row of a table, say.
    data = kwargs.get("data")
    return RewardTask.model_construct(prompt=prompt, response=response, data=data, **more)


def rate(
    scorer: Scorer, task: RewardTask, logprob: float | None, *, earlier: Sequence[float] | None
) -> Steps[Rated]:
    """What the scorer makes of a sample. It has no scores if no tokens are left to judge it.

    `logprob` is the mean of the sample's log-probabilities, if it has any.
    In a search, `earlier` has the scores of the steps before, and each step gets a score.
    """
    before = earlier or ()
    if isinstance(scorer, SelfConfidence):
        if logprob is None:
            raise ConfigError(
                "SelfConfidence needs log-probabilities, and the sample has none. The inner "
                "controller must ask for them (logprobs=0) and return its Generation, and the "
                "worker must give them."
            )
        return Rated((*before, logprob), "logprob")
    if isinstance(scorer, Judge):
        try:
            return Rated((*before, (yield from scorer.rate(task))), scorer._scale)
        except BudgetExceeded:
            return Rated()
    if isinstance(scorer, str | Enum):
        value = yield task.model_copy(update={"worker_tag": scorer})
    else:
        value = yield CallTask(fn=scorer, args=(task,), data=task.data)
    number = value.score if isinstance(value, Reward) else value
    if not hasattr(number, "__float__") or math.isnan(number):
        raise ConfigError(f"A scorer must return a number, not {reprlib.repr(value)}.")
    reward = value if isinstance(value, Reward) else as_reward(number)
    steps = None if earlier is None else reward.step_scores
    return Rated(tuple(steps or (*before, reward.score)), reward.scale)


def with_score(sample: ScaffoldingOutput, score: float | None) -> ScaffoldingOutput:
    starved = sample.budget_exceeded or score is None
    return sample.model_copy(update={"score": score, "budget_exceeded": starved})


def scored(
    scorer: Scorer, prompt: Any, sample: ScaffoldingOutput, kwargs: Mapping[str, Any]
) -> Steps[tuple[ScaffoldingOutput, Rated]]:
    task = reward_task(prompt, sample.text, kwargs)
    # An empty sample has an empty list, and stays on the scale of the others.
    lacks_logprobs = sample.generation is not None and sample.generation.logprobs is None
    if isinstance(scorer, ConfidenceOrJudge) and lacks_logprobs:
        scorer = _stand_in_judge()
    rated = yield from rate(scorer, task, _mean_logprob(sample), earlier=None)
    return with_score(sample, rated.scores[0] if rated.scores else None), rated


@cache
def _stand_in_judge() -> Judge:
    logging.getLogger("scaffold").warning(
        "The model gives no log-probabilities, so it judges each sample, at one more call each."
    )
    return Judge()


def rank(sample: ScaffoldingOutput) -> float:
    """The score, for sorting. A sample that has none comes last."""
    return -math.inf if sample.score is None else sample.score


def best_of(samples: Sequence[ScaffoldingOutput]) -> ScaffoldingOutput:
    """The whole sample with the best score, or else a cut one. A tie goes to the first."""
    return max(samples, key=lambda sample: (standing(sample), rank(sample)))


def _mean_logprob(sample: ScaffoldingOutput) -> float | None:
    tokens = None if sample.generation is None else sample.generation.logprobs
    logprobs = TokenArray.of(tokens or ()).known_logprobs()
    return fmean(logprobs) if logprobs else None
