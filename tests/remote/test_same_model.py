"""A model that moves is the same one if the user says so. Other weights in its place are not."""

import pytest

from scaffold import ConfigError, ScaffoldingLlm
from scaffold.workers import OpenAIWorker, WorkerPool
from tests.core.helpers import echo
from tests.remote.fake_server import FakeServer, Status, answer
from tests.remote.ollama.fake_ollama import FakeOllama


def serve(server, text, **card):
    server.replies = [answer(text)]
    server.listing = Status(200, {"data": [{"id": "other", "root": text}, {"id": "model", **card}]})


def ask(worker, journal):
    with ScaffoldingLlm(echo, worker, journal=journal) as llm:
        return llm.generate("q").text


@pytest.fixture
def run(tmp_path):
    def run(server, /, **options):
        with OpenAIWorker("model", base_url=server.url, **options) as worker:
            return ask(worker, tmp_path / "run.jsonl")

    return run


def test_a_model_that_has_moved_replays_once_it_is_said_to_be_the_same(run):
    with FakeServer() as old, FakeServer() as new:
        serve(old, "old", root="/data/m")
        serve(new, "new", root="/mnt/m")
        assert run(old) == "old"
        assert (run(new, same_as=f"{old.url}/?key=1"), new.bodies) == ("old", [])
        assert run(new) == "new"
    with pytest.raises(ConfigError, match="earlier address"):
        run(new, same_as="host:8000")


@pytest.mark.parametrize("options", [{}, {"server": "generic"}])
@pytest.mark.parametrize(
    ("first", "second"),
    [({"root": "model"}, {"root": "/step-2"}), ({"meta": {"size": 1}}, {"meta": {"size": 2}})],
)
def test_another_checkpoint_runs_afresh(run, caplog, first, second, options):
    with FakeServer() as server:
        serve(server, "first", **first, created=1, max_model_len=8)
        assert run(server, **options) == "first"
        serve(server, "restarted", **first, created=2, max_model_len=9, permission=[{"id": "x"}])
        assert (run(server, **options), caplog.text) == ("first", "")
        serve(server, "second", **second)
        assert run(server, same_as=server.url, **options) == "first"
        assert run(server, **options) == "second"
        assert "another checkpoint" in caplog.text
        serve(server, "again", **first)
        assert (run(server, **options), len(server.bodies)) == ("first", 2)
    assert run(server, max_retries=1000, **options) == "second"


def test_a_running_pool_notices_between_two_calls(tmp_path):
    with (
        FakeServer() as server,
        WorkerPool([OpenAIWorker("model", base_url=server.url)]) as pool,
    ):
        for text in ("first", "second"):
            serve(server, text, root=text)
            assert ask(pool, tmp_path / "run.jsonl") == text


@pytest.mark.parametrize("name", ["model", "Model:latest"])
def test_ollama_shows_new_weights_by_their_digest(tmp_path, name):
    def run(text, digest):
        server.says = [{"content": text}]
        tags = [{"name": "model:7b", "digest": text}, {"name": "model:latest", "digest": digest}]
        server.pages["/api/tags"] = Status(200, {"models": tags}) if digest else Status(404, "no")
        with OpenAIWorker(name, base_url=server.url) as worker:
            return ask(worker, journal)

    with FakeOllama() as server:
        server.listing.body["data"].append({"id": "other", "owned_by": "library"})
        journal = tmp_path / "run.jsonl"
        answers = [run("first", "aa"), run("again", "aa"), run("second", "bb")]
        assert answers == ["first", "first", "second"]
        journal = tmp_path / "unmarked.jsonl"
        assert [run("first", None), run("second", "bb")] == ["first", "first"]
