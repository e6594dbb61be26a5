"""Chooses llama-server's flags for a workload in seconds, where a round of it may take minutes.

The cost of a decode step grows in a straight line with the context. A trial therefore times a few
steps on a prompt that is as long as a sample is halfway through, and scales them up to a round.
"""

from contextlib import closing

from benchmarks.engine.contender import Setup
from benchmarks.engine.peers.llama_files import plain_type
from benchmarks.engine.peers.llama_flags import CHOICES, save_trial
from benchmarks.engine.peers.llama_server import LlamaServer
from benchmarks.engine.workloads import Prompt, Workload

_STEPS = 12  # Enough to dwarf the first, which copies the prompt's cache to each slot.
_LEAST_SECONDS = 0.7  # Shorter bursts are repeated. The fastest counts, since noise only slows.


def run_trial(setup: Setup, workload: Workload, words: list[int]) -> None:
    if workload.name not in CHOICES or len(CHOICES[workload.name].flags) == 1:
        return
    for kind in (plain_type(setup), "Q8_0"):
        seconds = {}
        for flags in CHOICES[workload.name].flags:
            with closing(LlamaServer(setup, workload, kind, flags)) as server:
                seconds[flags] = _round_seconds(server, workload, words)
            print(f"{workload.name}, {kind}, {flags}: {seconds[flags]:.1f} s a round", flush=True)
        save_trial(setup, workload.name, kind, seconds)


def _round_seconds(server: LlamaServer, workload: Workload, words: list[int]) -> float:
    prompt = workload.draw(words, seed=0)[0]
    halfway = prompt.tokens + words[: prompt.new_tokens // 2]
    prefill = server.complete(Prompt(halfway, 1, 1))[0]["timings"]["prompt_ms"] / 1000
    bursts: list[float] = []
    while sum(bursts) < _LEAST_SECONDS:
        replies = server.complete(Prompt(halfway, prompt.samples, _STEPS + 1))
        bursts.append(max(each["timings"]["predicted_ms"] for each in replies) / 1000)
    prefilled = workload.common + workload.prompts * workload.own[1]
    decode = workload.prompts * prompt.new_tokens * min(bursts) / _STEPS
    return float(prefill * prefilled / len(halfway) + decode)
