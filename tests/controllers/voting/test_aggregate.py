"""Aggregate, on scripted samples."""

import itertools
import re

from scaffold import BudgetExceeded, Generation, WorkerError
from scaffold.controllers import Aggregate, Sample
from scaffold.testing import run_scripted

CUT = Generation(text="First we", finish_reason="length")


def parents(task):
    return re.findall(r"Solution \d+:\n(.*)", task.messages[-1]["content"])


def test_each_candidate_comes_from_k_distinct_ones_of_the_round_before():
    def run():
        numbers = map(str, itertools.count())
        return run_scripted(Aggregate(n=6, k=3, rounds=3), "q", lambda task: next(numbers)).tasks

    tasks = run()
    assert [task.prompt for task in tasks[:6]] == ["q"] * 6
    assert (len(tasks), tasks) == (18, run())
    for index, task in enumerate(tasks[6:], 6):
        assert [int(each) // 6 for each in set(parents(task))] == [index // 6 - 1] * 3
    assert len({frozenset(parents(task)) for task in tasks[6:12]}) > 2


def test_only_the_last_round_votes():
    output = run_scripted(Aggregate(n=3, rounds=2), "q", list("111233")).output
    assert (output.answer, output.confidence) == ("3", 2 / 3)
    assert [each.answer for each in output.candidates] == list("233")
    assert run_scripted(Aggregate(n=3, rounds=1), "q", list("122")).output.answer == "2"


def test_a_failed_sample_costs_only_itself_and_a_lost_round_too():
    down = WorkerError("down")
    run = run_scripted(Aggregate(n=2, rounds=4), "q", ["1", down, down, "2", down, down, CUT, CUT])
    assert [parents(task) for task in run.tasks[2::2]] == [["1"], ["2"], ["2"]]
    assert (run.output.answer, run.output.failed) == ("2", 4)


def test_old_candidates_fill_in_when_the_budget_ends():
    cut = CUT.model_copy(update={"budget_exceeded": True})
    output = run_scripted(Aggregate(n=3), "q", [*"122", "3", cut, BudgetExceeded()]).output
    assert [each.answer for each in output.candidates] == list("322")
    assert (output.answer, output.budget_exceeded, output.failed) == ("2", True, 0)


def test_several_models_take_turns():
    mixture = Aggregate([Sample(worker_tag="a"), Sample(worker_tag="b")], n=2, k=2, rounds=2)
    run = run_scripted(mixture, "q", {"a": ["1", "3"], "b": ["2", "3"]})
    assert [task.worker_tag for task in run.tasks] == list("abab")
    assert [sorted(parents(task)) for task in run.tasks[2:]] == [["1", "2"]] * 2


def test_a_chat_keeps_its_turns_and_its_images():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [image, {"type": "text", "text": "What?"}]},
    ]
    method = Aggregate(n=1, rounds=2, template="{prompt} {candidates}")
    asked = {"role": "user", "content": [image, {"type": "text", "text": "What? Solution 0:\n1"}]}
    assert run_scripted(method, chat, ["1", "2"]).tasks[1].prompt == [chat[0], asked]
    chat += [{"role": "assistant", "content": None}, {"role": "tool", "content": "A cat."}]
    assert run_scripted(method, chat, ["1", "2"]).tasks[1].prompt == [*chat, asked]
