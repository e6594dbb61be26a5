"""Whether two answers name units that rule each other out. No unit is converted to another."""

import re
from collections.abc import Set

from scaffold.controllers.answers.notation import CURRENCY

# One unit to an entry, in all its spellings. A spelling may stand for several units.
_UNITS = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre kph,"
    "in inch inches, ft foot feet, yd yard, mi mile mph, acre, ha hectare,"
    "mg milligram, g gram, kg kilogram kilo, oz ounce, lb pound, ton tonne,"
    "ml milliliter millilitre, l liter litre, gal gallon, quart, pint, cup,"
    "s sec second, min minute, h hr hour mph kph, day, week, month, yr year,"
    "$ dollar usd buck, cent, € euro eur, £ pound gbp, ¥ yen yuan, ₹ rupee,"
    "% percent percentage,"
    "° circ deg degree, rad radian, c celsius, f fahrenheit, kelvin, 2 sq square, 3 cubic,"
    "profit gain increase, loss decrease"
)
_SPELLINGS = [set(unit.split()) for unit in _UNITS.split(",")]
_WORD = re.compile(r"[a-z]+|\S")
_NEXT_WORD = re.compile(r"[ /-]?(?!in \S)([a-zA-Z]+\b|[%°€£¥₹])")
_ENDING = re.compile(r"(?:s{1,2}(?:es?)?|(?<=[hioxz])es?)$")
# LaTeX, and words that name nothing: `5 in total` is no length.
_FILLER = re.compile(
    r"\\(?:text|mathrm|mbox)|\bin (?=[a-z])"
    r"|\b(?:a|all|altogether|approximately|are|each|exactly|is|left|of|only|overall|per|remaining"
    r"|the|total|units?)\b"
)


def units_clash(a: str, b: str) -> bool:
    """Each names a unit that the other lacks. So `cm` clashes with `km`, but not with nothing.

    Any other word, such as `apples`, is a unit of its own, unless the two share a unit that we
    know: `$5 a day` is `5 dollars daily`.
    """
    (known_a, others_a), (known_b, others_b) = _units(a), _units(b)
    if known_a & known_b:
        return _neither_holds_the_other(known_a, known_b)
    return _neither_holds_the_other(known_a | others_a, known_b | others_b)


def unit_between(before: str, after: str) -> str:
    """The unit that we know in the text on either side of a number, or nothing."""
    if before.endswith(tuple(CURRENCY)):
        return before[-1]
    end = 0
    while (word := _NEXT_WORD.match(after, end, 60)) and _units(word[1])[0]:
        end = word.end()
    return after[:end].strip(" -/")


def _neither_holds_the_other(x: Set[object], y: Set[object]) -> bool:
    return not (x <= y or y <= x)


def _units(text: str) -> tuple[set[int], set[str]]:
    """The known units by their place in the table, and the other words."""
    known, others = set(), set()
    for word in set(_WORD.findall(_FILLER.sub(" ", text.lower()))):
        singular = word.removesuffix("s") if len(word) > 2 else word
        if units := {unit for unit, names in enumerate(_SPELLINGS) if names & {word, singular}}:
            known |= units
        elif word.isalpha():
            others.add(_stem(word))
    return known, others


def _stem(word: str) -> str:
    """What a noun shares with its regular plural: `box` with `boxes`, `berry` with `berries`."""
    return _ENDING.sub("", word).replace("y", "i")
