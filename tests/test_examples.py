"""Each example runs as a script, on the real model."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from scaffold.testing import run_scripted

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(capsys, monkeypatch):
    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *args])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_demo(run_example):
    printed = run_example("demo.py", "--questions", "4", "-n", "8")
    rows = re.findall(r"\W (\w[\w ]*?) +\W +\d/4 \W +(\d)/4 \W +(\d+) \W +[\d.]+ ", printed)
    [(greedy, right, tokens), (retries, more_right, more_tokens)] = rows
    assert (greedy, retries) == ("greedy", "up to 8 retries")
    assert int(more_right) >= int(right) > 0
    assert int(more_tokens) > int(tokens) > 0
    assert ("(wrong)" in printed) == (more_right > right)


def test_the_demo_grades_on_inputs_that_the_method_never_gets():
    demo = runpy.run_path(str(EXAMPLES / "demo.py"))
    passes, question = demo["passes"], demo["make_questions"]()[1]
    [(first, first_sum), (_, second_sum)] = question.examples
    learnt_by_heart = f"{first_sum} if numbers == {first} else {second_sum}"
    assert not any(str(given) in question.prompt for given, _ in question.hidden)
    assert passes("sum(x for x in numbers if x % 2 == 0)", question.hidden)
    assert not passes(learnt_by_heart, question.hidden)

    drafts = ["sum(numbers)", "sum(", learnt_by_heart]
    run = run_scripted(
        demo["write"], question.prompt, drafts, examples=question.examples, retries=2
    )
    assert run.output == learnt_by_heart
    assert {(task.prompt, task.max_tokens) for task in run.tasks} == {(question.prompt, 48)}


@pytest.mark.parametrize("code", ["open", "__import__", "numbers.count", "2 ** 4", "1001"])
def test_the_demo_refuses_a_draft_that_could_reach_a_file_or_stall(code):
    passes = runpy.run_path(str(EXAMPLES / "demo.py"))["passes"]
    assert passes("[len] and 1", [([], 1)])
    assert not passes(f"[{code}] and 1", [([], 1)])


def test_custom_controller(run_example):
    lines = re.findall(r"\? (\S.*?) \(\d+ drafts\)", run_example("custom_controller.py"), re.S)
    assert len(lines) == 2


def test_custom_worker(run_example):
    answer, source = run_example("custom_worker.py").split("Source: ")
    assert "1871" in answer
    assert source.startswith("The lighthouse")


def test_async_streaming(run_example):
    printed = run_example("async_streaming.py")
    assert re.search(r"blue\?\n\w.+Paris.+Tokyo", printed, re.S)


def test_trtllm_style(run_example):
    text, tokens = re.fullmatch(
        r"(.+)\nAnswer: .* \((\d+) tokens\)\n", run_example("trtllm_style.py"), re.S
    ).groups()
    assert "So the answer is \\boxed{" in text
    assert 12 <= int(tokens) <= 6 * (16 + 6)  # Six thoughts, and an answer to each.
