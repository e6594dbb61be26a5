"""Grades a method's result, and each of its samples, by the answer key or the user's function."""

import copy
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from scaffold.controllers import extract_answer
from scaffold.controllers.base.method import as_output, is_whole
from scaffold.core.base.errors import BudgetExceeded, ConfigError, describe
from scaffold.core.base.scratch import scratch_table
from scaffold.core.contracts.results import Generation, ScaffoldingOutput
from scaffold.core.contracts.tasks import GenerationTask
from scaffold.core.scheduler.handle import ScaffoldingResult
from scaffold.core.trace.tree import Trace
from scaffold.runs.batch import failed_calls
from scaffold.runs.evaluation.answer_key import AnswerKey
from scaffold.runs.input.prompts import Row
from scaffold.runs.output.rows import answer_of, result_columns, text_of

GRADE_COLUMNS = (
    "expected", "correct", "any_correct", "sample_grades", "failed_samples", "cut_samples",
)  # fmt: skip

OwnGrader = Callable[[ScaffoldingOutput, dict[str, Any]], object]


@dataclass(frozen=True)
class GradedSample:
    text: str | None = None
    answer: Any = None
    correct: bool = False
    cut: bool = False
    error: str | None = None


class Grader:
    """`own` grades if it is given, and else `key` does. Equal samples are graded once."""

    def __init__(self, key: AnswerKey | None, own: OwnGrader | None) -> None:
        self._key = key
        self._own = own
        self._verdicts = scratch_table("verdicts (key BLOB PRIMARY KEY, correct INT)")

    def grade(
        self, row: Row, result: ScaffoldingResult, *, only_samples: bool
    ) -> tuple[dict[str, Any], list[GradedSample]]:
        """The result and grade columns of a row, and its samples.

        With `only_samples`, the samples are all that the method drew, in order. Otherwise they are
        its candidates.
        """
        read = extract_answer if self._key is None else self._key.reader(row)

        def graded(output: Any) -> GradedSample:
            if isinstance(output, BaseException):
                return GradedSample(error=describe(output))
            text, answer = text_of(output), answer_of(output, result.trace, read)
            sample = as_output(output) if isinstance(output, Generation) else output
            cut = isinstance(sample, ScaffoldingOutput) and not is_whole(sample)
            return GradedSample(text, answer, self._is_right(row, text, answer), cut)

        output = result.output if result.error is None else None
        chosen = [] if output is None else [graded(output)]
        counted = [graded(each) for each in getattr(output, "candidates", None) or ()]
        if only_samples and result.trace is not None:
            samples = [graded(each) for each in _drawn(result.trace)]
        else:
            lost = output.failed if isinstance(output, ScaffoldingOutput) and counted else 0
            samples = (counted or chosen) + [GradedSample(error="The sample failed.")] * lost
        grades = {
            "expected": self.expected(row),
            "correct": any(each.correct for each in chosen),
            "any_correct": any(each.correct for each in chosen + counted),
            "sample_grades": [each.correct for each in samples],
            "failed_samples": len(failed_calls(result)),
            "cut_samples": sum(each.cut for each in samples),
        }
        return result_columns(result, read) | grades, samples

    def grade_stored(
        self, row: Row, stored: Mapping[str, Any]
    ) -> tuple[dict[str, Any], list[GradedSample]]:
        """The same for a row that an earlier run wrote, of which only one text is left."""
        text, answer, expected = stored["text"] or "", stored["answer"], self.expected(row)
        correct = self._is_right(row, text, answer)
        still_holds = self._own is None and stored["expected"] == expected
        grades = {
            "expected": expected,
            "correct": correct,
            "any_correct": correct or (still_holds and bool(stored["any_correct"])),
            "sample_grades": (still_holds and stored["sample_grades"]) or [correct],
            "failed_samples": stored["failed_samples"] or 0,
            "cut_samples": stored["cut_samples"] or 0,
        }
        return {**stored, **grades}, [GradedSample(text, answer, correct)]

    def expected(self, row: Row) -> str | None:
        return None if self._key is None else self._key.expected(row)

    def close(self) -> None:
        self._verdicts.close()

    def _is_right(self, row: Row, text: str, answer: Any) -> bool:
        if self._own is None:
            return self._key is not None and self._key.matches(row, answer, text)
        key = hashlib.sha256(json.dumps([row.columns, text, answer]).encode()).digest()
        found = self._verdicts.execute("SELECT correct FROM verdicts WHERE key = ?", (key,))
        if (known := found.fetchone()) is not None:
            return bool(known[0])
        correct = _ask(self._own, ScaffoldingOutput(text=text, answer=answer), row)
        self._verdicts.execute("INSERT INTO verdicts VALUES (?, ?)", (key, correct))
        return correct


def _ask(grader: OwnGrader, output: ScaffoldingOutput, row: Row) -> bool:
    """A grader's fault stops the command, since counting it as wrong would skew the result."""
    try:
        verdict = grader(output, copy.deepcopy(row.columns))
    except Exception as error:
        error.add_note(f"The grader raised this for {row.place}.")
        raise
    if verdict not in (True, False):
        raise ConfigError(f"{row.place}: the grader must return True or False, not {verdict!r}.")
    return bool(verdict)


def _drawn(trace: Trace) -> list[ScaffoldingOutput | BaseException]:
    """The generation with which the method, or each of its branches, began.

    The list ends at the first that never ran to its end, or it would favour short samples.
    """
    drawn: list[ScaffoldingOutput | BaseException] = []
    for branch in trace.children:
        if branch.path[1] < 0 or not (branch.children or isinstance(branch.task, GenerationTask)):
            continue  # The vote's own counting.
        node = branch.children[0] if branch.children else branch
        if isinstance(node.task, GenerationTask) and isinstance(node.result, Generation):
            drawn.append(as_output(node.result, node.task.json_schema))
        elif node.error is not None and not isinstance(node.error, BudgetExceeded):
            drawn.append(node.error)
        else:
            break
    return drawn
