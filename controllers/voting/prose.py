"""Tell a reply that comes to an answer from prose that happens to end on a number or a name."""

import re
from collections.abc import Sequence
from typing import Literal

from scaffold import ScaffoldingOutput
from scaffold.controllers.answers.extract import extract_answer, last_statement, without_thoughts
from scaffold.controllers.answers.prose import GIVING_UP
from scaffold.controllers.answers.scan import WINDOW, words
from scaffold.controllers.answers.values import NUMBER
from scaffold.controllers.base.method import is_whole

Basis = Literal["stated", "result", "prose"]

_FEWEST_WORDS = 5  # A shorter reply with no answer is a shrug.
_MOST_WORDS = 12  # A reply of one sentence that is no longer than this has nothing but its answer.
_SENTENCE_BREAK = re.compile(r"[.!?]\s+\w|[。\uff01\uff1f\n]\s*\w")
_CALCULATION = re.compile(r"=[ $(-]{0,4}[\d\\]|\d ?[=+\u00d7\u00f7]|\d \* \d|\\(?:frac|sqrt|times)")
_CONCLUDING = re.compile(
    r"(?:\b(?:So|Thus|Therefore|Hence|In total|Altogether|That means|This means)\b|所以|因此)"
    r"[^.\n。]{0,200}\d"
)
_AMOUNT = re.compile(
    r"\d+|\b(?:two|three|four|five|six|seven|eight|nine|ten|twelve|twenty|dozen|half|twice)\b",
    re.IGNORECASE,
)
_ASKING = re.compile(
    r"\bhow (?:many|much)\b|\b(?:how (?:long|old|far|fast|tall|high|big)"
    r"|what(?:'s| is| was| will| would| percent\w*| fraction| time))\b(?:[^.?\n]|\.\d){0,200}\?"
    r"|(?:^|[.,:?]\s+)(?:calculate|compute|determine|evaluate|find|simplify|solve)\b|多少",
    re.IGNORECASE | re.MULTILINE,
)


def is_prose(samples: Sequence[ScaffoldingOutput], question: str, unseen: int = 0) -> bool:
    """Whether no sample states a final answer, and more of them are prose than come to one.

    The `unseen` samples, which are still to come, count as prose.
    """
    is_problem = _is_problem(question)
    bases: list[Basis | None] = []
    for sample in samples:
        bases.append(_basis(sample, is_problem))
        if bases[-1] == "stated":
            return False
    return bases.count("prose") + unseen > bases.count("result")


def _is_problem(question: str) -> bool:
    """Whether the question gives numbers and asks for a result, as a word problem does."""
    question = question[-4 * WINDOW :]
    return len(_AMOUNT.findall(question)) > 1 and _ASKING.search(question) is not None


def _basis(sample: ScaffoldingOutput, is_problem: bool) -> Basis | None:
    """What a sample's answer rests on. None for one that gives up, says nothing or was cut.

    It is "stated" if the reply sets it off, as in a box, or a controller set it. It is a "result"
    if the reply is brief or works towards it. Any other reply is "prose", with or without one.
    In the reply to a problem, each counts one step higher, since a number is no accident there.
    """
    text, answer = sample.text, sample.answer
    if not is_whole(sample):
        return None if answer is None else "stated"
    reply = without_thoughts(text).strip()
    length = len(words(reply[:WINDOW]))
    if answer is None:
        return None if length < _FEWEST_WORDS or GIVING_UP.search(reply[-WINDOW:]) else "prose"
    is_set_off = NUMBER.fullmatch(reply.rstrip(".")) or last_statement(f"{text}\n")
    if is_set_off or not isinstance(answer, str) or answer != extract_answer(text):
        return "stated"
    # Code is full of sums, and none is its answer. A sentence without spaces reads as a lone word.
    if "```" in reply or (answer.isalpha() and len(words(answer)) >= _FEWEST_WORDS):
        return "prose"
    is_brief = length <= _MOST_WORDS and not _SENTENCE_BREAK.search(reply)
    is_worked = _CALCULATION.search(reply) or _CONCLUDING.search(reply[-WINDOW:])
    if is_brief or is_worked:
        return "stated" if is_problem else "result"
    return "result" if is_problem else "prose"
