"""Budget forcing (s1, Muennighoff et al. 2025): make a model think for longer, or for less."""

import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any

from pydantic import Field

from scaffold import BudgetExceeded, ConfigError, Generation, ScaffoldingOutput, Steps, note
from scaffold.controllers.answers import extract_answer
from scaffold.controllers.answers.extract import is_only_thought
from scaffold.controllers.base.method import Count, Inner, Method, Text, as_output
from scaffold.controllers.base.sample import Sample
from scaffold.controllers.base.writer import BLANK, Draft, Writer, closing_of
from scaffold.core.contracts.thoughts import THINK, marks_in


@dataclass(frozen=True)
class BudgetForcing(Method):
    """Holds a model's thinking between `min_thinking_tokens` and `max_thinking_tokens`.

    `max_tokens` caps the thought and the answer together. If `max_thinking_tokens` would leave the
    answer none of it, the answer gets a quarter.

    Args:
        wait: Replaces the end of a thought that is below the floor, at most `max_waits` times.
        end: The mark that closes the model's thought. The default stands for the mark of any
            known family. For a model that has no thoughts, its answer counts as one.
        cue: Opens the answer after a thought that reached the cap.
    """

    inner: Inner = field(default_factory=Sample)
    _: KW_ONLY
    min_thinking_tokens: Annotated[int, Field(ge=0)] = 0
    max_thinking_tokens: Count = 32_000
    max_waits: Count | None = None
    wait: Text = "Wait"
    end: Text = "</think>"
    cue: str = "Final Answer:"

    def __post_init__(self) -> None:
        super().__post_init__()
        floor, cap = self.min_thinking_tokens, self.max_thinking_tokens
        if floor > cap:
            raise ConfigError(
                f"min_thinking_tokens ({floor}) is above max_thinking_tokens ({cap})."
            )

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        writer = Writer(self.inner, prompt, kwargs)
        cap = self.max_thinking_tokens
        if writer.limit is not None and cap >= writer.limit:
            cap = writer.limit * 3 // 4 or 1
        floor = min(self.min_thinking_tokens, cap)
        stops = [self.end, *writer.stops]

        draft = yield from writer.extend(BLANK, max_tokens=cap, stop=stops)
        waits = 0
        try:
            # Counting the waits too ends the loop for a worker that reports no usage.
            while (
                draft.finish_reason == "stop"
                and (spent := draft.usage.completion_tokens + waits) < floor
                and waits < (self.max_waits or math.inf)
            ):
                thought = _unclosed(draft)
                nudged = thought.insert(" " * (not thought.raw_text[-1:].isspace()) + self.wait)
                draft = yield from writer.extend(nudged, max_tokens=cap - spent, stop=stops)
                waits += 1
            note(
                "Thinking",
                tokens=draft.usage.completion_tokens,
                floor=floor,
                cap=cap,
                waits=waits,
                ended_by="the cap" if draft.finish_reason == "length" else "the model",
            )
            if (closing := self._closing(draft.generation())) and writer.room(draft) != 0:
                draft = yield from writer.extend(draft.insert(closing))
        except BudgetExceeded:
            return _starved(draft.generation())
        return as_output(draft.generation())

    def _closing(self, draft: Generation) -> str:
        """What leads from the thought to the answer. Nothing, if the draft is the answer."""
        cue = self.cue if draft.finish_reason == "length" else ""
        if not is_only_thought(draft):
            return f"\n\n{cue}" if draft.finish_reason == "length" else ""
        return closing_of(draft.raw_text, cue, None if self.end == THINK.closing else self.end)


def _unclosed(draft: Draft) -> Draft:
    """The draft up to the end of its thought, for a worker that did not stop there."""
    marks = marks_in(draft.raw_text)
    end = draft.raw_text.find(marks.closing) if marks and draft.has_thought else -1
    return draft if end < 0 else draft.cut(end, end)


def _starved(draft: Generation) -> ScaffoldingOutput:
    """The draft when the token budget has run out. A lone thought counts if it states an answer."""
    fields: dict[str, Any] = {"cut_short": 1, "budget_exceeded": True}
    if not draft.text:
        thought = (draft.reasoning or "") + "\n" * (draft.finish_reason == "stop")
        draft = draft.model_copy(update={"finish_reason": "length"})
        fields["answer"] = extract_answer(draft.model_copy(update={"text": thought}))
    return as_output(draft).model_copy(update=fields)
