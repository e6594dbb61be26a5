"""The answer of `/v1/responses`. No I/O.

The response is built by the events that a stream sends, so the two cannot differ. One item is open
at a time, and the next kind of piece closes it.
"""

import secrets
import time
from collections.abc import Callable
from typing import Any

from scaffold.core.contracts.results import ToolCall, Usage
from scaffold.core.contracts.tokens import Token
from scaffold.core.contracts.tools import to_json
from scaffold.server.bodies import ChatBody
from scaffold.server.errors import ApiError
from scaffold.server.pieces import Piece, Reader, Step, cost_field, logprob_entries
from scaffold.server.responses.items import HostFields
from scaffold.server.responses.store import item_id
from scaffold.server.wire import Json, dump


class ResponseReply:
    """A `Reply`. `settings` are repeated in the response, and `keep` is given the finished one."""

    def __init__(
        self, body: ChatBody, model: str, settings: Json, keep: Callable[[Json], None] | None
    ) -> None:
        self._body = body
        self._keep = keep
        self._reader = Reader(body)
        self._output: list[Json] = []
        self._response: Json = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            **settings,
        }
        self._open: Json | None = None
        self._texts: list[str] = []  # Of the open item.
        self._tokens: list[Token] = []  # Those since the last text of the answer.
        self._events: list[bytes] = []
        self._sequence = 0

    def whole(self, outputs: list[Any], usage: Usage) -> Json:
        self.rest(outputs, usage)
        return self._response

    def start(self) -> bytes:
        self._emit("response.created", response=self._response)
        self._emit("response.in_progress", response=self._response)
        return self._take()

    def step(self, step: Step) -> bytes:
        self._write(self._reader.step(step))
        return self._take()

    def rest(self, outputs: list[Any], usage: Usage) -> bytes:
        piece = self._reader.rest(outputs[0])
        self._write(piece)
        for call in piece.calls:
            self._call(call)
        status = "incomplete" if piece.finish_reason == "length" else "completed"
        if status == "completed" and all(item["type"] == "reasoning" for item in self._output):
            self._say("")  # Agents ask again until they get a message or a call.
        self._close(status if not piece.calls else "completed")
        self._response |= {"status": status, "usage": _usage(usage)}
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        if piece.verdict is not None:
            self._response["scaffold"] = piece.verdict
        if self._keep is not None:
            self._keep(self._response)
        self._emit(f"response.{status}", response=self._response)
        return self._take()

    def failure(self, error: ApiError) -> bytes:
        self._close("incomplete")
        details = error.body["error"]
        # The fields of an error event are flat, but the openai package raises only at `error`.
        self._emit(
            "error", **{key: details[key] for key in ("code", "message", "param")}, **error.body
        )
        code = "invalid_prompt" if error.status == 400 else "server_error"
        self._response |= {
            "status": "failed",
            "error": {"code": code, "message": details["message"]},
        }
        self._emit("response.failed", response=self._response)
        return self._take()

    def _write(self, piece: Piece) -> None:
        self._tokens += piece.tokens
        if piece.reasoning:
            self._think(piece.reasoning)
        is_answering = self._open is not None and self._open["type"] == "message"
        if not is_answering:
            self._carry_host_fields(piece)
        if piece.text:
            self._say(piece.text)
        if is_answering:  # They come last, and must not split a streamed message in two.
            self._carry_host_fields(piece)

    def _think(self, text: str) -> None:
        item = self._enter("reasoning", "rs", summary=[], content=[])
        self._add_text(item, {"type": "reasoning_text", "text": ""}, text)

    def _carry_host_fields(self, piece: Piece) -> None:
        calls = {str(call.id): call.provider_fields for call in piece.calls if call.provider_fields}
        if piece.provider_fields or calls:
            item = self._enter("reasoning", "rs", summary=[], content=[])
            item["encrypted_content"] = HostFields(turn=piece.provider_fields, calls=calls).packed()

    def _say(self, text: str) -> None:
        item = self._enter("message", "msg", role="assistant", content=[])
        tokens = _spelling(text, self._tokens) if self._body.logprobs else []
        entries = logprob_entries(tokens, unknown_bytes=[])
        self._tokens = []
        part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        self._add_text(item, part, text, logprobs=entries)
        item["content"][0]["logprobs"] += entries

    def _call(self, call: ToolCall) -> None:
        self._close("completed")
        item = self._enter("function_call", "fc", call_id=call.id, name=call.name, arguments="")
        item["arguments"] = arguments = to_json(call.arguments)
        self._emit_in(item, "function_call_arguments.delta", delta=arguments)
        self._emit_in(item, "function_call_arguments.done", name=call.name, arguments=arguments)

    def _add_text(self, item: Json, part: Json, text: str, **more: Any) -> None:
        if not item["content"]:
            item["content"].append(part)
            self._emit_in(item, "content_part.added", content_index=0, part=part)
        self._texts.append(text)
        self._emit_in(item, f"{part['type']}.delta", content_index=0, delta=text, **more)

    def _enter(self, kind: str, prefix: str, **fields: Any) -> Json:
        """The open item if it is of this kind, and else a new one with these fields."""
        if self._open is None or self._open["type"] != kind:
            self._close("completed")
            index = len(self._output)
            id = item_id(prefix, self._response["id"], index)
            self._open = {"id": id, "type": kind, "status": "in_progress", **fields}
            self._output.append(self._open)
            self._emit("response.output_item.added", output_index=index, item=self._open)
        return self._open

    def _close(self, status: str) -> None:
        if (item := self._open) is None:
            return
        for part in item.get("content", ()):
            part["text"] = "".join(self._texts)
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            self._emit_in(item, f"{part['type']}.done", content_index=0, **fields)
            self._emit_in(item, "content_part.done", content_index=0, part=part)
        item["status"] = status
        self._emit("response.output_item.done", output_index=len(self._output) - 1, item=item)
        self._open, self._texts = None, []

    def _emit_in(self, item: Json, kind: str, **fields: Any) -> None:
        index = len(self._output) - 1
        self._emit(f"response.{kind}", item_id=item["id"], output_index=index, **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        """The event is written at once, since the items in it go on changing."""
        if self._body.stream:
            data = dump({"type": kind, "sequence_number": self._sequence, **fields})
            self._events.append(b"event: %s\ndata: %s\n\n" % (kind.encode(), data))
            self._sequence += 1

    def _take(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def _spelling(text: str, tokens: list[Token]) -> list[Token]:
    """The last tokens, as far as they spell the text: no thought before it, and no EOS after."""
    end = len(tokens)
    while end and not tokens[end - 1].text:
        end -= 1
    start, missing = end, len(text)
    while start and (missing > 0 or not tokens[start - 1].text):  # A split character begins empty.
        start -= 1
        missing -= len(tokens[start].text)
    return tokens[start:end]


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    } | cost_field(usage)
