"""A described decoder's whole step in C, against the description run in plain PyTorch."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from scaffold.workers.engine.cpu.compact import compact, expand
from scaffold.workers.engine.cpu.step import NativeModel
from scaffold.workers.engine.model.attention import PlainKernel
from scaffold.workers.engine.model.families import read_decoder
from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.model.twin import make_twin
from scaffold.workers.engine.scheduling.admission import Admission
from scaffold.workers.engine.scheduling.batcher import Batcher
from scaffold.workers.engine.scheduling.sequence import Sequence
from tests.engine.cpu.builds import built
from tests.engine.decoders import VARIANTS, tiny_decoder
from tests.engine.support import branching_prompts

ODD = {"hidden_size": 76, "intermediate_size": 150, "head_dim": 10}


def logits_of(model, steps=5):
    """Of prefills in chunks, shared prefixes and lone rows."""
    model.allocate(32)
    batcher, pick, rows = Batcher(model, 32, Admission("continuous", 8, 90)), random.Random(0), []
    for ids in branching_prompts():
        batcher.add(Sequence(0, list(ids), len(ids)))
    with torch.no_grad():
        for _ in range(steps):
            logits, reads = batcher.step()
            for sequence, row in reads:
                rows.append(logits[row].clone().float())
                sequence.tokens.append(pick.randrange(256))
                sequence.num_output_tokens += 1
    return torch.stack(rows)


def native(model, kernels, **options):
    return NativeModel(make_twin(model), read_decoder(model), kernels, **options)


def error(got, model):
    expected = logits_of(PagedModel(make_twin(model.float()), PlainKernel))
    return ((got - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_equals_transformers(variant):
    model = tiny_decoder(variant)
    assert error(logits_of(native(model, built(torch.float32))), model) < 1e-4


@pytest.mark.parametrize("weights", ["as they are", "bf16 values", "int8"])
@pytest.mark.parametrize("shape", [ODD, {"head_dim": 32}], ids=["odd sizes", "whole vectors"])
def test_every_build_on_every_kind_of_weight(kernels, dtype, weights, shape):
    model = tiny_decoder("qwen3", tie_word_embeddings=True, initializer_range=0.1, **shape)
    frequencies = model.model.rotary_emb.inv_freq
    model.to(dtype if weights == "as they are" else torch.bfloat16)
    model.model.rotary_emb.inv_freq = frequencies
    compact(model, dtype, kernels.panel_columns(), quantised=weights == "int8")
    got = logits_of(native(model, kernels))
    expand(model)
    assert error(got, model) < (1e-3 if dtype == torch.float32 else 0.04)


def test_any_number_of_threads_and_of_callers_gives_the_same_bits(kernels, dtype, monkeypatch):
    model = tiny_decoder("llama").to(dtype)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    alone = logits_of(native(model, kernels))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    with ThreadPoolExecutor(2) as pool:
        for logits in pool.map(logits_of, [native(model, kernels) for _ in range(4)]):
            assert torch.equal(logits, alone)


@pytest.mark.parametrize("quantised", [False, True])
def test_nan_reaches_the_logits(kernels, dtype, quantised):
    model = tiny_decoder("llama").to(dtype)
    model.model.layers[0].post_attention_layernorm.weight.data[3] = torch.nan
    assert logits_of(native(model, kernels, quantised=quantised), steps=2).isnan().all()
