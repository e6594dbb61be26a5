"""What a journal costs with ten times the prompts, and with ten times the steps in one prompt."""

import argparse
import gc
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.overhead import long_traces
from benchmarks.overhead.scheduler import IdleWorker, one_task
from scaffold import ScaffoldingLlm
from scaffold.runs.view.page import write_page

# The steps of the shorter run, and the tokens of a step. Each longer run writes 32,000 tokens.
_LENGTHS = {"Dynasor": (50, 64), "tool loop": (20, 160), "beam search": (4, 800)}


def measure(journal: Path, prompts: int) -> tuple[float, float]:
    """Seconds, and the process's peak memory in MB."""
    started = time.perf_counter()
    with ScaffoldingLlm(one_task, IdleWorker(), seed=0, journal=journal) as llm:
        for result in llm.generate_iter((f"prompt {i}" for i in range(prompts)), progress=False):
            result.result()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - started, peak / (1e6 if sys.platform == "darwin" else 1e3)


def measure_trace(folder: Path, method: str, steps: int, ids: bool) -> tuple[float, float, float]:
    """The journal's and the page's size in MB, and the processor's seconds for a resume."""
    journal, page = folder / f"{method}-{steps}-{ids}.jsonl", folder / "page.html"
    model, seconds = long_traces.Scripted(_LENGTHS[method][1], ids=ids), []
    for _ in range(4):
        gc.collect()
        started = time.process_time()
        long_traces.run(method, steps, journal, model)
        seconds.append(time.process_time() - started)
    write_page(journal, page)
    return journal.stat().st_size / 1e6, page.stat().st_size / 1e6, min(seconds[1:])


def compare_lengths(folder: Path, ids: bool) -> None:
    for method, (steps, _) in _LENGTHS.items():
        short, long = (measure_trace(folder, method, count, ids) for count in (steps, 10 * steps))
        names = ("journal {:.1f} MB", "page {:.1f} MB", "resume {:.2f} s")
        figures = zip(names, short, long, strict=True)
        shown = ", ".join(f"{name.format(b)} ({b / a:.1f} times)" for name, a, b in figures)
        print(f"{method}, {10 * steps} steps against {steps}: {shown}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=10_000, help="and ten times as many")
    parser.add_argument("--steps", action="store_true", help="compare steps, not prompts")
    parser.add_argument("--ids", action="store_true", help="results hold their prompts' ids")
    args = parser.parse_args()
    if args.steps:
        with tempfile.TemporaryDirectory() as folder:
            compare_lengths(Path(folder), args.ids)
        return
    # A new process for each, since a peak never goes down.
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with pool, tempfile.TemporaryDirectory() as folder:
        for run in ("fresh", "resumed"):
            for size in (args.prompts, 10 * args.prompts):
                seconds, peak = pool.submit(measure, Path(folder, f"{size}.jsonl"), size).result()
                print(f"{run:8} {size:9,} prompts: {seconds:5.1f} s, {peak:4.0f} MB")


if __name__ == "__main__":
    main()
