"""All that the scheduler knows of the journal: one `Replay` for each request."""

from typing import Any, Protocol

from scaffold.core.contracts.results import Usage
from scaffold.core.contracts.tasks import Task
from scaffold.core.contracts.tokens import TokenArray
from scaffold.core.contracts.worker import Worker, start_worker
from scaffold.core.trace.tree import Trace


class Replayable(Protocol):
    """One task of a request, whose result may come from its worker or from a record."""

    trace: Trace
    live: bool  # False once it is cancelled.
    watched: TokenArray | None  # The tokens that `stop_when` saw.

    def prepare(self, worker: Worker) -> Task[Any]:
        """The task as this worker gets it, with its defaults, seed and share of the budget."""

    def check_budget(self) -> None:
        """Raise `BudgetExceeded` if the budget gave the task nothing."""

    async def send(self, task: Task[Any], worker: Worker) -> Any:
        """The result from a worker that has started."""

    def recall(self, usage: Usage, result: Any) -> Any:
        """Take a recorded result in place of the worker's, and return it."""

    def recall_cancelled(self, usage: Usage) -> None:
        """Take the usage of an earlier run in which the task was cancelled too."""


class Replay:
    """This one is for a request without a journal. It sends every task, and keeps nothing."""

    async def result(self, call: Replayable, worker: Worker) -> Any:
        await start_worker(worker)
        task = call.prepare(worker)
        call.check_budget()
        return await call.send(task, worker)

    def call_began(self, call: Replayable) -> None:
        """The call will soon ask for its result, or end."""

    def call_cancelled(self, call: Replayable) -> bool:
        """Return whether a record will say when the call's tokens go back to the budget."""
        return False

    def call_ended(self, call: Replayable) -> None:
        """Record the call. If this raises, the request must not go on."""

    def advance(self) -> None:
        """The controllers have reacted to every result so far."""

    def end(self) -> None:
        """Record how the request ended."""


NO_REPLAY = Replay()
