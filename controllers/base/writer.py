"""Writes one answer in pieces, for the methods that step in while a model is writing.

Each piece is a task whose `prefix` is the answer so far. A worker sees only its own piece, so what
spans two pieces is settled here: a stop string, a character, and the cap on tokens. To join a piece
costs time in step with that piece, apart from one copy of the text, which a `prefix` needs anyway.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from scaffold import ConfigError, Generation, Steps, ToolCall, Usage
from scaffold.controllers.base.method import Inner, output_of, sampling_of
from scaffold.core.contracts.results import NO_USAGE, FinishReason
from scaffold.core.contracts.tasks import current_defaults
from scaffold.core.contracts.thoughts import THINK, begun, marks_in, split_thoughts
from scaffold.core.contracts.tokens import TokenArray

LONGEST_CHARACTER = 4  # In bytes, and so in tokens.
_BROKEN = "\ufffd"


@dataclass(frozen=True)
class Draft:
    """An answer so far. Drafts that grew from one draft share its log-probabilities.

    Attributes:
        is_split: The last piece ended inside a character, or before the first was whole.
        own_from: Where the text begins that the model has written since the last insertion.
    """

    raw_text: str = ""
    finish_reason: FinishReason = "stop"
    usage: Usage = NO_USAGE
    budget_exceeded: bool = False
    tool_calls: tuple[ToolCall, ...] = ()
    has_thought: bool = False
    is_split: bool = False
    own_from: int = 0
    logprobs: tuple[tuple[int, TokenArray], ...] = ()  # Each piece's, with where its text begins.
    logprob_sum: float = 0.0
    logprob_count: int = 0

    @property
    def mean_logprob(self) -> float | None:
        return self.logprob_sum / self.logprob_count if self.logprob_count else None

    def mended(self) -> "Draft":
        """The draft without the start of a character, so that the next piece writes all of it."""
        if not self.is_split:
            return self
        last = LONGEST_CHARACTER - 1  # Some servers write a mark for each byte so far.
        size = len(self.raw_text[:-last]) + len(self.raw_text[-last:].rstrip(_BROKEN))
        return self.cut(size, size)

    def cut(self, characters: int, end: int) -> "Draft":
        """So many characters. The tokens from there to `end` stay, with no text."""
        whole = max(0, bisect_left(self.logprobs, characters, key=lambda part: part[0]) - 1)
        old = self.logprobs[whole:]
        new = [(at, _begun_before(each, end - at).up_to(characters - at)) for at, each in old]
        lost = [
            logprob
            for (_, before), (_, after) in zip(old, new, strict=True)
            for logprob in before[len(after) :].known_logprobs()
        ]
        return replace(
            self,
            raw_text=self.raw_text[:characters],
            logprobs=(*self.logprobs[:whole], *new),
            logprob_sum=self.logprob_sum - sum(lost),
            logprob_count=self.logprob_count - len(lost),
        )

    def insert(self, text: str) -> "Draft":
        """The draft with text that we put in the model's mouth."""
        mended = self.mended()
        raw_text = mended.raw_text + text
        return replace(mended, raw_text=raw_text, own_from=len(raw_text), tool_calls=())

    def ending(self, reason: FinishReason) -> "Draft":
        return replace(self, finish_reason=reason)

    def generation(self) -> Generation:
        """The pieces as if they were one generation. This reads the whole draft."""
        reasoning, text = split_thoughts(self.raw_text)
        if reasoning is None and self.has_thought:
            # The chat template opened the thought, so only its closing mark can be in the text.
            marks = marks_in(self.raw_text) or THINK
            reasoning, text = split_thoughts(self.raw_text, marks.opening)
            text = split_thoughts(text)[1]  # A model's own header may follow a method's `</think>`.
        return Generation(
            text=text,
            reasoning=reasoning,
            raw_text=self.raw_text,
            logprobs=TokenArray.joined([tokens for _, tokens in self.logprobs]) or None,
            tool_calls=list(self.tool_calls),
            finish_reason=self.finish_reason,
            budget_exceeded=self.budget_exceeded,
            usage=self.usage,
        )


BLANK = Draft()


class Writer:
    """Continues drafts with `inner`. The user's `max_tokens` caps a whole draft, not a piece."""

    def __init__(self, inner: Inner, prompt: Any, kwargs: Mapping[str, Any]) -> None:
        self.sampling = sampling_of(inner, kwargs)
        self._inner = inner
        self._prompt = prompt
        self._kwargs = kwargs
        self._defaults_of = current_defaults.get()
        if "json_schema" in self.sampling:
            raise ConfigError(
                "This method writes its answer in pieces, so it cannot follow a json_schema. "
                "Use a vote, BestOfN or SelfRefine."
            )

    @property
    def limit(self) -> int | None:
        limit: int | None = self._setting("max_tokens")
        return limit

    @property
    def stops(self) -> list[str]:
        stops = self._setting("stop") or ()
        return [stops] if isinstance(stops, str) else list(stops)

    def room(self, draft: Draft) -> int | None:
        """The tokens that may still be added, or None if there is no cap."""
        return None if self.limit is None else max(0, self.limit - draft.usage.completion_tokens)

    def prefix(self, draft: Draft) -> str:
        return f"{self.sampling.get('prefix', '')}{draft.raw_text}"

    def piece(self, draft: Draft, **fields: Any) -> Steps[Generation]:
        """What the model writes after the draft."""
        fields = {"prefix": self.prefix(draft) or None, "max_tokens": self.room(draft), **fields}
        fields = {name: value for name, value in fields.items() if value is not None}
        output = yield from output_of(self._inner(self._prompt, **{**self._kwargs, **fields}))
        return output.generation or Generation(text=output.text)

    def extend(self, draft: Draft, **fields: Any) -> Steps[Draft]:
        return self.join(draft, (yield from self.piece(draft, **fields)))

    def join(self, draft: Draft, piece: Generation) -> Draft:
        """The draft with the piece. It is shorter than before if a stop string spans the two."""
        text, tokens = piece.raw_text, TokenArray.of(piece.logprobs or ())
        known = tokens.known_logprobs()
        joined = Draft(
            raw_text=draft.raw_text + text,
            finish_reason=piece.finish_reason,
            usage=draft.usage + piece.usage,
            budget_exceeded=draft.budget_exceeded or piece.budget_exceeded,
            tool_calls=tuple(piece.tool_calls),
            has_thought=draft.has_thought or piece.reasoning is not None,
            is_split=piece.finish_reason == "length" and text[-1:] in (_BROKEN, ""),
            own_from=draft.own_from,
            logprobs=(*draft.logprobs, (len(draft.raw_text), tokens)) if tokens else draft.logprobs,
            logprob_sum=draft.logprob_sum + math.fsum(known),
            logprob_count=draft.logprob_count + len(known),
        )
        return self._stopped_at(joined, len(draft.raw_text))

    def _stopped_at(self, draft: Draft, seam: int) -> Draft:
        """The draft up to a stop string that spans the seam. The one that ends first wins."""
        matches = []
        for stop in self.stops:
            first, end = max(draft.own_from, seam - len(stop) + 1), seam + len(stop) - 1
            if (start := draft.raw_text.find(stop, first, end)) >= 0:
                matches.append((start + len(stop), start))
        if not matches:
            return draft
        end, start = min(matches)
        # As in a single generation, the stop string's tokens stay, with no text.
        return replace(draft.cut(start, end), finish_reason="stop", tool_calls=())

    def _setting(self, name: str) -> Any:
        """Read anew each time, since a worker may learn its defaults only when it starts."""
        defaults = self._defaults_of(self.sampling.get("worker_tag", "generation"))
        return self.sampling.get(name, defaults.get(name))


def closing_of(thought: str, cue: str, mark: str | None = None) -> str:
    """What closes a raw thought, with `mark` or the model's own, and opens the answer."""
    marks = marks_in(thought) or THINK
    if not mark and not marks.headers and marks.closing in thought:
        return cue
    if mark or marks is THINK:
        return "\n" * (not thought.endswith("\n")) + f"{mark or THINK.closing}\n\n{cue}"
    # A cap may fall between the tokens of a mark. With no cue, the model picks its header.
    ending = marks.closing + marks.header * bool(cue)
    written = ending if thought.endswith(ending) else begun(ending, thought)
    return ending.removeprefix(written) + cue


def _begun_before(tokens: TokenArray, character: int) -> TokenArray:
    starts = list(accumulate(map(len, tokens.texts), initial=0))
    return tokens[: bisect_left(starts, character)]
