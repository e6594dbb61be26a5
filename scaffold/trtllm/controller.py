"""Controllers that yield lists of tasks, and read the results from those tasks."""

import copy
import reprlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import GeneratorType
from typing import Any, Self

from scaffold import ConfigError, Steps
from scaffold.trtllm.tasks import GenerationTask


class Controller:
    """Subclass this, and write `process`. Each request gets its own `clone`."""

    @cached_property  # Not set in `__init__`, which many subclasses never call.
    def task_collections(self) -> dict[str, Any]:
        return {}

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def generate(self, prompt: str, **kwargs: Any) -> Steps[Any]:
        """Process one task made from the prompt, and return its output."""
        task = GenerationTask.create_from_prompt(prompt)
        yield from steps_of(self, [task], kwargs)
        return task.create_scaffolding_output()

    def process(self, tasks: list[Any], *args: Any, **kwargs: Any) -> Steps[Any]:
        """Yield lists of tasks and `ParallelProcess`es, and leave the results in `tasks`."""
        raise NotImplementedError(f"{type(self).__name__} must define process(tasks, **kwargs).")


class ParallelProcess:
    """Yield this to run each controller's `process` at once, on its own tasks and arguments."""

    def __init__(
        self,
        controllers: Sequence[Controller],
        tasks_list: Sequence[list[Any]],
        kwargs_list: Sequence[Mapping[str, Any]],
    ) -> None:
        if not len(controllers) == len(tasks_list) == len(kwargs_list):
            raise ConfigError(
                "ParallelProcess needs a list of tasks and a dict of arguments for each "
                f"controller. It got {len(controllers)} controllers, {len(tasks_list)} lists "
                f"and {len(kwargs_list)} dicts."
            )
        self.sub_gens = list(map(steps_of, controllers, tasks_list, kwargs_list))


class Attempts(ParallelProcess):
    """Its branches fail alone. The yield gives each branch's exception or its return value."""


def steps_of(controller: Controller, tasks: list[Any], kwargs: Mapping[str, Any]) -> Steps[Any]:
    return checked(controller.process(tasks, **kwargs), f"{type(controller).__name__}.process")


def checked(steps: object, name: str) -> Steps[Any]:
    if not isinstance(steps, GeneratorType):
        raise ConfigError(
            f"{name} returned {reprlib.repr(steps)} without yielding. It must be a generator: "
            "write `yield tasks`, or `yield from inner.process(tasks)`."
        )
    return steps
