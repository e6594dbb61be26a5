"""Runs a controller's steps while changing what they yield, or watching what they get."""

import copy
import inspect
from collections.abc import Callable
from types import GeneratorType
from typing import Any, cast

from scaffold.core.contracts.controller import ParallelProcess, Steps


def relay(
    steps: Steps[Any],
    change: Callable[[Any, tuple[int, int]], Any],
    see: Callable[[Any, Any], object] | None = None,
) -> Steps[Any]:
    """Like `yield from steps`.

    Args:
        change: Gets each task or branch with its (step, index), and returns the one to run.
        see: Gets each yielded item with its result.
    """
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
        else:
            if see is not None:
                see(item, result)


def wrap_branch(branch: Any, wrap: Callable[[Steps[Any]], Steps[Any]]) -> Any:
    """`wrap(branch)`, under the name that the branch would have in the trace."""
    if not inspect.isgenerator(branch) or inspect.getgeneratorstate(branch) != inspect.GEN_CREATED:
        return branch  # A task, or a used generator, which the scheduler refuses.
    wrapped = cast("GeneratorType[Any, Any, Any]", wrap(branch))
    wrapped.__qualname__ = branch.__qualname__
    return wrapped
