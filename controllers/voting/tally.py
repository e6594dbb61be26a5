"""Groups samples by their answers, for every method that votes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scaffold import CallTask, Generation, ScaffoldingOutput, Steps
from scaffold.controllers.answers import extract_answer, same_answer
from scaffold.controllers.answers.choices import letter_of, options_in
from scaffold.controllers.answers.extract import last_statement
from scaffold.controllers.answers.index import AnswerIndex
from scaffold.controllers.base.method import Outcome, Same, conclude, is_whole, output_of, survivors

Extract = Callable[[str], Any]


@dataclass
class Group:
    members: list[ScaffoldingOutput] = field(default_factory=list)
    weight: float = 0.0


class Tally:
    """A sample joins the first group whose first member has the same answer.

    If the prompt lists lettered options, an option's text counts as its letter.
    """

    def __init__(
        self, extract: Extract, same: Same, prompt: Any, kwargs: Mapping[str, Any]
    ) -> None:
        self.groups: list[Group] = []
        self._extract = extract
        self._same = same
        self._kwargs = kwargs
        is_default = extract is extract_answer and same is same_answer
        self._options = _options(prompt) if is_default else ()
        self._known: list[Any] = []  # The first answer of each group.
        self._by_text: dict[str, int] = {}
        self._index = AnswerIndex()
        self._largest: list[int] = []  # The two groups with the most members.

    def read(self, branch: Steps[Any]) -> Steps[ScaffoldingOutput]:
        """Run a branch and find its answer. With the default `extract`, its own answer stays."""
        output = yield from output_of(branch, self._kwargs.get("json_schema"))
        if self._extract is extract_answer:
            return output
        is_ours = (
            isinstance(self._extract, functools.partial) and self._extract.func is extract_answer
        )
        answer = self._hinted_answer(output) if is_ours else self._own_answer(output)
        return output.model_copy(update={"answer": answer})

    def add(self, outcome: Outcome, weight: float = 1.0) -> Steps[None]:
        """Count a sample. One that failed or has no answer abstains."""
        if isinstance(outcome, BaseException) or outcome.answer is None:
            return
        answer = outcome.answer
        if self._options and isinstance(answer, str) and not _is_letter(answer):
            answer = letter_of(answer, self._options) or answer
        index = yield from self._place(answer)
        if index == len(self.groups):
            self.groups.append(Group())
            self._known.append(answer)
            if self._same is same_answer and isinstance(answer, str):
                self._by_text[answer] = index
        self.groups[index].members.append(outcome)
        self.groups[index].weight += weight
        self._largest = sorted({*self._largest, index}, key=self._size)[-2:]

    def leader(self) -> Group | None:
        """The heaviest group. A tie goes to one with a whole sample, then to the first seen."""
        return max(
            self.groups,
            key=lambda group: (group.weight, any(map(is_whole, group.members))),
            default=None,
        )

    def top_two(self) -> tuple[int, int]:
        """The sizes of the two largest groups."""
        first, second, *_ = [*map(self._size, reversed(self._largest)), 0, 0]
        return first, second

    def share(self) -> float | None:
        """The leader's part of the whole weight, if there is such a thing."""
        weights = [group.weight for group in self.groups]
        return max(weights) / sum(weights) if any(weights) else None

    def conclude(self, outcomes: Sequence[Outcome]) -> ScaffoldingOutput:
        """The leader's first whole member, or the first whole sample if all abstained."""
        leader = self.leader()
        samples = leader.members if leader else survivors(outcomes)
        if self._options:  # The letter, where some samples gave it and some the option's text.
            samples = sorted(samples, key=lambda sample: not _is_letter(sample.answer))
        winner = max(samples, key=is_whole)
        return conclude(winner, outcomes, confidence=self.share())

    def _size(self, index: int) -> int:
        return len(self.groups[index].members)

    def _hinted_answer(self, output: ScaffoldingOutput) -> Any:
        """Our reader with a `kind` or `choices`, which knows what to make of a cut."""
        read: Callable[[Generation | str], Any] = self._extract  # type: ignore[assignment]
        source = Generation(
            text=output.text, finish_reason="stop" if is_whole(output) else "length"
        )
        if output.answer == extract_answer(source) or self._kwargs.get("json_schema") is not None:
            return read(source)
        # The inner controller found its answer elsewhere, or knows the text to hold none.
        return None if output.answer is None else read(rf"\boxed{{{output.answer}}}")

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
        # Which answers cost a yield must never change: yields are counted in the paths of later
        # samples, and a journal finds a sample by its path.
        if not self._known:
            return 0
        if isinstance(answer, str) and answer in self._by_text:
            return self._by_text[answer]
        task = CallTask(fn=self._first_match, args=(answer,), data=self._kwargs.get("data"))
        index: int = yield task
        return index

    def _first_match(self, answer: Any) -> int:
        """The first group with the same answer, or the number of groups. It may block."""
        candidates: Sequence[int] = range(len(self._known))
        if self._same is same_answer:
            for known in self._known[len(self._index) :]:
                self._index.add(known)
            candidates = self._index.candidates(answer)
        matches = (index for index in candidates if self._same(self._known[index], answer))
        return next(matches, len(self._known))


def _options(prompt: Any) -> tuple[str, ...]:
    """The options of a text, or of a chat's last message. A prompt may be any object."""
    match prompt:
        case str(question) | [*_, {"content": str(question)}]:
            return options_in(question)
    return ()


def _is_letter(answer: Any) -> bool:
    return isinstance(answer, str) and len(answer) == 1 and answer.isupper()
