"""Prompts that quote the user's prompt and a model's response."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from scaffold import ConfigError, GenerationTask
from scaffold.core.contracts.tasks import Message

Part = dict[str, Any]


def fill(template: str, **values: str) -> str:
    """Put each value at its `{name}`. Other braces, such as LaTeX's or JSON's, stay as they are."""
    return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), template)


def check_template(name: str, template: object, placeholder: str) -> None:
    if not isinstance(template, str) or f"{{{placeholder}}}" not in template:
        raise ConfigError(f"{name} must be text with {{{placeholder}}} in it.")


def quote(template: str, prompt: Any, /, **values: str) -> str | list[Message]:
    """A new prompt: the template, with the user's prompt at `{prompt}` and the other values filled.

    A chat of several turns is quoted as a transcript. The result is text, unless the quotation has
    an image or other media. Then it is one user's turn, with each medium where it stood.
    """
    quotation = list(_transcript(prompt))
    first, *others = (fill(piece, **values) for piece in template.split("{prompt}"))
    pieces: list[str | Part] = [first]
    for text in others:
        pieces += [*quotation, text]
    if all(isinstance(piece, str) for piece in pieces):
        return "".join(map(str, pieces))
    parts: list[Any] = []
    for is_text, run in groupby(filter(None, pieces), lambda piece: isinstance(piece, str)):
        group = list(run)
        parts += [{"type": "text", "text": "".join(map(str, group))}] if is_text else group
    return [{"role": "user", "content": parts}]


def _transcript(prompt: Any) -> Iterator[str | Part]:
    chat = GenerationTask(prompt=prompt).messages
    for index, turn in enumerate(chat):
        if len(chat) > 1:
            yield "\n\n" * (index > 0) + f"{turn['role']}: "
        content = turn.get("content") or ""
        for part in [content] if isinstance(content, str) else content:
            if isinstance(part, str) or "text" in part:
                yield part if isinstance(part, str) else part["text"]
            elif turn["role"] != "assistant":  # There, other parts are thoughts or refusals.
                yield part
