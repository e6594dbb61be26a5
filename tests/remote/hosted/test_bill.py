"""A host that hides its thoughts, and counts tokens only in a reply's last chunk."""

import pytest

from scaffold import CostLimitReached, Prices, ScaffoldingLlm
from scaffold.controllers import Sample
from scaffold.workers.remote.reply.reply import Reply
from tests.remote.fake_server import DROP, HANG, Status, delta, usage
from tests.remote.toy import wait_until

PRICES = Prices(input=1e3, output=1e6)  # A prompt of 100 tokens costs 0.1, and a written token 1.
PROMPT = "four" * 100
WHOLE = [delta("4"), delta(" END"), delta(" more"), delta(finish="stop"), usage(100, 500)]


@pytest.fixture(autouse=True)
def _every_try_takes_a_second(monkeypatch):
    monkeypatch.setattr(Reply, "seconds", 1.0)


def test_a_try_that_broke_is_paid_for_and_a_refused_one_is_not(serve):
    busy = Status(503, "Busy.", {"retry-after": "0"})
    _, worker = serve(WHOLE, busy, [delta("4"), 0.05, DROP], WHOLE)
    with ScaffoldingLlm(Sample(), worker, prices=PRICES) as llm:
        usages = [llm.generate(PROMPT).usage for _ in range(2)]
    assert [each.cost for each in usages] == pytest.approx([500.1, 1000.2])
    assert [each.completion_tokens for each in usages] == [500, 500]


@pytest.mark.parametrize(("seconds", "written"), [(0.5, 250), (600, 1000)])
def test_a_call_that_is_cancelled_in_a_hidden_thought_is_paid_for(
    serve, monkeypatch, seconds, written
):
    server, worker = serve(WHOLE, [HANG])
    with ScaffoldingLlm(Sample(), worker, prices=PRICES, max_cost=600) as llm:
        llm.generate(PROMPT)
        monkeypatch.setattr(Reply, "seconds", seconds)
        handle = llm.generate_async(PROMPT)
        wait_until(lambda: len(server.bodies) == 2)
        handle.cancel()
        wait_until(lambda: handle.done)
        assert handle.usage.cost == pytest.approx(written + 0.1)
        assert isinstance(llm.generate([PROMPT])[0].error, CostLimitReached)


def test_the_limit_holds_when_every_reply_ends_at_a_stop_string_that_the_host_lacks(serve):
    server, worker = serve(WHOLE, [*WHOLE[:3], HANG], server="openai")
    with ScaffoldingLlm(Sample(stop="END"), worker, prices=PRICES, max_cost=1200) as llm:
        results = llm.generate([PROMPT] * 9)
    assert len(server.bodies) == 3
    for result in results[:3]:
        assert (result.output.text, result.usage.cost) == ("4 ", pytest.approx(500.1))
