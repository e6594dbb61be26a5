"""What a model's tokenizer and chat template say about its thoughts."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.thoughts import HARMONY, THINK, ThoughtMarks, marks_of
from scaffold.workers.shared.marks import sample_chat

# The variables by which templates turn thinking off and on.
_SWITCHES = (
    ("enable_thinking", False, True),
    ("thinking", False, True),
    ("thinking_budget", 0, -1),
)
_HARMONY_EFFORTS = ("low", "medium", "high")  # Its template prints any word.


def own_marks(tokenizer: Any) -> ThoughtMarks | None:
    """None for a model that has no marks in its template or among its added tokens."""
    template = f"{tokenizer.chat_template}\n{sample_chat(tokenizer)}"
    for text in (template, "".join(f"{each}." for each in tokenizer.added_tokens_decoder.values())):
        if (marks := marks_of(text)) is not THINK or THINK.opening in text:
            return marks
    return None


def with_effort(
    tokenizer: Any, marks: ThoughtMarks | None, effort: str, options: Mapping[str, Any]
) -> tuple[dict[str, Any], str | None]:
    """The template's `options` for this effort, and why they fall short of it, if they do."""
    asked, shortfall = _asking_for(effort, marks, partial(_reads, tokenizer), options)
    for name, value in asked.items():
        if options.get(name, value) != value:
            raise ConfigError(
                f"reasoning_effort={effort!r} contradicts chat_template_kwargs, which has "
                f"{name}={options[name]!r}. Drop one of them."
            )
    return {**options, **asked}, shortfall


def _reads(
    tokenizer: Any, options: Mapping[str, Any], name: str, one: object, other: object
) -> bool:
    first, second = (sample_chat(tokenizer, **{**options, name: value}) for value in (one, other))
    return first != second


def _asking_for(
    effort: str, marks: ThoughtMarks | None, reads: Callable[..., bool], options: Mapping[str, Any]
) -> tuple[dict[str, Any], str | None]:
    switch = next((each for each in _SWITCHES if reads(options, *each)), None)
    if effort == "none" and switch:
        return {switch[0]: switch[1]}, None
    if marks is HARMONY and effort not in _HARMONY_EFFORTS:
        return (
            {},
            f"This model knows no reasoning_effort={effort!r}. Use 'low', 'medium' or 'high'.",
        )
    # Some templates think only when they are told to, and read an effort only then.
    thinking = {switch[0]: switch[2]} if switch and switch[0] not in options else {}
    if reads({**options, **thinking}, "reasoning_effort", "low", "high"):
        return thinking | {"reasoning_effort": effort}, None
    if effort == "none" and marks is None:
        return {}, None
    advice = "Drop it, and use BudgetForcing to limit a thought."
    if switch:
        advice = (
            "It can only turn thinking off, with reasoning_effort='none', or on, with "
            f"chat_template_kwargs={{{switch[0]!r}: {switch[2]}}}. BudgetForcing limits a thought."
        )
    return (
        thinking,
        f"The model's chat template cannot follow reasoning_effort={effort!r}. {advice}",
    )
