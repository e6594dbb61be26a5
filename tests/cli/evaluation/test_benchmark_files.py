"""Benchmark files as they are published, and what the report says of them."""

import gzip
import json
import runpy
import shutil
from pathlib import Path

import pytest

from scaffold.runs.evaluation.statistics import paired_interval

EXAMPLE = Path(__file__).parents[3] / "examples" / "evaluation"
ASK, TEXTS = "Which is a metal?", ["neon", "tin", "wax"]
METAL = {"question": ASK, "choices": TEXTS, "answer": 1}
LETTER_OF_TIN = "task.prompt[task.prompt.index('. tin') - 1]"
GREEDY = ("--method", "greedy")
LABELLED = [{"text": text, "label": label} for text, label in zip(TEXTS, "ABC", strict=True)]


def correct(outcome):
    return [line["correct"] for line in outcome.rows[0]["results"]]


@pytest.mark.parametrize(
    "row",
    [
        METAL,
        {"question": ASK, "options": TEXTS, "answer": "B"},
        {"question": ASK, "options": str(TEXTS), "answer": "tin"},
        {"question": ASK, "A": "neon", "B": "tin", "C": "wax", "D": "", "answer": "b"},
        {"question": ASK, "choices": {"text": TEXTS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"question": {"stem": ASK, "choices": LABELLED}, "answerKey": "B"},
        {"Question": ASK, "Correct Answer": "tin", "distractor1": "neon", "distractor2": "wax"},
        {"examples": [{"input": ASK, "target_scores": {"neon": 0, "tin": 1, "wax": 0}}]},
    ],
)
def test_choices_are_shown_and_graded(replying, save, row):
    reply = f"{LETTER_OF_TIN} if task.temperature == 0 else 'tin' if task.system else 'wax'"
    flags = ("--method", "text=sample,wrong=sample", "-O", "text.system=x")
    outcome = replying(reply, save([row]), *flags)
    assert correct(outcome) == [1, 1, 0]
    assert f"{ASK}\n\nA. " in outcome.err
    assert "Its right answer: " in outcome.err


def test_the_right_choice_moves_about_and_stays_put_between_runs(fake, save, load):
    wrong = {f"Incorrect Answer {i}": f"w{i}" for i in (1, 2, 3)}
    save([{"question": "Pick.", "Correct Answer": f"r{i}", **wrong} for i in range(20)])
    for folder in "ab":
        fake("eval", "in.jsonl", *GREEDY, "-o", folder)
    first, second = ([row["expected"] for row in load(f"{name}/greedy.jsonl")] for name in "ab")
    assert (first, set(first)) == (second, set("ABCD"))


def test_indexes_from_one_are_told_by_rows_past_the_limit(fake, save):
    save([METAL | {"answer": 2}, METAL | {"answer": 3}])
    assert "Its right answer: B" in fake("eval", "in.jsonl", *GREEDY, "--limit", 1).err


def test_a_vote_counts_a_letter_and_its_text_as_one(replying, save):
    reply = "replies.pop() if task.temperature != 0 else 'A', name='x')\n"
    reply += "replies = ['B', 'tin', 'C', 'C', 'Tin']\nFunctionWorker(len"
    assert correct(replying(reply, save([METAL]), "--method", "vote", "-n", 5)) == [0, 1]


@pytest.mark.parametrize("column", ["passage", "context", "input"])
def test_a_passage_is_shown(fake, model, save, column):
    fake("run", save([{"question": "Who?", column: "Kim did it."}]))
    assert model.tasks[0].prompt == "Kim did it.\n\nWho?"


def test_a_column_of_unclear_role_stops_with_the_template(fake, save):
    line = fake("eval", save([{"question": "Who?", "text": "Kim did.", "answer": "Kim"}])).mistake
    assert r"--template $'{text}\n\n{question}'" in line


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"body": {"messages": [{"role": "user", "content": "5+7"}]}, "answer": ["12"]}, ()),
        (
            {"conversations": [{"from": "human", "value": "5+7"}, {"from": "gpt", "value": "12"}]},
            (),
        ),
        ({"a": {"b": "5+7", "c": [12]}}, ("--template", "{a.b}", "--answer-column", "a.c.0")),
        ({"question": "say 1. NaOH\n2. HCl", "answer": "1. NaOH\n2. HCl"}, ()),
    ],
)
def test_nested_and_listed_values(fake, save, row, flags):
    assert correct(fake("eval", save([row]), *GREEDY, "--json", *flags)) == [1]


def test_a_list_of_items_is_kept_whole(fake, save):
    save([{"question": "1+1", "answer": "1. NaOH\n2. HCl"}])
    assert correct(fake("eval", "in.jsonl", *GREEDY, "--json")) == [0]


def test_decimal_commas(fake):
    Path("a.csv").write_text("question;answer\nsay 2.5;2,5\nsay 1234.5;1.234,5\nsay 1200;1.200\n")
    with open("a.csv", "a") as file:
        file.write("say 3000.5;3 000,5\n")
    assert correct(fake("eval", "a.csv", *GREEDY, "--json")) == [4]
    Path("a.csv").write_text("question;answer\nsay 1;1,200\n")
    assert "decimals or thousands" in fake("eval", "a.csv").mistake


def test_compressed_files_and_folders_of_shards(fake):
    import pyarrow
    from pyarrow import parquet

    Path("a.jsonl.gz").write_bytes(gzip.compress(b'{"prompt": "say a"}\n'))
    assert fake("run", "a.jsonl.gz").rows[0]["text"] == "a"
    Path("a.jsonl.gz").write_bytes(Path("a.jsonl.gz").read_bytes()[:-9])
    assert "cannot be unpacked" in fake("run", "a.jsonl.gz").mistake
    Path("data").mkdir()
    for number in (10, 2):
        table = pyarrow.table({"prompt": [f"say {number}"]})
        parquet.write_table(table, f"data/test-{number}.parquet")
    assert [row["text"] for row in fake("run", "data").rows] == ["2", "10"]
    shutil.copy("data/test-2.parquet", "data/train-0.parquet")
    assert "the splits test and train" in fake("run", "data").mistake


def test_shots(fake, model, save):
    save([{"question": "1+2", "answer": "Add them.\n#### 3"}, {"question": "x"}], "train.jsonl")
    flags = ("eval", save([{"question": "4+5", "answer": 9}]), *GREEDY, "--shots", 1)
    fake(*flags, "--shots-file", "train.jsonl")
    worked = "Question: 1+2\nAnswer: Add them.\n#### 3\n\n"
    assert model.tasks[0].prompt == f"{worked}Question: 4+5\nAnswer:"
    assert "would see its answer" in fake(*flags, "--shots-file", "in.jsonl").mistake


def test_greedy_differs_only_in_how_it_samples(fake, model, save):
    options = ("-O", "raw=true", "-O", 'stop=["Q:"]', "-O", "top_k=5", "-n", 2)
    fake("eval", save([{"question": "1", "answer": 1}]), *options)
    assert {(task.raw, *task.stop) for task in model.tasks} == {(True, "Q:")}
    assert [task.top_k for task in model.tasks] == [None, 5, 5, 5]


def test_failed_and_cut_samples_are_counted(replying, save, load):
    cut = "__import__('scaffold').Generation(text='So', finish_reason='length')"
    reply = f"'1' if task.temperature == 0 else {cut} if task.seed % 4 == 0 else 1 / 0"
    flags = ("--method", "vote", "-n", 16, "--seed", 0, "-o", "out")
    [report] = replying(reply, save([{"question": "1", "answer": 1}]), *flags).rows
    [row], line = load("out/vote-16.jsonl"), report["results"][1]
    assert 8 < line["failed_samples"] == row["failed_samples"] == 16 - line["cut_samples"] < 16
    assert not json.loads(Path("out/vote-16.jsonl.run.json").read_text())["complete"]


def test_data_that_a_method_returns_is_json(fake, save):
    Path("mine.py").write_text("def own(prompt):\n    yield []\n    return {'a': [None, True]}\n")
    [row] = fake("run", save(["x"]), "--method", "mine.py:own").rows
    assert row["text"] == '{"a": [null, true]}'


def test_groups_have_their_own_figures(fake, save, load):
    save([{"question": f"{i}+1", "answer": i + 1, "meta": {"odd": i % 2}} for i in range(20)])
    flags = ("eval", "in.jsonl", "--method", "sample", "--seed", 1, "--group-by", "meta.odd")
    assert "meta.odd: 1 (10 questions)" in fake(*flags, "-o", "out").out
    line = json.loads(Path("out/eval.json").read_text())["results"][1]
    losses = sum(not row["correct"] for row in load("out/sample.jsonl")[1::2])
    assert losses > 0
    assert line["groups"]["1"]["vs_greedy"] == {
        "value": -losses / 10,
        "interval": list(paired_interval(0, losses, 10)),
        "wins": 0,
        "losses": losses,
    }


@pytest.mark.parametrize(("name", "output"), [("eval", "out"), ("run", "out.jsonl")])
@pytest.mark.parametrize(
    ("row", "lacked"),
    [(METAL, "choices"), ({"question": "Who?", "passage": "Kim.", "answer": "Kim"}, "passage")],
)
def test_a_run_on_bare_questions_is_stopped(fake, save, monkeypatch, name, output, row, lacked):
    with monkeypatch.context() as before:  # Which stores what the first release stored.
        before.setattr("scaffold.runs.input.layout.with_question", lambda prompt, change: prompt)
        fake(name, save([row]), "-o", output)
    files = {path: path.read_bytes() for path in Path().rglob("*.json*")}
    assert f"lacked their {lacked}" in fake(name, "in.jsonl", "-o", output).mistake
    assert files == {path: path.read_bytes() for path in Path().rglob("*.json*")}


def test_the_code_example_picks_by_the_visible_test_and_grades_by_the_hidden(replying):
    code = "'def double(x): return ' + ('4' if task.temperature == 0 else '2 * x' if task.seed % 2"
    flags = ("--method", f"{EXAMPLE}/unit_tests.py:tested", "-n", 6, "--seed", 0, "--limit", 1)
    grader = ("--grader", f"{EXAMPLE}/unit_tests.py:passes")
    outcome = replying(f"{code} else 'x')", EXAMPLE / "functions.jsonl", *flags, *grader)
    assert correct(outcome) == [0, 1]


@pytest.mark.parametrize(
    "code", ["while True: pass", "x = bytearray(2**30)", "raise SystemExit(0)"]
)
def test_the_code_example_has_limits(code):
    run_tests = runpy.run_path(str(EXAMPLE / "unit_tests.py"))["run_tests"]
    run_tests.__globals__["SECONDS"] = 1
    assert not run_tests(code, "assert True")
