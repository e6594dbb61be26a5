"""With a seed, the methods share their samples."""

import itertools
import shutil
from pathlib import Path

import pytest

SWEEP = ("eval", "in.jsonl", "--seed", 3, "--json", "-n", "4,8,16")


@pytest.fixture(autouse=True)
def _sums(save):
    save([{"question": f"{i}+10", "answer": i + 10} for i in range(10)])


def figures(report):
    return {(line["method"], line["n"]): line | {"seconds": 0} for line in report["results"]}


def test_a_sweep_pays_once_whatever_the_order_and_the_timing(fake, model, monkeypatch):
    [report] = fake(*SWEEP, "--method", "sample,vote,adaptive-vote").rows
    assert len(model.tasks) == len({task.seed for task in model.tasks}) == 170
    assert report["spent"]["calls"] == 170
    assert figures(report)["vote", 8]["usage"]["calls"] == 80

    monkeypatch.setenv("DELAY", "0.002")
    model.tasks = []
    [backwards] = fake(*SWEEP, "--method", "adaptive-vote,vote,sample").rows
    assert (figures(backwards), len(model.tasks)) == (figures(report), 170)
    [alone] = fake(*SWEEP[:-1], 8, "--method", "vote").rows
    assert figures(alone)["vote", 8] == figures(report)["vote", 8]


def test_an_interrupted_evaluation_pays_for_nothing_twice(fake, model):
    Path("grade.py").write_text(
        "import itertools\ncalls = itertools.count()\n"
        "def check(output, row):\n"
        "    if next(calls) == 12:\n        raise KeyboardInterrupt\n"
        "    return output.answer == str(row['answer'])\n"
    )
    flags = (*SWEEP, "--limit", 3, "-o", "out", "--grader", "grade.py:check", "--method")
    assert fake(*flags, "vote,adaptive-vote").code == 130
    with open("out/samples.pool", "a") as pool:
        pool.write('["torn", {"res')
    [report] = fake(*flags, "adaptive-vote,sample,vote").rows
    assert len(model.tasks) == report["spent"]["calls"] == 3 * 17


def test_pass_at_k_agrees_with_every_subset_of_the_kept_samples(fake, load):
    flags = ("--method", "vote", "-o", "out", "--keep-samples")
    [report] = fake(*SWEEP[:-1], 6, *flags).rows
    samples = load("out/vote-6.samples.jsonl")
    assert all(each["correct"] == (each["answer"] == str(each["row"] + 9)) for each in samples)
    grades = [[each["correct"] for each in samples if each["row"] == row] for row in range(1, 11)]
    assert list(report["results"][1]["pass_at_k"]) == list("123456")
    for k, estimate in report["results"][1]["pass_at_k"].items():
        passes = [any(some) for row in grades for some in itertools.combinations(row, int(k))]
        assert estimate == pytest.approx(sum(passes) / len(passes))


def test_a_stored_evaluation_is_regraded_for_free(fake, model):
    fixtures = Path(__file__).parents[1] / "fixtures"
    shutil.copytree(fixtures / "eval-1", "eval")
    shutil.copy(fixtures / "run-1" / "in.csv", ".")
    Path("grade.py").write_text("def yes(output, row):\n    return 'gives' in output.text\n")
    flags = ("--limit", 1, "--method", "sample", "-o", "eval", "--seed", 1, "--max-tokens", 8)
    [report] = fake("eval", "in.csv", *flags, "--grader", "grade.py:yes", "--json").rows
    assert [line["correct"] for line in report["results"]] == [1, 1]
    assert model.tasks == []


def test_a_stored_adaptive_vote_keeps_its_samples_though_they_read_otherwise_today(command):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "adaptive-1", ".", dirs_exist_ok=True)
    flags = ("-m", "replies.py:model", "--seed", 1, "--method", "adaptive-vote", "-n", 8)
    first, again = (command("eval", "in.jsonl", *flags, "-o", "out", "--json") for _ in range(2))
    assert (first.code, first.rows) == (0, again.rows)
    assert not Path("calls.txt").exists()
