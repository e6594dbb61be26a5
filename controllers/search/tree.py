"""What the searches share: extend partial answers by a step, and score them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeVar

from scaffold import ConfigError, Generation, ScaffoldingOutput, Steps, Token, note, run_parallel
from scaffold.controllers.answers.extract import is_cut
from scaffold.controllers.base.method import (
    Count,
    Inner,
    Method,
    Text,
    as_output,
    conclude,
    is_starved,
    raise_unknown_scale,
)
from scaffold.controllers.base.sample import Sample
from scaffold.controllers.base.writer import BLANK, Draft, Writer
from scaffold.controllers.scoring.scorers import (
    Scorer,
    best_of,
    rate,
    reward_task,
    sampling_for,
    with_score,
)
from scaffold.core.contracts.scales import Known, Rated, scales_of, value
from scaffold.core.contracts.tokens import TokenArray

T = TypeVar("T")


@dataclass(frozen=True)
class Search(Method):
    """The options of every search over steps.

    Args:
        inner: Writes a step. It is called with `prefix`, `max_tokens` and `stop_when`.
        scorer: As in `BestOfN`. It sees the answer so far, and its `steps`.
        aggregate: How the rewards of an answer's steps make its score. A product is of their
            values from 0 to 1.
        separator: The text that ends a step.
        max_steps: The last step runs to the end of the answer.
    """

    inner: Inner = field(default_factory=Sample)
    _: KW_ONLY
    scorer: Scorer = "reward"
    aggregate: Literal["last", "min", "product"] = "last"
    separator: Text = "\n\n"
    max_steps: Count = 40


class Node:
    """An answer so far. It is `done` when it has ended or has no tokens left.

    `steps` are those that a separator has ended, and `rest` is the text after the last separator.
    It is no dataclass, since a trace would then store the whole answer again for each step.
    """

    def __init__(self, draft: Draft, depth: int = 0, *, done: bool = False) -> None:
        self.draft, self.depth, self.done = draft, depth, done
        self.rated = Rated()
        self.steps: list[str] = []
        self.rest = ""
        # It ran into a token limit, and so can never become a whole answer.
        self.is_dead_end = done and is_cut(draft.generation())

    def __repr__(self) -> str:
        score = f", scored {self.rated.scores[-1]:g}" if self.rated.scores else ""
        return f"Step {self.depth}{score}: {self.draft.raw_text[-120:]}"


ROOT = Node(BLANK)


class Tree:
    """One request's search. A step that fails is left out, and counted at the end."""

    def __init__(self, search: Search, prompt: Any, kwargs: dict[str, Any]) -> None:
        self.errors: list[BaseException] = []
        self.starved = False
        self.writer = Writer(
            search.inner, prompt, sampling_for(search.scorer, search.inner, kwargs)
        )
        self._search = search
        self._prompt = prompt
        self._kwargs = kwargs
        self._steps: dict[Node, dict[str, Any]] = {}  # For the note, each after its parent.
        if "stop_when" in self.writer.sampling:
            raise ConfigError("A search ends its steps with stop_when. Use `stop` to end answers.")

    def extend(self, nodes: Iterable[Node], *, to_end: bool = False) -> Steps[list[Node]]:
        """One scored child for each of the nodes."""
        return self.gather(self._step(node, to_end) for node in self.keep(nodes))

    def keep(self, nodes: Iterable[Node]) -> list[Node]:
        """Mark the nodes as ones that the search went on with."""
        nodes = list(nodes)
        for node in nodes:
            self._learn(node, kept=True)
        return nodes

    def climb(self, node: Node, width: int) -> Steps[list[Node]]:
        """Take the best of `width` steps until that one is done. Returns the last candidates.

        If none of those is a whole answer, the ones that ended on the way are returned too.
        """
        level = [node]
        passed: list[Node] = []
        while not node.done and (children := (yield from self.extend([node] * width))):
            passed += [each for each in level if each.done]
            node = self.best(children, 1)[0]
            level = [child for child in children if child.done or child is node]
        has_whole = any(each.done and not each.is_dead_end for each in level)
        return level if has_whole else passed + level

    def scores(self, nodes: Sequence[Node]) -> list[float]:
        """Each node's score, from those of its steps. One that was left unjudged comes last."""
        if self._search.aggregate != "product":
            return [self._pick(node) for node in nodes]
        return [score for score, _ in self.scaled(nodes)]

    def scaled(self, nodes: Sequence[Node]) -> list[tuple[float, Known]]:
        """Each node's score with its scale, for a search that does more than rank them."""
        name, is_product = type(self._search).__name__, self._search.aggregate == "product"
        fix = "For bare logits, pass logits=True." if hasattr(self._search, "logits") else ""
        scales = scales_of((node.rated for node in nodes), name, fix)
        scaled: list[tuple[float, Known]] = []
        for node, scale in zip(nodes, scales, strict=True):
            if is_product and node.rated.scores:
                product = math.prod(value(score, scale) for score in node.rated.scores)
                self._learn(node, score=product)
                scaled.append((product, "probability"))
            else:
                scaled.append((self._pick(node), scale))
        return scaled

    def best(self, nodes: Iterable[Node], count: int) -> list[Node]:
        """The top nodes with distinct texts, and dead ends last. A tie goes to the earlier one."""
        nodes = list(nodes)
        ranked = zip(nodes, self.scores(nodes), strict=True)
        distinct: dict[str, Node] = {}
        for node, _ in sorted(ranked, key=lambda pair: (pair[0].is_dead_end, -pair[1])):
            distinct.setdefault(node.draft.raw_text, node)
        return list(distinct.values())[:count]

    def gather(self, branches: Iterable[Steps[T]]) -> Steps[list[T]]:
        """The results of the branches that succeed."""
        outcomes = yield from run_parallel(branches, return_exceptions=True)
        raise_unknown_scale(outcomes)
        self.errors += [each for each in outcomes if isinstance(each, BaseException)]
        self.starved |= is_starved(outcomes)
        return [each for each in outcomes if not isinstance(each, BaseException)]

    def child(self, parent: Node, piece: Generation, *, done: bool) -> Steps[Node]:
        """The parent with one more step, scored."""
        search, draft = self._search, self.writer.join(parent.draft, piece)
        is_stopped = len(draft.raw_text) < len(parent.draft.raw_text)
        done = done or is_stopped
        if not done and self.writer.room(draft) == 0:
            draft, done = draft.ending("length"), True
        elif not done and draft.finish_reason == "stop":  # The answer goes on after this step.
            draft = draft.ending("stop_when")
        node = Node(draft, parent.depth + 1, done=done)
        known = ROOT if is_stopped else parent
        new_text = draft.raw_text[len(known.draft.raw_text) :]
        *ended, node.rest = (known.rest + new_text).split(search.separator)
        node.steps = known.steps + _stripped(ended)
        steps = node.steps + _stripped([node.rest])
        response = draft.raw_text.rstrip() if done else draft.raw_text
        task = reward_task(self._prompt, response, self._kwargs, steps=steps)
        # An answer may end with no further step. Then the last step is scored again.
        has_step = new_text.strip() and not is_stopped
        earlier = parent.rated.scores if has_step else parent.rated.scores[:-1]
        rated = yield from rate(search.scorer, task, draft.mean_logprob, earlier=earlier)
        if rated.scale is None and getattr(search, "logits", False):
            rated = Rated(rated.scores, "logit")
        self.starved |= not rated.scores or draft.budget_exceeded
        node.rated = rated
        self._steps[node] = {
            "parent": parent,
            "text": draft.raw_text[len(parent.draft.raw_text) :],
            "score": self._pick(node) if rated.scores else None,
            "kept": False,
        }
        if done:
            self._learn(node, ended="cut" if node.is_dead_end else "whole")
        return node

    def conclude(
        self, nodes: Iterable[Node], visits: Mapping[Node, int] | None = None
    ) -> ScaffoldingOutput:
        """The best whole answer among the nodes, or else the best part of one."""
        nodes = self.keep(node for node in nodes if node is not ROOT)
        if not nodes:
            raise self.errors[0]
        outputs = []
        for node, score in zip(nodes, self.scores(nodes), strict=True):
            output = with_score(
                as_output(node.draft.generation()), score if node.rated.scores else None
            )
            outputs.append(output if node.done else output.model_copy(update={"cut_short": 1}))
        winner = best_of(outputs)
        for node, count in (visits or {}).items():
            self._learn(node, visits=count)
        self._note(next(n for n, output in zip(nodes, outputs, strict=True) if output is winner))
        starved = {"budget_exceeded": True} if self.starved else {}
        return conclude(winner, [*outputs, *self.errors], **starved)

    def _learn(self, node: Node, **facts: Any) -> None:
        if node in self._steps:
            self._steps[node] |= facts

    def _note(self, winner: Node) -> None:
        places = {node: place for place, node in enumerate(self._steps)}
        steps = [step | {"parent": places.get(step["parent"])} for step in self._steps.values()]
        note("Search", tree=steps, chosen=places.get(winner), aggregate=self._search.aggregate)

    def _pick(self, node: Node) -> float:
        scores = node.rated.scores or (-math.inf,)
        return min(scores) if self._search.aggregate == "min" else scores[-1]

    def _step(self, node: Node, to_end: bool) -> Steps[Node]:
        if to_end or node.depth + 1 >= self._search.max_steps:
            piece = yield from self.writer.piece(node.draft)
            child = yield from self.child(node, piece, done=True)
            self._learn(child, sample=piece)
            return child
        # Not `stop`, after which there is no telling the separator from the end of the answer.
        separator = self._search.separator
        watcher, room = StepEnd(separator), self.writer.room(node.draft)
        cap = room if "max_tokens" in self.writer.sampling else None
        if cap is None and room != self.writer.limit:
            # The cap is a worker's default. In the task it would change the journal's key.
            watcher.room = room
        piece = sample = yield from self.writer.piece(node.draft, stop_when=watcher, max_tokens=cap)
        if end := _step_end(piece.raw_text, separator):
            tokens = piece.logprobs and TokenArray.of(piece.logprobs).up_to(end)
            piece = piece.model_copy(update={"raw_text": piece.raw_text[:end], "logprobs": tokens})
        elif piece.finish_reason == "stop_when" and watcher.room is not None:
            piece = piece.model_copy(update={"finish_reason": "length"})
        child = yield from self.child(node, piece, done=not end)
        self._learn(child, sample=sample)
        return child


@dataclass
class StepEnd:
    """A `stop_when` watcher for the end of one step, or of the `room` for its tokens."""

    separator: str
    room: int | None = None
    tail: str = ""  # Enough of the step's end for a separator to begin in, and one character.
    seen: int = 0

    def __call__(self, token: Token) -> bool:
        text = self.tail + token.text if self.tail else token.text.lstrip()
        self.tail, self.seen = text[-len(self.separator) :], self.seen + 1
        # A last token with no text may be the EOS, which makes the answer whole.
        is_full = self.room is not None and self.seen + bool(token.text) > self.room
        return is_full or text.find(self.separator, 1) >= 0


def _stripped(steps: list[str]) -> list[str]:
    return [step.strip() for step in steps if step.strip()]


def _step_end(text: str, separator: str) -> int:
    """The index after the first separator that follows some text, or 0."""
    found = text.find(separator, len(text) - len(text.lstrip()) + 1)
    return found + len(separator) if found >= 0 else 0
