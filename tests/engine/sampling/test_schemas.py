"""Constrained decoding."""

import json
from enum import Enum

import jsonschema
import pytest
from pydantic import BaseModel, Field

from scaffold import ConfigError, GenerationTask
from tests.engine.support import generate, run_all, say, tiny_worker


class Mood(Enum):
    GLAD = "glad"
    SAD = "sad"


class Pet(BaseModel, extra="forbid"):
    name: str = Field(max_length=8)
    mood: Mood


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    {"type": "boolean"},
    {"enum": ["é", 'say "hi"', None, 1.5]},
    {"type": "number", "minimum": -1, "maximum": 1},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"anyOf": [{"type": "null"}, record(ok={"type": "boolean"})]},
    record(point=record(x=DIGIT, y=DIGIT)),
    {"$defs": {"n": {"type": "array", "items": {"$ref": "#/$defs/n"}}}, "$ref": "#/$defs/n"},
    {"type": "object"},
    Pet,
]


def test_200_samples_fit_their_schemas_and_leave_their_neighbours_alone(smol):
    ask = "Answer in JSON."
    free = [GenerationTask(prompt=ask, max_tokens=8, seed=seed) for seed in range(4)]
    tasks = [GenerationTask(prompt=ask, json_schema=each, max_tokens=24) for each in SCHEMAS] * 20
    results = run_all(smol, tasks[:10] + free + tasks[10:], seed=0)
    assert [each.token_ids for each in results[10:14]] == [r.token_ids for r in run_all(smol, free)]
    del results[10:14]
    finished = 0
    for task, result in zip(tasks, results, strict=True):
        if result.finish_reason != "length":
            schema = Pet.model_json_schema() if task.json_schema is Pet else task.json_schema
            jsonschema.validate(json.loads(result.text), schema)
            finished += 1
    assert finished > 150


def test_a_bad_schema_fails_alone():
    schemas = [DIGIT, {"type": "banana"}, {"$ref": "#/nowhere"}, {"const": {1, 2}}]
    with tiny_worker() as worker:
        good, *bad = run_all(worker, [GenerationTask(prompt="a", json_schema=s) for s in schemas])
    assert json.loads(good.text) in range(10)
    for error in bad:
        assert isinstance(error, ConfigError)
        assert "json_schema cannot be used" in str(error)


def test_a_prefix_is_the_start_of_the_object():
    with tiny_worker() as worker:
        rest = generate(worker, "a", json_schema=record(x=DIGIT), prefix='{"x": ').raw_text
        assert json.loads('{"x": ' + rest)["x"] in range(10)
        with pytest.raises(ConfigError, match="prefix"):
            generate(worker, "a", json_schema=record(x=DIGIT), prefix="Sure!")


def test_an_open_thought_runs_free_and_the_answer_does_not():
    result, _ = say(b"hm</think>nonsense", prefix="<think>", json_schema={"const": "yes"})
    assert (result.reasoning, result.text) == ("hm", '"yes"')
    result, _ = say(b"nk>nonsense", prefix="<think>hm</thi", json_schema={"const": "yes"})
    assert (result.reasoning, result.text) == ("", '"yes"')


def patterned(pattern, **rules):
    return record(ab=DIGIT) | {"patternProperties": {pattern: {"type": "integer", **rules}}}


@pytest.mark.parametrize(
    "schema",
    [
        patterned("^ab$"),
        patterned("^a", minimum=7),
        {"$ref": "#"},
        record(a={"$ref": "#"}),
        {"type": "object", "properties": {f"p{n}": DIGIT for n in range(2000)}},
    ],
    ids=["pattern is a key", "pattern covers a key", "itself", "endless", "2,000 optional"],
)
def test_a_hard_schema_gives_json_that_fits_or_a_plain_refusal(schema):
    count = 1 if "p0" in schema.get("properties", ()) else 12
    with tiny_worker() as worker:
        task = GenerationTask(prompt="a", json_schema=schema, max_tokens=40)
        results = run_all(worker, [task] * count, seed=0)
    for result in results:
        if isinstance(result, Exception):
            assert isinstance(result, ConfigError)
            assert str(result).startswith("json_schema cannot be used")
            assert len(str(result)) < 250
        elif result.finish_reason == "stop":
            jsonschema.validate(json.loads(result.text), schema)
