"""Points functions that were set on a model's modules at the twin's modules.

Trainers and accelerate replace `forward` on the instance with a wrapper that holds the original,
bound to the user's model. `deepcopy` does not look into a function, so a twin would run the user's
model, in train mode and with its own attention. A wrapper may change the logits, so it cannot be
dropped either. It is copied, with each module that it holds replaced by the twin's.
"""

import contextlib
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch.nn import Module

# The wrappers of these modules change speed and rounding only, which the engine sees to itself.
_COMPILING = {"torch._dynamo.eval_frame"}
_CASTING = {"torch.amp.autocast_mode", "accelerate.utils.operations"}


def patches(module: Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if name == "forward" or isinstance(value, FunctionType | MethodType | partial)
    }


class Retarget:
    """Gives a callable's counterpart for the twin. One that holds no module is returned itself."""

    def __init__(self, model: Module, twin: Module) -> None:
        self._modules = dict(zip(map(id, model.modules()), twin.modules(), strict=True))
        self._seen: dict[int, Any] = {}
        dtypes = {
            weight.dtype
            for name, weight in model.named_parameters()
            if weight.is_floating_point() and "lora_" not in name  # LoRA casts its own inputs.
        }
        self._needless = _COMPILING | (_CASTING if len(dtypes) == 1 else set())

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Module):
            return self._modules.get(id(value), value)
        if not callable(value) or isinstance(value, type):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value  # A function may refer to itself.
            self._seen[id(value)] = self._callable(value)
        return self._seen[id(value)]

    def _callable(self, value: Any) -> Any:
        if isinstance(value, MethodType):
            owner = value.__self__
            owner = self(owner) if callable(owner) else self._object(owner)
            # A method of the class reaches the modules through `self` alone.
            is_own = value.__func__ is getattr(type(owner), getattr(value, "__name__", ""), None)
            return MethodType(value.__func__ if is_own else self(value.__func__), owner)
        is_function = isinstance(value, FunctionType)
        home = value.__globals__.get("__name__") if is_function else type(value).__module__
        if home in self._needless and hasattr(value, "__wrapped__"):
            return self(value.__wrapped__)
        if isinstance(value, partial):
            keywords = value.keywords | self._changed(value.keywords)
            made = partial(self(value.func), *map(self, value.args), **keywords)
            vars(made).update(vars(value))
            return made
        return self._function(value) if is_function else self._object(value)

    def _function(self, function: Any) -> Any:
        cells = dict(enumerate(function.__closure__ or ()))
        held = {}
        for index, cell in cells.items():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                held[index] = cell.cell_contents
        scope = function.__globals__
        named = {  # In a script or a notebook, the original is kept in a global variable.
            name: scope[name]
            for name in function.__code__.co_names
            if isinstance(scope.get(name), Module | MethodType | partial)
        }
        defaults = dict(enumerate(function.__defaults__ or ()))
        keywords = function.__kwdefaults__ or {}
        changes = [self._changed(each) for each in (held, named, defaults, keywords)]
        if not any(changes):
            return function
        new_held, new_named, new_defaults, new_keywords = changes
        cells |= {index: CellType(value) for index, value in new_held.items()}
        made = FunctionType(
            function.__code__,
            scope | new_named if new_named else scope,
            function.__name__,
            tuple((defaults | new_defaults).values()),
            tuple(cells.values()),
        )
        made.__kwdefaults__ = keywords | new_keywords
        vars(made).update(vars(function))
        return made

    def _object(self, value: Any) -> Any:
        if not (changed := self._changed(getattr(value, "__dict__", {}))):
            return value
        made = object.__new__(type(value))  # Not `copy`, which accelerate's wrapper refuses.
        vars(made).update(vars(value) | changed)
        return made

    def _changed(self, values: dict[Any, Any]) -> dict[Any, Any]:
        pairs = ((key, old, self(old)) for key, old in values.items())
        return {key: new for key, old, new in pairs if new is not old and new != old}
