"""Runs, kills, outages, full disks and changed flags in random order, against real processes."""

import json
import os
import random
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from scaffold.runs.output.stored import stored_rows
from tests.core.helpers import start_script
from tests.remote.fake_server import DROP, HANG, FakeServer, Status, answer, delta

QUESTIONS = 12
# Each command runs in a fork of this process, which spares it the imports.
LAUNCHER = """
    import json, resource
    import openai, scaffold.workers.remote.worker, scaffold.core.journal.attempt
    from scaffold.cli.main import main
    openai.DefaultAioHttpClient()
    for line in sys.stdin:
        folder, room, arguments = json.loads(line)
        if (pid := os.fork()) == 0:
            print(os.getpid())
            os.chdir(folder)
            log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(log, 1), os.dup2(log, 2)
            if room:
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
            os._exit(main(arguments))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


@pytest.fixture(scope="module")
def launcher():
    with start_script(LAUNCHER) as process:
        yield process


class World:
    """One output, and two addresses at which its model is served."""

    def __init__(self, launcher, folder, output, stack):
        self.launcher, self.folder, self.output = launcher, folder, output
        self.servers = [stack.enter_context(FakeServer(self.reply)) for _ in range(2)]
        self.finished, self.paid_twice, self.held = set(), [], {}
        self.serve("/step-1")
        rows = [{"question": f"Say {n}.", "gold": n} for n in range(QUESTIONS)]
        (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def serve(self, root):
        for server in self.servers:
            card = {"id": "model", "root": root, "created": len(server.bodies)}
            server.listing = Status(200, {"data": [card]})

    def reply(self, body):
        self.patience -= 1
        if self.patience < 0 and self.fault == "outage":
            return Status(503, "Restarting.")
        if self.patience < 0 and self.fault == "drop":
            return [delta("The"), DROP]
        if self.patience == -1 and self.fault in ("SIGKILL", "SIGINT"):
            os.kill(self.pid, getattr(signal, self.fault))
        if self.patience < 0 and self.fault in ("SIGKILL", "SIGINT"):
            return [HANG]
        call = json.dumps(body, sort_keys=True)
        if call in self.finished:
            self.paid_twice.append(call)
        if self.fault != "full disk":  # Then a call can end with no room to keep it.
            self.finished.add(call)
        return answer("The answer is ", body["messages"][-1]["content"].removeprefix("Say "))

    def run(self, limit, *flags, fault=None, patience=0, room=0, moved=False, method="vote"):
        """The exit code. With one call at a time, all before a fault have finished."""
        self.fault, self.patience = fault, patience
        kind = ["run", "--method", "vote"] if "." in self.output else ["eval", "--method", method]
        vote = ["-n", 2, "-O", "early_stop=false"] if "vote" in kind[-1] else []
        arguments = [
            *(*kind, *vote, "in.jsonl", "-o", self.output, "--limit", limit, "--seed", 1, *flags),
            *("-m", "model", "--base-url", self.servers[moved].url),
            *("--model-option", "max_concurrency=1", "--model-option", "max_retries=0"),
        ]
        print(
            json.dumps([str(self.folder), room, [*map(str, arguments)]]), file=self.launcher.stdin
        )
        self.launcher.stdin.flush()
        self.pid = int(self.launcher.stdout.readline())
        code = int(self.launcher.stdout.readline())
        self.check()
        return code

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def files(self):
        path = self.folder / self.output
        return [path] if path.suffix else sorted(path.glob("*.jsonl"))

    def check(self):
        now = {}
        for path in self.files:
            for number, row in enumerate(stored_rows(path)):
                if not row["error"]:
                    assert row["text"] == f"The answer is {number}."
                    usage = json.loads(row["usage"]) if path.suffix == ".csv" else row["usage"]
                    now[path.name, number] = usage["completion_tokens"]
        if (report := self.folder / self.output / "eval.json").exists():
            report = json.loads(report.read_text())
            for part in (report, *report.get("earlier", ())):
                now |= {("report", line["method"]): line["correct"] for line in part["results"]}
        lost = [name for name, amount in self.held.items() if now.get(name, -1) < amount]
        assert (lost, self.paid_twice) == ([], []), self.log
        self.held = now


@pytest.mark.parametrize(("seed", "output"), [*enumerate(["out.csv", "evaluation"])])
def test_no_answer_is_lost_and_no_call_is_paid_twice(launcher, tmp_path, seed, output):
    rng = random.Random(seed)
    events = ["SIGKILL", "SIGKILL", "SIGINT", "outage", "drop", "full disk", "lower limit"]
    events += ["temperature", "moved", "checkpoint", "no record", "other methods"]
    with ExitStack() as stack:
        world, limit = World(launcher, tmp_path, output, stack), 2
        assert world.run(limit) == 0, world.log
        for event in rng.sample(events, len(events)):
            match event:
                case "lower limit":
                    assert world.run(1) == 2
                case "temperature":
                    assert world.run(limit, "--temperature", 0.3) == 2
                case "checkpoint":
                    world.serve("/step-2")
                    assert world.run(limit + 1) == 2
                    assert "showed root=/step-1, and now shows root=/step-2" in world.log
                    world.serve("/step-1")
                case "moved":
                    assert world.run(limit, moved=True) == 2
                    advice = world.log.partition("add ")[2].partition(". ")[0].split()
                    limit += 1
                    assert world.run(limit, *advice, moved=True) == 0, world.log
                case "no record":
                    record = Path(f"{world.files[0]}.run.json")
                    record.rename(tmp_path / "away")
                    assert world.run(limit) == 2
                    (tmp_path / "away").rename(record)
                case "other methods":
                    limit += 1
                    assert world.run(limit, method="sample") == 0, world.log
                case "full disk":
                    size = Path(f"{world.files[-1]}.journal").stat().st_size
                    world.run(limit := limit + 1, fault=event, room=rng.randrange(1, size + 999))
                case _:
                    limit += 1
                    assert world.run(limit, fault=event, patience=rng.randrange(2)) != 2, world.log
        for method in ("sample", "vote"):
            assert world.run(QUESTIONS, method=method) == 0, world.log
        assert sum(name[0] != "report" for name in world.held) == QUESTIONS * len(world.files)
