"""Runs a controller that fills in its tasks as one that the scheduler understands.

Each list of tasks goes up as a list of frozen tasks, and the results are written back before the
controller goes on. The scheduler sees nothing unusual, so seeds, budgets, the journal and
cancelling need no code here.
"""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import scaffold
from scaffold import ConfigError, Steps, Token
from scaffold.controllers.base.cuts import Exchange, watch
from scaffold.controllers.base.relay import intercept, named_like
from scaffold.core.contracts.tasks import Tag
from scaffold.trtllm.controller import Attempts, ParallelProcess
from scaffold.trtllm.tasks import GenerationTask, Task
from scaffold.trtllm.translate import fill_in, frozen

received: ContextVar[Sequence[Exchange]] = ContextVar("trtllm_received", default=())
"""The generations that the running branch and those below it got. They show which texts are cut."""

_on_token: ContextVar[Callable[[Token], None]] = ContextVar("trtllm_on_token")


class Bridge:
    """Serves one request.

    Attributes:
        task_collections: Those of the request's controller, once it has started.
        streamed: The text so far of the streaming task that last got a token.
        listeners: Called on the scheduler's thread after each such token.
    """

    def __init__(self, routes: Mapping[Tag, Tag]) -> None:
        self.task_collections: Mapping[str, Any] | None = None
        self.streamed: Sequence[Token] = ()
        self.listeners: list[Callable[[], object]] = []
        self._routes = routes

    def run(self, steps: Steps[Any]) -> Steps[Any]:
        def branch() -> Steps[Any]:
            seen: list[Exchange] = []
            received.set(seen)
            return (yield from watch(intercept(steps, self._carry_out), seen))

        return named_like(steps, branch())

    def _carry_out(self, item: Any) -> Steps[Any]:
        if isinstance(item, ParallelProcess):
            branches = map(self.run, item.sub_gens)
            fail_alone = isinstance(item, Attempts)
            return (yield scaffold.ParallelProcess(branches, return_exceptions=fail_alone))
        if is_task_list(item):
            results = yield scaffold.ParallelProcess([self._send(task) for task in item])
            for task, result in zip(item, results, strict=True):
                fill_in(task, result)
            return None
        parts = item if isinstance(item, list | tuple) else [item]
        if all(isinstance(part, scaffold.Task | scaffold.ParallelProcess) for part in parts):
            return (yield item)
        raise ConfigError(
            f"A controller yielded {reprlib.repr(item)}. Yield a list of tasks, as in "
            "`yield [task]`, or a ParallelProcess, or write `yield from inner.process(tasks)`."
        )

    def _send(self, task: Task) -> scaffold.Task[Any] | Steps[Any]:
        sent = frozen(task)
        if (tag := task.worker_tag) is not None:
            sent = sent.model_copy(update={"worker_tag": self._routes.get(tag, tag)})
        if isinstance(task, GenerationTask) and (task.streaming or task.streaming_output_flag):
            return self._stream(sent)
        return sent

    def _stream(self, task: scaffold.Task[Any]) -> Steps[Any]:
        tokens: list[Token] = []

        def show(token: Token) -> None:
            tokens.append(token)
            self.streamed = tokens
            for listener in self.listeners[:]:
                listener()

        _on_token.set(show)
        return (yield task.model_copy(update={"stop_when": _pass_on}))


def is_task_list(item: object) -> bool:
    return isinstance(item, list | tuple) and all(isinstance(task, Task) for task in item)


def _pass_on(token: Token) -> None:
    """A `stop_when` that never stops. It holds no state, so a journal sees the same task again."""
    _on_token.get()(token)
