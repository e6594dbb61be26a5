"""What a function's bytecode mentions, and whether it is the user's code or a library's."""

import dis
import functools
import importlib.util
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_NAMED = (*_ATTRIBUTE, "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CONST")
_STORE = re.compile(r"(STORE|DELETE)_(GLOBAL|DEREF|ATTR)")
_WRITE_MODE = re.compile(r"[wax][bt+]*")
_ON_THE_HEAP, _SEALED = 1 << 9, 1 << 7 | 1 << 8  # Bits of a class's `__flags__`.
_WRITE_METHODS = ("write_text", "write_bytes", "touch")


@dataclass
class Mentions:
    """What a function mentions, with the functions inside it.

    Attributes:
        globals: Each global that it loads, with the attributes that follow: `("np", "mean")`.
        imports: Each module that it imports, with the names that it takes from it.
        stored: The globals, closure variables and attributes that it assigns.
        written: The names and texts that it opens as files to write to.
    """

    globals: set[tuple[str, ...]] = field(default_factory=set)
    imports: set[tuple[str, tuple[str, ...]]] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    operations: set[str] = field(default_factory=set)


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    found = Mentions(names=set(code.co_names))
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        found.operations.add(step.opname)
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            chain = takewhile(lambda each: each.opname in _ATTRIBUTE, steps[index + 1 : index + 9])
            found.globals.add((step.argval, *(each.argval for each in chain)))
        elif step.opname == "IMPORT_NAME":
            level, names = steps[index - 2].argval, steps[index - 1].argval
            found.imports.add(("." * level + step.argval, names or ()))
        elif step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            found.texts.add(step.argval)
        elif _STORE.fullmatch(step.opname):
            found.stored.add(step.argval)
    found.written = _written([step for step in steps if step.opname.startswith("LOAD_")])
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            for name, items in vars(mentions(constant)).items():
                getattr(found, name).update(items)
    return found


def _written(loads: list[dis.Instruction]) -> set[str]:
    """The `x` of `open(x, "a")`, `x.open("a")` and `x.write_text(...)`."""
    written = set()
    for index, step in enumerate(loads):
        before = loads[max(index - 4, 0) : index]
        is_mode = step.opname == "LOAD_CONST" and _is_write_mode(step.argval)
        opens = is_mode and any(each.argval == "open" for each in before)
        if opens or step.argval in _WRITE_METHODS:
            targets = [each for each in before if each.argval != "open"][-1:]
            written |= {t.argval for t in targets if t.opname in _NAMED and type(t.argval) is str}
    return written


def _is_write_mode(value: object) -> bool:
    return isinstance(value, str) and _WRITE_MODE.fullmatch(value) is not None


def library_of(module: object) -> str | None:
    """The name and version of the installed library that has this module. None: it is the user's.

    The standard library and scaffold count by name alone, so that an upgrade spoils no journal.
    """
    top = module.partition(".")[0] if isinstance(module, str) else ""
    if top in ("", "__main__"):
        return None
    if top == "scaffold":
        return top
    try:
        spec = getattr(sys.modules.get(top), "__spec__", None) or importlib.util.find_spec(top)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return None
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return _library_at(top, place)


def library_of_class(kind: type) -> str | None:
    """A class that `exec` or a factory has made may name a module that does not have it."""
    name = kind.__qualname__.partition("[")[0]  # Pydantic names a generic by its arguments.
    outermost = vars(sys.modules.get(kind.__module__, sys)).get(name.partition(".")[0])
    return library_of(kind.__module__) if outermost is not None or is_made_in_c(kind) else None


def is_made_in_c(kind: type) -> bool:
    flags = kind.__flags__
    is_sealed = flags & _SEALED or not flags & _ON_THE_HEAP
    return bool(is_sealed) or isinstance(vars(kind).get("__new__"), BuiltinFunctionType)


@functools.lru_cache(maxsize=1024)
def _library_at(top: str, place: str) -> str | None:
    if {"site-packages", "dist-packages"} & set(PurePath(place).parts):
        return f"{top} {_version(top)}"
    is_standard = place in ("built-in", "frozen") or place.startswith(sys.base_prefix)
    return top if is_standard and top in sys.stdlib_module_names else None


def _version(top: str) -> str:
    import importlib.metadata  # It is slow to import, and most runs never get here.

    try:
        return importlib.metadata.version(top)
    except importlib.metadata.PackageNotFoundError:  # Such as `yaml`, which PyYAML installs.
        return " ".join(map(importlib.metadata.version, sorted(_distributions().get(top, ()))))


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    import importlib.metadata

    return importlib.metadata.packages_distributions()
