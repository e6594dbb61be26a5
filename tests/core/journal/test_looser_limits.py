"""Version 1 sent some pieces without the limits in their worker's defaults.

The stored journal holds `PROGRAMS` as version 1 ran them, and then one request of version 2.
"""

import shutil
from pathlib import Path

import pytest

from scaffold import Generation, ScaffoldingLlm, Usage, Worker
from scaffold.controllers import BeamSearch, BudgetForcing, Sample

STORED = Path(__file__).parents[1] / "fixtures" / "journal-v1-defaults.jsonl"
ANSWER = "It is 4.\nQ: And then?"


class Thinker(Worker):
    """Writes a character a token, and keeps to its task's limits."""

    fingerprint = "thinker"

    def __init__(self, **defaults):
        self.defaults, self.calls = defaults, 0

    async def run_task(self, task):
        self.calls += 1
        text = ANSWER if task.prefix else "One step.\n\n"
        for stop in task.stop or ():
            text = text.partition(stop)[0]
        kept = text[: task.max_tokens]
        reason = "stop" if kept == text else "length"
        return Generation(text=kept, finish_reason=reason, usage=Usage(completion_tokens=len(kept)))


BEAM = BeamSearch(n=1, max_steps=2, scorer=lambda task: 1)
FORCING = BudgetForcing(min_thinking_tokens=15)
PROGRAMS = {
    "search within the cap": (BEAM, {"max_tokens": 100}),
    "search past the cap": (BEAM, {"max_tokens": 25}),
    "forcing within the cap": (FORCING, {"max_tokens": 100}),
    "forcing past the cap": (FORCING, {"max_tokens": 28}),
    "forcing without the stop": (FORCING, {"stop": "User:"}),
    "forcing past the stop": (FORCING, {"stop": ["\nQ:"]}),
}
# A thought that the cap now cuts is followed by a call for the answer, which version 1 never made.
NEW_CALLS = {"search past the cap": 1, "forcing past the cap": 2, "forcing past the stop": 1}


def run(journal, prompt, method, defaults, **fields):
    worker = Thinker(**defaults)
    with ScaffoldingLlm(method, worker, journal=journal) as llm:
        return llm.generate(prompt, **fields).text, worker.calls


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_a_call_that_passed_a_default_limit_is_made_again(tmp_path, name):
    journal = shutil.copy(STORED, tmp_path)
    text, _ = run(None, name, *PROGRAMS[name])
    assert run(journal, name, *PROGRAMS[name]) == (text, NEW_CALLS.get(name, 0))
    assert run(journal, name, *PROGRAMS[name]) == (text, 0)


def test_a_lower_cap_runs_a_later_version_s_call_afresh(tmp_path):
    journal = shutil.copy(STORED, tmp_path)
    assert run(journal, "later", Sample(), {"max_tokens": 100})[1] == 0
    assert run(journal, "later", Sample(), {"max_tokens": 100}, max_tokens=50)[1] == 1


def test_another_temperature_runs_afresh(tmp_path):
    journal = shutil.copy(STORED, tmp_path)
    name = "forcing within the cap"
    assert run(journal, name, *PROGRAMS[name], temperature=0.1)[1] == 2
