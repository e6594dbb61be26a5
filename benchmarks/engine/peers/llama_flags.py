"""The flags with which llama-server may be fastest on each workload, and those that a trial chose.

There is a slot for every sample, and the context is no larger than the workload needs. A unified
cache (-kvu) holds a shared prompt once, but every row then looks at every other row's tokens.
Which attention is faster depends on the processor. The batch sizes stay at their defaults, which
take a whole decode step, and a prefill in pieces of 512 tokens.
"""

import json
from pathlib import Path
from typing import NamedTuple

from benchmarks.engine.contender import Setup

# Without flash attention, the cache's type decides which matrix product is used.
_ATTENTION = ("-fa on", "-fa off", "-fa off -ctk bf16 -ctv bf16")


class Choices(NamedTuple):
    flags: list[str]  # The first is used where no trial has been run.
    at_once: int = 1  # How many prompts to send at a time.


def _with_each_attention(*layouts: str) -> Choices:
    return Choices([f"{layout} {attention}" for layout in layouts for attention in _ATTENTION])


CHOICES = {
    "one": _with_each_attention("-np 1 -c 256"),
    "vote": _with_each_attention("-np 8 -kvu -c 768", "-np 8 -no-kvu -c 2048"),
    "long": _with_each_attention("-np 8 -no-kvu -c 14336"),
    "samples": _with_each_attention("-np 16 -kvu -c 2048", "-np 16 -no-kvu -c 12288"),
    "single": _with_each_attention("-np 1 -c 256"),
    "batch": Choices(["-np 32 -kvu -c 8192 -fa on"], 32),
    "queue": Choices(["-np 64 -kvu -c 10240 -fa on"], 64),
    "gpu-samples": Choices(["-np 256 -kvu -c 131072 -fa on"], 16),
    "gpu-reasoning": Choices(["-np 256 -no-kvu -c 589824 -fa on"], 16),
}


def best_flags(setup: Setup, workload: str, kind: str) -> tuple[str, str]:
    """The flags, and how they were chosen."""
    path = _trial_file(setup, workload, kind)
    if not path.exists():
        return CHOICES[workload].flags[0], "no trial"
    seconds = json.loads(path.read_text())
    return min(seconds, key=seconds.get), f"the best of {len(seconds)} in a trial"


def save_trial(setup: Setup, workload: str, kind: str, seconds: dict[str, float]) -> None:
    _trial_file(setup, workload, kind).write_text(json.dumps(seconds, indent=2) + "\n")


def _trial_file(setup: Setup, workload: str, kind: str) -> Path:
    return setup.llama_folder / f"trial-{workload}-{kind}-{setup.device}-{setup.threads}.json"
