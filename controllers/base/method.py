"""What the built-in methods share: their base class, and how samples become an output."""

import dataclasses
import functools
import json
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from scaffold import BudgetExceeded, ConfigError, Controller, Generation, ScaffoldingOutput, Steps
from scaffold.controllers.answers.extract import extract_answer, is_cut, is_only_thought
from scaffold.controllers.base.cuts import Exchange, as_cut, watch
from scaffold.core.base.errors import UnknownTag
from scaffold.core.contracts.controller import check_controller
from scaffold.core.contracts.scales import UnknownScale

Inner = Callable[..., Steps[Any]]
Same = Callable[[Any, Any], bool]
Outcome = ScaffoldingOutput | BaseException

ROLES = ("inner", "fallback")  # The fields that hold the controllers that a method runs.
MOST_SAMPLES = 100_000  # A method makes its branches at once, and each takes kilobytes.

Count = Annotated[int, Field(ge=1)]
Width = Annotated[int, Field(ge=1, le=MOST_SAMPLES)]
"""A count of samples or steps that a method may ask for at once."""
Share = Annotated[float, Field(gt=0, le=1)]
Text = Annotated[str, Field(min_length=1)]


class Method(Controller):
    """The base of frozen dataclasses, which every request can share. It checks their fields."""

    def __post_init__(self) -> None:
        for role in ROLES:
            for part in parts_of(self, role):
                check_controller(role, part)
        for name, adapter in _adapters(type(self)).items():
            try:
                adapter.validate_python(value := getattr(self, name))
            except ValidationError as error:
                raise ConfigError(
                    f"{type(self).__name__} cannot take {name}={reprlib.repr(value)}. "
                    f"{error.errors()[0]['msg']}."
                ) from None
        if (width := _nested_width(self)) > MOST_SAMPLES:
            raise ConfigError(
                f"{type(self).__name__} would ask for {width:,} samples at once, counting those of "
                f"its inner methods. The limit is {MOST_SAMPLES:,}. Lower one of the widths."
            )

    @property
    def _width(self) -> int:
        """The most calls of `inner` or of a scorer that it makes at once."""
        return max((getattr(self, name) for name in _widths(type(self))), default=1)

    def clone(self) -> Self:
        return self


def _nested_width(method: object) -> int:
    if not isinstance(method, Method):
        return 1
    return method._width * max(map(_nested_width, parts_of(method)), default=1)


def parts_of(method: object, *roles: str) -> list[Any]:
    """The controllers that a method runs, in any of its roles or in those named."""
    values = [getattr(method, role) for role in roles or ROLES if hasattr(method, role)]
    return [part for value in values for part in (value if isinstance(value, tuple) else [value])]


def nested_in(method: object) -> Iterator[Any]:
    """The method, and every controller within it."""
    yield method
    for part in parts_of(method):
        yield from nested_in(part)


def replace_parts(method: Any, change: Callable[[Any], Any], **fields: Any) -> Any:
    """A copy of a built-in method, with a change to each controller that it runs."""
    for role in ROLES:
        if (value := getattr(method, role, None)) is not None:
            fields[role] = tuple(map(change, value)) if isinstance(value, tuple) else change(value)
    return dataclasses.replace(method, **fields)


def _widths(method: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(method) if field.type is Width]


@functools.cache
def _adapters(method: Any) -> dict[str, TypeAdapter[Any]]:
    config = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
    return {
        field.name: TypeAdapter(field.type, config=config)
        for field in dataclasses.fields(method)
        if not isinstance(field.type, str)  # A subclass's postponed annotation.
    }


def sampling_of(inner: object, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that all samples of a call will have, as far as built-in methods show them."""
    if parts := parts_of(inner):
        own, *rest = (sampling_of(part, {}) for part in parts)
        own = {k: v for k, v in own.items() if all(other.get(k) == v for other in rest)}
    else:
        own = getattr(inner, "sampling", {}) if isinstance(inner, Method) else {}
    return {**own, **{name: value for name, value in kwargs.items() if value is not None}}


def output_of(steps: Steps[Any], schema: Any = None) -> Steps[ScaffoldingOutput]:
    """Run a call of an `inner` controller, which may be a user's that returns a bare string."""
    seen: list[Exchange] = []
    value = yield from watch(steps, seen)
    return as_output(value, schema, seen)


def as_output(
    value: object, schema: Any = None, seen: Sequence[Exchange] = ()
) -> ScaffoldingOutput:
    """What a controller returned, with its answer. Under a schema that is the object.

    `seen` has the generations that the controller received, which show if its text was cut.
    """
    if isinstance(value, ScaffoldingOutput):
        if "answer" in value.model_fields_set and value.generation is not None:
            return value
        text, generation = value.text, value.generation
    elif isinstance(value, Generation):
        text, generation = value.text, value
    elif isinstance(value, str):
        text, generation = value, None
    else:
        raise ConfigError(
            "An inner controller must return a string, a Generation or a ScaffoldingOutput, "
            f"not {reprlib.repr(value)}."
        )

    cut = None
    if generation is not None and is_cut(generation):
        cut = generation.model_copy(update={"text": text})
    elif cut := as_cut(text, seen):
        ending = {"finish_reason": cut.finish_reason, "budget_exceeded": cut.budget_exceeded}
        generation = (generation or Generation(text=text)).model_copy(update=ending)
    fields: dict[str, Any] = {"answer": _answer(cut or text, schema), "generation": generation}
    if generation is not None:
        has_no_end = generation.finish_reason == "stop" and is_only_thought(generation)
        fields["cut_short"] = int(generation.finish_reason == "length" or has_no_end)
        fields["budget_exceeded"] = generation.budget_exceeded
    if isinstance(value, ScaffoldingOutput):
        own = value.model_fields_set - {"generation"}
        return value.model_copy(update={k: v for k, v in fields.items() if k not in own})
    return ScaffoldingOutput(text=text, **fields)


def _answer(source: str | Generation, schema: type[BaseModel] | dict[str, Any] | None) -> Any:
    if schema is None:
        return extract_answer(source)
    text = source if isinstance(source, str) else source.text
    if not isinstance(source, str) and text[-1:].isdigit():
        return None  # Of all JSON, only a number can be cut and still parse.
    try:
        return schema.model_validate_json(text) if isinstance(schema, type) else json.loads(text)
    except (ValueError, RecursionError):  # Cut short, most likely.
        return None


def is_whole(output: ScaffoldingOutput) -> bool:
    """Whether the chosen sample came to its end. `cut_short` also counts those not chosen."""
    if output.generation is None:
        return bool(output.candidates) or not output.cut_short
    return not is_cut(output.generation)


def standing(output: ScaffoldingOutput) -> int:
    """What comes before any score: a whole sample, and then a cut one that stated an answer."""
    return 2 if is_whole(output) else int(output.answer is not None)


def raise_unknown_scale(outcomes: Sequence[object]) -> None:
    """To go on without the samples whose scores were unclear would favour the others."""
    for outcome in outcomes:
        if isinstance(outcome, UnknownScale):
            raise outcome


def is_starved(outcomes: Sequence[object]) -> bool:
    """Whether the token budget ran out, so that asking for more is of no use."""
    return any(isinstance(outcome, BudgetExceeded) for outcome in outcomes)


def survivors(outcomes: Sequence[Outcome]) -> list[ScaffoldingOutput]:
    """The samples that did not fail. If all failed, the first error is raised."""
    raise_unknown_scale(outcomes)
    for outcome in outcomes:
        if isinstance(outcome, UnknownTag):  # Or every request would quietly do without a model.
            raise outcome
    outputs = [outcome for outcome in outcomes if isinstance(outcome, ScaffoldingOutput)]
    if not outputs and isinstance(outcomes[0], BaseException):
        raise outcomes[0]
    return outputs


def conclude(
    winner: ScaffoldingOutput, outcomes: Sequence[Outcome], **fields: Any
) -> ScaffoldingOutput:
    """The winner as a method's output, with an account of all its samples."""
    candidates = survivors(outcomes)
    starved = sum(isinstance(outcome, BudgetExceeded) for outcome in outcomes)
    account = {
        "candidates": candidates,
        "failed": len(outcomes) - len(candidates) - starved,
        "cut_short": sum(candidate.cut_short > 0 for candidate in candidates),
        "budget_exceeded": starved > 0 or any(each.budget_exceeded for each in candidates),
    }
    return winner.model_copy(update=account | fields)
