"""Version 1 sent a tool turn back without its thought. The stored journal holds `PROGRAMS`."""

import shutil
from pathlib import Path

import pytest

from scaffold import Generation, Reward, RewardTask, ScaffoldingLlm, ToolCall, Worker
from scaffold.controllers import BestOfN, ToolUse

STORED = Path(__file__).parents[1] / "fixtures" / "journal-v1-tools.jsonl"


class Agent(Worker):
    """Thinks before each turn, calls a tool until it has three results, and rates anything."""

    fingerprint = "agent"
    calls = 0

    async def run_task(self, task):
        self.calls += 1
        if isinstance(task, RewardTask):
            return Reward(score=1)
        results = sum(turn["role"] == "tool" for turn in task.messages)
        if results == 3:
            return Generation(text="It is 3.", reasoning="Enough.")
        call = ToolCall(name="echo", arguments={"word": "é"})
        return Generation(text="", reasoning=f"I have {results}.", tool_calls=[call])


def echo(word: str) -> str:
    """Say a word."""
    return word


CALL = {"id": "1", "type": "function", "function": {"name": "echo", "arguments": "{}"}}
OWN_TURNS = [
    {"role": "user", "content": "Go."},
    {"role": "assistant", "content": "", "reasoning_content": "Mine.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "a"},
]
PROGRAMS = {
    "plain": (ToolUse(tools=echo), "Go."),
    "the user's own thought": (ToolUse(tools=echo), OWN_TURNS),
    "rated turns": (ToolUse(BestOfN(n=2, scorer="reward"), tools=echo), "Rate."),
}


def run(journal, method, prompt):
    worker = Agent()
    with ScaffoldingLlm(method, {"generation": worker, "reward": worker}, journal=journal) as llm:
        return llm.generate(prompt).text, worker.calls


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_stored_conversation_resumes_with_no_call(tmp_path, name):
    assert run(shutil.copy(STORED, tmp_path), *PROGRAMS[name]) == ("It is 3.", 0)


def test_a_conversation_that_broke_off_pays_only_for_its_rest(tmp_path):
    journal = tmp_path / "journal.jsonl"
    lines = STORED.read_bytes().splitlines(keepends=True)
    second_turn = next(at for at, line in enumerate(lines) if b"I have 1." in line)
    journal.write_bytes(b"".join(lines[: second_turn + 1]))
    assert run(journal, *PROGRAMS["plain"]) == ("It is 3.", 2)
    assert run(journal, *PROGRAMS["plain"]) == ("It is 3.", 0)
