"""In fp32, real models give transformers' greedy tokens, however the work is batched."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from scaffold import GenerationTask, ScoreTask
from scaffold.workers import LocalWorker
from scaffold.workers.engine.scheduling.batcher import Batcher
from tests.engine.support import generate, greedy, reference, reference_logprobs, run_all
from tests.models import GPT2, SMOL

STEM = "The old lighthouse keeper counted the ships each night, and wrote in his book that"
TEXTS = [STEM, STEM + " the sea was", "One, two, three,", "def add(a, b):\n"]
COUNT = 16


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def real(request):
    model = AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(request.param)
    prompts = [tokenizer.encode(text) for text in TEXTS]
    return model, tokenizer, prompts, [reference(model, ids, COUNT) for ids in prompts]


@pytest.mark.parametrize("batching", ["continuous", "static", "none"])
def test_greedy_equals_transformers(real, batching, monkeypatch):
    model, tokenizer, prompts, expected = real
    preempted = []
    make_room = Batcher._make_room
    monkeypatch.setattr(Batcher, "_make_room", lambda self: preempted.append(make_room(self)))
    with LocalWorker(model, tokenizer=tokenizer, batching=batching, kv_cache_tokens=112) as worker:
        assert greedy(worker, prompts[:1], COUNT) == expected[:1]  # Alone, and cold.
        before = worker.stats().prefilled_tokens
        assert greedy(worker, prompts[:1], COUNT) == expected[:1]  # Warm.
        assert worker.stats().prefilled_tokens == before + 1
        assert greedy(worker, prompts, COUNT) == expected  # Mixed, and too much for the cache.
    assert bool(preempted) == (batching != "none")


def test_text_and_scores_equal_transformers(real):
    model, tokenizer, prompts, expected = real
    choices = [" the sea was calm.", " naïve 🙂", " it"]
    with LocalWorker(model, tokenizer=tokenizer, kv_cache_tokens=512) as worker:
        assert greedy(worker, prompts, COUNT) == expected  # Mixed, with room for all.
        made = generate(worker, STEM, raw=True, temperature=0, max_tokens=4)
        tasks = [ScoreTask(prompt=STEM, continuation=text, raw=True) for text in choices]
        together = run_all(worker, tasks)
        [alone] = run_all(worker, tasks[:1])
    assert made.text == tokenizer.decode(expected[0][:4])
    assert alone.total == pytest.approx(together[0].total, abs=1e-3)
    for text, score in zip(choices, together, strict=True):
        ids, start = tokenizer.encode(STEM + text), len(prompts[0])
        logprobs = reference_logprobs(model, ids)[range(start - 1, len(ids) - 1), ids[start:]]
        assert [token.logprob for token in score.logprobs] == pytest.approx(logprobs, abs=1e-3)
        assert "".join(token.text for token in score.logprobs) == text
        assert score.usage.cached_tokens >= start - 1


def test_sixteen_samples_prefill_once(smol):
    task = GenerationTask(prompt="Name a colour that no other test asks for.", max_tokens=3)
    before = smol.stats().prefilled_tokens
    usages = [result.usage for result in run_all(smol, [task] * 16, seed=0)]
    first, *others = (usage.prompt_tokens - usage.cached_tokens for usage in usages)
    assert first == smol.stats().prefilled_tokens - before > 0
    assert others == [0] * 15


def test_a_prefix_continues_exactly(smol):
    whole = generate(smol, "Why is the sky blue?", temperature=0, max_tokens=10)
    start = generate(smol, "Why is the sky blue?", temperature=0, max_tokens=4)
    rest = generate(
        smol, "Why is the sky blue?", temperature=0, max_tokens=6, prefix=start.raw_text
    )
    assert start.raw_text + rest.raw_text == whole.raw_text
    assert rest.usage.prompt_tokens - rest.usage.cached_tokens == 1
