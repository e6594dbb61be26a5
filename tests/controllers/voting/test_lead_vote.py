"""LeadVote's rule, on scripted lengths."""

import random
from collections import Counter

import pytest

from scaffold import BudgetExceeded, Generation, ScaffoldingLlm, Usage, WorkerError
from scaffold.controllers import LeadVote
from scaffold.testing import run_scripted
from scaffold.workers import FunctionWorker


def said(answer, tokens=100):
    return Generation(text=answer, usage=Usage(completion_tokens=tokens))


def waves_of(method, replies):
    waves, replies = [], iter(replies)

    def model(tasks):
        waves.append(len(tasks))
        return [next(replies) for _ in tasks]

    with ScaffoldingLlm(method, FunctionWorker(model, batch_size=40)) as llm:
        return llm.generate("q").output, waves


@pytest.mark.parametrize(
    ("answers", "waves"), [("111", [3]), ("12111", [3, 2]), ("1?11", [3, 1]), ("123111", [3, 3])]
)
def test_each_wave_is_the_fewest_samples_that_could_end_the_vote(answers, waves):
    assert waves_of(LeadVote(), map(said, answers))[1] == waves


def test_the_bar_falls_so_that_a_split_vote_ends():
    output = run_scripted(LeadVote(), "q", map(said, "12" * 16)).output
    assert (output.answer, len(output.candidates)) == ("1", 23)
    assert len(run_scripted(LeadVote(max_n=7), "q", ["?"] * 9).tasks) == 7


def test_a_bar_that_is_just_reached_ends_the_vote():
    """In floats, 3 * (1 - 2 / 3) is a little more than 1."""
    assert len(run_scripted(LeadVote(lead=3, max_n=3), "q", [said("1"), said("?")]).tasks) == 2


def test_shorter_samples_weigh_more_up_to_a_clip():
    def vote(*samples):
        return run_scripted(LeadVote(lead=99, max_n=len(samples)), "q", samples).output

    output = vote(said("1", 100), said("1", 200), said("2", 50))
    assert (output.answer, output.confidence) == ("2", 2 / 3.5)
    output = vote(said("2", 1), said("1", 100), said("1", 100), said("1", 9000))
    assert (output.answer, output.confidence) == ("1", 2.5 / 4.5)
    assert vote(said("2", 0), said("1", 0)).answer == "2"


def test_it_follows_the_rule_on_random_samples():
    def by_hand(samples, lead=3, max_n=32):
        n, gap, totals = 0, 0, Counter()
        while (short := lead * (1 - n / max_n) - gap) > 1e-9:
            n = min(max_n, n + int(-(-(short - 1e-9) // (1 + lead / max_n))))
            answered = [(a, max(1, k)) for a, k in samples[:n] if a != "?"]
            lengths = sorted(k for _, k in answered)
            weights = [min(2, max(0.5, lengths[(len(lengths) - 1) // 2] / k)) for _, k in answered]
            totals = Counter()
            for (answer, _), weight in zip(answered, weights, strict=True):
                totals[answer] += weight * len(weights) / sum(weights)
            first, second, *_ = [*sorted(totals.values(), reverse=True), 0, 0]
            gap = first - second
        return n, totals.most_common(1)[0][0]

    rng = random.Random(0)
    for _ in range(60):
        samples = [(a, rng.randrange(400)) for a in rng.choices("123?", [5, 4, 1, 1], k=32)]
        run = run_scripted(LeadVote(), "q", [said(*each) for each in samples])
        assert (len(run.tasks), run.output.answer) == by_hand(samples)


def test_a_failure_counts_towards_n_and_a_spent_budget_ends_the_vote():
    output = run_scripted(LeadVote(), "q", [WorkerError("down"), *map(said, "111")]).output
    assert (len(output.candidates), output.failed) == (3, 1)
    output = run_scripted(LeadVote(), "q", [said("1"), BudgetExceeded(), BudgetExceeded()]).output
    assert (output.answer, output.budget_exceeded, output.failed) == ("1", True, 0)
