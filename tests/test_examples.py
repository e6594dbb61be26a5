"""Each example runs as a script, on the real model."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(capsys, monkeypatch):
    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *args])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_demo(run_example):
    printed = run_example("demo.py", "--questions", "4", "-n", "3")
    rows = re.findall(r"\W (\w[\w ]*?) +\W +(\d)/4 \W +(\d+)% \W +(\d+) \W +[\d.]+ ", printed)
    assert [row[0] for row in rows] == ["greedy", "one sample", "vote of 3", "best of 3"]
    assert all(int(share) == 25 * int(right) for _, right, share, _ in rows)
    assert int(rows[3][3]) > 2 * int(rows[1][3]) > 0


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
