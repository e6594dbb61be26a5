import copy
import json

import jsonschema
import pytest
from pydantic import BaseModel

from scaffold import ConfigError, Generation, GenerationTask, ToolCall
from scaffold.core.contracts.thoughts import split_thoughts
from scaffold.core.contracts.tools import assistant_turn, tool_schema
from scaffold.workers.tool_calls.local_tools import involves_tools, prepare
from tests.models import CHAT_TEMPLATE, byte_tokenizer

WITH_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
ONE_AT_ONCE = (
    "{% for m in messages if m.tool_calls and m.tool_calls[1:] %}"
    "{{ raise_exception('no') }}{% endfor %}"
)


class Tree(BaseModel):
    children: list["Tree"]


def count(tree: Tree): ...


CALL = ToolCall(name="count", arguments={"tree": {"children": []}}, id="a")
WRITTEN = '{"name": "count", "arguments": {"tree": {"children": []}}}'
CHAT = [
    {"role": "user", "content": "How many?"},
    assistant_turn("", [CALL, CALL]) | {"content": None},
    {"role": "tool", "tool_call_id": "a", "content": "1"},
    {"role": "tool", "tool_call_id": "a", "content": "2"},
]


def plan(template=CHAT_TEMPLATE, **fields):
    task = GenerationTask(**{"prompt": CHAT, "tools": [count]} | fields)
    return prepare(task, byte_tokenizer(template))


def test_which_tasks_involve_tools():
    assert involves_tools(GenerationTask(prompt=CHAT))
    assert involves_tools(GenerationTask(prompt="", tools=[count]))
    assert not any(involves_tools(GenerationTask(prompt=p)) for p in ("tool", [1], CHAT[:1]))


def test_a_template_with_tools_gets_them_with_parsed_arguments():
    native = plan(WITH_TOOLS)
    assert (native.tools, native.json_schema) == ([tool_schema(count)], None)
    assert native.messages[1]["tool_calls"][0]["function"]["arguments"] == CALL.arguments
    raw = f"Counting. <tool_call>{WRITTEN}</tool_call><tool_call>{WRITTEN}</tool_call>"
    done = native.finish(Generation(text=raw))
    assert (done.text, done.raw_text, done.finish_reason) == ("Counting.", raw, "tool_calls")
    first, second = done.tool_calls
    assert first.arguments == CALL.arguments
    assert first.id != second.id
    assert native.finish(Generation(text=raw)) == done


def test_a_call_straight_from_a_gpt_oss_thought():
    raw = (
        "<|channel|>analysis<|message|>Count.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.count <|constrain|>json<|message|>{}"
    )
    reasoning, text = split_thoughts(raw)
    done = plan(WITH_TOOLS).finish(Generation(text=text, reasoning=reasoning, raw_text=raw))
    assert (done.reasoning, [call.name for call in done.tool_calls]) == ("Count.", ["count"])


def test_an_unknown_format_needs_a_response_template_or_is_described():
    tokenizer = copy.deepcopy(byte_tokenizer(WITH_TOOLS.replace("tool_call>", "use>")))
    task = GenerationTask(prompt="Go.", tools=[count])
    assert prepare(task, tokenizer).tools is None
    calls = {"open": "<use>", "close": "</use>", "repeats": True, "content": "json"}
    tokenizer.response_template = {
        "start_anchor": "assistant: ",
        "fields": {
            "tool_calls": calls | {"transform": {"type": "function", "function": "{content}"}},
            "content": {"content": "text"},
        },
    }
    done = prepare(task, tokenizer).finish(Generation(text=f"<use>{WRITTEN}</use>"))
    assert [call.arguments for call in done.tool_calls] == [CALL.arguments]


def test_half_a_call_is_not_read_by_a_response_template():
    template = WITH_TOOLS.replace(
        "<tool_call>{{ c.function | tojson }}</tool_call>",
        "<use {{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
        "{{ k }}: {{ v }}{% endfor %}</use>",
    )
    tokenizer = copy.deepcopy(byte_tokenizer(template))
    function = {"name": "{name}", "arguments": "{content}"}
    calls = {"open_pattern": r"<use (?P<name>\w+)>", "close": "</use>", "content": "kv-lines"}
    tokenizer.response_template = {
        "start_anchor": "assistant: ",
        "fields": {"tool_calls": calls | {"repeats": True, "transform": {"function": function}}},
    }
    finish = prepare(GenerationTask(prompt="Go.", tools=[{"name": "rm"}]), tokenizer).finish
    [call] = finish(Generation(text="<use rm>path: a/b</use>")).tool_calls
    assert call.arguments == {"path": "a/b"}
    cut = Generation(text="<use rm>path: a", finish_reason="length")
    assert finish(cut) == cut


@pytest.mark.parametrize(
    "template",
    [
        WITH_TOOLS.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"),
        ONE_AT_ONCE + WITH_TOOLS,
    ],
    ids=["drops", "refuses"],
)
def test_a_template_for_one_call_a_turn_gets_each_before_its_result(template):
    calls = [ToolCall(name=name, id=name) for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "ba"]
    chat = [CHAT[0], assistant_turn("Hm.", calls), *results]
    turns = plan(template, prompt=chat).messages[1:]
    assert [turn["content"] for turn in turns] == ["Hm.", "A", "", "B"]
    assert [[c["function"]["name"] for c in t["tool_calls"]] for t in turns[::2]] == [["a"], ["b"]]
    assert len(plan(WITH_TOOLS, prompt=chat).messages) == len(chat)


def test_past_calls_survive_a_template_that_shows_them_only_beside_tools():
    tokenizer = copy.deepcopy(byte_tokenizer())
    tokenizer.chat_template = {"default": CHAT_TEMPLATE, "tool_use": WITH_TOOLS}
    assert prepare(GenerationTask(prompt=CHAT, tools=[count]), tokenizer).tools
    messages = prepare(GenerationTask(prompt=CHAT), tokenizer).messages
    assert "count(tree=" in tokenizer.apply_chat_template(messages, tokenize=False)


def test_what_templates_rely_on_is_filled_in():
    native = plan(WITH_TOOLS, tools=[{"name": "bare"}])
    assert native.tools[0]["function"]["description"] == ""
    asked, answered = native.messages[1]["tool_calls"][0]["id"], native.messages[2]["tool_call_id"]
    assert (asked, len(asked), asked.isalnum()) == (answered, 9, True)


def test_content_parts_are_text():
    parts = [{"type": "text", "text": "How "}, {"type": "text", "text": "many?"}]
    chat = [{"role": "user", "content": parts}, *CHAT[1:]]
    assert plan(prompt=chat, tools=None).messages == plan(tools=None).messages


def test_a_template_without_tools_gets_plain_turns():
    system, *rest = plan(system="Be brief.").messages
    assert system["content"].startswith("Be brief.")
    assert json.dumps(tool_schema(count)["function"]) in system["content"]
    assert rest == [
        CHAT[0],
        {"role": "assistant", "content": f"{WRITTEN}\n{WRITTEN}"},
        {"role": "user", "content": "Result of count: 1\nResult of count: 2"},
    ]
    [only] = plan(tools=None).messages
    assert only["content"].startswith('How many?\nResult of count(tree={"children": []}): 1\n')
    assert plan(NO_SYSTEM + CHAT_TEMPLATE).messages[0]["role"] == "user"


def test_the_constraint_admits_a_valid_call_or_an_answer():
    text, tree = plan().json_schema, plan(WITH_TOOLS, json_schema=Tree).json_schema
    for schema, reply, valid in [
        (text, json.loads(WRITTEN), True),
        (text, json.loads(WRITTEN.replace("[]", "[1]")), False),
        (text, json.loads(WRITTEN.replace("count", "other")), False),
        (text, {"answer": "Two."}, True),
        (tree, json.loads(WRITTEN), True),
        (tree, {"answer": "Two."}, False),
        (tree, {"answer": {"children": [{"children": []}]}}, True),
    ]:
        assert jsonschema.Draft202012Validator(schema).is_valid(reply) == valid, reply


def test_an_answer_is_unwrapped_wherever_it_was_cut():
    answer, described = 'A "b"\\\n é 🙂.', plan()
    reply = json.dumps({"answer": answer})
    assert described.finish(Generation(text=reply)).text == answer
    for end in range(len('{"answer":'), len(reply)):
        assert answer.startswith(described.finish(Generation(text=reply[:end])).text)
    structured = plan(json_schema=Tree).finish(Generation(text='{"answer": {"children": []} }'))
    assert structured.text == '{"children": []}'
    deep = '{"children": [' * 1000
    assert plan(json_schema=Tree).finish(Generation(text=f'{{"answer": {deep}')).text == deep


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"raw": True}, "need a chat"),
        ({"prompt": [1, 2]}, "need a chat"),
        ({"template": None}, "need a chat"),
        ({"prefix": "So"}, "no prefix"),
        ({"prompt": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "past tool call"),
    ],
)
def test_what_cannot_be_honoured(fields, message):
    with pytest.raises(ConfigError, match=message):
        plan(**fields)
