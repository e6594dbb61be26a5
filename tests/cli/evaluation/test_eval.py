import json
from pathlib import Path

import pytest

from scaffold.cli import models
from scaffold.runs.evaluation.statistics import wilson_interval
from scaffold.workers import FunctionWorker

EVAL = ("eval", "sums.jsonl", "--seed", 2)
SECRET = "Working that no model may see."


@pytest.fixture(autouse=True)
def sums():
    """In GSM8K's form. The last five answers are not the sum, so greedy gets 35 of 40."""
    rows = [
        {"question": f"{i}+1000", "answer": f"{SECRET}\n#### {1000 + i + 500 * (i >= 35):,}"}
        for i in range(40)
    ]
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_the_report_agrees_with_its_rows(fake, model):
    flags = ("--method", "sample,vote", "--method", "best-of-n", "-n", "3,9", "-o", "out")
    [report] = fake(*EVAL, *flags, "-O", "vote.early_stop=false", "--json").rows
    assert report == json.loads(Path("out/eval.json").read_text())
    lines = {(line["method"], line["n"]): line for line in report["results"]}
    names = ["greedy", "sample", "vote-3", "vote-9", "best-of-n-3", "best-of-n-9"]
    for name, line in zip(names, lines.values(), strict=True):
        rows = [json.loads(row) for row in Path(f"out/{name}.jsonl").read_text().splitlines()]
        right = [row["output_answer"] == row["expected"] for row in rows]
        assert [row["correct"] for row in rows] == right
        assert line["accuracy"] == sum(right) / 40
        assert line["tokens_per_question"] == 4 * (line["n"] or 1)
    assert lines["greedy", None]["correct"] == 35
    assert lines["sample", None]["accuracy"] < lines["vote", 9]["accuracy"]
    assert lines["best-of-n", 9]["accuracy"] < lines["best-of-n", 9]["pass_at_n"] == 35 / 40
    assert not any(task.data or SECRET in repr(task) for task in model.tasks)


def test_the_table_always_has_greedy(fake):
    header, _, greedy, vote = fake(*EVAL, "--method", "vote").out.splitlines()[:4]
    assert "pass@n" in header
    assert greedy.split() == ["greedy", "87.5%", "73.9%", "to", "94.5%", "87.5%"]
    assert vote.split()[:2] == ["vote", "8"]


def test_a_rerun_is_free_and_reports_the_same(fake, model):
    flags = ("--method", "vote", "-n", 4, "-o", "out", "--json")
    first = fake(*EVAL, *flags).rows
    model.tasks = []
    assert fake(*EVAL, *flags).rows == first
    assert "temperature was None" in fake(*EVAL, *flags, "--temperature", 0.1).mistake
    assert model.tasks == []


def test_a_method_with_a_reward_model_can_be_added_later(fake, model, monkeypatch):
    monkeypatch.setattr(models, "_load_reward", lambda *args: FunctionWorker(lambda task: 1))
    flags = ("--method", "vote", "-n", 2, "-o", "out")
    fake(*EVAL, *flags)
    model.tasks = []
    more = (*EVAL, *flags, "--method", "best-of-n", "--reward-model")
    assert fake(*more, "r").code == 0
    assert model.tasks == []  # It scores the samples of the vote.
    assert "best-of-n-2.jsonl: reward_model was 'r'" in fake(*more, "other").mistake


def test_a_method_from_a_file_does_not_change_the_others(fake, model):
    Path("mine.py").write_text(
        "from scaffold import GenerationTask\n"
        "def own(prompt):\n    return (yield GenerationTask(prompt='say mine'))\n"
    )
    methods = ("--method", "mine.py:own,best-of-n", "-n", 2, "-O", "best-of-n.scorer=judge")
    fake(*EVAL, *methods, "--limit", 1, "--system", "Be brief.")
    systems = {task.prompt: task.system for task in model.tasks}
    assert systems.pop("say mine") == systems.pop("0+1000") == "Be brief."
    assert set(systems.values()) == {None}  # The judge's.


def test_one_method_is_compared_with_itself_under_another_name(fake):
    flags = ("--method", "vote,few=vote", "-n", "4,8", "-O", "few.n=2", "-O", "early_stop=false")
    [report] = fake(*EVAL, *flags, "--limit", 1, "--json").rows
    lines = [(line["method"], line["n"], line["usage"]["calls"]) for line in report["results"]]
    assert lines == [("greedy", None, 1), ("vote", 4, 4), ("vote", 8, 8), ("few", 2, 2)]


def test_a_failure_counts_as_wrong_and_shows(fake, model):
    model.failing = {"0+1000"}
    outcome = fake(*EVAL, "--method", "greedy")
    assert outcome.code == 1
    assert outcome.out.splitlines()[2].split()[:4] == ["greedy", "(1", "failed)", "85.0%"]


@pytest.mark.parametrize(
    "row",
    [
        {"problem": "say \\boxed{0.5}", "solution": "Thus $\\boxed{\\frac{1}{2}}$.", "level": 1},
        {"problem": "say \\boxed{0.5}", "solution": "no", "answer": "\\frac12"},
        {"Question": "say It is 0", "Ground Truth": 0},
    ],
)
def test_the_right_answer_is_found_as_data_sets_store_it(fake, row):
    Path("one.json").write_text(json.dumps(row, indent=2))
    [report] = fake("eval", "one.json", "--method", "greedy", "--json").rows
    assert report["results"][0]["correct"] == 1


def test_the_plot_names_each_method_and_n(fake):
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}):
        fake(*EVAL, "-m", "$a^$", "-n", "2,4", "--limit", 5, "--plot", "plot.svg")
    picture = Path("plot.svg").read_text()
    assert all(f">{text}<" in picture for text in ("greedy", "sample", "vote", "n=4", "$a^$"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--template", "{question} {Answer}"], "would show the model 'answer'"),
        (["--answer-column", "gold"], "lacks the column 'gold'"),
        (["-n", "4,x"], "whole numbers"),
        (["--method", "sample", "-n", 4], "-n cannot be 4"),
        (["--method", "vote,voet"], "no method 'voet'"),
        (["--method", "vote,vote-8=sample"], "vote-8 is too like vote"),
        (["--method", "greedy=vote"], "greedy is too like greedy"),
        (["-o", "report.json"], "-o is a folder"),
        (["--plot", "plot.txt"], ".png"),
        (["--plot", "no/plot.png"], "no folder"),
        (["-o", "."], "eval.json exists"),
    ],
)
def test_a_mistake_shows_before_the_model_loads(fake, model, flags, cause):
    Path("eval.json").write_text("{}")
    assert cause in fake(*EVAL, *flags).mistake
    assert model.name is None


def test_a_chat_that_ends_with_its_answer_is_refused(fake):
    chat = [{"role": "user", "content": "1+1"}, {"role": "assistant", "content": "2"}]
    Path("chat.jsonl").write_text(json.dumps({"messages": chat, "answer": 2}))
    assert "ends with the answer" in fake("eval", "chat.jsonl").mistake


@pytest.mark.parametrize(
    ("successes", "trials", "interval"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611))],
)
def test_the_interval_matches_newcombe_1998(successes, trials, interval):
    assert wilson_interval(successes, trials) == pytest.approx(interval, abs=5e-5)


def test_a_unit_in_prose_counts_where_the_answer_has_one(fake, save, load):
    expected = ["5", "5 km", "5 kilometers", "5 cm"]
    save([{"question": "say So the rope is 5 km long.", "answer": each} for each in expected])
    fake("eval", "in.jsonl", "--method", "sample", "-o", "out")
    assert [row["correct"] for row in load("out/greedy.jsonl")] == [True, True, True, False]
