"""Limits on the rate of requests. Long runs go by a clock of the test's own."""

import asyncio
import math
import selectors
import threading
from collections import Counter
from itertools import pairwise

import pytest

from benchmarks.overhead.rate_limit import fixed_window, token_bucket
from scaffold import ConfigError, GenerationTask, Usage, WorkerError
from scaffold.workers import OpenAIWorker
from scaffold.workers.remote.errors import Transient
from scaffold.workers.remote.pacing.pacer import Pacer
from scaffold.workers.remote.pacing.retries import Deadline, Retries
from scaffold.workers.remote.pacing.waits import until_reset
from tests.remote.fake_server import Status, answer
from tests.remote.toy import generate, run

TASK = GenerationTask(prompt="Hi")


class Skipping(selectors.DefaultSelector):
    """Moves its clock on where an event loop would sleep."""

    now = 0.0

    def select(self, timeout=None):
        self.now += max(timeout, 1e-6)
        return []


def simulate(server, calls, *, task=TASK, limits=(None, None), timeout=None, used=None):
    """The time of each request that `server(now)` took, and each call's error or None."""
    taken = []

    async def attempt(pacer, deadline):
        async with pacer.request(task, deadline) as ticket:
            now = loop.time()
            refusal = server(now)
            await asyncio.sleep(0.05)
            if refusal:
                raise refusal
            taken.append(now)
            pacer.taken(ticket)
            ticket.used = used

    async def call(pacer, slots):
        async with slots, (deadline := Deadline(timeout)).enforced():
            await Retries(2).run(lambda: attempt(pacer, deadline))

    async def main():
        pacer, slots = Pacer(*limits), asyncio.Semaphore(256)
        return await asyncio.gather(
            *(call(pacer, slots) for _ in range(calls)), return_exceptions=True
        )

    loop = asyncio.SelectorEventLoop(selector := Skipping())
    loop.time = lambda: selector.now
    try:
        return taken, loop.run_until_complete(main()), selector.now
    finally:
        loop.close()


def refusing(limit, hint=lambda wait: None):
    return lambda now: (wait := limit(now)) and Transient("Too many.", 429, hint(wait))


@pytest.mark.parametrize("hint", [math.ceil, float, lambda wait: None], ids=["up", "exact", "none"])
@pytest.mark.parametrize("kind", [token_bucket, fixed_window])
def test_calls_use_most_of_a_rate_that_nobody_told_them(kind, hint):
    _, errors, seconds = simulate(refusing(kind(20, 1), hint), 1000, timeout=10)
    assert errors == [None] * 1000
    assert 1000 / seconds > 0.8 * 20


def test_calls_outlast_a_limit_by_the_minute_that_gives_no_hint():
    _, errors, seconds = simulate(refusing(fixed_window(15, 60)), 60)
    assert errors == [None] * 60
    assert seconds < 4 * 60


def test_calls_speed_up_again_when_the_limit_is_gone():
    limit = refusing(token_bucket(5, 1))
    taken, _, _ = simulate(lambda now: now < 10 and limit(now), 3000)
    by_second = Counter(map(int, taken))
    assert by_second[8] < 10
    assert max(by_second.values()) > 50


@pytest.mark.parametrize("served", [0, 1])
def test_a_server_that_refuses_everything_fails_the_calls_in_the_end(served):
    counts = iter(range(served))
    _, errors, seconds = simulate(
        lambda now: next(counts, None) is None and Transient("Too many.", 429), 1000
    )
    assert sum(isinstance(error, Transient) for error in errors) == 1000 - served
    assert seconds < 120


def test_requests_a_minute_are_evenly_spaced_and_the_wait_is_no_part_of_the_timeout():
    taken, errors, _ = simulate(lambda now: None, 100, limits=(120, None), timeout=1)
    assert errors == [None] * 100
    assert [after - before for before, after in pairwise(taken)] == pytest.approx(
        [0.5] * 99, abs=0.001
    )


@pytest.mark.parametrize(("written", "a_minute"), [(400, 20), (100, 49)])
def test_tokens_a_minute_count_what_was_used(written, a_minute):
    task = GenerationTask(prompt="four" * 100, max_tokens=400)
    used = Usage(prompt_tokens=100, completion_tokens=written)
    taken, _, _ = simulate(lambda now: None, 200, task=task, limits=(None, 10_000), used=used)
    busiest = max(sum(start <= time < start + 59.9 for time in taken) for start in taken)
    assert a_minute - 1 <= busiest <= a_minute


def test_a_task_beyond_the_tokens_of_a_minute_runs_alone():
    task = GenerationTask(prompt="Hi", max_tokens=5000)
    taken, _, _ = simulate(lambda now: None, 2, task=task, limits=(None, 1000))
    assert taken == pytest.approx([0, 60], abs=0.01)


def test_refusals_use_up_no_retries_while_the_server_takes_others(serve, caplog):
    tries, lock = Counter(), threading.Lock()

    def host(body):
        prompt = body["messages"][0]["content"]
        with lock:
            tries[prompt] += 1
        is_refused = prompt == "unlucky" and tries[prompt] <= 2
        return (
            Status(429, {}, {"x-ratelimit-reset-requests": "20ms"}) if is_refused else answer("ok")
        )

    _, worker = serve(host, max_retries=1, requests_per_minute=60_000, tokens_per_minute=10**6)
    generate(worker)
    results = run(worker, [GenerationTask(prompt=prompt) for prompt in ["unlucky", *"abc"]])
    assert [result.text for result in results] == ["ok"] * 4
    assert caplog.text.count("Slowing down") == 1


def test_a_429_pauses_the_other_calls_too(serve):
    server, worker = serve(Status(429, {}, {"retry-after": "0.3"}), answer("ok"), max_retries=0)
    with pytest.raises(WorkerError, match="429"):
        generate(worker)
    generate(worker)
    assert server.times[1] - server.times[0] >= 0.3


@pytest.mark.parametrize(
    "error",
    [
        {
            "message": "Request too large for model on tokens per min.",
            "code": "rate_limit_exceeded",
        },
        {"message": "Please retry in 36s.", "details": [{"quotaId": "RequestsPerDayPerProject"}]},
        {"message": "Rate limit exceeded: free-models-per-day"},
        {"message": "Rate limit reached. Please try again in 7m12s."},
    ],
)
def test_a_spent_quota_fails_at_once(serve, error):
    server, worker = serve(Status(429, [{"error": error}]))
    with pytest.raises(WorkerError, match=error["message"][:15]):
        generate(worker)
    assert len(server.bodies) == 1


@pytest.mark.parametrize(
    ("headers", "message", "seconds"),
    [
        ({}, "", None),
        ({}, "Please try again in 1m2.5s. Visit", 62.5),
        ({"reset-requests": "120ms", "reset-tokens": "6s"}, "", 0.12),
        ({"reset-requests": "120ms", "reset-tokens": "6s", "remaining-tokens": "0"}, "", 6),
        ({"reset-requests": "2"}, "", 2),
        ({"reset-requests": "6m0s"}, "", 60),
    ],
)
def test_the_wait_is_read_from_each_hosts_form(headers, message, seconds):
    named = {f"x-ratelimit-{name}": value for name, value in headers.items()}
    assert until_reset(named, message) == seconds


@pytest.mark.parametrize("name", ["requests_per_minute", "tokens_per_minute", "api"])
def test_a_bad_option_is_named(name):
    with pytest.raises(ConfigError, match=name):
        OpenAIWorker("model", **{name: 0})
