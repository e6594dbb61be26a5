"""Sums graded rows into the lines of a report, and keeps none of the rows."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from scaffold.core.base.errors import ConfigError
from scaffold.core.base.scratch import scratch_table
from scaffold.runs.batch import Totals
from scaffold.runs.evaluation.report import Difference, Figures, Line
from scaffold.runs.evaluation.statistics import paired_interval, pass_at_each_k, wilson_interval
from scaffold.runs.input.columns import value_at
from scaffold.runs.input.prompts import Prompts, Row

_MOST_GROUPS = 1000


class Scoreboard:
    """Takes the rows of one method after another, greedy's first."""

    def __init__(self, prompts: Prompts, group_by: str | None) -> None:
        self._group_by = None if group_by is None else prompts.header.find(group_by)
        self._greedy_right = scratch_table("questions (number INT PRIMARY KEY)")
        self._has_greedy = False
        self._all = _Counts()
        self._groups: dict[str, _Counts] = defaultdict(_Counts)
        groups = set()
        for row in prompts if group_by else ():
            groups.add(self._group_of(row))
            if len(groups) > _MOST_GROUPS:
                raise ConfigError(
                    f"{group_by!r} has over {_MOST_GROUPS:,} values. Group by a subject or a level."
                )

    def add(self, row: Row, values: Mapping[str, Any]) -> None:
        """Count a row by its result and grade columns."""
        number, greedy = (self._all.totals.rows,), None
        if self._has_greedy:
            found = self._greedy_right.execute("SELECT 1 FROM questions WHERE number = ?", number)
            greedy = found.fetchone() is not None
        elif values["correct"]:
            self._greedy_right.execute("INSERT INTO questions VALUES (?)", number)
        self._all.add(values, greedy)
        if self._group_by is not None:
            self._groups[self._group_of(row)].add(values, greedy)

    def finish(self, method: str, n: int | None, seconds: float) -> Line:
        """The line for the rows since the last call."""
        groups = {name: counts.figures() for name, counts in sorted(self._groups.items())}
        figures = dict(self._all.figures())
        self._has_greedy, self._all = True, _Counts()
        self._groups.clear()
        return Line(method=method, n=n, seconds=round(seconds, 3), groups=groups, **figures)

    def close(self) -> None:
        self._greedy_right.close()

    def _group_of(self, row: Row) -> str:
        value = value_at(row.columns, str(self._group_by))
        if value is None or isinstance(value, str):
            return (value or "").strip() or "(none)"
        return json.dumps(value, ensure_ascii=False)


class _Counts:
    def __init__(self) -> None:
        self.totals = Totals()
        self._sums: Counter[str] = Counter()
        self._pairs: Counter[tuple[bool, bool]] = Counter()  # The method's grade, and greedy's.
        # How many questions have so many right among their first so many samples.
        self._right_among_first: dict[int, Counter[int]] = defaultdict(Counter)

    def add(self, values: Mapping[str, Any], greedy: bool | None) -> None:
        self.totals.add(values)
        for name in ("correct", "any_correct", "failed_samples", "cut_samples"):
            self._sums[name] += values[name]
        if greedy is not None:
            self._pairs[values["correct"], greedy] += 1
        right = 0
        for count, grade in enumerate(values["sample_grades"], 1):
            right += grade
            self._right_among_first[count][right] += 1

    def figures(self) -> Figures:
        rows, correct = self.totals.rows, self._sums["correct"]
        return Figures(
            questions=rows,
            correct=correct,
            failed=self.totals.failed,
            accuracy=correct / rows,
            interval=wilson_interval(correct, rows),
            vs_greedy=self._difference() if self._pairs else None,
            pass_at_n=self._sums["any_correct"] / rows,
            pass_at_k=self._pass_at_k(),
            failed_samples=self._sums["failed_samples"],
            cut_samples=self._sums["cut_samples"],
            tokens_per_question=self.totals.usage.completion_tokens / rows,
            usage=self.totals.usage,
        )

    def _difference(self) -> Difference:
        wins, losses, rows = self._pairs[True, False], self._pairs[False, True], self.totals.rows
        interval = paired_interval(wins, losses, rows)
        return Difference(value=(wins - losses) / rows, interval=interval, wins=wins, losses=losses)

    def _pass_at_k(self) -> dict[int, float]:
        """From as many samples as every question has.

        A method that stops early draws more where its samples disagree, so using all that it drew
        would bias the estimate. A question that failed before its first sample adds zero.
        """
        firsts = self._right_among_first
        if not firsts:
            return {}
        size = max(size for size, counts in firsts.items() if counts.total() == firsts[1].total())
        sums = [0.0] * size
        for right, times in sorted(firsts[size].items()):
            for place, chance in enumerate(pass_at_each_k(size, right)):
                sums[place] += times * chance
        return {k: total / self.totals.rows for k, total in enumerate(sums, 1)}
