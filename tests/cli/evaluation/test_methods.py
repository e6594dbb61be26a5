"""The methods that take other methods and other models, as a command line gives them."""

import pytest

EVAL = ("eval", "in.jsonl", "--seed", 3, "--json")


@pytest.fixture(autouse=True)
def _sums(save):
    save([{"question": f"{i}+10", "answer": i + 10} for i in range(5)])


def lines(outcome):
    return [(line["method"], line["n"]) for line in outcome.rows[0]["results"][1:]]


def test_a_sweep_draws_each_plain_sample_once(fake, model):
    names = ["vote", "lead-vote", "select", "aggregate", "cascade"]
    outcome = fake(*EVAL, "--method", ",".join(names), "-n", "2,4", "-O", "aggregate.rounds=2")
    assert lines(outcome) == [(name, n) for name in names for n in (2, 4)]
    plain = [
        task for task in model.tasks if "Solution" not in task.prompt and task.temperature != 0
    ]
    assert len(plain) == len({task.seed for task in plain})
    assert 5 * 4 < len(plain) <= 5 * 6  # A cascade's fallback goes on from its first two.


def test_a_cascade_whose_fallback_has_its_own_width_or_none_runs_once(fake):
    specs = "vote,a=cascade,b=cascade"
    options = ("-O", "a.fallback=vote", "-O", "a.fallback.n=8", "-O", "b.fallback=sample")
    outcome = fake(*EVAL, "--method", specs, "-n", "2,3", *options)
    assert lines(outcome) == [("vote", 2), ("vote", 3), ("a", 8), ("b", None)]


def test_a_list_of_tags_makes_a_mixture(command, tmp_path):
    (tmp_path / "agents.py").write_text(
        "from scaffold.workers import FunctionWorker\n"
        "one = FunctionWorker(lambda task: f'one read {task.prompt.count(\"two read\")}')\n"
        "two = FunctionWorker(lambda task: f'two read {task.prompt.count(\"one read\")}')\n"
    )
    models = ("-m", "agents.py:one", "--worker", "other=agents.py:two")
    options = ("-O", 'inner.worker_tag=["generation", "other"]', "-O", "rounds=2")
    [row] = command("ask", "q", *models, "--method", "aggregate", "-n", 2, *options, "--json").rows
    assert [each["text"] for each in row["candidates"]] == ["one read 1", "two read 1"]


@pytest.mark.parametrize("methods", ["vote,aggregate", "aggregate,sample,vote"])
def test_an_option_that_only_one_method_takes_is_shown_with_its_name(fake, methods):
    outcome = fake(*EVAL, "--method", methods, "-O", "k=1", "-O", "rounds=2")
    assert outcome.mistake.endswith("To give it to aggregate alone, write -O aggregate.k=1.")
    assert "alone" not in fake(*EVAL, "--method", methods, "-O", "colour=red").mistake


def test_the_table_of_pass_at_k_has_no_gap_below_a_methods_width(fake):
    outcome = fake(*EVAL[:-1], "--method", "vote", "-n", "3,5")
    header, _, three, five = outcome.out[outcome.out.index("pass@1") :].splitlines()[:4]
    assert header.split() == [f"pass@{k}" for k in range(1, 6)]
    assert (three.count("%"), five.count("%")) == (3, 5)
