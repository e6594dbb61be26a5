"""Gives each sample its own copy of a `stop_when` watcher's state."""

import copy
import functools
from collections import deque
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any, TypeVar

from scaffold.core.identity.code import library_of, library_of_class, mentions

T = TypeVar("T")

_CONTAINERS = (list, tuple, dict, set, deque, bytearray)
_CHANGING_OPERATIONS = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "STORE_ATTR"}
_CHANGING_METHODS = {
    "add", "append", "appendleft", "clear", "discard", "extend", "insert", "next", "pop",
    "popleft", "remove", "setdefault", "update", "write",
}  # fmt: skip


def own_copy(watcher: T) -> T:
    """A deep copy, which for a function includes the closure and the defaults that it changes.

    What a function only reads stays shared, such as a flag by which its maker stops every sample.
    So do a library's objects, such as a tokenizer or a queue.
    """
    memo: dict[int, Any] = {}
    function = watcher.func if isinstance(watcher, functools.partial) else watcher
    for part in (function, *getattr(function, "__dict__", {}).values()):
        if isinstance(part, FunctionType):
            _copy_function(part, memo)
    return copy.deepcopy(watcher, memo)


def _copy_function(function: FunctionType, memo: dict[int, Any]) -> None:
    if id(function) in memo:
        return
    code = function.__code__
    cells = list(zip(code.co_freevars, function.__closure__ or (), strict=True))
    found, changes = mentions(code), _changes_objects(function)
    copied = {
        name: cell
        for name, cell in cells
        if id(cell) not in memo and _is_filled(cell)
        if name in found.stored or _is_state(cell.cell_contents, changes)
    }
    memo.update({id(cell): CellType() for cell in copied.values()})
    closure = tuple(memo.get(id(cell), cell) for _, cell in cells)
    twin = memo[id(function)] = FunctionType(code, function.__globals__, None, None, closure)

    def own(value: Any, is_assigned: bool = False) -> Any:
        if isinstance(value, FunctionType):
            _copy_function(value, memo)
        if is_assigned or _is_state(value, changes):
            with suppress(
                TypeError
            ):  # It holds a lock or a connection, so it is made to be shared.
                return copy.deepcopy(value, memo)
        return value

    for name, cell in copied.items():
        memo[id(cell)].cell_contents = own(cell.cell_contents, name in found.stored)
    twin.__defaults__ = tuple(map(own, function.__defaults__ or ()))
    twin.__kwdefaults__ = {
        name: own(each) for name, each in (function.__kwdefaults__ or {}).items()
    }
    vars(twin).update({name: own(each, changes) for name, each in vars(function).items()})


def _is_state(value: object, is_changed: bool) -> bool:
    kind = type(value)
    if isinstance(value, FunctionType):
        return not library_of(value.__module__)
    if isinstance(value, _CONTAINERS) or kind.__module__ in ("itertools", "types", "_io"):
        return is_changed
    if library_of_class(kind):
        return False
    methods = (each for base in kind.__mro__ for each in vars(base).values())
    return is_changed or any(
        isinstance(each, FunctionType) and each.__name__ != "__init__" and _changes_objects(each)
        for each in methods
    )


def _changes_objects(function: FunctionType) -> bool:
    found = mentions(function.__code__)
    return bool(found.operations & _CHANGING_OPERATIONS or found.names & _CHANGING_METHODS)


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()
