"""Recursive Self-Aggregation (Venkatraman et al. 2025): write new candidates from old ones."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from scaffold import ConfigError, GenerationTask, ScaffoldingOutput, Steps, note, run_parallel
from scaffold.controllers.answers import extract_answer, same_answer
from scaffold.controllers.base.method import (
    Count,
    Inner,
    Method,
    Outcome,
    Same,
    Width,
    is_starved,
    parts_of,
    standing,
    survivors,
)
from scaffold.controllers.base.sample import Sample
from scaffold.controllers.base.templates import check_template, quote
from scaffold.controllers.voting.candidates import listed, lottery, shown
from scaffold.controllers.voting.tally import Extract, Tally

_TEMPLATE = """\
{prompt}

Here are some earlier attempts at this request. Any of them may be wrong or unfinished.

{candidates}

Check them, keep what is sound, and try another way if none is right. Then write one better \
solution, in the form that the request asks for. Do not mention the attempts."""


@dataclass(frozen=True)
class Aggregate(Method):
    """Draws `n` samples, then writes `n` new ones a round, each from `k` old ones. The last vote.

    Args:
        inner: Writes every candidate. Several controllers, such as one for each model, take turns.
        rounds: It counts the first, whose samples are plain.
        template: Takes the place of the user's last message. It has `{candidates}`, and perhaps
            `{prompt}`.
    """

    inner: Inner | Sequence[Inner] = field(default_factory=Sample)
    _: KW_ONLY
    n: Width = 16
    k: Count = 4
    rounds: Count = 10
    template: str = _TEMPLATE
    extract: Extract = extract_answer
    same: Same = same_answer

    def __post_init__(self) -> None:
        check_template("Aggregate's template", self.template, "candidates")
        if isinstance(self.inner, list | tuple):
            object.__setattr__(self, "inner", tuple(self.inner))
            if not 0 < len(self.inner) <= self.n:
                raise ConfigError(
                    f"Aggregate has {len(self.inner)} inner controllers. Give it from 1 to "
                    f"n={self.n}, since each writes at least one candidate a round."
                )
        super().__post_init__()

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        chat = GenerationTask(prompt=prompt).messages
        tally = Tally(self.extract, self.same, prompt, kwargs)

        def write(prompts: list[Any]) -> Steps[list[Outcome]]:
            turns = zip(itertools.cycle(parts_of(self)), prompts)
            samples = [tally.read(inner(each, **kwargs)) for inner, each in turns]
            return run_parallel(samples, return_exceptions=True)

        outcomes = new = yield from write([prompt] * self.n)
        population = survivors(new)
        for turn in range(1, self.rounds):
            old = [sample for sample in population if shown(sample)]
            if not old or _is_spent(new):
                break
            note("Round", round=turn, samples=new)
            draw = lottery(old, turn)
            parents = [draw.sample(old, min(self.k, len(old))) for _ in range(self.n)]
            new = yield from write([self._rewriting(chat, each) for each in parents])
            outcomes = outcomes + new
            population = _next(population, new)
        errors = [each for each in outcomes if isinstance(each, BaseException)]
        output = yield from tally.vote([*population, *errors])
        return output.model_copy(update={"budget_exceeded": _is_spent(new)})

    def _rewriting(self, chat: list[Any], parents: list[ScaffoldingOutput]) -> Any:
        """The prompt for a new candidate. The chat's earlier turns stay as they are."""
        asked = next((turn for turn in reversed(chat) if turn["role"] == "user"), chat[-1])
        question = quote(self.template, [asked], candidates=listed(parents))
        before = chat[:-1] if asked is chat[-1] else chat
        return [*before, *GenerationTask(prompt=question).messages] if before else question


def _is_spent(outcomes: list[Outcome]) -> bool:
    cut = (each.budget_exceeded for each in outcomes if isinstance(each, ScaffoldingOutput))
    return is_starved(outcomes) or any(cut)


def _next(old: list[ScaffoldingOutput], outcomes: list[Outcome]) -> list[ScaffoldingOutput]:
    """A round's candidates. Old ones fill the places that the token budget left empty.

    A round that has neither an answer nor a whole sample does not replace one that has.
    """
    new = [each for each in outcomes if isinstance(each, ScaffoldingOutput)]
    if _is_spent(outcomes):
        new = [each for each in new if standing(each)]
        return new + old[len(new) :]
    return new if any(map(standing, new)) or (new and not any(map(standing, old))) else old
