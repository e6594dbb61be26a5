"""Best-of-N on code. The test in the prompt picks a sample, and hidden tests grade it.

    scaffold eval functions.jsonl --method unit_tests.py:tested -n 4 --grader unit_tests.py:passes

THIS IS NO SANDBOX. The model's code runs as you, and can read or delete your files and use the
network. The limits on time and memory only stop mistakes such as an endless loop. For a model or
prompts that you do not trust, run the whole command in a container. It needs Linux.
"""

import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from scaffold import RewardTask, ScaffoldingOutput
from scaffold.controllers import BestOfN

SECONDS = 5
MEMORY_BYTES = 512 * 2**20

# The exit code cannot show that the tests ran, since the code may call exit(0) before them.
RUNNER = """
import pathlib, resource, sys
memory, seconds, proof = int(sys.argv[1]), int(sys.argv[2]), pathlib.Path(sys.argv[3])
resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
exec(pathlib.Path("program.py").read_text("utf-8"), {"__name__": "solution"})
proof.touch()
"""


def code_in(reply: str) -> str:
    """The first fenced block that defines a function, or else the whole reply."""
    blocks = re.findall(r"```[^\n]*\n(.*?)(?:```|\Z)", reply, re.DOTALL)
    return next((block for block in blocks if "def " in block), reply)


def run_tests(reply: str, tests: str) -> bool:
    """Whether the reply's code gets through the tests, in a child process with limits."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        program, proof = Path(folder, "program.py"), Path(folder, secrets.token_hex(8))
        program.write_text(f"{code_in(reply)}\n\n{tests}\n", "utf-8", "replace")
        with subprocess.Popen(
            [sys.executable, "-I", "-c", RUNNER, str(MEMORY_BYTES), str(SECONDS), proof],
            cwd=folder,
            env={},  # Keeps API keys out of the child's environment.
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as child:
            try:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # With any processes that it started.
        return proof.exists()


def visible_tests(task: RewardTask) -> bool:
    """The scorer. A method sees only the prompt, so it cannot use the hidden tests."""
    return run_tests(task.response, "\n".join(re.findall(r"^assert .*", str(task.prompt), re.M)))


def passes(output: ScaffoldingOutput, row: dict[str, Any]) -> bool:
    """The grader. It sees the whole row."""
    return run_tests(output.text, row["tests"])


tested = BestOfN(scorer=visible_tests)
