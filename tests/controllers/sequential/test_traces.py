"""The methods that watch, cut, prolong or revise a trace, on scripted results."""

import pytest

from scaffold import BudgetExceeded, ConfigError, Generation, Token, WorkerError
from scaffold.controllers import (
    BestOfN,
    BudgetForcing,
    DeepConf,
    Dynasor,
    MajorityVote,
    Sample,
    SelfRefine,
)
from scaffold.testing import run_scripted


def trace(answer, *confidences):
    """A trace that opens with its answer, and whose tokens have these confidences."""
    return [
        Token(
            text="." if index else answer,
            top_logprobs=[Token(text="", logprob=side - mean) for side in (-1, 1)],
        )
        for index, mean in enumerate(confidences)
    ]


def test_deepconf_cuts_below_the_warm_up_percentile_and_weighs_the_rest():
    script = [
        trace("1", 9, 2, 2, 9),  # The lowest windows are 2, 4, 6 and 8, so the median is 5.
        trace("1", 4, 4),
        trace("2", 6),
        trace("3", 8, 8, 8),
        trace("1", 9, 7, 2, 9, 9),  # Cut at its third token.
        trace("2", 1, 9, 9),  # One low token is not a full window.
        trace("1", 3),  # Too short to be cut, and too low to vote.
    ]
    run = run_scripted(DeepConf(n=7, warmup=4, keep=50, window_tokens=2), "q", script)
    traces = run.output.candidates
    assert [each.score for each in traces] == [2, 4, 6, 8, 4.5, 5, 3]
    assert [each.answer for each in traces] == [None, None, "2", "3", None, "2", None]
    assert (traces[4].text, traces[4].generation.finish_reason) == ("1..", "stop_when")
    assert (run.output.answer, run.output.confidence) == ("2", 11 / 19)
    assert {task.logprobs for task in run.tasks} == {20}


@pytest.mark.parametrize(("keep", "voters"), [(10, 2), (90, 14)])
def test_deepconf_keeps_the_top_of_sixteen(keep, voters):
    script = [trace("1", confidence) for confidence in range(2, 18)]
    output = run_scripted(DeepConf(keep=keep), "q", script).output
    assert sum(each.answer is not None for each in output.candidates) == voters


def test_deepconf_stops_at_consensus():
    script = [trace("1", 2), *[trace("2", 2)] * 30]
    assert len(run_scripted(DeepConf(warmup=2), "q", script).tasks) == 20


def test_two_traces_against_fourteen_do_not_end_deepconf():
    warm = [*[trace("2", 2)] * 14, trace("1", 3), trace("1", 3)]
    assert run_scripted(DeepConf(), "q", [*warm, *[trace("2", 4)] * 240]).output.answer == "2"


def test_deepconf_needs_top_log_probabilities():
    with pytest.raises(ConfigError, match="top log-probabilities"):
        run_scripted(DeepConf(n=1), "q", ["plain"])


def dynasor(probes, method=None, **kwargs):
    replies = iter(probes)

    def model(task):
        return next(replies) if (task.prefix or "").endswith(r"\boxed{") else " hm" * 99

    return run_scripted(method or Dynasor(chunk_tokens=4), "q", model, **kwargs)


@pytest.mark.parametrize(
    "probes",
    [
        ["7}", "7.0}", r"\frac{14}{2}} \]"],
        ["6}", "7}", "7}", "7} Note that butter is nothing"],
        ["7}", "7}", "7} But wait", "7}", "7}", "7}"],
        ["}", "}", "}", "7", WorkerError("down"), "7}", "7}", "7}"],
    ],
    ids=["same", "changed", "hesitated", "empty"],
)
def test_dynasor_stops_when_three_sure_probes_agree(probes):
    output = dynasor(probes).output
    assert output.answer in ("7", r"\frac{14}{2}")
    assert (
        output.text
        == " ".join(["hm"] * 4 * len(probes)) + f"\n\nFinal answer: \\boxed{{{output.answer}}}"
    )
    assert output.cut_short == 0


def test_each_probe_is_noted():
    notes = dynasor(["7} But wait", "7}"], Dynasor(chunk_tokens=4, agree=1)).notes
    assert [facts for _, facts in notes] == [
        {"tokens": 4, "answer": None, "hesitated": True, "settled": False},
        {"tokens": 8, "answer": "7", "hesitated": False, "settled": True},
    ]


def test_a_probe_shares_the_context_but_not_the_sampling():
    method = Dynasor(Sample(system="Be brief.", worker_tag="big"), chunk_tokens=4)
    run = dynasor(["5}", "6}"], method, max_tokens=10, temperature=1.5, top_k=3, data=1)
    chunks, probe = run.tasks[::2], run.tasks[1]
    assert [(task.max_tokens, task.temperature) for task in chunks] == [
        (4, 1.5),
        (4, 1.5),
        (2, 1.5),
    ]
    assert (probe.max_tokens, probe.temperature, probe.top_k) == (20, 0.6, None)
    assert (probe.system, probe.worker_tag, probe.data) == ("Be brief.", "big", 1)
    assert probe.prefix.startswith(" hm" * 4 + "... Oh")
    assert (run.output.answer, run.output.cut_short) == ("6", 1)


def test_a_trace_that_ends_by_itself_gives_its_own_answer():
    script = ["<think>a b c", "5}", "</think>So 6"]
    output = run_scripted(Dynasor(chunk_tokens=2), "q", script).output
    assert (output.text, output.answer, output.generation.reasoning) == ("So 6", "6", "a b")


@pytest.mark.parametrize(
    "thought", ["<think>a b", "<think>a b</think>", "<|channel|>analysis<|message|>a b"]
)
def test_a_thought_that_has_settled_is_a_whole_sample(thought):
    script = [f"{thought} c", "5}", " d e f"]
    output = run_scripted(Dynasor(chunk_tokens=2, agree=1), "q", script).output
    assert (output.answer, output.cut_short, output.generation.reasoning) == ("5", 0, "a b")
    assert output.generation.text == output.text == r"Final answer: \boxed{5}"


def test_a_vote_over_dynasor_runs():
    method = MajorityVote(Dynasor(chunk_tokens=4, agree=1), n=3)
    assert dynasor(["1}", "2}", "2}"], method).output.answer == "2"


def test_at_the_cap_the_thought_is_closed_and_the_answer_asked_for():
    run = run_scripted(BudgetForcing(max_thinking_tokens=3), "q", ["<think>a b c d e", " 42"])
    assert run.tasks[1].prefix == "<think>a b c\n</think>\n\nFinal Answer:"
    assert (run.output.text, run.output.answer, run.output.cut_short) == (
        "Final Answer: 42",
        "42",
        0,
    )


def test_below_the_floor_the_end_mark_gives_way_to_wait():
    script = ["<think>a\n</think>1", ", b</think>2", ", c d e</think>3", "So 4"]
    run = run_scripted(BudgetForcing(min_thinking_tokens=8, max_thinking_tokens=20), "q", script)
    assert [task.prefix for task in run.tasks[1:]] == [
        "<think>a\nWait",
        "<think>a\nWait, b Wait",
        "<think>a\nWait, b Wait, c d e\n</think>\n\n",
    ]
    assert (run.output.text, run.output.generation.reasoning) == ("So 4", "a\nWait, b Wait, c d e")


def test_a_worker_that_runs_past_the_models_own_mark_is_taken_back_to_it():
    script = ["<seed:think>a</seed:think>1", ", b</seed:think>So 4"]
    run = run_scripted(BudgetForcing(min_thinking_tokens=99, max_waits=1), "q", script)
    assert run.tasks[1].prefix == "<seed:think>a Wait"
    assert (run.output.text, run.output.generation.reasoning) == ("So 4", "a Wait, b")
    [(title, facts)] = run.notes
    assert (title, facts["waits"], facts["ended_by"]) == ("Thinking", 1, "the model")


def test_a_thought_that_the_template_opened():
    thought = Generation(text="", reasoning="a", raw_text="a\n")
    output = run_scripted(BudgetForcing(), "q", [thought, "So 4"]).output
    assert (output.text, output.generation.reasoning) == ("So 4", "a")


def test_a_model_without_thoughts():
    assert run_scripted(BudgetForcing(), "q", ["So 4"]).output.text == "So 4"
    run = run_scripted(
        BudgetForcing(min_thinking_tokens=99, max_waits=1), "q", ["So 4.", ", it is 5."]
    )
    assert run.output.text == "So 4. Wait, it is 5."
    run = run_scripted(BudgetForcing(), "q", ["a b c d e f g h i", " 5"], max_tokens=8)
    assert [task.max_tokens for task in run.tasks] == [6, 2]
    assert run.output.text == "a b c d e f\n\nFinal Answer: 5"


@pytest.mark.parametrize(("thought", "answer"), [("The answer is 4", "4"), ("Perhaps 4", None)])
def test_out_of_tokens_the_thought_gives_the_answer_that_it_stated(thought, answer):
    output = run_scripted(BudgetForcing(), "q", [f"<think>{thought}", BudgetExceeded()]).output
    assert (output.answer, output.budget_exceeded) == (answer, True)


def test_self_refine_revises_with_its_history_until_the_critique_finds_nothing():
    script = ["1", "No issues with style, but add one.", "2", "Add one more.", "3", "No issues."]
    run = run_scripted(SelfRefine(Sample(worker_tag="big")), "q", script, max_tokens=5)
    critique, last = run.tasks[1], run.tasks[4].prompt
    assert [each.text for each in run.output.candidates] == ["1", "2", "3"]
    assert run.output.text == "3"
    assert (critique.max_tokens, critique.worker_tag) == (512, "big")
    assert [turn["content"] for turn in (last[0], last[1], last[3])] == ["q", "1", "2"]
    assert "Add one more." in last[4]["content"]


def test_self_refine_returns_the_best_draft_or_the_one_that_passes():
    method = SelfRefine(max_rounds=2, scorer=lambda t: float(t.response), critique=lambda t: None)
    assert run_scripted(method, "q", ["0.2", "0.7", "0.4"]).output.text == "0.7"
    assert run_scripted(method, "q", ["0.2", "1", "9"]).unused == ["9"]


def test_the_score_of_an_inner_method_is_no_pass():
    method = SelfRefine(BestOfN(n=1), max_rounds=1)
    assert run_scripted(method, "q", ["1", 5, "Bad.", "2", 5]).output.text == "2"


def test_a_function_can_give_the_feedback():
    method = SelfRefine(
        critique=lambda t: None if t.response == t.data else "Wrong.", revise="{feedback}"
    )
    run = run_scripted(method, "q", ["1", "2"], data="2")
    assert (run.output.text, run.tasks[1].prompt[-1]["content"]) == ("2", "Wrong.")
    with pytest.raises(ConfigError, match="as scorer"):
        run_scripted(SelfRefine(critique=lambda task: False), "q", ["1"])


def test_a_failed_revision_leaves_the_draft():
    output = run_scripted(SelfRefine(), "q", ["1", "Bad.", ConfigError("too long")]).output
    assert (output.text, output.failed) == ("1", 1)
    with pytest.raises(WorkerError, match="down"):
        run_scripted(SelfRefine(), "q", [WorkerError("down")])
