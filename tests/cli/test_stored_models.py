"""What the first release stored from each kind of worker resumes whole, and pays for nothing."""

import json
import shutil
from pathlib import Path

import pytest

from scaffold.core.call import Call
from tests.cli.stored_runs import COMMANDS, arguments, save_models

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
    """The tasks that were not replayed. They fail, so nothing goes to the recorded address."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    tasks, send = [], Call._send

    async def refuse(call, task, *rest):
        if task.worker_tag == "call":
            return await send(call, task, *rest)
        tasks.append(task)
        raise AssertionError("A finished call was made again.")

    monkeypatch.setattr(Call, "_send", refuse)
    return tasks


@pytest.mark.parametrize("output", [name for name in COMMANDS if "remote" not in name])
def test_a_finished_run_resumes_whole_with_no_call(command, models, sent, output):
    shutil.copytree(models, ".", dirs_exist_ok=True)
    outcome = command(*arguments(COMMANDS[output], output, URL))
    assert (outcome.code, sent) == (0, []), outcome.err
    for stored in STORED.glob(f"{output}/*.jsonl" if output.endswith("eval") else output):
        name = stored.relative_to(STORED)
        assert name.read_bytes() == stored.read_bytes()
        assert command("view", name, "-o", "page.html").code == 0
        assert "What is 4 + 4?" in Path("page.html").read_text()
