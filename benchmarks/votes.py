"""Replay recorded samples through the scheduler: a vote beside an adaptive vote.

    python benchmarks/votes.py votes.jsonl [more.jsonl ...]
    python benchmarks/votes.py --growth

Each line of a file is a problem: `gold_answer`, and `all_answers`, a list of `[answer, tokens]`.
Answers are compared as exact strings, the empty one included.

`--growth` times votes in which every answer differs, at two sizes.
"""

import argparse
import itertools
import json
import operator
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median
from typing import Any

import psutil

from scaffold import Controller, Generation, GenerationTask, ScaffoldingLlm, Usage
from scaffold.controllers import AdaptiveVote, MajorityVote
from scaffold.workers import FunctionWorker


def replay(method: Controller, problems: list[Any]) -> tuple[int, float, int]:
    """The problems solved, the mean of the samples that the worker handed out, and their tokens."""
    samples = [iter(problem["all_answers"]) for problem in problems]
    drawn = []

    async def recorded(task: GenerationTask) -> Generation:
        answer, tokens = next(samples[int(str(task.prompt))])
        drawn.append(tokens)
        return Generation(text=answer, usage=Usage(completion_tokens=tokens))

    with ScaffoldingLlm(method, FunctionWorker(recorded)) as llm:
        results = llm.generate(map(str, range(len(problems))), progress=False)
    answers = (result.output.answer for result in results)
    solved = sum(map(operator.eq, answers, (problem["gold_answer"] for problem in problems)))
    return solved, len(drawn) / len(problems), sum(drawn)


def report(path: Path, n: int) -> str:
    problems = [json.loads(line) for line in path.read_text("utf-8").splitlines() if line.strip()]
    if any(len(problem["all_answers"]) < n for problem in problems):
        raise SystemExit(f"{path} has a problem with fewer than {n} samples. Pass a lower -n.")
    one = fmean(a == p["gold_answer"] for p in problems for a, _ in p["all_answers"][:n])
    exact: dict[str, Any] = {"extract": str, "same": operator.eq}
    vote, _, all_tokens = replay(MajorityVote(n=n, early_stop=False, **exact), problems)
    adaptive, samples, tokens = replay(AdaptiveVote(max_n=n, **exact), problems)
    cells = [f"{one:.1%}", f"{vote}/{len(problems)}", f"{adaptive}/{len(problems)}"]
    return f"| {path.stem} | {' | '.join(cells)} | {samples:.2f} | {all_tokens / tokens:.2f}x |"


DISTINCT: dict[str, Callable[[int], str]] = {
    "Integers": str,
    "Formulas": lambda k: rf"\frac{{{k}\sqrt{{2}}}}{{x + {k % 7 + 1}}}",
}


def cpu_seconds() -> float:
    """Of this process and of the Math-Verify child."""
    children = psutil.Process().children()
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def time_vote(answers: list[str]) -> float:
    replies = iter(answers)

    async def boxed(task: GenerationTask) -> str:
        return rf"\boxed{{{next(replies)}}}"

    with ScaffoldingLlm(
        MajorityVote(n=len(answers), early_stop=False), FunctionWorker(boxed)
    ) as llm:
        start = cpu_seconds()
        output = llm.generate("question").output
        seconds = cpu_seconds() - start
    if round(1 / output.confidence) != len(answers):
        raise SystemExit("The vote took two distinct answers for one.")
    return seconds


def growth(name: str, form: Callable[[int], str]) -> str:
    """Medians of three votes. No answer recurs, so no verdict is remembered."""
    fresh = map(form, itertools.count(1))
    time_vote(list(itertools.islice(fresh, 20)))  # Starts the child.
    small, large = (
        median(time_vote(list(itertools.islice(fresh, n))) for _ in range(3)) for n in (80, 800)
    )
    return f"| {name} | {small:.3f} s | {large:.3f} s | {large / small:.1f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description="Replay recorded samples through two votes.")
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--growth", action="store_true", help="time votes of distinct answers")
    parser.add_argument("-n", type=int, default=64, help="the most samples of a problem")
    args = parser.parse_args()
    if args.growth == bool(args.files):
        parser.error("give either files or --growth")
    if args.growth:
        print("| Distinct answers | 80 | 800 | Ratio |\n" + "|---" * 4 + "|")
        for name, form in DISTINCT.items():
            print(growth(name, form))
        return
    print(f"| File | One sample | Vote of {args.n} | Adaptive vote | Mean samples | Fewer tokens |")
    print("|---" * 6 + "|")
    for path in args.files:
        print(report(path, args.n))


if __name__ == "__main__":
    main()
