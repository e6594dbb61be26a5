"""Writes one answer in pieces, for the methods that step in while a model is writing."""

from collections.abc import Mapping
from typing import Any

from scaffold import ConfigError, Generation, Steps
from scaffold.controllers.base.method import Inner, output_of, sampling_of
from scaffold.core.contracts.text import THOUGHT_MARKS, split_thoughts
from scaffold.core.contracts.tokens import TokenArray

BLANK = Generation(text="")


class Writer:
    """Continues drafts with `inner`. The user's `max_tokens` caps a whole draft, not a piece."""

    def __init__(self, inner: Inner, prompt: Any, kwargs: Mapping[str, Any]) -> None:
        self.sampling = sampling_of(inner, kwargs)
        self.limit: int | None = self.sampling.get("max_tokens")
        self._inner = inner
        self._prompt = prompt
        self._kwargs = kwargs
        if "json_schema" in self.sampling:
            raise ConfigError(
                "This method writes its answer in pieces, so it cannot follow a json_schema. "
                "Use a vote, BestOfN or SelfRefine."
            )

    def room(self, draft: Generation) -> int | None:
        """The tokens that may still be added, or None if there is no cap."""
        return None if self.limit is None else max(0, self.limit - draft.usage.completion_tokens)

    def prefix(self, draft: Generation) -> str:
        return f"{self.sampling.get('prefix', '')}{draft.raw_text}"

    def piece(self, draft: Generation, **fields: Any) -> Steps[Generation]:
        """What the model writes after the draft."""
        fields = {"prefix": self.prefix(draft) or None, "max_tokens": self.room(draft), **fields}
        fields = {name: value for name, value in fields.items() if value is not None}
        output = yield from output_of(self._inner(self._prompt, **{**self._kwargs, **fields}))
        return output.generation or Generation(text=output.text)


def join(draft: Generation, piece: Generation | str) -> Generation:
    """The two as if they were one generation. A string is text that we put in the model's mouth."""
    if isinstance(piece, str):
        piece = Generation(text=piece, finish_reason=draft.finish_reason)
    raw_text = draft.raw_text + piece.raw_text
    reasoning, text = split_thoughts(raw_text)
    if reasoning is None and (draft.reasoning is not None or piece.reasoning is not None):
        # The chat template opened the thought, so only its closing mark can be in the text.
        opened = (opening for opening, closing in THOUGHT_MARKS if closing in raw_text)
        reasoning, text = split_thoughts(raw_text, next(opened, THOUGHT_MARKS[0][0]))
    return Generation(
        text=text,
        reasoning=reasoning,
        raw_text=raw_text,
        logprobs=TokenArray.of(draft.logprobs or ()) + (piece.logprobs or ()) or None,
        tool_calls=piece.tool_calls,
        finish_reason=piece.finish_reason,
        budget_exceeded=draft.budget_exceeded or piece.budget_exceeded,
        usage=draft.usage + piece.usage,
    )
