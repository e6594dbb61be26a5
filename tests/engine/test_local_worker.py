"""The engine as users meet it: seeds, limits, the cache, bad requests, faults and new weights."""

import gc
import math
import multiprocessing
import random
import shutil
import subprocess
import sys
import threading
import traceback
import weakref
from pathlib import Path

import pytest
import torch

from scaffold import (
    ConfigError,
    GenerationTask,
    ParallelProcess,
    Request,
    RewardTask,
    ScaffoldingLlm,
    ScoreTask,
    WorkerError,
)
from scaffold.controllers import Sample
from scaffold.workers import LocalWorker
from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.sampling.sampler import Sampler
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


@pytest.fixture(scope="module")
def worker():
    with tiny_worker() as worker:
        yield worker


def sampled(prompt="hello", **fields):
    return GenerationTask(**{"prompt": prompt, "max_tokens": 12, "ignore_eos": True} | fields)


def ids_of(results):
    return [tuple(result.token_ids) for result in results]


def test_samples_under_one_seed_differ_and_repeat(worker):
    first, again, other = (ids_of(run_all(worker, [sampled()] * 8, seed=s)) for s in (1, 1, 2))
    assert first == again != other
    assert len(set(first)) == 8
    assert len(set(ids_of(run_all(worker, [sampled()] * 8)))) == 8


def test_a_request_has_the_same_tokens_beside_others(worker):
    task = sampled(seed=5, top_p=0.9, repetition_penalty=1.2)
    others = [
        sampled(PROMPTS[3], max_tokens=30, temperature=2, top_k=3, logprobs=5),
        sampled(PROMPTS[4], max_tokens=40, temperature=0, frequency_penalty=1),
        sampled(seed=6, min_p=0.1),
    ]
    assert ids_of(run_all(worker, [task])) == ids_of(run_all(worker, [*others, task]))[-1:]


def test_each_sampling_field_reaches_the_sampler(worker):
    [best] = ids_of(run_all(worker, [sampled(temperature=0, max_tokens=60)]))
    narrowed = [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}]
    assert ids_of(run_all(worker, [sampled(**each) for each in narrowed])) == [best[:12]] * 3
    assert len(set(best)) < 60
    for name in ("repetition_penalty", "presence_penalty", "frequency_penalty"):
        [tokens] = ids_of(run_all(worker, [sampled(temperature=0, max_tokens=60, **{name: 1000})]))
        assert len(set(tokens)) == 60


def test_unset_fields_come_from_the_worker_and_then_the_model():
    model = tiny_model()
    model.generation_config.update(max_new_tokens=3, top_p=1e-6, do_sample=True)
    with tiny_worker(model) as worker:
        assert len(set(ids_of(run_all(worker, [GenerationTask(prompt="a")] * 4)))) == 1
        assert len(generate(worker, "a").token_ids) == 3
    with tiny_worker(model, defaults={"top_p": 1, "max_tokens": 9, "ignore_eos": True}) as worker:
        assert len(set(ids_of(run_all(worker, [GenerationTask(prompt="a")] * 4)))) == 4
        assert [len(generate(worker, "a", max_tokens=n).token_ids) for n in (None, 2)] == [9, 2]


def test_the_context_limits_prompt_and_answer():
    with tiny_worker(tiny_model("gpt2", max_position_embeddings=32)) as worker:
        with pytest.raises(ConfigError, match=r"33 tokens.*context of 32"):
            generate(worker, random_ids(0, 33))
        result = generate(worker, random_ids(0, 30), max_tokens=100, ignore_eos=True)
    assert (len(result.token_ids), result.finish_reason) == (2, "length")


def test_an_answer_that_outgrows_the_cache_fails_and_is_not_replayed(tmp_path):
    def ask(size, max_tokens):
        with (
            tiny_worker(kv_cache_tokens=size) as worker,
            ScaffoldingLlm(Sample(ignore_eos=True), worker, journal=tmp_path / "j") as llm,
        ):
            return llm.generate(random_ids(0, 21), max_tokens=max_tokens).usage.completion_tokens

    with pytest.raises(ConfigError, match=r"after 11 tokens.*cache of 32\. Raise kv_cache_tokens"):
        ask(32, 100)
    assert (ask(32, 11), ask(512, 100)) == (11, 100)
    with tiny_worker(kv_cache_tokens=32) as worker, pytest.raises(ConfigError, match="cache of 32"):
        generate(worker, random_ids(0, 33))


def test_tokens_that_the_model_suppresses_are_never_generated():
    model, ids = tiny_model(), PROMPTS[0]
    free = reference(model, ids, 12)
    model.generation_config.suppress_tokens = free[1:]
    model.generation_config.begin_suppress_tokens = free[:1]
    with tiny_worker(model) as worker:
        assert greedy(worker, [ids], 12) == [reference(model, ids, 12)]
        samples = ids_of(run_all(worker, [sampled(ids, top_k=3)] * 16, seed=0))
        [score] = run_all(worker, [ScoreTask(prompt=ids, continuation=free)])
    assert not any(tokens[0] == free[0] or set(tokens) & set(free[1:]) for tokens in samples)
    assert score.total > -100


def test_a_score_has_the_likeliest_tokens_at_each_place(worker):
    ids = random_ids(0, 9)
    [drawn] = run_all(worker, [greedy_task(ids, 3).model_copy(update={"logprobs": 2})])
    [score] = run_all(worker, [ScoreTask(prompt=ids, continuation=drawn.token_ids, logprobs=2)])
    for scored, token in zip(score.logprobs, drawn.logprobs, strict=True):
        assert [top.id for top in scored.top_logprobs] == [top.id for top in token.top_logprobs]
        assert scored.top_logprobs[0].logprob == scored.logprob


@pytest.mark.parametrize("length", [PAGE - 1, PAGE, PAGE + 1])
def test_a_fully_cached_prompt(worker, length):
    cold, warm = (run_all(worker, [greedy_task(random_ids(length, length), 20)])[0] for _ in "12")
    assert warm.token_ids == cold.token_ids == reference(tiny_model(), cold.prompt_token_ids, 20)
    assert warm.usage.cached_tokens == length - 1


def test_a_search_computes_one_token_for_each_beam_and_step(worker):
    def search(prompt):
        beams, computed = [prompt] * 4, []
        for _ in range(4):
            steps = yield [sampled(beam, max_tokens=7) for beam in beams]
            computed.append(sum(s.usage.prompt_tokens - s.usage.cached_tokens for s in steps))
            beams = [step.prompt_token_ids + step.token_ids for step in steps[:2]] * 2
        return computed

    with ScaffoldingLlm(search, worker, seed=0) as llm:
        assert llm.generate([255, 254, *random_ids(9, 48)]).output == [50, 2, 2, 2]


def test_a_tiny_cache_with_random_cancels_gives_what_a_large_one_does(worker):
    rng = random.Random(0)
    tasks = [sampled(rng.choice(PROMPTS), max_tokens=rng.randint(1, 40), seed=n) for n in range(40)]
    expected = ids_of(run_all(worker, tasks))
    cuts = [rng.choice([None, rng.randrange(len(tokens))]) for tokens in expected]

    def cut_at(index):
        seen = iter(range(100))
        return None if index is None else lambda token: next(seen) == index

    tasks = [
        t.model_copy(update={"stop_when": cut_at(c)}) for t, c in zip(tasks, cuts, strict=True)
    ]
    with tiny_worker(kv_cache_tokens=12 * PAGE) as small:
        got = ids_of(run_all(small, tasks))
        wait_idle(small)
    assert got == [
        ids if c is None else ids[: c + 1] for ids, c in zip(expected, cuts, strict=True)
    ]


def test_a_cancelled_task_stops_and_counts_its_tokens():
    def race(_):
        tasks = [sampled(max_tokens=20), sampled(max_tokens=50_000)]
        return (yield ParallelProcess(tasks, until=bool))

    model = tiny_model(max_position_embeddings=16000)
    with tiny_worker(model) as worker, ScaffoldingLlm(race, worker) as llm:
        usage = llm.generate("").usage
        wait_idle(worker)
        assert 40 <= usage.completion_tokens <= worker.stats().generated_tokens < 8000


def test_a_bad_request_fails_alone(worker):
    bad = {
        "max_tokens": sampled().model_copy(update={"max_tokens": 0}),
        "temperature": sampled().model_copy(update={"temperature": math.nan}),
        "260 is outside": sampled([1, 260]),
        "-1 is outside": sampled([-1]),
        "unicode": sampled().model_copy(update={"prompt": "a\ud800"}),
        "overflow": sampled(repetition_penalty=1e-39),
        "extra_body": sampled(extra_body={"a": 1}),
        "not RewardTask": RewardTask(prompt="a", response="b", worker_tag="generation"),
    }
    good, *errors = run_all(worker, [sampled(), *bad.values()])
    assert len(good.token_ids) == 12
    for words, error in zip(bad, errors, strict=True):
        assert isinstance(error, ConfigError | ValueError)
        assert words.lower() in str(error).lower()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"model": "./no/such/folder"}, "no folder"),
        ({"model": 3}, "a hub name, a folder or"),
        ({"dtype": "int3"}, "dtype must be"),
        ({"device": "abacus"}, "is no device"),
        ({"batching": "fast"}, "batching must be"),
        ({"max_batch_size": 0}, "max_batch_size"),
        ({"memory_fraction": 1.5}, "between 0 and 1"),
        ({"kv_cache_tokens": 10**13}, "memory for a cache of"),
        ({"defaults": {"temprature": 1}}, "temprature"),
    ],
)
def test_bad_arguments(tiny_folder, arguments, words):
    with pytest.raises(ConfigError, match=words):
        LocalWorker(**{"model": tiny_folder, "device": "cpu", "dtype": "float32"} | arguments)


def break_forward(monkeypatch, error, when):
    forward = PagedModel.__call__

    def faulty(self, batch):
        if when(batch):
            raise error
        return forward(self, batch)

    monkeypatch.setattr(PagedModel, "__call__", faulty)


@pytest.mark.parametrize("error", [RuntimeError("boom"), torch.OutOfMemoryError("boom")])
def test_a_failing_forward_pass_reaches_its_waiters_and_poisons_nothing(error, monkeypatch):
    with tiny_worker() as worker:
        break_forward(monkeypatch, error, lambda batch: True)
        for failure in run_all(worker, [greedy_task(ids, 4) for ids in PROMPTS]):
            assert isinstance(failure, WorkerError)
            assert failure.__cause__ is error
        monkeypatch.undo()
        assert greedy(worker, PROMPTS, 4) == [reference(tiny_model(), ids, 4) for ids in PROMPTS]


def test_out_of_memory_shrinks_the_batch(worker, monkeypatch):
    tasks = [sampled(ids, seed=seed) for seed, ids in enumerate(PROMPTS * 2)]
    expected = ids_of(run_all(worker, tasks))
    error = RuntimeError("DefaultCPUAllocator: can't allocate memory")
    break_forward(monkeypatch, error, lambda batch: len(batch.tokens) > 5)
    assert ids_of(run_all(worker, tasks)) == expected


def test_scoring_survives_a_sampler_that_runs_out_of_memory(worker, monkeypatch):
    def once(*_):
        monkeypatch.undo()
        raise MemoryError

    task = ScoreTask(prompt=PROMPTS[0], continuation=random_ids(0, 9))
    [expected] = run_all(worker, [task])
    monkeypatch.setattr(Sampler, "draw", once)
    assert run_all(worker, [task])[0].total == pytest.approx(expected.total, abs=1e-3)


def test_weights_that_give_nan_fail_only_the_requests_that_meet_them():
    model = tiny_model()
    with tiny_worker(model) as worker:
        model.model.embed_tokens.weight.data[259] = math.nan
        bad, beside = run_all(worker, [greedy_task([1, 259], 3), greedy_task([2], 3)])
        assert "not finite" in str(bad)
        assert beside.token_ids == reference(model, [2], 3)
        assert greedy(worker, [[1, 2]], 3) == [reference(model, [1, 2], 3)]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_new_weights_give_what_a_fresh_worker_would(architecture, in_place):
    model, new = tiny_model(architecture), tiny_model(architecture, seed=1)
    with tiny_worker(model) as worker:
        before, fingerprint = greedy(worker, PROMPTS[:1], 8), worker.fingerprint
        if in_place:
            model.load_state_dict(new.state_dict())
        worker.update_weights(None if in_place else new.state_dict())
        assert before != greedy(worker, PROMPTS[:1], 8) == [reference(new, PROMPTS[0], 8)]
        assert worker.fingerprint != fingerprint


def test_an_update_waits_for_running_tasks_and_a_wrong_one_changes_nothing():
    old, new = tiny_model(), tiny_model(seed=1).state_dict()
    method = Sample(temperature=0, max_tokens=200, ignore_eos=True)
    with tiny_worker() as worker, ScaffoldingLlm(method, worker) as llm:
        head = new["lm_head.weight"]
        heads = [{"lm_head.weight": each} for each in (head[0], head * math.nan, head.to("meta"))]
        for wrong in ({"no.such.weight": head}, *heads):
            with pytest.raises(ConfigError, match=next(iter(wrong))):
                worker.update_weights(new | wrong)
        running = llm.generate_async(PROMPTS[0])
        wait_until(lambda: worker.stats().generated_tokens)
        worker.update_weights(new)
        assert running.output.generation.token_ids == reference(old, PROMPTS[0], 200)


def test_the_fingerprint_follows_the_weights(worker):
    nudged = tiny_model()
    nudged.lm_head.weight.data[77, 5] += 1
    with tiny_worker() as same, tiny_worker(nudged) as other:
        assert worker.fingerprint == same.fingerprint != other.fingerprint
    shorter = tiny_model()
    shorter.generation_config.max_new_tokens = 5
    with tiny_worker(shorter) as other:
        assert worker.fingerprint != other.fingerprint


def test_shutdown_fails_what_runs_and_a_forgotten_worker_ends_its_thread():
    def engines():
        return sum(thread.name == "scaffold-engine" for thread in threading.enumerate())

    gc.collect()
    before = engines()
    worker = tiny_worker(tiny_model(max_position_embeddings=16000))
    with ScaffoldingLlm(Sample(ignore_eos=True), worker) as llm:
        handle = llm.generate_async("a")
        wait_until(lambda: worker.stats().running)
        worker.shutdown()
        with pytest.raises(WorkerError, match="shut down"):
            handle.result()
    tiny_worker().shutdown()
    tiny_worker()
    gc.collect()
    assert engines() == before


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_use_its_parents_worker(worker):
    expected = greedy(worker, PROMPTS, 4)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(greedy(worker, PROMPTS, 4) != expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert greedy(worker, PROMPTS, 4) == expected


def test_a_script_can_end_in_the_middle_of_a_generation(tiny_folder):
    script = f"""
from scaffold import ScaffoldingLlm
from scaffold.controllers import Sample
from scaffold.workers import LocalWorker
llm = ScaffoldingLlm(Sample(ignore_eos=True), LocalWorker({tiny_folder!r}, dtype="float32"))
handles = [llm.generate_async("a", stream=True) for _ in range(64)]
next(iter(handles[0]))
"""
    ended = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, "Traceback" in ended.stderr) == (0, False), ended.stderr


def test_a_failure_that_is_kept_does_not_keep_the_model(monkeypatch):
    model = tiny_model()
    weight = weakref.ref(model.lm_head.weight)
    with tiny_worker(model) as worker:
        failures = run_all(worker, [greedy_task([9999], 1)])
        with monkeypatch.context() as patch:
            patch.setattr(Sampler, "draw", lambda *_: 1 / 0)
            failures += run_all(worker, [greedy_task([1], 1)])
    del model
    gc.collect()
    assert [type(each) for each in failures] == [ConfigError, WorkerError]
    assert "in _draw" in "".join(traceback.format_exception(failures[1]))
    assert weight() is None


def test_an_engine_whose_device_is_lost_stops(monkeypatch):
    def lost(*_):
        raise RuntimeError("an illegal memory access")

    with tiny_worker() as worker:
        monkeypatch.setattr(Sampler, "draw", lost)
        monkeypatch.setattr("scaffold.workers.engine.steps.check_still_works", lost)
        [failure] = run_all(worker, [greedy_task([1], 1)])
        assert "has stopped" in str(failure)
        assert not worker.stats().alive


def test_an_answer_that_the_first_release_let_the_cache_cut_is_not_replayed(smol, tmp_path):
    journal = shutil.copy(Path(__file__).parent / "fixtures/cut-by-the-cache.jsonl", tmp_path)
    asked = [Request("Name a colour.", max_tokens=4), Request("Name a fruit.", max_tokens=20)]
    with ScaffoldingLlm(Sample(temperature=0, ignore_eos=True), smol, journal=journal) as llm:
        tasks = [result.trace.children[0] for result in llm.generate(asked)]
    assert [(task.replayed, task.usage.completion_tokens) for task in tasks] == [
        (True, 4),
        (False, 20),
    ]
