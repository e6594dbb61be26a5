"""What a sample does, for a vote on tool calls."""

import json
from typing import Any

from scaffold import ScaffoldingOutput
from scaffold.controllers.base.method import is_whole
from scaffold.core.base.plain import plain

NO_CALL = "no call"


def action_of(sample: ScaffoldingOutput) -> str | None:
    """The sample's calls as text that ignores their ids, their order and the order of keys.

    A text reply is `NO_CALL`. A sample that is empty, or was cut before it stated an answer, does
    neither: the calls that it would have made are unknown.
    """
    if is_whole(sample) and (calls := written_calls(sample)):
        return "\n".join(sorted(calls))
    has_replied = sample.answer is not None or (is_whole(sample) and sample.text.strip())
    return NO_CALL if has_replied else None


def written_calls(sample: ScaffoldingOutput) -> list[str]:
    calls = sample.generation.tool_calls if sample.generation else ()
    return [f"{call.name}({_canonical(call.arguments)})" for call in calls]


def _canonical(arguments: dict[str, Any]) -> str:
    # Read back, so that 2.0 is written as 2.
    values = json.loads(json.dumps(plain(arguments, lenient=True)), parse_float=_number)
    return json.dumps(values, sort_keys=True, ensure_ascii=False)


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
