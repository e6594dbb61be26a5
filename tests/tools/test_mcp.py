import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from scaffold import (
    ConfigError,
    ParallelProcess,
    ScaffoldingLlm,
    ToolCallTask,
    ToolListTask,
    WorkerError,
)
from scaffold.controllers import Sample, ToolUse
from scaffold.workers import MCPWorker, mcp_tools
from tests.tools.scripted import calls, scripted
from tests.tools.session_server import serve_sessions

COMMAND = [sys.executable, Path(__file__).with_name("mcp_server.py")]


def send(worker, task, timeout=None):
    def controller(prompt):
        return (yield ParallelProcess([task], timeout=timeout))[0]

    with ScaffoldingLlm(controller, {"tools": worker}) as llm:
        return llm.generate("").output


def call(worker, tool, timeout=None, **arguments):
    return send(worker, ToolCallTask(name=tool, arguments=arguments), timeout)


@pytest.fixture(scope="module")
def worker():
    with MCPWorker(COMMAND, env={"GIVEN": "yes"}) as worker:
        yield worker
        last = int(call(worker, "pid"))
    assert not psutil.pid_exists(last)


def test_lists_and_calls(worker):
    add = send(worker, ToolListTask())[0]["function"]
    assert (add["name"], add["description"]) == ("add", "Add two numbers.")
    assert add["parameters"]["required"] == ["a", "b"]
    assert call(worker, "add", a=2, b=3) == "5"
    assert call(worker, "picture") == "[image]"


def test_the_server_gets_only_the_variables_given(worker):
    assert call(worker, "variable", name="GIVEN") == "yes"
    assert call(worker, "variable", name="PYTEST_VERSION") == "unset"


def test_a_call_that_raises_or_hangs_leaves_the_server_as_it_is(worker):
    before = call(worker, "pid")
    with pytest.raises(WorkerError, match="not today"):
        call(worker, "refuse")
    with pytest.raises(TimeoutError):
        call(worker, "hang", timeout=0.1)
    assert call(worker, "pid") == before


def test_a_frozen_server_is_replaced(worker, monkeypatch):
    monkeypatch.setattr(mcp_tools, "PROBE_SECONDS", 0.2)
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.1)
    before = int(call(worker, "pid"))
    with pytest.raises(TimeoutError):
        call(worker, "freeze", timeout=0.5)
    assert int(call(worker, "pid")) != before
    assert not psutil.pid_exists(before)


def test_a_server_that_dies_costs_one_call(worker):
    model = scripted(calls(("die", {})), calls(("add", {"a": 1}), ("add", {"a": 1, "b": 2})))
    with ScaffoldingLlm(ToolUse(), {"generation": model, "tools": worker}) as llm:
        died, invalid, added = llm.generate("Go.").text.splitlines()
    assert died.startswith("Error: The MCP server")
    assert invalid == "Error: Wrong arguments for add: 'b' is a required property"
    assert added == "3"


def test_a_server_that_died_while_idle_costs_no_request(worker):
    psutil.Process(int(call(worker, "pid"))).kill()
    assert send(worker, ToolListTask())[0]["function"]["name"] == "add"


@pytest.fixture
def old_worker():
    with serve_sessions() as url, MCPWorker(url, headers={"Authorization": "key"}) as worker:
        yield worker


def test_every_page_of_tools_is_listed(old_worker):
    assert [tool["function"]["name"] for tool in send(old_worker, ToolListTask())] == ["a", "b"]


def test_a_result_may_be_large_and_need_not_fit_its_schema(old_worker):
    assert call(old_worker, "a", size=2_000_000) == "x" * 2_000_000


@pytest.mark.timeout(60)
def test_a_frozen_session_is_replaced(old_worker, monkeypatch):
    monkeypatch.setattr(mcp_tools, "PROBE_SECONDS", 0.1)
    monkeypatch.setattr("mcp.client.streamable_http._TERMINATION_GRACE_SECONDS", 0.1)
    assert call(old_worker, "a", size=1) == "x"
    with pytest.raises(TimeoutError):
        call(old_worker, "freeze", timeout=0.3)
    assert call(old_worker, "a", size=1) == "x"


def test_missing_or_misshapen_credentials_are_named():
    with serve_sessions() as url:
        with MCPWorker(url) as worker, pytest.raises(WorkerError, match="HTTP 401"):
            send(worker, ToolListTask())
        with pytest.raises(ConfigError, match="Authorization") as refused:
            MCPWorker(url, headers={"Authorization": "secret\n"})
    assert "secret" not in str(refused.value)


def test_http():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, number = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", listener.fileno()
        process = subprocess.Popen([*COMMAND, str(number)], pass_fds=[number])
    try:
        with MCPWorker(f"{url}?key=secret", headers={"X-Team": "blue"}) as worker:
            assert call(worker, "header", name="x-team") == "blue"
            with pytest.raises(TimeoutError):
                call(worker, "hang", timeout=0.1)
            assert call(worker, "add", a=2, b=3) == "5"
            with pytest.raises(WorkerError, match="failed"):
                call(worker, "die")
            with pytest.raises(WorkerError, match="Cannot connect") as refused:
                call(worker, "add", a=2, b=3)
            assert "secret" not in f"{refused.value} {worker.fingerprint}"
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("command", "timeout", "cause"),
    [
        ("no-such-program --flag", 60, "no-such-program: FileNotFoundError"),
        ([sys.executable, "-c", "pass"], 60, "closed"),
        ([sys.executable, "-c", "import sys; sys.stdin.read()"], 0.2, "in time"),
    ],
)
def test_a_server_that_never_comes_up(command, timeout, cause):
    worker = MCPWorker(command, connect_timeout=timeout)
    with worker, pytest.raises(WorkerError, match=cause):
        send(worker, ToolListTask())


def test_options_of_the_other_transport_are_refused():
    with pytest.raises(ConfigError, match="headers"):
        MCPWorker("server", headers={})
    with pytest.raises(ConfigError, match="env"):
        MCPWorker("http://127.0.0.1/mcp", env={})


def test_smollm2_calls_a_real_server(smol):
    method = ToolUse(Sample(temperature=0, max_tokens=32), max_turns=2)
    with (
        MCPWorker(COMMAND, env={"ONLY_ADD": "1"}) as tools,
        ScaffoldingLlm(method, {"generation": smol, "tools": tools}) as llm,
    ):
        result = llm.generate("Use the add tool to add 17 and 25.")
    [made] = result.output.candidates[0].generation.tool_calls
    assert (made.name, made.arguments) == ("add", {"a": 17, "b": 25})
    [node] = [node for node in result.trace.walk() if isinstance(node.task, ToolCallTask)]
    assert node.result == "42"
    assert "42" in result.text


def test_an_edited_server_is_not_replayed(tmp_path):
    (tmp_path / "server.py").write_text(
        "from mcp.server import MCPServer\nfrom facts import CAPITAL\nserver = MCPServer('atlas')\n"
        "@server.tool()\ndef capital() -> str:\n    return CAPITAL\nserver.run()\n"
    )

    def ask(prompt):
        return (yield ToolCallTask(name="capital"))

    for capital, is_replayed in [("Bonn", False), ("Berlin", False), ("Bonn", True)]:
        (tmp_path / "facts.py").write_text(f"CAPITAL = {capital!r}")
        with (
            MCPWorker([sys.executable, "server.py"], cwd=tmp_path) as tools,
            ScaffoldingLlm(ask, {"tools": tools}, journal=tmp_path / "run.jsonl") as llm,
        ):
            result = llm.generate("")
        assert (result.text, result.trace.children[0].replayed) == (capital, is_replayed)
