"""Answers that are one of several lettered options."""

import functools
import re
from collections.abc import Hashable
from string import ascii_uppercase

from scaffold.controllers.answers.kinds import Wanted
from scaffold.controllers.answers.notation import read_number, split_units
from scaffold.controllers.answers.scan import WINDOW, Form
from scaffold.controllers.answers.units import units_clash

_END = r"(?![A-Za-z\d])"
PICK = re.compile(
    r"(?:\b(?i:(?:correct|best|right) (?:option|choice|one)(?: is|:)"
    r"|I(?: would| will|'d|'ll)? (?:choose|pick|select|go with))(?i: option| choice)?:? {1,2}"
    rf"|(?<![不能])(?:选择?|正确的?选项[是为]):? ?)\(?([A-J]){_END}"
    r"|(?:\b(?i:option|choice) \(?|\()([A-J])\)? is (?:the )?(?:correct|right|best|answer)"
)
OPTION_LINE = re.compile(
    r"^(?:\(([A-J])\)|([A-J])(?:[.)](?!\S)|$)|\A\(?([a-j])[.)](?: |\Z)(?=.*\Z))", re.MULTILINE
)

_STYLE = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm|sf)|mbox)\b|\\[ ,;:!()]|[{}$~\"'\[\]]")
_SEVERAL = re.compile(
    rf"\(?[A-Z]\)?(?:(?: ?[,、&/和或] ?|,? (?:and|or) )\(?[A-Z]\)?{_END}(?! [a-z]))+"
)
_ENCLOSED = re.compile(r"\(([A-Za-z])(?:\)(?! ?[+*/^(]|-| - [a-z\d]\b)|$)|([a-z])\)")
# `A` and `I` are also words, and any letter may be a variable or open a name such as `B. Smith`.
_BARE = re.compile(
    r"([A-Z])(?:[.):](?![A-Za-z]\.)|,? ?(?:[\n<\u3001-\ud7af\uff0c]|$)"
    r"|,? (?:because|since|which|as)\b|(?<![AI]),? [a-z(]|, [A-Z] [a-z]"
    r"| [-\u2013\u2014] [A-Za-z]{3})"
)
_BOXED = re.compile(r"([A-Z])(?:$|[.):](?: |$))")
_MENTION = re.compile(rf"(?<![\w)])\(([A-Z])\)|(?:\b(?i:option|choice) |选项)([A-Z]){_END}")
_LISTED = re.compile(r"(?:^[ *-]{0,4}\(?|(?<=\s)\()([A-Z])[.):][ \t]+", re.MULTILINE)


def read_letter(said: str, form: Form, wanted: Wanted) -> str | None:
    """The letter that a statement opens with. A reply that names several has them all."""
    text = _STYLE.sub("", said[:WINDOW]).strip(" *")
    if several := _SEVERAL.match(text):
        letters = re.findall("[A-Z]", several[0])
    elif match := _ENCLOSED.match(text) or (_BOXED if form == "exact" else _BARE).match(text):
        letters = ["".join(match.groups("")).upper()]
    elif wanted.kind == "choice" and re.fullmatch(r"[a-z]\.?", text):
        letters = [text[0].upper()]
    else:
        return None
    is_known = set(letters) <= set(ascii_uppercase[: len(wanted.choices) or 10])
    return ", ".join(sorted(set(letters))) if is_known else None


def letter_of(answer: str, choices: tuple[str, ...]) -> str | None:
    """The letter of the one option that has this text or value."""
    value, units = _meaning(answer[:WINDOW])
    meanings = [_meaning(choice[:WINDOW]) for choice in choices]
    letters = [
        letter
        for letter, (other, other_units) in zip(ascii_uppercase, meanings, strict=False)
        if other == value and not units_clash(units, other_units)
    ]
    return letters[0] if len(letters) == 1 else None


def mentioned(sentence: str, choices: tuple[str, ...]) -> str | None:
    """The letter of the one option that a sentence names, by its letter or else by its text."""
    known = set(ascii_uppercase[: len(choices) or 10])
    letters = {"".join(groups) for groups in _MENTION.findall(sentence)} & known
    if not letters:
        texts = {
            text: letter
            for letter, choice in zip(ascii_uppercase, choices, strict=False)
            if (text := choice.strip(" .").casefold()) and _holds(sentence.casefold(), text)
        }
        # "Tin oxide" does not name the option "tin" as well.
        letters = {texts[text] for text in texts if sum(text in other for other in texts) == 1}
    return letters.pop() if len(letters) == 1 else None


def options_in(question: str) -> tuple[str, ...]:
    """The texts of the last list of options in a question, or nothing."""
    question = question[-20 * WINDOW :]
    marks: list[re.Match[str]] = []
    for mark in _LISTED.finditer(question):
        if mark[1] == "A":
            marks = [mark]
        elif marks and ord(mark[1]) == ord(marks[-1][1]) + 1:
            marks.append(mark)
    if len(marks) < 2:
        return ()
    ends = [mark.start() for mark in marks[1:]] + [len(question)]
    texts = (question[mark.end() : end] for mark, end in zip(marks, ends, strict=True))
    return tuple(text.partition("\n")[0].strip(" ,;") for text in texts)


def _holds(sentence: str, text: str) -> bool:
    """Whether the text stands there whole: `5` is not in `15` or `5.5`, nor `tin` in `tiny`."""
    whole = rf"(?<![a-z\d-])(?<!\d[.,/]){re.escape(text)}(?![a-z\d]|[.,/]\d)"
    return text in sentence and re.search(whole, sentence) is not None


@functools.lru_cache(maxsize=1024)
def _meaning(text: str) -> tuple[Hashable, str]:
    text, units = split_units(text)
    number = read_number(text)
    words = re.sub(r"^(?:the|an?) |[ {}]", "", text.casefold())
    return words if number is None else number, units
