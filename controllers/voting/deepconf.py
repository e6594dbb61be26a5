"""DeepConf (Fu et al. 2025): cut the traces whose confidence dips, and let the rest vote."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field

from scaffold import ConfigError, ScaffoldingOutput, Steps, Token, run_parallel
from scaffold.controllers.answers import extract_answer, same_answer
from scaffold.controllers.base.method import (
    Count,
    Inner,
    Method,
    Outcome,
    Same,
    Share,
    Width,
    is_starved,
    is_whole,
    sampling_of,
    survivors,
)
from scaffold.controllers.base.sample import Sample
from scaffold.controllers.scoring.scorers import rank
from scaffold.controllers.voting.actions import NO_CALL, action_of
from scaffold.controllers.voting.tally import Extract, Tally
from scaffold.core.contracts.tokens import TokenArray

_QUORUM = 4  # The fewest equal answers at which AdaptiveVote, too, trusts a lead.


@dataclass(frozen=True)
class DeepConf(Method):
    """A trace's `score` is its lowest mean confidence over `window_tokens`, and its weight.

    Args:
        n: The most traces, warm-up included.
        warmup: The traces that run whole and set the threshold. Later ones run this many at once.
        keep: The percentage of warm-up traces that pass. The paper tries 10 and 90.
        top_logprobs: A token's confidence is minus the mean of this many log-probabilities.
        consensus: Stop when the leader has this share of the weight, and four traces have given
            its answer.
    """

    inner: Inner = field(default_factory=Sample)
    _: KW_ONLY
    n: Width = 256
    warmup: Count = 16
    keep: Annotated[float, Field(ge=1, le=100)] = 10  # Below 1, a share was surely meant.
    window_tokens: Count = 2048
    top_logprobs: Count = 20
    consensus: Share = 0.95
    extract: Extract = extract_answer
    same: Same = same_answer

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        if "stop_when" in sampling_of(self.inner, kwargs):
            raise ConfigError("DeepConf cuts its traces with stop_when. Use `stop` to end them.")
        tally = Tally(self.extract, self.same, prompt, kwargs)
        outcomes: list[Outcome] = []
        filtered: list[str | None] = []  # The ballots of traces below the threshold.

        def trace(**cut: Any) -> Steps[ScaffoldingOutput]:
            sampling = {**kwargs, "logprobs": self.top_logprobs, **cut}
            sample = yield from tally.read(self.inner(prompt, **sampling))
            return sample.model_copy(update={"score": self._lowest(sample)})

        def count(arrived: list[Outcome]) -> Steps[bool]:
            for outcome in arrived:
                if isinstance(outcome, ScaffoldingOutput):
                    if rank(outcome) >= threshold:
                        yield from tally.add(outcome, rank(outcome))
                    else:
                        filtered.append(_ballot(outcome))
                        outcome = outcome.model_copy(update={"answer": None})
                outcomes.append(outcome)
            return is_starved(arrived) or self._is_agreed(tally, filtered)

        first = [trace() for _ in range(min(self.warmup, self.n))]
        warm = yield from run_parallel(first, return_exceptions=True)
        # A trace that loops until max_tokens is very confident, and would set the bar too high.
        whole = [sample for sample in survivors(warm) if is_whole(sample)] or survivors(warm)
        threshold = _percentile([rank(sample) for sample in whole], 100 - self.keep)
        if not (yield from count(warm)):
            watcher = Confidence(self.window_tokens, threshold)
            yield from run_parallel(
                [trace(stop_when=watcher) for _ in range(self.n - len(warm))],
                until=lambda arrived: count(arrived[-1:]),
                limit=self.warmup,
                return_exceptions=True,
            )
        return tally.conclude(outcomes, threshold=threshold, window_tokens=self.window_tokens)

    def _is_agreed(self, tally: Tally, filtered: list[str | None]) -> bool:
        polls = tally.deciding()
        leader = polls[-1].leader()
        if leader is None or any((poll.share() or 0) < self.consensus for poll in polls):
            return False
        forms = set(map(_ballot, leader.members)) - {None}
        return len(leader.members) + sum(ballot in forms for ballot in filtered) >= _QUORUM

    def _lowest(self, sample: ScaffoldingOutput) -> float:
        confidence = Confidence(self.window_tokens)
        tokens = TokenArray.of((sample.generation and sample.generation.logprobs) or ())
        for logprobs in tokens.top_logprobs():
            confidence.add(logprobs)
        if not confidence.recent:
            raise ConfigError(
                "DeepConf needs top log-probabilities, and a trace has none. The inner controller "
                "must pass `logprobs` on and return its Generation, and the worker must give them."
            )
        # A trace that is shorter than the window is one group.
        return fmean(confidence.recent) if confidence.lowest == math.inf else confidence.lowest


@dataclass
class Confidence:
    """A `stop_when` watcher that is true once a full window's mean is below the threshold."""

    window: int
    threshold: float = -math.inf
    recent: deque[float] = field(default_factory=deque)
    total: float = 0.0
    lowest: float = math.inf

    def __call__(self, token: Token) -> bool:
        return self.add(TokenArray.of(token.top_logprobs).logprobs)

    def add(self, alternatives: Iterable[float]) -> bool:
        """Take one token's top log-probabilities, among which NaN is a missing one."""
        # Servers write a very low number, or minus infinity, for a token that cannot occur.
        logprobs = [each if each > -100 else -100.0 for each in alternatives if each == each]
        if not logprobs:  # Some servers give none for the last token.
            return False
        self.recent.append(-fmean(logprobs))
        self.total += self.recent[-1]
        if len(self.recent) > self.window:
            self.total -= self.recent.popleft()
        if len(self.recent) == self.window:
            self.lowest = min(self.lowest, self.total / self.window)
        return self.lowest < self.threshold


def _ballot(sample: ScaffoldingOutput) -> str | None:
    """The trace's tool calls, or else its answer, if that is text."""
    if (action := action_of(sample)) != NO_CALL:
        return action
    return sample.answer if isinstance(sample.answer, str) else None


def _percentile(values: list[float], percent: float) -> float:
    """With linear interpolation, as NumPy's."""
    values = sorted(values)
    place = (len(values) - 1) * percent / 100
    low, high = values[math.floor(place)], values[math.ceil(place)]
    return low + (high - low) * (place % 1)
