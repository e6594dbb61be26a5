"""llama.cpp's server on a GGUF of the same weights, over loopback."""

import json
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from typing import Any

from benchmarks.engine.contender import Contender, Setup, Widths
from benchmarks.engine.peers.llama_files import gguf_file, plain_type
from benchmarks.engine.peers.llama_flags import CHOICES, best_flags
from benchmarks.engine.workloads import TEMPERATURE, Completion, Prompt, Workload

_HOST = "127.0.0.1"
_WEIGHT_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "Q8_0": 34 / 32}
# Mapped weights could be dropped from memory while another contender runs, so they are copied.
_ALWAYS = ("-cram", "0", "-lm", "none", "-fit", "off")


class LlamaServer(Contender):
    is_driver = True

    def __init__(
        self, setup: Setup, workload: Workload, kind: str | None = None, flags: str | None = None
    ) -> None:
        if setup.llama_server is None:
            raise ValueError("Give its path with --llama-server.")
        version = subprocess.check_output(
            [setup.llama_server, "--version"], stderr=subprocess.STDOUT, text=True
        )
        kind = kind or plain_type(setup)
        weights = gguf_file(setup, kind)
        self.widths = Widths(_WEIGHT_BYTES[kind], kv=2)
        best, why = best_flags(setup, workload.name, kind)
        at_once = CHOICES[workload.name].at_once
        layers = "0" if setup.device == "cpu" else "999"
        tuning = [*(flags or best).split(), *_ALWAYS, "-t", str(setup.threads), "-ngl", layers]
        tuning += setup.llama_args
        build = next((line for line in version.splitlines() if line.startswith("version")), "")
        self.settings = (
            f"{kind}, {' '.join(tuning)} ({why}), prompts sent {at_once} at a time, {build}"
        )
        self._senders = ThreadPoolExecutor(at_once)
        with socket.create_server((_HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        address = ["--host", _HOST, "--port", str(self._port)]
        log = setup.scratch / f"llama-server-{kind}.log"
        with log.open("w") as output:  # The server is in our process group, and ends with it.
            command = [setup.llama_server, "-m", str(weights), *tuning, *address]
            self._server = server = subprocess.Popen(command, stdout=output, stderr=output)
        while server.poll() is None:
            with suppress(OSError, RuntimeError):
                self._ask("GET", "/health")
                return
            time.sleep(0.1)
        last_words = " ".join(log.read_text(errors="replace").splitlines()[-3:])
        raise RuntimeError(f"The server exited with status {server.returncode}: {last_words}")

    def sample(self, prompts: list[Prompt]) -> list[Completion]:
        return [each for made in self._senders.map(self._sample, prompts) for each in made]

    def close(self) -> None:
        self._server.kill()
        self._server.wait()

    def _sample(self, prompt: Prompt) -> list[Completion]:
        replies = self.complete(prompt)
        now = time.perf_counter()
        # Streaming would slow it down, so the first token's time is counted back from the end.
        return [
            Completion(each["tokens"], now - each["timings"]["predicted_ms"] / 1000)
            for each in replies
        ]

    def complete(self, prompt: Prompt) -> list[Any]:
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
        return reply if isinstance(reply, list) else [reply]

    def _ask(self, method: str, path: str, body: str | None = None) -> Any:
        with closing(HTTPConnection(_HOST, self._port)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"The server answered {response.status}: {response.read()!r}")
            return json.load(response)
