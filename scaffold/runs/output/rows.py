"""A finished request as the columns of an output row."""

import dataclasses
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from scaffold.controllers.answers import extract_answer
from scaffold.controllers.base.method import as_output, is_whole
from scaffold.core.base.errors import describe
from scaffold.core.base.plain import plain
from scaffold.core.contracts.results import Generation, ScaffoldingOutput
from scaffold.core.scheduler.handle import ScaffoldingResult
from scaffold.core.trace.tree import Trace

RESULT_COLUMNS = ("text", "answer", "usage", "error")

Read = Callable[[Any], str | None]
"""`extract_answer`, perhaps told what kind of answer to expect."""


def result_columns(result: ScaffoldingResult, read: Read = extract_answer) -> dict[str, Any]:
    failed = result.error is not None
    return {
        "text": None if failed else text_of(result.output),
        "answer": None if failed else answer_of(result.output, result.trace, read),
        "usage": result.usage.model_dump(),
        "error": None if result.error is None else describe(result.error),
    }


def text_of(output: Any) -> str:
    """The output's text. Data, such as a dict or a list, is written as JSON."""
    text = getattr(output, "text", output)
    if isinstance(text, Mapping | list | tuple | BaseModel) or dataclasses.is_dataclass(text):
        return json.dumps(plain(text, lenient=True), ensure_ascii=False)
    return "" if text is None else str(text)


def answer_of(output: Any, trace: Trace | None, read: Read = extract_answer) -> Any:
    """The output's own `answer` if it has one, else the one that `read` finds in its text.

    The request's trace shows whether that text was cut.
    """
    if isinstance(output, Mapping) and "answer" in output:
        return plain(output["answer"], lenient=True)
    if not hasattr(output, "answer"):
        if getattr(output, "text", output) is None:
            return None
        nodes = () if trace is None else trace.walk()
        seen = [(n.task, n.result) for n in nodes if n.task and isinstance(n.result, Generation)]
        source = output if isinstance(output, Generation) else text_of(output)
        output = as_output(source, None, seen)
    if isinstance(output, ScaffoldingOutput) and read is not extract_answer:
        return plain(_read_again(output, read), lenient=True)
    return plain(output.answer, lenient=True)


def _read_again(output: ScaffoldingOutput, read: Read) -> Any:
    """An answer that is just the default reading of the text gives way to the better reader's."""
    source: str | Generation = output.text
    if output.generation is not None and not is_whole(output):
        source = output.generation.model_copy(update={"text": output.text})
    return read(source) if output.answer == extract_answer(source) else output.answer


def free_names(wanted: Iterable[str], taken: Collection[str]) -> dict[str, str]:
    """A column name for each wanted one. `answer` becomes `output_answer` if the input has one."""
    folded = {name.casefold() for name in taken}
    names = {}
    for name in wanted:
        names[name] = name
        while names[name] in folded:
            names[name] = f"output_{names[name]}"
    return names
