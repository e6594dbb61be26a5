import time

import pytest

from scaffold import ConfigError, GenerationTask, ScaffoldingLlm, ToolCallTask, WorkerError
from scaffold.testing import check_worker
from scaffold.workers import FunctionWorker, WorkerPool, pool
from tests.remote.toy import Toy, generate, relay, run, stream, wait_until, words


def tasks(prompts, **fields):
    return [GenerationTask(prompt=prompt, **fields) for prompt in prompts]


def test_a_pool_of_engines_conforms(tiny_folder):
    from scaffold.workers import LocalWorker

    with WorkerPool(LocalWorker(tiny_folder, device="cpu") for _ in range(2)) as workers:
        report = check_worker(workers)
    assert {name for name, outcome in report.items() if outcome != "passed"} == {"unknown_task"}


def test_a_prompts_samples_and_steps_stay_together_while_prompts_spread():
    toys = [Toy() for _ in range(4)]
    workers = WorkerPool(toys)
    run(workers, tasks("abcd" * 4))
    run(workers, tasks("dcba", prefix="Step one."))
    assert [[task.prompt for task in toy.tasks] for toy in toys] == [[p] * 5 for p in "abcd"]


def test_a_chat_follows_its_earlier_turns():
    toys = [Toy() for _ in range(3)]
    workers = WorkerPool(toys)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a"}]
    other = [chat[0], {"role": "user", "content": "b"}]
    longer = [*chat, {"role": "assistant", "content": "x"}, {"role": "user", "content": "y"}]
    for prompt in (chat, other, longer):
        generate(workers, prompt)
    assert [len(toy.tasks) for toy in toys] == [2, 1, 0]


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_a_chat_follows_the_text_prompt_that_it_grew_from(system):
    toys = [Toy(), Toy()]
    workers = WorkerPool(toys)
    first = GenerationTask(prompt="a", system=system)
    run(workers, first)
    generate(workers, [*first.messages, {"role": "user", "content": "Again."}])
    assert [len(toy.tasks) for toy in toys] == [2, 0]


def test_an_overloaded_replica_spills():
    toys = [Toy() for _ in range(4)]
    run(WorkerPool(toys), tasks("a" * 64))
    loads = [len(toy.tasks) for toy in toys]
    assert sum(loads) == 64
    assert max(loads) - min(loads) <= pool.SLACK


def test_a_dead_replica_rests_and_is_tried_again(monkeypatch):
    monkeypatch.setattr(pool, "FIRST_REST", 3600)
    monkeypatch.setattr(pool, "LONGEST_REST", 7200)
    dead, alive = Toy(dies_after=0), Toy()
    workers = WorkerPool([dead, alive])
    assert [each.text for each in run(workers, tasks("abcd"))] == list(map(words, "abcd"))

    dead.tasks.clear()
    run(workers, tasks("efgh"))
    assert not dead.tasks

    monkeypatch.setattr(pool, "monotonic", lambda: time.monotonic() + 3601)
    dead.dies_after = None
    run(workers, tasks("ijkl"))
    assert len(dead.tasks) == 1
    run(workers, tasks("mnop"))
    assert len(dead.tasks) == 3


@pytest.mark.parametrize("salt", ["", "another sample"])
def test_a_stream_goes_on_from_where_its_replica_died(salt):
    shown, handle = stream(WorkerPool([Toy(dies_after=2), Toy(salt=salt)]), "a", max_tokens=5)
    assert shown == handle.output.text == words("a", 3, salt, start=words("a", 2))
    assert (handle.usage.completion_tokens, handle.output.finish_reason) == (5, "length")


def test_a_stream_survives_two_deaths():
    toys = [Toy(dies_after=2), Toy(salt="b", dies_after=1), Toy(salt="c")]
    shown, handle = stream(WorkerPool(toys), "a", max_tokens=5)
    wanted = words("a", 2, "c", start=words("a", 1, "b", start=words("a", 2)))
    assert shown == handle.output.text == wanted


def test_when_every_replica_fails_the_task_does_and_the_next_one_tries_again():
    toys = [Toy(name, dies_after=0) for name in "xy"]
    workers = WorkerPool(toys)
    with pytest.raises(WorkerError, match="y is down"):
        generate(workers)
    assert [len(toy.tasks) for toy in toys] == [1, 1]
    toys[1].dies_after = None
    assert generate(workers, "a").text == words("a")


def test_a_task_that_times_out_three_times_spares_the_other_replicas():
    calls = []

    async def slow(task):
        calls.append(task)
        raise TimeoutError

    with pytest.raises(TimeoutError):
        generate(WorkerPool(FunctionWorker(slow) for _ in range(8)))
    assert len(calls) == 3


@pytest.mark.parametrize(("prompt", "kind"), [("refuse", ConfigError), ("bug", ZeroDivisionError)])
def test_a_tasks_own_fault_is_not_repeated(prompt, kind):
    toys = [Toy(), Toy()]
    with pytest.raises(kind):
        generate(WorkerPool(toys), prompt)
    assert sum(len(toy.tasks) for toy in toys) == 1


def test_a_tool_is_never_called_twice():
    calls = []

    async def tool(task):
        calls.append(task)
        raise WorkerError("The connection dropped.")

    workers = WorkerPool([FunctionWorker(tool), FunctionWorker(tool)])
    with pytest.raises(WorkerError):
        run(workers, ToolCallTask(name="pay", worker_tag="generation"))
    assert len(calls) == 1


def test_replicas_start_and_stop_once_and_one_may_fail_to_start():
    class Unready(Toy):
        async def start(self):
            raise WorkerError("Not yet.")

    toy = Toy()
    generate(toy)
    with WorkerPool([Unready(), toy]) as workers:
        assert generate(workers, "a").text == words("a")
    assert toy.events == ["start", "stop"]
    with pytest.raises(WorkerError, match="Not yet"):
        generate(WorkerPool([Unready(), Unready()]))


def test_a_pool_that_ran_nothing_still_shuts_its_replicas_down():
    toy = Toy()
    generate(toy)
    WorkerPool([toy]).shutdown()
    assert toy.events == ["start", "stop"]


def test_a_cancelled_task_stops_and_counts():
    toy = Toy(pause=0.001)
    with ScaffoldingLlm(relay, WorkerPool([toy])) as llm:
        handle = llm.generate_async("a", max_tokens=10**6)
        wait_until(lambda: toy.running)
        time.sleep(0.05)
    assert toy.running == 0
    assert handle.usage.prompt_tokens == 3


def test_defaults_and_fingerprint_are_the_replicas():
    toys = [Toy(), Toy(), Toy(salt="!")]
    for toy in toys:
        toy.defaults = {"max_tokens": 2}
    assert generate(WorkerPool(toys[:2]), "a").text == words("a", 2)
    assert WorkerPool(toys[:2]).fingerprint == "toy" != WorkerPool(toys).fingerprint
    with pytest.raises(ConfigError, match="same defaults"):
        WorkerPool([toys[0], Toy()])


@pytest.mark.parametrize("workers", [[], Toy(), ["http://127.0.0.1:9/v1"]])
def test_a_pool_needs_workers(workers):
    with pytest.raises(ConfigError, match="list of one or more workers"):
        WorkerPool(workers)
