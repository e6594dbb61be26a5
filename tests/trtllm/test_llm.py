"""Controllers on the scheduler, and what they get from it."""

import asyncio
import copy

import pytest

import scaffold
from scaffold import BudgetExceeded, ConfigError, Request, RequestCancelled
from scaffold.controllers import MajorityVote
from scaffold.trtllm import (
    BestOfNController,
    Controller,
    GenerationTokenCounter,
    MajorityVoteController,
    NativeGenerationController,
    NativeRewardController,
    ParallelProcess,
    ScaffoldingLlm,
    TaskCollection,
    with_task_collection,
)
from scaffold.workers import FunctionWorker
from tests.core.helpers import Puppet, Speller, eventually
from tests.trtllm.programs import Program, ask, run, saying


class Log(TaskCollection):
    def __init__(self):
        self.before, self.after = [], []

    def before_yield(self, tasks):
        self.before += [task.output_str for task in tasks]

    def after_yield(self, tasks):
        self.after += [task.output_str for task in tasks]


@with_task_collection("log", Log)
@with_task_collection("tokens", GenerationTokenCounter)
class Watched(Controller):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def process(self, tasks, **kwargs):
        yield from self.inner.process(tasks, **kwargs)


def nested(**sampling):
    """Four votes of two samples, of which a reward picks one."""
    vote = MajorityVoteController(NativeGenerationController(sampling), 2)
    return Watched(BestOfNController(vote, NativeRewardController()))


def with_reward(worker):
    return {"generation": worker, "reward": FunctionWorker(lambda task: len(task.response))}


def samples(result):
    return sorted(result.task_collections["log"].after)


def test_results_have_both_shapes_and_a_failure_costs_only_its_slot():
    with ScaffoldingLlm(NativeGenerationController(), Puppet()) as llm:
        one = llm.generate("a")
        failed, good = llm.generate(["fail", "b"])
        assert asyncio.run(llm.generate_async("c").aresult()).outputs[0].text == "c"
        with pytest.raises(ValueError, match="fail"):
            llm.generate("fail")
    assert one.output.output_str == one.outputs[0].text == one.output.outputs[0].text == "a"
    assert one.task_collections is None
    assert good.result().outputs[0].text == "b"
    with pytest.raises(ValueError, match="fail"):
        _ = failed.outputs


def test_each_request_gets_a_clone_and_its_own_arguments():
    class Counting(Controller):
        calls = 0

        def process(self, tasks, mark=""):
            self.calls += 1
            yield tasks
            tasks[0].output_str += f"{mark}{self.calls}"

    with ScaffoldingLlm(Counting(), Puppet()) as llm:
        results = llm.generate(["a", Request("b", mark="!")], mark="?")
    assert [result.output.output_str for result in results] == ["a?1", "b!1"]


def test_parallel_branches_run_at_once_on_their_own_tasks():
    def branch(task, mark):
        yield [task]
        task.output_str += mark

    def program(task):
        tasks = [ask("a@2"), ask("b@1")]
        yield ParallelProcess(
            [Program(branch)] * 2, [[each] for each in tasks], [{"mark": "1"}, {"mark": "2"}]
        )
        task.output_str = "".join(each.output_str for each in tasks)

    worker = Puppet()
    assert run(program, worker).output.output_str == "a1b2"
    assert worker.peak == 2


def test_a_worker_s_error_is_raised_at_the_yield_and_cancels_the_other_tasks():
    def program(task):
        try:
            yield [ask("hang"), ask("fail@1")]
        except ValueError as error:
            task.output_str = str(error)

    worker = Puppet()
    assert run(Watched(Program(program)), worker).output.output_str == "fail"
    assert worker.cancelled == ["hang"]


def test_collections_see_every_task_below_them_and_belong_to_one_request():
    with ScaffoldingLlm(nested(max_tokens=3), with_reward(Puppet())) as llm:
        llm.enable_output_task_collection()
        results = llm.generate(["a", "b"])
    for prompt, result in zip("ab", results, strict=True):
        log = result.task_collections["log"]
        assert log.before == [None] * 8 + [prompt] * 4  # The last four are the reward tasks.
        assert log.after == [prompt] * 12
        assert result.task_collections["tokens"].generation_token_count == 24


def test_a_task_that_is_yielded_again_is_counted_again():
    def program(task):
        for task.max_tokens in (5, 2):
            yield [task]

    result = run(Watched(Program(program)), Puppet())
    assert result.task_collections["tokens"].generation_token_count == 7


def test_a_seed_fixes_the_samples_and_each_has_its_own():
    first, again, other = (run(nested(), with_reward(Puppet()), seed=seed) for seed in (1, 1, 2))
    assert samples(first) == samples(again) != samples(other)
    assert len(set(samples(first))) == 8


def test_a_budget_holds_and_the_samples_that_it_paid_for_compete():
    worker = Puppet()
    result = run(nested(max_tokens=4), with_reward(worker), token_budget=10)
    assert result.output.output_str == "q"
    assert [task.max_tokens for task in worker.tasks] == [4, 4, 2]
    assert result.usage.completion_tokens == 10

    def endless(task):
        while True:
            yield [ask("q", max_tokens=4)]

    assert isinstance(run(endless, Puppet(), token_budget=10).error, BudgetExceeded)


def test_cancelling_stops_the_tasks_and_closes_every_controller():
    closed = []

    def branch(task):
        try:
            yield [task]
        finally:
            closed.append(task)

    worker = Puppet()
    with ScaffoldingLlm(Watched(MajorityVoteController(Program(branch), 3)), worker) as llm:
        result = llm.generate_async("hang")
        eventually(lambda: worker.running == 3)
        result.cancel()
        with pytest.raises(RequestCancelled):
            result.result()
    assert len(worker.cancelled) == len(closed) == 3


def test_a_journal_replays_a_real_model_s_samples_with_no_call(smol, tmp_path):
    controller = nested(max_tokens=3, temperature=1.0, num_logprobs=1)
    first, again = (
        run(controller, with_reward(smol), "My favourite number is", journal=tmp_path / "run.jsonl")
        for _ in range(2)
    )
    assert again.output == first.output
    assert samples(again) == samples(first)
    assert len(set(samples(first))) > 1
    for result, replayed in ((first, False), (again, True)):
        calls = [node for node in result.trace.walk() if node.usage.calls and node.worker_tag]
        assert [node.replayed for node in calls] == [replayed] * 12


def streamed(controller, worker, prompt, **settings):
    async def read():
        with ScaffoldingLlm(controller, worker, **settings) as llm:
            return [result.outputs[0].text async for result in llm.generate_async(prompt)]

    return asyncio.run(read())


def test_a_streaming_task_shows_its_text_before_the_request_ends():
    class Halting(Speller):
        async def stream_task(self, task):
            yield scaffold.Token(text=task.prompt, id=7)
            if task.prompt == "shown":
                await asyncio.Event().wait()
            yield scaffold.Generation(text=task.prompt)

    def program(task):
        yield [ask("hidden")]
        yield from NativeGenerationController(streaming=True).process([task])

    async def read(result):
        async for step in result:
            return copy.deepcopy(step.outputs[0])
        return None

    with ScaffoldingLlm(Program(program), Halting()) as llm:
        result = llm.generate_async("shown")
        first = asyncio.run(read(result))
        with pytest.raises(RequestCancelled):  # The reader has left.
            result.result(timeout=30)
    assert (first.text, first.token_ids) == ("shown", [7])


def test_a_stream_ends_with_the_output_and_replays_from_a_journal(tmp_path):
    worker, controller = Speller(), NativeGenerationController(streaming=True)
    for _ in range(2):
        texts = streamed(controller, worker, "abcdef", journal=tmp_path / "run.jsonl")
        assert texts[-1] == "abcdef"
        assert all("abcdef".startswith(text) for text in texts)
    assert worker.calls == 1
    assert streamed(NativeGenerationController(), worker, "abc") == ["abc"]
    with pytest.raises(ValueError, match="fail"):
        streamed(controller, Puppet(), "fail")


def test_a_controller_can_use_the_library_s_own_methods_and_tasks():
    def program(task):
        output = yield from MajorityVote(n=3, early_stop=False)(task.input_str)
        task.output_str = yield scaffold.CallTask(fn=str.upper, args=(output.text,))

    worker = saying(["The answer is 1", "The answer is 2", "The answer is 2"])
    assert run(Watched(Program(program)), worker).output.output_str == "THE ANSWER IS 2"


def yields_a_bare_task(task):
    yield task


def forgets_the_arguments(task):
    yield ParallelProcess([NativeGenerationController()], [[task]], [])


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (yields_a_bare_task, r"`yield \[task\]`"),
        (forgets_the_arguments, "1 controllers, 1 lists and 0 dicts"),
        (lambda task: None, "Program.process returned None without yielding"),
    ],
)
def test_a_mistake_in_a_controller_is_named(program, message):
    with pytest.raises(ConfigError, match=message):
        run(program, Puppet()).result()


def test_mistakes_in_the_set_up_are_named():
    with pytest.raises(ConfigError, match=r"scaffold\.ScaffoldingLlm"):
        ScaffoldingLlm(MajorityVote(), Puppet())
    with (
        ScaffoldingLlm(NativeGenerationController(), Puppet()) as llm,
        pytest.raises(ConfigError, match="max_parallel_requests=2"),
    ):
        llm.max_parallel_requests = 2
