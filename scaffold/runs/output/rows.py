"""A finished request as the columns of an output row."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from scaffold.controllers.base.method import as_output
from scaffold.core.base.errors import describe
from scaffold.core.base.plain import plain
from scaffold.core.contracts.results import Generation
from scaffold.core.scheduler.handle import ScaffoldingResult
from scaffold.core.trace.tree import Trace

RESULT_COLUMNS = ("text", "answer", "usage", "error")


def result_columns(result: ScaffoldingResult) -> dict[str, Any]:
    failed = result.error is not None
    return {
        "text": None if failed else result.text,
        "answer": None if failed else answer_of(result.output, result.trace),
        "usage": result.usage.model_dump(),
        "error": None if result.error is None else describe(result.error),
    }


def answer_of(output: Any, trace: Trace | None) -> Any:
    """The output's own `answer` if it has one, else the one in its text.

    The request's trace shows whether that text was cut.
    """
    if isinstance(output, Mapping) and "answer" in output:
        return plain(output["answer"], lenient=True)
    if hasattr(output, "answer"):
        return plain(output.answer, lenient=True)
    text = getattr(output, "text", output)
    if text is None:
        return None
    nodes = () if trace is None else trace.walk()
    seen = [(n.task, n.result) for n in nodes if n.task and isinstance(n.result, Generation)]
    return as_output(output if isinstance(output, Generation) else str(text), None, seen).answer


def free_names(wanted: Iterable[str], taken: Collection[str]) -> dict[str, str]:
    """A column name for each wanted one. `answer` becomes `output_answer` if the input has one."""
    folded = {name.casefold() for name in taken}
    names = {}
    for name in wanted:
        names[name] = name
        while names[name] in folded:
            names[name] = f"output_{names[name]}"
    return names
