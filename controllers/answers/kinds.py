"""The kinds of answer, and which of them a right answer belongs to."""

import json
import re
import reprlib
from collections.abc import Sequence
from typing import Literal, get_args

from scaffold.controllers.answers.notation import read_number, tidy
from scaffold.core.base.errors import ConfigError

Kind = Literal["choice", "number", "formula", "text", "json"]

_LETTER = re.compile(r"[A-J]|\([A-Z]\)")
_WORD = re.compile(r"(?<![\\{a-zA-Z])(?!sqrt|sin|cos|tan|log)[^\W\d_]{3}")
_MATHEMATICS = re.compile(r"[\d\\^=<>+]")


def kind_of(right_answer: object) -> Kind:
    """The kind to ask `extract_answer` for, when replies are graded against this answer."""
    text = str(right_answer).strip()
    if isinstance(right_answer, dict | list) or _is_json(text):
        return "json"
    if _LETTER.fullmatch(text):
        return "choice"
    if read_number(text := tidy(text)) is not None:
        return "number"
    return "formula" if _MATHEMATICS.search(text) and not _WORD.search(text) else "text"


def check_hint(kind: object, choices: object) -> None:
    if kind is not None and kind not in get_args(Kind):
        raise ConfigError(f"kind must be one of {get_args(Kind)} or None, not {kind!r}.")
    if choices is None:
        return
    if kind not in (None, "choice"):
        raise ConfigError(f"With choices the answer is a letter, so leave out kind={kind!r}.")
    is_list = isinstance(choices, Sequence) and not isinstance(choices, str)
    if not (isinstance(choices, Sequence) and is_list and 1 <= len(choices) <= 26):
        raise ConfigError(
            f"choices must be a list of the texts of 1 to 26 options, not {reprlib.repr(choices)}."
        )


def _is_json(text: str) -> bool:
    """`[1, 2]` is not, since it may be an interval."""
    try:
        return text.startswith(("{", "[")) and '"' in text and json.loads(text) is not None
    except (ValueError, RecursionError):
        return False
