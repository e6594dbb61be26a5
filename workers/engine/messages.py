"""All that passes between a `LocalWorker` and its engine, on a thread or in another process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.partial import PartialGeneration
from scaffold.core.contracts.tasks import GenerationTask, ScoreTask, with_defaults
from scaffold.core.contracts.tokens import Token
from scaffold.core.contracts.tools import json_schema_of, tool_schema


class Ready(NamedTuple):
    """What an engine tells of itself once it has started."""

    fingerprint: str
    context: int
    max_tokens: int | None  # The model's own default.
    cards: tuple[int, ...] = ()  # The GPUs on which its cache may give way to another worker.


class Submit(NamedTuple):
    id: int
    task: GenerationTask | ScoreTask
    stream: bool
    time: float  # Of `time.monotonic`, which processes share.


def plain_task(
    task: Any, defaults: Mapping[str, Any], worker_name: str
) -> GenerationTask | ScoreTask:
    """The task as plain data: the user's objects stay on this side."""
    fields: dict[str, Any] = {"data": None, "worker_tag": ""}
    if isinstance(task, GenerationTask):
        if task.stop_when is not None:
            raise ConfigError("stop_when runs in the scheduler. Send the task through one.")
        task = with_defaults(task, defaults)
        fields["stop_when"] = None
        if task.tools:
            fields["tools"] = [tool_schema(tool) for tool in task.tools]
        if task.json_schema is not None:
            fields["json_schema"] = json_schema_of(task.json_schema)
    elif not isinstance(task, ScoreTask):
        raise ConfigError(
            f"{worker_name} runs GenerationTask and ScoreTask, not {type(task).__name__}."
        )
    kind = GenerationTask if isinstance(task, GenerationTask) else ScoreTask
    given = {name: getattr(task, name) for name in kind.model_fields}
    return kind(**(given | fields))  # Validated again, since a task's copy is not.


class Cancel(NamedTuple):
    id: int


class Update(NamedTuple):
    """Waits for the tasks before it, and holds up those after it. Its result is a fingerprint."""

    id: int
    state_dict: Mapping[str, Any] | None
    vacates: bool = False  # Give up the cache, until the next update sizes a new one.
    neighbours: int = 0  # For that next update: the engines that have yet to size theirs.


class Stop(NamedTuple):
    pass


Command = Submit | Cancel | Update | Stop


class Event(NamedTuple):
    """News of one command. The last holds its outcome: a result, or an exception."""

    id: int
    tokens: Sequence[Token] = ()  # Only for a stream.
    partial: PartialGeneration | None = None  # Only with the first token.
    outcome: Any = None


@dataclass(frozen=True)
class EngineStats:
    """The engine's own counts. The first two only grow, and include cancelled tasks."""

    generated_tokens: int = 0
    prefilled_tokens: int = 0
    running: int = 0
    waiting: int = 0
    held_pages: int = 0
    alive: bool = True


class Report(NamedTuple):
    events: list[Event]
    stats: EngineStats | None
    counts: Mapping[int, int]  # The tokens so far of each generation that gained one.
