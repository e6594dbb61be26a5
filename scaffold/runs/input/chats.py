"""A cell as a prompt, which is text or a chat."""

import json
import re
import reprlib
from collections.abc import Callable
from typing import Any

from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.tasks import Message
from scaffold.runs.input.columns import is_among

Prompt = str | list[Message]

_JSON_LIST = re.compile(r"\s*\[\s*[{\]]")
_SHAREGPT_ROLES = {
    "system": "system", "human": "user", "user": "user", "gpt": "assistant",
    "assistant": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant",
}  # fmt: skip


def as_prompt(place: str, name: str, value: Any) -> Prompt:
    is_chat_column = is_among(name, ("messages", "conversations"))
    if isinstance(value, str) and is_chat_column and _JSON_LIST.match(value):
        try:  # A chat in a cell of a table.
            value = json.loads(value)
        except (RecursionError, ValueError) as error:
            raise ConfigError(f"{place}: {name!r} is invalid JSON: {error}.") from None
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise ConfigError(f"{place}: {name!r} is empty or missing. Fill it in, or drop the row.")
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(map(_is_message, value)):
        # Parquet gives every message the fields of all, and templates ask which are present.
        return [{k: v for k, v in m.items() if v is not None or k == "content"} for m in value]
    if is_sharegpt(value):
        turns = value[:-1] if len(value) > 1 and ends_with_reply(value) else value
        return [{"role": _role(turn), "content": turn["value"]} for turn in turns]
    raise ConfigError(
        f"{place}: {name!r} must be text or a list of messages that each have a 'role', "
        f"not {reprlib.repr(value)}."
    )


def is_sharegpt(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_role, value))


def ends_with_reply(value: Any) -> bool:
    """Whether these are ShareGPT turns whose last is the reply that the model is to write anew."""
    return is_sharegpt(value) and _role(value[-1]) == "assistant"


def with_question(prompt: Prompt, change: Callable[[str], str]) -> Prompt:
    """The prompt with a change to its text, which in a chat is the last that the user wrote."""
    if isinstance(prompt, str):
        return change(prompt)
    last = max((at for at, turn in enumerate(prompt) if turn["role"] == "user"), default=None)
    if last is None:
        return prompt
    content = prompt[last].get("content")
    if isinstance(content, str):
        content = change(content)
    elif isinstance(content, list) and (added := change("").strip()):
        content = [*content, {"type": "text", "text": added}]
    else:
        return prompt
    return [*prompt[:last], prompt[last] | {"content": content}, *prompt[last + 1 :]]


def as_text(prompt: Prompt) -> str:
    """The prompt for a person to read."""
    if isinstance(prompt, str):
        return prompt
    return "\n\n".join(f"[{turn['role']}]\n{turn.get('content')}" for turn in prompt)


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str)


def _role(turn: object) -> str | None:
    if isinstance(turn, dict) and isinstance(turn.get("value"), str):
        return _SHAREGPT_ROLES.get(str(turn.get("from")))
    return None
