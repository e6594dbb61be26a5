"""The answer that a reply implies in its closing sentences, where it states none."""

import re

from scaffold.controllers.answers.choices import letter_of, mentioned, read_letter
from scaffold.controllers.answers.kinds import Wanted
from scaffold.controllers.answers.notation import CURRENCY
from scaffold.controllers.answers.scan import DECLINING, MATH, WINDOW, WORD, inside, narrow
from scaffold.controllers.answers.values import NUMBER, number_text, result_of, value_at

# The number of an item in a list belongs to no sentence.
_SENTENCE_END = re.compile(
    r"(?<=[.!?]) +|(?<=[。\uff01\uff1f])|(?:\A|\n) *\d\d?[.)] (?=[^\W\d])|\n"
)
_ASIDE = re.compile(
    r"^\(?note\b ?:|\b(?:hope|let me know|feel free|would you like|anything else)\b", re.I
)
GIVING_UP = re.compile(
    rf"{DECLINING.pattern}|not enough information|无法(?:确定|回答|从)"
    r"|(?:cannot|can't|unable to|impossible to) (?:be )?(?:tell|say|answer|determine|solve)",
    re.IGNORECASE,
)
_DENIAL = re.compile(r"\b(?:not|incorrect|wrong|false|fails?)\b|n't|错误|不正确", re.IGNORECASE)
_VERDICT = re.compile(r"(yes|no|true|false)(?:[.,!:;]|$)", re.IGNORECASE | re.MULTILINE)

_IS = r"(?:\b(?:is|are|was|were|be|been|ist|est|es|é|è)\b:?|'s) "
_NAME = r"[A-ZÀ-ÞА-Я][^\W\d_]+(?:[ -](?:(?:of|de|da|van|von) )?[A-ZÀ-ÞА-Я][^\W\d_]+){0,3}"
_LONE = re.compile(rf"([^\W\d_]{{2,20}}|{_NAME})[.!。]?")
_NAMED = re.compile(
    rf"{_IS}(?:the )?\"?({_NAME})\"?(?:[.!]?$|,| \(| (?:since|because|which|in|from)\b)"
    rf"|^(?:(?:So|Thus|Therefore|Hence),? )?(?!(?:It|Th\w+|He|She|Here|Wh\w+)\b)({_NAME})"
    r" (?:is|was|has been) the\b"
)
_LETTERED = re.compile(
    rf"(?:{_IS}|\b(?:to|matches|with|so) )(?:(?:option|choice) \(?|[\"(])([A-J])\b(?!\) ?[-+*/^(])"
    rf"|{_IS}([A-J])\.?$|([A-J])(?:选项|项)?是?正确"
)
_PREDICATE = re.compile(rf".*{_IS}(.+?)[.!]?", re.DOTALL)
_ALGEBRA = re.compile(r"[\^√π<>≤≥]|sqrt|\d[a-z] ?[-+]|^[(\[].*,.*[)\]]$")
_WORDY = re.compile(rf"{WORD.pattern}|\$|\b(?:is|of|in|to|at|[Ss]o|[ck]m|ft)\b")

_RESULT = re.compile(rf"= ?\\?[{CURRENCY}]?$")
# What stands before a number that points to something, and counts nothing.
_REFERENCE = re.compile(
    r"\b(?:step|part|chapter|section|figure|table|option|rule|question|statement|article) \(?$",
    re.IGNORECASE,
)
_ERA = re.compile(r"\b(?:since|after|before|until|from|seit|depuis|desde) $|,[^,]* in $", re.I)
_YEAR = re.compile(r"1\d{3}|20\d\d")
# What stands before a number that only qualifies another, as in "6 peaches in 3 hours".
_QUALIFIER = re.compile(
    r"\b(?:after|during|every|in|over|per|within|with|out of|(?P<weak>for|from|to|on|at))"
    rf"(?: (?:the|all|his|her|their|its))? \\?[{CURRENCY}]?$"
)


def conclusion(reply: str, wanted: Wanted) -> str | None:
    reply = narrow(reply).strip()
    if not reply or wanted.kind == "json":
        return None
    if wanted.kind == "choice" and (letter := _lone_option(reply, wanted)):
        return letter
    if wanted.kind != "number" and (short := _short_reply(reply, wanted)):
        return letter_of(short, wanted.choices) if wanted.kind == "choice" else short

    tail = reply[-3 * WINDOW :]
    sentences = _sentences(tail)
    results = [
        number_text(number)
        for number in NUMBER.finditer(tail)
        if _RESULT.search(_before(number, tail))
    ]
    for distance, sentence in enumerate(reversed(sentences)):
        if GIVING_UP.search(sentence):
            return None
        # Further from the end, a number is a result only if a sum gave it.
        is_near = distance < 3 or not set(results).isdisjoint(_numbers(sentence))
        if is_near and (answer := _implied(sentence, wanted, results[-1] if results else None)):
            return answer
    if wanted.kind == "text" and sentences and len(sentences[-1].split()) <= 8:
        is_short = len(reply) <= WINDOW and len(reply.split()) <= 8
        return (reply if is_short else sentences[-1]).rstrip(".!。") or None
    return None


def _lone_option(reply: str, wanted: Wanted) -> str | None:
    letter = read_letter(reply, "exact", wanted) if len(reply) <= 3 else None
    return letter or letter_of(reply, wanted.choices)


def _short_reply(reply: str, wanted: Wanted) -> str | None:
    """A reply that is only a yes or no, a name or a formula."""
    # A long reply that opens with "Yes, I can help" is about something else.
    if (verdict := _VERDICT.match(reply)) and (len(reply) < 100 or not NUMBER.search(reply)):
        return verdict[1]
    if len(reply) > WINDOW:
        return None
    if lone := _LONE.fullmatch(reply):
        return lone[1]
    if wanted.kind == "formula" and "\n" not in reply and not _WORDY.search(reply):
        return reply.rstrip(".") or None
    math = MATH.match(reply)
    return inside(math) or None if math and not reply[math.end() :].strip(".") else None


def _sentences(text: str) -> list[str]:
    """The sentences that tell something. A formula over several lines is not split."""
    text = MATH.sub(lambda math: math[0].replace("\n", " "), text)
    sentences = (sentence.strip() for sentence in _SENTENCE_END.split(text))
    return [
        sentence
        for sentence in sentences
        if any(map(str.isalnum, sentence))
        and not sentence.endswith(("?", "\uff1f"))
        and not _ASIDE.search(sentence)
    ]


def _implied(sentence: str, wanted: Wanted, result: str | None) -> str | None:
    is_denied = _DENIAL.search(sentence) is not None
    lettered = None if is_denied else _LETTERED.search(sentence)
    if wanted.kind == "choice":
        if is_denied:
            return None
        named = f"({''.join(lettered.groups(''))})" if lettered else sentence
        # A box has been read already, with its unit.
        value = None if "\\boxed" in sentence else _quantity(sentence, wanted, result)
        return mentioned(named, wanted.choices) or (value and letter_of(value, wanted.choices))
    if wanted.kind is None and lettered:
        return "".join(lettered.groups(""))
    name = _NAMED.search(sentence) if wanted.allows("text") else None
    if wanted.kind == "text":
        if name:
            return "".join(name.groups(""))
        predicate = _PREDICATE.fullmatch(sentence)
        is_phrase = predicate and not is_denied and len(predicate[1].split()) <= 5
        return predicate[1].strip("\"'") if predicate and is_phrase else None
    # A name that closes a calculation, as in "The winner is Tom", would hide its result.
    quantity = _quantity(sentence, wanted, result)
    is_aside = name and name[0].endswith(",") and not NUMBER.search(sentence, 0, name.end())
    if name and result is None and (is_aside or not quantity or _YEAR.fullmatch(quantity)):
        return "".join(name.groups(""))
    return quantity


def _quantity(sentence: str, wanted: Wanted, result: str | None) -> str | None:
    """The number or formula that a sentence is about. `result` is that of the reply's last sum."""
    if predicate := _PREDICATE.fullmatch(sentence):
        if math := MATH.fullmatch(predicate[1]):
            return result_of(inside(math))
        if _ALGEBRA.search(predicate[1]) and not _WORDY.search(predicate[1]):
            return result_of(predicate[1])

    numbers = [each for each in NUMBER.finditer(sentence) if not _is_stray(each, sentence, wanted)]
    if not numbers:
        return None
    qualifiers = [_QUALIFIER.search(_before(number, sentence)) for number in numbers]
    if qualifiers[-1]:
        restated = [number for number in numbers if number_text(number) == result]
        pairs = zip(numbers, qualifiers, strict=True)
        main = [number for number, qualifier in pairs if not qualifier or qualifier["weak"]]
        numbers = restated or main or numbers
    return value_at(numbers[-1], sentence)


def _is_stray(number: re.Match[str], sentence: str, wanted: Wanted) -> bool:
    before = _before(number, sentence)
    is_date = wanted.kind != "number" and _YEAR.fullmatch(number[0]) and _ERA.search(before)
    return bool(is_date or _REFERENCE.search(before))


def _numbers(text: str) -> list[str]:
    return [number_text(number) for number in NUMBER.finditer(text)]


def _before(number: re.Match[str], text: str) -> str:
    return text[max(0, number.start() - 40) : number.start()]
