"""Cascade, on scripted samples."""

import pytest

from scaffold import BudgetExceeded, Generation, ToolCall, WorkerError
from scaffold.controllers import Cascade, MajorityVote, Sample
from scaffold.testing import run_scripted

DOWN = WorkerError("down")


def cascade(small, big, **options):
    vote = MajorityVote(Sample(worker_tag="small"), n=len(small), early_stop=False)
    method = Cascade(vote, Sample(worker_tag="big"), **options)
    return run_scripted(method, "q", {"small": small, "big": big}).output


def test_an_answer_that_reaches_the_bar_is_kept():
    assert cascade(["1", "1"], []).answer == "1"
    assert cascade(list("1121"), [], confidence=0.75).confidence == 0.75


@pytest.mark.parametrize("small", [["1", "2"], ["?", "?"]])
def test_any_other_goes_to_the_fallback(small):
    output = cascade(small, ["3"])
    assert (output.answer, output.confidence) == ("3", None)
    assert [each.text for each in output.candidates] == [*small, "3"]


@pytest.mark.parametrize("other", ["?", DOWN, Generation(text="So 1", finish_reason="length")])
def test_a_lone_answer_is_not_agreement(other):
    assert cascade(["1", other], ["3"]).answer == "3"
    assert cascade([other, "1"], [], confidence=0.5).answer == "1"
    assert cascade(["1", other, "1"], []).answer == "1"


def test_a_tool_call_needs_a_second_sample_too():
    call = Generation(text="", tool_calls=[ToolCall(name="go", arguments={})])
    assert cascade([call, DOWN], ["3"]).answer == "3"
    assert cascade([call, call], []).generation == call


def test_a_stage_that_fails_costs_only_itself():
    assert cascade([DOWN, DOWN], ["3"]).answer == "3"
    output = cascade(["1", "2", DOWN], [DOWN])
    assert (output.answer, output.confidence, output.failed) == ("1", 0.5, 2)
    with pytest.raises(KeyError):
        cascade([KeyError("first")], [DOWN])


def test_the_first_answer_stands_if_the_fallback_reaches_none():
    output = cascade(["1", "2"], [BudgetExceeded()])
    assert (output.answer, output.budget_exceeded, output.failed) == ("1", True, 0)
    output = cascade(["1", "2"], [Generation(text="Well, 3", finish_reason="length")])
    assert (output.answer, output.cut_short) == ("1", 1)
    stated = Generation(text=r"\boxed{3}, as", finish_reason="length")
    assert cascade(["1", "2"], [stated]).answer == "3"


def test_cascades_nest():
    vote = MajorityVote(n=2)
    run = run_scripted(Cascade(vote, Cascade(vote, Sample())), "q", list("12334"), top_k=5)
    assert (run.output.answer, run.unused) == ("3", ["4"])
    assert {task.top_k for task in run.tasks} == {5}
