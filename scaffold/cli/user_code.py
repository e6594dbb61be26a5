"""Methods and workers that a flag names as `path/to/file.py:name`."""

import dataclasses
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from scaffold import ConfigError, Controller, Worker
from scaffold.core.contracts.controller import AnyController, check_controller


def is_file(spec: str) -> bool:
    """A colon alone is no sign of it: servers have models such as `llama3:8b`."""
    return spec.endswith(".py") or ".py:" in spec


def own_controller(spec: str, settings: dict[str, Any]) -> AnyController:
    """The settings are a class's arguments, a dataclass's fields or a function's keywords."""
    found = _find_controller(spec)
    try:
        controller: AnyController = _configure(found, settings)
    except TypeError as error:
        raise ConfigError(f"{spec} cannot take these options: {error}.") from None
    check_controller(spec, controller)
    return controller


def takes_n(spec: str) -> bool:
    found = _find_controller(spec)
    target = type(found) if dataclasses.is_dataclass(type(found)) else found
    return "n" in inspect.signature(target).parameters


def own_worker(spec: str) -> Worker:
    """A worker, or what a class or a function gives when it is called with no arguments."""
    found = _find(spec, lambda value: _is_a(value, Worker))
    if callable(found) and not isinstance(found, Worker):
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise ConfigError(
                f"Cannot call {spec}: {error}. Name a worker, or a function that makes one with "
                "no arguments. If this one takes a task, wrap it in FunctionWorker."
            ) from None
        if inspect.iscoroutinefunction(found):
            raise ConfigError(f"{spec} is async. Use plain `def`, and await in the worker's start.")
        found = found()
    if not isinstance(found, Worker):
        raise ConfigError(f"{spec} must be a Worker or make one, not {type(found).__name__}.")
    return found


def own_grader(spec: str) -> Callable[..., object]:
    """A plain function of an output and its row."""
    if not is_file(spec):
        raise ConfigError(f"--grader names a function as path/to/file.py:name, not {spec!r}.")
    found: Callable[..., object] = _find(spec, inspect.isfunction)
    try:
        inspect.signature(found).bind("output", "row")
    except TypeError as error:
        raise ConfigError(f"{spec} must be a function of (output, row): {error}.") from None
    if inspect.iscoroutinefunction(found):
        raise ConfigError(f"{spec} is async. Write the grader with plain `def`.")
    return found


def _find_controller(spec: str) -> Any:
    found = _find(spec, lambda v: inspect.isgeneratorfunction(v) or _is_a(v, Controller))
    if isinstance(found, type) and not any("__call__" in vars(each) for each in found.__mro__):
        raise ConfigError(f"{spec} is a class, but not a Controller.")
    if not callable(found):
        check_controller(spec, found)
    return found


def _configure(found: Any, settings: dict[str, Any]) -> Any:
    if isinstance(found, type):
        return found(**settings)
    if not settings:
        return found
    if dataclasses.is_dataclass(found):
        return dataclasses.replace(found, **settings)  # type: ignore[type-var]
    function = found.generate if isinstance(found, Controller) else found
    inspect.signature(function).bind_partial("prompt", **settings)
    return functools.update_wrapper(functools.partial(found, **settings), function)


def _find(spec: str, is_likely: Callable[[object], bool]) -> Any:
    """What the spec names. If there is no such name, the error lists the likely ones."""
    file, _, name = f"{spec}:".rpartition(":") if spec.endswith(".py") else spec.rpartition(":")
    if not Path(file).is_file():
        raise ConfigError(f"There is no Python file {file}.")
    names = vars(_import(Path(file).resolve()))
    if name in names:
        return names[name]
    likely = [key for key, value in names.items() if is_likely(value) and not _is_ours(value)]
    fault = f"{file} has no {name!r}." if name else f"Add a name from the file: {file}:NAME."
    raise ConfigError(f"{fault} It has {', '.join(likely)}." if likely else fault)


def _is_a(value: object, kind: type) -> bool:
    return issubclass(value if isinstance(value, type) else type(value), kind)


def _is_ours(value: object) -> bool:
    is_definition = inspect.isclass(value) or inspect.isfunction(value)
    return is_definition and value.__module__.startswith("scaffold.")


@functools.cache
def _import(file: Path) -> ModuleType:
    sys.path.append(str(file.parent))  # For the modules beside it.
    # By its own name if it can be, or a file that imports it would get a second copy of its
    # classes and models. But one called `random.py` must not replace the real one.
    spec = importlib.util.find_spec(file.stem) if _may_import(file.stem) else None
    if spec is not None and spec.origin is not None and Path(spec.origin).resolve() == file:
        return importlib.import_module(file.stem)
    spec = importlib.util.spec_from_file_location(f"_scaffold_file_{file.stem}", file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _may_import(name: str) -> bool:
    return name.isidentifier() and name != "__main__"
