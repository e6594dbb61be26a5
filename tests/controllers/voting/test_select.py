"""Select, on scripted samples and verdicts."""

import dataclasses
import re

import pytest

from scaffold import BudgetExceeded, ConfigError, Generation, GenerationTask, ToolCall, WorkerError
from scaffold.controllers import Select
from scaffold.testing import run_scripted


def listed(task):
    return re.findall(r"Solution \d+:\n(.*)", task.prompt)


def highest(task):
    texts = listed(task)
    return f"Judgment: 0? No.\n**Judgment:** {texts.index(max(texts))}"


def select(samples, judge=highest, **options):
    method = Select(n=len(samples), worker_tag="judge", **options)
    run = run_scripted(method, "q", {"generation": samples, "judge": judge})
    return run.output, run.tasks[len(samples) :]


def test_the_verdict_beats_the_majority():
    output, [asked] = select(list("11121"))
    assert (output.answer, output.confidence, len(output.candidates)) == ("2", None, 5)
    assert "from 0 to 4" in asked.prompt


def test_the_order_is_shuffled_and_repeats():
    texts = list("abcdefgh")
    order = listed(select(texts)[1][0])
    assert order == listed(select(texts)[1][0])
    assert sorted(order) == texts != order


def test_more_than_a_group_meet_in_rounds():
    output, asked = select(list("abcdefghij"), group=3)
    assert output.text == "j"
    assert [len(listed(task)) for task in asked] == [3, 3, 2, 2, 2, 2, 2]
    assert [len(listed(task)) for task in select(list("abc"), group=2)[1]] == [2, 2]


def test_thoughts_and_unfinished_samples_are_left_out():
    def raw(prompt):
        return (yield GenerationTask(prompt=prompt)).raw_text

    cut = Generation(text="z", finish_reason="length")
    samples = ["<think>secret</think>a", cut, WorkerError("down"), "", "b"]
    output, [asked] = select(samples, inner=raw)
    assert (sorted(listed(asked)), "secret" in asked.prompt) == (["a", "b"], False)
    assert (output.text, output.failed, output.cut_short) == ("b", 1, 1)
    assert select([cut, "a"])[1] == []
    output, asked = select([cut, Generation(text=r"\boxed{4} and", finish_reason="length")])
    assert (output.answer, asked) == ("4", [])


def test_tool_calls_are_shown():
    calls = [Generation(text="", tool_calls=[ToolCall(name=name)]) for name in "ba"]
    output, [asked] = select(calls)
    assert "Tool call: a({})" in asked.prompt
    assert output.generation == calls[0]


@pytest.mark.parametrize(
    ("verdict", "failed", "starved"),
    [
        ("I like them all.", 0, False),
        ("Judgment: 5", 0, False),
        ("Judgment: -1", 0, False),
        ("<think>Judgment: 0, Judgment: 1</think>Hm.", 0, False),
        (WorkerError("down"), 1, False),
        (BudgetExceeded(), 0, True),
        (Generation(text="Well", finish_reason="length", budget_exceeded=True), 0, True),
    ],
)
def test_without_a_verdict_the_group_votes(verdict, failed, starved):
    output, _ = select(list("12324"), [verdict])
    assert (output.answer, output.failed, output.budget_exceeded) == ("2", failed, starved)


def test_a_number_that_the_cut_may_have_shortened_is_no_verdict():
    def winner(samples):
        cut = Generation(text="Judgment: 1", finish_reason="length")
        output, [asked] = select(samples, [cut], group=20)
        return output.text, listed(asked)[1]

    text, second = winner([*"abcdefghij", "7"])
    assert text == "7" != second
    text, second = winner([*"abcdefghi", "7"])
    assert text == second != "7"


def test_a_verdict_gets_the_data_but_not_the_calls_sampling():
    method = dataclasses.replace(Select(template="{candidates}|{prompt}", top_p=0.5), n=2)
    asked = run_scripted(method, "{last}", ["a", "a", "?"], max_tokens=9, data=7).tasks[-1]
    assert asked.prompt == "Solution 0:\na\n\nSolution 1:\na|{last}"
    assert (asked.max_tokens, asked.temperature, asked.top_p, asked.data) == (None, 0.6, 0.5, 7)


def test_token_ids_are_refused_before_any_sample():
    with pytest.raises(ConfigError, match="token ids"):
        run_scripted(Select(), [1, 2], [])
