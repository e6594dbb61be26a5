"""All that passes between a `LocalWorker` and its engine, on a thread or in another process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from scaffold.core.contracts.progress import Progress
from scaffold.core.contracts.tasks import GenerationTask, ScoreTask
from scaffold.core.contracts.tokens import Token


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
    progress: Progress | None = None  # Only with the first token.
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
