"""The items of a conversation, and the chat that they amount to.

A chat has one assistant's turn where the Responses API has several items: a thought, a message,
and a call for each tool. What a model's host wants back with that turn has no field of its own in
an item. It travels in the `encrypted_content` of a thought, which clients return as it is.
"""

import base64
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from scaffold.core.contracts.tasks import Message
from scaffold.server.bodies import content_of
from scaffold.server.wire import Json, dump

_OURS = "scaffold:"


class HostFields(BaseModel):
    """The `provider_fields` of a turn, and those of its calls by id."""

    turn: Json = {}
    calls: dict[str, Json] = {}

    def packed(self) -> str:
        return _OURS + base64.b64encode(dump(dict(self))).decode()


def _unpack(content: str | None) -> HostFields:
    """What another server encrypted means nothing to this one."""
    if content is None or not content.startswith(_OURS):
        return HostFields()
    try:
        return HostFields.model_validate_json(base64.b64decode(content.removeprefix(_OURS)))
    except ValueError:
        raise ValueError("this is damaged. Send it back as it came, or leave it out") from None


def _intact(content: str | None) -> str | None:
    _unpack(content)
    return content


def _chat_content(content: object) -> object:
    return content_of([*map(_chat_part, content)] if isinstance(content, list) else content)


def _chat_part(part: object) -> object:
    if not isinstance(part, dict) or part.get("type") != "input_image":
        return part
    image = {"url": part.get("image_url"), "detail": part.get("detail")}
    return {"type": "image_url", "image_url": image}


Content = Annotated[str | list[Json], BeforeValidator(_chat_content)]


class MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Passage(BaseModel):
    text: str


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    summary: Annotated[list[Passage], Field(fail_fast=True)] | None = None
    content: Annotated[list[Passage], Field(fail_fast=True)] | None = None
    encrypted_content: Annotated[str | None, AfterValidator(_intact)] = None


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class Reference(BaseModel):
    """An item of a stored response."""

    type: Literal["item_reference"]
    id: str


def _typed(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}
    return item


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem | Reference,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


def as_chat(items: list[Item], instructions: str | None) -> list[Message]:
    chat: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    said: list[Item] = []  # The assistant's items since anyone else's.
    for item in [*items, None]:
        match item:
            case MessageItem(role="assistant") | ReasoningItem() | CallItem():
                said.append(item)
                continue
        if said:
            chat.append(_assistant_turn(said))
            said = []
        if isinstance(item, ResultItem):
            chat.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif isinstance(item, MessageItem):
            chat.append({"role": item.role, "content": item.content})
    return _with_one_system_turn(chat)


def _with_one_system_turn(chat: list[Message]) -> list[Message]:
    """Many chat templates refuse a second, as with `instructions` and a developer's message."""
    others = (at for at, turn in enumerate(chat) if turn["role"] not in ("system", "developer"))
    count = next(others, len(chat))
    if count < 2:
        return chat
    return [{"role": "system", "content": _joined(chat[:count])}, *chat[count:]]


def _assistant_turn(items: list[Item]) -> Message:
    thoughts: list[str] = []
    host = HostFields()
    for item in items:
        if isinstance(item, ReasoningItem):
            thoughts += (passage.text for passage in item.content or item.summary or ())
            more = _unpack(item.encrypted_content)
            host.turn |= more.turn
            host.calls |= more.calls
    calls = [
        host.calls.get(item.call_id, {})
        | {"id": item.call_id, "type": "function"}
        | {"function": {"name": item.name, "arguments": item.arguments}}
        for item in items
        if isinstance(item, CallItem)
    ]
    texts = [{"content": item.content} for item in items if isinstance(item, MessageItem)]
    turn = {"reasoning_content": "\n\n".join(thoughts) or None} | host.turn
    return turn | {"role": "assistant", "content": _joined(texts), "tool_calls": calls or None}


def _joined(turns: list[Message]) -> list[Json]:
    """Their contents, as the parts of one."""
    parts: list[Json] = []
    for content in (turn["content"] for turn in turns):
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts
