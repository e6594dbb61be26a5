"""From tokens and a method's outputs to the pieces of an answer, the same for every route."""

import secrets
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scaffold.core.base.surrogates import mend
from scaffold.core.contracts.results import Generation, ScaffoldingOutput, ToolCall, Usage
from scaffold.core.contracts.thoughts import ThoughtSplitter
from scaffold.core.contracts.tokens import Token
from scaffold.server.bodies import Body, ChatBody
from scaffold.server.echo import Echoed
from scaffold.server.wire import Json
from scaffold.workers.tool_calls.tool_formats import parse_calls

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Step(NamedTuple):
    """A token of one choice, and the state of its generation."""

    choice: int
    token: Token
    open_thought: str
    usage: Usage


@dataclass
class Piece:
    """All of a choice, or a part. `verdict` is what a method with several samples made of them."""

    text: str = ""
    reasoning: str = ""
    tokens: list[Token] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    provider_fields: Json = field(default_factory=dict)
    finish_reason: str | None = None
    verdict: Json | None = None


class Reader:
    """Reads one choice: any number of `step`s, and then the `rest`."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self._splitter: ThoughtSplitter | None = None
        self._text = self._reasoning = self._tokens = 0  # How much the steps have carried.

    def step(self, step: Step) -> Piece:
        reasoning, text = "", step.token.text
        if self._body.is_chat:
            self._splitter = self._splitter or ThoughtSplitter(step.open_thought)
            reasoning, text = self._splitter.push(text)
        self._text += len(text)
        self._reasoning += len(reasoning)
        self._tokens += 1
        return Piece(text, reasoning, [step.token])

    def rest(self, output: Any) -> Piece:
        piece = self._read(output)
        piece.text = piece.text[self._text :]
        piece.reasoning = piece.reasoning[self._reasoning :]
        piece.tokens = piece.tokens[self._tokens :]
        if self._reasoning:  # The host's own spelling of the thought would send it a second time.
            piece.provider_fields.pop("reasoning_content", None)
        return piece

    def _read(self, output: Any) -> Piece:
        if isinstance(output, Echoed):
            piece = (
                self._read(output.output) if output.has_output else Piece(finish_reason="length")
            )
            piece.text, piece.tokens = output.text + piece.text, output.tokens + piece.tokens
            return piece
        text = getattr(output, "text", output)
        piece = Piece("" if text is None else str(text), finish_reason="stop")
        generation = getattr(output, "generation", output)
        if isinstance(generation, Generation):
            piece.reasoning = generation.reasoning or ""
            piece.calls = generation.tool_calls
            piece.provider_fields = dict(generation.provider_fields or {})
            if generation.finish_reason == "length":
                piece.finish_reason = "length"
            if generation.text == piece.text:  # Else the method has rewritten it.
                piece.tokens = list(generation.logprobs or ())
                if not self._body.is_chat:
                    piece.text = generation.raw_text
        if isinstance(output, ScaffoldingOutput) and output.candidates:
            names = ("answer", "confidence", "score")
            piece.verdict = {name: getattr(output, name) for name in names}
        if isinstance(self._body, ChatBody) and self._body.tools:
            _hand_over_calls(piece, self._body)
        elif piece.calls:  # The method's own tools: it was cut short.
            piece.calls, piece.finish_reason = [], "length"
        return piece


def _hand_over_calls(piece: Piece, body: ChatBody) -> None:
    if forced := body.forced_tools():
        piece.text, piece.calls = parse_calls(piece.text, forced)
    piece.calls = [
        call.model_copy(update={"id": call.id or secrets.token_hex(5)[:9]})
        for call in piece.calls[: None if body.parallel_tool_calls else 1]
    ]
    if piece.calls and piece.finish_reason == "stop":
        piece.finish_reason = "tool_calls"


def logprob_entries(tokens: list[Token], *, unknown_bytes: list[int] | None) -> list[Json]:
    """The form of the chat and Responses routes.

    A character that is split over several tokens comes with the last, so the bytes join to the
    text. An alternative that is part of a character has lost its bytes, and gets `unknown_bytes`.
    """

    def entry(token: Token, is_known: bool = True) -> Json:
        spelling = [*mend(token.text).encode()] if is_known else unknown_bytes
        return {"token": token.text, "logprob": finite_logprob(token), "bytes": spelling}

    def alternatives(token: Token) -> list[Json]:
        return [entry(other, "\ufffd" not in other.text) for other in token.top_logprobs]

    return [{**entry(token), "top_logprobs": alternatives(token)} for token in tokens]


def finite_logprob(token: Token) -> float | None:
    return None if token.logprob is None else max(_IMPOSSIBLE, token.logprob)


def cost_field(usage: Usage) -> Json:
    """OpenRouter's addition to `usage`."""
    return {} if usage.cost is None else {"cost": usage.cost}
