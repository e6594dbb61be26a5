"""OpenAI's Responses API, behind the bodies and chunks of its chat route."""

import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

from scaffold.core.contracts.tasks import Message
from scaffold.workers.remote.connection import Connection, Json
from scaffold.workers.remote.errors import Refused

_THOUGHT_EVENTS = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")
_TEXT_EVENTS = ("response.output_text.delta", "response.refusal.delta")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_FINISH = {"completed": "stop", "max_output_tokens": "length", "max_tokens": "length"}


async def stream_responses(
    connection: Connection, chat: Json, context: int | None
) -> AsyncGenerator[list[Json], None]:
    """As `Connection.stream` on the chat route. `context` is the server's, if it is known."""
    body = _body(chat)
    reader = _Reader(connection, body.get("max_output_tokens"), context)
    async with aclosing(connection.stream("/responses", body)) as batches:
        async for events in batches:
            if chunks := [chunk for event in events for chunk in reader.read(event)]:
                yield chunks


def _body(chat: Json) -> Json:
    """A field that the chat route lacks comes from `extra_body`, and passes as it is."""
    body = dict(chat)
    own: Json = {"input": [item for turn in body.pop("messages") for item in _items(turn)]}
    if "max_tokens" in body:
        own["max_output_tokens"] = body.pop("max_tokens")
    if effort := body.pop("reasoning_effort", None):
        body["reasoning"] = {"effort": effort} | body.get("reasoning", {})
    if body.pop("logprobs", None):
        body["include"] = [*body.get("include", ()), "message.output_text.logprobs"]
    if "tools" in body:
        body["tools"] = list(map(_tool, body["tools"]))
    if form := body.pop("response_format", None):
        # Unlike the chat route, this one is strict unless it is told otherwise.
        schema = {"strict": False, **form["json_schema"]} if "json_schema" in form else {}
        body["text"] = {"format": {"type": form["type"], **schema}} | body.get("text", {})
    if isinstance(choice := body.get("tool_choice"), dict) and "function" in choice:
        body["tool_choice"] = {"type": "function", **choice["function"]}
    return own | body


def _tool(tool: Json) -> Json:
    return {"type": "function", "strict": False, **tool["function"]} if "function" in tool else tool


def _items(turn: Message) -> list[Json]:
    role, content = turn["role"], turn.get("content") or ""
    if role == "assistant":
        return _assistant_items(turn)
    if not isinstance(content, str):
        content = list(map(_part, content))
    if role == "tool":
        return [
            {"type": "function_call_output", "call_id": turn.get("tool_call_id"), "output": content}
        ]
    return [{"role": role, "content": content}]


def _assistant_items(turn: Message) -> list[Json]:
    items = list(turn.get("reasoning_items") or ())
    if not items and (thought := turn.get("reasoning_content")):
        content = [{"type": "reasoning_text", "text": thought}]
        items.append({"type": "reasoning", "id": "rs_0", "summary": [], "content": content})
    text = turn.get("content") or ""
    if not isinstance(text, str):
        text = "".join(part.get("text", "") for part in text)
    calls = turn.get("tool_calls") or ()
    if text or not calls:
        phase = {"phase": turn["phase"]} if "phase" in turn else {}
        items.append({"type": "message", "role": "assistant", "content": text, **phase})
    for call in calls:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
        items.append(
            {
                "type": "function_call",
                "call_id": call.get("id"),
                "name": name,
                "arguments": arguments,
            }
        )
    return items


def _part(part: Json) -> Json:
    match part.get("type"):
        case "text":
            return {"type": "input_text", "text": part["text"]}
        case "image_url":
            image = part["image_url"]
            url, detail = (
                (image, None) if isinstance(image, str) else (image["url"], image.get("detail"))
            )
            return {"type": "input_image", "image_url": url, "detail": detail or "auto"}
        case "file":
            return {"type": "input_file", **part["file"]}
    raise Refused(f"The Responses API takes text, images and files, not {part.get('type')!r}.")


class _Reader:
    """Turns the events of one response, or a whole response, into chunks."""

    def __init__(self, connection: Connection, limit: int | None, context: int | None) -> None:
        self._connection = connection
        self._limit = limit
        self._context = context
        self._thought_event: str | None = None  # A server may send a thought and its summary.
        self._thought_part: object = None
        self._has_text = False
        self._done: list[Json] = []

    def read(self, event: Json) -> Iterator[Json]:
        kind = event.get("type")
        if kind in _TEXT_EVENTS:
            self._has_text = True
            yield _chunk({"content": event["delta"]}, event.get("logprobs"))
        elif kind in _THOUGHT_EVENTS and self._thought_event in (None, kind):
            part = event.get("item_id"), event.get("summary_index")
            gap = "\n\n" if self._thought_part not in (None, part) else ""
            self._thought_event, self._thought_part = kind, part
            yield _chunk({"reasoning": gap + event["delta"]})
        elif kind == "response.output_item.done":
            self._done.append(event["item"])
        elif kind == "error":
            raise self._connection.failure_in_reply(event)
        elif kind in _LAST_EVENTS or "output" in event:
            yield from self._end(event.get("response", event))

    def _end(self, response: Json) -> Iterator[Json]:
        if response.get("error"):
            raise self._connection.failure_in_reply(response)
        items = response.get("output") or self._done
        thoughts = [item for item in items if item["type"] == "reasoning"]
        messages = [item for item in items if item["type"] == "message"]
        if not self._thought_event and not self._has_text:
            parts = [
                p for item in thoughts for p in item.get("content") or item.get("summary") or ()
            ]
            yield _chunk({"reasoning": "\n\n".join(part["text"] for part in parts)})
        for part in () if self._has_text else (p for item in messages for p in item["content"]):
            yield _chunk({"content": part.get("text") or part.get("refusal")}, part.get("logprobs"))
        last: Json = {
            "tool_calls": [_call(item) for item in items if item["type"] == "function_call"],
            # Nothing is stored, so an item that is only an id would name nothing next time.
            "reasoning_items": [
                {
                    name: value
                    for name, value in item.items()
                    if value is not None and name != "status"
                }
                for item in thoughts
                if item.get("encrypted_content") or item.get("content")
            ],
            "phase": messages[-1].get("phase") if messages else None,
        }
        usage = response.get("usage") or {}
        yield _chunk(last, finish=self._finish(response, usage)) | {"usage": usage}

    def _finish(self, response: Json, usage: Json) -> Any:
        reason = (response.get("incomplete_details") or {}).get("reason") or response.get("status")
        written = usage.get("output_tokens") or 0
        room = self._context and self._context - (usage.get("input_tokens") or 0)
        # llama-server has no `incomplete_details`, and calls even a cut response completed.
        is_full = any(most and written >= most for most in (self._limit, room))
        is_cut = reason == "completed" and is_full and "incomplete_details" not in response
        if is_cut or reason == "incomplete":
            return "length"
        return _FINISH.get(str(reason), reason)


def _chunk(delta: Json, logprobs: list[Json] | None = None, finish: str | None = None) -> Json:
    return {
        "choices": [{"delta": delta, "logprobs": {"content": logprobs}, "finish_reason": finish}]
    }


def _call(item: Json) -> Json:
    return {
        "id": item["call_id"],
        "function": {"name": item["name"], "arguments": item["arguments"]},
    }
