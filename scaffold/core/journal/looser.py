"""Finds the calls of version 1 that were sent with less than they are sent with today.

Methods that write in pieces then overlooked the `max_tokens` and `stop` in a worker's defaults, so
their tasks now have other keys. An answer that never reached those limits is still the answer.
`ToolUse` then sent a turn back without its thought. What the model said next was paid for too.

Later lines are not matched in this way. When a user lowers a limit, to replay the short samples and
draw the long ones again would favour short answers.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from scaffold.core.contracts.results import Generation
from scaffold.core.contracts.tasks import GenerationTask, Task
from scaffold.core.journal.records import TaskEnd

_T = TypeVar("_T", bound=Task[Any])


def without_thoughts(task: _T) -> Iterator[_T]:
    """The task without the thoughts of its last tool turns. Earlier ones may be the user's own."""
    prompt = getattr(task, "prompt", None)
    chat = list(prompt) if isinstance(prompt, list) else []
    for index, turn in reversed(list(enumerate(chat))):
        if isinstance(turn, dict) and turn.keys() >= {"tool_calls", "reasoning_content"}:
            chat[index] = {name: turn[name] for name in turn if name != "reasoning_content"}
            yield task.model_copy(update={"prompt": chat.copy()})


def as_recorded(
    task: GenerationTask, record: TaskEnd, defaults: Mapping[str, Any]
) -> GenerationTask | None:
    """The task with the record's limits, if the worker's defaults explain how they differ."""
    fields = record.get("task", {})
    cap, stops = fields.get("max_tokens"), fields.get("stop")
    if not isinstance(cap, int | None) or not isinstance(stops, list | None):
        return None
    if cap != task.max_tokens:
        loosest = min(cap or 0, defaults.get("max_tokens") or 0)
        if not 0 < (task.max_tokens or 0) < loosest:
            return None
    if _listed(task.stop) not in (_listed(stops), _listed(stops) + _listed(defaults.get("stop"))):
        return None
    return task.model_copy(update={"max_tokens": cap, "stop": stops})


def fits(result: Generation, task: GenerationTask, recorded: GenerationTask) -> bool:
    """Whether the task's own limits would have left the recorded task's result as it is."""
    if task.max_tokens != recorded.max_tokens and (
        result.finish_reason == "length" or result.usage.completion_tokens > (task.max_tokens or 0)
    ):
        return False
    added = _listed(task.stop)[len(_listed(recorded.stop)) :]
    return not any(stop in result.raw_text for stop in added)


def _listed(stops: Any) -> list[Any]:
    return [stops] if isinstance(stops, str) else list(stops or ())
