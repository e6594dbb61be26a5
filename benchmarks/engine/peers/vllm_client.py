"""Drives vLLM in a Python of its own, since it pins other versions of our dependencies."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.engine.contender import Contender, Setup, Widths, model_folder
from benchmarks.engine.workloads import TEMPERATURE, Completion, Prompt, Workload

# Without these, vLLM looks outside the machine.
_OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
_LEAST_CONTEXT = 2048  # Workloads that fit in this share the code that vLLM compiles and keeps.


class Vllm(Contender):
    is_driver = True

    def __init__(self, setup: Setup, workload: Workload) -> None:
        python = Path(setup.vllm_python or sys.executable).absolute()
        longest = workload.common + workload.own[1] + workload.steps * workload.new[1] + 1
        options = {
            "model": model_folder(setup.model),
            "dtype": setup.dtype,
            "max_model_len": max(longest, _LEAST_CONTEXT),
            "enable_prefix_caching": True,
            "disable_log_stats": False,  # Or outputs carry no times.
        } | setup.vllm_options
        tuning = _cpu_variables(python, setup.threads) if setup.device == "cpu" else {}
        link, theirs = socket.socketpair()
        self._log = setup.scratch / "vllm.log"
        script = Path(__file__).with_name("vllm_engine.py")
        with theirs, self._log.open("w") as log:  # vLLM is in our process group, and ends with it.
            self._engine = subprocess.Popen(
                [python, script, str(theirs.fileno()), json.dumps(options)],
                env=tuning | dict(os.environ) | _OFFLINE,
                pass_fds=[theirs.fileno()],
                stdout=log,
                stderr=log,
            )
        self._lines = link.makefile("rw")
        given = "".join(f", {key}={value}" for key, value in setup.vllm_options.items())
        self.settings = f"{setup.dtype}, prefix caching{given}, version {self._receive()}"
        self.widths = Widths.of(setup.dtype)

    def sample(self, prompts: list[Prompt]) -> list[Completion]:
        sampling = {"temperature": TEMPERATURE, "ignore_eos": True}
        requests = [
            {"tokens": tokens, "sampling": sampling | {"n": samples, "max_tokens": new_tokens}}
            for tokens, samples, new_tokens in prompts
        ]
        started = time.perf_counter()
        print(json.dumps(requests), file=self._lines, flush=True)
        return [Completion(ids, started + wait if wait else None) for ids, wait in self._receive()]

    def _receive(self) -> Any:
        if line := self._lines.readline():
            return json.loads(line)
        self._engine.wait()
        raise RuntimeError(f"vLLM has ended:\n{self._log.read_text(errors='replace')[-8000:]}")


def _cpu_variables(python: Path, threads: int) -> dict[str, str]:
    """What vLLM's CPU build needs to use every thread. Variables that the user has set win."""
    cores = sorted(os.sched_getaffinity(0))[:threads]
    variables = {
        "VLLM_CPU_KVCACHE_SPACE": "1",  # GiB, which holds any of the workloads at once.
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    }
    openmp = python.parents[1] / "lib/libiomp5.so"  # Only its build for x86 has this.
    return variables | ({"LD_PRELOAD": str(openmp)} if openmp.exists() else {})
