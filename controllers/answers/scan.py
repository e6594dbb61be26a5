"""The limits and the few patterns that all steps of reading share."""

import re
from collections import deque
from typing import Literal

Form = Literal["exact", "field", "sure", "loose"]
"""How a reply sets off its answer.

An "exact" text, such as a box's, is the answer. A "field", such as a tag's, holds the answer and
perhaps words about it. A "sure" text opens with the answer, and runs on. A "loose" text, such as
follows a bare "Answer:", may open with the working instead.
"""

WINDOW = 400  # The most characters of a statement or a sentence that are read.
TRIES = 16  # How many of the last marks of one kind are looked at.

# A closing `$` follows no space or operator and starts no amount: `$5 + $6` holds two prices.
MATH = re.compile(
    r"\$\$(.+?)\$\$|\\\((.+?)\\\)|\\\[(.+?)\\\]"
    r"|(?<!\\)\$((?:\\.|[^$\n\\])+)(?<![\s=+*/(-])\$(?![\d<])",
    re.DOTALL,
)
# A sign of prose: three letters that are no command or function, or a character of CJK.
WORD = re.compile(
    r"(?<![\\a-zA-Z{])(?!sqrt|sin|cos|tan|log|and)[a-zA-Z]{3}|[\u0400-\u1dff\u3040-\ud7af]"
)
# A reply that declines to answer, or finds fault with the question.
DECLINING = re.compile(
    r"I (?:do not|don't) know|I(?:'m| am) not sure|no idea|the question (?:is flawed|has an error)"
    r"|没有正确答案|题目.{0,6}(?:有误|错误)",
    re.IGNORECASE,
)

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han.
_UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# The vowel signs of Indic scripts are part of a word, but `\w` does not match them.
_ONE_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[\u0900-\u0963\u0970-\u0dff])+")
_EMPHASIS = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(])|__|`")  # `2**3` is a power
_CALCULATOR = re.compile(r"<<[^<>=\n]{1,99}=[^<>=\n]{1,40}>>")
# Full-width letters, digits and signs, but not the comma, which never stands inside a number.
_NARROW = {code: code - 0xFEE0 for code in range(0xFF05, 0xFF5B) if code != 0xFF0C}


def plain(text: str) -> str:
    """The text without Markdown's emphasis, and without GSM8K's notes for a calculator."""
    text = _CALCULATOR.sub("", _EMPHASIS.sub("", text))
    return text.replace("\r", "").replace("{,}", ",")


def narrow(text: str) -> str:
    """The text with ASCII in place of full-width characters. No position moves."""
    return text.translate(_NARROW)


def words(text: str) -> list[str]:
    """The words of a text. In a script without spaces, each character is one."""
    return _ONE_WORD.findall(text)


def last(pattern: re.Pattern[str], text: str, count: int = TRIES) -> list[re.Match[str]]:
    """The last matches, latest first."""
    return list(reversed(deque(pattern.finditer(text), maxlen=count)))


def inside(math: re.Match[str]) -> str:
    """A formula without its delimiters."""
    return "".join(math.groups("")).strip().rstrip(".,")
