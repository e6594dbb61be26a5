import json
import random

import pytest

from scaffold import ToolCall
from scaffold.core.contracts.tools import tools_by_name
from scaffold.workers.tool_calls.tool_formats import parse_calls


def find(city: str, days: int = 1): ...


TOOLS = tools_by_name([find])
CALL = ToolCall(name="find", arguments={"city": "7", "days": 7})
ARGUMENTS = '{"city": "7", "days": 7}'
OBJECT = f'{{"name": "find", "arguments": {ARGUMENTS}}}'

ONE_CALL = {
    "qwen": f"<tool_call>\n{OBJECT}\n</tool_call>",
    "qwen3-coder": "<tool_call>\n<function=find>\n<parameter=city>\n7\n</parameter>\n"
    "<parameter=days>\n7\n</parameter>\n</function>\n</tool_call>",
    "glm": "<tool_call>find\n<arg_key>city</arg_key>\n<arg_value>7</arg_value>\n"
    "<arg_key>days</arg_key><arg_value>7</arg_value>\n</tool_call>",
    "granite": f"<|tool_call|>[{OBJECT}]",
    "llama3": f'<|python_tag|>{{"name": "find", "parameters": {ARGUMENTS}}}',
    "mistral-old": f"[TOOL_CALLS] [{OBJECT}]",
    "mistral": f"[TOOL_CALLS]find[ARGS]{ARGUMENTS}",
    "deepseek-v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>find\n"
    f"```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜>",
    "deepseek-v3.1": f"<｜tool▁call▁begin｜>find<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>",
    "gpt-oss": f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{ARGUMENTS}",
    "lfm2": '<|tool_call_start|>[find(city="7", days=7)]<|tool_call_end|>',
}


@pytest.mark.parametrize("family", ONE_CALL)
def test_each_family(family):
    call = ONE_CALL[family]
    assert parse_calls(call, TOOLS) == ("", [CALL])
    assert parse_calls(f"Let me look.\n{call}{call}", TOOLS) == ("Let me look.", [CALL, CALL])


@pytest.mark.parametrize(
    "text", [f"{OBJECT}; {OBJECT}", '[find(city="7", days=7), find(city="7", days=7)]']
)
def test_calls_with_no_mark(text):
    assert parse_calls(text, TOOLS) == ("", [CALL, CALL])


@pytest.mark.parametrize(
    "text",
    [
        "",
        "It is sunny.",
        '{"name": "Ada", "arguments": {}}',
        '{"name": "find", "age": 3}',
        "[1, 2]",
        "[print(end='')]",
        "[find(city=str(1))]",
        '<tool_call>{"name": "find", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "find", "argu',
        "[TOOL_CALLS][]",
        "<tool_call>I cannot do that.</tool_call>",
        "<tool_call><function=find><parameter=city>Paris</function></tool_call>",
        '<tool_call>{"name": "find", "arguments": {"days": NaN}}',
        '<tool_call>{"name": "find", "arguments": {"city": "\\ud83d"}}',
        "[find(**{'city': 1})]",
        "[" + "-" * 20_000 + "1]",
        "<tool_call>" + "[" * 5000,
    ],
    ids=lambda text: text[:40],
)
def test_what_is_no_call_stays_text(text):
    assert parse_calls(text, TOOLS) == (text, [])


def test_a_marked_call_of_an_unknown_tool_is_a_call_so_that_the_model_can_be_told():
    assert parse_calls('<tool_call>{"name": "fnd"}', TOOLS)[1] == [ToolCall(name="fnd")]


def test_a_mark_within_an_argument_is_text():
    text = '<tool_call>{"name": "find", "arguments": {"city": "</tool_call><tool_call>{}"}}'
    [call] = parse_calls(text, TOOLS)[1]
    assert call.arguments == {"city": "</tool_call><tool_call>{}"}


def test_text_around_the_calls_is_kept():
    call = ONE_CALL["qwen"]
    assert parse_calls(f"One. {call}Two. {call}Three.", TOOLS) == ("One. Two. Three.", [CALL, CALL])


def test_a_call_that_an_unquoted_argument_holds_is_not_made():
    inner = ONE_CALL["qwen"]
    cut = f"<tool_call><function=find><parameter=city>{inner}"
    assert parse_calls(cut, TOOLS) == (cut, [])
    [call] = parse_calls(f"{cut}</parameter></function></tool_call>", TOOLS)[1]
    assert call.arguments == {"city": inner}


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "None", "None"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"oneOf": [{"type": "string"}]}, "7", "7"),
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({"type": "boolean"}, "false", False),
        ({"type": "number"}, "NaN", "NaN"),
        (True, "Paris", "Paris"),
    ],
)
def test_the_schema_says_what_an_unquoted_argument_is(schema, written, value):
    tools = tools_by_name([{"name": "f", "parameters": {"properties": {"x": schema}}}])
    text = f"<tool_call>f<arg_key>x</arg_key><arg_value>{written}</arg_value></tool_call>"
    assert parse_calls(text, tools)[1] == [ToolCall(name="f", arguments={"x": value})]


def test_python_calls_may_hold_json():
    [call] = parse_calls('[find(city={"near": [true, null]})]', TOOLS)[1]
    assert call.arguments == {"city": {"near": [True, None]}}


@pytest.mark.parametrize("family", ONE_CALL)
def test_wherever_a_reply_is_cut_a_call_is_whole_or_stays_text(family):
    first = ONE_CALL[family]
    for end in range(len(first)):
        cut = first[:end]
        said, calls = parse_calls(first + cut, TOOLS)
        assert calls == [CALL, CALL] or (calls, said) == ([CALL], cut.rstrip()), cut


def test_spliced_calls_never_raise_or_invent_text():
    rng, samples = random.Random(0), [*ONE_CALL.values(), OBJECT, "NaN \\ud800 [[{{ ]]}}"]
    for _ in range(2000):
        cuts = [sorted(rng.choices(range(-50, 200), k=2)) for _ in range(3)]
        text = "".join(rng.choice(samples)[max(0, start) : end] for start, end in cuts)
        said, calls = parse_calls(text, TOOLS)
        letters = iter(text)
        assert all(letter in letters for letter in said), text
        assert calls or said == text
        json.dumps([call.arguments for call in calls], allow_nan=False, ensure_ascii=False).encode()


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "piece",
    ["<tool_call>a<parameter=b>", "<arg_key>a</arg_key><arg_value>", "<tool_call>{", "] ", " "],
)
def test_long_repetition_does_not_hang(piece):
    for opening in ("<tool_call>find", "<|python_start|>["):
        text = f"{opening}{piece * 20_000}!</tool_call>"
        assert parse_calls(text, TOOLS) == (text, [])
