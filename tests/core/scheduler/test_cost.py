import asyncio

import pytest

from scaffold import (
    ConfigError,
    CostLimitReached,
    Generation,
    GenerationTask,
    Prices,
    RewardTask,
    ScaffoldingLlm,
    Usage,
    Worker,
)
from scaffold.controllers import MajorityVote, Sample
from scaffold.core.contracts.partial import current_partial
from scaffold.core.scheduler.cost import format_cost
from scaffold.workers import FunctionWorker

PRICES = Prices(input=2_000, output=10_000, cached=500)
USAGE = Usage(prompt_tokens=100, cached_tokens=40, completion_tokens=78, reasoning_tokens=50)
A_CALL = (60 * 2_000 + 40 * 500 + 78 * 10_000) / 1e6
PROMPTS = [f"question {number}" for number in range(30)]


class Billing(Worker):
    fingerprint = "billing"

    def __init__(self):
        self.begun, self.ended, self.most_at_once = [], 0, 0

    async def run_task(self, task):
        self.begun.append((task.prompt, task.seed))
        self.most_at_once = max(self.most_at_once, len(self.begun) - self.ended)
        await asyncio.sleep(0.001 * (len(self.begun) % 3))
        self.ended += 1
        return Generation(text="It is 4.", usage=USAGE)


def once(prompt):
    return (yield GenerationTask(prompt=prompt))


def four_votes(**sampling):
    return MajorityVote(Sample(**sampling), n=4, early_stop=False)


def test_results_show_the_cost_with_cached_and_reasoning_tokens():
    with ScaffoldingLlm(four_votes(), Billing(), prices=PRICES) as llm:
        result = llm.generate("2 + 2?")
    assert result.usage.cost == pytest.approx(4 * A_CALL)
    assert (result.usage.reasoning_tokens, result.usage.cached_tokens) == (200, 160)
    assert result.output.generation.usage.cost == pytest.approx(A_CALL)


def test_without_prices_there_is_no_cost():
    with ScaffoldingLlm(once, Billing()) as llm:
        assert "cost" not in llm.generate("2 + 2?").usage.model_dump()


def test_a_worker_that_counts_nothing_is_charged_by_the_size_of_the_text():
    with ScaffoldingLlm(once, FunctionWorker(lambda task: "x" * 40), prices=PRICES) as llm:
        assert llm.generate("y" * 400).usage.cost == pytest.approx(100 * 0.002 + 10 * 0.01)


def test_uncounted_text_counts_against_the_limit():
    worker = FunctionWorker(lambda task: "x" * 400)
    with ScaffoldingLlm(once, worker, prices=PRICES, max_cost=1.5) as llm:
        assert [result.error is None for result in llm.generate(["a", "b", "c"])] == [1, 1, 0]


def test_a_cancelled_call_is_charged_for_what_it_had_used():
    class Endless(Worker):
        async def run_task(self, task):
            partial = current_partial.get()
            partial.prompt_tokens, partial.completion_tokens = 10, 100
            await asyncio.Event().wait()

    with ScaffoldingLlm(once, Endless(), prices=PRICES, max_cost=1, timeout=0.05) as llm:
        first, second = llm.generate(["a"])[0], llm.generate(["b"])[0]
    assert first.usage.cost == pytest.approx(1.02)
    assert isinstance(second.error, CostLimitReached)


@pytest.mark.parametrize("sampling", [{}, {"max_tokens": 100}])
def test_the_limit_holds_however_many_calls_are_queued_and_a_rerun_pays_for_none_twice(
    tmp_path, sampling
):
    worker, settings = Billing(), {"prices": PRICES, "seed": 0, "journal": tmp_path / "journal"}
    with ScaffoldingLlm(four_votes(**sampling), worker, max_cost=20, **settings) as llm:
        results = llm.generate(PROMPTS)
    assert 20 <= len(worker.begun) * A_CALL < 20 + A_CALL
    assert worker.ended == len(worker.begun)
    assert worker.most_at_once > 4
    finished = len(worker.begun) // 4
    assert all(len(result.output.candidates) == 4 for result in results[:finished])
    assert all(isinstance(result.error, CostLimitReached) for result in results[finished:])

    with ScaffoldingLlm(four_votes(**sampling), worker, max_cost=1000, **settings) as llm:
        results = llm.generate(PROMPTS)
    assert len(worker.begun) == len(set(worker.begun)) == 4 * len(PROMPTS)
    assert [result.usage.cost for result in results] == pytest.approx([4 * A_CALL] * len(PROMPTS))


def test_a_replay_is_free_and_is_shown_at_the_prices_of_today(tmp_path):
    journal = tmp_path / "journal"
    with ScaffoldingLlm(once, Billing(), prices=PRICES, journal=journal) as llm:
        llm.generate("a")
    prices = Prices(input=0, output=1e6)
    with ScaffoldingLlm(once, Billing(), prices=prices, max_cost=0, journal=journal) as llm:
        old, new = llm.generate(["a", "b"])
    assert old.usage.cost == old.output.usage.cost == 78
    assert isinstance(new.error, CostLimitReached)


def test_a_controller_cannot_catch_the_limit_and_answer_anyway():
    def stubborn(prompt):
        try:
            yield GenerationTask(prompt=prompt)
        except Exception:
            return "a guess"

    with ScaffoldingLlm(stubborn, Billing(), prices=PRICES, max_cost=0) as llm:
        assert isinstance(llm.generate(["a"])[0].error, CostLimitReached)


def test_free_workers_go_on_after_the_limit_and_a_model_without_prices_is_refused():
    def checked(prompt, tag):
        yield RewardTask(prompt=prompt, response="4")
        return (yield GenerationTask(prompt=prompt, worker_tag=tag))

    workers = {"reward": FunctionWorker(lambda task: 1.0), "free": Billing(), "other": Billing()}
    prices = {"free": Prices(input=0, output=0)}
    with ScaffoldingLlm(checked, workers, prices=prices, max_cost=0) as llm:
        assert llm.generate("a", tag="free").usage.cost == 0
        with pytest.raises(ConfigError, match="'other' has no prices"):
            llm.generate("a", tag="other")
    assert not workers["other"].begun


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_cost": 1}, "max_cost needs prices"),
        ({"prices": {"input": 1, "output": 2}}, "prices is a Prices"),
        ({"prices": {"critic": PRICES}}, "no worker has that tag"),
        ({"prices": PRICES, "max_cost": float("nan")}, "max_cost must be a number"),
        ({"prices": PRICES, "max_cost": -1}, "max_cost must be a number"),
    ],
)
def test_bad_settings_are_named_and_leave_the_journal_unlocked(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        ScaffoldingLlm(once, Billing(), journal=tmp_path / "journal", **settings)
    ScaffoldingLlm(once, Billing(), journal=tmp_path / "journal").shutdown()


def test_small_amounts_keep_three_digits():
    assert [*map(format_cost, (0, 0.001234, 0.5, 1234.5))] == [
        "0.00",
        "0.00123",
        "0.500",
        "1,234.50",
    ]
