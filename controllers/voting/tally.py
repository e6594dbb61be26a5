"""Groups samples by their answers, for every method that votes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scaffold import CallTask, ScaffoldingOutput, Steps
from scaffold.controllers.answers import extract_answer, same_answer
from scaffold.controllers.answers.extract import last_statement
from scaffold.controllers.base.method import Outcome, Same, conclude, is_whole, output_of, survivors

Extract = Callable[[str], Any]


@dataclass
class Group:
    members: list[ScaffoldingOutput] = field(default_factory=list)
    weight: float = 0.0


class Tally:
    """A sample joins the first group whose first member has the same answer."""

    def __init__(self, extract: Extract, same: Same, kwargs: Mapping[str, Any]) -> None:
        self.groups: list[Group] = []
        self._extract = extract
        self._same = same
        self._kwargs = kwargs

    def read(self, branch: Steps[Any]) -> Steps[ScaffoldingOutput]:
        """Run a branch and find its answer. With the default `extract`, its own answer stays."""
        output = yield from output_of(branch, self._kwargs.get("json_schema"))
        if self._extract is extract_answer:
            return output
        return output.model_copy(update={"answer": self._own_answer(output)})

    def add(self, outcome: Outcome, weight: float = 1.0) -> Steps[None]:
        """Count a sample. One that failed or has no answer abstains."""
        if isinstance(outcome, BaseException) or outcome.answer is None:
            return
        index = yield from self._place(outcome.answer)
        if index == len(self.groups):
            self.groups.append(Group())
        self.groups[index].members.append(outcome)
        self.groups[index].weight += weight

    def leader(self) -> Group | None:
        """The heaviest group. A tie goes to one with a whole sample, then to the first seen."""
        return max(
            self.groups,
            key=lambda group: (group.weight, any(map(is_whole, group.members))),
            default=None,
        )

    def top_two(self) -> tuple[int, int]:
        """The sizes of the two largest groups."""
        first, second, *_ = [*sorted((len(g.members) for g in self.groups), reverse=True), 0, 0]
        return first, second

    def share(self) -> float | None:
        """The leader's part of the whole weight, if there is such a thing."""
        weights = [group.weight for group in self.groups]
        return max(weights) / sum(weights) if any(weights) else None

    def conclude(self, outcomes: Sequence[Outcome]) -> ScaffoldingOutput:
        """The leader's first whole member, or the first whole sample if all abstained."""
        leader = self.leader()
        winner = max(leader.members if leader else survivors(outcomes), key=is_whole)
        return conclude(winner, outcomes, confidence=self.share())

    def _own_answer(self, output: ScaffoldingOutput) -> Any:
        """The user's `extract` cannot know of a cut, so it sees nothing past a stated answer."""
        if is_whole(output):
            return self._extract(output.text)
        if output.answer is None:
            return None
        if not isinstance(output.answer, str) or output.text.lstrip().startswith('"'):
            return self._extract(output.text)  # JSON that was closed before the cut.
        statement = last_statement(output.text)
        return self._extract(statement.text) if statement else None

    def _place(self, answer: Any) -> Steps[int]:
        known = [group.members[0].answer for group in self.groups]
        if not known:
            return 0
        if self._same is same_answer and isinstance(answer, str) and answer in known:
            return known.index(answer)
        data = self._kwargs.get("data")
        index: int = yield CallTask(fn=first_match, args=(self._same, known, answer), data=data)
        return index


def first_match(same: Same, known: Sequence[Any], answer: Any) -> int:
    """The index of the first known answer that is the same, or their number. It may block."""
    return next((index for index, each in enumerate(known) if same(each, answer)), len(known))
