"""Best-of-N (Cobbe et al. 2021): sample n times, score each sample, and keep the best."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from scaffold import ScaffoldingOutput, Steps, note, run_parallel
from scaffold.controllers.answers import extract_answer, same_answer
from scaffold.controllers.base.method import (
    Inner,
    Method,
    Outcome,
    Same,
    Width,
    conclude,
    is_whole,
    survivors,
)
from scaffold.controllers.base.sample import Sample
from scaffold.controllers.scoring.scorers import Scorer, best_of, rank, sampling_for, scored
from scaffold.controllers.voting.actions import written_calls
from scaffold.controllers.voting.tally import Extract, Tally
from scaffold.core.contracts.scales import Rated, scales_of, value


@dataclass(frozen=True)
class BestOfN(Method):
    """Scores each of `n` runs of `inner` as it ends. A tie goes to the lowest index.

    A whole sample beats one that was cut, whatever their scores.

    Args:
        scorer: A worker's tag, `SelfConfidence()`, a `Judge`, or a function of the `RewardTask`,
            which runs on a thread.
        weighted: Sum the scores of each answer, as values from 0 to 1, and return the best sample
            of the heaviest.
        good_enough: Return the first whole sample, in index order, that reaches this score, and
            cancel the rest.
    """

    inner: Inner = field(default_factory=Sample)
    _: KW_ONLY
    n: Width = 8
    scorer: Scorer = "reward"
    weighted: bool = False
    good_enough: float | None = None
    extract: Extract = extract_answer
    same: Same = same_answer

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        sampling = sampling_for(self.scorer, self.inner, kwargs)
        tally = Tally(self.extract, self.same, prompt, kwargs)
        ratings: dict[int, Rated] = {}

        def attempt(index: int) -> Steps[ScaffoldingOutput]:
            sample = yield from tally.read(self.inner(prompt, **sampling))
            sample, ratings[index] = yield from scored(self.scorer, prompt, sample, kwargs)
            return sample

        attempts = [attempt(index) for index in range(self.n)]
        outcomes = yield from run_parallel(attempts, until=self._is_met, return_exceptions=True)
        samples = survivors(outcomes)
        if not self.weighted or self._is_met(outcomes):
            best = best_of(samples)
            note("Best of N", samples=outcomes, chosen=best, good_enough=self.good_enough)
            return conclude(best, outcomes)

        rated = [
            ratings[i] for i, each in enumerate(outcomes) if not isinstance(each, BaseException)
        ]
        has_whole_vote = any(is_whole(sample) and _votes(sample) for sample in samples)
        for sample in filter(is_whole, samples) if has_whole_vote else samples:
            yield from tally.add(sample)
        if any(len(poll.groups) > 1 for poll in tally.deciding()):  # Else it wins on any scale.
            scales = scales_of(rated, "BestOfN(weighted=True)")
            weights = {
                id(s): value(rank(s), scale) for s, scale in zip(samples, scales, strict=True)
            }
            tally.reweigh(lambda sample: weights[id(sample)])
        result = tally.result()
        best = best_of(result.samples or samples)
        note("Best of N", tally=tally.counts(), samples=outcomes, chosen=best)
        return conclude(best, outcomes, confidence=result.confidence)

    def _is_met(self, outcomes: list[Outcome]) -> bool:
        last, bar = outcomes[-1], self.good_enough
        if bar is None or isinstance(last, BaseException):
            return False
        return is_whole(last) and rank(last) >= bar


def _votes(sample: ScaffoldingOutput) -> bool:
    return sample.answer is not None or bool(written_calls(sample))
