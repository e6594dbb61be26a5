"""Replay recorded samples through the voting methods: the points lost beside the tokens saved.

    python -m benchmarks.votes votes.jsonl [more.jsonl ...]
    python -m benchmarks.votes --growth

Each line of a file is a problem: `gold_answer`, and `all_answers`, a list of `[answer, tokens]`.
Answers are compared as exact strings, and an empty one abstains. Every figure is a mean over
shuffles of each problem's samples, and all methods get the same shuffles. `--shuffles 0` keeps the
order of the file.

`--growth` times votes in which every answer differs, at two sizes.
"""

import argparse
import itertools
import json
import operator
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean, median
from types import GeneratorType
from typing import Any, NamedTuple

import psutil

from scaffold import (
    Controller,
    Generation,
    GenerationTask,
    ScaffoldingLlm,
    ScaffoldingOutput,
    Steps,
    Usage,
)
from scaffold.controllers import AdaptiveVote, Cascade, LeadVote, MajorityVote
from scaffold.controllers.base.relay import relay
from scaffold.testing import run_scripted
from scaffold.workers import FunctionWorker


class Problem(NamedTuple):
    gold: str
    samples: list[ScaffoldingOutput]


class Score(NamedTuple):
    """Of one problem, or the mean of many."""

    right: float
    samples: float
    waves: float
    tokens: float


def recorded(samples: Iterator[ScaffoldingOutput]) -> Steps[ScaffoldingOutput]:
    """The `inner` of every method. Its prompt is the problem's samples."""
    yield from ()
    return next(samples)


def methods(n: int) -> dict[str, Controller]:
    """The first is the baseline. A vote's samples all run at once, so none stops early here."""

    def vote(n: int) -> MajorityVote:
        return MajorityVote(recorded, n=n, same=operator.eq, early_stop=False)

    few, half = min(8, n), min(32, n)
    return {
        f"MajorityVote(n={n})": vote(n),
        "Sample()": vote(1),
        f"MajorityVote(n={few})": vote(few),
        f"AdaptiveVote(max_n={n})": AdaptiveVote(recorded, max_n=n, same=operator.eq),
        f"LeadVote(max_n={half})": LeadVote(recorded, max_n=half, same=operator.eq),
        f"Cascade(MajorityVote(n=2), MajorityVote(n={n - 2}))": Cascade(vote(2), vote(n - 2)),
    }


def replay(method: Controller, problem: Problem) -> Score:
    left, waves = iter(problem.samples), set()

    def count(work: Any, place: tuple[int, int]) -> Any:
        if isinstance(work, GeneratorType):
            waves.add(place[0])
        return work

    output = run_scripted(lambda prompt: relay(method(prompt), count), left, []).output
    drawn = problem.samples[: len(problem.samples) - operator.length_hint(left)]
    tokens = sum(each.generation.usage.completion_tokens for each in drawn if each.generation)
    return Score(output.answer == problem.gold, len(drawn), len(waves), tokens)


def read(path: Path, n: int) -> list[Problem]:
    def sample(answer: str, tokens: int) -> ScaffoldingOutput:
        generation = Generation(text=answer, usage=Usage(completion_tokens=tokens))
        return ScaffoldingOutput(text=answer, answer=answer or None, generation=generation)

    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines() if line.strip()]
    if any(len(row["all_answers"]) < n for row in rows):
        raise SystemExit(f"{path} has a problem with fewer than {n} samples. Pass a lower -n.")
    return [Problem(r["gold_answer"], [sample(*each) for each in r["all_answers"]]) for r in rows]


def report(path: Path, n: int, shuffles: int) -> Iterator[str]:
    problems, lottery = read(path, n), random.Random(0)
    if shuffles:
        problems = [Problem(gold, lottery.sample(each, n)) for gold, each in problems * shuffles]
    yield f"\n{path.stem}\n"
    yield "| Method | Right | Points lost | Samples | Waves | Fewer tokens |\n" + "|---" * 6 + "|"
    base = None
    for name, method in methods(n).items():
        scores = [replay(method, problem) for problem in problems]
        mean = Score(*map(fmean, zip(*scores, strict=True)))
        base = base or mean
        yield (
            f"| `{name}` | {mean.right:.1%} | {100 * (base.right - mean.right):.1f} "
            f"| {mean.samples:.2f} | {mean.waves:.2f} | {base.tokens / mean.tokens:.2f}x |"
        )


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
    parser = argparse.ArgumentParser(description="Replay recorded samples through the votes.")
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--growth", action="store_true", help="time votes of distinct answers")
    parser.add_argument("-n", type=int, default=64, help="the most samples of a problem")
    parser.add_argument("--shuffles", type=int, default=200, help="0 keeps the file's order")
    args = parser.parse_args()
    if args.growth == bool(args.files):
        parser.error("give either files or --growth")
    if args.n < 3 or args.shuffles < 0:
        parser.error("-n is at least 3, and --shuffles at least 0")
    if args.growth:
        print("| Distinct answers | 80 | 800 | Ratio |\n" + "|---" * 4 + "|")
        for name, form in DISTINCT.items():
            print(growth(name, form))
        return
    for path in args.files:
        for line in report(path, args.n, args.shuffles):
            print(line, flush=True)


if __name__ == "__main__":
    main()
