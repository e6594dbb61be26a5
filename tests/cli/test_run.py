import csv
import errno
import io
import json
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from scaffold import ScaffoldingLlm
from scaffold.controllers import Sample
from scaffold.core.journal.file import Journal

RUN = ("run", "in.jsonl", "-o", "out.jsonl", "--seed", 1)


def write_sums(count, path="in.jsonl"):
    """Some prompts come twice."""
    rows = [{"id": index, "prompt": f"{index % 50}+1"} for index in range(count)]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def edit_record(**fields):
    path = Path("out.jsonl.run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def snapshot():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def test_rows_keep_their_order_and_columns(fake, model, monkeypatch):
    monkeypatch.setenv("DELAY", "0.001")
    write_sums(300)
    [totals] = fake(*RUN, "--temperature", 0, "--json").rows
    assert (totals["rows"], totals["failed"], totals["usage"]["calls"]) == (300, 0, 300)
    rows = read()
    assert list(rows[0]) == ["id", "prompt", "text", "answer", "usage", "error"]
    assert [(r["id"], r["answer"]) for r in rows] == [(i, str(i % 50 + 1)) for i in range(300)]
    seen = sorted((task.data["id"], task.prompt) for task in model.tasks)
    assert seen == [(row["id"], row["prompt"]) for row in rows]


def test_an_input_column_is_never_overwritten(fake):
    Path("in.csv").write_text("text,Answer,output_answer\nsay 4,007,NA\n")
    outcome = fake("run", "in.csv")
    [row] = outcome.rows
    assert (row["text"], row["Answer"], row["output_answer"]) == ("say 4", "007", "NA")
    assert (row["output_text"], row["output_output_answer"]) == ("4", "4")
    assert "'output_text'" in outcome.err


def test_standard_input_to_standard_output(fake, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"say a\n\nsay b\n")))
    assert [row["text"] for row in fake("run", "-").rows] == ["a", "b"]
    assert not snapshot()


def test_only_a_method_that_takes_data_gets_it(fake):
    Path("mine.py").write_text(
        "def wants(prompt, data):\n    yield []\n    return str(data)\n"
        "def plain(prompt):\n    yield []\n    return 'fine'\n"
    )
    write_sums(1)
    assert fake("run", "in.jsonl", "--method", "mine.py:wants").rows[0]["text"] == "{'id': 0}"
    assert fake("run", "in.jsonl", "--method", "mine.py:plain").rows[0]["text"] == "fine"


def test_a_dict_gives_its_own_answer(fake):
    Path("mine.py").write_text("def f(prompt):\n    yield []\n    return dict(answer=4, tries=7)\n")
    write_sums(1)
    assert fake("run", "in.jsonl", "--method", "mine.py:f").rows[0]["answer"] == 4


def test_failures_are_kept_counted_and_retried(fake, model):
    write_sums(20)
    model.failing = {f"{index}+1" for index in range(3, 13)}
    outcome = fake(*RUN)
    assert outcome.code == 1
    assert "10 failed" in outcome.err
    assert outcome.err.count("The model is down.") == 5
    before = read()
    assert (before[3]["text"], before[3]["error"]) == (None, "The model is down.")

    model.failing, model.tasks = set(), []
    assert fake(*RUN, "--timeout", 100).code == 0
    assert len(model.tasks) == 10
    assert read()[:3] == before[:3]
    assert not any(row["error"] for row in read())


def test_a_vote_that_lost_a_sample_says_so_and_a_rerun_draws_it(fake, model):
    write_sums(3)
    vote = ("--method", "vote", "-n", 3, "-O", "early_stop=false", "--seed", 1)
    assert "Warning" not in fake("run", "in.jsonl", *vote, "--token-budget", 5).err
    lost = model.tasks[0]
    model.failing = {lost.seed}
    assert "a call that failed: The model is down." in fake("ask", lost.prompt, *vote).err
    outcome = fake(*RUN, *vote)
    assert outcome.code == 0
    assert "1 row(s) of vote were answered without a call that failed: The model" in outcome.err

    model.failing, model.tasks = set(), []
    assert "Warning" not in fake(*RUN, *vote).err
    assert [task.seed for task in model.tasks] == [lost.seed]


def test_a_finished_run_is_free_and_a_longer_file_costs_only_its_new_rows(fake, model):
    write_sums(60)
    vote = ("run", "in.jsonl", "-o", "out.jsonl", "--method", "vote", "-O", "early_stop=false")
    fake(*vote)
    finished, manifest = read(), Path("out.jsonl.run.json").read_text()
    model.tasks = []
    assert fake(*vote).code == 0
    assert (model.tasks, read()) == ([], finished)
    assert Path("out.jsonl.run.json").read_text() == manifest

    write_sums(62)
    fake(*vote)
    assert (len(model.tasks), read()[:60], len(read())) == (16, finished, 62)


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (None, ["-m", "other"], "model was 'm' and is now 'other'"),
        (None, ["--temperature", 0.5], "temperature was None"),
        (None, ["--method", "vote"], "method was 'sample'"),
        (None, ["--limit", 2], "other rows"),
        (None, ["--template", "Add {prompt}"], "other rows"),
        (None, ["-o", "in.jsonl"], "is the input"),
        (None, ["-o", "out.xlsx"], "must end in .jsonl"),
        (None, ["-o", "no/out.csv"], "no folder"),
        (lambda: os.link("in.jsonl", "link.jsonl"), ["-o", "link.jsonl"], "is the input"),
        (lambda: Path("notes.csv").write_text("mine"), ["-o", "notes.csv"], "did not write it"),
        (lambda: Path("in.jsonl").write_text('"a"\n' * 9), [], "other rows"),
        (lambda: Path("out.jsonl").write_text("edited"), [], "changed after the last run"),
        (lambda: Path("out.jsonl.journal").unlink(), [], "drawn again"),
        (lambda: Path("out.jsonl.run.json").write_text("{"), [], "did not write it"),
        (lambda: Path("out.jsonl.run.json").write_text("[" * 3000), [], "did not write it"),
        (lambda: edit_record(version=2), [], "newer scaffold"),
        (lambda: edit_record(version=None), [], "is damaged"),
        (lambda: edit_record(input_rows=-1), [], "is damaged"),
        (lambda: edit_record(input_rows=2**70), [], "other rows"),
        (lambda: edit_record(seconds=float("inf")), [], "is damaged"),
    ],
)
def test_nothing_but_its_own_output_is_overwritten(fake, change, flags, cause):
    write_sums(3)
    fake(*RUN)
    if change is not None:
        change()
    before = snapshot()
    assert cause in fake(*RUN, *flags).mistake
    assert snapshot() == before


def test_with_the_output_deleted_only_an_edited_row_runs_again(fake, model):
    write_sums(5)
    fake(*RUN)
    Path("in.jsonl").write_text(Path("in.jsonl").read_text().replace("2+1", "2+2"))
    Path("out.jsonl").unlink()
    model.tasks = []
    assert fake(*RUN).code == 0
    assert [task.prompt for task in model.tasks] == ["2+2"]


def test_a_second_run_at_the_same_time_is_refused(fake, model):
    write_sums(3)
    fake(*RUN)
    before = snapshot()
    with ScaffoldingLlm(Sample(), model, journal="out.jsonl.journal"):
        assert "in use by another run" in fake(*RUN, "-m", "unloaded").mistake
    assert (snapshot(), model.name) == (before, "m")


def test_a_broken_row_is_found_before_any_work(fake, model):
    write_sums(500)
    with open("in.jsonl", "a") as file:
        file.write('{"prompt": "cut')
    assert "in.jsonl, line 501" in fake(*RUN).mistake
    assert (model.name, list(snapshot())) == (None, [Path("in.jsonl")])


def test_a_full_disk_stops_the_run_and_the_output_loses_nothing(fake, model, monkeypatch):
    write_sums(600)
    model.failing = {"2+1"}
    fake(*RUN)
    before, model.failing = read(), set()

    def full(self, line):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "_write", full)
        assert "No space left on device" in fake(*RUN).mistake
    assert read() == before
    assert fake(*RUN).code == 0


@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_a_table_holds_no_formula(fake, suffix, delimiter):
    texts = ["=1+1", " @SUM(A1)", "+cmd|x", "-2+3", "-6", 'a; 1,"b"\n- é']
    Path("in.json").write_text(json.dumps([{"prompt": f"say {t}", "=x": t} for t in texts]))
    fake("run", "in.json", "-o", f"out.{suffix}")
    with open(f"out.{suffix}", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter=delimiter))
    guarded = [f"'{text}" for text in texts[:4]] + texts[4:]
    assert [row["text"] for row in rows] == [row["'=x"] for row in rows] == guarded
    assert json.loads(rows[0]["usage"])["calls"] == 1


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
@pytest.mark.parametrize("separator", ",;\t")
def test_a_table_holds_no_formula_under_another_separator(fake, suffix, separator):
    formulas = ["=1+1", ' "@SUM(A1)', "\0=1+1", "- cmd|x", "-2+3", "\t+F()"]
    texts = [f"a{cut}{formula}" for cut in ",;\t\n\r" for formula in formulas]
    Path("in.json").write_text(json.dumps([{"prompt": f"say {text}"} for text in texts]))
    fake("run", "in.json", "-o", f"out.{suffix}")
    with open(f"out.{suffix}", encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
    assert len(cells) > len(texts)
    assert [cell for cell in cells if re.match(r'[\s"\0]*[-=+@]', cell)] == []


def test_a_json_output_holds_any_text(fake):
    Path("in.jsonl").write_text('"say \\ud83d \\u2028"\n"say b"\n')
    assert fake("run", "in.jsonl", "-o", "out.json").code == 0
    rows = json.loads(Path("out.json").read_bytes())
    assert [row["text"] for row in rows] == ["\ud83d \u2028", "b"]


def test_view_takes_a_journal_or_its_output(fake, command):
    Path("in.txt").write_text("say findable\n")
    fake("run", "in.txt", "-o", "out.jsonl")
    assert command("view", "out.jsonl").out == "out.jsonl.journal.html\n"
    assert command("view", "out.jsonl.journal", "-o", "page.html").code == 0
    assert "<html" in Path("page.html").read_text()
    Path("empty").mkdir()
    assert "is a folder" in command("view", "empty").mistake
    assert "not a journal" in command("view", "in.txt").mistake
    assert ".html" in command("view", "out.jsonl", "-o", "in.txt").mistake


def test_twenty_kills_lose_nothing_and_repeat_no_finished_call(fake, fake_argv):
    write_sums(120)
    flags = ("in.jsonl", "--method", "vote", "-n", 5, "--seed", 7, "--max-parallel-requests", 2)
    fake("run", *flags, "-o", "unbroken.jsonl")
    argv = fake_argv("run", *flags, "-o", "out.jsonl")
    log, journal, rng = Path("calls.log"), Path("out.jsonl.journal"), random.Random(0)
    env = os.environ | {"CALL_LOG": str(log), "DELAY": "0.01"}
    kept = set()

    def logged(event):
        return set(re.findall(rf"{event} (\d+)\n", log.read_text()))

    for _ in range(20):
        log.write_text("")
        calls = rng.randint(1, 20)
        with subprocess.Popen(argv, env=env) as process:
            while len(logged("start")) < calls and process.poll() is None:
                time.sleep(0.005)
            time.sleep(rng.random() * 0.02)
            process.kill()
        assert process.returncode == -9
        assert not logged("start") & kept
        whole_lines = journal.read_text().rpartition("\n")[0]
        kept = set(re.findall(r'"text":"Call (\d+) gives', whole_lines))
    assert len(kept) > 20

    log.write_text("")
    subprocess.run(argv, env=env | {"DELAY": "0"}, check=True)
    assert not logged("start") & kept
    resumed, unbroken = (
        [(row["id"], row["text"], row["answer"]) for row in read(path)]
        for path in ("out.jsonl", "unbroken.jsonl")
    )
    assert resumed == unbroken
