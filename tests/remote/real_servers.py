"""Finds, installs and starts real servers, on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
import psutil
import pytest

VENV = Path(__file__).parents[2] / ".venv"


def find_program(name, variable, package, folder):
    """From the variable or PATH, or else conda-forge's build, which is installed once."""
    installed = VENV / folder / "bin" / name
    if found := os.environ.get(variable) or shutil.which(name):
        return found
    why = "there is no micromamba to install it with"
    if not installed.exists() and shutil.which("micromamba"):
        command = ["micromamba", "create", "-yq", "-p", VENV / folder, "-c", "conda-forge", package]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        why = f"micromamba could not install it: {done.stderr.strip()[-500:]}"
    if installed.exists():
        return str(installed)
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return give_up(f"{name} is not on PATH or in {variable}, and {why}")


def find_llama_server():
    return find_program("llama-server", "LLAMA_SERVER", "llama.cpp=9222=cpu*", "llama")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server(contextlib.AbstractContextManager):
    health = "/health"
    start_seconds = 180

    def __init__(self, command, port=None, **environment):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = psutil.Popen(
            [*map(str, command), *self.address_flags()],
            env=os.environ | environment,
            stdout=self._log,
            stderr=self._log,
        )

    def address_flags(self):
        return ["--host", "127.0.0.1", "--port", str(self.port)]

    def __enter__(self):
        deadline = time.monotonic() + self.start_seconds
        with httpx2.Client(trust_env=False) as client:
            while self._process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(httpx2.HTTPError):
                    if client.get(f"http://127.0.0.1:{self.port}{self.health}").is_success:
                        return self
                time.sleep(0.05)
        self._log.seek(0)
        log = self._log.read().decode(errors="replace")
        self.__exit__()
        raise RuntimeError(f"The server did not start:\n{log[-3000:]}")

    def __exit__(self, *exc_info):
        self.kill()
        self._log.close()

    def kill(self):
        if self._process.poll() is None:
            for process in [*self._process.children(recursive=True), self._process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()


def llama_server(program, gguf, *options, port=None):
    return Server([program, "-m", gguf, "-t", 1, "-np", 4, "-c", 2048, *options], port)


def transformers_serve(model):
    program = Path(sys.executable).with_name("transformers")
    return Server(
        [program, "serve", model, "--device", "cpu", "--dtype", "float32"],
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_UPDATE_CHECK="1",
        OMP_NUM_THREADS="1",
    )
