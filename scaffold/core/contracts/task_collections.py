"""Observers that see every task of a request."""

from typing import Any

from scaffold.core.contracts.results import Usage
from scaffold.core.contracts.tasks import Task


class TaskCollection:
    """Subclass this, and name the subclass in a controller's `task_collections`.

    Each request gets its own instance. The hooks run on the scheduler's thread, so keep them short.
    """

    def on_task(self, task: Task[Any]) -> None:
        """Called as a task goes to its worker, with its seed and defaults filled in."""

    def on_result(self, task: Task[Any], result: Any) -> None:
        """Called when a task has succeeded, before the controller gets the result."""


class TokenCounter(TaskCollection):
    """Counts the tokens of the tasks that succeeded."""

    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.completion_tokens = 0

    def on_result(self, task: Task[Any], result: Any) -> None:
        usage = getattr(result, "usage", None)
        if isinstance(usage, Usage):
            self.prompt_tokens += usage.prompt_tokens
            self.completion_tokens += usage.completion_tokens
