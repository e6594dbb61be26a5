"""What the first release stored from each kind of worker resumes whole, and pays for nothing."""

import json
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest

from scaffold.cli import user_code
from scaffold.core.scheduler.call import Call
from tests.cli.stored_runs import COMMANDS, UNNAMED, arguments, holds, save_models

STORED = Path(__file__).parent / "fixtures" / "models-1"
URL = json.loads((STORED / "remote-vote.jsonl.run.json").read_text())["settings"][
    "generation_fingerprint"
].removeprefix("model at ")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_models(folder)
    return folder


@pytest.fixture(autouse=True)
def sent(monkeypatch):
    """The tasks that were not replayed, and the addresses that were tried. Neither gets through."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    tasks, send = [], Call.send

    async def refuse(call, task, *rest):
        if task.worker_tag == "call":
            return await send(call, task, *rest)
        tasks.append(task)
        raise AssertionError("A finished call was made again.")

    def connect(self, address):
        tasks.append(address)
        raise ConnectionRefusedError

    monkeypatch.setattr(Call, "send", refuse)
    monkeypatch.setattr(socket.socket, "connect", connect)
    return tasks


@pytest.mark.parametrize("output", COMMANDS)
def test_a_finished_run_resumes_whole_with_no_call(command, models, sent, output):
    shutil.copytree(models, ".", dirs_exist_ok=True)
    outcome = command(*arguments(COMMANDS[output], output, URL))
    assert (outcome.code, sent) == (0, []), outcome.err
    for stored in STORED.glob(f"{output}/*.jsonl" if output.endswith("eval") else output):
        name = stored.relative_to(STORED)
        if output == "local-vote.json":  # A sample that was cut had won with a stray digit.
            now, then = (json.loads(path.read_bytes()) for path in (name, stored))
            assert [row | {"text": ""} for row in now] == [
                row | {"text": "", "output_answer": None} for row in then
            ]
        elif output == "remote-eval":  # Its rows have gained columns.
            now, then = ([*map(json.loads, p.read_text().splitlines())] for p in (name, stored))
            assert holds(now, then)
        else:
            assert name.read_bytes() == stored.read_bytes()
        assert command("view", name, "-o", "page.html").code == 0
        assert "What is 4 + 4?" in Path("page.html").read_text()


def test_an_unnamed_workers_output_stays_whole_and_resumes_as_the_message_says(command, sent):
    line = command(*arguments(UNNAMED, "unnamed.jsonl")).mistake
    assert Path("unnamed.jsonl").read_bytes() == (STORED / "unnamed.jsonl").read_bytes()
    [advice] = re.findall(r"FunctionWorker\(fn, name='.*?'\)", line)
    source = Path("mine.py").read_text()
    Path("mine.py").write_text(f"{source}fn = guess\nunnamed = {advice}\n")
    user_code._import.cache_clear()
    del sys.modules["mine"]
    assert (command(*arguments(UNNAMED, "unnamed.jsonl")).code, sent) == (0, [])
    assert Path("unnamed.jsonl").read_bytes() == (STORED / "unnamed.jsonl").read_bytes()


@pytest.mark.parametrize("output", ["remote-vote.jsonl", "remote-eval"])
def test_a_stored_run_resumes_at_another_address_as_the_message_says(command, sent, output):
    moved = arguments(COMMANDS[output], output, "http://127.0.0.1:9/v1")
    assert f"add --model-option same_as={URL}." in command(*moved).mistake
    assert (command(*moved, "--model-option", f"same_as={URL}").code, sent) == (0, [])
