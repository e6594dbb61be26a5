"""The tree of what a request did."""

import reprlib
from collections.abc import Iterator
from time import monotonic
from typing import Any

from scaffold.core.contracts.request import TreePath
from scaffold.core.contracts.tasks import Task, tag_name
from scaffold.core.trace.notebook import notebook_html
from scaffold.core.trace.span import Span, Status

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 70


class Trace(Span):
    """One generator or one task of a request. A generator's `children` are in starting order.

    Attributes:
        path: (step, index) pairs from the request's controller down. The checks of an `until`
            have negative indexes.
        name: The generator's name, or the task's class name.
        task: The task as its worker got it, or None for a generator.
        worker_tag: The worker's key in `workers`, once the task has been sent to it.
        usage: What this task used, even if it failed or was cancelled. Zero for a generator.
        replayed: The result and the usage come from the journal, and no worker was asked.
        started, ended: Seconds on `time.monotonic`'s clock.
        notes: A (title, facts) pair for each time that the generator called `note`.
    """

    __slots__ = ("children",)

    def __init__(self, path: TreePath, name: str, task: Task[Any] | None = None) -> None:
        Span.__init__(self, path, name, task)
        self.children: list[Trace] = []

    def walk(self) -> Iterator["Trace"]:
        """This node and all below it, depth first."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(node.children[::-1])

    def __repr__(self) -> str:
        name, task = self.name, self.task
        if task is not None and task.worker_tag != type(task).model_fields["worker_tag"].default:
            name += f"@{tag_name(task.worker_tag)}"
        parts = [".".join(map(str, self.path)), name, self.status]
        if self.ended is not None:
            parts.append(f"{self.ended - self.started:.2f}s")
        if self.usage.completion_tokens:
            parts.append(f"{self.usage.completion_tokens} tokens")
        if self.replayed:
            parts.append("replayed")
        if self.status == "failed":
            parts.append(_brief.repr(self.error))
        elif self.status == "done":
            parts.append(_brief.repr(getattr(self.result, "text", self.result)))
        return " ".join(filter(None, parts))

    def __str__(self) -> str:
        return "\n".join(
            " " * (len(node.path) - len(self.path)) + repr(node) for node in self.walk()
        )

    def _repr_html_(self, prompt: Any = None) -> str:
        return notebook_html(list(self.walk()), prompt)


def end_trace(trace: Trace, status: Status, result: Any, error: BaseException | None) -> None:
    trace.result = result
    trace.error = error
    trace.ended = monotonic()
    trace.status = status
