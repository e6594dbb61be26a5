"""The answer to one request, and its form on the two completion routes. No I/O."""

import secrets
import time
from collections import defaultdict
from typing import Any, Protocol

from scaffold.core.contracts.results import Usage
from scaffold.core.contracts.tokens import Token
from scaffold.core.contracts.tools import assistant_turn
from scaffold.server.bodies import Body
from scaffold.server.errors import ApiError
from scaffold.server.pieces import Piece, Reader, Step, cost_field, finite_logprob, logprob_entries
from scaffold.server.wire import Json, dump

_DONE = b"data: [DONE]\n\n"


class Reply(Protocol):
    """Either `whole`, or a stream: `start`, any number of `step`s, and `rest` or `failure`.

    The methods of a stream return server-sent events.
    """

    def whole(self, outputs: list[Any], usage: Usage) -> Json: ...

    def start(self) -> bytes: ...

    def step(self, step: Step) -> bytes: ...

    def rest(self, outputs: list[Any], usage: Usage) -> bytes: ...

    def failure(self, error: ApiError) -> bytes: ...


class CompletionReply:
    """A `Reply` of `/v1/chat/completions` or `/v1/completions`."""

    def __init__(self, body: Body, model: str) -> None:
        self._body = body
        self._wants_logprobs = "logprobs" in body.task_fields()
        self._readers: dict[int, Reader] = {}
        self._offsets = defaultdict[int, int](int)
        kind = "chat.completion" if body.is_chat else "text_completion"
        self._head = {
            "id": f"{'chatcmpl' if body.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": f"{kind}.chunk" if body.is_chat and body.stream else kind,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, outputs: list[Any], usage: Usage) -> Json:
        pieces = (Reader(self._body).rest(output) for output in outputs)
        choices = [self._choice(index, piece) for index, piece in enumerate(pieces)]
        return {**self._head, "choices": choices, "usage": _usage(usage)}

    def start(self) -> bytes:
        return b""

    def step(self, step: Step) -> bytes:
        choices = self._open(step.choice)
        piece = self._readers[step.choice].step(step)
        if piece.text or piece.reasoning or self._wants_logprobs:
            choices.append(self._choice(step.choice, piece))
        counts = self._body.stream_options.continuous_usage_stats
        usage = {"usage": _usage(step.usage)} if counts else {}
        return _events([{**self._head, "choices": [choice], **usage} for choice in choices])

    def rest(self, outputs: list[Any], usage: Usage) -> bytes:
        choices = []
        for index, output in enumerate(outputs):
            choices += self._open(index)
            choices.append(self._choice(index, self._readers[index].rest(output)))
        chunks = [{**self._head, "choices": [choice]} for choice in choices]
        if self._body.stream_options.include_usage:
            chunks.append({**self._head, "choices": [], "usage": _usage(usage)})
        return _events(chunks) + _DONE

    def failure(self, error: ApiError) -> bytes:
        return _events([error.body]) + _DONE

    def _open(self, index: int) -> list[Json]:
        """The role comes alone: the openai client counts a first chunk's logprobs twice."""
        if index in self._readers:
            return []
        self._readers[index] = Reader(self._body)
        role = {"delta": assistant_turn("", [])}
        return [self._choice(index, Piece()) | role] if self._body.is_chat else []

    def _choice(self, index: int, piece: Piece) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": piece.finish_reason}
        if self._body.is_chat:
            choice["delta" if self._body.stream else "message"] = self._message(piece)
        else:
            choice["text"] = piece.text
        if self._wants_logprobs and piece.tokens:
            choice["logprobs"] = self._logprobs(index, piece.tokens)
        if piece.verdict is not None:
            choice["scaffold"] = piece.verdict
        return choice

    def _message(self, piece: Piece) -> Json:
        message = assistant_turn(piece.text, piece.calls)
        if piece.calls and not piece.text:
            message["content"] = None
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        message |= piece.provider_fields
        if self._body.stream:
            del message["role"]  # Clients join the strings of the deltas.
            for index, call in enumerate(message.get("tool_calls", ())):
                call["index"] = index
        return message

    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        if self._body.is_chat:
            return {"content": logprob_entries(tokens, unknown_bytes=None)}
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [*map(finite_logprob, tokens)],
            "top_logprobs": [*map(_alternatives, tokens)],
            "text_offset": offsets,
        }


def _alternatives(token: Token) -> Json | None:
    if token.logprob is None:  # The first token of an echoed prompt.
        return None
    top: Json = {}
    for other in token.top_logprobs:
        top.setdefault(other.text, finite_logprob(other))  # Of two with one text, the likelier.
    return top


def _events(chunks: list[Json]) -> bytes:
    return b"".join([b"data: %s\n\n" % dump(chunk) for chunk in chunks])


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    } | cost_field(usage)
