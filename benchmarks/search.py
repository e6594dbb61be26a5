"""The searches beside a vote that spends at least as many tokens, on a real model.

    python -m benchmarks.search [--model NAME] [--puzzles 20]

A puzzle is a chain of additions, worked one a line. The step score checks the lines so far, as a
perfect step reward model would.
"""

import argparse
import math
import random
from itertools import accumulate
from statistics import fmean

from scaffold import Controller, RewardTask, ScaffoldingLlm, Worker
from scaffold.controllers import (
    MCTS,
    BeamSearch,
    BestOfN,
    DiverseTreeSearch,
    MajorityVote,
    ParticleFilter,
    Sample,
    TreeOfThoughts,
)
from scaffold.workers import LocalWorker

TERMS = 4
SHOTS = 5
END = [".", "D"]  # A small model does not know when to stop, so no method may start a fourth line.


def working(terms: list[int]) -> list[str]:
    rows = zip("ABC", accumulate(terms), terms[1:], strict=False)
    return [f"{label}: {total}+{term}={total + term}" for label, total, term in rows]


def question(terms: list[int]) -> str:
    return f"Add up {'+'.join(map(str, terms))}\n"


def terms_of(prompt: object) -> list[int]:
    return list(map(int, str(prompt).rpartition("Add up ")[2].split("+")))


def puzzles(count: int) -> list[str]:
    rng = random.Random(0)
    chains = [[rng.randint(11, 24) for _ in range(TERMS)] for _ in range(SHOTS + count)]
    shots = "".join(
        question(terms) + "\n".join(working(terms)) + "\n.\n" for terms in chains[:SHOTS]
    )
    return [shots + question(terms) for terms in chains[SHOTS:]]


def check(task: RewardTask) -> float:
    lines, right = task.response.splitlines(), working(terms_of(task.prompt))
    is_going = task.response.endswith("\n") and task.steps is not None
    return 0.99 if lines == (right[: len(lines)] if is_going else right) else 0.01


def measure(name: str, method: Controller, model: Worker, prompts: list[str]) -> float:
    with ScaffoldingLlm(method, model, seed=0) as llm:
        results = llm.generate(prompts)
    solved = sum(r.output.answer == str(sum(terms_of(r.request.prompt))) for r in results)
    tokens = fmean(result.usage.completion_tokens for result in results)
    print(f"| {name} | {solved}/{len(prompts)} | {tokens:.0f} |", flush=True)
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare the searches with a vote.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--puzzles", type=int, default=20)
    parser.add_argument("-n", type=int, default=8, help="the width of the searches")
    args = parser.parse_args()
    n, prompts = args.n, puzzles(args.puzzles)

    fields = {"raw": True, "max_tokens": 48}
    sample = Sample(temperature=0.8, stop=END, **fields)
    line = Sample(temperature=0.8, stop=[*END, "\n"], **fields)
    steps = {"scorer": check, "separator": "\n", "max_steps": TERMS - 1}
    one_line_each = {"propose": "{prompt}{steps}", "samples": n, "scorer": check}
    searches = {
        "beam": BeamSearch(sample, n=n, **steps),
        "dvts": DiverseTreeSearch(sample, n=n, **steps),
        "particle-filter": ParticleFilter(sample, n=n, **steps),
        "mcts": MCTS(sample, n=6, m=4, leaves=2, **steps),
        "tot": TreeOfThoughts(line, b=1, max_steps=TERMS - 2, **one_line_each),
    }
    print("| Method | Solved | Tokens a puzzle |\n|---|---|---|")
    with LocalWorker(args.model) as model:
        measure("greedy", Sample(temperature=0, stop=END, **fields), model, prompts)
        one = measure("one sample", sample, model, prompts)
        most = max(measure(name, method, model, prompts) for name, method in searches.items())
        votes = math.ceil(most / one) + 1
        vote = MajorityVote(sample, n=votes, early_stop=False)
        measure(f"vote of {votes}", vote, model, prompts)
        measure(f"best of {votes}", BestOfN(sample, n=votes, scorer=check), model, prompts)


if __name__ == "__main__":
    main()
