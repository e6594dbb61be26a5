"""Prompts that quote the user's prompt and a model's response."""

import re
from typing import Any

from scaffold import ConfigError, GenerationTask


def fill(template: str, **values: str) -> str:
    """Put each value at its `{name}`. Other braces, such as LaTeX's or JSON's, stay as they are."""
    return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), template)


def check_template(name: str, template: object, placeholder: str) -> None:
    if not isinstance(template, str) or f"{{{placeholder}}}" not in template:
        raise ConfigError(f"{name} must be text with {{{placeholder}}} in it.")


def as_text(prompt: Any) -> str:
    """A prompt as it can be quoted. A chat of several turns becomes a transcript."""
    chat = GenerationTask(prompt=prompt).messages
    if len(chat) == 1:
        return _content(chat[0])
    return "\n\n".join(f"{message['role']}: {_content(message)}" for message in chat)


def _content(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)
