"""Vote until the leader is far enough ahead, with more weight for the shorter samples."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from fractions import Fraction
from statistics import mean, median_low
from typing import Annotated, Any

from pydantic import Field

from scaffold import ScaffoldingOutput, Steps
from scaffold.controllers.answers import extract_answer, same_answer
from scaffold.controllers.base.method import Inner, Method, Outcome, Same, Width, is_starved
from scaffold.controllers.base.sample import Sample
from scaffold.controllers.voting.tally import Extract, Tally

# Without these bounds, a few very short junk samples would outvote all the others.
_LIGHTEST, _HEAVIEST = Fraction(1, 2), Fraction(2)


@dataclass(frozen=True)
class LeadVote(Method):
    """Stops when the leader is ahead by a bar that falls from `lead` to 0 over `max_n` samples.

    Shorter traces are more often right, and a question that stays split is not worth more samples.
    Each wave is the fewest samples of mean weight that could end the vote.
    """

    inner: Inner = field(default_factory=Sample)
    _: KW_ONLY
    lead: Annotated[float, Field(gt=0)] = 3
    max_n: Width = 32
    extract: Extract = extract_answer
    same: Same = same_answer

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        tally = Tally(self.extract, self.same, prompt, kwargs)
        outcomes: list[Outcome] = []
        while not is_starved(outcomes) and (size := self._wave(tally, len(outcomes))) > 0:
            outcomes += yield from tally.draw(self.inner(prompt, **kwargs) for _ in range(size))
            if tally.voters:
                tally.reweigh(_by_length(tally.voters))
        return tally.conclude(outcomes, gap=float(_gap(tally)), lead=self.lead)

    def _wave(self, tally: Tally, n: int) -> int:
        lead, gap = Fraction(str(self.lead)), _gap(tally)
        k = math.ceil((lead * (1 - Fraction(n, self.max_n)) - gap) / (1 + lead / self.max_n))
        return min(k, self.max_n - n)


def _gap(tally: Tally) -> Fraction:
    return Fraction(min(poll.gap() for poll in tally.deciding()))


def _by_length(voters: list[ScaffoldingOutput]) -> Callable[[ScaffoldingOutput], Fraction]:
    """A sample's weight: the median length over its own, clipped, and scaled to a mean of 1."""
    median = median_low(map(_length, voters))

    def clipped(sample: ScaffoldingOutput) -> Fraction:
        return min(max(Fraction(median, _length(sample)), _LIGHTEST), _HEAVIEST)

    scale = mean(map(clipped, voters))
    return lambda sample: clipped(sample) / scale


def _length(sample: ScaffoldingOutput) -> int:
    return max(1, sample.generation.usage.completion_tokens if sample.generation else 0)
