"""Groups samples by what they do and by their answers, for every method that votes.

There are two polls. In the first, each set of tool calls competes with the others and with "no
call". If "no call" wins, or no sample calls a tool, the text replies' answers decide. If those
replies are prose, their agreement does.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from scaffold import CallTask, Generation, ScaffoldingOutput, Steps, note, run_parallel
from scaffold.controllers.answers import extract_answer, same_answer
from scaffold.controllers.answers.choices import letter_of, options_in
from scaffold.controllers.answers.extract import last_statement, unit_of
from scaffold.controllers.answers.index import AnswerIndex
from scaffold.controllers.answers.notation import read_number, tidy
from scaffold.controllers.answers.units import units_clash
from scaffold.controllers.base.method import Outcome, Same, conclude, is_whole, output_of, survivors
from scaffold.controllers.voting.actions import NO_CALL, action_of
from scaffold.controllers.voting.agreement import agreement
from scaffold.controllers.voting.poll import Poll, Weight
from scaffold.controllers.voting.prose import is_prose

Extract = Callable[[str], Any]


class Result(NamedTuple):
    """The samples that won, and their share of the vote."""

    samples: list[ScaffoldingOutput]
    confidence: float | None
    is_prose: bool = False


class Tally:
    """A text reply joins the first group whose first member has the same answer.

    Equal numbers part where their texts give them different units, as in "It is 5 km."
    If the prompt lists lettered options, an option's text counts as its letter.
    """

    def __init__(
        self, extract: Extract, same: Same, prompt: Any, kwargs: Mapping[str, Any]
    ) -> None:
        self.actions = Poll()
        self.answers = Poll()
        # As `answers`, but without the units in prose, and with the text beside a tool call too.
        self.texts = Poll()
        self._extract = extract
        self._same = same
        self._kwargs = kwargs
        is_default = extract is extract_answer and same is same_answer
        self._question = _question(prompt)
        self._options = options_in(self._question) if is_default else ()
        self._may_be_prose = is_default and not self._options
        self._replies: list[ScaffoldingOutput] = []  # Those with text and no tool call.
        self._by_text: dict[str, int] = {}
        self._index = AnswerIndex()
        self._is_our_reader = getattr(extract, "func", extract) is extract_answer
        self._units: dict[Hashable, dict[Hashable, set[str]]] = {}  # By number, then by group.

    def read(self, branch: Steps[Any]) -> Steps[ScaffoldingOutput]:
        """Run a branch and find its answer. With the default `extract`, its own answer stays."""
        output = yield from output_of(branch, self._kwargs.get("json_schema"))
        if self._extract is extract_answer:
            return output
        answer = self._hinted_answer(output) if self._is_our_reader else self._own_answer(output)
        return output.model_copy(update={"answer": answer})

    def add(self, outcome: Outcome, weight: Weight = 1) -> Steps[None]:
        """Count a sample. One that failed, or has neither a call nor an answer, abstains."""
        if isinstance(outcome, BaseException):
            return
        if (action := action_of(outcome)) is not None:
            self.actions.add(action, action, outcome, weight)
        is_reply = action in (None, NO_CALL)
        if is_reply and outcome.text.strip():
            self._replies.append(outcome)
        if (answer := outcome.answer) is None:
            return
        if self._options and isinstance(answer, str) and not _is_letter(answer):
            answer = letter_of(answer, self._options) or answer
        index = yield from self._place(answer)
        is_new = index == len(self.texts.groups)
        if is_new and self._same is same_answer and isinstance(answer, str):
            self._by_text[answer] = index
        self.texts.add(index, answer, outcome, weight)
        if is_reply:
            self.answers.add(*self._by_unit(index, answer, outcome.text), outcome, weight)

    def draw(self, branches: Iterable[Steps[Any]]) -> Steps[list[Outcome]]:
        """Run a wave of samples at once, and count them."""
        outcomes = yield from run_parallel(map(self.read, branches), return_exceptions=True)
        for outcome in outcomes:
            yield from self.add(outcome)
        return outcomes

    def deciding(self) -> list[Poll]:
        """The polls that bear on the result as it stands. A vote is over when all of them are."""
        if self.actions.keys() <= {NO_CALL}:
            return [self.answers]
        leader = self.actions.leader()
        return [self.actions, self.answers] if leader and leader.name == NO_CALL else [self.actions]

    def is_settled(self, counted: int, unseen: int) -> bool:
        """Whether the leader wins, whatever the samples that are still to come say."""
        polls = self.deciding()
        if any(a - b <= unseen for a, b in (poll.top_two() for poll in polls)):
            return False
        if polls[-1] is self.actions or 2 * self.answers.top_two()[0] > counted + unseen:
            return True
        return not self._is_prose(unseen)  # Among prose, only a majority is sure to win.

    @property
    def voters(self) -> list[ScaffoldingOutput]:
        return self.deciding()[0].voters

    def reweigh(self, weight_of: Callable[[ScaffoldingOutput], Weight]) -> None:
        self.actions.reweigh(weight_of)
        self.answers.reweigh(weight_of)

    def result(self) -> Result:
        polls = self.deciding()
        leader = polls[-1].leader()
        if polls[-1] is self.actions and leader:
            return Result(leader.members, _share(polls))
        if leader and not self._is_prose():
            # The letter first, where some samples gave it and some the option's text.
            ordered = sorted(leader.members, key=lambda sample: not _is_letter(sample.answer))
            return Result(ordered if self._options else leader.members, _share(polls))
        replies = [sample for sample in self._replies if is_whole(sample)] or self._replies
        # A number or a name is no accident if most replies arrive at it, or all arrive at one.
        votes = len(leader.members) if leader else 0
        all_answer = all(sample.answer is not None for sample in replies)
        if leader and (2 * votes > len(replies) or (votes > 1 and all_answer)):
            return Result(leader.members, _share(polls), is_prose=True)
        return Result(replies, _share(polls[:-1]), is_prose=True)

    def vote(self, outcomes: Sequence[Outcome]) -> Steps[ScaffoldingOutput]:
        """Count all the samples, and conclude."""
        for outcome in outcomes:
            yield from self.add(outcome)
        return self.conclude(outcomes)

    def conclude(self, outcomes: Sequence[Outcome], **facts: Any) -> ScaffoldingOutput:
        winner, confidence = self.winner(outcomes, **facts)
        return conclude(winner, outcomes, confidence=confidence)

    def winner(
        self, outcomes: Sequence[Outcome], **facts: Any
    ) -> tuple[ScaffoldingOutput, float | None]:
        """The first whole sample that won, or of prose the one that agrees most, and its share.

        The count goes into the trace, with the `facts` that explain it.
        """
        result = self.result()
        samples = result.samples or survivors(outcomes)
        scores = agreement(samples) if result.is_prose else [0.0] * len(samples)
        best = max(range(len(samples)), key=lambda i: (is_whole(samples[i]), scores[i]))
        counts = self.counts()
        if result.is_prose and result.samples:
            facts["decided_by"] = "agreement"
            counts = [
                {"answer": "prose", "weight": score, "samples": [sample]}
                for sample, score in zip(samples, scores, strict=True)
            ] + (counts if self.actions in self.deciding() else [])
        note("Vote", tally=counts, samples=outcomes, chosen=samples[best], **facts)
        winner = samples[best]
        lone = (group.members[0] for group in self.answers.groups if len(group.members) == 1)
        if result.is_prose and len(samples) > 1 and any(each is winner for each in lone):
            winner = winner.model_copy(update={"answer": None})  # It merely ends on a number.
        return winner, result.confidence

    def counts(self) -> list[dict[str, Any]]:
        """The groups, in the form that the viewer draws."""
        return [
            {"answer": group.name, "weight": float(group.weight), "samples": group.members}
            for poll in self.deciding()
            for group in poll.groups
        ]

    def _is_prose(self, unseen: int = 0) -> bool:
        return self._may_be_prose and is_prose(self._replies, self._question, unseen)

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
        if not self.texts.groups:
            return 0
        if isinstance(answer, str) and answer in self._by_text:
            return self._by_text[answer]
        task = CallTask(fn=self._first_match, args=(answer,), data=self._kwargs.get("data"))
        index: int = yield task
        return index

    def _by_unit(self, index: int, answer: Any, text: str) -> tuple[Hashable, Any]:
        """The key and the name of a reply's group. A number joins none that has another unit."""
        is_ours = self._is_our_reader and self._same is same_answer and isinstance(answer, str)
        if not is_ours or (number := read_number(tidy(answer))) is None:
            return index, answer
        unit, groups = unit_of(answer, text), self._units.setdefault(number, {})
        for key, units in groups.items():
            if not any(units_clash(unit, other) for other in units):
                units.add(unit)
                return key, answer
        key = (index, unit) if index in groups else index
        groups[key] = {unit}
        return key, answer if key == index or unit in answer else f"{answer} {unit}"

    def _first_match(self, answer: Any) -> int:
        """The first group with the same answer, or the number of groups. It may block."""
        groups = self.texts.groups
        candidates: Sequence[int] = range(len(groups))
        if self._same is same_answer:
            for group in groups[len(self._index) :]:
                self._index.add(group.name)
            candidates = self._index.candidates(answer)
        matches = (index for index in candidates if self._same(groups[index].name, answer))
        return next(matches, len(groups))


def _share(polls: Sequence[Poll]) -> float | None:
    shares = [share for poll in polls if (share := poll.share()) is not None]
    return math.prod(shares) if shares else None


def _question(prompt: Any) -> str:
    """A text, or that of a chat's last message. A prompt may be any object."""
    match prompt:
        case str(question) | [*_, {"content": str(question)}]:
            return question
        case [*_, {"content": [*parts]}]:
            texts = (part.get("text") for part in parts if isinstance(part, Mapping))
            return "\n".join(text for text in texts if isinstance(text, str))
    return ""


def _is_letter(answer: Any) -> bool:
    return isinstance(answer, str) and len(answer) == 1 and answer.isupper()
