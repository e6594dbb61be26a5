"""Tools for a model whose chat template has none.

The tools are described in the prompt, and the reply is held to a JSON schema, since such models
rarely write a well-formed call unaided. The reply is one call, or an object around the answer.
"""

import json
import re
from typing import Any

from scaffold.core.contracts.results import ToolCall
from scaffold.core.contracts.tasks import Message
from scaffold.core.contracts.tools import Schema, to_json
from scaffold.workers.tool_calls.tool_formats import MALFORMED, Tools, parse_calls

_INSTRUCTIONS = """You can call these tools:
{tools}

Reply with one JSON object. To call a tool, write {{"name": <tool>, "arguments": {{...}}}}. \
When you know the answer, write {{"answer": <{answer}>}}."""

_ANSWER = re.compile(r'\s*\{\s*"answer"\s*:\s*')
_WHOLE_CHARACTERS = re.compile(r'"(?:[^"\\]|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])*')


def instructions(tools: Tools, answer: Schema | None) -> str:
    """What the model is told. `answer` is the schema of its answer, or None for text."""
    return _INSTRUCTIONS.format(
        tools="\n".join(to_json(tool["function"]) for tool in tools.values()),
        answer="text" if answer is None else f"a value with the schema {to_json(answer)}",
    )


def as_plain_turns(messages: list[Message], *, has_tools: bool, is_text: bool) -> list[Message]:
    """Past calls and results as text.

    A small model copies its past turns. So where it has no tools, a call is shown with its result
    and not as a turn of its own.
    """
    turns: list[Message] = []
    unanswered: list[Schema] = []
    for turn in messages:
        role, content = turn["role"], turn["content"]
        if role == "tool":
            ids, own = [call["id"] for call in unanswered], turn["tool_call_id"]
            label = _label(unanswered.pop(ids.index(own))) if own in ids else turn["name"]
            role, content = "user", f"Result of {label}: {content}"
        elif "tool_calls" in turn and has_tools:
            lines = [content, *(to_json(call["function"]) for call in turn["tool_calls"])]
            content = "\n".join(filter(None, lines))
        elif "tool_calls" in turn:
            unanswered = list(turn["tool_calls"])
            if not content:
                continue
        elif role == "assistant" and has_tools and is_text:
            content = to_json({"answer": content})
        if turns and turns[-1]["role"] == role:  # Some templates insist that roles alternate.
            content = f"{turns.pop()['content']}\n{content}"
        turns.append({"role": role, "content": content})
    return turns


def _label(call: Schema) -> str:
    function = call["function"]
    given = ", ".join(f"{key}={to_json(value)}" for key, value in function["arguments"].items())
    return f"{function['name']}({given})"


def reply_schema(tools: Tools, answer: Schema | None) -> Schema:
    """One call of any tool or, unless that is None, an `answer`."""
    replies: list[Schema] = [
        {"name": {"const": name}, "arguments": {"type": "object", **tool["function"]["parameters"]}}
        for name, tool in tools.items()
    ]
    if answer is not None:
        replies.append({"answer": answer})
    return {
        "anyOf": [
            {
                "type": "object",
                "properties": {
                    key: _move(schema, f"#/anyOf/{index}/properties/{key}")
                    for key, schema in fields.items()
                },
                "required": list(fields),
                "additionalProperties": False,
            }
            for index, fields in enumerate(replies)
        ]
    }


def _move(schema: Any, root: str) -> Any:
    """The schema with its references rewritten for its new place inside another."""
    if isinstance(schema, list):
        return [_move(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _move(value, root) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = root + target[1:]
    return moved


def parse_reply(tools: Tools, is_text: bool, reply: str) -> tuple[str, list[ToolCall]]:
    """The bare answer, or the call."""
    opening = _ANSWER.match(reply)
    if opening is None:
        return parse_calls(reply, tools)
    answer = reply[opening.end() :]
    if is_text:  # The string may have been cut anywhere, even within an escape.
        string = _WHOLE_CHARACTERS.match(answer)
        text = json.loads(f'{string.group()}"', strict=False) if string else ""
        return text.encode(errors="ignore").decode(), []
    try:
        return answer[: json.JSONDecoder().raw_decode(answer)[1]], []
    except MALFORMED:
        return answer, []
