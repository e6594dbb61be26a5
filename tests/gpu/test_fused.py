"""The fused layer's kernels against their twins, and the whole against transformers."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import JITFunction

from scaffold.workers.engine.gpu import fused
from scaffold.workers.engine.gpu.attention import TritonKernel
from scaffold.workers.engine.model.decoder import Norm, Rope
from scaffold.workers.engine.model.families import read_decoder
from scaffold.workers.engine.model.plan import make_plan
from tests.engine.decoders import VARIANTS, tiny_decoder
from tests.gpu import twins
from tests.gpu.support import (
    DECODE,
    STEM,
    TOLERANCES,
    assert_close,
    batch_of,
    normal_maker,
    tuned_model,
    watch_replays,
)
from tests.models import tiny_model

each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@each_dtype
@pytest.mark.parametrize("size", [75, 2500])
def test_adding_and_norming_matches(device, dtype, size):
    normal = normal_maker(device, dtype)
    hidden = normal(3, size) * 1000  # Its squares are too large for float16.
    addend, norm, plain_hidden = normal(3, size) * 500, Norm(normal(size), 1e5), hidden.clone()
    got = fused.add_and_norm(hidden, addend, 0.75, norm)
    assert_close(got, twins.add_and_norm(plain_hidden, addend, 0.75, norm))
    assert_close(hidden / 1000, plain_hidden / 1000)


@each_dtype
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gating_matches(device, dtype, activation):
    gate_up = normal_maker(device, dtype)(3, 2 * 1030) * 3
    gate_up[0, :2] = torch.tensor([-1000, 1000])
    assert_close(fused.gate(gate_up, activation), twins.gate(gate_up, activation))


@each_dtype
@pytest.mark.parametrize(
    ("group", "size", "pairs", "norms", "rotates"),
    [(3, 24, 12, True, True), (7, 20, 7, False, True), (1, 16, 8, True, False)],
    ids=["normed", "partly turned", "not turned"],
)
def test_rotating_and_storing_matches(device, dtype, group, size, pairs, norms, rotates):
    normal, decoder = normal_maker(device, dtype), read_decoder(tiny_model())
    decoder = replace(decoder, heads=2 * group, key_heads=2, head_size=size)
    decoder = replace(decoder, rope=Rope(normal(pairs).float(), 1.2))
    layer = replace(decoder.layers[0], rotates=rotates)
    if norms:
        query_norm, key_norm = Norm(normal(size), 0.1), Norm(normal(size), 0.3)
        layer = replace(layer, query_norm=query_norm, key_norm=key_norm)
    kernel = TritonKernel(make_plan(DECODE, 0, TritonKernel.tile(group)), device)
    turns = decoder.rope.turns(torch.tensor(DECODE.positions, device=device))
    arguments = (decoder, layer, normal(3, 2 * (group + 2) * size), turns, kernel)
    pool = normal(64, 2, 2 * size)
    plain_pool = pool.clone()
    got = fused.rotate_and_store(*arguments, pool)
    assert_close(got, twins.rotate_and_store(*arguments, plain_pool))
    assert_close(pool, plain_pool)


def logits_of_a_text(tuned):
    """Six tokens are prefilled and one is decoded, which goes past the models' windows."""
    prefill, decode = batch_of((STEM[:6], 6)), batch_of((STEM[:7], 1))
    prefill.outputs[:] = [0, 3, 5]
    logits = torch.cat([tuned(prefill), tuned(decode)])
    return torch.tensor([prefill.tokens + decode.tokens], device=logits.device), logits


@pytest.mark.parametrize(("index", "variant"), list(enumerate(VARIANTS)), ids=list(VARIANTS))
def test_a_fused_model_equals_transformers(device, index, variant):
    model = tiny_decoder(variant, num_key_value_heads=1).to(device)
    tuned = tuned_model(model, owned=index % 2 == 0)
    assert isinstance(tuned, fused.FusedModel)
    ids, got = logits_of_a_text(tuned)
    torch.testing.assert_close(got, model(ids).logits[0, [0, 3, 5, 6]], rtol=1e-4, atol=1e-4)


def test_large_biases_do_not_overflow_float16(device, logged):
    """As in Qwen2, the product of a query and a key is far past float16's largest number."""
    model = tiny_decoder("qwen2", num_key_value_heads=1, num_hidden_layers=1, layer_types=None)
    attention = model.model.layers[0].self_attn
    attention.q_proj.bias[0::16] = attention.k_proj.bias[0] = 400
    model.to(device, torch.float16)
    tuned = tuned_model(model, buckets=(1,))
    replayed = watch_replays(tuned)
    ids, got = logits_of_a_text(tuned)
    assert model(ids).logits.isnan().any()
    expected = model.float()(ids).logits[0, [0, 3, 5, 6]]
    torch.testing.assert_close(got.float(), expected, rtol=0.02, atol=0.02)
    assert (replayed, logged()) == ([1], [])


class Launches(TorchDispatchMode):
    """Counts torch's operations, except those that only allocate or only take a view."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not (func.is_view or "empty" in func.name())
        return func(*args, **(kwargs or {}))

    def note(self, *_, **__):
        self.count += 1


@pytest.mark.parametrize(("owned", "expected"), [(True, 11), (False, 14)])
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_a_layer_takes_at_most_15_launches(device, monkeypatch, architecture, owned, expected):
    def launches(layers):
        tuned = tuned_model(
            tiny_model(architecture, num_hidden_layers=layers).to(device), (), owned
        )
        with Launches() as seen:
            monkeypatch.setattr(JITFunction, "run", seen.note)
            tuned(DECODE)
        return seen.count

    assert (launches(3) - launches(1)) / 2 == expected
