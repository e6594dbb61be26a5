"""Strip an answer's presentation, and read it as an exact number if it is one."""

import json
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
CURRENCY = "$€£¥₹"
DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\\\", r" \\\\ "),  # so that the row break in `1\\2` or `1\\ 2` is not read as `\ `
        (r"(?<=\d)\{,\}(?=\d\d?(?!\d))", "."),
        (r"\{,\}|,\\! ?", ","),
        (r"(?<=\d)(?:\\,|[\u2009\u202f])(?=\d{3}(?!\d))", ""),
        (r"\\(?:left|right|displaystyle|textstyle)(?![a-zA-Z])", ""),
        (r"(?<!\\)\\[()\[\]!]|`", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"[\u2212\u2013]", "-"),
        (r"\u00d7", r"\\times "),
        (r"π|(?<![a-zA-Z\\])pi(?![a-zA-Z])", r"\\pi "),
        (r"√(\d+|[a-z]|\([^()]*\))", r"\\sqrt{\1}"),
        (r"²", "^2"),
        (r"³", "^3"),
    ]
]
_SYMBOL = re.compile(rf"\\?[{CURRENCY}]|\\?%|(?:\^\\circ|\^\{{\\circ\}}|°)(?: ?[CF]\b)?")
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox)\s?\{([^{}]*)\}")
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{(.*)\}")
_CHOICE = re.compile(r"\(?([A-Za-z])\)|\[([A-Za-z])\]")

# A unit is set in \text, or is a short symbol that we know, or is a word. Other letters after a
# number are variables.
_TEXT_UNIT = re.compile(r"(?<=[\d})]) ?\\(?:text|mathrm|mbox)\{([a-zA-Z /.]+)\}(?:\^\{?[23]\}?)?$")
_PLAIN_UNIT = re.compile(
    r"(?<=[\d}])(?: ?(?:[ck]m|mm|[km]g|m[lL]|ft|lbs?|oz|hrs?)\b| (?:[mgshL]|in|sq|[a-zA-Z]{3,})\b)"
    r"(?:[ /][a-zA-Z]+){0,3}(?:\^\{?[23]\}?)?$"
)
_NOT_UNIT = re.compile(
    r"\b(?:and|or|not|than|more|less|fewer|plus|minus|over|squared|cubed|factorial|half"
    r"|halves|(?:third|quarter|(?:four|fif|six|seven|eigh|nin|ten|twelf)th|ten|dozen|lakh|crore)s?"
    r"|am|pm|bc|ad|north|south|east|west"
    rf"|sin|cos|tan|log|ln|sqrt|[eixyz]|(?:{'|'.join(SCALES)})(?:th)?s?)\b",
    re.IGNORECASE,
)

_DECIMAL = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<digits>{DIGITS})"
    r"(?:(?:[eE]|(?: ?(?:\\times|\\cdot|\*|x) ?10\^)(?=\{|\d$|-\d+$)\{?)"
    r"(?P<power>[-+]?\d{1,15})\}?)?"
    rf"(?: (?P<scale>{'|'.join(SCALES)})(?: [a-z]+)?)?"
)
_PART = rf"-?(?:{DIGITS})"
_FRACTIONS = [
    re.compile(rf"(?P<sign>[-+]?) ?{form}")
    for form in (
        rf"(?:(?P<whole>\d+) )?(?P<top>{_PART}) ?/ ?(?P<bottom>{_PART})",
        rf"(?P<whole>\d+)? ?\\frac ?(?P<top>\{{{_PART}\}}|\d) ?(?P<bottom>\{{{_PART}\}}|\d)",
    )
]
# Python refuses to convert long digit strings to int, at a limit that can be set as low as 640.
_LONGEST_FRACTION = 600


def tidy(answer: str) -> str:
    """The answer without math delimiters, emphasis, spacing commands, currency and units."""
    return split_units(answer)[0]


def split_units(answer: str) -> tuple[str, str]:
    """The tidy answer, and the units and currency signs that were taken from it."""
    text = " ".join(answer.split())
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    symbols = _SYMBOL.findall(text)
    if symbols.count("$") % 2 == 0:  # They enclose a formula.
        symbols = [symbol for symbol in symbols if symbol != "$"]
    text = " ".join(_SYMBOL.sub("", text).split()).strip("*_ ").rstrip(".*_ ")
    if box := _BOX.fullmatch(text):
        text = box[1].strip() if "boxed" not in box[1] else text
    text, in_text = _take_unit(_TEXT_UNIT, text)
    text = " ".join(_TEXT.sub(r" \1 ", text).split()).rstrip(".")
    text, plain = _take_unit(_PLAIN_UNIT, text)
    choice = _CHOICE.fullmatch(text)
    return (choice[1] or choice[2]) if choice else text, " ".join([*symbols, in_text, plain])


def read_number(text: str) -> Decimal | Fraction | None:
    """The exact value of a tidy answer. `Decimal` holds `1e999999999` without expanding it."""
    if match := _DECIMAL.fullmatch(text):
        power = int(match["power"] or 0) + SCALES.get(match["scale"], 0)
        return Decimal(f"{match['sign']}{match['digits'].replace(',', '')}e{power}")
    if len(text) > _LONGEST_FRACTION:
        return None
    for pattern in _FRACTIONS:
        if match := pattern.fullmatch(text):
            top, bottom = (
                Fraction(match[part].strip("{}").replace(",", "")) for part in ("top", "bottom")
            )
            if bottom == 0 or (match["whole"] and not 0 < top < bottom):
                return None
            value = int(match["whole"] or 0) + top / bottom
            return -value if match["sign"] == "-" else value
    return None


def read_json(text: str) -> Any:
    """The object or list that a text spells, or None. `[1, 2]` is none: it may be an interval."""
    try:
        return json.loads(text) if text.startswith(("{", "[")) and '"' in text else None
    except (ValueError, RecursionError):
        return None


def _take_unit(pattern: re.Pattern[str], text: str) -> tuple[str, str]:
    match = pattern.search(text, max(0, len(text) - 60))
    if not match or _NOT_UNIT.search(match[0].replace(".", "")):
        return text, ""
    return text[: match.start()], match[0]
