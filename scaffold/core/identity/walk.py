"""Hashes a worker with all that it reaches, the same in every process.

The user's functions count by their code and by the globals, closures and defaults that it mentions.
Objects count by their class and their attributes, or by what they would pickle as. A library's
functions and classes count by name and version. Addresses, line numbers and the order within sets
never count. What none of this can read is *opaque*, and then the hash proves nothing.
"""

import contextvars
import copyreg
import hashlib
import importlib
import importlib.util
import inspect
import io
import marshal
import os
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from scaffold.core.identity.arrays import tensor_digest
from scaffold.core.identity.code import is_made_in_c, library_of, library_of_class, mentions
from scaffold.core.identity.drift import Mark
from scaffold.core.identity.files import digest_files, paths_in
from scaffold.core.identity.places import ABSENT, NOTHING, Places, read
from scaffold.core.identity.subject import Subject, has_default_fingerprint, is_unknown

SECRET_NAME = re.compile(r"(?i)(.*[-_.])?((api)?key|token|secret|password|authorization|cookie)")

_ATOMS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes})
_FEW = 64  # The texts in a longer container are data, and are not tried as paths.
# These decide when and where work happens or is reported, and never what comes of it.
_INERT = re.compile(
    r"_thread\.(lock|RLock)|threading\.(Barrier|Condition|Event|Semaphore)|ssl\.SSLContext"
    r"|(asyncio\.locks|anyio\._core\._synchronization|multiprocessing\.synchronize)\.\w+"
    r"|logging\.(Handler|Logger|LoggerAdapter)|concurrent\.futures\._base\.Executor|tqdm\.std\.tqdm"
)


class Walk:
    def __init__(self, worker: Subject, before: Places | None = None) -> None:
        self.places = Places(before)
        self._seen: dict[int, tuple[object, Mark]] = {}  # Kept alive, or an `id` could recur.
        self._texts: set[str] = set()
        self._written: set[str] = set()
        self._worker = worker
        self._mark = self._value(worker)

    def result(self) -> Mark:
        """The worker's hash, with the files that it names and does not write to."""
        paths = set(self._mark.paths)
        folders = [path for path in paths if os.path.isdir(path)]
        names = [text for text in self._texts - self._written if len(text) < 256]
        paths |= {os.path.join(folder, name) for folder in folders for name in names}
        paths -= self._written
        for (_, name), place in self.places.all.items():
            if name in self._written:
                paths -= place.mark.paths
        return _join(ascii(digest_files(paths)), [self._mark])

    def _value(self, value: Any) -> Mark:
        if type(value) in _ATOMS:
            mark = _join(_spell(value))
            return mark._replace(paths=paths_in(value)) if isinstance(value, str) else mark
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, _join(f"cycle at {_name(value)}"))
            try:
                mark = self._object(value)
            except Exception:  # It cannot be pickled, or is nested too deep.
                mark = _opaque(value)
            self._seen[id(value)] = (value, mark)
        return self._seen[id(value)][1]

    def _items(self, label: str, items: Iterable[Any]) -> Mark:
        items = list(items)
        if len(items) <= _FEW:
            return _join(label, map(self._value, items))
        with suppress(ValueError):  # Plain data goes at the speed of C. Format 2 has no references.
            return _join(label, [Mark(hashlib.sha256(marshal.dumps(items, 2)).digest())])
        parts = (_join(_spell(x)) if type(x) in _ATOMS else self._value(x) for x in items)
        return _join(label, parts)._replace(paths=frozenset())

    def _place(self, holder: object, name: str, value: object, is_own: bool = False) -> Mark:
        now = NOTHING if value is ABSENT else _join(name, [self._value(value)])
        if now.opaque and not is_own and " in " not in now.opaque and name[0] != "_":
            now = now._replace(opaque=f"{now.opaque} in `{name}`")
        return self.places.visit(holder, name, value, now, is_own)

    def _object(self, value: Any) -> Mark:
        kind = type(value)
        if kind in (list, tuple):
            return self._items(kind.__name__, value)
        if kind in (dict, MappingProxyType):
            return self._items("dict", (part for pair in list(value.items()) for part in pair))
        if isinstance(value, set | frozenset):
            return _join("set", [self._value(kind), *sorted(map(self._value, list(value)))])
        if isinstance(value, PurePath):
            return self._items("path", [str(value)])
        if isinstance(value, Enum):
            return self._items("member", [kind, value.name, value.value])
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, Subject):
            return self._any_worker(value)
        return self._callable(value) or self._array(value) or self._instance(value)

    def _callable(self, value: Any) -> Mark | None:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, CodeType):
            shape = (value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames)
            code = (value.co_code, value.co_exceptiontable, value.co_names, value.co_freevars)
            mark = self._items(ascii((shape, code)), value.co_consts)
            return mark._replace(paths=frozenset())  # A docstring is among the constants.
        if isinstance(value, MethodType | BuiltinFunctionType):
            owner = value.__self__
            home = type(owner).__module__
            if owner is None or isinstance(owner, ModuleType):
                home = value.__module__ or ""
                return _join(f"{library_of(home)} {home}.{_name(value)}")
            if library_of(home) and getattr(sys.modules.get(home), value.__name__, None) is value:
                return _join(f"{library_of(home)} {_name(value)}")  # Such as `random.choice`.
            return self._items("method", [owner, getattr(value, "__func__", value.__name__)])
        if isinstance(value, property):
            return self._items("property", [value.fget, value.fset])
        if isinstance(value, weakref.ref):
            return self._items("reference", [value()])
        if hasattr(type(value), "cache_info") or isinstance(value, staticmethod | classmethod):
            return self._items(type(value).__name__, [value.__wrapped__])
        return None

    def _function(self, function: FunctionType) -> Mark:
        code, names = function.__code__, function.__globals__
        library = library_of(names.get("__name__"))
        label = f"{library} {names.get('__name__')}.{code.co_qualname}" if library else "function"
        if library and "<locals>" not in function.__qualname__ and library_of(function.__module__):
            return _join(f"{label} as {function.__qualname__}")
        # What a library has made at run time, such as a decorator's wrapper, may hold the user's.
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        parts = [self._place(cell, name, read(cell, name), bool(library)) for name, cell in cells]
        for name in ("__defaults__", "__kwdefaults__"):
            parts.append(self._place(function, name, getattr(function, name)))
        parts += self._attributes(function)
        if not library:
            parts += [self._value(code), *self._mentioned(code, names)]
        return _join(label, parts)

    def _mentioned(self, code: CodeType, names: dict[str, Any]) -> Iterator[Mark]:
        found = mentions(code)
        self.places.stored |= found.stored
        self._texts |= found.texts
        self._written |= found.written
        yield Mark(b"", paths=frozenset().union(*map(paths_in, found.texts)))
        for chain in sorted(found.globals):
            if chain[0] == "globals":
                yield Mark(b"globals", "a call of globals()")
            elif chain[0] == "__file__":  # Its content counts only as far as it is reached.
                yield Mark(b"", paths=frozenset([os.path.dirname(names.get("__file__", ""))]))
            else:
                yield self._global(names, chain)
        for name, taken in sorted(found.imports):
            yield from self._import(name, names.get("__package__"), taken)
        if found.names & {"environ", "getenv"}:  # A key may be replaced without a change of answer.
            variables = sorted(text for text in found.texts if not SECRET_NAME.fullmatch(text))
            yield self._items("environment", (os.environ.get(name) for name in variables))
        if "argv" in found.names:
            yield _join(ascii(sys.argv[1:]))

    def _global(self, names: dict[str, Any], chain: tuple[str, ...]) -> Mark:
        """Of `helpers.grade`, only `grade` counts, and not the rest of that module."""
        value = read(names, chain[0])
        is_users_module = isinstance(value, ModuleType) and not library_of(value.__name__)
        if is_users_module and len(chain) > 1 and chain[1] in vars(value):
            return self._global(vars(value), chain[1:])
        return self._place(names, chain[0], value)

    def _import(self, name: str, package: str | None, taken: tuple[str, ...]) -> Iterator[Mark]:
        name = importlib.util.resolve_name(name, package)
        if library := library_of(name):
            yield _join(library)
            return
        try:
            module = __import__(name, fromlist=taken)
        except ImportError:
            return
        yield from (self._global(vars(module), (each,)) for each in taken)
        if not taken:
            yield self._value(module)

    def _module(self, module: ModuleType) -> Mark:
        if library := library_of(module.__name__):
            return _join(f"{library} {module.__name__}")
        names = sorted(name for name in vars(module) if not name.startswith("__"))
        return _join("module", [self._global(vars(module), (name,)) for name in names])

    def _class(self, kind: type) -> Mark:
        library = library_of_class(kind)
        if library or is_made_in_c(kind):
            return _join(f"{library} {kind.__module__}.{kind.__qualname__}")
        self.places.holders[id(kind)] = kind
        parts = [self._value(base) for base in kind.__bases__]
        for name, value in sorted(vars(kind).items()):
            is_bookkeeping = name.startswith(("__", "_abc_")) and name != "__pydantic_fields__"
            if not is_bookkeeping or isinstance(value, FunctionType | staticmethod | classmethod):
                parts.append(self._place(kind, name, value))
        return _join(f"class {kind.__name__}", parts)

    def _any_worker(self, worker: Subject) -> Mark:
        # A task holds its own worker's defaults already, and the commands change them.
        defaults = [] if worker is self._worker else [self._value(dict(worker.defaults))]
        if worker is self._worker or has_default_fingerprint(worker):
            own = self._attributes(worker, but=worker._not_in_fingerprint)
            return _join("worker", [self._value(type(worker)), *own, *defaults])
        name = str(worker.fingerprint)
        mark = _opaque(worker) if is_unknown(name) else _join(name, defaults)
        return self.places.weigh(worker, mark)

    def _array(self, value: Any) -> Mark | None:
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if torch is not None and isinstance(value, torch.Tensor):
            mark = _join(f"{value.dtype} {tuple(value.shape)}", [Mark(tensor_digest(value))])
            is_weight = value.requires_grad or isinstance(value, torch.nn.Parameter)
            return self.places.weigh(value, mark) if is_weight else mark
        if numpy is not None and type(value) in (numpy.ndarray, numpy.memmap):
            label = f"{value.dtype} {value.shape}"
            if value.dtype.hasobject:
                return self._items(label, value.flat)
            data = numpy.ascontiguousarray(value).reshape(-1).view("uint8")
            return _join(label, [Mark(hashlib.sha256(data).digest())])
        return None

    def _instance(self, value: Any) -> Mark:
        kind = type(value)
        if _is_inert(value):
            return _join(kind.__name__)
        if isinstance(value, contextvars.ContextVar):
            return _join(value.name)
        if _is_plain(kind) and not (library_of_class(kind) and _says_its_state(kind)):
            return _join("object", [self._value(kind), *self._attributes(value)])
        if inspect.isdatadescriptor(value) or inspect.ismethoddescriptor(value):
            return _join(_name(value))
        reduce = copyreg.dispatch_table.get(kind)
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(parts, str):
            return self._items(parts, [kind])
        return self._items("pickle", [*parts[:3], *(list(items or ()) for items in parts[3:5])])

    def _attributes(self, holder: Any, but: Iterable[str] = ()) -> list[Mark]:
        kind = type(holder)
        values = dict(getattr(holder, "__dict__", {}))
        for base in kind.__mro__ if _is_plain(kind) else ():
            for name, slot in vars(base).items():
                if isinstance(slot, MemberDescriptorType):
                    values[name] = read(holder, name)
        self.places.holders[id(holder)] = holder
        is_own = bool(library_of_class(kind)) and not isinstance(holder, Subject | FunctionType)
        if is_own:  # What `hash()` gave, as in a `GenerationConfig`, differs in each process.
            but = [name for name in values if name.endswith("_hash") and type(values[name]) is int]
        names = sorted(values.keys() - set(but))
        return [self._place(holder, name, values[name], is_own) for name in names]


def _join(label: str, parts: Iterable[Mark] = ()) -> Mark:
    digest = hashlib.sha256(f"{len(label)} {label}".encode(errors="surrogatepass"))
    opaque, paths = "", frozenset[str]()
    for part in parts:
        digest.update(part.digest)
        opaque = opaque or part.opaque
        if part.paths:
            paths |= part.paths
    return Mark(digest.digest(), opaque, paths)


def _spell(atom: object) -> str:
    return hex(atom) if type(atom) is int else repr(atom)  # Python refuses very long decimals.


def _name(value: object) -> str:
    is_named = isinstance(value, type) or inspect.isroutine(value)
    return str(getattr(value if is_named else type(value), "__qualname__", ""))


def _opaque(value: object) -> Mark:
    kind = type(value)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    return _join(f"opaque {id(value)}")._replace(opaque=f"a {name}")


def _is_inert(value: object) -> bool:
    if isinstance(value, io.IOBase):
        mode = getattr(value, "mode", "")
        return isinstance(mode, str) and mode[:1] in ("w", "a", "x")
    return any(_INERT.fullmatch(f"{k.__module__}.{k.__name__}") for k in type(value).__mro__)


def _is_plain(kind: type) -> bool:
    """Whether its instances keep all their state in attributes, and none in C."""
    bases = (base for base in kind.__mro__[:-1] if base.__module__ != "typing")
    return not any(map(is_made_in_c, bases))


def _says_its_state(kind: type) -> bool:
    methods = ("__getstate__", "__reduce__", "__reduce_ex__")
    return any(getattr(kind, name) is not getattr(object, name) for name in methods)
