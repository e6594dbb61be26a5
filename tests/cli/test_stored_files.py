"""Files that the first release wrote. Every later one must open them, so never write them anew."""

import json
import shutil
from pathlib import Path

import pytest

from scaffold.runs.evaluation.report import Report
from tests.cli.stored_runs import holds

FIXTURES = Path(__file__).parent / "fixtures"
FLAGS = ("--seed", 1, "--max-tokens", 8)


@pytest.fixture(autouse=True)
def _copies():
    shutil.copytree(FIXTURES / "run-1", ".", dirs_exist_ok=True)


@pytest.mark.parametrize("output", ["out.jsonl", "out.json", "out.csv", "out.tsv"])
def test_a_finished_run_resumes_to_the_same_bytes(fake, command, model, output):
    assert fake("run", "in.csv", "-o", output, *FLAGS).code == 0
    assert model.tasks == []
    for name in (output, f"{output}.run.json"):
        assert Path(name).read_bytes() == (FIXTURES / "run-1" / name).read_bytes()
    assert command("view", output, "-o", "page.html").code == 0
    assert "The café opens at 9" in Path("page.html").read_text()


@pytest.mark.parametrize("output", ["out.jsonl", "out.json", "out.csv", "out.tsv"])
def test_its_rows_are_an_input_again(fake, output):
    rows = fake("run", output, "--template", "say {id}: {text}").rows
    texts = [row["output_text"] for row in rows]
    assert texts == ["007: Call 1673224529 gives 6", "NA: The café opens at 9"]


def test_a_killed_run_pays_only_for_the_call_that_was_under_way(fake, model):
    assert fake("run", "in.csv", "-o", "killed.jsonl", *FLAGS).code == 0
    assert [task.prompt for task in model.tasks] == ["say The café opens at 9"]
    assert Path("killed.jsonl").read_bytes() == Path("out.jsonl").read_bytes()


def test_an_evaluation_resumes_to_the_same_report(fake, model):
    shutil.copytree(FIXTURES / "eval-1", "eval")
    flags = ("--limit", 1, "--method", "sample", "-o", "eval")
    assert fake("eval", "in.csv", *flags, *FLAGS).code == 0
    assert model.tasks == []
    for stored in (FIXTURES / "eval-1").iterdir():
        now = Path("eval", stored.name)
        if stored.suffix == ".journal":
            assert now.read_bytes() == stored.read_bytes()
        else:
            then = json.loads(stored.read_text())
            then.pop("output_sha256", None)  # The rows have gained columns.
            assert holds(json.loads(now.read_text()), then), stored.name


def test_a_report_keeps_every_field():
    stored = json.loads((FIXTURES / "eval-1.json").read_text())
    assert Report.model_validate(stored).model_dump(mode="json", exclude_unset=True) == stored
