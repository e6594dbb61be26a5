"""Keeps the text of a chat from becoming the model's special tokens. No I/O happens here.

A self-hosted server renders a chat to one string and then finds the special tokens in it, so a
message that spells out `<|im_end|>` would end its own turn. A chat route takes no token ids. So
such a mark gets an invisible character after its first, and the tokenizer reads it as plain text.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from scaffold.core.contracts.tasks import Message
from scaffold.core.contracts.thoughts import HARMONY, THOUGHT_MARKS

BREAK = "\N{ZERO WIDTH SPACE}"

IsSpecial = Callable[[str], bool]

_FAMILIES = (
    # ChatML, Llama 3 and 4, Phi, GLM, gpt-oss, Granite, Command R and DeepSeek; then Gemma 4.
    r"<[|\uff5c][^\s<>]{1,60}[|\uff5c]>",
    r"<\|\w{2,40}>|<\w{2,40}\|>",
    # Llama 2 and Mistral.
    r"</?s>|<</?SYS>>",
    r"\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_(?:CALLS|RESULTS|CONTENT)|THINK)\]",
    # Gemma, Command R, Nemotron and Seed.
    r"<(?:[be]os|(?:start|end)_of_\w{1,20}|[BE]OS_TOKEN|extra_id_\d+|SPECIAL_\d+|seed:[be]os)>",
    # GLM, BERT, EXAONE and MiniMax.
    r"<[se]op>|\[(?:[gs]MASK|CLS|SEP)\]|\[\|\w{2,40}\|\]|\]~!?b[\[\]]|\[e~\[",
    r"</?tool_response>",
)
_KNOWN = re.compile("|".join(_FAMILIES))
# Another family's marks look like the last two. No HTML tag has an underscore.
_SUSPECT = re.compile("|".join([*_FAMILIES, r"</?\w{0,30}[_:]\w{1,30}>", r"\[/?[A-Z_]{3,40}\]"]))
_LONGEST = 66
# Tokenizers hold these as ordinary tokens, and prompts quote them to ask for a format.
_ORDINARY = re.compile(r"</?(?:tool_call|tool_response|arg_key|arg_value)>")
# What a model writes within its own turn: the marks of its thoughts, its answer and its calls.
_OWN = re.compile(
    r'think|thought|tool.?(?:call|sep)|\bpython_|\|"\|'
    r"|\b(?:channel|message|constrain|call|call_id|args)\b"
    r"|\b(?:start|end)_(?:response|action|text)\b|(?:begin|end)_of_(?:solution|box)",
    re.IGNORECASE,
)
# gpt-oss passes from its thought to its answer or its call by starting another message.
_NEXT_CHANNEL = re.compile(r"(?:<\|end\|>)?<\|start\|>assistant(?=<\|channel\|>| to=|\Z)")
# Only whole, since some families make their turns of the same tags.
_THOUGHT_MARK = re.compile(
    "|".join(
        re.escape(mark)
        for marks in THOUGHT_MARKS
        if marks is not HARMONY
        for mark in (marks.opening, marks.closing, *marks.headers)
    )
)
_MEDIA = ("image_url", "input_audio", "video_url", "audio_url", "file")


def is_known(mark: str) -> bool:
    """Whether some family of models has this special token."""
    return bool(_KNOWN.fullmatch(mark))


def break_chat(chat: list[Message], is_special: IsSpecial) -> list[Message]:
    return [break_marks(message, is_special, str(message["role"])) for message in chat]


def break_marks(value: Any, is_special: IsSpecial, role: str) -> Any:
    """A text or a JSON value, with the marks broken that `role` may not write."""
    if isinstance(value, str):
        return BREAK.join(split_marks(value, is_special, role))
    if isinstance(value, list | tuple):
        return [break_marks(item, is_special, role) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        break_marks(name, is_special, role): _break_field(name, item, is_special, role)
        for name, item in value.items()
    }


def split_marks(text: str, is_special: IsSpecial, role: str, following: str = "") -> list[str]:
    """The text, cut within each such mark. A mark may end in the `following` text."""
    whole = text.rstrip() + following if following else text
    cuts = [at + 1 for at in _marks(whole, is_special, role) if at < len(text.rstrip())]
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def _marks(text: str, is_special: IsSpecial, role: str) -> Iterator[int]:
    position = 0
    while match := _SUSPECT.search(text, position):
        mark, position = match.group(), match.start() + 1  # One mark may hold another.
        if role == "assistant":
            passage = _NEXT_CHANNEL.match(text, match.start())
            if passage and is_special("<|start|>"):
                position = passage.end()
                continue
            if passage := _THOUGHT_MARK.match(text, match.start()):
                position = passage.end()
                continue
            if _OWN.search(mark):
                continue
        # A tool's result stands between such marks, so there they would end it.
        if (role == "tool" or not _ORDINARY.fullmatch(mark)) and is_special(mark):
            yield match.start()


def _break_field(name: str, value: Any, is_special: IsSpecial, role: str) -> Any:
    if name in _MEDIA and role == "user":
        return value
    if name == "content" and isinstance(value, list):
        value = _break_across_parts(value, is_special, role)
    if name == "arguments" and isinstance(value, str):
        # The server decodes them for the template, and an escape could hide a mark until then.
        with suppress(ValueError):
            given = json.loads(value)
            broken = break_marks(given, is_special, role)
            return value if broken == given else json.dumps(broken, ensure_ascii=False)
    return break_marks(value, is_special, role)


def _break_across_parts(parts: list[Any], is_special: IsSpecial, role: str) -> list[Any]:
    """A template may trim the parts of a content and join them, which completes a divided mark."""
    broken, following = [], ""
    for part in reversed(parts):
        if isinstance(part, dict) and isinstance(text := part.get("text"), str):
            part = part | {"text": BREAK.join(split_marks(text, is_special, role, following))}
            following = (text.strip() + following)[:_LONGEST]
        broken.append(part)
    return broken[::-1]
