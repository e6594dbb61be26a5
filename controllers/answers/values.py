"""Read what a statement says as the kind of answer that is wanted."""

import re
from typing import Self

from scaffold.controllers.answers.choices import letter_of, mentioned, read_letter
from scaffold.controllers.answers.kinds import Wanted
from scaffold.controllers.answers.notation import CURRENCY, DIGITS, SCALES
from scaffold.controllers.answers.scan import MATH, WORD, Form, inside, last
from scaffold.controllers.answers.units import unit_between

_GAP = r"[ \u00a0\u2009\u202f]"
# `3,75`, `1.234,5`, `0,125` and `12 500`, but not the list `1,2,3` or the point `(3,75)`.
_CONTINENTAL = (
    rf"(?<![(\[{{])(?<!\d[, ])(?:[1-9]\d{{0,2}}(?:(?:{_GAP}\d{{3}}){{1,6}}(?:[.,]\d{{1,9}})?"
    r"|(?:\.\d{3}){1,6},\d{1,9})|\d{1,9},\d\d?|0,\d{1,9})(?!\d|[,/ ]\d)"
)
# A dash after an operand subtracts, and digits after a letter, `^` or `_` are part of something.
NUMBER = re.compile(
    rf"(?P<sign>(?<![0-9A-Za-z_)\]}}%-])[-\u2212\u2013](?:\\?[{CURRENCY}])?)?"
    r"(?<![0-9A-Za-z^_])(?<!\d\.)(?<![\^_]\{)(?!(?<=[\w.])\.)"
    rf"(?:(?P<continental>{_CONTINENTAL})"
    r"|(?P<body>(?:\d{1,9} ?)?\\[dt]?frac\{-?\d{1,99}\}\{\d{1,99}\}"
    r"|\d{1,9} \d{1,2}/\d{1,2}(?!\d)|\d{1,2}:\d\d?(?!\d)"
    rf"|(?:{DIGITS})(?:/\d+(?:\.\d+)?|[eE][-+]?\d+|_\d+| (?:{'|'.join(SCALES)})\b"
    r"| ?(?:[x*\u00d7]|\\times) ?10\^(?:-?\d{1,9}|\{-?\d{1,9}\}))?))"
)
FILLER = re.compile(
    r"(?:[\s:,>]|选项|(?:therefore|thus|then|indeed|just|simply|exactly|approximately|about"
    r"|equal to|(?:most )?likely|probably|clearly"
    r"|(?:the |la )?(?:option|choice|letter|opción))\b)*",
    re.IGNORECASE,
)
CLAUSE_END = re.compile(
    r"\n|[.!?](?:\s|$)|[。\uff01\uff1f]|\uff0c(?! ?[-\dA-Z])|</?[a-z|_]{3,20}>"
    r"|,? (?:because|since|which|but)\b|, (?:as|so)\b|(?<=\d) \("
)
_REMARK = re.compile(
    r"(?:not|correct|incorrect|wrong|reasonable|consistent|unclear|as follows|let|step|based on"
    r"|falsch|richtig)\b|right[.,]|first,|正确的|错误的",
    re.IGNORECASE,
)
_OPTION_LABEL = re.compile(
    r"(?:\\text(?:bf)?\{)?(?:\([A-J]\)|[A-J][.):])(?: ?\})?(?:\\?[ ,:])+(?=[-\d$\\])"
)
_FUNCTION_WORD = re.compile(r"\b(?:that|is|are|be|we|I|you|it|to)\b")


class Amount(str):
    """A value that was read from prose. Its `unit` stood beside it, and is no part of its text."""

    unit = ""

    @classmethod
    def between(cls, before: str, value: str, after: str) -> Self:
        amount = cls(value)
        amount.unit = unit_between(before, after)
        return amount


def read_value(said: str, form: Form, wanted: Wanted) -> str | None:
    if form != "exact":
        filler = FILLER.match(said)
        said = said[filler.end() if filler else 0 :].rstrip()
    if wanted.allows("choice") and (letter := read_letter(said, form, wanted)):
        return letter
    if wanted.kind == "choice":
        return _option(said, form, wanted.choices)
    if wanted.kind in ("number", "formula") and (label := _OPTION_LABEL.match(said)):
        said = said[label.end() :]
    if form == "exact":
        return said
    if _REMARK.match(said) and form != "field":
        return None
    answer = _text(said, form) if wanted.kind == "text" else _opening(said, form)
    if answer and wanted.kind in ("number", "formula") and re.fullmatch(r"\([A-J]\)", answer):
        return None
    return None if wanted.kind == "number" and not re.search(r"\d|\\", answer or "") else answer


def number_text(number: re.Match[str]) -> str:
    """A match of `NUMBER` with a decimal point, and no marks between its thousands."""
    if digits := number["continental"]:
        digits = re.sub(_GAP, "", digits)
        digits = digits.replace(".", "").replace(",", ".") if "," in digits else digits
    else:
        digits = number["body"].replace(",", "")
    return ("-" if number["sign"] else "") + digits


def _split(said: str) -> tuple[str, str]:
    """The first clause, and the rest."""
    math = MATH.match(said)
    end = CLAUSE_END.search(said, math.end() if math else 0)
    return (said[: end.start()], said[end.end() :]) if end else (said, "")


def _bare(clause: str) -> str:
    return MATH.sub(inside, clause).strip(" *\"'").rstrip(":;, ")


def _option(said: str, form: Form, choices: tuple[str, ...]) -> str | None:
    if form == "exact":
        return letter_of(said, choices)
    if letter := letter_of(said.partition("\n")[0], choices):
        return letter
    if _REMARK.match(said) or (form == "loose" and _opening(said, form) is None):
        return None
    clause, _ = _split(said)
    return (
        letter_of(clause, choices)
        or mentioned(clause, choices)
        or letter_of(_opening(said, form) or "", choices)
    )


def _text(said: str, form: Form) -> str | None:
    """Words keep their numbers and initials, so only a sentence's end or a reason ends them."""
    if form == "field":
        return said.strip() or None
    # The point after an initial or a title ends no sentence.
    hidden = re.sub(r"\b([A-Z]|Mrs?|Dr|St|Mt)\.(?= \w)", r"\1_", said)
    clause, rest = _split(hidden)
    is_working = form == "loose" and rest.strip() and len(clause.split()) > 5
    if is_working or clause.endswith(":") or not any(map(str.isalnum, clause)):
        return None
    return _bare(said[: len(clause)])


def _opening(said: str, form: Form) -> str | None:
    """The number, formula or phrase that a statement opens with."""
    clause, rest = _split(said)
    math, bare = MATH.match(said), _bare(clause)
    # After a bare "Answer:", a sum or a sentence is the result only if no number follows it.
    is_working = form == "loose" and NUMBER.search(rest) is not None

    if not NUMBER.search(bare) and not math and "\\" not in bare:
        is_list = form != "loose" and not _FUNCTION_WORD.search(bare)
        is_short = len(bare.split()) <= (2 if is_working else 5) and not _is_cjk_sentence(bare)
        is_phrase = any(map(str.isalnum, bare)) and not clause.endswith(":")
        return bare if is_phrase and (is_short or (is_list and " " in bare)) else None
    if "=" in bare and is_working:
        return None
    amount = bare.lstrip("\\" + CURRENCY)
    currency = bare.removesuffix(amount)
    if not WORD.search(bare):
        number = NUMBER.fullmatch(amount) or NUMBER.fullmatch(bare)
        if not number or (math and number["continental"]):
            return bare
        return Amount.between(currency, number_text(number), "")
    if math:
        return Amount.between("", inside(math), said[math.end() :])
    if "=" not in bare and (number := NUMBER.match(amount)):
        return Amount.between(currency, number_text(number), amount[number.end() :])
    return None if is_working else last_value(clause)


def _is_cjk_sentence(text: str) -> bool:
    return len(re.findall(r"[\u3040-\u9fff]", text)) > 12


def last_value(text: str) -> str | None:
    """The last number, or the formula that it is part of."""
    return next((value_at(number, text) for number in last(NUMBER, text, 1)), None)


def value_at(number: re.Match[str], text: str) -> str:
    """In a formula such as `$x = 2\\sqrt{3}$`, the last digits alone would be a wrong answer."""
    for math in MATH.finditer(text):
        if math.start() <= number.start() < math.end() and (result := result_of(inside(math))):
            return Amount.between("", result, text[math.end() :])
    return Amount.between(text[: number.start()], number_text(number), text[number.end() :])


def result_of(formula: str) -> str | None:
    """What a chain of equalities ends in, unless that is prose or the end of a table."""
    result = re.split(r"(?<![<>!])=|\\approx|≈", formula)[-1].strip()
    is_prose = re.search(r"(?<![\\a-z{])[a-z]{3,} |\\end|\n", result)
    return None if is_prose else result or None
