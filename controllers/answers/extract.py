"""Find the final answer in a model's text.

Reading has three steps. `statements.py` finds the places where a reply states its answer, such as a
box. `values.py` reads what stands there as the kind of answer that is wanted. If the reply states
nothing, and was not cut, `prose.py` reads its closing sentences.

All of it runs on the event loop, so it has to take linear time on any text. Patterns that scan the
whole text cannot fail after a long run that they would then enter again; all others see a window.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from scaffold.controllers.answers.kinds import Kind, Wanted
from scaffold.controllers.answers.notation import split_units
from scaffold.controllers.answers.prose import conclusion
from scaffold.controllers.answers.scan import DECLINING, TRIES, WINDOW, last, plain
from scaffold.controllers.answers.statements import hashes, statements
from scaffold.controllers.answers.values import NUMBER, Amount, read_value
from scaffold.core.contracts.results import Generation

_ANYTHING = Wanted()
_THOUGHT_END = re.compile(r"</think(?:ing)?>|\[/THINK\]")
_THOUGHT_START = re.compile(r"<think(?:ing)?>|\[THINK\]")
_QUESTION_LABEL = re.compile(
    r"^[ #*\[]{0,6}(?:Q|Question|Problem|Human|User|Frage|Pregunta|问题|题目)"
    r"(?: ?\d{1,3})?[*\]]{0,2} ?[:\uff1a]",
    re.MULTILINE,
)
_QUESTION = re.compile(r"\s*(?!\s|Wait|But|Hmm|Actually|Oops|No\b|Let|Is th)[^\n]*\?")


def extract_answer(
    text: str | Generation, *, kind: Kind | None = None, choices: Sequence[str] | None = None
) -> str | None:
    """The final answer in `text`, or `None`. No text makes it raise, and it takes linear time.

    Thoughts are skipped. An answer that is stated, as in `\\boxed{}` or after "the answer is",
    comes before one that the closing sentences imply. A `Generation` that was cut has an answer
    only if it stated one, and finished the statement.

    Args:
        kind: What the answer is: "choice", "number", "formula", "text" or "json".
        choices: The texts of the options, lettered from A. The answer is then a letter.
    """
    wanted = Wanted.checked(kind, choices)
    was_cut = isinstance(text, Generation) and is_cut(text)
    reply = _own_reply(text.text if isinstance(text, Generation) else text)
    answer = _answer(reply, wanted, was_cut=was_cut)
    return None if answer is None else str(answer)


def unit_of(answer: str, text: str) -> str:
    """The unit of an answer that was read from this text. "It is 5 km." has the answer "5"."""
    if own := split_units(answer)[1].strip():
        return own
    reply = _own_reply(text)
    for wanted in (_ANYTHING, Wanted("number")):
        if (found := _answer(reply, wanted, was_cut=False)) == answer:
            return found.unit if isinstance(found, Amount) else ""
    return ""


def _answer(reply: str, wanted: Wanted, *, was_cut: bool) -> str | None:
    if not (stated := _stated(reply, wanted, was_cut=was_cut)):
        return None if was_cut else conclusion(plain(reply), wanted)
    if stated.text.endswith("}") and reply.startswith(stated.text):  # As in `$\boxed{5}$ km`.
        after = reply[len(stated.text) :].lstrip("$*").removeprefix("\\)")
        return Amount.between("", stated.answer, after)
    return stated.answer


def is_cut(generation: Generation) -> bool:
    """Whether a token limit or a `stop_when` ended it, or it ended before its answer began."""
    return generation.finish_reason in ("length", "stop_when") or is_only_thought(generation)


def is_only_thought(generation: Generation) -> bool:
    """Whether a thought led to no answer, as when a stop string fired within it."""
    return generation.reasoning is not None and not (generation.text or generation.tool_calls)


class Stated(NamedTuple):
    """An answer, and the text up to the end of the words that state it."""

    answer: str
    text: str


def last_statement(text: str) -> Stated | None:
    """The answer that a text stated in full before it was cut."""
    return _stated(_own_reply(text), _ANYTHING, was_cut=True)


def _stated(reply: str, wanted: Wanted, *, was_cut: bool) -> Stated | None:
    begun = ""
    for statement in statements(reply, wanted, was_cut=was_cut):
        if DECLINING.match(statement.said):
            return None
        if not (answer := read_value(statement.said, statement.form, wanted)):
            continue
        if was_cut and not statement.is_finished:
            begun = begun or answer
        # In "The answer is 5. No, the answer is 12", the cut came while the 5 was being taken back.
        elif NUMBER.search(begun) and not answer.startswith(begun):
            return None
        else:
            return Stated(answer, statement.text)
    return None


def without_thoughts(text: str) -> str:
    # The opening tag may be in the prompt, and a thought that was cut short has no closing one.
    for end in last(_THOUGHT_END, text, 1):
        text = text[end.end() :]
    if start := _THOUGHT_START.search(text):
        text = text[: start.start()]
    return text


def _own_reply(text: str) -> str:
    """The text without thoughts, and without a further question that the model made up."""
    text = without_thoughts(text)
    for mark in reversed(list(hashes(text))):
        if _QUESTION.match(text, len(mark.text), len(mark.text) + 3 * WINDOW):
            text = f"{mark.text}\n"
            break
    for label in itertools.islice(_QUESTION_LABEL.finditer(text), TRIES):
        before = text[: label.start()]
        if not before.strip():  # The reply works by asking itself questions.
            break
        if _stated(before[-WINDOW:], _ANYTHING, was_cut=False):
            return before
    return text
