"""How the time and memory of `scaffold run` grow with its file, fresh and resumed.

Each run is the whole command in a process of its own, with a function in the model's place.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

COMMAND = """
import sys
import scaffold.workers
from scaffold.cli.main import main

async def echo(task):
    return task.prompt

scaffold.workers.load_worker = lambda *args, **kwargs: scaffold.workers.FunctionWorker(echo)
sys.exit(main())
"""


def measure(source: Path, output: Path, rows: int) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MB."""
    flags = ["run", str(source), "-o", str(output), "--model", "echo", "--seed", "0"]
    started = time.perf_counter()
    child = os.posix_spawn(sys.executable, [sys.executable, "-c", COMMAND, *flags], os.environ)
    _, status, usage = os.wait4(child, 0)
    seconds = time.perf_counter() - started
    with output.open("rb") as written:
        if status or sum(1 for _ in written) != rows:
            raise RuntimeError("The run failed.")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=10_000, help="and ten times as many")
    args = parser.parse_args()
    sizes = (args.prompts, 10 * args.prompts)
    samples = defaultdict(list)
    for size in sizes * args.rounds:
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            with source.open("w") as file:
                for index in range(size):
                    print(json.dumps({"id": index, "prompt": f"What is {index} + 1?"}), file=file)
            for kind in ("fresh", "resumed"):
                samples[kind, size].append(measure(source, output, size))

    for kind in ("fresh", "resumed"):
        small, large = (
            [statistics.median(each) for each in zip(*samples[kind, size], strict=True)]
            for size in sizes
        )
        print(
            f"{kind:8} {sizes[0]:,}: {small[0]:.1f} s, {small[1]:.0f} MB   "
            f"{sizes[1]:,}: {large[0]:.1f} s, {large[1]:.0f} MB   "
            f"time {large[0] / small[0]:.1f}x, memory {large[1] / small[1]:.2f}x"
        )


if __name__ == "__main__":
    main()
