import json
from pathlib import Path

import pytest

# The fake model's replies have four tokens, so a call costs 0.5.
PRICES = ("--model", "m", "--seed", 0, "--prices", "input=100000,output=100000")


@pytest.fixture
def questions():
    rows = [{"question": f"{number} + 1", "answer": number + 1} for number in range(12)]
    Path("q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "q.jsonl"


def calls(model):
    return [(task.prompt, task.seed) for task in model.tasks]


def test_a_run_stops_at_the_limit_and_the_same_command_goes_on(command, model, questions):
    line = ("run", questions, *PRICES, "--method", "vote", "-n", 4, "-O", "early_stop=false")
    line += ("--max-cost", 9, "-o", "out.json")
    first = command(*line)
    assert (first.code, len(model.tasks)) == (1, 18)
    assert "Spent 9.00 of a limit of 9.00. The same command again" in first.err
    assert "Warning" not in first.err
    assert [row["error"] for row in json.loads(Path("out.json").read_text())] == [None] * 4

    assert command(*line).code == 1
    last = command(*line)
    assert last.code == 0
    assert len(calls(model)) == len(set(calls(model))) == 48
    assert "Cost: 24.00, for 48 input tokens (0 cached) and 192 output tokens" in last.err
    assert {row["usage"]["cost"] for row in json.loads(Path("out.json").read_text())} == {2}


def test_without_a_journal_every_row_that_was_paid_for_is_printed(command, model, questions):
    outcome = command("run", questions, *PRICES, "--max-cost", 2)
    assert (outcome.code, len(outcome.rows), len(model.tasks)) == (1, 4, 4)
    assert "same command" not in outcome.err


@pytest.mark.parametrize("seed", [("--seed", 0), ()])
def test_an_evaluation_has_one_limit_and_reports_only_whole_methods(
    command, model, questions, seed
):
    line = ("eval", questions, "--model", "m", *seed, *PRICES[4:], "-o", "out", "--json")
    line += ("--method", "sample,vote", "-n", 4, "-O", "vote.early_stop=false")
    first = command(*line, "--max-cost", 15)
    assert (first.code, len(model.tasks)) == (1, 30)
    assert [each["method"] for each in first.rows[0]["results"]] == ["greedy", "sample"]

    [report] = command(*line).rows
    assert len(model.tasks) == (60 if seed else 72)
    assert report["spent"]["cost"] == pytest.approx(len(model.tasks) / 2)
    assert [each["usage"]["cost"] for each in report["results"]] == pytest.approx([6, 6, 24])


def test_samples_that_a_vote_cancels_count_against_an_evaluations_limit(command, model, questions):
    line = ("eval", questions, *PRICES, "-o", "out", "--method", "vote", "-n", 8)
    assert command(*line, "--max-cost", 20).code == 1
    assert len(model.tasks) == 40
    outcome = command(*line)
    assert len(calls(model)) == len(set(calls(model))) == 12 * 9
    assert "Cost: 54.00" in outcome.out
    assert "48.00" in outcome.out


def test_ask_says_what_it_cost(command, model):
    assert "Cost: 0.500" in command("ask", "1 + 1", *PRICES).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--max-cost", 1), "--max-cost needs the cost of a million tokens"),
        (("--prices", "2.5,10"), "sets input, output and cached, not '2.5'"),
        (("--prices", "input=$2,output=3"), "'input=$2' needs a plain number"),
        (("--prices", "input=2"), "needs input and output"),
        (("--prices", "input=2,output=-3"), "The price of output tokens must be"),
    ],
)
def test_bad_prices_are_named_before_a_model_loads(command, model, flags, message):
    assert message in command("ask", "1 + 1", "--model", "m", *flags).mistake
    assert model.name is None


def test_reasoning_effort_reaches_the_model(command, model):
    command("ask", "1 + 1", "--model", "m", "--reasoning-effort", "low")
    assert [task.reasoning_effort for task in model.tasks] == ["low"]
