"""GenSelect (NeMo-Skills): the model reads the candidates and names the best."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from scaffold import Generation, GenerationTask, ScaffoldingOutput, Steps, note, run_parallel
from scaffold.controllers.answers import extract_answer, same_answer
from scaffold.controllers.answers.extract import is_cut, without_thoughts
from scaffold.controllers.answers.scan import last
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
from scaffold.controllers.base.templates import check_template, quote
from scaffold.controllers.voting.candidates import listed, lottery, shown
from scaffold.controllers.voting.tally import Extract, Tally
from scaffold.core.contracts.tasks import check_sampling

_TEMPLATE = """\
Below are a request and several solutions to it, numbered from 0 to {last}.

Request:
{prompt}

{candidates}

Compare the solutions, and decide which is the most correct and the most helpful. Give your \
reasons in brief. End with the line "Judgment: N", where N is the number of that solution."""

_VERDICT = re.compile(r"judge?ment[\s*:\uff1a\[#]{1,9}(?:solution[ #\[]{1,3})?(\d{1,6})", re.I)
_OUR_TEMPERATURE = {"temperature": 0.6, "optional": ("temperature",)}
_SAMPLE = Sample()


@dataclass(frozen=True, init=False, eq=False)
class Select(Method):
    """Shows the whole samples in a shuffled order. More than `group` of them meet in rounds.

    If a verdict cannot be read, the vote of its group decides.

    Args:
        template: The question, with `{candidates}`, and perhaps `{prompt}` and `{last}`, which is
            the highest number. It must ask for the line "Judgment: N".
        sampling: Fields of `GenerationTask` for the verdicts, such as another `worker_tag`.
    """

    inner: Inner
    n: Width
    group: Annotated[int, Field(ge=2)]
    template: str
    extract: Extract
    same: Same
    sampling: Mapping[str, Any]

    def __init__(
        self,
        inner: Inner = _SAMPLE,
        *,
        n: int = 8,
        group: int = 8,
        template: str = _TEMPLATE,
        extract: Extract = extract_answer,
        same: Same = same_answer,
        **sampling: Any,
    ) -> None:
        check_template("Select's template", template, "candidates")
        # `dataclasses.replace` passes the field itself.
        sampling = check_sampling("Select", {**sampling.pop("sampling", {}), **sampling})
        vars(self).update(inner=inner, n=n, group=group, template=template)
        vars(self).update(extract=extract, same=same, sampling=sampling)
        self.__post_init__()

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        quote(self.template, prompt)  # A prompt that cannot be quoted fails before any is paid for.
        tally = Tally(self.extract, self.same, prompt, kwargs)
        samples = [tally.read(self.inner(prompt, **kwargs)) for _ in range(self.n)]
        outcomes = yield from run_parallel(samples, return_exceptions=True)
        left = [sample for sample in survivors(outcomes) if is_whole(sample) and shown(sample)]
        if not left:
            return (yield from tally.vote(outcomes))

        lottery(left).shuffle(left)
        verdicts: list[Generation | BaseException] = []
        while len(left) > 1:
            count = math.ceil(len(left) / self.group)
            groups = [self._best(left[i::count], prompt, kwargs, verdicts) for i in range(count)]
            left = yield from run_parallel(groups)
        note("Selection", samples=outcomes, chosen=left[0])
        return _conclude(left[0], outcomes, verdicts)

    def _best(
        self,
        group: list[ScaffoldingOutput],
        prompt: Any,
        kwargs: Mapping[str, Any],
        verdicts: list[Generation | BaseException],
    ) -> Steps[ScaffoldingOutput]:
        if len(group) == 1:
            return group[0]
        question = quote(self.template, prompt, candidates=listed(group), last=str(len(group) - 1))
        own = {} if "temperature" in self.sampling else _OUR_TEMPERATURE
        fields: dict[str, Any] = {**own, **self.sampling, "data": kwargs.get("data")}
        task = GenerationTask(prompt=question, **fields)
        [verdict] = yield from run_parallel([task], return_exceptions=True)
        verdicts.append(verdict)
        if (number := _named(verdict, len(group))) is not None:
            note("Verdict", samples=group, chosen=group[number], verdict=verdict)
            return group[number]
        note("Verdict", verdict=verdict, fallback=True)
        tally = Tally(self.extract, self.same, prompt, kwargs)
        for sample in group:
            yield from tally.add(sample)
        return tally.winner(group)[0]


def _named(verdict: Generation | BaseException, size: int) -> int | None:
    """The number in the last "Judgment: N", if it is a candidate's."""
    if isinstance(verdict, BaseException):
        return None
    text = without_thoughts(verdict.text)
    for match in last(_VERDICT, text, 1):
        number = int(match[1])
        may_go_on = is_cut(verdict) and match.end() == len(text) and 0 < number * 10 < size
        if number < size and not may_go_on:
            return number
    return None


def _conclude(
    winner: ScaffoldingOutput, outcomes: list[Outcome], verdicts: list[Generation | BaseException]
) -> ScaffoldingOutput:
    """A verdict that failed or met the budget is accounted for as a sample is."""
    errors = [each for each in verdicts if isinstance(each, BaseException)]
    output = conclude(winner, [*outcomes, *errors], confidence=None)
    was_cut = any(each.budget_exceeded for each in verdicts if isinstance(each, Generation))
    return output.model_copy(update={"budget_exceeded": True}) if was_cut else output
