import asyncio
import os
import sys
import threading

import pytest

from scaffold import ConfigError, Generation, ScaffoldingLlm, ToolCall, ToolListTask, Usage
from scaffold.controllers import MajorityVote, Sample, ToolUse
from scaffold.workers import FunctionWorker
from tests.tools.scripted import calls, results, scripted


def add(a: int, b: int):
    return a + b


async def double(x: int):
    await asyncio.sleep(0)
    return {"doubled": 2 * x}


def ask(method, workers, **kwargs):
    with ScaffoldingLlm(method, workers) as llm:
        return llm.generate("Go.", **kwargs).output


def test_a_task_of_several_turns():
    seen = []

    def model(task):
        seen.append(task)
        match results(task):
            case []:
                return calls(("add", {"a": 1, "b": 2}), ("add", {"a": 3, "b": 4}))
            case [first, second]:
                return calls(("double", {"x": int(first) * int(second)}))
            case [*_, last]:
                return f"So: {last}"

    output = ask(ToolUse(tools=[add, double]), FunctionWorker(model), system="Be brief.")
    assert (output.text, output.answer, output.cut_short) == ('So: {"doubled":42}', "42", 0)
    assert [len(turn.generation.tool_calls) for turn in output.candidates] == [2, 1, 0]
    chat = seen[-1].messages
    assert " ".join(m["role"] for m in chat) == "system user assistant tool tool assistant tool"
    asked = [call["id"] for turn in chat for call in turn.get("tool_calls", ())]
    assert asked == [turn["tool_call_id"] for turn in chat if turn["role"] == "tool"]
    assert len(set(asked)) == 3
    assert [tool["function"]["name"] for tool in seen[0].tools] == ["add", "double"]


def test_the_calls_of_a_turn_run_at_once():
    barrier = threading.Barrier(3, timeout=30)

    def meet():
        return barrier.wait()

    output = ask(ToolUse(tools=meet), scripted(calls(*[("meet", {})] * 3)))
    assert sorted(output.text.splitlines()) == ["0", "1", "2"]


def test_each_kind_of_failure_costs_one_call():
    def fail():
        raise KeyError("gone")

    def leave():
        sys.exit(3)

    turn = calls(
        ("fail", {}), ("leave", {}), ("eval", {}), ("add", {"a": "x", "b": 1, "c": 2}),
        ("add", {"a": 1, "b": 2}),
    )  # fmt: skip
    lines = ask(ToolUse(tools=[add, fail, leave]), scripted(turn)).text.splitlines()
    assert lines[:2] == ["Error: KeyError: 'gone'", "Error: SystemExit: 3"]
    assert lines[2] == "Error: There is no tool 'eval'. The tools are add, fail, leave."
    assert lines[3].startswith("Error: Wrong arguments for add: a: Input should be a valid integer")
    assert "c: Extra inputs" in lines[3]
    assert lines[4] == "3"


def test_a_result_that_is_not_valid_unicode_is_escaped():
    def name():
        return os.fsdecode(b"caf\xe9")

    assert ask(ToolUse(tools=name), scripted(calls(("name", {})))).text == r"caf\udce9"


def test_a_tool_that_hangs_costs_one_call():
    release = threading.Event()

    def hang():
        release.wait()

    output = ask(ToolUse(tools=hang, tool_timeout=0.05), scripted(calls(("hang", {}))))
    release.set()
    assert output.text.startswith("Error: TimeoutError")


def test_functions_and_workers_mix_and_a_worker_sees_only_valid_calls():
    received = []

    def shop(task):
        if isinstance(task, ToolListTask):
            return [{"name": "buy", "parameters": {"properties": {"count": {"minimum": 1}}}}]
        received.append((task.arguments, task.data))
        return "bought"

    turn = calls(("buy", {"count": 0}), ("buy", {"count": 2}), ("add", {"a": 1, "b": 1}))
    workers = {"generation": scripted(turn), "shop": FunctionWorker(shop)}
    refused, *rest = ask(ToolUse(tools=[add, "shop"]), workers, data="mine").text.splitlines()
    assert "count: 0 is less than the minimum" in refused
    assert rest == ["bought", "2"]
    assert received == [({"count": 2}, "mine")]


def test_a_call_in_the_last_turn_is_neither_made_nor_an_answer():
    made = []

    def note():
        made.append(1)

    output = ask(ToolUse(tools=note, max_turns=3), scripted(*[calls(("note", {}))] * 9))
    assert (output.answer, output.cut_short, len(output.candidates), len(made)) == (None, 1, 3, 2)


def test_the_last_turn_has_no_tools():
    model = FunctionWorker(lambda task: calls(("add", {})) if task.tools else "It is 5.")
    output = ask(ToolUse(tools=add, max_turns=3), model)
    assert (output.answer, output.cut_short, len(output.candidates)) == ("5", 1, 3)


def test_a_spent_budget_ends_the_chat():
    turn = calls(("add", {"a": 1, "b": 2})).model_copy(update={"usage": Usage(completion_tokens=5)})
    output = ask(ToolUse(tools=add), scripted(turn), token_budget=5)
    assert (output.budget_exceeded, output.answer) == (True, None)


def test_nests_in_a_vote_and_takes_a_calls_tools():
    model = scripted(calls(("add", {"a": 1, "b": 2})))
    assert ask(MajorityVote(ToolUse(Sample()), n=3), model, tools=[add]).answer == "3"


def test_mistakes():
    with pytest.raises(ConfigError, match=r"tools=\["):
        ToolUse([add])
    with pytest.raises(ConfigError, match="cannot run"):
        ToolUse(tools=[{"name": "add"}])
    with pytest.raises(ConfigError, match="Two tools are named 'add'"):
        ask(ToolUse(tools=[add, add]), scripted())
    with pytest.raises(ConfigError, match="No worker has the tag 'tools'"):
        ask(ToolUse(), scripted(Generation(text="")))


def test_each_turn_goes_back_whole_and_the_output_has_the_conversation():
    call = ToolCall(name="add", arguments={"a": 1, "b": 2}, provider_fields={"extra_content": "c"})
    first = Generation(text="", reasoning="Add.", tool_calls=[call], provider_fields={"sign": "t"})
    seen = []

    def model(task):
        seen.append(task.messages)
        return Generation(text="3", reasoning="Done.") if results(task) else first

    worker = FunctionWorker(model)
    with ScaffoldingLlm(ToolUse(Sample(system="Be brief."), tools=add), worker) as llm:
        result = llm.generate("Go.")
    function = {"name": "add", "arguments": '{"a": 1, "b": 2}'}
    sent = {"id": "call00100", "type": "function", "function": function, "extra_content": "c"}
    assert result.output.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go."},
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "Add.",
            "tool_calls": [sent],
            "sign": "t",
        },
        {"role": "tool", "tool_call_id": "call00100", "content": "3"},
        {"role": "assistant", "content": "3", "reasoning_content": "Done."},
    ]
    assert seen[-1] == result.output.messages[:-1]
    assert result.trace.notes == [("Conversation", {"messages": result.output.messages})]


def test_a_vote_returns_the_winners_conversation():
    model = scripted(calls(("add", {"a": 1, "b": 2})))
    output = ask(MajorityVote(ToolUse(tools=add), n=2), model)
    assert [turn["content"] for turn in output.messages] == ["Go.", "", "3", "3"]
