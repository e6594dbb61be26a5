"""The engine in a child process, and split over two."""

import subprocess
import sys

import psutil
import pytest

from scaffold import ConfigError, ScaffoldingLlm, WorkerError
from scaffold.controllers import Sample
from scaffold.testing.conformance import check_worker
from scaffold.workers import LocalWorker
from tests.engine.support import branching_prompts, generate, greedy, reference, wait_until
from tests.models import byte_tokenizer, tiny_model

PROMPTS = branching_prompts()
CPU = {"device": "cpu", "dtype": "float32"}


def gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))


def saved(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_workers_life_until_a_process_is_killed(ranks, tmp_path):
    """One long test, since each process takes seconds to start."""
    model, new = (tiny_model(seed=seed, max_position_embeddings=16000) for seed in (0, 1))
    others = set(psutil.Process().children(recursive=True))
    with LocalWorker(saved(model, tmp_path), process=True, tensor_parallel=ranks, **CPU) as worker:
        family = set(psutil.Process().children(recursive=True)) - others
        engines = [each for each in family if "scaffold.workers.engine" in " ".join(each.cmdline())]
        assert len(engines) == ranks
        listening = [c.laddr.ip for each in engines for c in each.net_connections() if not c.raddr]
        assert set(listening) <= {"127.0.0.1", "::1"}

        assert greedy(worker, PROMPTS, 8) == [reference(model, ids, 8) for ids in PROMPTS]
        report = check_worker(worker)
        assert {name for name in report if report[name] != "passed"} == {"unknown_task"}
        with pytest.raises(ConfigError, match="cannot be sent"):
            generate(worker, "a", chat_template_kwargs={"f": lambda: 0})

        fingerprint = worker.fingerprint
        worker.update_weights(new.state_dict())
        assert worker.fingerprint != fingerprint
        assert greedy(worker, PROMPTS, 8) == [reference(new, ids, 8) for ids in PROMPTS]

        with ScaffoldingLlm(Sample(ignore_eos=True), worker) as llm:
            handle = llm.generate_async("a")
            wait_until(lambda: worker.stats().running)
            max(engines, key=lambda each: len(each.parents())).kill()
            for call in (lambda: handle.result(timeout=10), lambda: llm.generate("a", timeout=10)):
                with pytest.raises(WorkerError, match=r"stopped|across the ranks"):
                    call()
        assert not worker.stats().alive
        wait_until(lambda: gone(family))


def test_a_script_needs_no_guard_and_no_torch_and_its_death_leaves_no_orphan(tiny_folder, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import sys
from scaffold import ScaffoldingLlm
from scaffold.controllers import Sample
from scaffold.workers import LocalWorker
worker = LocalWorker({tiny_folder!r}, process=True, dtype="float32")
result = ScaffoldingLlm(Sample(max_tokens=3, ignore_eos=True), worker).generate("a")
print(result.usage.completion_tokens, "torch" in sys.modules, flush=True)
sys.stdin.read()
""")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], text=True, **pipes) as script:
        assert script.stdout.readline() == "3 False\n"
        family = psutil.Process(script.pid).children(recursive=True)
        script.kill()
    assert family
    wait_until(lambda: gone(family))


def test_a_model_that_fails_to_load_sends_its_traceback(tmp_path):
    (saved(tiny_model(), tmp_path) / "model.safetensors").write_bytes(b"not weights")
    with pytest.raises(WorkerError, match=r"(?s)Traceback.*Could not load"):
        LocalWorker(tmp_path, process=True, **CPU)


@pytest.mark.parametrize(
    ("architecture", "words"),
    [("llama", r"4 attention heads and 2 key heads.*These do: 1, 2\."), ("gpt2", "no tensor-par")],
)
def test_a_split_that_cannot_work_is_refused(architecture, words, tmp_path):
    from scaffold.workers.engine.options import Options
    from scaffold.workers.engine.transport.ranks import lead

    loading = CPU | {"revision": None, "trust_remote_code": False}
    options = Options(saved(tiny_model(architecture), tmp_path), loading, tensor_parallel=3)
    with pytest.raises(ConfigError, match=words):
        lead(options, parent=None)


def test_a_loaded_model_cannot_go_to_a_child():
    with pytest.raises(ConfigError, match="a hub name or a folder"):
        LocalWorker(tiny_model(), process=True)
