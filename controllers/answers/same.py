"""Whether two answers are the same: exact rules first, Math-Verify for the rest."""

import math
import re
from collections.abc import Hashable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from scaffold.controllers.answers.notation import read_json, read_number, split_units
from scaffold.controllers.answers.units import units_clash
from scaffold.controllers.answers.verifier import Verifier

# Longer text is no formula, and would only use up Math-Verify's time.
_LONGEST_FORMULA = 1000

_WORDS = re.compile(r"[^\W\d_](?:[^\W\d_]|[ ,.'\u2019!?-])*")
_TWO_LETTERS = re.compile(r"[^\W\d_]{2}")
_BASED = re.compile(r"(?<![\w\\])(\d[\da-z]*|[a-f][\da-f]+)_\{? ?(\d+|[a-z]{3,})")
# A time, a date, a range or a row of numbers.
_FIELDS = re.compile(r"\d{1,2}(?::\d\d)+(?: ?[ap]\.?m)?|\d+(?:(?:[- ]\d+)+|/\d+/\d+)")
_FIELD = re.compile(r"[1-9]\d*|0(?!\d)|[ap]")
_LONG_WORD = re.compile(r"(?<![\\a-z])(?<!\\begin\{)(?<!\\end\{)[a-z]{4,}")
# `H2O` or `e4`, but not `sqrt2`, `\frac a2` or `1e3`.
_LABEL = re.compile(r"(?<![\\a-z])(?<!frac )(?!sqrt|sin|cos|tan|log|ln|(?<=\d)e\d)[a-z]+\d[a-z\d]*")
_SPACE = re.compile(r"(?<!\d) | (?!\d)")  # `1 1/2` is not `11/2`
# `a + b = 507 + 3 = 510`, but not `x = 1, y = 2` or `x <= 2`.
_SEVERAL = re.compile(r"[,;<>!≤≥≠]|\\\\|\\(?:[lgn]eq?|pm|lor|vee)\b|\b(?:and|or)\b")
_COMMAND = re.compile(r"\\(?:frac|sqrt|cdot|times|div|bmod|binom)")
_VARIABLE = re.compile(r"[^\W\d_]")
# `3x + 2y` or `x^2`, which an equation constrains, and not `x`, `f(2x)` or `m + n`, which it names.
_ARGUMENTS = re.compile(r"(?<=[a-zA-Z])\([^()]*\)|_\{?\w+\}?")
_CONSTRAINED = re.compile(r"\d ?[a-z](?![a-z])|(?<![\\a-z])[xyz] ?[-+^]|[-+] ?[xyz](?![a-z])")
_LATEX_NAME = re.compile(r"\\[a-zA-Z]+")

_verifier = Verifier()


def same_answer(a: Any, b: Any) -> bool:
    """Whether two answers, such as `extract_answer` returns, mean the same. Symmetric.

    Numbers and words are compared at once. Other answers go to Math-Verify in a child process,
    which can block for seconds, so call this off the event loop. A comparison that runs out of
    time is `False`. Raises `WorkerError` if that process cannot start.

    Parsed JSON objects are the same if they are equal, in any order of keys.
    """
    if not (isinstance(a, str) and isinstance(b, str)):
        if {type(a), type(b)} in ({str, int}, {str, float}):  # A gold answer from a file, say.
            return same_answer(str(a), str(b))
        return _same_value(a, b)
    if a == b:
        return True
    if (value := read_json(a)) is not None:
        return _same_value(value, read_json(b))
    if read_json(b) is not None:
        return False
    (a, units_a), (b, units_b) = split_units(a), split_units(b)
    a, b = _without_sums(a), _without_sums(b)
    if not a or not b or units_clash(units_a, units_b):
        return False
    verdict = _exact(a, b)
    return _verifier.same(a, b) if verdict is None else verdict


class Outline(NamedTuple):
    """What `index.py` files an answer by. The keys follow the rules of `_exact`."""

    text: str
    keys: list[Hashable]
    # Only its keys can find a literal the same as another answer.
    family: Literal["number", "words", "fields", "formula", "literal"]

    def needs_algebra(self, family: str) -> bool:
        """Whether it takes Math-Verify to compare this answer with one of that family."""
        return {self.family, family} not in ({"number"}, {"words"}, {"fields"}, {"number", "words"})


def outline(answer: str) -> Outline:
    text = _without_sums(split_units(answer)[0])
    folded = text.casefold()
    keys: list[Hashable] = [folded.replace(" ", "").rstrip("!?")]
    if (number := read_number(text)) is not None:
        return Outline(text, [*keys, number], "number")
    if (result := read_number(_result(text))) is not None:
        keys.append(result)
    if _is_words(text):
        return Outline(text, keys, "words" if 0 < len(text) <= _LONGEST_FORMULA else "literal")
    if _FIELDS.fullmatch(folded):
        return Outline(text, [*keys, tuple(_FIELD.findall(folded))], "fields")
    if names := frozenset(_BASED.findall(folded) or _LABEL.findall(folded)):
        return Outline(text, [*keys, names], "literal")
    is_formula = len(text) <= _LONGEST_FORMULA and read_json(answer) is None
    return Outline(text, keys, "formula" if is_formula else "literal")


def magnitudes(shape: Outline) -> Sequence[float] | None:
    """Logarithms of sizes, one of which equal answers have in common. None if they are unknown."""
    number = read_number(shape.text)
    if number == 0:
        return [-math.inf]
    if isinstance(number, Fraction):
        return [math.log(abs(number.numerator)) - math.log(number.denominator)]
    if isinstance(number, Decimal):
        digits = "".join(map(str, number.as_tuple().digits[:17]))
        return [math.log(float(f"0.{digits}")) + (number.adjusted() + 1) * math.log(10)]
    return _verifier.magnitudes(shape.text)


def _same_value(a: Any, b: Any) -> bool:
    """Not `==`, for which True is 1, NaN is not itself, and a model's nesting can be too deep."""
    pairs = [(a, b)]
    while pairs:
        x, y = (each.model_dump() if isinstance(each, BaseModel) else each for each in pairs.pop())
        if isinstance(x, dict) and isinstance(y, dict) and x.keys() == y.keys():
            pairs += [(x[key], y[key]) for key in x]
        elif isinstance(x, list) and isinstance(y, list) and len(x) == len(y):
            pairs += zip(x, y, strict=True)
        elif x is not y and (isinstance(x, bool) != isinstance(y, bool) or x != y):
            return False
    return True


def _exact(a: str, b: str) -> bool | None:
    """The verdict, or `None` if it takes algebra."""
    if ("=" in a) != ("=" in b) and _is_constraint(a if "=" in a else b):
        return False
    x, y = read_number(a), read_number(b)
    if x is None and y is not None:
        x = read_number(_result(a))
    elif y is None and x is not None:
        y = read_number(_result(b))
    if x is not None and y is not None:
        return x == y

    plain = (x is not None or _is_words(a)) and (y is not None or _is_words(b))
    too_long = max(len(a), len(b)) > _LONGEST_FORMULA
    a, b = a.casefold(), b.casefold()
    if _SPACE.sub("", a) == _SPACE.sub("", b):
        return True
    if plain:
        return x is None and y is None and a.rstrip("!?") == b.rstrip("!?") != ""
    if too_long:
        return False

    # Math-Verify would divide, subtract or add the fields.
    if _FIELDS.fullmatch(a) and _FIELDS.fullmatch(b):
        return _FIELD.findall(a) == _FIELD.findall(b)
    # Math-Verify ignores a number's base, and reads a label or a word as a product of letters.
    if _BASED.findall(a) != _BASED.findall(b):
        return False
    if _BASED.fullmatch(a.rstrip(" }")) and _BASED.fullmatch(b.rstrip(" }")):
        return True
    if set(_LABEL.findall(a)) != set(_LABEL.findall(b)):
        return False
    words_a, words_b = set(_LONG_WORD.findall(a)), set(_LONG_WORD.findall(b))
    if words_a and words_b and words_a != words_b:
        return False
    return None


def _is_constraint(equation: str) -> bool:
    """`3x + 2y = 6` is a line, and not the number 6. `x = 6` gives that number a name."""
    left, _, right = equation.partition("=")
    is_constant = not _VARIABLE.search(_LATEX_NAME.sub("", right))
    return is_constant and _CONSTRAINED.search(_ARGUMENTS.sub("", left)) is not None


def _is_words(text: str) -> bool:
    if not any(map(str.isalnum, text)):
        return text.isascii()  # `???` is text, `∞` is not
    return bool(_WORDS.fullmatch(text) and (len(text) == 1 or _TWO_LETTERS.search(text)))


def _without_sums(text: str) -> str:
    """`2 + 3 = 5` is 5. Math-Verify would find it equal to any other true statement."""
    result = _result(text)
    last_sum = text.rpartition("=")[0].rpartition("=")[2]
    return (
        result if last_sum and result and not _VARIABLE.search(_COMMAND.sub("", last_sum)) else text
    )


def _result(text: str) -> str:
    """What a chain of equalities ends in."""
    working, _, result = text.rpartition("=")
    return "" if _SEVERAL.search(working) else result.strip()
