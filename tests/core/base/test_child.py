import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from scaffold.core.base.child import Child
from scaffold.core.base.errors import WorkerError

pytestmark = pytest.mark.timeout(120)

TARGETS = """
import ctypes, os, subprocess, sys

def serve(channel):
    print("a stray print")
    os.write(1, b"a stray write")
    while True:
        channel.send(channel.receive())

def fail(channel):
    channel.send("last words")
    raise ValueError("no such model")

def stuck(channel):
    helper = subprocess.Popen(["sleep", "300"])
    channel.send(helper.pid)
    ctypes.PyDLL(None).sleep(300)  # PyDLL keeps the GIL

def origins(channel):
    import random, scaffold
    channel.send((random.__file__, scaffold.__file__))
"""


@pytest.fixture(autouse=True)
def targets(tmp_path, monkeypatch):
    (tmp_path / "targets.py").write_text(TARGETS)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def script(tmp_path):
    """Start a script, which has no `__main__` guard, as a terminal's foreground job would be."""
    started = []

    def start(body):
        path = tmp_path / "script.py"
        header = "import os, sys, time\nfrom scaffold.core.base.child import Child\n"
        path.write_text(header + textwrap.dedent(body))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-u", path]
        started.append(subprocess.Popen(command, text=True, process_group=0, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def assert_gone(*pids):
    deadline = time.monotonic() + 30
    for pid in map(int, pids):
        try:
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"process {pid} is still running"
                time.sleep(0.01)
        except psutil.NoSuchProcess:
            pass


def test_messages_survive_prints_threads_and_time_outs(capfd):
    with ThreadPoolExecutor(1) as pool:
        child = pool.submit(Child, "targets:serve").result()  # its thread ends here
    with child, ThreadPoolExecutor(4) as pool:
        with pytest.raises(TimeoutError):
            child.receive(0.01)
        for number in range(20):
            pool.submit(child.send, (number, b"x" * 100_000))
        assert sorted(child.receive(60)[0] for _ in range(20)) == list(range(20))

        big = os.urandom(1 << 20)
        os.kill(child.pid, signal.SIGSTOP)
        with pytest.raises(TimeoutError):
            child.send(big, 0.05)
        os.kill(child.pid, signal.SIGCONT)
        pool.submit(child.send, None)
        assert [child.receive(60), child.receive(60)] == [big, None]
    out, err = capfd.readouterr()
    assert out == ""
    assert "a stray print" in err


def test_every_call_after_a_failure_carries_the_traceback():
    with Child("targets:fail") as child:
        assert_gone(child.pid)
        with pytest.raises(WorkerError, match=r"(?s)in fail.*ValueError: no such model"):
            child.send(1)
        assert child.receive() == "last words"
        with pytest.raises(WorkerError, match="no such model"):
            child.receive()


def test_a_target_that_cannot_be_imported_is_reported():
    with Child("absent_module:serve") as child, pytest.raises(WorkerError, match="No module named"):
        child.receive(60)


def test_a_missing_interpreter_is_reported_and_leaks_nothing(monkeypatch, tmp_path):
    me = psutil.Process()
    before = set(me.children())
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    with pytest.raises(WorkerError, match=r"Could not start.*absent"):
        Child("targets:serve")
    assert set(me.children()) <= before


def test_kill_wakes_a_waiting_thread_and_ends_grandchildren():
    with Child("targets:stuck") as child, ThreadPoolExecutor(1) as pool:
        grandchild = child.receive(60)
        waiting = pool.submit(child.receive)
        child.kill()
        with pytest.raises(WorkerError, match="signal 9"):
            waiting.result(60)
        assert not child.alive
        assert_gone(grandchild)
        with pytest.raises(WorkerError):
            child.send(1)


def test_kill_does_not_close_the_traceback_pipe_under_a_reader():
    reading, killed = threading.Event(), threading.Event()
    with Child("targets:stuck") as child, ThreadPoolExecutor(1) as pool:
        child.receive(60)
        descriptor = child._errors.fileno()

        def stalled_read():
            reading.set()
            killed.wait(0.5)
            os.fstat(descriptor)

        child._errors = SimpleNamespace(read=stalled_read)
        os.kill(child.pid, signal.SIGKILL)
        waiting = pool.submit(child.receive)
        assert reading.wait(60)
        child.kill()
        killed.set()
        with pytest.raises(WorkerError, match="signal 9"):
            waiting.result(60)


def test_a_forgotten_child_is_killed():
    assert_gone(Child("targets:serve").pid)


def test_files_in_the_working_folder_shadow_nothing(tmp_path, monkeypatch):
    for name in ("random", "scaffold", "pkgutil"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")
    with Child("targets:origins") as child:
        assert not any(path.startswith(str(tmp_path)) for path in child.receive(60))


@pytest.mark.parametrize("ending", ["exit", "ctrl-c", "sigkill"])
def test_a_stuck_child_ends_quietly_with_its_parent(script, ending):
    parent = script("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        child = Child("targets:stuck")
        try:
            print(child.pid, child.receive())
            sys.stdin.read()
        except KeyboardInterrupt:
            print(child.alive)
    """)
    pids = parent.stdout.readline().split()
    assert len(pids) == 2
    if ending != "exit":
        os.killpg(parent.pid, signal.SIGINT if ending == "ctrl-c" else signal.SIGKILL)
        parent.wait(60)
    assert parent.communicate(timeout=60) == ("True\n" if ending == "ctrl-c" else "", "")
    assert_gone(*pids)


def test_a_fork_neither_uses_nor_kills_nor_keeps_its_ancestors_child(script):
    parent = script("""
        child = Child("targets:serve")
        if os.fork() == 0:
            try:
                child.send("from the fork")
            except Exception as error:
                print(child.alive, error)
            child.kill()
            sys.exit()
        os.wait()
        child.send("mine")
        print(child.receive())
        stuck = Child("targets:stuck")
        stuck.receive()
        if os.fork() == 0:
            print(stuck.pid)
        sys.stdin.read()
    """)
    refusal = parent.stdout.readline()
    assert refusal.startswith("False")
    assert "before a fork" in refusal
    assert parent.stdout.readline() == "mine\n"
    pid = parent.stdout.readline()
    parent.kill()  # the second fork lives on until its input is closed
    assert_gone(pid)


def test_a_parent_without_standard_input(script):
    parent = script("""
        os.close(0)
        child = Child("targets:serve")
        child.send("fine")
        print(child.receive())
    """)
    assert parent.communicate(timeout=60)[0] == "fine\n"
