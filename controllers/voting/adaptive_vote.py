"""Adaptive-Consistency (Aggarwal et al. 2023): vote until the leader is likely the true mode."""

from dataclasses import KW_ONLY, dataclass, field
from math import comb
from typing import Any

from scaffold import ScaffoldingOutput, Steps
from scaffold.controllers.answers import extract_answer, same_answer
from scaffold.controllers.base.method import Inner, Method, Outcome, Same, Share, Width, is_starved
from scaffold.controllers.base.sample import Sample
from scaffold.controllers.voting.poll import Poll
from scaffold.controllers.voting.tally import Extract, Tally


@dataclass(frozen=True)
class AdaptiveVote(Method):
    """Stops when the Beta rule reaches `threshold`, or after `max_n` runs of `inner`.

    Each wave is the fewest samples that could end the vote. So they run in parallel, and yet
    none is drawn that asking after every sample would have saved.
    """

    inner: Inner = field(default_factory=Sample)
    _: KW_ONLY
    max_n: Width = 40
    threshold: Share = 0.95
    extract: Extract = extract_answer
    same: Same = same_answer

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        tally = Tally(self.extract, self.same, prompt, kwargs)
        outcomes: list[Outcome] = []
        while not is_starved(outcomes) and (size := self._wave(tally, len(outcomes))):
            outcomes += yield from tally.draw(self.inner(prompt, **kwargs) for _ in range(size))
        certainty = min(_lead_is_real(*poll.top_two()) for poll in tally.deciding())
        return tally.conclude(outcomes, certainty=certainty, threshold=self.threshold)

    def _wave(self, tally: Tally, drawn: int) -> int:
        left = self.max_n - drawn
        needed = max(self._needed(poll, left) for poll in tally.deciding())
        # Tool calls may end the vote, but do not size its waves: a journal finds a sample by its
        # place in a wave, and older journals hold waves that the texts alone have sized.
        return needed and (self._needed(tally.texts, left) or needed)

    def _needed(self, poll: Poll, left: int) -> int:
        a, b = poll.top_two()
        enough = (k for k in range(left) if a + k and _lead_is_real(a + k, b) >= self.threshold)
        return next(enough, left)


def _lead_is_real(a: int, b: int) -> float:
    """P(Beta(a + 1, b + 1) > 1/2), which for whole numbers is the tail of a binomial."""
    tosses = a + b + 1
    return 1 - sum(comb(tosses, heads) for heads in range(b + 1)) / (1 << tosses)
