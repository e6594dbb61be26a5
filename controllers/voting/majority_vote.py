"""Self-consistency (Wang et al. 2022): sample n times, and take the most common answer."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from scaffold import ScaffoldingOutput, Steps, run_parallel
from scaffold.controllers.answers import extract_answer, same_answer
from scaffold.controllers.base.method import Inner, Method, Outcome, Same, Width
from scaffold.controllers.base.sample import Sample
from scaffold.controllers.voting.tally import Extract, Tally


@dataclass(frozen=True)
class MajorityVote(Method):
    """Votes over `n` runs of `inner`. `confidence` is the winner's share of the counted votes.

    Args:
        extract: Finds the answer in a text. None abstains.
        same: Tells whether two answers are one. It runs on a thread, so it may block.
        early_stop: Cancel the rest once the leader cannot be caught. The same answer wins.
    """

    inner: Inner = field(default_factory=Sample)
    _: KW_ONLY
    n: Width = 8
    extract: Extract = extract_answer
    same: Same = same_answer
    early_stop: bool = True

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        tally = Tally(self.extract, self.same, prompt, kwargs)

        def is_decided(outcomes: list[Outcome]) -> Steps[bool]:
            yield from tally.add(outcomes[-1])
            return self.early_stop and tally.is_settled(len(outcomes), self.n - len(outcomes))

        samples = [tally.read(self.inner(prompt, **kwargs)) for _ in range(self.n)]
        outcomes = yield from run_parallel(samples, until=is_decided, return_exceptions=True)
        return tally.conclude(outcomes, stopped_early=len(outcomes) < self.n)
