"""Tools and schemas, in the one form that every worker reads: OpenAI's."""

import functools
import inspect
import itertools
import json
import re
import reprlib
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from scaffold.core.base.errors import ConfigError, describe
from scaffold.core.contracts.results import Generation, ToolCall
from scaffold.core.contracts.tasks import Message

Schema = dict[str, Any]

_SECTION = re.compile(r"^(Args|Arguments|Parameters|Returns|Yields|Raises):\n", re.MULTILINE)
_ENTRY = re.compile(r"^(\w+)(?: \(.*?\))?:(.*(?:\n +.*)*)", re.MULTILINE)


def json_schema_of(schema: Schema | type[BaseModel]) -> Schema:
    """A JSON schema, from itself or from a pydantic class."""
    if isinstance(schema, Mapping):
        return dict(schema)
    try:
        return schema.model_json_schema()
    except PydanticUserError as error:
        raise ConfigError(f"{schema.__name__} has no JSON schema: {error.message}") from None


def tool_schema(tool: Any) -> Schema:
    """A function or a schema, as `{"type": "function", "function": {"name": ..., ...}}`."""
    if callable(tool):
        return FunctionTool(tool).schema
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ConfigError(
            f"A tool is a function, or a schema with a 'name'; got {reprlib.repr(tool)}."
        )
    fields = {key: value for key, value in function.items() if key != "type" and value is not None}
    if not isinstance(fields.setdefault("parameters", {"type": "object", "properties": {}}), dict):
        raise ConfigError(f"The 'parameters' of the tool {fields['name']!r} must be a JSON schema.")
    return {"type": "function", "function": fields}


def tools_by_name(tools: Iterable[Any]) -> dict[str, Schema]:
    """Each tool's schema. Two tools cannot share a name, since a call gives nothing else."""
    schemas: dict[str, Schema] = {}
    for schema in map(tool_schema, tools):
        name = schema["function"]["name"]
        if schemas.setdefault(name, schema) is not schema:
            raise ConfigError(f"Two tools are named {name!r}. Rename or drop one.")
    return schemas


def assistant_turn(text: str, calls: Sequence[ToolCall]) -> Message:
    """What a model said and the calls that it made, as a chat message."""
    return Generation(text=text, tool_calls=list(calls)).message


def to_json(value: Any) -> str:
    """JSON for a model to read, which is better at "é" than at its escape."""
    return json.dumps(value, ensure_ascii=False)


def check_arguments(schema: Schema, arguments: Mapping[str, Any]) -> None:
    """Raise an error that a model can act on, unless the arguments fit the tool's schema."""
    from jsonschema import Draft202012Validator, validators  # It takes a tenth of a second.
    from referencing import Registry

    parameters = schema["function"]["parameters"]
    kind = validators.validator_for(parameters, default=Draft202012Validator)
    # Without a registry of our own, jsonschema would fetch any URL that a $ref names.
    errors = kind(parameters, registry=Registry()).iter_errors(dict(arguments))
    faults = [
        f"{'.'.join(map(str, error.absolute_path))}: {error.message}".removeprefix(": ")
        for error in itertools.islice(errors, 5)
    ]
    if faults:
        raise ConfigError(f"Wrong arguments for {schema['function']['name']}: {'; '.join(faults)}")


class FunctionTool:
    """A Python function, described by its signature and docstring."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = named = fn
        fixed: set[str] = set()  # What a partial has fixed is not the model's to see or change.
        while isinstance(named, functools.partial):
            fixed |= named.keywords.keys()
            named = named.func
        self.name: str = getattr(named, "__name__", type(named).__name__)
        if self.name == "<lambda>":
            raise ConfigError("A model calls a tool by name, so write it with `def`, not `lambda`.")
        description, notes = _read_docstring(inspect.getdoc(named) or "")
        try:
            self._parameters = [
                each
                for each in inspect.signature(fn, eval_str=True).parameters.values()
                if each.name not in fixed
                and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            ]
            self._model = _arguments_model(self._parameters, notes)
            parameters = self._model.model_json_schema(schema_generator=_Untitled)
        except (PydanticUserError, NameError, ValueError) as error:
            raise ConfigError(
                f"{self.name} cannot be a tool: its parameters need types that JSON can hold, "
                f"defined where it can see them. {describe(error).split('. ')[0]}"
            ) from None
        del parameters["title"]
        function = {"name": self.name, "description": description, "parameters": parameters}
        self.schema: Schema = {"type": "function", "function": function}

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        """Validate the arguments, turn them into the annotated types, and call the function."""
        try:
            values = [value for _, value in self._model.model_validate(arguments)]
        except ValidationError as error:
            raise ConfigError(f"Wrong arguments for {self.name}: {describe(error)}") from None
        pairs = list(zip(self._parameters, values, strict=True))
        return self._fn(
            *(value for each, value in pairs if each.kind is each.POSITIONAL_ONLY),
            **{each.name: value for each, value in pairs if each.kind is not each.POSITIONAL_ONLY},
        )


class _Untitled(GenerateJsonSchema):
    """A title only repeats the name, and every token of a schema is in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _arguments_model(parameters: list[inspect.Parameter], notes: dict[str, str]) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for index, each in enumerate(parameters):
        kind = Any if each.annotation is each.empty else each.annotation
        note: dict[str, Any] = {"description": notes[each.name]} if each.name in notes else {}
        # Under an alias, since pydantic keeps names such as `copy` and `schema` for itself.
        fields[f"field_{index}"] = (
            Annotated[kind, Field(alias=each.name, **note)],
            ... if each.default is each.empty else each.default,
        )
    return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)


def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The description, and what a Google-style `Args:` section says of each parameter."""
    description, *rest = _SECTION.split(docstring)
    notes = {
        name: " ".join(note.split())
        for title, body in zip(rest[::2], rest[1::2], strict=True)
        if title in ("Args", "Arguments", "Parameters")
        for name, note in _ENTRY.findall(textwrap.dedent(re.split(r"\n(?=\S)", body)[0]))
    }
    return description.strip(), notes
