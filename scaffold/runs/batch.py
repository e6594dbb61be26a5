"""Sends a file's rows through a `ScaffoldingLlm`, and pairs each with its result."""

import inspect
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import takewhile, tee
from typing import Any

from scaffold.core.base.errors import BudgetExceeded, CostLimitReached, JournalError, describe
from scaffold.core.contracts.controller import AnyController, Controller
from scaffold.core.contracts.request import Request
from scaffold.core.contracts.results import NO_USAGE, Usage
from scaffold.core.contracts.tasks import CallTask, GenerationTask, RewardTask, ScoreTask
from scaffold.core.llm import ScaffoldingLlm
from scaffold.core.scheduler.handle import ScaffoldingResult
from scaffold.core.trace.tree import Trace
from scaffold.runs.input.prompts import Row


@dataclass
class Totals:
    rows: int = 0
    failed: int = 0
    usage: Usage = NO_USAGE

    def add(self, values: Mapping[str, Any]) -> None:
        """Count a row by its result columns."""
        self.rows += 1
        self.failed += values["error"] is not None
        self.usage += Usage(**values["usage"])


def run_rows(
    llm: ScaffoldingLlm,
    rows: Iterable[Row],
    request_of: Callable[[Row], Request],
    *,
    with_gaps: bool = False,
) -> Generator[tuple[Row, ScaffoldingResult], None, None]:
    """In input order, with only a bounded number of rows in memory.

    The first row that the cost limit stops ends the pass. With `with_gaps`, the rows that finished
    after it come first, for an output that has no journal to keep them.
    """
    stop: CostLimitReached | None = None
    ahead, behind = tee(takewhile(lambda row: stop is None, rows))
    with closing(llm.generate_iter(map(request_of, ahead), progress=False)) as results:
        for result in results:
            if isinstance(result.error, JournalError):  # Further work could not be kept.
                raise result.error
            row = next(behind)
            if isinstance(result.error, CostLimitReached):
                stop = result.error
            elif stop is None or with_gaps:
                yield row, result
    if stop is not None:
        raise stop


def output_row(row: Row, values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return row.columns | {name: values[key] for key, name in names.items()}


def passed_over(result: ScaffoldingResult) -> BaseException | None:
    """The error of a model call that failed, if the method has answered without it."""
    return next(iter(failed_calls(result)), None) if result.error is None else None


def failed_calls(result: ScaffoldingResult) -> list[BaseException]:
    """The errors of a request's model calls. A spent budget is no failure."""
    return [
        node.error
        for node in (result.trace.walk() if result.trace else ())
        if isinstance(node.task, GenerationTask | RewardTask | ScoreTask)
        and node.error is not None
        and not isinstance(node.error, BudgetExceeded)
    ]


def setback(result: ScaffoldingResult, stored: Mapping[str, Any] | None) -> str | None:
    """Why a stored row is better than this result, if it is."""
    if stored is None or stored["error"] is not None:
        return None
    if result.error is not None:
        return describe(result.error)
    if result.output is None:
        return "The method returned None." if stored["text"] else None
    nodes = list(result.trace.walk()) if result.trace else []
    lost = [node.error for node in nodes if node.error is not None and _is_lost(node)]
    # With every token of the stored row replayed, the result can only have gained samples.
    replayed = sum(node.usage.completion_tokens for node in nodes if node.replayed)
    has_all = 0 < stored["usage"]["completion_tokens"] <= replayed
    return describe(lost[0]) if lost and not has_all else None


def _is_lost(node: Trace) -> bool:
    """A worker's task that failed, or any work that ran out of time."""
    is_call = node.task is not None and not isinstance(node.task, CallTask)
    is_fault = node.status == "failed" and not isinstance(node.error, BudgetExceeded)
    return is_fault and (is_call or isinstance(node.error, TimeoutError))


def requests_for(controller: AnyController) -> Callable[[Row], Request]:
    """Makes a row's request, with its other columns if the controller takes `data`."""
    if _takes_data(controller):
        return lambda row: Request(row.prompt, data=row.data)
    return lambda row: Request(row.prompt)


def _takes_data(controller: AnyController) -> bool:
    function = controller.generate if isinstance(controller, Controller) else controller
    try:
        inspect.signature(function).bind_partial("prompt", data=None)
    except TypeError:
        return False
    return True
