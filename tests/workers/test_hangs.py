"""A pool leaves a server that hangs, and waits for one that thinks."""

import threading
from contextlib import ExitStack

import pytest

from scaffold.workers import OpenAIWorker, WorkerPool
from scaffold.workers.shared import hangs
from tests.remote.fake_server import HANG, FakeServer, Status, answer, delta
from tests.remote.toy import generate, stream

pytestmark = pytest.mark.timeout(50)  # A scripted hang ends by itself after a minute.

PATIENCE = 0.2
THINKING = 5 * PATIENCE


class Frozen(dict):
    """As a server's `pages`, it holds every GET while `is_frozen()`, until it is thawed."""

    def __init__(self, is_frozen):
        self.is_frozen, self.thawed = is_frozen, threading.Event()

    def get(self, *args):
        if self.is_frozen():
            self.thawed.wait()
        return super().get(*args)


@pytest.fixture
def pooled(monkeypatch):
    monkeypatch.setattr(hangs, "PATIENCE", PATIENCE)
    with ExitStack() as stack:

        def pooled(*replies, frozen=(), never_up=()):
            """A `frozen` server freezes when it gets its first task."""
            servers = [stack.enter_context(FakeServer(reply)) for reply in replies]
            for number in (*frozen, *never_up):
                server = servers[number]
                server.pages = Frozen(server.bodies.__len__ if number in frozen else lambda: True)
                stack.callback(server.pages.thawed.set)
            kind = None if never_up and not frozen else "generic"  # None asks it at the start.
            workers = (OpenAIWorker("model", base_url=each.url, server=kind) for each in servers)
            return stack.enter_context(WorkerPool(workers)), servers

        yield pooled


def test_a_task_leaves_a_server_that_answers_nothing(pooled):
    workers, (hung, _) = pooled([HANG], answer("ok"), frozen=[0])
    assert (generate(workers, "q").text, len(hung.bodies)) == ("ok", 1)
    assert hung.client_left.wait(30)


def test_a_stream_goes_on_from_where_its_server_froze(pooled):
    workers, _ = pooled([delta("a"), HANG], answer("a", "b"), frozen=[0])
    assert stream(workers, "q")[-1].text == "ab"


def test_a_server_that_hangs_from_the_start_holds_up_no_task_and_no_shutdown(pooled):
    workers, _ = pooled([HANG], answer("ok"), never_up=[0])
    assert generate(workers, "q").text == "ok"


@pytest.mark.parametrize("status", [200, 503])
def test_a_model_may_think_in_silence(pooled, monkeypatch, status):
    monkeypatch.setattr(hangs, "PATIENCE", 1.0)  # A busy machine must answer within it.
    workers, (thinking, idle) = pooled([2.0, *answer("deep")], answer("other"))
    thinking.listing = Status(status, {})
    assert (generate(workers, "q").text, idle.bodies) == ("deep", [])


def test_a_task_stays_if_no_server_answers(pooled):
    replies = [THINKING, *answer("deep")], answer("other")
    workers, (_, other) = pooled(*replies, frozen=[0], never_up=[1])
    assert (generate(workers, "q").text, other.bodies) == ("deep", [])


def test_a_server_that_answers_nothing_while_it_works_fails_no_task(pooled):
    workers, (busy, _) = pooled([HANG], Status(404, "No such model."), frozen=[0])
    busy.replies.append([THINKING, *answer("deep")])
    assert (generate(workers, "q").text, len(busy.bodies)) == ("deep", 2)
