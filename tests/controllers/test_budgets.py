"""Every built-in method meets the end of the token budget in the same way."""

from itertools import cycle, islice

import pytest

from scaffold import BudgetExceeded, Generation, ScaffoldingLlm, Token, Usage
from scaffold.controllers.registry import METHODS, build_method, width_of
from scaffold.core.contracts.thoughts import split_thoughts
from scaffold.testing import run_scripted
from scaffold.workers import FunctionWorker

# What a model writes over and over, a word a token.
HABITS = {"steps": [" Answer", ":", " 7", "\n\n"], "thought": ["<think>", " hm"], "blank": [" "]}


def search(): ...


def method(name):
    options = {"tools": search} if name == "tools" else {}
    n = 2 if width_of(name) else 1
    return build_method(name, n=n, sampling={"max_tokens": 100}, options=options)


def endless(words):
    async def write(task):
        tokens = [
            Token(text=word, logprob=-1, top_logprobs=[Token(text=word, logprob=-1)])
            for word in islice(cycle(words), task.max_tokens)
        ]
        raw_text = "".join(token.text for token in tokens)
        reasoning, text = split_thoughts(raw_text)
        return Generation(
            text=text,
            reasoning=reasoning,
            raw_text=raw_text,
            logprobs=tokens,
            finish_reason="length",
            usage=Usage(completion_tokens=len(tokens)),
        )

    return FunctionWorker(write)


async def half(task):
    return 0.5


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("name", METHODS)
def test_a_method_that_got_any_tokens_answers_and_says_so(name, habit):
    workers = {"generation": endless(HABITS[habit]), "reward": FunctionWorker(half)}
    with ScaffoldingLlm(method(name), workers) as llm:
        for budget in (1, 4, 70):
            output = llm.generate("q", token_budget=budget).output
            assert (output.budget_exceeded, output.failed) == (True, 0), budget
            assert output.cut_short, budget
            if habit == "steps" and budget > 1:
                assert output.answer == "7", budget


@pytest.mark.parametrize("name", METHODS)
def test_a_method_that_got_none_raises(name):
    with pytest.raises(BudgetExceeded):
        run_scripted(method(name), "q", lambda task: BudgetExceeded())
