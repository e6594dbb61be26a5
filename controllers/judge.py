"""A model as the scorer: it reads a response and writes a rating."""

import re
import reprlib
from collections.abc import Callable
from statistics import fmean
from typing import Any

from scaffold import (
    BudgetExceeded,
    ConfigError,
    GenerationTask,
    RewardTask,
    Steps,
    WorkerError,
    run_parallel,
)
from scaffold.controllers.method import is_starved
from scaffold.controllers.templates import as_text, check_template, fill
from scaffold.core.errors import check_count
from scaffold.core.tasks import Tag, check_sampling

_TEMPLATE = """\
Rate how correct and complete the response is.

Question:
{prompt}

Response:
{response}

Give your reasons in brief. End with the line "Score: N", where N is from 0 to 10."""

_NUMBER = r"(-?\d+(?:\.\d+)?)"
_LABELLED = re.compile(rf"\b(?:score|rating)(?: is| of)?[\s:=*\"\[]{{1,8}}{_NUMBER}", re.IGNORECASE)
_RANGE = re.compile(r"(?:/| out of ) ?\d+|\b\d{1,3}(?: to |-)\d+")


def read_rating(reply: str) -> float | None:
    """The number after the last "Score:", else the last number. In `7/10` that is the 7."""
    found = _LABELLED.findall(reply) or re.findall(_NUMBER, _RANGE.sub(" ", reply))
    return float(found[-1]) if found else None


class Judge:
    """Scores a response by asking a model. The keyword arguments of a request do not reach it.

    Args:
        template: The question to the judge, with `{response}` and perhaps `{prompt}` in it.
        parse: Reads the score from the judge's reply, or returns None if there is none.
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
        **sampling: Any,
    ) -> None:
        check_template("A Judge's template", template, "response")
        check_count("n", n)
        if not callable(parse):
            raise ConfigError(f"parse must be a function of the judge's reply, not {parse!r}.")
        defaults = {"worker_tag": worker_tag, "max_tokens": 512, "temperature": 0.7 * (n > 1)}
        self._template = template
        self._parse = parse
        self._n = n
        self._sampling = check_sampling("Judge", defaults | sampling)

    def rate(self, task: RewardTask) -> Steps[float]:
        """The mean rating. In a method of your own, write `yield from judge.rate(task)`."""
        question = fill(self._template, prompt=as_text(task.prompt), response=task.response)
        ask = GenerationTask(prompt=question, **{**self._sampling, "data": task.data})
        outcomes = yield from run_parallel([ask] * self._n, return_exceptions=True)
        replies = [reply for reply in outcomes if not isinstance(reply, BaseException)]
        whole = [reply for reply in replies if not reply.budget_exceeded]
        if ratings := [r for reply in whole if (r := self._parse(reply.text)) is not None]:
            return fmean(ratings)
        if is_starved(outcomes) or len(whole) < len(replies):
            raise BudgetExceeded("The token budget ran out before the judge gave a score.")
        if isinstance(outcomes[0], BaseException):
            raise outcomes[0]
        raise WorkerError(
            f"The judge's reply holds no score: {reprlib.repr(outcomes[0].raw_text)}. "
            "Give the Judge a stronger model, more max_tokens, or another template or parse."
        )
