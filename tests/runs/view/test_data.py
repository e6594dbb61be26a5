"""Which runs and requests a page holds, and what it must not hold. These need no browser."""

import json
import re

import pytest

from scaffold import Generation, Request, ScaffoldingLlm, ToolCall
from scaffold.cli.main import main
from scaffold.controllers import MajorityVote, Sample, ToolUse
from scaffold.runs.view.page import write_page
from tests.core.helpers import run_one
from tests.runs.view.pupil import PUPIL, Pupil, Reciter


@pytest.fixture
def html_of(tmp_path):
    def html_of(source):
        write_page(source, tmp_path / "page.html")
        return (tmp_path / "page.html").read_text()

    return html_of


@pytest.fixture
def data_of(html_of):
    return lambda source: json.loads(re.search(r'"data-page".*?>(.*)</script>', html_of(source))[1])


def listed(data, name):
    return [[request.get(name) for request in run["requests"]] for run in data["runs"]]


def run_file(folder, questions, name, *flags):
    source = folder / "in.jsonl"
    source.write_text("".join(json.dumps({"question": each}) + "\n" for each in questions))
    return main(["run", str(source), "--model", PUPIL, *flags, "-o", str(folder / name)])


def test_runs_that_differ_only_in_temperature_are_told_apart(journal, data_of):
    with ScaffoldingLlm(Sample(), Pupil(), seed=0, journal=journal) as llm:
        llm.generate(["a", "b"], temperature=0.5)
        llm.generate(["c"], temperature=0.9)
        llm.generate(["d"])
    data = data_of(journal)
    assert listed(data, "question") == [["a", "b"], ["c"], ["d"]]
    assert [run["settings"].get("temperature") for run in data["runs"]] == [0.5, 0.9, None]


def test_a_temperature_for_each_request_makes_no_runs(journal, data_of):
    with ScaffoldingLlm(Sample(), Pupil(), journal=journal) as llm:
        llm.generate([Request(str(n), temperature=n / 10) for n in range(10)])
    assert len(data_of(journal)["runs"]) == 1


def test_a_request_whose_lost_samples_were_drawn_again_appears_once(journal, data_of):
    def vote(*replies, n=3):
        method = MajorityVote(n=n, early_stop=False)
        run_one(method, Reciter(*replies), journal=journal, seed=0)
        data = data_of(journal)
        return listed(data, "failed"), listed(data, "answer")

    lost = OSError("lost")
    assert vote("5", lost, lost) == ([[2]], [["5"]])
    assert vote("6", lost) == ([[1]], [["5"]])
    assert vote("6", "7", n=4) == ([[1], [0]], [["5"], ["6"]])  # Another method is no retry.


def test_a_retry_that_went_worse_leaves_the_answer_in_place(journal, data_of):
    def method(prompt):
        try:
            yield from Sample()(prompt)
        except OSError:
            return "a guess"
        raise ValueError("worse")

    for reply in (OSError("lost"), "5"):
        with ScaffoldingLlm(method, Reciter(reply), seed=0, journal=journal) as llm:
            list(llm.generate_iter(["q"]))
    assert listed(data_of(journal), "gist") == [["a guess"]]


def test_a_run_that_the_cost_limit_stopped_has_no_failures(tmp_path, data_of):
    questions = [f"{n} + {n}" for n in range(6)]
    flags = ["--seed", "0", "--prices", "input=1000,output=1000"]
    run_file(tmp_path, questions, "out.jsonl", *flags, "--max-cost", "0.05")
    [statuses] = listed(data_of(tmp_path / "out.jsonl"), "status")
    assert set(statuses) == {"done", "unfinished"}
    assert run_file(tmp_path, questions, "out.jsonl", *flags) == 0
    data = data_of(tmp_path / "out.jsonl")
    assert (listed(data, "question"), listed(data, "status")) == ([questions], [["done"] * 6])


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_a_row_that_its_table_guards_against_formulas_finds_its_request(tmp_path, data_of, name):
    questions = ["Add:\n- 1 (one)\n- 2", "x; -f(1), +g(2)", "'", "['+', '-']", "'-5' + 1", "1", "1"]
    assert run_file(tmp_path, questions, name, "--seed", "0") == 0
    data = data_of(tmp_path / name)
    assert listed(data, "question") == [questions]
    assert listed(data, "trace") == [list(range(7))]
    assert listed(data, "text") == [[None] * 7]  # No row has another text than its request's.
    assert listed(data, "cells")[0][0] == [questions[0]]


def test_a_row_shows_its_own_text_where_the_journal_has_another(tmp_path, data_of):
    run_file(tmp_path, ["1 + 2"], "out.jsonl")
    row = json.loads((tmp_path / "out.jsonl").read_text())
    (tmp_path / "out.jsonl").write_text(json.dumps(row | {"text": "An earlier answer."}) + "\n")
    assert listed(data_of(tmp_path / "out.jsonl"), "text") == [["An earlier answer."]]


def test_a_baseline_that_was_sampled_is_not_called_greedy(evaluation, tmp_path, data_of):
    report = json.loads((evaluation / "eval.json").read_text())
    report["results"][0]["left_out"] = ["temperature"]
    (tmp_path / "eval.json").write_text(json.dumps(report))
    line = data_of(tmp_path)["report"]["results"][0]
    assert (line["name"], line["file"]) == ("greedy (sampled)", "greedy.jsonl")


def test_a_page_holds_neither_a_secret_nor_its_hash(tmp_path, html_of):
    run_file(tmp_path, ["1 + 2"], "out.jsonl")
    manifest = json.loads((path := tmp_path / "out.jsonl.run.json").read_text())
    secrets = {"base_url": "http://me:s3cret@localhost", "extra_body": {"key": "s3cret"}}
    manifest["settings"]["model_options"] = secrets | {"api_key": "sha256:" + "0" * 64}
    path.write_text(json.dumps(manifest))
    page = html_of(tmp_path / "out.jsonl")
    assert page.count("(hidden)") == 3
    assert not re.search("s3cret|sha256:", page)


def test_a_page_holds_no_provider_fields(journal, html_of):
    def today() -> str:
        """The day of the week."""
        return "Monday"

    signed = {"provider_fields": {"extra_content": "s1gnature"}}
    call = Generation(
        text="", tool_calls=[ToolCall(name="today", arguments={}, **signed)], **signed
    )
    result = run_one(ToolUse(tools=[today]), Reciter(call, "Monday."), journal=journal)
    for page in (html_of(journal), result._repr_html_()):
        assert "Monday" in page
        assert "s1gnature" not in page
