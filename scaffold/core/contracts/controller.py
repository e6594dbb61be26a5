"""The controller contract: a generator that says what to compute and does no I/O."""

import copy
import inspect
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping
from types import GeneratorType, MappingProxyType
from typing import Any, Literal, Self, TypeVar, overload

from scaffold.core.base.errors import ConfigError, check_count, check_seconds
from scaffold.core.contracts.task_collections import TaskCollection
from scaffold.core.contracts.tasks import Task

T = TypeVar("T")

Steps = Generator[Any, Any, T]
"""The return type of a controller that ends with a `T`."""

AnyController = Callable[..., Steps[Any]]
Branch = Task[T] | Steps[T]


class Controller(ABC):
    """A method with settings or state. A plain generator function is a controller too."""

    task_collections: Mapping[str, Callable[[], TaskCollection]] = MappingProxyType({})

    # With `*args`, a type checker lets an override name its own arguments. None is ever passed.
    @abstractmethod
    def generate(self, prompt: Any, *args: Any, **kwargs: Any) -> Steps[Any]:
        """Yield tasks and `ParallelProcess`es for one prompt, and return the output."""

    def clone(self) -> Self:
        """The copy that serves one prompt, so that requests share no state."""
        return copy.deepcopy(self)

    def __call__(self, prompt: Any, /, **kwargs: Any) -> Steps[Any]:
        return self.clone().generate(prompt, **kwargs)


class ParallelProcess:
    """Yield this to run branches (generators or bare tasks) at once, and get their results.

    Args:
        branches: They start in index order.
        until: Asked after each result, with the list so far. When it is true the other branches
            are cancelled and that list is sent back. It may be a generator function.
        limit: The most branches that run at a time.
        ordered: Results count in index order, which does not favour short answers. With False
            they count as they arrive.
        timeout: Seconds after which each unfinished branch fails with `TimeoutError`.
        return_exceptions: A failure takes its branch's slot, instead of cancelling the others
            and being raised at the yield.
    """

    def __init__(
        self,
        branches: Iterable[Branch[Any]],
        *,
        until: Callable[[list[Any]], object] | None = None,
        limit: int | None = None,
        ordered: bool = True,
        timeout: float | None = None,
        return_exceptions: bool = False,
    ) -> None:
        check_count("limit", limit, optional=True)
        check_seconds("timeout", timeout)
        if until is not None and (not callable(until) or inspect.iscoroutinefunction(until)):
            raise ConfigError("until must be a plain or generator function of the results so far.")
        if isinstance(branches, Task) or not isinstance(branches, Iterable):
            raise ConfigError("ParallelProcess takes a list: ParallelProcess([first, second]).")
        self.branches = list(branches)
        self.until = until
        self.limit = limit
        self.ordered = ordered
        self.timeout = timeout
        self.return_exceptions = return_exceptions
        _check_branches(self.branches)


REUSED_GENERATOR = (
    "A generator can run only once. Make one for each branch: "
    "`[inner(prompt) for _ in range(n)]`, not `[inner(prompt)] * n`."
)


def _check_branches(branches: list[Branch[Any]]) -> None:
    seen = set()
    for index, branch in enumerate(branches):
        if isinstance(branch, GeneratorType):
            if branch in seen:
                raise ConfigError(REUSED_GENERATOR)
            seen.add(branch)
        elif not isinstance(branch, Task):
            fix = " Call the controller: `inner(prompt)`." if callable(branch) else ""
            raise ConfigError(
                f"Branch {index} of a ParallelProcess is {reprlib.repr(branch)}, "
                f"but must be a generator or a task.{fix}"
            )


def wrong_yield(value: object) -> ConfigError:
    """The error for something that a controller cannot yield, with the likely fix."""
    items = value if isinstance(value, list | tuple) else [value]
    culprit = next(item for item in items if not isinstance(item, Task))
    if isinstance(value, GeneratorType):
        fix = "Write `yield from inner(prompt)` for a controller, or `yield [...]` for many tasks."
    elif isinstance(culprit, GeneratorType):
        fix = "To run generators side by side, write `yield ParallelProcess([...])`."
    elif isinstance(culprit, str):
        fix = "Write `yield GenerationTask(prompt=text)` to generate, or `return text` to answer."
    else:
        fix = "Yield a task, a flat list of tasks or a ParallelProcess, and `return` the output."
    return ConfigError(f"A controller yielded {reprlib.repr(value)}. {fix}")


def check_controller(name: str, controller: object) -> None:
    """Refuse what cannot be a controller, as far as that shows before it is called."""
    if isinstance(controller, type):
        raise ConfigError(f"{name} is a class. Pass an instance: {controller.__name__}().")
    function = controller.generate if isinstance(controller, Controller) else controller
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError(f"{name} is async. Write it with plain `def`; workers do the waiting.")
    if not callable(controller):
        raise ConfigError(
            f"{name} must be a generator function or a Controller, not {reprlib.repr(controller)}."
        )


def run(task: Task[T]) -> Steps[T]:
    """`yield from run(task)` is `yield task`, but a type checker knows the result's type."""
    result: T = yield task
    return result


@overload
def run_parallel(
    branches: Iterable[Branch[T]],
    *,
    until: Callable[[list[T]], object] | None = None,
    limit: int | None = None,
    ordered: bool = True,
    timeout: float | None = None,
    return_exceptions: Literal[False] = False,
) -> Steps[list[T]]: ...


@overload
def run_parallel(
    branches: Iterable[Branch[T]],
    *,
    until: Callable[[list[T | BaseException]], object] | None = None,
    limit: int | None = None,
    ordered: bool = True,
    timeout: float | None = None,
    return_exceptions: Literal[True],
) -> Steps[list[T | BaseException]]: ...


def run_parallel(
    branches: Iterable[Branch[Any]],
    *,
    until: Callable[[list[Any]], object] | None = None,
    limit: int | None = None,
    ordered: bool = True,
    timeout: float | None = None,
    return_exceptions: bool = False,
) -> Steps[list[Any]]:
    """`yield from run_parallel(...)` is `yield ParallelProcess(...)`, with typed results."""
    results: list[Any] = yield ParallelProcess(
        branches,
        until=until,
        limit=limit,
        ordered=ordered,
        timeout=timeout,
        return_exceptions=return_exceptions,
    )
    return results
