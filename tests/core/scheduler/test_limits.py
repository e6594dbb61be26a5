"""Defaults, seeds, time-outs and token budgets."""

import pytest

from scaffold import BudgetExceeded, ParallelProcess, Request, ScaffoldingLlm
from scaffold.controllers import MajorityVote
from scaffold.core.base import scratch
from scaffold.core.contracts.request import request_key, task_seed
from scaffold.workers import FunctionWorker
from tests.core.helpers import Puppet, echo, run_one, run_script, say, sent_back, texts


def pair(prompt):
    return texts((yield [say(prompt)] * 2))


def outputs(results):
    return [result.output for result in results]


def test_unset_fields_come_from_the_worker_and_zero_is_a_value():
    worker = Puppet(temperature=0.7, max_tokens=9)
    sent_back([say("a"), say("b", temperature=0, seed=0)], worker, seed=5)
    assert [(task.temperature, task.max_tokens) for task in worker.tasks] == [(0.7, 9), (0, 9)]
    assert worker.tasks[1].seed == 0
    assert sent_back(say("unseeded")).text == "unseeded"


def test_samples_and_repeated_prompts_differ_and_a_rerun_is_the_same():
    runs = []
    for cap in (1, 64):
        with ScaffoldingLlm(pair, Puppet(), seed=0, max_parallel_requests=cap) as llm:
            runs.append(outputs(llm.generate(("A@2", "B", "A@2"))))
    assert runs[0] == runs[1]
    assert [[text[0] for text in group] for group in runs[0]] == [["A"] * 2, ["B"] * 2, ["A"] * 2]
    seeds = {int(text[2:]) for group in runs[0] for text in group}
    assert len(seeds) == 6
    assert all(0 <= seed < 2**31 for seed in seeds)


def test_repeats_count_within_a_seeded_call_and_otherwise_in_the_llms_life():
    with ScaffoldingLlm(pair, Puppet(), seed=1) as llm:
        first, second = llm.generate("A").output, llm.generate("A").output
        assert first != second
        assert llm.generate("A", seed=1).output == llm.generate("A", seed=1).output == first
        assert outputs(llm.generate(["B", "A", "A"], seed=1))[1:] == [first, second]
        assert llm.generate(Request("A", seed=1), seed=2).output == first
        assert llm.generate("A", seed=2).output != first


def test_seeds_and_keys_never_change_between_releases():
    key = request_key({"b": {2, 1}, "a": "é"}, scratch.Occurrences())
    assert (key, task_seed(0, key, (0, 1))) == ("0a4ada1e8ebbb5f601c7e943895f9bbf-0", 199155527)


def test_counts_survive_their_move_to_disk(monkeypatch):
    monkeypatch.setattr(scratch, "_IN_MEMORY", 3)
    seen, keys = scratch.Occurrences(), [bytes([n * n % 11]) for n in range(60)]
    assert [seen.add(key) for key in keys] == [keys[:i].count(key) for i, key in enumerate(keys)]


def test_a_time_out_counts_from_admission():
    worker = Puppet()
    with ScaffoldingLlm(echo, worker, timeout=0.05, max_parallel_requests=1) as llm:
        results = llm.generate(["hang", "hang"])
    assert [type(result.error) for result in results] == [TimeoutError] * 2
    assert worker.cancelled == ["hang"] * 2
    assert results[1].trace.ended - results[0].trace.started > 0.09


def test_a_budget_is_shared_lowest_path_first_and_thrown_only_at_zero():
    tasks = [say(f"{i}@{3 - i}", max_tokens=10) for i in range(4)]
    results = sent_back(ParallelProcess(tasks, return_exceptions=True), token_budget=25)
    assert [result.usage.completion_tokens for result in results[:3]] == [10, 10, 5]
    assert [result.budget_exceeded for result in results[:3]] == [False, False, True]
    assert isinstance(results[3], BudgetExceeded)


@pytest.mark.parametrize(("defaults", "reserved"), [({}, 25), ({"max_tokens": 4}, 4)])
def test_without_max_tokens_a_task_reserves_the_default_or_all(defaults, reserved):
    worker = Puppet(**defaults)
    sent_back(say("a"), worker, token_budget=25)
    assert worker.tasks[0].max_tokens == reserved


def test_failed_and_cancelled_tasks_refund_what_they_did_not_use():
    def controller(prompt):
        branches = [say("fail@1", max_tokens=10), say("hang", max_tokens=10)]
        yield ParallelProcess(branches, until=len, return_exceptions=True)
        return (yield say("rest"))

    result = run_one(controller, token_budget=25)
    assert (result.output.usage.completion_tokens, result.usage.completion_tokens) == (23, 25)


def test_a_vote_over_three_steps_with_a_budget_for_half_has_an_answer():
    def three_steps(prompt):
        for _ in range(3):
            step = yield say(prompt, max_tokens=10)
        return step

    vote = MajorityVote(three_steps, n=100, early_stop=False)
    result = run_one(vote, prompt=r"\boxed{42}", token_budget=1500)
    assert (result.output.answer, result.output.budget_exceeded) == ("42", True)
    assert len(result.output.candidates) >= 10
    assert result.usage.completion_tokens == 1500


def test_a_bare_string_counts_against_the_budget():
    def forever(prompt):
        for _ in range(100):
            yield say(prompt, max_tokens=10)

    result = run_one(forever, FunctionWorker(lambda task: "four" * 10), token_budget=30)
    assert isinstance(result.error, BudgetExceeded)
    assert (result.usage.calls, result.usage.completion_tokens) == (3, 30)


def test_a_prompt_that_holds_sets_has_one_key_under_any_hash_seed(monkeypatch):
    script = """
        import dataclasses, pydantic
        from scaffold.core.base.scratch import Occurrences
        from scaffold.core.contracts.request import request_key
        @dataclasses.dataclass(frozen=True)
        class Question:
            tags: object
        class Model(pydantic.BaseModel):
            tags: set[str]
        words = frozenset("abcdefgh")
        for prompt in (
            Question({8, 1}), Question(words), Question(words - {"a"}), Model(tags=words),
            {Question(words)}, {(1, 2): words}, Question([{"deep": {words, None}}]),
        ):
            print(request_key(prompt, Occurrences()))
    """
    runs = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        runs.append(run_script(script)[0].split())
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 7
    assert runs[0][0] == "552aa63ff2993e674a2a2604bbbfef3a-0"  # As in the first release.
