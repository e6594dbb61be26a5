"""Keeps a message's text from being read as the marks that structure a chat.

A chat template gives one string, in which a tokenizer cannot tell the template's `<|im_end|>` from
one that a question quotes. So each quoted mark gets a flag before the template runs. The flags are
taken out again before the string is tokenised, and the tokens that stood at a flag are then spelled
with ordinary ones. A chat that quotes no mark has no flag, and gets the tokenizer's own ids.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.tasks import Message
from scaffold.core.contracts.thoughts import MISTRAL, THINK, THOUGHT_MARKS

# Unicode reserves these code points for a program's own use. They follow a mark's first character.
_FLAG = "\ufdd0\ufdef\ufdd7"

# These open no turn, and templates and system prompts rely on them.
_THOUGHTS = {*THINK.all, *MISTRAL.all}
_ALL_THOUGHTS = {mark for marks in THOUGHT_MARKS for mark in marks.all}
# gpt-oss writes these within its own answer, although its template uses them between turns too.
_CHANNELS = {"<|channel|>", "<|message|>"}


@dataclass(frozen=True)
class Encoded:
    """`inputs` are the tokenizer's: `input_ids`, and whatever else it gives for each token."""

    inputs: dict[str, list[int]]
    _encoding: Any
    _ends: list[int]  # Of each of the tokenizer's own tokens, among the spelled-out ones.

    def token_at(self, character: int) -> int | None:
        """The token that holds this character of the unflagged text, unless it was cut away."""
        token = self._encoding.char_to_token(character)
        return None if token is None else self._ends[token] - 1


class Marks:
    """`more` are marks that the tokenizer may not list, such as a reward model's step separator."""

    def __init__(self, tokenizer: Any, more: Iterable[str] = ()) -> None:
        self._tokenizer = tokenizer
        added = list(tokenizer.added_tokens_decoder.values())
        special = {str(token) for token in added if token.special}
        # Some vocabularies add plain words and runs of spaces, which mark nothing.
        tags = special | {str(t) for t in added if re.search(r"[^\w\s▁]", str(t))}
        # DeepSeek's `<User>` mark and Qwen's `</tool_response>` are not listed as special.
        between_turns, template = sample_chat(tokenizer), str(tokenizer.chat_template)
        turns = {mark for mark in tags if mark in between_turns or mark == tokenizer.eos_token}
        in_messages = special | turns | set(more)
        in_results = in_messages | {mark for mark in tags if mark in template}

        self._marks = {mark.strip() for mark in in_results}
        self._in_messages = _any_of(in_messages - _THOUGHTS)
        self._openers = {ord(mark.strip()[0]): "_" for mark in in_messages if mark.strip()}
        self._in_results = _any_of(in_results - _THOUGHTS)
        self._in_answers = _any_of(turns | _ALL_THOUGHTS)

    def flag_chat(self, chat: Iterable[Message]) -> list[Message]:
        """Content parts are joined first, or a mark could be split between two of them."""
        return [
            _flagged(turn, self._in_results if turn["role"] == "tool" else self._in_messages)
            for turn in map(with_text_content, chat)
        ]

    def render(self, template: Callable[[list[Message]], Any], chat: list[Message]) -> str:
        """Run a template on a flagged chat. Refuse one that it edits into a mark.

        Some templates cut words out of a message, which can join the two halves of a mark.
        """
        text = str(template(chat))
        masked = [
            {**turn, "content": content.translate(self._openers)}
            if (content := turn.get("content"))
            else turn
            for turn in chat
        ]
        marks = self._in_messages.findall
        meant = sum(len(marks(turn.get("content") or "")) for turn in chat)  # Step separators.
        if masked != chat and len(marks(text)) > meant + len(marks(str(template(masked)))):
            raise ConfigError(
                "The chat template would turn a message's text into one of the model's special "
                "tokens. Remove that text, or send a raw prompt."
            )
        return text

    def flag(self, value: Any) -> Any:
        """A copy of a text, or of lists and mappings of texts, with every mark flagged."""
        return _flagged(value, self._in_messages)

    def flag_answer(self, text: str) -> str:
        """For the start of an answer, which keeps the marks of its thoughts and tool calls."""
        kept = _ALL_THOUGHTS | _CHANNELS
        text = _without_flags(text)
        return self._in_answers.sub(lambda m: m[0] if m[0] in kept else _with_flag(m), text)

    def encode(self, *parts: str, **options: Any) -> Encoded:
        """Tokenise one text or a pair, with the tokenizer's `options`."""
        texts = [unflagged(part) for part in parts]
        encoding = self._tokenizer(*texts, verbose=False, **options)
        pieces = [[token] for token in encoding["input_ids"]]
        for index, (part, text) in enumerate(zip(parts, texts, strict=True)):
            for flag in accumulate(map(len, part.split(_FLAG)[:-1])):
                if not self._tokenizer.is_fast:
                    raise ConfigError(
                        "A message holds one of the model's special tokens, and only a fast "
                        "tokenizer can keep that as text. Pass one, or remove the token."
                    )
                token = encoding.char_to_token(0, max(0, flag - 1), index)
                if token is not None:
                    quoted = text[slice(*encoding.token_to_chars(token))]
                    if quoted.strip() in self._marks:
                        pieces[token] = self._spell(quoted)
        inputs = {
            name: [value for value, piece in zip(values, pieces, strict=True) for _ in piece]
            for name, values in encoding.items()
        }
        inputs["input_ids"] = [token for piece in pieces for token in piece]
        return Encoded(inputs, encoding, list(accumulate(map(len, pieces))))

    def _spell(self, text: str) -> list[int]:
        """Ordinary tokens for a text that holds marks: no piece has a whole one."""
        if (mark := self._in_results.search(text)) and len(mark[0]) > 1:
            cut = mark.start() + 1
            return self._spell(text[:cut]) + self._spell(text[cut:])
        # On its own, a text may be given a leading space that it does not have.
        before, joined, alone = (
            self._tokenizer.encode(each, add_special_tokens=False)
            for each in ("\n", f"\n{text}", text)
        )
        ids: list[int] = joined[len(before) :] if joined[: len(before)] == before else alone
        return ids


def with_text_content(turn: Message) -> Message:
    """The message with OpenAI's content parts as one text."""
    parts = turn.get("content")
    if parts is None or isinstance(parts, str):
        return turn
    texts = []
    for part in parts if isinstance(parts, list | tuple) else [parts]:
        text = part.get("text") if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise ConfigError(
                f"A local model takes text only, and a message holds content of type {kind!r}."
            )
        texts.append(text)
    return {**turn, "content": "".join(texts)}


def unflagged(text: str) -> str:
    return text.replace(_FLAG, "")


def _flagged(value: Any, marks: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return marks.sub(_with_flag, _without_flags(value))
    if isinstance(value, Mapping):
        return {_flagged(key, marks): _flagged(item, marks) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_flagged(item, marks) for item in value]
    return value


def _without_flags(text: str) -> str:
    """A flag of the user's own could point at one of the template's marks."""
    return text.replace(_FLAG[0], "") if _FLAG in text else text


def _with_flag(mark: re.Match[str]) -> str:
    return mark[0][0] + _FLAG + mark[0][1:]


def _any_of(marks: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, map(str.strip, marks)), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def sample_chat(tokenizer: Any, **options: Any) -> str:
    """All that the template puts around turns, if there is one."""
    for roles in (("system", "user", "assistant", "user"), ("user", "assistant", "user")):
        chat = [{"role": role, "content": "a"} for role in roles]
        with suppress(Exception):  # A template can raise anything, as for a system turn.
            return str(
                tokenizer.apply_chat_template(
                    chat, **{**options, "tokenize": False, "add_generation_prompt": True}
                )
            )
    return ""
