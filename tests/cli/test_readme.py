"""The README's commands run as typed, from the root of a clone."""

import shutil
from pathlib import Path

import pytest

from tests.manual.pages import ROOT, Page

COMMANDS = [words[1:] for words in Page(ROOT / "README.md").commands() if words[0] == "scaffold"]


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: words[0])
def test_a_command_runs(words, command, tiny_folder, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.setattr("scaffold.cli.models.default_model", lambda *_: tiny_folder)
    if words[0] == "serve":  # Up to the point at which it would wait for clients.
        monkeypatch.setattr("scaffold.server.listener.Listener.listen", lambda self: None)
        words = [*words, "--port", "0"]

    outcome = command(*words)

    assert outcome.code == 0, outcome.err
    if words[0] == "run":
        questions, answers = (Path(path).read_text("utf-8") for path in (words[1], words[3]))
        assert answers.count("\n") == questions.count("\n") - 1
    if words[0] == "eval":
        assert "greedy" in outcome.out
