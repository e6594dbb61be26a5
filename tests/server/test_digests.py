"""A client's journal can tell when `scaffold serve` would answer otherwise."""

import asyncio
import sys

import pytest

from scaffold import ScaffoldingLlm
from scaffold.cli import user_code
from scaffold.cli.main import main
from scaffold.controllers import Sample
from scaffold.server.digests import Digests
from scaffold.server.listener import Listener
from scaffold.workers import OpenAIWorker
from tests.remote.fake_server import FakeServer, Status, answer
from tests.server.harness import serving

OWN = """
from scaffold import GenerationTask
from scaffold.workers import FunctionWorker

model = FunctionWorker(lambda task: {says!r})

def method(prompt):
    return (yield GenerationTask(prompt=prompt + {adds!r}))
"""


@pytest.fixture
def digests(tmp_path, monkeypatch):
    """Runs the command up to where it would listen, and gives its digests by model name."""
    services, init = [], Listener.__init__

    def remember(self, service, *args, **kwargs):
        services.append(service)
        init(self, service, *args, **kwargs)

    monkeypatch.setattr(Listener, "__init__", remember)
    monkeypatch.setattr(Listener, "listen", lambda self: None)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.chdir(tmp_path)

    def digests(*flags, says="a", adds="b"):
        (tmp_path / "own-code.py").write_text(OWN.format(says=says, adds=adds))
        user_code._import.cache_clear()
        own = ["--model=own-code.py:model", "--method=vote,own-code.py:method"]
        assert main(["serve", "--port=0", *own, *flags]) == 0
        return asyncio.run(services[-1].digests.now())

    return digests


def test_a_digest_changes_with_what_decides_the_answers_and_nothing_else(digests):
    first = digests()

    def changed(*flags, **code):
        return [name for name, digest in digests(*flags, **code).items() if digest != first[name]]

    assert changed("--api-key=secret", "--max-queue=1", "--timeout=9") == []
    assert changed("-n3") == changed("-Ovote.early_stop=false") == ["vote"]
    assert changed(adds="c") == ["method"]
    assert changed(says="c") == ["vote", "method"]
    for flag in ("--system=Be brief.", "--temperature=0.1", "--max-tokens=9", "--seed=1"):
        assert changed(flag) == ["vote", "method"], flag


def test_a_journal_sees_new_weights_behind_the_server(tmp_path):
    def ask(text, listing):
        upstream.replies, upstream.listing = [answer(text)], listing
        with (
            OpenAIWorker("sample", base_url=site.url) as client,
            ScaffoldingLlm(Sample(), client, journal=tmp_path / "run.jsonl") as llm,
        ):
            return llm.generate("q").text

    def listed(root):
        return Status(200, {"data": [{"id": "model", "root": root}]})

    with (
        FakeServer() as upstream,
        OpenAIWorker("model", base_url=upstream.url) as worker,
        serving(worker, {"sample": Sample()}, digests=Digests({"sample": 0}, [worker])) as site,
    ):
        upstream.listing = down = Status(503, "down")
        assert site.client.models.retrieve("sample").digest is None
        assert ask("first", listed("/private/1")) == "first"
        assert ask("again", listed("/private/1")) == ask("again", down) == "first"
        assert ask("second", listed("/private/2")) == "second"
        assert "private" not in site.send(path="/v1/models")[1]
