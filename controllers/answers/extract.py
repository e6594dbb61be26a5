"""Find the final answer in a model's text.

This runs on the event loop, so it has to take linear time on any text. Patterns that scan the
whole text cannot fail after a long run that they would then enter again; all others see a window.
"""

import re
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from scaffold.controllers.answers.kinds import Kind, check_hint
from scaffold.controllers.answers.notation import CURRENCY, DIGITS, SCALES, read_number, tidy
from scaffold.core.contracts.results import Generation

_WINDOW = 400
_TRIES = 16  # how many of the last marks of one kind are looked at

_THOUGHT_END = re.compile(r"</think(?:ing)?>|\[/THINK\]")
_THOUGHT_START = re.compile(r"<think(?:ing)?>|\[THINK\]")
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z]) ?")
_BRACE = re.compile(r"\\.|[{}]")
_BARE_BOX = re.compile(r"[^\s$]+")
_HASHES = re.compile(r"(?<!#)####(?!#)([^\n#]*)")
_CUE = re.compile(
    r"(?P<firm>\bfinal answer[*_]{0,2} ?(?::|$)"
    r"|\banswer(?: to (?:the|this|your) \w{1,12})?[*_]{0,2} (?:is|would be|should be|must be)\b)"
    r"|\banswer[*_]{0,2} ?[:=]|^[#* ]{1,8}answer\*{0,2} ?$",
    re.IGNORECASE | re.MULTILINE,
)
_FILLER = re.compile(
    r"(?:[\s:,>]|(?:therefore|thus|then|indeed|just|simply|exactly|approximately|about|equal to"
    r"|option|choice)\b)*",
    re.IGNORECASE,
)
_REMARK = re.compile(
    r"(?:not|correct|incorrect|wrong|reasonable|consistent|unclear|as follows|let|step)\b"
    r"|right[.,]|first,",
    re.IGNORECASE,
)
_CLAUSE_END = re.compile(
    r"\n|[.!?](?:\s|$)|,? (?:because|since|which|but)\b|, (?:as|so)\b|(?<=\d) \("
)
_EMPHASIS = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(])|__|`")  # `2**3` is a power
# A closing `$` follows no space or operator and starts no amount: `$5 + $6` holds two prices.
_MATH = re.compile(
    r"\$\$(.+?)\$\$|\\\((.+?)\\\)|\\\[(.+?)\\\]"
    r"|(?<!\\)\$((?:\\.|[^$\n\\])+)(?<![\s=+*/(-])\$(?![\d<])",
    re.DOTALL,
)
_PROSE = re.compile(r"(?<![\\a-zA-Z{])(?!sqrt|sin|cos|tan|log|and)[a-zA-Z]{3}")

# `A` and `I` are also words, so a bare one counts only before punctuation or the end.
_LETTER = re.compile(r"\(([A-Ja-j])\)(?! ?[-+*/^(])|([A-J])(?=[.):]|,? ?(?:\n|$))|([B-H]) [a-z(]")
_CHOICE = re.compile(
    r"\b(?i:(?:correct|best|right) (?:option|choice|one)(?: is|:)|I (?:choose|pick|select)"
    r"(?: option| choice)?) {1,2}\(?([A-J])\b"
    r"|(?:\b(?i:option|choice) \(?|\()([A-J])\)? is (?:the )?(?:correct|right|best|answer)"
    r"|\bis:? [\"(]([A-J])[.\")]{1,4}\s{0,9}\Z"
)
_OPTION_LINE = re.compile(r"^(?:\(([A-J])\)|([A-J])(?:[.)](?!\S)|$))", re.MULTILINE)

_VERDICT = re.compile(r"(yes|no|true|false)(?:[.,!:;]|$)", re.IGNORECASE | re.MULTILINE)
_NAME = re.compile(r"([^\W\d_]{2,}|[A-Z][a-z]+(?: [A-Z][a-z]+){1,3})[.!]?")
_RESULT = re.compile(rf"= ?\\?[{CURRENCY}]?(-?(?:{DIGITS}))")
_QUALIFIER = re.compile(r"\b(?:after|during|every|for|in|over|per|within)(?: the| all)? $")
_SENTENCE_END = re.compile(r"[.!?]\s|\n")
# Where a statement has surely ended. A last `12.` may be the start of `12.5`.
_SURE_END = re.compile(rf"(?!(?<=\d)\.\Z)(?:{_CLAUSE_END.pattern})|(?<=\([A-J])\)")
_MATH_START = re.compile(r"\$\$|\\[(\[]")

# A dash after an operand subtracts, and digits after a letter, `^` or `_` are part of something.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)\]}}%-])[-\u2212\u2013](?:\\?[{CURRENCY}])?)?"
    r"(?<![0-9A-Za-z^_])(?<!\d\.)(?<![\^_]\{)(?!(?<=[\w.])\.)"
    r"(?P<body>(?:\d{1,9} ?)?\\[dt]?frac\{-?\d{1,99}\}\{\d{1,99}\}"
    r"|\d{1,9} \d{1,2}/\d{1,2}(?!\d)|\d{1,2}:\d\d(?!\d)"
    rf"|(?:{DIGITS})(?:/\d+(?:\.\d+)?|[eE][-+]?\d+|_\d+| (?:{'|'.join(SCALES)})\b)?)"
)


def extract_answer(
    text: str | Generation, *, kind: Kind | None = None, choices: Sequence[str] | None = None
) -> str | None:
    """The final answer in `text`, or `None`. Never raises, and takes linear time.

    Thoughts are skipped. Then the first of these that is present counts: the last `\\boxed{}`,
    `<answer>` tags, `#### 18`, "the answer is", a choice letter, a reply that is only a yes, a
    name or a formula, the last number.

    A `Generation` that was cut has an answer only if it stated one, and finished the statement.

    Args:
        kind: What the answer is: "choice", "number", "formula", "text" or "json".
        choices: The texts of the options, lettered from A. The answer is then a letter.
    """
    check_hint(kind, choices)
    answer = _read(text)
    if answer is None or not choices:
        return answer
    by_text = {each.casefold(): chr(ord("A") + index) for index, each in enumerate(choices)}
    return answer if answer in by_text.values() else by_text.get(answer.casefold())


def _read(text: str | Generation) -> str | None:
    if isinstance(text, Generation):
        if is_cut(text):
            statement = last_statement(text.text)
            return statement.answer if statement else None
        text = text.text
    text = _without_thoughts(text)
    if answer := _boxed(text):
        return answer
    text = _plain(text)
    readers = (_tagged, _hashed, _stated, _choice, _terse, _last_number)
    return next(filter(None, (read(text) for read in readers)), None)


def is_cut(generation: Generation) -> bool:
    """Whether a token limit or a `stop_when` ended it, and not the model or a stop string."""
    return generation.finish_reason in ("length", "stop_when")


class Statement(NamedTuple):
    """An answer, and the text up to the end of the words that state it."""

    answer: str
    text: str


def last_statement(text: str) -> Statement | None:
    """The answer that a text stated in full before it was cut."""
    text = _without_thoughts(text)
    for box in _last(_BOX, text):
        content = _group(text, box.end())
        is_braced = text.startswith("{", box.end())
        end = box.end() + len(content) + 2 * is_braced
        if content.strip(" \n.?") and (is_braced or text[end : end + 2].strip(".,")):
            return Statement(content.strip(), text[:end])
    text = _plain(text)
    if answer := _tagged(text):
        return Statement(answer, "".join(text.rpartition("</answer>")[:2]))
    if (statement := _in_words(text)) is None:
        return None
    # In "The answer is 5. No, the answer is 12", the cut came while the 5 was being taken back.
    begun = _stated(text[len(statement.text) :]) or ""
    return None if _NUMBER.search(begun) and not statement.answer.startswith(begun) else statement


def _in_words(text: str) -> Statement | None:
    for mark in _last(_HASHES, text):
        if mark.end() < len(text) and (answer := _hashed(mark[0])):
            return Statement(answer, text[: mark.end()])
    for cue in _last(_CUE, text):
        filler = _FILLER.match(text, cue.end())
        start = filler.end() if filler else cue.end()
        math = _MATH.match(text, start, start + _WINDOW)
        end = _SURE_END.search(text, math.end() if math else start)
        if end is None or (not math and _MATH_START.match(text, start)):
            continue
        # After a bare "Answer:" the working may have gone on, as a further number would show.
        after = text[start : end.end()] if cue["firm"] else f"{text[start : end.end()]}\n0"
        if answer := _opening(after[:_WINDOW], sure=cue["firm"] is not None):
            return Statement(answer, text[: end.end()].rstrip())
    for choice in _last(_CHOICE, text, 1):
        if end := _SURE_END.search(text, choice.end() - 1):
            return Statement(_letter(choice), text[: end.end()].rstrip())
    # A lettered line further down may be the first of a list of options.
    lines = _last(_OPTION_LINE, text := text.lstrip(), 2)
    if len(lines) == 1 and lines[0].start() == 0 and len(text) > 1:
        return Statement(_letter(lines[0]), text.partition("\n")[0])
    return None


def _plain(text: str) -> str:
    return _EMPHASIS.sub("", text).replace("\r", "").replace("{,}", ",")


def _without_thoughts(text: str) -> str:
    # The opening tag may be in the prompt, and a thought that was cut short has no closing one.
    for end in _last(_THOUGHT_END, text, 1):
        text = text[end.end() :]
    start = _THOUGHT_START.search(text)
    return text[: start.start()] if start else text


def _boxed(text: str) -> str | None:
    for box in _last(_BOX, text):
        content = _group(text, box.end())
        # Models also write `\boxed{}` and `\boxed{?}` when they repeat the instructions.
        if content.strip(" \n.?"):
            return content.strip()
    return None


def _group(text: str, start: int) -> str:
    """The LaTeX argument at `start`, or nothing if it is never closed."""
    if not text.startswith("{", start):
        bare = _BARE_BOX.match(text, start, start + _WINDOW)
        return bare[0].rstrip(".,") if bare and bare[0][0] in "-0123456789\\" else ""
    depth = 0
    for token in _BRACE.finditer(text, start, start + 25 * _WINDOW):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0:
            return text[start + 1 : token.start()]
    return ""


def _tagged(text: str) -> str | None:
    before, closed, _ = text.rpartition("</answer>")
    _, opened, content = before.rpartition("<answer>")
    if not (opened and closed):
        return None
    return _stated(content) or _opening(content[:_WINDOW]) or _last_number(content)


def _hashed(text: str) -> str | None:
    for match in _last(_HASHES, text):
        line = match[1].strip()
        # Anything but a number, such as `#### 2. Add them up`, is a Markdown heading.
        if len(line) <= _WINDOW and read_number(tidy(line)) is not None:
            return _opening(line)
    return None


def _stated(text: str) -> str | None:
    for cue in _last(_CUE, text):
        after = text[cue.end() : cue.end() + _WINDOW]
        # A bare "Answer:" often opens the working and not the result.
        if answer := _opening(after, sure=cue["firm"] is not None):
            return answer
    return None


def _opening(text: str, *, sure: bool = True) -> str | None:
    """The answer that `text` opens with. Unless `sure`, a sum or sentence must be the last one."""
    filler = _FILLER.match(text)
    text = text[filler.end() if filler else 0 :].rstrip()
    if letter := _LETTER.match(text):
        return _letter(letter)
    if _REMARK.match(text):
        return None
    math = _MATH.match(text)
    end = _CLAUSE_END.search(text, math.end() if math else 0)
    clause, rest = (text[: end.start()], text[end.end() :]) if end else (text, "")
    working = not sure and _NUMBER.search(rest) is not None
    bare = _MATH.sub(_inside, clause).strip(" *\"'")

    if not _NUMBER.search(bare) and not math and "\\" not in bare:
        is_phrase = any(map(str.isalnum, bare)) and len(bare.split()) <= (2 if working else 5)
        return bare if is_phrase and not bare.endswith(":") else None
    if "=" in bare and working:
        return None
    if not _PROSE.search(bare):
        number = _NUMBER.fullmatch(bare.lstrip("\\" + CURRENCY)) or _NUMBER.fullmatch(bare)
        return _number(number) if number else bare
    if math:
        return _inside(math)
    if "=" not in bare and (number := _NUMBER.match(bare.lstrip("\\" + CURRENCY))):
        return _number(number)
    return None if working else _last_number(clause)


def _choice(text: str) -> str | None:
    for match in _last(_CHOICE, text, 1):
        return _letter(match)
    # Several lettered lines are the options, not a choice among them.
    text = text.strip()
    lines = _last(_OPTION_LINE, text, 2)
    if len(lines) == 1 and (lines[0].start() == 0 or "\n" not in text[lines[0].start() :]):
        return _letter(lines[0])
    return None


def _terse(text: str) -> str | None:
    text = text.strip()
    # A long reply that opens with "Yes, I can help" is about something else.
    if (verdict := _VERDICT.match(text)) and (len(text) < 100 or not _NUMBER.search(text)):
        return verdict[1]
    if len(text) > _WINDOW:
        return None
    if name := _NAME.fullmatch(text):
        return name[1]
    math = _MATH.match(text)
    return _inside(math) or None if math and not text[math.end() :].strip(".") else None


def _last_number(text: str) -> str | None:
    for number in _last(_NUMBER, text, 1):
        # In a formula such as `$x = 2\sqrt{3}$`, the last digits alone would be a wrong answer.
        start = max(0, number.start() - _WINDOW)
        for math in _MATH.finditer(text, start, number.end() + _WINDOW):
            if math.start() <= number.start() < math.end():
                result = _inside(math).rpartition("=")[2].strip()
                if re.search(r"\d", result) and not re.search(r"[a-z]{3} |\\end|\n", result):
                    return result
        return _qualified(text[start : number.start()]) or _number(number)
    return None


def _qualified(before: str) -> str | None:
    """In "= $7. So it costs $7 after 36 months", the last number only qualifies the result."""
    results = _RESULT.findall(before)
    if not results or not _QUALIFIER.search(before.rstrip(CURRENCY)):
        return None
    result: str = results[-1].replace(",", "")
    sentence = _SENTENCE_END.split(before)[-1]
    return result if result in map(_number, _NUMBER.finditer(sentence)) else None


def _last(pattern: re.Pattern[str], text: str, count: int = _TRIES) -> list[re.Match[str]]:
    """The last matches, latest first."""
    return list(reversed(deque(pattern.finditer(text), maxlen=count)))


def _letter(match: re.Match[str]) -> str:
    return "".join(match.groups("")).upper()


def _inside(math: re.Match[str]) -> str:
    return "".join(math.groups("")).strip().rstrip(".,")


def _number(match: re.Match[str]) -> str:
    return ("-" if match["sign"] else "") + match["body"].replace(",", "")
