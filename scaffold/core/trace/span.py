"""What is known of one generator or task, apart from the tree that it stands in."""

from time import monotonic
from typing import Any, Literal

from scaffold.core.contracts.notes import Note
from scaffold.core.contracts.request import TreePath
from scaffold.core.contracts.results import NO_USAGE, Usage
from scaffold.core.contracts.tasks import Tag, Task

Status = Literal["running", "done", "failed", "cancelled"]


class Span:
    """The fields of a `Trace`, which describes them."""

    __slots__ = (  # noqa: RUF023
        "path", "name", "task", "worker_tag", "status", "result", "error", "usage",
        "replayed", "started", "ended", "notes",
    )  # fmt: skip

    def __init__(self, path: TreePath, name: str, task: Task[Any] | None = None) -> None:
        self.path = path
        self.name = name
        self.task = task
        self.worker_tag: Tag | None = None
        self.status: Status = "running"
        self.result: Any = None
        self.error: BaseException | None = None
        self.usage: Usage = NO_USAGE
        self.replayed = False
        self.started = monotonic()
        self.ended: float | None = None
        self.notes: list[Note] = []
