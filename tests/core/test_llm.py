"""ScaffoldingLlm and its handles."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from scaffold import (
    CallTask,
    ConfigError,
    ParallelProcess,
    Request,
    RequestCancelled,
    ScaffoldingLlm,
    Usage,
    Worker,
    WorkerError,
)
from scaffold.core.scheduler import run
from scaffold.workers import FunctionWorker
from tests.core.helpers import PATIENCE, Puppet, echo, eventually, run_one, say, texts


def identity(prompt, **kwargs):
    yield []
    return prompt, kwargs


@pytest.fixture
def worker():
    return Puppet()


@pytest.fixture
def llm(worker):
    with ScaffoldingLlm(echo, worker, max_parallel_requests=2) as llm:
        yield llm


def test_what_counts_as_one_prompt():
    chat = [{"role": "user", "content": "hi"}]
    with ScaffoldingLlm(identity, {}) as llm:
        for one in ("", {"q": 1}, [1, 2], chat):
            assert llm.generate(one).output == (one, {})
        for many in (["a"], ("a", "b"), [chat, [1]], [{"q": 1}], [], range(2)):
            assert [result.output[0] for result in llm.generate(iter(many))] == list(many)
            assert len(llm.generate(many)) == len(many)
        result = llm.generate(Request(3, a=1, timeout=9), a=0, b=2)
        assert result.output == (result.request.prompt, result.request.kwargs)
        assert result.output == (3, {"a": 1, "b": 2})
        with pytest.raises(ConfigError, match=r"Request\(value\)"):
            llm.generate(3)
        with pytest.raises(ConfigError, match="one prompt"):
            llm.generate_async(["a", "b"])


@pytest.mark.parametrize(
    "options",
    [
        {"workers": "a/model"},
        {"workers": {1: Puppet()}},
        {"workers": Puppet(temprature=1)},
        {"workers": type("Blocking", (Worker,), {"run_task": lambda self, task: "text"})()},
        {"max_parallel_requests": 0},
        {"seed": "1"},
        {"timeout": 0},
        {"token_budget": 1.5},
        {"journal": True},
    ],
)
def test_wrong_arguments(options):
    with pytest.raises(ConfigError):
        ScaffoldingLlm(echo, **{"workers": Puppet()} | options)


def test_requests_run_first_in_first_out_under_the_cap(llm, worker):
    prompts = [f"{i}@{(5 - i) % 3}" for i in range(6)]
    assert texts(llm.generate(prompts)) == list("012345")
    assert (worker.prompts, worker.peak) == (prompts, 2)


def test_one_prompt_raises_and_a_list_loses_one_slot(llm, caplog):
    with pytest.raises(ValueError, match="fail"):
        llm.generate("fail")
    fine, failed = llm.generate(["a", "fail"])
    assert (fine.text, fine.error, failed.done) == ("a", None, True)
    assert "ValueError: fail" in caplog.text
    for name in ("output", "text"):
        with pytest.raises(ValueError, match="fail"):
            getattr(failed, name)


def test_any_error_is_logged_as_one_plain_line(caplog):
    class Unprintable(Exception):
        def __str__(self):
            return self.misspelt

    def controller(prompt):
        yield []
        raise Unprintable if prompt == "a" else ValueError("it's\n\x1b[2J é")

    with ScaffoldingLlm(controller, {}) as llm:
        llm.generate(["a", "b"])
    assert caplog.messages == [
        "The request for 'a' failed: Unprintable",
        "The request for 'b' failed: ValueError: it's \\x1b[2J é",
    ]


def test_the_progress_bar_goes_to_standard_error_of_a_terminal_only(llm, capsys, monkeypatch):
    llm.generate(["a", "b"])
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    llm.generate(["a", "b"])
    out, err = capsys.readouterr()
    assert out == ""
    assert "/2" in err


def test_generate_iter_is_lazy_and_closing_it_cancels_the_rest(llm, worker):
    read = itertools.count()
    results = llm.generate_iter("hang" if i else "a" for i in read)
    assert next(results).text == "a"
    assert next(read) <= 8
    results.close()
    assert llm.generate("next").text == "next"
    assert worker.running == 0


def test_generate_iter_orders(llm):
    assert texts(llm.generate_iter(["a@3", "b", "c"])) == ["a", "b", "c"]
    assert texts(llm.generate_iter("a")) == ["a"]
    results = llm.generate_iter(["hang", "b", "c"], ordered=False)
    assert texts(itertools.islice(results, 2)) == ["b", "c"]


@pytest.mark.parametrize("ordered", [True, False])
def test_generate_iter_yields_before_a_slow_source_fills_its_window(llm, ordered):
    read = []

    def slow():
        while True:
            llm.generate("meanwhile@1")
            read.append("a")
            yield "a"

    next(llm.generate_iter(slow(), ordered=ordered))
    assert len(read) <= 2


def test_generate_iter_delivers_what_it_read_before_its_source_broke(llm):
    results = llm.generate_iter(str(6 // n) for n in (3, 2, 0))
    assert texts(itertools.islice(results, 2)) == ["2", "3"]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_cancel(llm, worker):
    running, other, pending = (llm.generate_async("hang") for _ in range(3))
    eventually(lambda: worker.running == 2)
    with pytest.raises(TimeoutError, match="still running"):
        running.result(0.01)
    assert (running.done, running.error, pending.trace) == (False, None, None)
    for handle in (pending, running):
        handle.cancel()
        with pytest.raises(RequestCancelled):
            handle.result(PATIENCE)
    assert (len(worker.tasks), worker.running, other.done) == (2, 1, False)
    assert running.usage == Usage(completion_tokens=2, calls=1)


def test_cancelling_an_await_cancels_the_request(llm):
    handle = llm.generate_async("hang")
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(handle, 0.01))
    with pytest.raises(RequestCancelled):
        handle.result(PATIENCE)


def test_blocking_and_async_calls_inside_a_running_loop(worker):
    async def main():
        async with ScaffoldingLlm(echo, worker) as llm:
            left = llm.generate_async("hang")
            b, c = await asyncio.gather(llm.generate_async("b"), llm.generate_async("c").aresult())
            assert texts([llm.generate("a"), b, c]) == ["a", "b", "c"]
        return left

    assert isinstance(asyncio.run(main()).error, RequestCancelled)


def test_one_handle_from_two_loops_and_two_threads():
    go = threading.Event()
    worker = FunctionWorker(lambda task: str(go.wait(PATIENCE)))
    with ScaffoldingLlm(echo, worker) as llm, ThreadPoolExecutor(4) as pool:
        handle = llm.generate_async("q")
        waits = [pool.submit(asyncio.run, handle.aresult()) for _ in range(2)]
        waits += [pool.submit(handle.result) for _ in range(2)]
        eventually(lambda: len(handle._state._wakers) == 4)
        go.set()
        assert [wait.result(PATIENCE) for wait in waits] == [handle] * 4


def test_shutdown_resolves_every_handle_and_spares_the_workers(llm, worker):
    handles = [llm.generate_async("hang") for _ in range(5)]
    llm.shutdown()
    assert all(isinstance(handle.error, RequestCancelled) for handle in handles)
    assert worker.running == 0
    llm.shutdown()
    for call in (llm.generate, llm.generate_async, llm.generate_iter):
        with pytest.raises(ConfigError, match="was shut down"):
            call("a")
    assert run_one(echo, worker).text == "q"


def test_a_worker_starts_once_serves_two_llms_and_stops_once():
    events = []

    class Counted(Puppet):
        async def start(self):
            await asyncio.sleep(0.01)
            events.append("start")

        async def stop(self):
            events.append("stop")

    prompts = [f"{i}" for i in range(50)]
    with Counted() as worker, ThreadPoolExecutor(2) as pool:
        llms = [ScaffoldingLlm(echo, {"generation": worker, "again": worker}) for _ in range(2)]
        assert list(pool.map(lambda llm: texts(llm.generate(prompts)), llms)) == [prompts] * 2
        llms[0].shutdown(shutdown_workers=True)
        with pytest.raises(WorkerError, match="Counted was shut down"):
            llms[1].generate("a")
    assert events == ["start", "stop"]


def test_a_failed_start_is_tried_again():
    class Late(Puppet):
        tries = 0

        async def start(self):
            self.tries += 1
            if self.tries == 1:
                raise OSError("not yet")

    worker = Late()
    assert isinstance(run_one(echo, worker).error, OSError)
    assert run_one(echo, worker).text == "q"


def test_blocking_on_the_schedulers_thread_is_an_error_but_awaiting_works(llm, worker):
    def controller(call):
        call()
        yield []

    wait = llm.generate_async("hang").result
    for call in (lambda: llm.generate("a"), wait, llm.shutdown, worker.shutdown):
        assert "never return" in str(run_one(controller, prompt=call).error)

    async def delegate(task):
        return (await llm.generate_async(task.prompt)).output

    assert run_one(echo, FunctionWorker(delegate)).text == "q"


def test_a_worker_that_ignores_cancellation_cannot_hold_a_request(monkeypatch, caplog):
    monkeypatch.setattr(run, "GRACE_SECONDS", 0.02)
    released = threading.Event()

    class Deaf(Worker):
        async def run_task(self, task):
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.to_thread(released.wait, PATIENCE)

    with ScaffoldingLlm(echo, Deaf(), timeout=0.05) as llm, pytest.raises(TimeoutError):
        llm.generate("q")
    released.set()
    assert "must stop when it is cancelled" in caplog.text


def test_a_call_cancelled_on_its_way_to_a_thread_does_not_strand_the_thread():
    """anyio before 4.16 never used such a thread again, nor ended it."""

    async def spin(turns):
        for _ in range(turns):
            await asyncio.sleep(0)

    def controller(prompt):
        for index in range(400):
            race = [CallTask(fn=int), CallTask(fn=spin, args=(index % 4,))]
            yield ParallelProcess(race, until=len, ordered=False)
            yield CallTask(fn=int)

    before = threading.active_count()
    assert run_one(controller).error is None
    assert threading.active_count() - before < 40


def test_usage_and_trace_cover_the_whole_tree():
    def controller(prompt):
        yield say("a", max_tokens=10, worker_tag="big")
        branches = [say("fail"), echo("b@1"), say("hang")]
        yield ParallelProcess(branches, until=lambda got: len(got) == 2, return_exceptions=True)

    result = run_one(controller, {"generation": Puppet(), "big": Puppet()})
    assert result.usage_by_worker == {
        "big": Usage(prompt_tokens=3, completion_tokens=10, calls=1),
        "generation": Usage(prompt_tokens=3, completion_tokens=1 + 2, calls=3),
    }
    assert result.usage == Usage(prompt_tokens=6, completion_tokens=13, calls=4)
    assert [(node.path, node.name, node.status) for node in result.trace.walk()] == [
        ((), "controller", "done"),
        ((0, 0), "GenerationTask", "done"),
        ((1, 0), "GenerationTask", "failed"),
        ((1, 1), "echo", "done"),
        ((1, 1, 0, 0), "GenerationTask", "done"),
        ((1, 2), "GenerationTask", "cancelled"),
    ]
    _, big, failed, *_ = str(result.trace).splitlines()
    assert big.startswith("  0.0 GenerationTask@big done")
    assert failed.startswith("  1.0 GenerationTask failed")
    assert failed.endswith("ValueError('fail')")


@pytest.mark.parametrize(("ordered", "order"), [(True, "abc"), (False, "bca")])
def test_async_for_reads_generate_iter_without_blocking(ordered, order):
    async def main():
        async def answer(task):
            if task.prompt == "a":  # It ends only if the reader's loop goes on running.
                await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(read.wait(), reader))
            return task.prompt

        reader, read, seen = asyncio.get_running_loop(), asyncio.Event(), ""
        async with ScaffoldingLlm(echo, FunctionWorker(answer), timeout=30) as llm:
            if ordered:
                reader.call_soon(read.set)
            async for result in llm.generate_iter(list("abc"), ordered=ordered):
                seen += result.text
                if len(seen) == 2:
                    read.set()
        return seen

    assert asyncio.run(main()) == order


@pytest.mark.parametrize("how", ["aclose", "cancel"])
def test_leaving_an_async_for_cancels_the_rest(llm, worker, how):
    async def main():
        assert (await anext(results)).text == "a"
        if how == "aclose":
            await results.aclose()
        else:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(results), 0.01)

    results = llm.generate_iter(["hang", "a@3"], ordered=False)
    asyncio.run(main())
    eventually(lambda: worker.cancelled == ["hang"])
