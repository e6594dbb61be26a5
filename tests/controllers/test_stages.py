"""A method that works in stages streams each of them, and stops in any when it is cancelled."""

import asyncio
import itertools
import threading

import pytest

from scaffold import ConfigError, RequestCancelled, ScaffoldingLlm
from scaffold.controllers import Aggregate, Cascade, LeadVote, MajorityVote, Sample, Select
from scaffold.workers import FunctionWorker

# Each draws three samples, and goes on if they differ.
STAGED = {
    "lead-vote": LeadVote(max_n=6),
    "select": Select(n=3),
    "aggregate": Aggregate(n=3, rounds=2),
    "cascade": Cascade(MajorityVote(n=3), MajorityVote(n=3, early_stop=False)),
}


@pytest.mark.parametrize("name", STAGED)
def test_cancelling_stops_the_second_stage(name):
    numbers, waiting, began = itertools.count(), set(), threading.Event()

    async def model(task):
        if (number := next(numbers)) >= 3:
            waiting.add(number)
            began.set()
            try:
                await asyncio.Event().wait()
            finally:
                waiting.remove(number)
        return str(number)

    with ScaffoldingLlm(STAGED[name], FunctionWorker(model)) as llm:
        result = llm.generate_async("q")
        assert began.wait(60)
        result.cancel()
        with pytest.raises(RequestCancelled):
            result.result(60)
        assert not waiting


@pytest.mark.parametrize("name", STAGED)
def test_every_stage_is_streamed_and_noted(name):
    numbers = itertools.count()

    async def model(task):
        return f"{next(numbers)} "

    with ScaffoldingLlm(STAGED[name], FunctionWorker(model)) as llm:
        result = llm.generate_async("q", stream=True)
        streamed = sorted(int(chunk.text) for chunk in result)
    assert streamed == list(range(next(numbers)))
    assert len(streamed) > 3
    chosen = [facts["chosen"] for _, facts in result.trace.notes if "chosen" in facts]
    assert chosen[-1].text == result.text


@pytest.mark.parametrize(
    "method",
    [
        Select(worker_tag="typo"),
        Aggregate([Sample(), Sample(worker_tag="typo")]),
        Cascade(Sample(worker_tag="typo"), Sample()),
        Cascade(Sample(), Sample(worker_tag="typo")),
    ],
)
def test_a_mistyped_tag_is_no_mere_failed_sample(method):
    with (
        ScaffoldingLlm(method, FunctionWorker(lambda task: "1")) as llm,
        pytest.raises(ConfigError, match="No worker has the tag 'typo'"),
    ):
        llm.generate("q")
