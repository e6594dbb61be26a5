"""RayWorker on a real local cluster, which it starts with the settings that keep it on loopback."""

import os
import threading
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import psutil
import pytest

from scaffold import ConfigError, GenerationTask, ScaffoldingLlm, WorkerError
from scaffold.testing import check_worker
from scaffold.workers.pool import Replaced
from tests.manual.pages import snippet
from tests.models import SMOL
from tests.remote.toy import Toy, generate, relay, run, stream, wait_until, words


@pytest.fixture(scope="module")
def ray_worker():
    import ray

    from scaffold.workers import RayWorker

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("RAY_worker_niceness", "0")  # At 15, a busy machine starves the actors.
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
        yield RayWorker
        ray.shutdown()


@pytest.fixture(scope="module")
def toys(ray_worker):
    with ray_worker(partial(Toy, pause=0.01), replicas=2) as worker:
        yield worker


def pids(worker):
    # More samples of one prompt than one replica may take.
    samples = run(worker, [GenerationTask(prompt="pid", max_tokens=1)] * 20)
    return {int(sample.text) for sample in samples}


def test_the_private_cluster_keeps_to_loopback(toys):
    assert generate(toys, "home", max_tokens=1).text == os.environ["HOME"]
    raylet = psutil.Process(min(pids(toys))).parent()
    assert raylet.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    assert Path(raylet.environ()["HOME"], "ray_bootstrap_config.yaml").exists()
    sockets = [
        each for process in [raylet, *raylet.children()] for each in process.net_connections("tcp")
    ]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}


def test_tokens_stream_and_the_fingerprint_is_the_workers(toys):
    shown, handle = stream(toys, "a")
    assert shown == handle.output.text == words("a")
    assert toys.fingerprint == "toy"


def test_a_worker_that_cannot_be_told_from_another_is_not_replayed(ray_worker, tmp_path, caplog):
    def factory():
        from scaffold.workers import FunctionWorker

        numbers = (str(number) for number in range(9))
        return FunctionWorker(lambda task: next(numbers))

    def echo(prompt):
        return (yield GenerationTask(prompt=prompt))

    with ray_worker(factory) as worker, ScaffoldingLlm(echo, worker, journal=tmp_path / "j") as llm:
        assert [llm.generate("q", seed=1).text for _ in range(2)] == ["0", "1"]
    assert caplog.text.count("a generator in `numbers`") == 1


def test_an_error_keeps_its_type_and_brings_its_traceback(toys):
    with pytest.raises(ZeroDivisionError, match="a bug") as caught:
        generate(toys, "bug")
    assert "toy.py" in caught.value.__notes__[0]
    with pytest.raises(ConfigError, match="cannot be sent"):
        generate(toys, data=threading.Lock())


@pytest.mark.parametrize("streams", [False, True])
def test_a_cancelled_task_stops_in_its_actor_and_counts(toys, streams):
    def running():
        return generate(toys, "running", max_tokens=1).text

    with ScaffoldingLlm(relay, toys) as llm:
        handle = llm.generate_async("running", max_tokens=10**6, stream=streams)
        wait_until(lambda: running() == "1")
        running()  # As long as one token takes.
    assert handle.usage.completion_tokens > 0
    assert running() == "0"


def test_a_task_cancelled_on_its_way_never_runs_on(toys):
    with ScaffoldingLlm(relay, toys) as llm:
        for delay in range(1, 20):
            handle = llm.generate_async("running", max_tokens=10**6, timeout=delay / 5000)
            with pytest.raises(TimeoutError):
                handle.result()
    wait_until(lambda: generate(toys, "running", max_tokens=1).text == "0")


def test_killing_an_actor_loses_nothing_and_it_is_replaced(toys, caplog):
    before = pids(toys)
    prompts = [f"prompt {number}" for number in range(200)]
    with ScaffoldingLlm(relay, toys) as llm:
        handles = [llm.generate_async(p, max_tokens=20, stream=True) for p in prompts]
        wait_until(lambda: sum(handle.done for handle in handles) >= 40)
        psutil.Process(min(before)).kill()
        shown = ["".join(chunk.text for chunk in handle) for handle in handles]
    assert "A Ray actor was lost" in caplog.text
    assert shown == [handle.text for handle in handles] == [words(p, 20) for p in prompts]
    wait_until(lambda: len(pids(toys)) == 2)
    assert len(pids(toys) & before) == 1


def test_a_lone_actor_is_waited_for_and_shutdown_ends_it(ray_worker):
    with ray_worker(Toy) as worker:
        psutil.Process(pids(worker).pop()).kill()
        [pid] = pids(worker)
        # The actor lives on without its engine, and must be replaced all the same.
        assert generate(worker, f"end the engine of {pid}").finish_reason == "length"
        [last] = pids(worker)
    assert last != pid
    wait_until(lambda: not psutil.pid_exists(last))


def stand_in(begin):
    """The near side of an actor whose far side answers a task with this future."""
    from scaffold.workers.ray.worker import _Actor

    handle = Mock()
    handle.begin.remote.return_value.future.return_value = begin
    actor = _Actor(b"", 0, None)
    actor.ready = AsyncMock(return_value=handle)
    return actor, handle


def test_an_actor_that_ray_kills_for_memory_counts_as_lost():
    from ray.exceptions import OutOfMemoryError

    killed = Future()
    killed.set_exception(OutOfMemoryError("The node is low on memory."))
    with pytest.raises(Replaced, match="low on memory"):
        generate(stand_in(killed)[0])


def test_a_cancel_after_rays_shutdown_starts_no_new_cluster(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    actor, handle = stand_in(Future())
    with ScaffoldingLlm(relay, actor) as llm:
        llm.generate_async("a")
        wait_until(lambda: handle.begin.remote.called)
    assert not handle.cancel.remote.called


def test_a_task_that_kills_its_actors_fails_alone(toys):
    with pytest.raises(WorkerError, match="actor was lost"):
        generate(toys, "exit")
    assert generate(toys, "a").text == words("a")


def test_mistakes_show_when_the_worker_is_made(ray_worker):
    with pytest.raises(ConfigError, match="function that makes a worker"):
        ray_worker(Toy())
    with pytest.raises(ConfigError, match="need 4000 GPU"):
        ray_worker(Toy, replicas=4, num_gpus=1000)
    with pytest.raises(ZeroDivisionError):
        ray_worker(lambda: 1 / 0)


def test_an_engine_in_an_actor_conforms(ray_worker, tiny_folder):
    def engine():
        from scaffold.workers import LocalWorker

        return LocalWorker(tiny_folder, device="cpu", defaults={"max_tokens": 3})

    with ray_worker(engine) as worker:
        assert worker.defaults["max_tokens"] == 3
        report = check_worker(worker)
    assert {name for name, outcome in report.items() if outcome != "passed"} == {"unknown_task"}


def test_the_manuals_snippet_runs(ray_worker, tiny_folder, capsys):
    names = {}
    exec(snippet("RayWorker(").replace(SMOL, str(tiny_folder)), names)
    assert isinstance(names["worker"], ray_worker)
    assert capsys.readouterr().out
