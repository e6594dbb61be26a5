"""The tree of a running request.

A `GeneratorFrame` steps a generator. What that yields becomes its one child: a `Call` for a task,
or a `Fork` for a list or a `ParallelProcess`, whose children are calls and generators. Outcomes
flow up through `settle`, and cancellation flows down through `close`.

Only calls are asyncio tasks. Frames never call each other: they queue the next step with
`run.soon`. So depth costs no stack, and when the queue is empty every controller has reacted.

Each frame has a copy of its parent's context variables, as an asyncio task has. So the caller's
variables reach every worker, and what one branch sets stays out of the others.
"""

from asyncio import TimerHandle
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Any, Protocol

from scaffold.core.contracts.request import TreePath
from scaffold.core.scheduler.state import RequestState


class Driver(Protocol):
    """What a frame needs of the run that holds its tree."""

    def soon(self, step: Callable[..., None], *args: Any) -> None:
        """Queue a step."""

    def later(self, seconds: float, step: Callable[[], None]) -> TimerHandle:
        """Queue a step after a delay."""

    def cancel_frames(self, frames: Iterable["Frame"]) -> None:
        """Close these frames and all below them."""

    def abort(self, error: BaseException) -> None:
        """Cancel the whole tree, and fail the request with this error."""

    def call_began(self, call: "Frame") -> None:
        """The request is not resolved until this call has ended."""

    def call_ended(self, call: "Frame") -> None:
        """Run the steps that the call's end has queued."""


class Parent(Protocol):
    state: RequestState
    context: Context

    def settle(self, child: "Frame", value: Any, error: BaseException | None) -> None:
        """Take a child's outcome."""


class Frame:
    """A node of the tree. It is live until it finishes or is cancelled."""

    __slots__ = ("branch", "context", "live", "parent", "run", "state")

    def __init__(self, run: Driver, parent: Parent, branch: TreePath) -> None:
        self.run = run
        self.parent = parent
        self.state = parent.state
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
