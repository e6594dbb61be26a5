"""From tokens and outputs to OpenAI's objects. No I/O."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scaffold.core.contracts.results import Generation, ScaffoldingOutput, ToolCall, Usage
from scaffold.core.contracts.thoughts import ThoughtSplitter
from scaffold.core.contracts.tokens import Token
from scaffold.core.contracts.tools import assistant_turn
from scaffold.server.bodies import Body, ChatBody
from scaffold.workers.tool_calls.tool_formats import parse_calls

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Step(NamedTuple):
    """A token of one choice, and the state of its generation."""

    choice: int
    token: Token
    open_thought: str
    usage: Usage


@dataclass
class _Piece:
    """All of a choice, or a part."""

    text: str = ""
    reasoning: str = ""
    tokens: list[Token] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass
class _Sent:
    """How much of a choice the client has."""

    splitter: ThoughtSplitter
    text: int = 0
    reasoning: int = 0
    tokens: int = 0
    offset: int = 0


class Reply:
    """The answer to one request: `whole`, or any number of `step`s and then the `rest`."""

    def __init__(self, body: Body, model: str) -> None:
        self._body = body
        self._wants_logprobs = "logprobs" in body.task_fields()
        self._sent: dict[int, _Sent] = {}
        kind = "chat.completion" if body.is_chat else "text_completion"
        self._head = {
            "id": f"{'chatcmpl' if body.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": f"{kind}.chunk" if body.is_chat and body.stream else kind,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, outputs: list[Any], usage: Usage) -> Json:
        choices = [self._close(index, output) for index, output in enumerate(outputs)]
        return {**self._head, "choices": choices, "usage": _usage(usage)}

    def step(self, step: Step) -> list[Json]:
        """The chunks for a token: none if it adds nothing yet."""
        index, token = step.choice, step.token
        choices = self._open(index, step.open_thought)
        split = self._sent[index].splitter.push
        reasoning, text = split(token.text) if self._body.is_chat else ("", token.text)
        if text or reasoning or self._wants_logprobs:
            choices.append(self._choice(index, _Piece(text, reasoning, [token])))
        counts = self._body.stream_options.continuous_usage_stats
        usage = {"usage": _usage(step.usage)} if counts else {}
        return [{**self._head, "choices": [choice], **usage} for choice in choices]

    def rest(self, outputs: list[Any], usage: Usage) -> list[Json]:
        """The chunks for all that the steps did not carry."""
        chunks = [
            {**self._head, "choices": [choice]}
            for index, output in enumerate(outputs)
            for choice in (*self._open(index), self._close(index, output))
        ]
        if self._body.stream_options.include_usage:
            chunks.append({**self._head, "choices": [], "usage": _usage(usage)})
        return chunks

    def _open(self, index: int, open_thought: str = "") -> list[Json]:
        """The role comes alone: the openai client counts a first chunk's logprobs twice."""
        if index in self._sent:
            return []
        self._sent[index] = _Sent(ThoughtSplitter(open_thought))
        role = {"delta": assistant_turn("", [])}
        return [self._choice(index, _Piece()) | role] if self._body.is_chat else []

    def _close(self, index: int, output: Any) -> Json:
        sent = self._sent.setdefault(index, _Sent(ThoughtSplitter()))
        piece = self._read(output)
        piece.text = piece.text[sent.text :]
        piece.reasoning = piece.reasoning[sent.reasoning :]
        piece.tokens = piece.tokens[sent.tokens :]
        choice = self._choice(index, piece)
        if isinstance(output, ScaffoldingOutput) and output.candidates:
            verdict = {name: getattr(output, name) for name in ("answer", "confidence", "score")}
            choice["scaffold"] = verdict
        return choice

    def _read(self, output: Any) -> _Piece:
        text = getattr(output, "text", output)
        piece = _Piece("" if text is None else str(text), finish_reason="stop")
        generation = getattr(output, "generation", output)
        if isinstance(generation, Generation):
            piece.reasoning = generation.reasoning or ""
            piece.calls = generation.tool_calls
            if generation.finish_reason == "length":
                piece.finish_reason = "length"
            if generation.text == piece.text:  # Else the method has rewritten it.
                piece.tokens = list(generation.logprobs or ())
                if not self._body.is_chat:
                    piece.text = generation.raw_text
        if isinstance(self._body, ChatBody) and self._body.tools:
            if forced := self._body.forced_tools():
                piece.text, piece.calls = parse_calls(piece.text, forced)
            piece.calls = [
                call.model_copy(update={"id": call.id or secrets.token_hex(5)[:9]})
                for call in piece.calls[: None if self._body.parallel_tool_calls else 1]
            ]
            if piece.calls and piece.finish_reason == "stop":
                piece.finish_reason = "tool_calls"
        elif piece.calls:  # The method's own tools: it was cut short.
            piece.calls, piece.finish_reason = [], "length"
        return piece

    def _choice(self, index: int, piece: _Piece) -> Json:
        sent = self._sent[index]
        choice: Json = {"index": index, "logprobs": None, "finish_reason": piece.finish_reason}
        if self._body.is_chat:
            choice["delta" if self._body.stream else "message"] = self._message(piece)
        else:
            choice["text"] = piece.text
        if self._wants_logprobs and piece.tokens:
            tokens, is_chat = piece.tokens, self._body.is_chat
            choice["logprobs"] = _chat_logprobs(tokens) if is_chat else _text_logprobs(tokens, sent)
        sent.text += len(piece.text)
        sent.reasoning += len(piece.reasoning)
        sent.tokens += len(piece.tokens)
        return choice

    def _message(self, piece: _Piece) -> Json:
        message = assistant_turn(piece.text, piece.calls)
        if piece.calls and not piece.text:
            message["content"] = None
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if self._body.stream:
            del message["role"]  # Clients join the strings of the deltas.
            for index, call in enumerate(message.get("tool_calls", ())):
                call["index"] = index
        return message


def _chat_logprobs(tokens: list[Token]) -> Json:
    def entry(token: Token) -> Json:
        return {"token": token.text, "logprob": _logprob(token), "bytes": [*token.text.encode()]}

    return {
        "content": [
            {**entry(token), "top_logprobs": [*map(entry, token.top_logprobs)]} for token in tokens
        ]
    }


def _text_logprobs(tokens: list[Token], sent: _Sent) -> Json:
    offsets = []
    for token in tokens:
        offsets.append(sent.offset)
        sent.offset += len(token.text)
    tops: list[Json] = [{} for _ in tokens]
    for top, token in zip(tops, tokens, strict=True):
        for other in token.top_logprobs:
            top.setdefault(other.text, _logprob(other))  # Of two with one text, the likelier.
    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [*map(_logprob, tokens)],
        "top_logprobs": tops,
        "text_offset": offsets,
    }


def _logprob(token: Token) -> float | None:
    return None if token.logprob is None else max(_IMPOSSIBLE, token.logprob)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
