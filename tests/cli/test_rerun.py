"""Whatever goes wrong in a rerun, the output keeps the answers that it had."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from scaffold.cli import files, user_code
from tests.remote.fake_server import FakeServer, answer

FORMATS = ["out.jsonl", "out.json", "out.csv", "out.tsv"]
PROMPTS = ["say =1+1,\n=2", "2+3", 'say "é"\r\n\ud83d', "4+4"]
METHOD = """
from scaffold import GenerationTask
def mine(prompt):
    draft = yield GenerationTask(prompt=prompt)
    {}
"""


@pytest.fixture(autouse=True)
def _questions():
    rows = [{"prompt": prompt, "answer": "8", "=id": [n]} for n, prompt in enumerate(PROMPTS)]
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_code(source):
    Path("mine.py").write_text(source)
    shutil.rmtree("__pycache__", ignore_errors=True)
    user_code._import.cache_clear()
    sys.modules.pop("mine", None)


def forget_calls(output, keep=0):
    """Leave only the first few calls in the journal."""
    journal = Path(f"{output}.journal")
    header, *lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join([header, *[x for x in lines if b'"replayable"' in x][:keep]]))


def as_if_killed(output):
    record = Path(f"{output}.run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"output_sha256": None}))


def test_a_finished_run_replays_while_its_server_is_down(command):
    Path("in.txt").write_text("one\ntwo\n")
    with FakeServer(answer("It is", " 4.")) as server:
        run = ("run", "in.txt", "-o", "out.jsonl", "-m", "model", "--base-url", server.url)
        assert command(*run, "--method", "vote").code == 0
    stored = Path("out.jsonl").read_bytes()
    assert (command(*run, "--method", "vote").code, Path("out.jsonl").read_bytes()) == (0, stored)
    Path("out.jsonl").unlink()
    assert command(*run, "--method", "vote").code == 0
    assert Path("out.jsonl").read_bytes() == stored


@pytest.mark.parametrize("output", FORMATS)
@pytest.mark.parametrize("cause", ["down", "timeout", "raise KeyError", "pass", "lost sample"])
def test_a_row_that_goes_worse_keeps_its_answer(fake, model, monkeypatch, output, cause):
    write_code(METHOD.format("return draft"))
    method = ["vote", "-O", "early_stop=false"] if cause == "lost sample" else ["mine.py:mine"]
    run = ["run", "in.jsonl", "-o", output, "--seed", 1, "--json", "--method", *method]
    [before] = fake(*run).rows
    stored = Path(output).read_bytes()
    forget_calls(output, keep=1)
    if cause == "down":
        model.failing = set(PROMPTS)
    elif cause == "lost sample":
        model.failing = {task.seed for task in model.tasks[::2]}
    elif cause == "timeout":
        monkeypatch.setenv("DELAY", "100")
        run += ["--timeout", 0.01]
    else:
        write_code(METHOD.format(cause))
    outcome = fake(*run)
    assert Path(output).read_bytes() == stored
    [after] = outcome.rows
    assert (outcome.code, after["failed"], after["usage"]) == (0, 0, before["usage"])
    assert "keep their stored answers" in outcome.err


def test_a_vote_that_gains_some_of_its_lost_samples_is_rewritten(fake, model):
    run = ("run", "in.jsonl", "--seed", 1, "--method", "vote", "-O", "early_stop=false", "--json")
    fake(*run)
    seeds, tokens = [task.seed for task in model.tasks[:3]], []
    for lost in (3, 1, 0):
        model.failing = set(seeds[:lost])
        tokens.append(fake(*run, "-o", "out.csv").rows[0]["usage"]["completion_tokens"])
    assert tokens[0] < tokens[1] < tokens[2]


@pytest.mark.parametrize("output", FORMATS)
def test_an_interrupted_draft_of_more_bytes_and_fewer_rows_replaces_nothing(
    fake, monkeypatch, output
):
    run = ("run", "in.jsonl", "-o", output, "--method", "mine.py:mine")
    write_code(METHOD.format("return draft"))
    fake(*run)
    stored = Path(output).read_bytes()

    def interrupt(*arguments):
        raise KeyboardInterrupt

    write_code(METHOD.format("return draft.text * 1000"))
    monkeypatch.setattr(files._Troubles, "add", interrupt)
    assert fake(*run).code != 0
    assert Path(output).read_bytes() == stored


@pytest.mark.parametrize("output", FORMATS)
@pytest.mark.parametrize("torn", [6, 60])
def test_after_a_kill_the_whole_rows_are_kept(fake, model, output, torn):
    run = ("run", "in.jsonl", "-o", output, "--seed", 1)
    fake(*run)
    stored = Path(output).read_bytes()
    Path(output).write_bytes(stored[:-torn])
    as_if_killed(output)
    forget_calls(output)
    model.failing = set(PROMPTS[:3])
    assert (fake(*run).code, Path(output).read_bytes()) == (0, stored)


@pytest.mark.parametrize("edit", [lambda lines: lines[::-1], lambda lines: [b"{\n", *lines]])
def test_a_killed_output_that_was_edited_is_refused(fake, edit):
    fake("run", "in.jsonl", "-o", "out.jsonl")
    edited = b"".join(edit(Path("out.jsonl").read_bytes().splitlines(keepends=True)))
    Path("out.jsonl").write_bytes(edited)
    as_if_killed("out.jsonl")
    assert "changed after the last run" in fake("run", "in.jsonl", "-o", "out.jsonl").mistake
    assert Path("out.jsonl").read_bytes() == edited


def test_an_evaluation_reports_the_rows_that_it_keeps(fake, model):
    run = ("eval", "in.jsonl", "-o", "out", "--method", "vote", "--seed", 1)

    def report():
        assert fake(*run).code == 0
        lines = json.loads(Path("out/eval.json").read_text())["results"]
        return [line | {"seconds": 0} for line in lines], Path("out/greedy.jsonl").read_bytes()

    before = report()
    assert before[0][0]["correct"] == 1
    for name in ("greedy", "vote-8"):
        forget_calls(f"out/{name}.jsonl")
    model.failing = set(PROMPTS)
    assert report() == before


def test_a_worker_that_cannot_be_told_from_another_resumes_once_it_is_named(command, caplog):
    source = (
        "import sqlite3\nfrom scaffold.workers import FunctionWorker\ncalls = []\n"
        "base = sqlite3.connect(':memory:')\n"
        "fn = lambda task: calls.append(base) or 'It is 4.'\nworker = {}\n"
    )
    run = ("run", "in.jsonl", "-o", "out.jsonl", "-m", "mine.py:worker")
    write_code(source.format("FunctionWorker(fn)"))
    assert command(*run).code == 0
    stored = Path("out.jsonl").read_bytes()
    line = command(*run).mistake
    assert "a sqlite3.Connection in `base`" in line
    write_code(source.format(line[line.index("FunctionWorker(") : line.index("), or") + 1]))
    assert (command(*run).code, sys.modules["mine"].calls) == (0, [])
    assert Path("out.jsonl").read_bytes() == stored


@pytest.mark.parametrize("name", ["run", "eval"])
def test_no_key_reaches_a_record_and_another_key_is_still_noticed(fake, model, monkeypatch, name):
    monkeypatch.setattr(type(model), "fingerprint", "http://me:s3cret@localhost/v1")
    run = (name, "in.jsonl", "-o", "out.jsonl" if name == "run" else "out", "--method", "sample")
    for _ in range(2):
        assert fake(*run, "-O", 'extra_body={"auth": "s3cret"}').code == 0
    assert [p for p in Path().rglob("*") if p.is_file() and b"s3cret" in p.read_bytes()] == []
    assert "options was" in fake(*run, "-O", 'extra_body={"auth": "other"}').mistake


def test_an_interrupted_evaluation_reports_the_methods_that_ended(fake, monkeypatch):
    write_code(METHOD.format("return draft"))
    add = files._Troubles.add

    def interrupt(troubles, row, result, *rest):
        if Path("out/mine.jsonl.run.json").exists():
            raise KeyboardInterrupt
        add(troubles, row, result, *rest)

    monkeypatch.setattr(files._Troubles, "add", interrupt)
    assert fake("eval", "in.jsonl", "-o", "out", "--method", "sample,mine=mine.py:mine").code != 0
    lines = json.loads(Path("out/eval.json").read_text())["results"]
    assert [line["method"] for line in lines] == ["greedy", "sample"]
