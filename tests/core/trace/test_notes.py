"""What `note` attaches to a trace, and what the journal keeps of it."""

import json

import pytest

from scaffold import ConfigError, ParallelProcess, RewardTask, ScaffoldingOutput, note
from scaffold.workers import FunctionWorker
from tests.core.helpers import Puppet, echo, run_one, say

LONG = "a long answer " * 20


def stored_notes(journal):
    records = [json.loads(line) for line in journal.read_text().splitlines()[1:]]
    ends = [record for record in records if record["type"] == "end"]
    return [note for end in ends for node in end["nodes"] for note in node.get("notes", ())]


def test_a_note_goes_to_the_generator_that_made_it_as_it_was_then():
    def branch(index):
        yield say("a")
        note("Branch", index=index)

    def controller(prompt):
        seen = []
        for index in range(2):
            seen.append(index)
            note("Round", seen=seen)
        yield ParallelProcess([branch(0), branch(1)], until=lambda so_far: note("Check"))

    trace = run_one(controller).trace
    rounds = [("Round", {"seen": [0]}), ("Round", {"seen": [0, 1]})]
    assert trace.notes == [*rounds, ("Check", {}), ("Check", {})]
    assert [child.notes for child in trace.children] == [[("Branch", {"index": n})] for n in (0, 1)]


def test_a_note_outside_a_request_is_dropped_and_needs_a_title():
    note("Nowhere", score=1)
    with pytest.raises(ConfigError, match="starts with its title"):
        note({"score": 1})


def test_notes_change_no_seed_or_key_and_a_rerun_writes_nothing(tmp_path):
    def program(notes):
        def controller(prompt):
            notes("Start")
            first = yield say("first")
            notes("Middle", samples=[first])
            return (yield say("second"))

        return controller

    for first in (lambda *title, **facts: None), note:
        journal, worker = tmp_path / f"{first is note}.jsonl", Puppet()
        before = run_one(program(first), journal=journal, seed=1)
        stored = journal.read_bytes()
        after = run_one(program(note), worker, journal=journal, seed=1)
        assert (after.text, worker.tasks, journal.read_bytes()) == (before.text, [], stored)
        assert [title for title, _ in after.trace.notes] == ["Start", "Middle"]


def test_the_journal_points_at_samples_and_texts(tmp_path):
    def sample(prompt):
        generation = yield from echo(prompt)
        return ScaffoldingOutput(text=generation.text, generation=generation, answer="5")

    def controller(prompt):
        good, bad = yield ParallelProcess([sample(LONG), sample("fail")], return_exceptions=True)
        copy = good.model_copy(update={"score": 0.5})
        circle = [float("inf")]
        circle.append(circle)
        note("Pick", samples=[copy, bad], chosen=good, quote=good.text, circle=circle)

    run_one(controller, journal=tmp_path / "j")
    text = {"$text": [[0, 0, 0, 0], "text"]}
    assert stored_notes(tmp_path / "j") == [
        {
            "title": "Pick",
            "facts": {
                "samples": [{"$sample": 0}, {"$sample": 1}],
                "chosen": {"$sample": 0},
                "quote": text,
                "circle": ["Infinity", "…"],
            },
            "samples": [
                {"path": [0, 0], "text": text, "answer": "5", "score": 0.5},
                {"path": [0, 1], "error": "ValueError: fail"},
            ],
        }
    ]


def test_samples_that_failed_with_one_exception_stay_apart(tmp_path):
    def controller(prompt):
        note("Pick", samples=(yield ParallelProcess([say("a")] * 2, return_exceptions=True)))

    error = OSError("down")
    worker = FunctionWorker(lambda tasks: [error] * len(tasks), batch_size=2, name="down")
    run_one(controller, worker, journal=tmp_path / "j")
    [stored] = stored_notes(tmp_path / "j")
    assert [sample["path"] for sample in stored["samples"]] == [[0, 0], [0, 1]]


def test_a_noted_task_keeps_its_private_fields_out_of_the_journal(tmp_path):
    def controller(prompt):
        task = say("a", extra_body={"api_key": "s3cret"})
        note("Sent", tasks=[task, RewardTask(prompt="a", response="b", data="s3cret")])
        yield task

    run_one(controller, journal=tmp_path / "j")
    assert stored_notes(tmp_path / "j")[0]["facts"]["tasks"][1]["response"] == "b"
    assert "s3cret" not in (tmp_path / "j").read_text()
