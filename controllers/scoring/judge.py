"""A model as the scorer: it reads a response and writes a rating."""

import re
import reprlib
from collections.abc import Callable
from statistics import fmean
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from scaffold import (
    BudgetExceeded,
    ConfigError,
    Generation,
    GenerationTask,
    RewardTask,
    Steps,
    WorkerError,
    run_parallel,
)
from scaffold.controllers.answers.extract import is_cut
from scaffold.controllers.base.method import MOST_SAMPLES, is_starved
from scaffold.controllers.base.templates import check_template, quote
from scaffold.core.base.errors import check_count
from scaffold.core.contracts.results import Scale, is_outside
from scaffold.core.contracts.tasks import Tag, check_sampling

_TEMPLATE = """\
Rate how correct and complete the response is.

Question:
{prompt}

Response:
{response}

Give your reasons in brief. End with the line "Score: N", where N is from 0 to 10."""

_NUMBER = r"(-?\d+(?:\.\d+)?)"
_LABELLED = re.compile(rf"\b(?:score|rating)(?: is| of)?[\s:=*\"\[]{{1,8}}{_NUMBER}", re.IGNORECASE)
# With no label, a number is a rating if it stands apart, or the words around it make it one.
_UNLABELLED = re.compile(
    rf"(?:\[\[|<(?:score|rating)> ?|\\boxed\{{|\[RESULT\] ?"
    rf"|\b(?:give|rate|grade|award|deserve)s?(?: it| this| the)?(?: response| answer)?(?: as)?"
    rf"(?<!gives)(?: an?)? \**){_NUMBER}"
    rf"|(?<![\d.]){_NUMBER}(?: ?/ ?(?:5|10|100)\b(?=[ *.)]*$)| out of \d| stars?\b|,? on a scale)"
    rf"|(?:^|(?<=[.!] ))(?:[^\W\d]{{2,20}}: )?[ *]{{0,4}}{_NUMBER}(?:[ *.]{{0,4}}$| - [A-Za-z])",
    re.IGNORECASE | re.MULTILINE,
)
_RANGE = re.compile(r"\b(?:from|between|scale of|scale) \(?(\d{1,3})(?: to |-| and )(\d{1,3})\b")
_SCORE_LINE = re.compile(r"^[ *#]{0,8}(?:final )?(?:score|rating)[ *]{0,4}[:=]", re.I | re.M)
_ABOVE_ONE = re.compile(r"(?<![\d.])(?:[2-9]|1\d)")
_ENDINGS = ("0 and 1", "5 and 2")  # Two ways in which a reply that was cut may have gone on.
_ROOM_TO_THINK = 8192


def read_rating(reply: str) -> float | None:
    """The number after the last "Score:", else the last that reads as a rating, as in `7/10`."""
    found = _LABELLED.findall(reply) or ["".join(each) for each in _UNLABELLED.findall(reply)]
    return float(found[-1]) if found else None


class Judge:
    """Scores a response by asking a model. The keyword arguments of a request do not reach it.

    Args:
        template: The question to the judge, with `{response}` and perhaps `{prompt}` in it.
        parse: Reads the score from the judge's reply, or returns None if there is none.
        scale: The lowest and highest rating, as `Reward.scale`. A number outside it is no rating.
            It is (0, 10) if `template` and `parse` are the defaults.
        n: How many ratings to average.
        sampling: Fields of `GenerationTask`. One rating is greedy, and several are sampled.
    """

    def __init__(
        self,
        template: str = _TEMPLATE,
        *,
        worker_tag: Tag = "generation",
        parse: Callable[[str], float | None] = read_rating,
        n: int = 1,
        scale: Scale | None = None,
        **sampling: Any,
    ) -> None:
        check_template("A Judge's template", template, "response")
        check_count("n", n)
        if n > MOST_SAMPLES:
            raise ConfigError(f"A Judge takes an n of at most {MOST_SAMPLES}, not {n}.")
        if not callable(parse):
            raise ConfigError(f"parse must be a function of the judge's reply, not {parse!r}.")
        defaults = {"worker_tag": worker_tag, "max_tokens": 512, "temperature": 0.7 * (n > 1)}
        self._template = template
        self._parse = parse
        self._n = n
        self._stated = _check_scale(scale)
        if scale is None and template == _TEMPLATE and parse is read_rating:
            self._stated = (0, 10)
        # Where the template asks for "1 to 5", a rating of 1 is no sign of a probability.
        has_range = parse is read_rating and _ABOVE_ONE.search(template)
        self._scale: Scale | Literal["rating"] | None = self._stated
        if self._scale is None and has_range:
            self._scale = "rating"
        self._bounds = self._stated
        if self._scale == "rating" and len(ranges := set(_RANGE.findall(template))) == 1:
            low, high = map(float, ranges.pop())
            self._bounds = (low, high) if low <= 1 < high else None
        self._sampling = check_sampling("Judge", defaults | sampling)
        self._may_lengthen = "max_tokens" not in sampling
        if "temperature" not in sampling:  # Some reasoning models refuse any but their own.
            self._sampling["optional"] = (*self._sampling.get("optional", ()), "temperature")

    def rate(self, task: RewardTask) -> Steps[float]:
        """The mean rating. In a method of your own, write `yield from judge.rate(task)`."""
        response = task.response
        if _SCORE_LINE.search(response):  # As a quotation, it cannot pass for the judge's verdict.
            response = "\n".join(f"> {line}" for line in response.splitlines())
        question = quote(self._template, task.prompt, response=response)
        ask = GenerationTask(prompt=question, **{**self._sampling, "data": task.data})
        outcomes = yield from run_parallel([ask] * self._n, return_exceptions=True)
        if self._may_lengthen and all(map(_is_all_thought, outcomes)):
            ask = ask.model_copy(update={"max_tokens": _ROOM_TO_THINK})
            outcomes = yield from run_parallel([ask] * self._n, return_exceptions=True)
        replies = [reply for reply in outcomes if not isinstance(reply, BaseException)]
        whole = [reply for reply in replies if not reply.budget_exceeded]
        if ratings := [r for reply in whole if (r := self._read(reply, task)) is not None]:
            return fmean(ratings)
        if is_starved(outcomes) or len(whole) < len(replies):
            raise BudgetExceeded("The token budget ran out before the judge gave a score.")
        if isinstance(outcomes[0], BaseException):
            raise outcomes[0]
        raise WorkerError(
            f"The judge's reply holds no score: {reprlib.repr(outcomes[0].raw_text)}. "
            "Give the Judge a stronger model, more max_tokens, or another template, parse or scale."
        )

    def _read(self, reply: Generation, task: RewardTask) -> float | None:
        is_ours = self._parse is read_rating
        text = _without_echoes(reply.text, task.response) if is_ours else reply.text
        # A user's `parse` may be made for a reply of one word, which max_tokens then ends.
        if is_cut(reply) and (is_ours or len(text.split()) != 1):
            rating = self._read_cut(text)
        else:
            rating = self._parse(text)
        return None if rating is None or is_outside(rating, self._bounds) else rating

    def _read_cut(self, text: str) -> float | None:
        """A rating counts if more text would not change it, as it would a last number."""
        try:
            ratings = {self._parse(text + ending) for ending in ("", *_ENDINGS)}
        except (ValueError, LookupError):  # A `parse` that expects a whole reply.
            return None
        return ratings.pop() if len(ratings) == 1 else None


def _is_all_thought(reply: Generation | BaseException) -> bool:
    """Whether `max_tokens` ended the reply within a thought, which a host may not show."""
    if isinstance(reply, BaseException) or reply.budget_exceeded:
        return False
    has_thought = bool(reply.reasoning or reply.usage.reasoning_tokens)
    return has_thought and reply.finish_reason == "length" and not reply.text


def _without_echoes(reply: str, response: str) -> str:
    """The reply without the scores that it quotes from the response. Its own open a line."""
    claimed = set(_LABELLED.findall(response))

    def unless_quoted(line: str) -> str:
        if _SCORE_LINE.match(line):
            return line
        return _LABELLED.sub(lambda match: "" if match[1] in claimed else match[0], line)

    return "\n".join(map(unless_quoted, reply.split("\n")))


def _check_scale(scale: object) -> Scale | None:
    try:
        return None if scale is None else TypeAdapter[Scale](Scale).validate_python(scale)
    except ValidationError:
        raise ConfigError(
            'scale must be the lowest and the highest rating, such as (0, 10), or "probability" '
            f'or "logit"; not {scale!r}.'
        ) from None
