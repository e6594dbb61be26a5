"""Each `scaffold` command in the manual runs as typed, with a tiny model for the one it names."""

import io
import os
import shutil
import sys
from pathlib import Path

import pytest

import scaffold.workers
from scaffold import GenerationTask
from scaffold.cli.main import main
from scaffold.server.listener import Listener, bind
from scaffold.workers import LocalWorker
from tests.manual import stand_ins
from tests.manual.pages import PAGES, ROOT
from tests.models import byte_tokenizer, tiny_model


def commands_of(page):
    return [words[1:] for words in page.commands() if words[0] == "scaffold"]


class Brief(stand_ins.Borrowed):
    """A random model never stops by itself."""

    fingerprint = "brief"

    async def run_task(self, task):
        return await super().run_task(self._shortened(task))

    def stream_task(self, task):
        return super().stream_task(self._shortened(task))

    def _shortened(self, task):
        if not isinstance(task, GenerationTask):
            return task
        return task.model_copy(update={"max_tokens": min(task.max_tokens or 4, 4)})


@pytest.fixture(scope="module")
def tiny():
    model = tiny_model(max_position_embeddings=8192)
    with LocalWorker(model, tokenizer=byte_tokenizer(), kv_cache_tokens=2**16) as worker:
        yield worker


@pytest.mark.parametrize("page", list(filter(commands_of, PAGES)), ids=repr)
def test_commands_run(page, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy("examples/questions.jsonl", "test.jsonl")  # In place of GSM8K's.
    monkeypatch.setattr("webbrowser.open", lambda *_, **__: True)
    for block in page.blocks("python"):
        if block.file:
            (tmp_path / block.file).write_text(block.code, encoding="utf-8")
    stand_ins.replace_reward_models(monkeypatch)
    monkeypatch.setattr(
        scaffold.workers, "load_worker", lambda *_, **options: Brief(tiny, options.get("defaults"))
    )
    monkeypatch.setattr("scaffold.server.listener.bind", lambda host, port: bind(host, 0))
    monkeypatch.setattr(Listener, "listen", lambda self: None)  # tests/server goes on from here.
    for words in commands_of(page):
        monkeypatch.setattr(sys, "stdin", io.StringIO("What is 17 + 26?"))
        code, (out, err) = main(words), capsys.readouterr()
        assert code == 0, f"scaffold {' '.join(words)}\n{err}"
        if words[0] == "eval":
            assert "greedy" in out
        if words[:4] == ["run", "examples/questions.csv", "-o", "answers.jsonl"]:
            questions, answers = (Path(path).read_text("utf-8") for path in (words[1], words[3]))
            assert answers.count("\n") == questions.count("\n") - 1
