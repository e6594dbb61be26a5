"""The tree of a running request.

A `Process` is a generator. What it yields becomes its one child: a `Call` for a task, or
a `Fork` for a list or a `ParallelProcess`, whose children are calls and more processes. Outcomes
flow up through `settle`, and cancellation flows down through `close`.

Only calls are asyncio tasks. Frames never call each other: they queue the next step with
`run.soon`. So depth costs no stack, and when the queue is empty every controller has reacted.

Each frame has a copy of its parent's context variables, as an asyncio task has. So the caller's
variables reach every worker, and what one branch sets stays out of the others.
"""

from collections.abc import Iterable
from contextvars import Context
from typing import TYPE_CHECKING, Any, Protocol

from scaffold.core.contracts.request import Path

if TYPE_CHECKING:
    from scaffold.core.scheduler.run import Run


class Parent(Protocol):
    context: Context

    def settle(self, child: "Frame", value: Any, error: BaseException | None) -> None:
        """Take a child's outcome."""


class Frame:
    """A node of the tree. It is live until it finishes or is cancelled."""

    __slots__ = ("branch", "context", "live", "parent", "run")

    def __init__(self, run: "Run", parent: Parent, branch: Path) -> None:
        self.run = run
        self.parent = parent
        self.branch = branch  # Its index in each fork above it.
        self.context = parent.context.copy()
        self.live = True

    def start(self) -> None:
        raise NotImplementedError

    def close(self) -> Iterable["Frame"]:
        """Let go of this frame's own work, and return the children that must be closed next."""
        raise NotImplementedError

    def finish(self, value: Any, error: BaseException | None) -> None:
        self.live = False
        self.run.soon(self.parent.settle, self, value, error)
