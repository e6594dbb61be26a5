"""Launching a step before the last is committed, as on a GPU, changes no result."""

import random
import sys

import pytest
import torch

from scaffold import GenerationTask, ParallelProcess, ScaffoldingLlm, ScoreTask, WorkerError
from scaffold.workers.engine import transfers
from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.sampling.sampler import Drawing
from scaffold.workers.engine.scheduling.prefix_tree import PAGE
from tests.engine.support import (
    branching_prompts,
    generate,
    greedy,
    greedy_task,
    random_ids,
    reference,
    run_all,
    tiny_worker,
    wait_idle,
    wait_until,
)
from tests.models import tiny_model

PROMPTS = branching_prompts()
SETTINGS = [
    {},
    {"temperature": 0},
    {"top_p": 0.8, "logprobs": 2},
    {"top_k": 9, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
    {"stop": [*"aeiou", "\ufffd\ufffd\ufffd"], "logprobs": 0},
    {"json_schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 3}},
]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Call it, and workers made after that overlap their steps."""

    def switch():
        monkeypatch.setattr(transfers, "has_own_queue", lambda device: True)
        monkeypatch.setenv("SCAFFOLD_KERNELS", "plain")

    return switch


class After:
    def __init__(self, count):
        self.left = count

    def __call__(self, token):
        self.left -= 1
        return not self.left


def random_task(pick):
    prompt = pick.choice(PROMPTS)
    if pick.random() < 0.15:
        return ScoreTask(prompt=prompt, continuation=random_ids(0, pick.randint(1, 30)))
    return GenerationTask(
        prompt=prompt,
        max_tokens=pick.choice([1, 2, 20, 60]),
        seed=pick.randrange(4),
        stop_when=pick.choice([None, None, After(pick.randint(1, 10))]),
        **pick.choice(SETTINGS),
    )


def outcomes(worker, tasks):
    """Each task runs beside a long one, which is cancelled as the task ends."""

    def with_a_loser(task):
        loser = GenerationTask(prompt=task.prompt, max_tokens=70, ignore_eos=True)
        return (yield ParallelProcess([task, loser], until=bool))[0]

    def controller(_):
        return (yield ParallelProcess(map(with_a_loser, tasks), limit=12))

    with ScaffoldingLlm(controller, worker) as llm:
        results = llm.generate("").output
    wait_idle(worker)
    logprobs = [token.logprob for each in results for token in each.logprobs or ()]
    exact = {"text", "token_ids", "finish_reason"}
    return [each.model_dump(include=exact) for each in results], logprobs


@pytest.mark.parametrize("seed", range(4))
def test_the_same_tokens_under_cancelling_stop_strings_and_preemption(seed, as_on_a_gpu):
    pick = random.Random(seed)
    tasks = [random_task(pick) for _ in range(40)]
    model = tiny_model(eos_token_id=[257, *range(0, 256, 40)])
    with tiny_worker(model) as worker:
        expected, logprobs = outcomes(worker, tasks)
    as_on_a_gpu()
    with tiny_worker(model, kv_cache_tokens=[13, 20, 40, 400][seed] * PAGE) as worker:
        assert outcomes(worker, tasks) == (expected, pytest.approx(logprobs, abs=1e-3))
    assert {each.get("finish_reason") for each in expected} >= {"stop", "length", "stop_when"}


def test_the_next_step_is_launched_before_the_last_is_read(as_on_a_gpu, monkeypatch):
    order, forward, wait = [], PagedModel.__call__, Drawing.wait
    as_on_a_gpu()
    with tiny_worker() as worker:
        monkeypatch.setattr(PagedModel, "__call__", lambda *a: order.append("L") or forward(*a))
        monkeypatch.setattr(Drawing, "wait", lambda *a: order.append("c") or wait(*a))
        assert greedy(worker, PROMPTS[:1], 4) == [reference(tiny_model(), PROMPTS[0], 4)]
    assert "".join(order) == "LLcLcLcc"


@pytest.mark.parametrize("fault", ["memory", "error", "nan"])
def test_a_fault_in_the_step_ahead(as_on_a_gpu, monkeypatch, fault):
    forward, steps = PagedModel.__call__, []

    def faulty(self, batch):
        steps.append(batch)
        logits = forward(self, batch)
        if len(steps) == 3 and fault != "nan":
            raise MemoryError if fault == "memory" else RuntimeError("boom")
        if len(steps) == 3:
            logits[0] = torch.nan
        return logits

    counts = [2, 8, 8]
    expected = [reference(tiny_model(), *each) for each in zip(PROMPTS[2:], counts, strict=False)]
    as_on_a_gpu()
    with tiny_worker() as worker:
        monkeypatch.setattr(PagedModel, "__call__", faulty)
        results = run_all(worker, list(map(greedy_task, PROMPTS[2:], counts)))
        wait_idle(worker)
    failed = {"memory": [], "error": [1, 2], "nan": [1]}[fault]
    for index, result in enumerate(results):
        assert isinstance(result, WorkerError) == (index in failed)
        assert index in failed or result.token_ids == expected[index]


def test_a_named_model_on_a_gpu_gets_a_process_of_its_own(as_on_a_gpu, tiny_folder):
    import psutil

    from scaffold.workers import LocalWorker

    as_on_a_gpu()
    before = set(psutil.Process().children())
    with LocalWorker(tiny_folder, device="cpu", dtype="float32") as worker:
        assert set(psutil.Process().children()) - before
        assert greedy(worker, PROMPTS[:1], 4) == [reference(tiny_model(), PROMPTS[0], 4)]


def test_threads_take_quick_turns_only_while_the_engine_works():
    model, seen = tiny_model(), []
    model.lm_head.register_forward_hook(lambda *_: seen.append(sys.getswitchinterval()))
    wait_until(lambda: sys.getswitchinterval() > 1e-3)
    with tiny_worker(model) as worker:
        generate(worker, "a", max_tokens=1)
        assert seen[-1] < 1e-4
        wait_until(lambda: sys.getswitchinterval() > 1e-3)
