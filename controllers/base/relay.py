"""Runs a controller's steps while changing what they yield, or watching what they get."""

import copy
import inspect
from collections.abc import Callable
from contextlib import closing
from itertools import count
from typing import Any, cast

from scaffold.core.contracts.controller import ParallelProcess, Steps


def intercept(steps: Steps[Any], carry_out: Callable[[Any], Steps[Any]]) -> Steps[Any]:
    """Like `yield from steps`, but with `carry_out(item)` in the place of each yielded item."""
    resume: Callable[[Any], Any] = steps.send
    outcome = None
    with closing(steps):
        while True:
            try:
                item = resume(outcome)
            except StopIteration as stop:
                return stop.value
            try:
                resume, outcome = steps.send, (yield from carry_out(item))
            except GeneratorExit:
                raise
            except BaseException as error:
                resume, outcome = steps.throw, error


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
    numbers = count()

    def carry_out(item: Any) -> Steps[Any]:
        step = next(numbers)
        if isinstance(item, ParallelProcess):
            item = copy.copy(item)
            item.branches = [change(each, (step, at)) for at, each in enumerate(item.branches)]
        elif isinstance(item, list | tuple):
            item = [change(each, (step, at)) for at, each in enumerate(item)]
        else:
            item = change(item, (step, 0))
        result = yield item
        if see is not None:
            see(item, result)
        return result

    return intercept(steps, carry_out)


def named_like(model: Steps[Any], steps: Steps[Any]) -> Steps[Any]:
    """A trace shows a branch under its generator's name, which should be the user's."""
    cast(Any, steps).__qualname__ = cast(Any, model).__qualname__
    return steps


def wrap_branch(branch: Any, wrap: Callable[[Steps[Any]], Steps[Any]]) -> Any:
    """`wrap(branch)`, under the name that the branch would have in the trace."""
    if not inspect.isgenerator(branch) or inspect.getgeneratorstate(branch) != inspect.GEN_CREATED:
        return branch  # A task, or a used generator, which the scheduler refuses.
    return named_like(branch, wrap(branch))
