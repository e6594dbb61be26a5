"""Try a cheap method first, and pay for a dear one only where the first is not sure."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

from pydantic import Field

from scaffold import ScaffoldingOutput, Steps, note
from scaffold.controllers.base.method import (
    Inner,
    Method,
    Outcome,
    conclude,
    is_whole,
    output_of,
    standing,
    survivors,
)
from scaffold.core.base.errors import UnknownTag


@dataclass(frozen=True)
class Cascade(Method):
    """Keeps the output of `inner` if its `confidence` reaches the bar, and else runs `fallback`.

    An output with no `confidence`, such as a single sample's, reaches no bar. A lone answer beside
    samples that abstained or failed counts as its share of them all. If `fallback` fails, or is cut
    before it has an answer, the output of `inner` stands.
    """

    inner: Inner
    fallback: Inner
    _: KW_ONLY
    confidence: Annotated[float, Field(ge=0, le=1)] = 1.0

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        first = yield from _outcome(self.inner(prompt, **kwargs), kwargs)
        if isinstance(first, ScaffoldingOutput) and self._is_sure(first):
            _note([first], first)
            return first
        second = yield from _outcome(self.fallback(prompt, **kwargs), kwargs)
        outputs = survivors([first, second])
        winner = max(reversed(outputs), key=lambda each: (standing(each) > 0, bool(each.text)))
        _note([first, second], winner)
        return _with_both(winner, [first, second])

    def _is_sure(self, output: ScaffoldingOutput) -> bool:
        confidence = output.confidence
        if confidence == 1 and sum(map(_has_voted, output.candidates)) == 1:
            confidence = 1 / (len(output.candidates) + output.failed)  # It merely had no rival.
        return confidence is not None and confidence >= self.confidence


def _has_voted(sample: ScaffoldingOutput) -> bool:
    calls = sample.generation is not None and sample.generation.tool_calls
    return sample.answer is not None or bool(calls and is_whole(sample))


def _outcome(steps: Steps[Any], kwargs: Mapping[str, Any]) -> Steps[Outcome]:
    # Not a branch of its own, so that an evaluation can number the stage's samples and share them.
    try:
        return (yield from output_of(steps, kwargs.get("json_schema")))
    except UnknownTag:
        raise
    except Exception as error:
        return error


def _with_both(winner: ScaffoldingOutput, stages: list[Outcome]) -> ScaffoldingOutput:
    """The winner, with an account of the samples of both stages."""
    output, ended = conclude(winner, stages), survivors(stages)
    account = {
        "candidates": [each for stage in ended for each in stage.candidates or [stage]],
        "failed": output.failed + sum(stage.failed for stage in ended),
        "cut_short": sum(stage.cut_short for stage in ended),
    }
    return output.model_copy(update=account)


def _note(stages: list[Outcome], winner: ScaffoldingOutput) -> None:
    for name, stage in zip(("inner", "fallback"), stages, strict=False):
        facts = {field: getattr(stage, field, None) for field in ("answer", "confidence")}
        note("Stage", stage=name, **facts, accepted=stage is winner)
