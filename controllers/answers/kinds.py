"""The kinds of answer, and which of them a right answer belongs to."""

import re
import reprlib
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self, get_args

from scaffold.controllers.answers.notation import read_json, read_number, tidy
from scaffold.controllers.answers.scan import WORD
from scaffold.core.base.errors import ConfigError

Kind = Literal["choice", "number", "formula", "text", "json"]

_LETTER = re.compile(r"[A-J]|\([A-Z]\)")
_MATHEMATICS = re.compile(r"[\d\\^=<>+]")


class Wanted(NamedTuple):
    """What the caller knows of the answer."""

    kind: Kind | None = None
    choices: tuple[str, ...] = ()

    @classmethod
    def checked(cls, kind: Kind | None, choices: Sequence[str] | None) -> Self:
        if kind is not None and kind not in get_args(Kind):
            raise ConfigError(f"kind must be one of {get_args(Kind)} or None, not {kind!r}.")
        if choices is None:
            return cls(kind)
        if kind not in (None, "choice"):
            raise ConfigError(f"With choices the answer is a letter, so leave out kind={kind!r}.")
        if isinstance(choices, str) or not isinstance(choices, Sequence) or len(choices) > 26:
            raise ConfigError(
                "choices must be a list of the texts of up to 26 options, "
                f"not {reprlib.repr(choices)}."
            )
        return cls("choice", tuple(map(str, choices)))

    def allows(self, kind: Kind) -> bool:
        return self.kind in (None, kind)


def kind_of(right_answer: object) -> Kind:
    """The kind to ask `extract_answer` for, when replies are graded against this answer."""
    text = str(right_answer).strip()
    if isinstance(right_answer, dict | list) or read_json(text) is not None:
        return "json"
    if _LETTER.fullmatch(text):
        return "choice"
    if read_number(text := tidy(text)) is not None:
        return "number"
    return "formula" if _MATHEMATICS.search(text) and not WORD.search(text) else "text"
