"""The public surface as text, one promise a line. Run this module to record it.

Types are left out and values are spelt here, since their reprs change with Python and pydantic.
"""

import dataclasses
import inspect
import json
import re
import typing
from collections.abc import Mapping
from enum import Enum
from importlib import import_module
from pathlib import Path, PurePath

import typer
from pydantic import BaseModel

import scaffold
from scaffold.cli.main import app
from scaffold.controllers.registry import METHODS
from scaffold.server.app import create_app
from scaffold.server.bodies import ChatBody, CompletionBody
from scaffold.server.responses.body import ResponseBody
from scaffold.workers import LocalWorker
from tests.manual.pages import ROOT

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = (
    "scaffold",
    "scaffold.controllers",
    "scaffold.workers",
    "scaffold.testing",
    "scaffold.trtllm",
)

_PROTOCOLS = {
    "__add__",
    "__aenter__",
    "__aiter__",
    "__await__",
    "__call__",
    "__enter__",
    "__iter__",
}


def public_names():
    """Each exported value, by its dotted name."""
    modules = [import_module(name) for name in MODULES]
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in sorted(module.__all__)
    }


def spell(value):
    """A default value. A long text is a prompt, whose wording is not promised."""
    if isinstance(value, Enum):
        return spell(value.value)
    if isinstance(value, str | PurePath):
        return json.dumps(str(value)) if len(str(value)) <= 24 else "..."
    if value is None or isinstance(value, int | float):
        return str(value)
    if isinstance(value, Mapping | list | tuple) and not value:
        return "{}" if isinstance(value, Mapping) else str(value)
    for name, exported in public_names().items():
        if value is exported:
            return name.rpartition(".")[2]
        if type(value) is exported:
            return f"{type(value).__name__}()"
    return "..."


def parameters(function):
    """As they would be written in a `def`, without annotations and `self`."""
    if isinstance(function, type) and issubclass(function, BaseModel):
        return ["*", *(name + _default_of(field) for name, field in function.model_fields.items())]
    factories = {
        field.name: field.default_factory
        for field in (dataclasses.fields(function) if dataclasses.is_dataclass(function) else ())
        if field.default_factory is not dataclasses.MISSING
    }
    found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    words = []
    for parameter in found:
        if parameter.kind is parameter.KEYWORD_ONLY and not any("*" in word for word in words):
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = factories.get(parameter.name, lambda p=parameter: p.default)()
        suffix = "" if default is parameter.empty else f"={spell(default)}"
        words.append(f"{stars}{parameter.name}{suffix}")
    if only := sum(parameter.kind is parameter.POSITIONAL_ONLY for parameter in found):
        words.insert(only, "/")
    return words


def _default_of(field):
    if field.is_required():
        return ""
    if field.default_factory is None:
        return f"={spell(field.default)}"
    # Any other factory may need the other fields.
    return f"={spell(field.default_factory())}" if field.default_factory in (list, dict) else "=..."


def signature(function):
    return f"({', '.join(parameters(function))})"


def members(cls):
    """What a class adds to its base, by name. An attribute that repeats an argument is left out."""
    base = promised_base(cls) or object
    found = {}
    for each in reversed(cls.__mro__):
        is_written = each.__module__.startswith("scaffold") and "[" not in each.__name__
        if is_written and each not in base.__mro__:
            assigned = re.findall(r"self\.(\w+)(?:: [^=\n]+)? = ", inspect.getsource(each))
            found |= dict.fromkeys(assigned) | dict(vars(each))
    arguments = inspect.signature(cls).parameters if is_made_by_users(cls) else ()
    return {
        name: member
        for name, member in sorted(found.items())
        if (name in _PROTOCOLS or not name.startswith(("_", "model_")))
        and name not in dir(base)
        and name not in arguments
    }


def promised_base(cls):
    """That one worker or method is built on another is no promise."""
    exported = [getattr(scaffold, name) for name in scaffold.__all__]
    return next((base for base in cls.__mro__[1:] if base in exported), None)


def is_made_by_users(cls):
    return not (issubclass(cls, Exception) or cls in (scaffold.ScaffoldingResult, scaffold.Trace))


def _describe_class(path, cls):
    base = promised_base(cls)
    yield f"class {path}({base.__name__})" if base else f"class {path}"
    if is_made_by_users(cls):
        yield from (f"    {word}" for word in parameters(cls))
    methods = {name: each for name, each in members(cls).items() if inspect.isfunction(each)}
    yield from (f"    .{name}" for name in members(cls) if name not in methods)
    for name, method in methods.items():
        yield from _describe_function(f"{path}.{name}", method)


def _describe_function(path, function):
    """An argument a line, so that a new one changes no line."""
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    yield f"async def {path}" if is_async else f"def {path}"
    yield from (f"    {word}" for word in parameters(function))


def _python():
    for path, value in public_names().items():
        if isinstance(value, type):
            yield from _describe_class(path, value)
        elif inspect.isfunction(value):
            yield from _describe_function(path, value)
        else:
            yield path
            if isinstance(value, tuple):
                yield from (f"    {item}" for item in sorted(value))
    stats = typing.get_type_hints(LocalWorker.stats)["return"]
    yield "What LocalWorker.stats() returns"
    yield from (f"    .{name}" for name in typing.get_type_hints(stats))


def commands():
    root = typer.main.get_command(app)
    return {"scaffold": root} | {f"scaffold {name}": each for name, each in root.commands.items()}


def _commands():
    for name, command in commands().items():
        yield name
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        flags = [each for each in command.params if each not in arguments]
        for each in [*arguments, *sorted(flags, key=lambda flag: sorted(flag.opts))]:
            if each in arguments:
                line = each.name.upper()
            else:
                line = ", ".join(sorted([*each.opts, *each.secondary_opts]))
                line += "" if each.is_flag else " VALUE..." if each.multiple else " VALUE"
            if each.required:
                line += " (required)"
            elif each.default is not None and each.default is not False:
                line += f" = {spell(each.default)}"
            yield f"    {line}"


def variables():
    """Ours by their prefix, and the names of others that the source reads."""
    pattern = re.compile(r'"(SCAFFOLD_\w+)"|environ\.get\("(\w+)"|Vendor\(\s*"[^"]+", "(\w+)"')
    files = [
        file
        for top in ("scaffold", "workers", "controllers")
        for file in (ROOT / top).rglob("*.py")
    ]
    texts = [file.read_text(encoding="utf-8") for file in files]
    return sorted({"".join(found) for text in texts for found in pattern.findall(text)})


def routes():
    paths = create_app(None, api_key=None, local_only=True).openapi()["paths"]
    return [f"{verb.upper()} {path}" for path in sorted(paths) for verb in paths[path]]


def _server():
    bodies = {
        "POST /v1/chat/completions": ChatBody,
        "POST /v1/completions": CompletionBody,
        "POST /v1/responses": ResponseBody,
    }
    for route in routes():
        yield route
        if route in bodies:
            yield from (f"    {name}" for name in sorted(bodies[route].model_fields))


def describe():
    sections = {
        "Python": _python(),
        "Commands": _commands(),
        "Methods": (f"{name}: {method.__name__}" for name, method in sorted(METHODS.items())),
        "Environment": variables(),
        "Server": _server(),
    }
    return "\n".join(
        "".join(f"{line}\n" for line in [f"# {title}", *lines]) for title, lines in sections.items()
    )


if __name__ == "__main__":
    SNAPSHOT.write_text(describe(), encoding="utf-8")
