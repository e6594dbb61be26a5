"""VllmWorker, in the Python that has vLLM. That one needs pytest and our dependencies too."""

import json
import os
import subprocess

import psutil
import pytest

from scaffold import Token
from tests.manual.pages import snippet
from tests.models import SMOL
from tests.peers import vllm_models
from tests.peers.vllm_setup import ROOT, SMALL, environment, expect_as_transformers, vllm_python
from tests.remote.toy import wait_until

pytestmark = pytest.mark.timeout(3600)

# As users write them: with no `if __name__ == "__main__"`, and no shutdown.
SCRIPT = """
import json, os, signal, sys, psutil
from scaffold import GenerationTask, ScaffoldingLlm, ScoreTask
from scaffold.workers import load_worker

def both(prompt):
    sample = yield GenerationTask(prompt=prompt, logprobs=0, max_tokens=6, ignore_eos=True)
    score = yield ScoreTask(prompt=prompt, continuation=sample.token_ids)
    return [[(token.id, token.logprob) for token in each.logprobs] for each in (sample, score)]

worker = load_worker(engine="vllm", **json.loads(sys.argv[1]))
signal.signal(signal.SIGINT, lambda *_: None)
os.killpg(os.getpid(), signal.SIGINT)  # Ctrl-C, which the engine must outlive.
output = ScaffoldingLlm(both, worker, seed=0).generate(list(range(40, 70))).output
children = psutil.Process().children(recursive=True)
print(json.dumps([output, {each.pid: each.name() for each in children}]), flush=True)
"""


def python(*arguments, **variables):
    done = subprocess.run(
        [vllm_python(), *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment() | variables,
        capture_output=True,
        text=True,
        check=False,
        start_new_session=True,
    )
    assert done.returncode == 0, done.stdout[-20000:] + done.stderr[-20000:]
    return done.stdout


@pytest.mark.parametrize("group", ["TestSmol", "TestReciter"])
def test_the_checks_pass(group):
    python("-m", "pytest", "-q", f"tests/peers/vllm_worker_checks.py::{group}")


@pytest.mark.parametrize(
    ("make", "dtype", "devices", "tolerance", "last_line"),
    [
        (vllm_models.llama, "float32", 2, 2e-3, ""),
        (vllm_models.hybrid, "bfloat16", 1, 0.1, ""),
        (vllm_models.int8, "float32", 1, 0.1, "os._exit(0)  # As if it were killed."),
    ],
    ids=["tensor_parallel", "hybrid", "int8"],
)
def test_a_script_gets_the_models_own_numbers(make, dtype, devices, tolerance, last_line, tmp_path):
    model = make(tmp_path / "model")
    (tmp_path / "script.py").write_text(SCRIPT + last_line)
    options = {"model": str(tmp_path / "model"), "dtype": dtype, "num_gpus": devices, **SMALL}
    cores = {"VLLM_CPU_OMP_THREADS_BIND": "0|1"} if devices == 2 else {}  # An entry for each rank.
    results, children = json.loads(python(tmp_path / "script.py", json.dumps(options), **cores))

    for pairs in results:
        tokens = [Token(text="", id=id, logprob=logprob) for id, logprob in pairs]
        assert len(tokens) == 6
        expect_as_transformers(model, list(range(40, 70)), tokens, tolerance)
    assert devices == 1 or sum("Worker" in name for name in children.values()) == devices
    wait_until(lambda: not any(map(_runs, map(int, children))))


def test_the_manuals_snippet_runs(tmp_path):
    small = f'"{SMOL}", max_model_len=256, dtype="float32", **{SMALL}'
    code = snippet("VllmWorker(").replace('"Qwen/Qwen3.5-4B", max_model_len=8192', small)
    (tmp_path / "script.py").write_text(code)
    assert python(tmp_path / "script.py").strip()


def _runs(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
