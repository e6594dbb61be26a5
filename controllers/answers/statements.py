"""The places where a reply states its answer, the most trusted first."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from scaffold.controllers.answers.choices import OPTION_LINE, PICK, read_letter
from scaffold.controllers.answers.kinds import Wanted
from scaffold.controllers.answers.notation import read_number, tidy
from scaffold.controllers.answers.scan import MATH, TRIES, WINDOW, Form, last, narrow, plain
from scaffold.controllers.answers.values import CLAUSE_END, FILLER, NUMBER, number_text

_JSON_OBJECT = re.compile(r'\{\s{0,99}"')
_JSON_VALUE = re.compile(r'\{\s{0,99}["}]|\[\s{0,99}[-"{\[\]\dtfn]')
_ANSWER_KEYS = ("finalanswer", "answer", "correctanswer", "choice", "答案", "result")

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z]) ?")
_BRACE = re.compile(r"\\.|[{}]")
_BARE_BOX = re.compile(r"[-\d\\][^\s$]*")
# What stands between the boxes of one answer, as in `$x = \boxed{1}$ and $x = \boxed{2}$`.
_JOINER = re.compile(
    r"(?:[ $,;*和或、]|\\[()]|\\q?quad|\\text|[{}]|and|or|und|oder|et|ou|[a-z](?:_\d)? ?=)+"
)
_HASHES = re.compile(r"(?<!#)####(?!#)([^\n#]*)")

_ANSWER = (
    r"(?:\b(?:answer|antwort|antwoord|réponse|respuesta|resposta|risposta|odpowiedź|ответ|відповідь"
    r"|cevap|jawaban(?:nya)?|đáp án)|उत्तर|الجواب|الإجابة|答案|答え|正解|정답|답(?=[:은])|答(?=:))"
    r"(?: (?:to (?:the|this|your) \w{1,12}|(?:correc?t|corrett|fina|bonne)\w{0,2}))?[*_]{0,2}"
)
_IS = (
    r"(?: (?:is|(?:would|should|must) be|ist|lautet|est|es|é|è|adalah|là|هي|هو)\b"
    r"|(?:应该?|就)?[是为為选]|[は은는】])"
)
_CUE = re.compile(
    rf"(?P<firm>\bfinal answer[*_]{{0,2}} ?(?::|$)|{_ANSWER}{_IS})"
    rf"|{_ANSWER} ?[:=]|^[#* ]{{1,8}}answer\*{{0,2}} ?$",
    re.IGNORECASE | re.MULTILINE,
)
# Where a statement has surely ended. A last `12.` may be the start of `12.5`.
_SURE_END = re.compile(rf"(?!(?<=\d)\.\Z)(?:{CLAUSE_END.pattern})|(?<=\([A-J])\)")
_MATH_START = re.compile(r"\$\$|\\[(\[]")


class Statement(NamedTuple):
    said: str
    form: Form
    text: str  # The reply up to the end of the statement.
    is_finished: bool = True  # Whether more text would leave it as it is.


def statements(reply: str, wanted: Wanted, *, was_cut: bool) -> Iterator[Statement]:
    if wanted.kind == "json":
        for value, end in _json_values(_JSON_VALUE, reply):
            yield Statement(_dump(value), "exact", reply[:end])
        return
    yield from _json_fields(reply)
    for box in _boxes(reply):
        # A box often holds the value, beside a sentence that names the option with that value.
        if wanted.allows("choice") and not read_letter(box.said, "exact", wanted):
            line = box.text.rfind("\n") + 1
            for each in itertools.islice(_in_words(plain(reply[line:]), was_cut), 1):
                if read_letter(each.said, each.form, wanted):
                    yield each._replace(text=reply[:line] + each.text)
        yield box
    reply = plain(reply)
    yield from _tags(reply)
    yield from hashes(reply)
    yield from _in_words(reply, was_cut)
    if wanted.allows("choice"):
        yield from _option_line(reply)


def hashes(text: str) -> Iterator[Statement]:
    """GSM8K's `#### 18`. Anything but a number, such as `#### 2. Add`, is a Markdown heading."""
    for mark in last(_HASHES, text):
        line = mark[1].strip()
        if len(line) <= WINDOW and (read_number(tidy(line)) is not None or NUMBER.fullmatch(line)):
            yield Statement(line, "sure", text[: mark.end()], mark.end() < len(text))


def _json_values(opening: re.Pattern[str], text: str) -> list[tuple[Any, int]]:
    """The outermost JSON values, each with its end, latest first."""
    found, position, failures = [], 0, 0
    while failures < TRIES and (start := opening.search(text, position)):
        try:
            value, position = json.JSONDecoder(strict=False).raw_decode(text, start.start())
            found.append((value, position))
        except json.JSONDecodeError as error:
            position, failures = max(error.pos, start.start() + 1), failures + 1
        except (ValueError, RecursionError):  # A number or a nesting that is too long.
            break
    return found[: -TRIES - 1 : -1]


def _dump(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, sort_keys=True)
    except RecursionError:
        return ""


def _json_fields(text: str) -> Iterator[Statement]:
    """The answer's field of an object. One that the reply goes on to discuss is no statement."""
    for value, end in _json_values(_JSON_OBJECT, text)[:1]:
        fields = {re.sub("[ _-]", "", key.casefold()): field for key, field in value.items()}
        named = [fields[key] for key in _ANSWER_KEYS if fields.get(key) is not None]
        if not named or _BOX.search(text, end) or _CUE.search(text, end):
            return
        if isinstance(named[0], str):
            yield Statement(named[0][:WINDOW], "field", text[:end])
        else:
            yield Statement(_dump(named[0]), "exact", text[:end])


def _boxes(text: str) -> Iterator[Statement]:
    """Boxes that only "and" or a comma part are one answer."""
    parts: list[str] = []
    following, end = len(text), 0
    for box in last(_BOX, text):
        content, stop = _argument(text, box.end())
        # Models also write `\boxed{}` and `\boxed{?}` when they repeat the instructions.
        if not content.strip(" \n.?"):
            continue
        if parts and not (following - stop < 40 and _JOINER.fullmatch(text, stop, following)):
            break
        parts.insert(0, content.strip())
        following, end = box.start(), end or stop
    if parts:
        is_finished = text[end - 1] == "}" or bool(text[end : end + 2].strip(".,"))
        yield Statement(", ".join(dict.fromkeys(parts)), "exact", text[:end], is_finished)


def _argument(text: str, start: int) -> tuple[str, int]:
    """The LaTeX argument at `start` and its end. It is empty if it is never closed."""
    if bare := _BARE_BOX.match(text, start, start + WINDOW):
        content = bare[0].rstrip(".,")
        return content, start + len(content)
    if text.startswith("{", start):
        depth = 0
        for token in _BRACE.finditer(text, start, start + 25 * WINDOW):
            depth += (token[0] == "{") - (token[0] == "}")
            if depth == 0:
                return text[start + 1 : token.start()], token.end()
    return "", start


def _tags(text: str) -> Iterator[Statement]:
    before, closing, _ = text.rpartition("</answer>")
    _, opening, content = before.rpartition("<answer>")
    if opening and closing:
        for each in _in_words(content, was_cut=False):
            yield Statement(each.said, each.form, before + closing)
        yield Statement(content.strip()[:WINDOW], "field", before + closing)
        for number in last(NUMBER, content, 1):
            yield Statement(number_text(number), "exact", before + closing)


def _in_words(reply: str, was_cut: bool) -> Iterator[Statement]:
    """What follows "the answer is" or "Answer:", and then a pick such as "option D is correct"."""
    text = narrow(reply)
    for cue in last(_CUE, text):
        filler = FILLER.match(text, cue.end(), cue.end() + WINDOW)
        start = filler.end() if filler else cue.end()
        limit = start + WINDOW
        math = MATH.match(text, start, limit)
        end = _SURE_END.search(text, math.end() if math else start, limit)
        form: Form = "sure" if cue["firm"] else "loose"
        if end is None or (not math and _MATH_START.match(text, start)):
            yield Statement(text[start:limit], form, reply, is_finished=False)
        elif was_cut:
            # After a bare "Answer:" the working may have gone on, as a further number would show.
            said = text[start : end.end()] + ("" if cue["firm"] else "\n0")
            yield Statement(said, form, reply[: end.end()].rstrip())
        else:
            yield Statement(text[start:limit], form, reply[: end.end()].rstrip())
    for pick in last(PICK, text, 1):
        end = _SURE_END.search(text, pick.end() - 1)
        stated = reply[: end.end()].rstrip() if end else reply
        yield Statement(f"({''.join(pick.groups(''))})", "sure", stated, end is not None)


def _option_line(reply: str) -> Iterator[Statement]:
    """A first or last line such as `B. Tin`. Several such lines are the options, not a choice."""
    lines = last(OPTION_LINE, text := narrow(reply.strip()), 2)
    if len(lines) != 1:
        return
    said = f"({''.join(lines[0].groups(''))})"
    if lines[0].start() == 0:
        yield Statement(said, "sure", reply.strip().partition("\n")[0], len(reply.lstrip()) > 1)
    elif "\n" not in text[lines[0].start() :]:
        yield Statement(said, "sure", reply, is_finished=False)  # A list may have begun.
