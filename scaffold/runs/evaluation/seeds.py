"""Gives a question's k-th sample the same seed in every method.

The scheduler seeds a task by its path in the method's tree, and the fifth sample of a vote has
another path than the fifth of an adaptive vote. Here each branch or generation that a method starts
takes the next number, and is seeded as that branch of a plain vote would be. The numbers follow the
order in which the method yields, so they do not depend on what ends first.
"""

import copy
import inspect
import itertools
from collections.abc import Callable, Sequence
from types import GeneratorType
from typing import Any, cast

from scaffold.core.contracts.controller import ParallelProcess, Steps
from scaffold.core.contracts.request import Path, task_seed
from scaffold.core.contracts.tasks import GenerationTask, with_derived_seed


def with_shared_seeds(
    steps: Steps[Any], seed: int, request: str, given: Sequence[int] = ()
) -> Steps[Any]:
    """Like `yield from steps`, but each generation without a seed gets its sample's.

    `given` has the seeds that the first samples had in a stored run.
    """
    numbers = itertools.count()

    def seeded(work: Any, path: Path) -> Any:
        if isinstance(work, GenerationTask) and work.seed is None:
            own = given[path[1]] if path[1] < len(given) else task_seed(seed, request, path)
            return with_derived_seed(work, own)
        if not inspect.isgenerator(work) or inspect.getgeneratorstate(work) != inspect.GEN_CREATED:
            return work
        relayed = _relay(work, lambda inner, place: seeded(inner, path + place))
        cast("GeneratorType[Any, Any, Any]", relayed).__qualname__ = work.__qualname__
        return relayed

    def numbered(work: Any, place: Path) -> Any:
        if isinstance(work, GenerationTask):
            return seeded(work, (0, next(numbers), 0, 0))
        return seeded(work, (0, next(numbers))) if inspect.isgenerator(work) else work

    return _relay(steps, numbered)


def _relay(steps: Steps[Any], change: Callable[[Any, Path], Any]) -> Steps[Any]:
    """Run the steps, with a change to each task or branch, which is told its (step, index)."""
    resume: Callable[[Any], Any] = steps.send
    result, step = None, 0
    while True:
        try:
            item = resume(result)
        except StopIteration as stop:
            return stop.value
        if isinstance(item, ParallelProcess):
            item = copy.copy(item)
            item.branches = [change(each, (step, at)) for at, each in enumerate(item.branches)]
        elif isinstance(item, list | tuple):
            item = [change(each, (step, at)) for at, each in enumerate(item)]
        else:
            item = change(item, (step, 0))
        step += 1
        try:
            resume, result = steps.send, (yield item)
        except GeneratorExit:
            steps.close()
            raise
        except BaseException as error:
            resume, result = steps.throw, error
