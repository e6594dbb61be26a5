"""Calls of version 1 that a method now makes at another path."""

import json
import shutil
from pathlib import Path

import pytest

from scaffold import GenerationTask, run_parallel
from scaffold.controllers import MajorityVote, Sample
from scaffold.core.journal.file import JournalReader
from scaffold.runs.view.attempts import attempts
from tests.core.journal.moved_programs import echo, run

STORED = Path(__file__).parents[1] / "fixtures" / "journal-v1-moved.jsonl"


@pytest.fixture
def journal(tmp_path):
    return Path(shutil.copy(STORED, tmp_path))


@pytest.mark.parametrize(
    ("prompt", "replayed", "new"),
    [
        ("Vote.", [1, 2, 4, 5], 0),
        ("Act.", [1, 2, 3, 4, 9, 10, 11, 12], 0),
        ("Refine.", [1, 2, 3, 4, 7, 8, 9, 10, 11], 0),
        ("Write.", [1, 2, 3, 4, 5], 0),
        ("Think.", list(range(1, 22)), 8),  # It keeps other states, and answers from those.
    ],
)
def test_no_recorded_call_is_paid_for_again(journal, prompt, replayed, new):
    sent, got = run(journal, prompt)
    assert (sorted(got), len(sent)) == ([*replayed, *range(1000, 1000 + new)], new)
    written = journal.read_bytes()
    assert run(journal, prompt) == ([], got)
    assert journal.read_bytes() == written


def test_a_wave_that_moved_keeps_its_order(journal):
    assert run(journal, "Act.")[1][4:] == [9, 10, 11, 12]


def after(yields, prompt):
    for _ in range(yields):
        yield []
    return (yield GenerationTask(prompt=prompt, logprobs=20))


def test_a_record_goes_to_its_own_path_first(journal):
    def first_has_moved(prompt):
        yield from run_parallel([after(1, prompt), after(0, prompt), after(0, prompt)])

    def one_is_new(prompt):
        yield from run_parallel([after(0, prompt) for _ in range(4)])

    assert run(journal, "Write.", one_is_new)[1] == [1, 2, 3, 1000]
    assert run(journal, "Write.", first_has_moved) == ([], [1, 2, 3])


def test_a_record_that_was_taken_is_not_given_to_its_own_path_too(journal):
    def takes_all_early(prompt):
        chat = [{"role": "user", "content": prompt}]
        yield [GenerationTask(prompt=chat, tools=[echo])] * 8
        for _ in range(2):
            yield from run_parallel([Sample(tools=[echo])(chat) for _ in range(4)])

    sent, got = run(journal, "Act.", takes_all_early)
    assert (sorted(got), len(sent)) == ([*range(1, 9), *range(1000, 1008)], 8)
    assert run(journal, "Act.", takes_all_early) == ([], got)


def test_a_task_that_differs_is_sent(journal):
    sent, got = run(journal, "Write.", MajorityVote(Sample(logprobs=20, top_k=2), n=2))
    assert (len(sent), sorted(got)) == (2, [1000, 1001])


def test_lines_of_version_2_do_not_move(tmp_path):
    journal = tmp_path / "new.jsonl"
    run(journal, "Write.", first=1)
    assert len(run(journal, "Write.", Sample(logprobs=20))[0]) == 1


def test_the_viewer_finds_the_results_that_moved(journal):
    run(journal, "Write.")
    reader = JournalReader(journal)
    *_, last = attempts(
        reader.records(json.loads(journal.read_bytes().splitlines()[-1])["request"])
    )
    reader.close()
    tasks = [node for node in last.nodes if node["name"] == "GenerationTask"]
    assert [node["result"]["usage"]["prompt_tokens"] for node in tasks] == [1, 2, 3, 4, 5]
