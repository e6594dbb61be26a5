"""What the scheduler costs for each task, beside a bare asyncio task in the same run."""

import argparse
import asyncio
import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from scaffold import Generation, GenerationTask, ScaffoldingLlm, Steps, Worker

ANSWER = Generation(text="")


class IdleWorker(Worker):
    async def run_task(self, task: Any) -> Generation:
        return ANSWER


def one_task(prompt: str) -> Steps[Any]:
    return (yield GenerationTask(prompt=prompt))


def eight_tasks(prompt: str) -> Steps[Any]:
    return (yield [GenerationTask(prompt=prompt)] * 8)


def bare_asyncio(prompts: int) -> int:
    worker = IdleWorker()

    async def main() -> None:
        await asyncio.gather(*[asyncio.create_task(worker.run_task(i)) for i in range(prompts)])

    asyncio.run(main())
    return prompts


def through_scaffold(controller: Callable[[str], Steps[Any]], tasks: int, prompts: int) -> int:
    with ScaffoldingLlm(controller, IdleWorker()) as llm:
        results = llm.generate([f"prompt {i}" for i in range(prompts)], progress=False)
    if any(result.error for result in results):
        raise RuntimeError("A request failed.")
    return prompts * tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=10_000, help="and ten times as many")
    args = parser.parse_args()
    contenders: dict[str, Callable[[int], int]] = {
        "bare asyncio task": bare_asyncio,
        "1 task a prompt": partial(through_scaffold, one_task, 1),
        "8 tasks a prompt": partial(through_scaffold, eight_tasks, 8),
    }
    sizes = (args.prompts, 10 * args.prompts)
    times: dict[tuple[str, int], list[float]] = {(n, s): [] for n in contenders for s in sizes}
    for _ in range(args.rounds):
        for (name, size), samples in times.items():
            gc.collect()
            started = time.perf_counter()
            tasks = contenders[name](size)
            samples.append((time.perf_counter() - started) / tasks * 1e6)
    cost = {key: statistics.median(samples) for key, samples in times.items()}
    for name in contenders:
        cells = [
            f"{size:,} prompts: {cost[name, size]:5.1f} us a task "
            f"({cost[name, size] / cost['bare asyncio task', size]:.1f}x bare)"
            for size in sizes
        ]
        growth = cost[name, sizes[1]] / cost[name, sizes[0]]
        print(f"{name:18} {'   '.join(cells)}   growth {growth:.2f}x")


if __name__ == "__main__":
    main()
