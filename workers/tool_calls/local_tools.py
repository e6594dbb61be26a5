"""Tools for a local model: a layer above the engine, which knows only text and JSON schemas.

A template does not say what it can do, so it is tried on a made-up chat. If it shows tools, calls
and results, the model writes its calls as it was trained to, and `tool_formats` reads them. Any
other model gets `described_tools`.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.results import Generation, ToolCall
from scaffold.core.contracts.tasks import GenerationTask, Message
from scaffold.core.contracts.tools import Schema, assistant_turn, json_schema_of, tools_by_name
from scaffold.workers.shared.marks import with_text_content
from scaffold.workers.tool_calls.described_tools import (
    as_plain_turns,
    instructions,
    parse_reply,
    reply_schema,
)
from scaffold.workers.tool_calls.tool_formats import MALFORMED, Tools, as_call, parse_calls

Parser = Callable[[str], tuple[str, list[ToolCall]]]

_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
_PROBE_KEY = {"type": "object", "properties": {"key": {"type": "string", "description": "."}}}
_PROBE = tools_by_name([{"name": "probe", "description": "probe-tool", "parameters": _PROBE_KEY}])
_PROBE_CALLS = [ToolCall(name="probe", arguments={"key": f"probe-{n}"}, id=n * 9) for n in "12"]


@dataclass(frozen=True)
class ToolPlan:
    """How to run one task.

    Attributes:
        messages: The chat to render, `system` included.
        tools: For `apply_chat_template`.
        json_schema: What the engine must enforce. It covers the task's own `json_schema`.
        parse: Splits a reply into its text and its calls.
        parse_cut: Does so for a reply that ran out of tokens, if `parse` is not fit for one.
    """

    messages: list[Message]
    tools: list[Schema] | None
    json_schema: Schema | None
    parse: Parser | None = None
    parse_cut: Parser | None = None

    def finish(self, generation: Generation) -> Generation:
        """Move the calls from the generation's text to its `tool_calls`."""
        if self.parse is None:
            return generation
        is_cut = generation.finish_reason == "length"
        parse = self.parse_cut if is_cut and self.parse_cut else self.parse
        text, calls = parse(generation.text)
        update: dict[str, Any] = {"text": text}
        if calls:
            update["tool_calls"] = [
                call.model_copy(update={"id": _call_id(self.messages, generation.raw_text, index)})
                for index, call in enumerate(calls)
            ]
            if generation.finish_reason == "stop":
                update["finish_reason"] = "tool_calls"
        return generation.model_copy(update=update)


def involves_tools(task: GenerationTask) -> bool:
    """Whether the task offers tools, or its chat holds past calls or results."""
    return bool(task.tools) or any(
        isinstance(turn, dict) and (turn["role"] == "tool" or bool(turn.get("tool_calls")))
        for turn in (() if isinstance(task.prompt, str) else task.prompt)
    )


def prepare(task: GenerationTask, tokenizer: Any) -> ToolPlan:
    """Plan a task that `involves_tools`."""
    has_ids = not isinstance(task.prompt, str) and isinstance(task.prompt[0], int)
    if task.raw or has_ids or not getattr(tokenizer, "chat_template", None):
        raise ConfigError(
            "Tools need a chat: use a model with a chat template, and neither raw nor token ids."
        )
    tools = tools_by_name(task.tools or ())
    answer = None if task.json_schema is None else json_schema_of(task.json_schema)
    messages = list(_for_templates(task.messages))
    # A schema on the model's own format would forbid every call.
    if not (tools and answer is not None) and _knows_tools(tokenizer, offered=bool(tools)):
        return _native_plan(tokenizer, messages, tools, answer)

    messages = as_plain_turns(messages, has_tools=bool(tools), is_text=answer is None)
    if not tools:
        return ToolPlan(messages, None, answer)
    if task.prefix:
        raise ConfigError("This model's tool calls are held to a schema, so they take no prefix.")
    messages = _instruct(tokenizer, messages, instructions(tools, answer))
    schema = reply_schema(tools, {"type": "string"} if answer is None else answer)
    return ToolPlan(messages, None, schema, partial(parse_reply, tools, answer is None))


def _native_plan(
    tokenizer: Any, messages: list[Message], tools: Tools, answer: Schema | None
) -> ToolPlan:
    if any(map(_thought_of, messages)):
        messages = _with_thoughts(tokenizer, messages, _PROBE if tools else None)
    # Llama 3 refuses two calls in a turn, and gpt-oss shows only the first.
    has_several = any(len(turn.get("tool_calls", ())) > 1 for turn in messages)
    if has_several and not _shows(tokenizer, _PROBE_CALLS, _PROBE):
        messages = _one_call_a_turn(messages)
    if not tools:
        return ToolPlan(messages, None, answer)
    # OpenAI's form may lack a description. transformers' never does, and templates rely on that.
    shown = [
        {**tool, "function": {"name": name, "description": "", **tool["function"]}}
        for name, tool in tools.items()
    ]
    # A response_template closes what is open at the end, so half a call would pass for a whole one.
    parse_cut = partial(parse_calls, tools=tools)
    return ToolPlan(messages, shown, answer, partial(_parse_native, tokenizer, tools), parse_cut)


def _for_templates(messages: list[Message]) -> Iterator[Message]:
    """OpenAI's messages as templates expect them: text, parsed arguments, named results."""
    names: dict[str, str] = {}
    for turn in messages:
        turn = {key: value for key, value in turn.items() if value is not None}
        turn = with_text_content({"content": "", **turn})
        calls = [_past_call(call) for call in turn.pop("tool_calls", ())]
        if calls:
            turn["tool_calls"] = calls
            names |= {call["id"]: call["function"]["name"] for call in calls}
        if turn["role"] == "tool":
            turn["tool_call_id"] = _short_id(turn.get("tool_call_id"))
            turn.setdefault("name", names.get(turn["tool_call_id"], "the tool"))
        yield turn


def _past_call(call: Any) -> Schema:
    try:
        function = as_call(call["function"]).model_dump(include={"name", "arguments"})
    except (*MALFORMED, KeyError):
        raise ConfigError(
            "A past tool call needs a 'function' with a 'name' and 'arguments' that are "
            f"a JSON object; got {str(call)[:200]}"
        ) from None
    return {"type": "function", "id": _short_id(call.get("id")), "function": function}


def _thought_of(turn: Message) -> str:
    return str(turn.get("reasoning_content") or turn.get("reasoning") or "")


def _with_thoughts(tokenizer: Any, messages: list[Message], tools: Tools | None) -> list[Message]:
    """The chat with the thought of each call in the field from which the template takes it."""

    def shows(fields: Message) -> bool:
        question, turn, result = _probe_chat(_PROBE_CALLS[:1])
        return "probe-thought" in _render(tokenizer, [question, turn | fields, result], tools)

    field = next((name for name in _THOUGHT_FIELDS if shows({name: "probe-thought"})), None)
    if field is None:
        return messages
    takes_both = shows({field: "probe-thought", "content": "."})  # gpt-oss refuses.

    def moved(turn: Message) -> Message:
        if takes_both or not turn["content"]:
            return turn | {field: _thought_of(turn)}
        return turn | {field: f"{_thought_of(turn)}\n\n{turn['content']}", "content": ""}

    return [
        moved(turn) if "tool_calls" in turn and _thought_of(turn) else turn for turn in messages
    ]


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """The same chat, with each call as a turn of its own that its result follows."""
    exchanges: list[list[Message]] = []
    unanswered: list[list[Message]] = []
    for turn in messages:
        if calls := turn.get("tool_calls"):
            speakers = [turn, *[{"role": "assistant", "content": ""}] * (len(calls) - 1)]
            unanswered = [[s | {"tool_calls": [c]}] for s, c in zip(speakers, calls, strict=True)]
            exchanges += unanswered
            continue
        ids = [exchange[0]["tool_calls"][0]["id"] for exchange in unanswered]
        if turn.get("tool_call_id") in ids:
            unanswered.pop(ids.index(turn["tool_call_id"])).append(turn)
        else:
            exchanges.append([turn])
    return [turn for exchange in exchanges for turn in exchange]


def _instruct(tokenizer: Any, messages: list[Message], text: str) -> list[Message]:
    """The chat with `text` in its system turn, or in its first if the template shows none."""
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    system = {"role": "system", "content": text}
    if text in _render(tokenizer, [system, {"role": "user", "content": "."}], None):
        return [system, *messages]
    return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]


def _knows_tools(tokenizer: Any, *, offered: bool) -> bool:
    """Whether the template shows a tool and a result, and writes a call that we can read back."""
    call = _PROBE_CALLS[0]
    chat = _probe_chat([call])
    prompt = _render(tokenizer, chat[:1], _PROBE, add_generation_prompt=True)
    # Hermes and Command R have a second template, without calls, for when no tool is offered.
    if "probe-tool" not in prompt or not _shows(tokenizer, [call], _PROBE if offered else None):
        return False
    written = _render(tokenizer, chat[:2], _PROBE).removeprefix(prompt)
    _, read = _parse_native(tokenizer, _PROBE, written.rpartition("probe-question")[2])
    return read == [call.model_copy(update={"id": None})]


def _shows(tokenizer: Any, calls: list[ToolCall], tools: Tools | None) -> bool:
    """Whether the template shows each of these calls in one turn, and a result."""
    text = _render(tokenizer, _probe_chat(calls), tools)
    return "probe-result" in text and all(call.arguments["key"] in text for call in calls)


def _probe_chat(calls: list[ToolCall]) -> list[Message]:
    question = {"role": "user", "content": "probe-question"}
    results = [{"role": "tool", "content": "probe-result", "tool_call_id": c.id} for c in calls]
    return list(_for_templates([question, assistant_turn("", calls), *results]))


def _render(tokenizer: Any, messages: list[Message], tools: Tools | None, **options: Any) -> str:
    """The rendered chat, or "" if the template refuses it."""
    shown = None if tools is None else list(tools.values())
    try:
        return str(tokenizer.apply_chat_template(messages, tools=shown, tokenize=False, **options))
    except Exception:  # A template can raise anything.
        return ""


def _parse_native(tokenizer: Any, tools: Tools, text: str) -> tuple[str, list[ToolCall]]:
    if getattr(tokenizer, "response_template", None):  # The model's makers say how to parse it.
        with suppress(*MALFORMED, KeyError):
            reply = tokenizer.parse_response(text, prefix="", tools=list(tools.values()))
            if calls := [as_call(call["function"]) for call in reply.get("tool_calls") or ()]:
                return reply.get("content") or "", calls
    return parse_calls(text, tools)


def _short_id(given: object) -> str:
    """A past call's id in the shape of ours. The chat may have begun on another worker."""
    is_ours = isinstance(given, str) and re.fullmatch(r"[0-9A-Za-z]{9}", given)
    return str(given) if is_ours else _call_id(given)


def _call_id(*position: object) -> str:
    """Nine characters, as Mistral's templates demand. A seeded rerun gets the same ones."""
    return hashlib.blake2b(ascii(position).encode()).hexdigest()[:9]
