"""Reads and counts answers, by the rules of the library's own votes."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import scaffold
from scaffold.controllers.answers import extract_answer, same_answer
from scaffold.controllers.answers.extract import is_cut
from scaffold.controllers.base.method import as_output, is_whole
from scaffold.controllers.voting.tally import Tally
from scaffold.trtllm.bridge import received


def extract_answer_from_boxed(string: str) -> str | None:
    """What the last `\\boxed{}` holds. None if there is none, or if it is never closed."""
    _, box, rest = string.rpartition("\\boxed{")
    depths = accumulate((char == "{") - (char == "}") for char in rest) if box else ()
    return next((rest[:end] for end, depth in enumerate(depths) if depth < 0), None)


def extract_answer_with_regex(
    string: str, extract_regex: str = r"The final answer is (.+)$"
) -> str | None:
    """The first group of the first match."""
    found = re.search(extract_regex, string)
    return found[1] if found else None


def get_digit_majority_vote_result(results: Sequence[str]) -> tuple[int, str | None]:
    """The index of a text that gives the most common answer, and that answer if there is one.

    Despite the name, any answer that `MajorityVote` would count is counted.
    """
    return vote(results, prompt=None)


def vote(texts: Sequence[str | None], prompt: Any) -> tuple[int, str | None]:
    if not texts:
        return 0, None
    samples = read(texts)
    tally = Tally(extract_answer, same_answer, prompt, {})
    for sample in samples:
        _run_here(tally.add(sample))
    winner = tally.conclude(samples)
    if winner.answer is not None and not _is_boxed(winner):
        # A program is likely to read the winner with `extract_answer_from_boxed`.
        boxed = (each for each in filter(_is_boxed, samples) if is_whole(each) and each.answer)
        winner = next((each for each in boxed if same_answer(winner.answer, each.answer)), winner)
    return [sample.text for sample in samples].index(winner.text), winner.answer


def read(texts: Sequence[str | None]) -> list[scaffold.ScaffoldingOutput]:
    """Each text with its answer. What the branch has received shows which texts were cut."""
    generations = [generation for _, generation in received.get()]
    by_text = {each.raw_text: each for each in sorted(generations, key=is_cut, reverse=True)}
    seen = [(None, each.model_copy(update={"text": each.raw_text})) for each in generations]

    def sample(text: str) -> scaffold.ScaffoldingOutput:
        output = as_output(by_text[text]) if text in by_text else as_output(text, seen=seen)
        return output.model_copy(update={"text": text})

    return [sample(text or "") for text in texts]


def _is_boxed(sample: scaffold.ScaffoldingOutput) -> bool:
    return extract_answer_from_boxed(sample.text) is not None


def _run_here(steps: scaffold.Steps[None]) -> None:
    """Run steps that yield only `CallTask`s, on this thread."""
    result = None
    while True:
        try:
            call = steps.send(result)
        except StopIteration:
            return
        result = call.fn(*call.args)
