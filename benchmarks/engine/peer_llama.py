"""llama.cpp's server on a GGUF of the same weights, over loopback."""

import json
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from typing import Any

from benchmarks.engine.contender import Contender, Setup
from benchmarks.engine.workloads import TEMPERATURE, Completion, Prompt, Workload

_HOST = "127.0.0.1"

# The fastest that we found on a CPU: the server's arguments, and how many prompts to send at once.
_BEST = {
    "samples": ("-np 16 -kvu -c 2048 -fa off -ctk {kv} -ctv {kv}", 1),
    "batch": ("-np 32 -kvu -c 8192 -fa on", 32),
    "single": ("-np 1 -c 512 -fa on", 1),
    "queue": ("-np 64 -kvu -c 10240 -fa on", 64),
    "gpu-samples": ("-np 256 -kvu -c 131072 -fa on", 16),
}


class LlamaServer(Contender):
    def __init__(self, setup: Setup, workload: Workload) -> None:
        if setup.llama_server is None:
            raise ValueError("Give its path with --llama-server.")
        version = subprocess.check_output(
            [setup.llama_server, "--version"], stderr=subprocess.STDOUT, text=True
        )
        weights = setup.scratch / "model.gguf"
        if not weights.exists():
            from benchmarks.gguf_export import write_gguf

            write_gguf(setup.model, weights, setup.dtype)

        best, at_once = _BEST[workload.name]
        best = best.format(kv="bf16" if setup.dtype == "bfloat16" else "f16")
        layers = "0" if setup.device == "cpu" else "999"
        tuning = [*best.split(), "-cram", "0", "-t", str(setup.threads), "-ngl", layers]
        tuning += setup.llama_args
        build = next((line for line in version.splitlines() if line.startswith("version")), "")
        self.settings = f"{' '.join(tuning)}, prompts sent {at_once} at a time, {build}"
        self._senders = ThreadPoolExecutor(at_once)
        with socket.create_server((_HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        address = ["--host", _HOST, "--port", str(self._port)]
        log = setup.scratch / "llama-server.log"
        with log.open("w") as output:  # The server is in our process group, and ends with it.
            command = [setup.llama_server, "-m", str(weights), *tuning, *address]
            server = subprocess.Popen(command, stdout=output, stderr=output)
        while server.poll() is None:
            with suppress(OSError, RuntimeError):
                self._ask("GET", "/health")
                return
            time.sleep(0.1)
        last_words = " ".join(log.read_text(errors="replace").splitlines()[-3:])
        raise RuntimeError(f"The server exited with status {server.returncode}: {last_words}")

    def sample(self, prompts: list[Prompt]) -> list[Completion]:
        return [each for made in self._senders.map(self._complete, prompts) for each in made]

    def _complete(self, prompt: Prompt) -> list[Completion]:
        body = {
            "prompt": prompt.tokens,
            "n_cmpl": prompt.samples,
            "n_predict": prompt.new_tokens,
            "samplers": ["temperature"],
            "temperature": TEMPERATURE,
            "ignore_eos": True,
            "cache_prompt": True,
            "return_tokens": True,
            "response_fields": ["tokens", "timings"],
        }
        reply = self._ask("POST", "/completion", json.dumps(body))
        now = time.perf_counter()
        # Streaming would slow it down, so the first token's time is counted back from the end.
        return [
            Completion(each["tokens"], now - each["timings"]["predicted_ms"] / 1000)
            for each in (reply if isinstance(reply, list) else [reply])
        ]

    def _ask(self, method: str, path: str, body: str | None = None) -> Any:
        with closing(HTTPConnection(_HOST, self._port)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"The server answered {response.status}: {response.read()!r}")
            return json.load(response)
