"""Signals, exits, forks and notebooks, each in a real process."""

import signal
import sys

from jupyter_client.manager import KernelManager

from tests.core.helpers import run_script, start_script


def test_ctrl_c_cancels_the_work_and_the_next_call_is_clean():
    script = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        worker = Puppet()
        llm = ScaffoldingLlm(echo, worker)
        def report():
            eventually(lambda: worker.running)
            print("running")
        slow = ["hang"] * 100
        for call in (
            lambda: llm.generate(slow),
            lambda: list(llm.generate_iter(slow)),
            lambda: llm.generate("hang"),
        ):
            try:
                threading.Timer(0.1, report).start()
                call()
            except KeyboardInterrupt:
                print(llm.generate("clean@1").text, worker.running)
    """
    with start_script(script) as process:
        try:
            for _ in range(3):
                assert process.stdout.readline() == "running\n"
                process.send_signal(signal.SIGINT)
                assert process.stdout.readline() == "clean 0\n"
            assert process.communicate(timeout=60) == ("", "")
        finally:
            process.kill()


def test_a_script_exits_quietly_without_shutdown():
    assert run_script("""
        stuck = []
        def block(task):
            stuck.append(task)
            time.sleep(600)
        workers = {"generation": Puppet(), "thread": FunctionWorker(block)}
        llm = ScaffoldingLlm(echo, workers, max_parallel_requests=2)
        handles = [llm.generate_async("hang", worker_tag=tag) for tag in [*workers] * 2]
        eventually(lambda: stuck)
    """) == ("", "")


def test_a_forked_child_makes_its_own_llm_on_the_same_worker():
    out, _ = run_script("""
        worker = FunctionWorker(lambda task: task.prompt, max_concurrency=2)
        with ScaffoldingLlm(echo, worker) as llm:
            llm.generate("before")
            if os.fork() == 0:
                try:
                    llm.generate("q")
                except ConfigError as error:
                    print(error)
                print(ScaffoldingLlm(echo, worker).generate("child").text)
                sys.exit()
            os.wait()
            print(llm.generate("parent").text)
    """)
    refusal, *answers = out.splitlines()
    assert "before a fork" in refusal
    assert answers == ["child", "parent"]


CELL = """
from scaffold import GenerationTask, ScaffoldingLlm
from scaffold.workers import FunctionWorker

def shout(prompt):
    return (yield GenerationTask(prompt=prompt))

llm = ScaffoldingLlm(shout, FunctionWorker(lambda task: task.prompt.upper()))
print(llm.generate("blocking").text, (await llm.generate_async("awaited")).text)
llm.generate("<b>shown</b>")
"""


def test_in_a_jupyter_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=tmp_path)
    client, messages = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(120)
        reply = client.execute_interactive(CELL, timeout=120, output_hook=messages.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply["content"]
    contents = [message["content"] for message in messages]
    assert "".join(content.get("text", "") for content in contents) == "BLOCKING AWAITED\n"
    [shown] = [content["data"]["text/html"] for content in contents if "data" in content]
    assert r"\u003cB&gt;SHOWN" in shown
    assert "GenerationTask" in shown
