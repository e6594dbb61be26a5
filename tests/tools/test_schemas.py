import datetime
import functools
import socket
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field
from referencing.exceptions import Unresolvable

from scaffold import ConfigError
from scaffold.core.contracts.tools import FunctionTool, check_arguments, json_schema_of, tool_schema


class Place(BaseModel):
    city: str


def book(
    place: Place,
    /,
    copy: "datetime.date",
    *rest,
    seats: Annotated[int, Field(ge=1)] = 1,
    cabin: Literal["first", "second"] = "second",
):
    """Book a trip.

    Args:
        copy (date): The day,
            in local time.
        seats: How many.

    Returns:
        cabin: Not a parameter's note.
    """
    return place, copy, seats


def test_a_signature_and_docstring_become_a_schema():
    function = tool_schema(book)["function"]
    assert (function["name"], function["description"]) == ("book", "Book a trip.")
    assert function["parameters"]["required"] == ["place", "copy"]
    assert function["parameters"]["properties"] == {
        "place": {"$ref": "#/$defs/Place"},
        "copy": {"type": "string", "format": "date", "description": "The day, in local time."},
        "seats": {"type": "integer", "minimum": 1, "default": 1, "description": "How many."},
        "cabin": {"type": "string", "enum": ["first", "second"], "default": "second"},
    }


def test_arguments_arrive_as_their_annotated_types():
    got = FunctionTool(book)({"place": {"city": "Oslo"}, "copy": "2030-01-02"})
    assert got == (Place(city="Oslo"), datetime.date(2030, 1, 2), 1)


def test_what_a_partial_fixes_is_out_of_the_models_reach():
    tool = FunctionTool(functools.partial(book, Place(city="Oslo"), seats=2))
    assert list(tool.schema["function"]["parameters"]["properties"]) == ["copy", "cabin"]
    assert tool({"copy": "2030-01-02"})[2] == 2
    with pytest.raises(ConfigError, match="seats"):
        tool({"copy": "2030-01-02", "seats": 99})


def test_schemas_come_wrapped_or_bare():
    wrapped = tool_schema(book)
    assert tool_schema(wrapped) == tool_schema(wrapped["function"]) == wrapped
    assert json_schema_of(Place) == json_schema_of(Place.model_json_schema())


def connect(to: socket.socket): ...


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        (lambda: 0, "def"),
        (connect, "connect cannot be a tool"),
        ("book", "a schema with a 'name'"),
        ({"type": "function", "function": {}}, "a schema with a 'name'"),
        ({"name": "x", "parameters": []}, "must be a JSON schema"),
    ],
)
def test_what_cannot_be_a_tool(tool, message):
    with pytest.raises(ConfigError, match=message):
        tool_schema(tool)


def test_a_reference_in_a_schema_is_never_fetched(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    tool = tool_schema({"name": "x", "parameters": {"$ref": (tmp_path / "schema.json").as_uri()}})
    with pytest.raises(Unresolvable):
        check_arguments(tool, {})
