import asyncio

import pytest

from scaffold import (
    Chunk,
    ConfigError,
    Generation,
    ParallelProcess,
    ScaffoldingLlm,
    Token,
    Usage,
)
from scaffold.workers import FunctionWorker
from tests.core.helpers import After, Puppet, Speller, echo, say, sent_back, texts


def test_chunks_name_their_branch_for_any_number_of_readers():
    def controller(prompt):
        yield say("ab")
        yield ParallelProcess([say("c"), echo("de")])

    async def read(handle):
        return [chunk async for chunk in handle]

    with ScaffoldingLlm(controller, Speller()) as llm:
        handle = llm.generate_async("q", stream=True)
        chunks = asyncio.run(read(handle))
        assert list(handle) == chunks
        with pytest.raises(ConfigError, match="stream=True"):
            list(llm.generate_async("q"))
    assert sorted(chunks) == [("a", ()), ("b", ()), ("c", (0,)), ("d", (1,)), ("e", (1,))]


def test_chunks_come_before_the_end_and_the_error_after_them():
    def controller(prompt):
        yield say("whole")
        yield say(prompt)

    with ScaffoldingLlm(controller, Puppet()) as llm:
        assert next(iter(llm.generate_async("hang", stream=True))) == Chunk("whole", ())
        chunks = iter(llm.generate_async("fail", stream=True))
        assert next(chunks).text == "whole"
        with pytest.raises(ValueError, match="fail"):
            next(chunks)


def test_stop_when_gives_a_whole_result_and_a_fresh_watcher_to_each_sample():
    worker = Speller()
    first, second = sent_back([say("abcdef", stop_when=After(3), logprobs=0)] * 2, worker)
    assert texts([first, second]) == ["abc", "abc"]
    assert (first.finish_reason, first.token_ids) == ("stop_when", [97, 98, 99])
    assert first.usage == Usage(prompt_tokens=7, completion_tokens=3, calls=1)
    assert (texts(first.logprobs), worker.closed) == (["a", "b", "c"], 2)
    assert sent_back(say("ab", stop_when=After(3)), worker).finish_reason == "stop"
    assert type(sent_back(say("ab", stop_when=lambda _: 1 / 0), worker)) is ZeroDivisionError


def test_stop_when_on_a_worker_that_does_not_stream():
    whole = Generation(text="abc", logprobs=[Token(text=letter) for letter in "abc"])
    task = say("q", stop_when=After(2))
    assert sent_back(task, FunctionWorker(lambda task: whole)).text == "ab"
    plain = FunctionWorker(lambda task: "abc")
    assert sent_back(task, plain).finish_reason == "stop"
    cut = sent_back(say("q", stop_when=lambda token: "b" in token.text), plain)
    assert (cut.text, cut.finish_reason) == ("abc", "stop_when")


def test_a_cancelled_stream_counts_its_tokens():
    class Stalls(Speller):
        async def stream_task(self, task):
            for letter in task.prompt:
                yield Token(text=letter)
            await asyncio.Event().wait()

    with ScaffoldingLlm(echo, Stalls()) as llm:
        handle = llm.generate_async("abc", stream=True)
        assert any(chunk.text == "c" for chunk in handle)
    assert handle.usage.completion_tokens == 3


def test_a_stream_without_a_result():
    class Forgetful(Speller):
        async def stream_task(self, task):
            yield Token(text="a")

    assert "without a result" in str(sent_back(say("q", stop_when=After(2)), Forgetful()))


def counting_watchers():
    count, seen, state = 0, [], After(3)

    def rebinds(token):
        nonlocal count
        count += 1
        return count == 3

    return {
        "nonlocal": rebinds,
        "helper": lambda token: rebinds(token),
        "list": lambda token: seen.append(token) or len(seen) == 3,
        "default": lambda token, own=[]: own.append(token) or len(own) == 3,
        "object": lambda token: state(token),
    }


@pytest.mark.parametrize("kind", counting_watchers())
def test_each_sample_has_its_own_copy_of_a_closures_state(kind, tmp_path):
    tasks, worker = [say("abcdef", stop_when=counting_watchers()[kind])] * 4, Speller()
    for _ in range(2):
        assert texts(sent_back(tasks, worker, journal=tmp_path / "run.jsonl")) == ["abc"] * 4
    assert worker.calls == 4


def test_a_flag_that_a_watcher_only_reads_stays_shared():
    flags = {"stop": False}

    class Flagging(Speller):
        async def stream_task(self, task):
            async for item in super().stream_task(task):
                flags["stop"] = item.text == "c"
                yield item

    assert sent_back(say("abcdef", stop_when=lambda token: flags["stop"]), Flagging()).text == "abc"
