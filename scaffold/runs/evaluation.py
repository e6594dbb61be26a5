"""Grades results against a file's right answers, which stay on this side of the method."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from scaffold.controllers import extract_answer, same_answer
from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.results import Usage
from scaffold.core.scheduler.handle import ScaffoldingResult
from scaffold.runs.batch import Totals
from scaffold.runs.input.prompts import Prompts, Row, Tiers
from scaffold.runs.output.rows import answer_of

GRADE_COLUMNS = ("expected", "correct", "any_correct")

_ANSWER_COLUMNS: Tiers = (
    ("answer",),
    ("final_answer", "expected_answer", "gold_answer", "correct_answer"),
    ("gold", "ground_truth", "target", "expected", "reference"),
    ("solution",),
)
_WORKED = re.compile(r"####|\\boxed|\\fbox|\n")
_Z_95 = 1.959963984540054


class Line(BaseModel):
    """One method at one n. Shares run from 0 to 1, and a failed question counts as wrong."""

    method: str
    n: int | None
    correct: int
    failed: int
    accuracy: float
    interval: tuple[float, float]
    pass_at_n: float
    tokens_per_question: float
    usage: Usage
    seconds: float


class Report(BaseModel):
    """Every later release must read this. So add only optional fields, and rename none."""

    format: Literal["scaffold-eval"] = "scaffold-eval"
    version: int = 1
    input: str
    questions: int
    settings: dict[str, Any]
    results: list[Line]


class AnswerKey:
    """Finds the column of right answers, and checks that no prompt gives them away."""

    def __init__(self, prompts: Prompts, column: str | None = None) -> None:
        self.column = prompts.find_column(column, _ANSWER_COLUMNS, "--answer-column")
        for name in prompts.used:
            if name == self.column or name.casefold() == "solution":
                raise ConfigError(f"The prompt would show the model {name!r}. Leave it out.")
        for row in prompts:
            self.expected(row)
            if not isinstance(row.prompt, str) and row.prompt[-1]["role"] == "assistant":
                raise ConfigError(f"{row.place}: the chat ends with the answer. Drop that turn.")

    def expected(self, row: Row) -> str:
        """The cell as it is, or the final answer if it holds a worked solution."""
        value = row.columns.get(self.column)
        text = str(value).strip() if isinstance(value, str | int | float) else ""
        answer = extract_answer(text) if _WORKED.search(text) else text
        if not answer:
            raise ConfigError(f"{row.place}: {self.column!r} holds no answer as text or a number.")
        return answer


@dataclass
class Grader:
    key: AnswerKey
    correct: int = 0
    any_correct: int = 0

    def grade(self, row: Row, result: ScaffoldingResult) -> dict[str, Any]:
        """Count a result, and return its `GRADE_COLUMNS`."""
        expected = self.key.expected(row)

        def is_right(output: Any) -> bool:
            answer = answer_of(output, result.trace)
            return answer is not None and same_answer(str(answer), expected)

        output = result.output if result.error is None else None
        correct = is_right(output)
        any_correct = correct or any(map(is_right, getattr(output, "candidates", None) or ()))
        self.correct += correct
        self.any_correct += any_correct
        return {"expected": expected, "correct": correct, "any_correct": any_correct}

    def grade_stored(self, row: Row, stored: dict[str, Any]) -> dict[str, Any]:
        """The same for a row that an earlier run wrote, of which only one answer is left."""
        expected, answer = self.key.expected(row), stored["answer"]
        correct = answer is not None and same_answer(str(answer), expected)
        any_correct = correct or (stored["expected"] == expected and bool(stored["any_correct"]))
        self.correct += correct
        self.any_correct += any_correct
        return {"expected": expected, "correct": correct, "any_correct": any_correct}

    def line(self, method: str, n: int | None, totals: Totals, seconds: float) -> Line:
        return Line(
            method=method,
            n=n,
            correct=self.correct,
            failed=totals.failed,
            accuracy=self.correct / totals.rows,
            interval=wilson_interval(self.correct, totals.rows),
            pass_at_n=self.any_correct / totals.rows,
            tokens_per_question=totals.usage.completion_tokens / totals.rows,
            usage=totals.usage,
            seconds=round(seconds, 3),
        )


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """The 95% score interval (Wilson 1927), which holds up for few trials and near 0 or 1."""
    square = _Z_95**2
    centre = successes + square / 2
    half = _Z_95 * math.sqrt(successes * (trials - successes) / trials + square / 4)
    low, high = (centre - half) / (trials + square), (centre + half) / (trials + square)
    return 0.0 if successes == 0 else low, 1.0 if successes == trials else high
