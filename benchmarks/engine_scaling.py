"""Checks that the engine's costs grow as they should. The exit status is 1 if one does not.

Samples of one long prompt must hold one copy of its KV. Ten times the requests must take at most
twelve times as long, with peak memory within 10%.
"""

import argparse
import math
import random
import statistics
import sys
import time
from collections.abc import Iterator

from benchmarks.engine.arguments import count
from benchmarks.engine.machine import peak_resident_bytes
from benchmarks.engine.models import plain_words
from benchmarks.engine.ours import beam_search
from benchmarks.engine.workloads import SMOL
from scaffold import ScaffoldingLlm
from scaffold.workers import LocalWorker
from scaffold.workers.engine.scheduling.prefix_tree import PAGE

_SAMPLES = 64
_NEW_TOKENS = 8
_SHORT_PROMPT = 16


def holds_one_copy(model: str, prompt: list[int]) -> bool:
    with LocalWorker(model) as worker, ScaffoldingLlm(beam_search, worker) as llm:
        handle = llm.generate_async(prompt, samples=_SAMPLES, new_tokens=_NEW_TOKENS)
        pages = running = 0
        while not handle.done:
            stats = worker.stats()
            pages, running = max(pages, stats.held_pages), max(running, stats.running)
            time.sleep(0.002)
        handle.result()
        prefilled = worker.stats().prefilled_tokens
    copy = math.ceil(len(prompt) / PAGE)
    allowed = copy + _SAMPLES * math.ceil(_NEW_TOKENS / PAGE)
    return _verdict(
        running == _SAMPLES and copy <= pages <= allowed and prefilled == len(prompt),
        f"{running} samples of a {len(prompt):,}-token prompt prefilled {prefilled:,} tokens and "
        f"held {pages:,} pages. One copy and their own tokens take {allowed:,}; a copy each, "
        f"{copy * _SAMPLES:,}.",
    )


def grows_linearly(model: str, prompts: Iterator[list[int]], requests: int) -> bool:
    # A cache that the small runs fill, or its first use would look like a leak in the large one.
    worker = LocalWorker(model, kv_cache_tokens=4096)
    with worker, ScaffoldingLlm(beam_search, worker) as llm:

        def seconds_for(size: int) -> float:
            batch = [next(prompts) for _ in range(size)]
            started = time.perf_counter()
            for result in llm.generate(batch, samples=1, new_tokens=_NEW_TOKENS, progress=False):
                result.result()
            return time.perf_counter() - started

        seconds_for(requests)
        few = [seconds_for(requests) for _ in range(2)]
        peak_few = peak_resident_bytes()
        many = seconds_for(10 * requests)
        peak_many = peak_resident_bytes()
        usual = statistics.median([*few, seconds_for(requests)])
    in_time = _verdict(
        many <= 12 * usual,
        f"{10 * requests:,} requests took {many:.1f} s, {many / usual:.1f} times as long as "
        f"{requests:,} (at most 12).",
    )
    in_memory = _verdict(
        peak_many <= 1.1 * peak_few,
        f"Peak memory went from {peak_few / 1e9:.2f} to {peak_many / 1e9:.2f} GB, "
        f"{peak_many / peak_few - 1:+.1%} (at most 10%).",
    )
    return in_time and in_memory


def _verdict(passed: bool, finding: str) -> bool:
    print(f"{'ok' if passed else 'FAILED':6} {finding}", flush=True)
    return passed


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.engine_scaling", description=__doc__
    )
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--prompt-tokens", type=count, default=4000, help="default: 4000")
    parser.add_argument("--requests", type=count, default=64, help="and ten times as many")
    args = parser.parse_args(argv)
    words, rng = plain_words(args.model), random.Random(0)
    short = iter(lambda: rng.choices(words, k=_SHORT_PROMPT), None)
    # In this order, since a process's peak never falls and the long prompt's is the higher.
    linear = grows_linearly(args.model, short, args.requests)
    shared = holds_one_copy(args.model, rng.choices(words, k=args.prompt_tokens))
    return int(not (linear and shared))


if __name__ == "__main__":
    sys.exit(main())
