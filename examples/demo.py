"""A very small model writes one-line functions, and more tries make more of them right.

The method checks each draft on the two examples in its prompt, as a person would. The grade comes
from other inputs, which neither the model nor the method sees.
"""

import argparse
import ast
import random
import time
from collections.abc import Callable
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from scaffold import GenerationTask, Request, ScaffoldingLlm, Steps
from scaffold.workers import LocalWorker

Tests = list[tuple[list[int], object]]
"""Inputs, each with the result that it should give."""

ROUND = 8
START = "```python\ndef f(numbers):\n    return"


def write(prompt: str, examples: Tests, retries: int) -> Steps[str]:
    """Keep the greedy draft if it passes the examples. Otherwise sample until a draft does."""
    line = {"prompt": prompt, "prefix": START, "stop": "\n", "max_tokens": 48}
    greedy = yield GenerationTask(temperature=0, **line)
    if passes(greedy.text, examples):
        return greedy.text
    for done in range(0, retries, ROUND):
        drafts = yield [GenerationTask(temperature=1, **line)] * min(ROUND, retries - done)
        for draft in drafts:
            if passes(draft.text, examples):
                return draft.text
    return greedy.text


# A draft is one expression, with no attributes and only these functions, so it can reach no file.
BUILTINS = (abs, all, any, enumerate, filter, int, len, list, map, max, min, next, set, sorted, sum)


def passes(code: str, tests: Tests) -> bool:
    try:
        tree = ast.parse(code.strip(), mode="eval")
        if not all(map(is_allowed, ast.walk(tree))):
            return False
        scope = {"__builtins__": {function.__name__: function for function in BUILTINS}}
        program = compile(tree, "draft", "eval")
        return all(eval(program, scope | {"numbers": given}) == due for given, due in tests)
    except Exception:  # The draft is no Python, or it raised.
        return False


def is_allowed(node: ast.AST) -> bool:
    """Attributes could reach anything, and a huge number could stall the demo."""
    match node:
        case ast.BinOp(op=ast.Pow() | ast.LShift(), right=right):
            return isinstance(right, ast.Constant) and right.value <= 3
        case ast.Constant(value=int(value)):
            return value <= 1000
    return not isinstance(node, ast.Attribute)


# The questions are every pair of a result and a kind of number.
RESULTS: dict[str, Callable[[list[int]], object]] = {
    "a list of the {}": list,
    "the sum of the {}": sum,
    "the count of the {}": len,
    "the largest of the {}": max,
    "the sum of the squares of the {}": lambda kept: sum(x * x for x in kept),
}
KINDS: dict[str, Callable[[int], bool]] = {
    "even numbers": lambda x: x % 2 == 0,
    "odd numbers": lambda x: x % 2 == 1,
    "positive numbers": lambda x: x > 0,
    "negative numbers": lambda x: x < 0,
    "numbers above 10": lambda x: x > 10,
    "multiples of 3": lambda x: x % 3 == 0,
}
SHOWN = [[4, -3, 13, 0, 12, -8, 10], [-5, 14, 9, -1, 2, 11]]
HIDDEN = 100


class Question(NamedTuple):
    wanted: str
    examples: Tests
    hidden: Tests

    @property
    def prompt(self) -> str:
        calls = "".join(f"\nf({given}) == {due}" for given, due in self.examples)
        request = f"Write a one-line Python function f(numbers) that returns {self.wanted}."
        return f"Examples:{calls}\n{request}"


def make_questions() -> list[Question]:
    rng = random.Random(0)
    inputs = [rng.choices(range(-20, 21), k=12) for _ in range(HIDDEN)]

    def question(result: str, kind: str) -> Question:
        def tests(lists: list[list[int]]) -> Tests:
            pairs = [(given, list(filter(KINDS[kind], given))) for given in lists]
            return [(given, RESULTS[result](kept)) for given, kept in pairs if kept]

        return Question(result.format(kind), tests(SHOWN), tests(inputs))

    return [question(result, kind) for kind in KINDS for result in RESULTS]


def show_a_gain(questions: list[Question], greedy: list[str], retried: list[str]) -> None:
    """Print the first question that the retries put right."""
    for question, before, after in zip(questions, greedy, retried, strict=True):
        if passes(after, question.hidden) and not passes(before, question.hidden):
            print(f"\n{question.prompt}\n  greedy:  {before}  (wrong)\n  retried: {after}  (right)")
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, help="ask only the first so many")
    parser.add_argument("-n", type=int, default=32, help="the most retries for a question")
    parser.add_argument("--seed", type=int, default=0, help="picks the samples")
    args = parser.parse_args()

    questions = make_questions()[: args.questions]
    requests = [Request(question.prompt, examples=question.examples) for question in questions]
    print(f"Asking {args.model} for {len(questions)} one-line Python functions.")
    table = Table("method")
    for column in ("pass the examples", "right", "tokens", "seconds"):
        table.add_column(column, justify="right")

    drafts = []
    with (
        LocalWorker(args.model, dtype="float32") as worker,  # In fp32 a seed fixes the text.
        ScaffoldingLlm(write, worker) as llm,
    ):
        # The engine caches prompts. Without this run, only the first method would pay for them.
        llm.generate(requests, retries=0, progress=True)
        for name, retries in {"greedy": 0, f"up to {args.n} retries": args.n}.items():
            started = time.perf_counter()
            results = llm.generate(requests, retries=retries, seed=args.seed, progress=True)
            seconds = time.perf_counter() - started
            drafts.append([result.text.strip() for result in results])
            pairs = list(zip(drafts[-1], questions, strict=True))
            table.add_row(
                name,
                f"{sum(passes(code, question.examples) for code, question in pairs)}/{len(pairs)}",
                f"{sum(passes(code, question.hidden) for code, question in pairs)}/{len(pairs)}",
                f"{sum(result.usage.completion_tokens for result in results):,}",
                f"{seconds:.1f}",
            )

    show_a_gain(questions, *drafts)
    Console().print("", table)
    print(
        "Both methods get the same prompt. The checker knows only the two examples in it.\n"
        f"'Right' means right on up to {HIDDEN} random lists, which no method sees.\n"
        "Tokens are those generated. Seconds leave out loading the model and reading the prompts."
    )


if __name__ == "__main__":
    main()
