"""Journals of each version, which every later release must open and replay, whole or damaged.

Neither the stored files nor the programs that made them may change. A new version adds its own.
"""

import json
import random
import shutil
from contextlib import closing
from itertools import chain
from pathlib import Path

import pytest

from scaffold import (
    CallTask,
    Generation,
    ParallelProcess,
    Reward,
    RewardTask,
    ScaffoldingLlm,
    Score,
    ScoreTask,
    Task,
    Token,
    ToolCall,
    ToolCallTask,
    ToolListTask,
    Usage,
)
from scaffold.core.journal.file import JournalReader
from scaffold.core.journal.records import End, Start, TaskEnd
from scaffold.runs.view.page import write_page
from scaffold.workers import FunctionWorker
from tests.core.helpers import After, Speller, echo, run_one, say
from tests.core.journal.long_program import Talker, run_the_long_program

STORED = Path(__file__).parents[1] / "fixtures" / "journal-v1.jsonl"
RESUMED = STORED.with_name("journal-v1-resumed.jsonl")
NOTES = STORED.with_name("journal-v2-notes.jsonl")
MOVED = STORED.with_name("journal-v2-moved.jsonl")
DEFAULTS = STORED.with_name("journal-v1-defaults.jsonl")
LONG = {version: STORED.with_name(f"journal-v{version}-long.jsonl") for version in (1, 2)}


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "run.jsonl"


def run_the_stored_program(journal, generate, speller):
    def controller(prompt):
        race = [say("slow"), echo(prompt, temperature=0.5, data={"gold": 4}), say("hang")]
        [draft] = yield ParallelProcess(race, ordered=False, until=len)
        cut = yield say("abc", stop_when=After(2), worker_tag="speller")
        length = yield CallTask(fn=len, args=(cut.text,))
        reward = yield RewardTask(prompt=prompt, response=draft.text)
        return [draft.text, cut.text, length, reward.score]

    worker = FunctionWorker(generate, name="model")
    workers = {"generation": worker, "reward": worker, "speller": speller}
    with ScaffoldingLlm(controller, workers, seed=7, journal=journal) as llm:
        return [result.output for result in llm.generate(["2 + 2?", "2 + 2?"])]


def test_a_version_1_journal_still_replays(journal):
    shutil.copy(STORED, journal)
    made, speller = [], Speller()
    outputs = run_the_stored_program(journal, made.append, speller)
    assert outputs == [["four", "ab", 2, 0.5], ["vier", "ab", 2, 0.5]]
    assert (made, speller.calls) == ([], 0)


class Count(Task[dict[str, int]]):
    word: str


TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
TOKEN = Token(text="é", id=1, logprob=-0.5, top_logprobs=[Token(text="e", logprob=-1e999)])
RESULTS = {
    "GenerationTask": Generation(
        text="é",
        reasoning="hm",
        raw_text="<think>hm</think>é",
        token_ids=[0, 1],
        prompt_token_ids=[2],
        logprobs=[TOKEN],
        tool_calls=[ToolCall(name="add", arguments={"a": 1}, id="c1")],
        finish_reason="tool_calls",
        usage=Usage(prompt_tokens=5, cached_tokens=2, completion_tokens=4, calls=1),
        time_to_first_token=0.25,
    ),
    "ScoreTask": Score(logprobs=[TOKEN], total=-0.5),
    "RewardTask": Reward(score=-1e999, step_scores=[0.5]),
    "ToolListTask": [TOOL],
    "ToolCallTask": "3",
    "Count": {"letters": 2},
}


def run_the_resumed_program(journal, answer, prompts=([{"role": "user", "content": "1 + 2?"}],)):
    """Its journal holds a run that failed, one that was cancelled, and one that succeeded."""

    def check(results):
        return (yield CallTask(fn=len, args=(results,))) == 1

    def controller(prompt):
        sample = say(prompt, tools=[TOOL], json_schema={"type": "string"}, logprobs=1, stop="\n")
        results = yield ParallelProcess([sample], until=check)
        results += yield [
            ScoreTask(prompt=[1, 2], continuation="é"),
            RewardTask(prompt=prompt, response="é", steps=["é"]),
            ToolListTask(),
            ToolCallTask(name="add", arguments={"a": 1}),
        ]
        results.append((yield Count(word="ab")))
        [refusal] = yield ParallelProcess([say("more")], return_exceptions=True)
        return results, type(refusal).__name__

    workers = dict.fromkeys(("generation", "reward", "tools"), FunctionWorker(answer, name="model"))
    with ScaffoldingLlm(controller, workers, timeout=600, token_budget=4, journal=journal) as llm:
        return llm.generate(prompts)[0]


def test_a_version_1_journal_of_three_attempts_replays_every_kind_of_result(journal):
    shutil.copy(RESUMED, journal)
    made = []
    result = run_the_resumed_program(journal, made.append)
    assert (result.output, made) == (([*RESULTS.values()], "BudgetExceeded"), [])
    assert result.usage == Usage(prompt_tokens=5, cached_tokens=2, completion_tokens=4, calls=6)


def test_the_stored_journals_open_and_hold_every_record_field_and_status(tmp_path, caplog):
    records = []
    pages = {STORED: 2, RESUMED: 1, LONG[2]: 1, DEFAULTS: 7, NOTES: 1, MOVED: 2}
    for path, shown in pages.items():
        with closing(JournalReader(path)) as reader:
            records += [record for key in reader.requests() for record in reader.records(key)]
        assert write_page(path, tmp_path / "page.html") == shown
    assert (len(records), caplog.text) == (sum(len(lines(path)) - 1 for path in pages), "")
    tasks = [record for record in records if record["type"] == "task"]
    trees = [record["nodes"] for record in records if record["type"] == "end"]
    fields = {name for part in chain(records, *trees) for name in part}
    assert fields == {name for kind in (Start, TaskEnd, End) for name in kind.__annotations__}
    for nodes in (tasks, [tree[0] for tree in trees]):
        assert {node["status"] for node in nodes} == {"done", "failed", "cancelled"}


@pytest.mark.parametrize("version", LONG)
def test_a_journal_of_long_steps_replays_and_can_be_continued(journal, version):
    shutil.copy(LONG[version], journal)
    talker = Talker()
    assert run_the_long_program(journal, talker) == run_the_long_program(None, Talker())
    assert (talker.calls, journal.read_bytes()) == (0, LONG[version].read_bytes())
    for _ in range(2):
        assert run_the_long_program(journal, talker, 6) == run_the_long_program(None, Talker(), 6)
        assert talker.calls == 4
    header, *rest = lines(journal)
    assert json.loads(header)["version"] == 2
    assert b"".join(rest).startswith(b"".join(lines(LONG[version])[1:]))


def test_a_lost_line_of_a_long_trace_costs_one_call_and_changes_no_result(journal):
    whole, stored = run_the_long_program(None, Talker()), lines(LONG[2])
    for line in stored[1:]:
        journal.write_bytes(
            b"".join(each[:60] + b"\n" if each is line else each for each in stored)
        )
        talker = Talker()
        assert run_the_long_program(journal, talker) == whole
        assert talker.calls == (json.loads(line)["type"] == "task")


def lines(path):
    return path.read_bytes().splitlines(keepends=True)


JUNK = [
    None,
    True,
    -1,
    0.5,
    1e308,
    10**400,
    "",
    "NaN",
    "Infinity",
    "<",
    [],
    [[]],
    [-1],
    {},
    {"a": 1},
]


def damage(rng, stored):
    """The lines with a few of them lost, repeated, moved, garbled, or given a wrong value."""
    header, *rest = stored
    for _ in range(rng.randint(1, 3)):
        line = rest.pop(index := rng.randrange(len(rest)))
        match rng.randrange(8):
            case 0:
                pass
            case 1:
                rest.insert(index, line)
                rest.insert(rng.randrange(len(rest)), line)
            case 2:
                start = rng.randrange(len(line))
                noise = rng.choice([b"", b"\0" * 9, b"\xff", b"\n", b"[" * 5000])
                rest.insert(index, line[:start] + noise + line[start + rng.randrange(20) :])
            case _ if line in stored:
                record = json.loads(line)
                holder, key = rng.choice([*places(record)])
                holder[key] = rng.choice(JUNK)
                rest.insert(index, json.dumps(record).encode() + b"\n")
    return b"".join([header, *rest])


def places(data):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(value, dict | list):
            yield from places(value)


def test_no_damage_stops_a_rerun_or_the_page(journal):
    for seed in range(40):
        journal.write_bytes(damage(random.Random(seed), lines(RESUMED)))
        write_page(journal, journal.with_suffix(".html"))
        result = run_the_resumed_program(journal, lambda task: RESULTS[type(task).__name__])
        assert result.error is None, seed


def test_no_damage_to_a_long_trace_stops_a_rerun_or_the_page(journal):
    for seed in range(40):
        journal.write_bytes(damage(random.Random(seed), lines(LONG[2])))
        write_page(journal, journal.with_suffix(".html"))
        assert len(run_the_long_program(journal, Talker())) == 8, seed


def test_a_score_that_no_float_holds_does_not_stop_the_page(journal):
    def controller(prompt):
        yield []
        return {"candidates": [{"score": 0.5}, {"score": 10**400}]}

    run_one(controller, journal=journal)
    assert write_page(journal, journal.with_suffix(".html")) == 1
