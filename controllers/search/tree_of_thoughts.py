"""Tree of Thoughts (Yao et al. 2023): the model proposes next steps, and the model values them."""

import re
from dataclasses import dataclass
from typing import Any

from scaffold import ConfigError, Generation, RewardTask, ScaffoldingOutput, Steps
from scaffold.controllers.answers.extract import is_cut
from scaffold.controllers.base.method import Count, Text, Width, is_whole, output_of
from scaffold.controllers.base.templates import check_template, quote
from scaffold.controllers.base.writer import BLANK
from scaffold.controllers.scoring.judge import Judge
from scaffold.controllers.scoring.scorers import Scorer, SelfConfidence
from scaffold.controllers.search.tree import ROOT, Node, Search, Tree

_PROPOSE = """\
Problem:
{prompt}

Steps so far:
{steps}
List a few different ways to take the next step, one a line. Write nothing else."""

_VALUE = """\
Problem:
{prompt}

Work so far:
{response}

Does this work lead to the right answer? Think briefly, and end with one word: \
sure, likely or impossible."""

_VALUES = {"sure": 20.0, "likely": 1.0, "impossible": 0.001}
_VERDICT_LINE = re.compile(r"^\W{0,4}(?:sure|likely|impossible)[.*]{0,3}\n", re.I | re.M)
_BULLET = re.compile(r"^(?:[-*•]|\d{1,2}[.)]) +")


def _read_value(reply: str) -> float:
    words = re.findall(r"(?<!not )\b(sure|likely|impossible)\b", reply.lower())
    return _VALUES[words[-1]] if words else 0.0


class _Evaluator(Judge):
    def _read(self, reply: Generation, task: RewardTask) -> float:
        """In a reply that was cut, a "likely" in mid-thought is no verdict."""
        cut = is_cut(reply)
        return _read_value("".join(_VERDICT_LINE.findall(reply.text)) if cut else reply.text)


_EVALUATOR = _Evaluator(_VALUE, scale=(0, _VALUES["sure"]), n=3, max_tokens=128)


@dataclass(frozen=True, kw_only=True)
class TreeOfThoughts(Search):
    """Breadth first: propose thoughts for each state, value them, and keep the best `b`.

    After `max_steps` thoughts, each kept state is written out to an answer and valued again.

    Args:
        propose: Asks for next thoughts, one a line. It holds `{steps}`, and perhaps `{prompt}`.
        m: The most thoughts taken from one reply.
        samples: How many times each state is asked for thoughts, and for an answer.
        scorer: By default the model says sure, likely or impossible, three times.
    """

    b: Width = 5
    m: Width = 5
    samples: Width = 1
    propose: str = _PROPOSE
    scorer: Scorer = _EVALUATOR
    separator: Text = "\n"
    max_steps: Count = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_template("propose", self.propose, "steps")
        if isinstance(self.scorer, SelfConfidence):
            raise ConfigError(
                "SelfConfidence cannot score a thought, which is one line of a longer reply. "
                "Give TreeOfThoughts a Judge, a function or a worker's tag."
            )

    @property
    def _width(self) -> int:
        return self.b * self.samples * self.m

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        tree = Tree(self, prompt, kwargs)
        states = [ROOT]
        for _ in range(self.max_steps):
            tree.keep(states)
            replies = yield from tree.gather(
                self._ask(prompt, state, kwargs) for state in states for _ in range(self.samples)
            )
            thoughts = {  # A thought that a state is offered twice is valued once.
                (state.draft.raw_text, thought): state
                for state, reply in replies
                for thought in _thoughts(reply)[: self.m]
            }
            children = yield from tree.gather(
                tree.child(state, Generation(text=thought + self.separator), done=False)
                for (_, thought), state in thoughts.items()
            )
            if not children:
                break
            states = tree.best(children, self.b)
        answers = yield from tree.extend(states * self.samples, to_end=True)
        if tree.starved and replies and not answers and states == [ROOT]:
            # The tokens went on a list that holds no thought. The answer is empty, as a sample's
            # is when they end before its first word.
            return tree.conclude([Node(BLANK.ending("length"))])
        return tree.conclude(answers or states)

    def _ask(
        self, prompt: Any, state: Node, kwargs: dict[str, Any]
    ) -> Steps[tuple[Node, ScaffoldingOutput]]:
        question = quote(self.propose, prompt, steps=state.draft.raw_text)
        return state, (yield from output_of(self.inner(question, **kwargs)))


def _thoughts(reply: ScaffoldingOutput) -> list[str]:
    """The lines of a list. If it was cut, its last line counts only when there is no other."""
    lines = [_BULLET.sub("", line.strip()) for line in reply.text.splitlines() if line.strip()]
    return lines[:-1] if not is_whole(reply) and len(lines) > 1 else lines
