"""Huge bodies, and clients that stop sending or reading."""

import json
import logging
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from scaffold.controllers import Sample
from scaffold.server import listener
from scaffold.workers import FunctionWorker
from tests.server.harness import Parrot, eventually, serving, user

METHODS = {"sample": Sample()}
MORE_THAN_SOCKETS_HOLD = "x" * 200_000


def stalled_client(site, *, stream=True, withheld=0):
    """Sends a request, but for its last `withheld` bytes, and reads nothing."""
    body = json.dumps({"messages": user("q"), "stream": stream}).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    sock.settimeout(60)
    sock.connect(("127.0.0.1", site.port))
    sock.sendall(head.encode() + body[: len(body) - withheld])
    return sock


def long_winded():
    return FunctionWorker(lambda task: MORE_THAN_SOCKETS_HOLD if task.prompt == "q" else "short")


def test_clients_that_stop_reading_keep_their_places_and_end_quietly(caplog, monkeypatch):
    monkeypatch.setattr(listener, "_LAST_SECONDS", 0)
    with ExitStack() as clients, serving(long_winded(), METHODS, requests=10) as site:
        clients.enter_context(stalled_client(site, withheld=1))
        for index in range(10):
            clients.enter_context(stalled_client(site, stream=index > 2))
        eventually(lambda: site.metric("requests_total") == 10)
        assert site.metric("active_requests") == 10
        assert site.send({"messages": user("hi")})[0] == 429
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_stops_reading_is_dropped(stream):
    with (
        serving(long_winded(), METHODS, requests=1, stall_seconds=0.2) as site,
        stalled_client(site, stream=stream),
    ):
        eventually(lambda: site.metric("requests_total") == 1)
        eventually(lambda: site.send({"messages": user("hi")})[0] == 200)


def test_a_client_that_stops_sending_gets_a_408():
    with (
        serving(Parrot(), METHODS, stall_seconds=0.1) as site,
        stalled_client(site, withheld=1) as sock,
    ):
        assert sock.recv(100).startswith(b"HTTP/1.1 408")


UNDER_A_CAP = """
import resource
from pydantic import ValidationError
from scaffold import ConfigError
from scaffold.controllers import MajorityVote
from scaffold.server.bodies import ChatBody, CompletionBody
from scaffold.server.responses.body import ResponseBody

size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 100 * 2**20,) * 2)
many, names = [-100] * 300_000, dict.fromkeys(map(str, range(100_000)), 1)
chat = {"messages": [{"role": "user"}]}
for kind, fields in [
    (CompletionBody, {"prompt": many}),
    (CompletionBody, {"prompt": [[-100]] * 300_000}),
    (CompletionBody, {"prompt": "a", "stop": [None] * 300_000}),
    (CompletionBody, {"prompt": "a", **names}),
    (ChatBody, {"messages": many}),
    (ChatBody, {"messages": [{"role": "user", "tool_calls": many}]}),
    (ChatBody, {**chat, "tools": many}),
    (ChatBody, {**chat, "chat_template_kwargs": names}),
    (ResponseBody, {"input": many}),
    (ResponseBody, {"input": [{"type": "reasoning", "summary": many}]}),
    (ResponseBody, {"input": "a", "tools": many}),
    (ResponseBody, {"input": "a", "text": names}),
    (ResponseBody, {"input": "a", "metadata": names}),
]:
    try:
        kind.model_validate(fields)
    except ValidationError as error:
        print(error.error_count())
try:
    MajorityVote(n=100_000_000)
except ConfigError:
    print(1)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_huge_values_are_refused_at_their_first_fault_under_a_cap_on_memory():
    command = [sys.executable, "-c", UNDER_A_CAP]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.stdout.split() == ["2", "2", *"1" * 12], done.stderr
