"""What an evaluation found. Later releases must read it: add optional fields, and rename none."""

import re
from typing import Any, Literal

from pydantic import BaseModel, Field

from scaffold.core.contracts.results import Usage


class Difference(BaseModel):
    """A method's accuracy less greedy's, on the same questions.

    Attributes:
        wins: The questions that only the method got right.
        losses: Those that only greedy got right.
    """

    value: float
    interval: tuple[float, float]
    wins: int
    losses: int


class Figures(BaseModel):
    """One method on some questions. Shares run from 0 to 1, and a failed question is wrong."""

    questions: int | None = None
    correct: int
    failed: int
    accuracy: float
    interval: tuple[float, float]
    vs_greedy: Difference | None = None
    pass_at_n: float
    pass_at_k: dict[int, float] = {}
    failed_samples: int = 0
    cut_samples: int = 0
    tokens_per_question: float
    usage: Usage


class _Name(BaseModel):
    method: str
    n: int | None


class Line(Figures, _Name):
    """One method at one n, on all the questions and on each group of them.

    `left_out` has the fields that we chose for its tasks, and that a model did not take.
    """

    seconds: float
    groups: dict[str, Figures] = {}
    left_out: list[str] = Field(default=[], exclude_if=lambda names: not names)

    @property
    def is_sampled_baseline(self) -> bool:
        return self.method == "greedy" and "temperature" in self.left_out

    @property
    def label(self) -> str:
        return "greedy (sampled)" if self.is_sampled_baseline else self.method


class Report(BaseModel):
    """`spent` counts a sample once, however many methods used it."""

    format: Literal["scaffold-eval"] = "scaffold-eval"
    version: int = 1
    input: str
    questions: int
    settings: dict[str, Any]
    results: list[Line]
    spent: Usage | None = None


def run_name(method: str, n: int | None) -> str:
    return method if n is None else f"{method}-{n}"


def file_name(method: str, n: int | None) -> str:
    """The output in an evaluation's folder that holds this run's rows."""
    return re.sub(r"[^\w-]+", "-", run_name(method, n)).strip("-") + ".jsonl"
