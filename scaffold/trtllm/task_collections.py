"""Observers of the tasks that one controller and those inside it yield."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from scaffold import Steps
from scaffold.controllers.base.relay import intercept, named_like
from scaffold.trtllm.bridge import is_task_list
from scaffold.trtllm.controller import Controller, ParallelProcess, checked
from scaffold.trtllm.tasks import GenerationTask, Task

C = TypeVar("C", bound=type[Controller])


class TaskCollection:
    """Subclass this, and attach the subclass to a controller with `with_task_collection`."""

    def before_yield(self, tasks: list[Task]) -> None:
        """Called before the tasks go to their workers."""

    def after_yield(self, tasks: list[Task]) -> None:
        """Called once all of them are filled in, before the controller goes on."""


class GenerationTokenCounter(TaskCollection):
    """`generation_token_count` is the number of tokens generated so far."""

    def __init__(self) -> None:
        self.generation_token_count = 0

    def after_yield(self, tasks: list[Task]) -> None:
        for task in tasks:
            if isinstance(task, GenerationTask) and task.usage is not None:
                counted = task.usage.completion_tokens
                self.generation_token_count += counted or len(task.output_tokens or ())


def with_task_collection(
    name: str, task_collection_cls: Callable[[], TaskCollection]
) -> Callable[[C], C]:
    """A class decorator. Each instance gets a collection, as `task_collections[name]`."""

    def attach(cls: Any) -> Any:
        init, process = cls.__init__, cls.process

        @functools.wraps(init)
        def init_with_collection(self: Controller, *args: Any, **kwargs: Any) -> None:
            init(self, *args, **kwargs)
            self.task_collections[name] = task_collection_cls()

        @functools.wraps(process)
        def observed_process(self: Controller, *args: Any, **kwargs: Any) -> Steps[Any]:
            steps = checked(process(self, *args, **kwargs), f"{cls.__name__}.process")
            return _observe(steps, self.task_collections[name])

        cls.__init__, cls.process = init_with_collection, observed_process
        return cls

    return attach


def _observe(steps: Steps[Any], collection: TaskCollection) -> Steps[Any]:
    def carry_out(item: Any) -> Steps[Any]:
        if isinstance(item, ParallelProcess):
            item.sub_gens = [_observe(branch, collection) for branch in item.sub_gens]
        if not is_task_list(item):
            return (yield item)
        collection.before_yield(item)
        yield item
        collection.after_yield(item)
        return None

    return named_like(steps, intercept(steps, carry_out))
