"""Measure `extract_answer` and `same_answer` against graded data.

    python -m benchmarks.answers --gsm8k gsm8k-graded.jsonl --math math500.jsonl \\
        --letters mmlu-pro-graded.jsonl gaokao-graded.jsonl

A line of the GSM8K file holds `ground_truth`, and objects with `solution` and `is_correct`. A line
of the MATH file holds `solution` and `answer`. A line of a file of letters holds `reply` and
`reply_letter`.
"""

import argparse
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scaffold.controllers.answers import extract_answer, same_answer
from scaffold.controllers.answers.index import AnswerIndex

Case = tuple[str | None, str | None, bool]  # two answers, and whether they should match


def gsm8k(rows: list[Any]) -> Iterator[Case]:
    for row in rows:
        gold = extract_answer(row["ground_truth"])
        for sample in row.values():
            if isinstance(sample, dict):
                yield extract_answer(sample["solution"]), gold, sample["is_correct"]


def math(rows: list[Any]) -> Iterator[Case]:
    for row in rows:
        yield extract_answer(row["solution"]), row["answer"], True


def math_stated(rows: list[Any]) -> Iterator[Case]:
    for row in rows:
        text = f"After 2 steps, the answer is ${row['answer']}$. I checked it 3 times."
        yield extract_answer(text), row["answer"], True


def math_pairs(rows: list[Any]) -> Iterator[Case]:
    for a, b in itertools.combinations(sorted({row["answer"] for row in rows}), 2):
        yield a, b, False


def math_groups(rows: list[Any]) -> str:
    """Whether a vote's index offers the pairs that `same_answer` accepts, rewrites included."""
    answers = sorted({row["answer"] for row in rows})
    rewrites = [(a, form.format(a)) for a in answers for form in ("w = {}", "0 + {}")]
    index = AnswerIndex()
    for answer in answers:
        index.add(answer)
    equal = [
        pair for pair in [*itertools.combinations(answers, 2), *rewrites] if same_answer(*pair)
    ]
    offered = sum(answers.index(a) in index.candidates(b) for a, b in equal)
    return f"MATH pairs of equal answers that share a key: {offered}/{len(equal)}"


def letters(rows: list[Any], *, hinted: bool = False) -> Iterator[Case]:
    for row in rows:
        choices = row["options"] if hinted else None
        yield extract_answer(row["reply"], choices=choices), row["reply_letter"], True


def report(name: str, cases: Iterator[Case], *, misses: bool) -> None:
    start = time.perf_counter()
    agreed = total = 0
    for a, b, expected in cases:
        verdict = a is not None and b is not None and same_answer(a, b)
        total += 1
        agreed += verdict == expected
        if misses and verdict != expected:
            print(f"  {a!r} and {b!r}: {verdict}, expected {expected}")
    seconds = time.perf_counter() - start
    print(f"{name}: {agreed}/{total} ({agreed / max(total, 1):.2%}) in {seconds:.1f} s")


def read(path: Path) -> list[Any]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure answer extraction and comparison.")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's graded model solutions")
    parser.add_argument("--math", type=Path, help="MATH rows with `solution` and `answer`")
    parser.add_argument(
        "--letters", type=Path, nargs="+", default=[], help="rows with `reply` and `reply_letter`"
    )
    parser.add_argument("--misses", action="store_true", help="print each disagreement")
    args = parser.parse_args()
    if not (args.gsm8k or args.math or args.letters):
        parser.error("give --gsm8k, --math or --letters")
    if args.gsm8k:
        report("GSM8K grades agreed with", gsm8k(read(args.gsm8k)), misses=args.misses)
    if args.math:
        rows = read(args.math)
        report("MATH answers found in the solution", math(rows), misses=args.misses)
        report("MATH answers found in a sentence", math_stated(rows), misses=args.misses)
        report("MATH pairs of distinct answers told apart", math_pairs(rows), misses=args.misses)
        print(math_groups(rows))
    for path in args.letters:
        rows = read(path)
        report(f"{path.stem}: letters agreed with", letters(rows), misses=args.misses)
        if all("options" in row for row in rows):
            report("The same, given the options", letters(rows, hinted=True), misses=args.misses)


if __name__ == "__main__":
    main()
