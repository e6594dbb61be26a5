"""The journal's file: locks, crashes, full disks and other people's files."""

import asyncio
import contextlib
import json
import os
import threading
import time

import pytest

from scaffold import ConfigError, ScaffoldingLlm
from scaffold.core.journal import file
from tests.core.helpers import Puppet, echo, eventually, run_one, run_script, start_script, texts


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "run.jsonl"


def run(journal):
    """Run three prompts in turn, and return those that reached the worker."""
    worker = Puppet()
    with ScaffoldingLlm(echo, worker, journal=journal, max_parallel_requests=1) as llm:
        assert texts(llm.generate(["a", "b", "é"])) == ["a", "b", "é"]
    return worker.prompts


def records(journal):
    return [json.loads(line) for line in journal.read_bytes().splitlines()]


def test_what_is_written_and_what_is_not(tmp_path):
    def controller(prompt):
        return (yield from echo(prompt, data="s3cret", extra_body={"api_key": "s3cret"})).text

    class Private(Puppet):
        fingerprint = "http://user:s3cret@localhost"

    journal = tmp_path / "new folder" / "run.jsonl"
    run_one(controller, Private(), "hello", journal=str(journal))
    header, start, task, end = records(journal)
    assert header == {"format": "scaffold-journal", "version": 2}
    assert start["prompt"] == task["result"]["text"] == end["nodes"][0]["result"] == "hello"
    assert "s3cret" not in journal.read_text()


def test_a_second_run_is_refused_until_the_first_lets_go(journal):
    first = ScaffoldingLlm(echo, Puppet(), journal=journal)
    with pytest.raises(ConfigError, match="in use by another run"):
        run(journal)
    first.shutdown()
    kept = ScaffoldingLlm(echo, Puppet(), journal=journal).generate("a")  # No shutdown.
    assert (kept.text, run(journal)) == ("a", ["b", "é"])


def test_a_cancelled_async_with_still_lets_go(journal):
    class SlowToStop(Puppet):
        async def run_task(self, task):
            try:
                await super().run_task(task)
            finally:
                stopping.set()
                await asyncio.to_thread(left.wait)

    async def use():
        async with llm:
            eventually(lambda: worker.running)

    async def main():
        user = asyncio.create_task(use())
        await asyncio.to_thread(stopping.wait)
        user.cancel()
        await asyncio.wait([user])

    def is_free():
        with contextlib.suppress(ConfigError):
            return run(journal)

    worker, stopping, left = SlowToStop(), threading.Event(), threading.Event()
    llm = ScaffoldingLlm(echo, worker, journal=journal)
    llm.generate_async("hang")
    asyncio.run(main())
    left.set()
    eventually(is_free)


def test_lines_reach_the_disk_during_a_run_and_a_slow_disk_holds_up_nothing(journal, monkeypatch):
    synced, disk = [], threading.Event()

    def fsync(descriptor):
        synced.append(os.fstat(descriptor).st_size)
        disk.wait()

    monkeypatch.setattr(file, "SYNC_SECONDS", 0.005)
    monkeypatch.setattr(os, "fsync", fsync)
    before = set(threading.enumerate())
    with ScaffoldingLlm(echo, Puppet(), journal=journal) as llm:
        try:
            [syncer] = [t for t in set(threading.enumerate()) - before if "journal" in t.name]
            eventually(lambda: synced)
            llm.generate("a")
        finally:
            disk.set()
        eventually(lambda: journal.stat().st_size in synced)
    eventually(lambda: not syncer.is_alive())


def test_a_sync_under_way_does_not_keep_the_lock_past_shutdown(journal, monkeypatch):
    syncing = threading.Event()

    def fsync(descriptor):
        if not syncing.is_set():
            held = os.dup(descriptor)  # The kernel holds the open file, and so its lock, like this.
            syncing.set()
            time.sleep(0.2)
            os.close(held)

    monkeypatch.setattr(file, "SYNC_SECONDS", 0.005)
    monkeypatch.setattr(os, "fsync", fsync)
    with ScaffoldingLlm(echo, Puppet(), journal=journal):
        syncing.wait()
    assert len(run(journal)) == 3


def test_the_lock_dies_with_its_process_though_a_fork_lives_on(journal):
    script = """
        llm = ScaffoldingLlm(echo, Puppet(), journal=sys.argv[1])
        if os.fork() == 0:
            print("locked")
        sys.stdin.read()
    """
    with start_script(script, journal) as process:
        assert process.stdout.readline() == "locked\n"
        with pytest.raises(ConfigError, match="in use"):
            run(journal)
        process.kill()
        process.wait()
        assert len(run(journal)) == 3


def test_a_crash_at_any_byte_loses_only_the_torn_line(journal):
    run(journal)
    whole = journal.read_bytes()
    ends = [index for index, byte in enumerate(whole) if byte == ord("\n")]
    for size in (0, *(end + shift for end in ends for shift in (-9, 0, 1))):
        journal.write_bytes(whole[:size])
        kept = sum(end <= size for end in ends[2::3])
        assert run(journal) == ["a", "b", "é"][kept:]
        assert sum(record.get("type") == "end" for record in records(journal)) == 3


@pytest.mark.parametrize(
    "damage",
    [lambda line: b"\0" * 9, lambda line: line[:-20], lambda line: line.replace(b"task", b"Task")],
)
def test_a_damaged_line_costs_only_itself(journal, caplog, damage):
    run(journal)
    lines = journal.read_bytes().split(b"\n")
    lines[5] = damage(lines[5])
    journal.write_bytes(b"\n".join(lines))
    assert run(journal) == ["b"]
    assert caplog.text.count("damaged line at byte") == 1


def test_a_journal_that_an_editor_or_a_later_release_has_touched(journal, caplog):
    run(journal)
    lines = [json.dumps(record | {"new": 1}, sort_keys=True) for record in records(journal)]
    journal.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    assert (run(journal), caplog.text) == ([], "")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"format": "scaffold-journal", "version": 3}\n{"torn', "version 3.*Upgrade"),
        (b'{"prompt": "my only copy"}', "not a journal"),
        (b"PAR1\xff\x00", "not a journal"),
        ('{"format": "scaffold-journal"}'.encode("utf-16"), "UTF-16"),
    ],
)
def test_a_file_that_we_cannot_read_is_left_alone(journal, content, cause):
    journal.write_bytes(content)
    for _ in range(2):  # The refusal keeps no lock.
        with pytest.raises(ConfigError, match=cause):
            run(journal)
    assert journal.read_bytes() == content


def test_a_path_that_cannot_be_a_journal(journal):
    journal.touch()
    for path, cause in ((journal.parent, "regular file"), (journal / "below", "Not a directory")):
        with pytest.raises(ConfigError, match=cause):
            run(path)


def test_a_full_disk_stops_the_spending_and_loses_nothing(journal):
    script = """
        import resource
        from scaffold.controllers import MajorityVote
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        worker, vote = Puppet(), MajorityVote(n=1)
        llm = ScaffoldingLlm(vote, worker, journal=sys.argv[1], max_parallel_requests=1)
        llm.generate("a")
        whole = open(sys.argv[1]).read()
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) + 20, most))
        for result in llm.generate(["b", "c"]):
            print(result.error)
        assert open(sys.argv[1]).read() == whole
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        print(worker.prompts)
        llm.shutdown()
        worker = Puppet()
        ScaffoldingLlm(vote, worker, journal=sys.argv[1]).generate(["a", "b", "c"])
        print(worker.prompts)
    """
    *errors, before, after = run_script(script, journal)[0].splitlines()
    assert [error.startswith("Cannot write to the journal") for error in errors] == [True, True]
    assert (before, after) == ("['a', 'b']", "['c']")


NO_LOCKS = """
import errno, fcntl
def flock(*arguments):
    raise OSError(errno.{}, "This file system has no locks")
"""


@pytest.mark.parametrize("code", ["ENOSYS", "ENOLCK"])
def test_without_locks_a_second_run_is_refused_and_a_crash_needs_no_cleaning(
    journal, monkeypatch, code
):
    names, source = {}, NO_LOCKS.format(code)
    exec(source, names)
    monkeypatch.setattr("fcntl.flock", names["flock"])
    script = "fcntl.flock = flock\nllm = ScaffoldingLlm(echo, Puppet(), journal=sys.argv[1])\n"
    with start_script(f"{source}{script}print('locked')\nsys.stdin.read()", journal) as process:
        assert process.stdout.readline() == "locked\n"
        with pytest.raises(ConfigError, match="in use by another run"):
            run(journal)
        process.kill()
    with (
        ScaffoldingLlm(echo, Puppet(), journal=journal),
        pytest.raises(ConfigError, match="in use"),
    ):
        run(journal)
    assert len(run(journal)) == 3
    assert list(journal.parent.iterdir()) == [journal]
