"""The Triton kernel against the plain one, and against attention as a textbook writes it."""

import random
from array import array
from typing import NamedTuple

import pytest
import torch

from scaffold.workers.engine.gpu import attention as gpu_attention
from scaffold.workers.engine.gpu.attention import TritonKernel
from scaffold.workers.engine.model.attention import PlainKernel, SoftmaxSettings
from scaffold.workers.engine.model.plan import make_plan
from scaffold.workers.engine.scheduling.batch import Batch, Span
from scaffold.workers.engine.scheduling.prefix_tree import DISCARD_SLOT, PAGE, ZERO_SLOT
from scaffold.workers.engine.scheduling.sequence import Unsupported
from tests.gpu.support import assert_close, normal_maker

SLOTS = 1024


class Case(NamedTuple):
    key_heads: int = 2
    group: int = 2
    key: int = 16
    value: int = 16
    window: int = 0
    softcap: float = 0.0
    sinks: bool = False
    dtype: torch.dtype = torch.float32


CASES = {
    "plain": Case(),
    "no groups": Case(group=1),
    "odd sizes": Case(key_heads=1, group=7, key=24, value=10),
    "window": Case(window=19, sinks=True, key_heads=1, group=3),
    "soft cap": Case(softcap=2.0, key_heads=1),
    "one large group": Case(key_heads=1, group=71, dtype=torch.float16),
    "half": Case(group=4, key=128, value=128, dtype=torch.float16),
    "wide": Case(key_heads=1, key=192, value=128, window=70, sinks=True, dtype=torch.float16),
}
BFLOAT16 = {
    "llama": Case(8, 4, 128, 128, dtype=torch.bfloat16),
    "gemma": Case(4, 2, 256, 256, window=70, softcap=50.0, dtype=torch.bfloat16),
    "gpt-oss": Case(8, 8, 64, 64, window=128, sinks=True, dtype=torch.bfloat16),
}


def random_batch(pick, prefill):
    """A tree of texts on scattered slots. One is being prefilled, and the others decode."""
    free = pick.sample(range(PAGE, SLOTS), SLOTS - PAGE)

    def take(count):
        return [free.pop() for _ in range(count)]

    pasts, batch = [take(pick.randint(130, 160))], Batch()
    for new in [1] * pick.randint(3, 5) + [prefill]:
        parent = pick.choice(pasts)
        pasts.append(parent[: pick.choice([0, 10, 90, None, None])] + take(pick.randint(0, 30)))
        slots = pasts[-1] + take(new)
        batch.spans.append(
            Span(len(batch.slot_mapping), len(batch.slot_mapping) + new, array("i", slots))
        )
        batch.positions += range(len(slots) - new, len(slots))
        batch.slot_mapping += slots[-new:]
    batch.slot_mapping[0] = DISCARD_SLOT  # As for a token that is cached already.
    return batch


def textbook(batch, query, pool, softmax, window):
    size, group = query.shape[2], query.shape[1] // pool.shape[1]
    for first, end, slots in batch.spans:
        for row in range(first, end):
            seen = slots[: batch.positions[row] + 1][-window:].tolist()
            stored = pool[seen].double().repeat_interleave(group, 1)
            scores = (query[row].double() * stored[..., :size]).sum(2) * softmax.scale
            if softmax.softcap:
                scores = softmax.softcap * torch.tanh(scores / softmax.softcap)
            total = scores.exp().sum(0)
            if softmax.sinks is not None:
                total += softmax.sinks.double().exp()
            yield ((scores.exp() / total)[..., None] * stored[..., size:]).sum(0)


def compare(case, seed, device, prefill, first_slot=0):
    batch = random_batch(random.Random(seed), prefill)
    normal = normal_maker(device, case.dtype, seed)
    rows, heads = len(batch.slot_mapping), case.key_heads * case.group
    query = normal(heads, rows, case.key).transpose(0, 1)
    key, value = normal(rows, case.key_heads, case.key + case.value).split(case[2:4], 2)
    softmax = SoftmaxSettings(
        2 * case.key**-0.5, case.softcap, normal(heads) * 3 if case.sinks else None
    )
    pool = normal(SLOTS, case.key_heads, case.key + case.value)
    used = {slot for span in batch.spans for slot in span.slots}
    pool[sorted(set(range(SLOTS)) - used)] = torch.nan  # What other texts hold must not leak.
    pool[ZERO_SLOT] = 0

    plan = make_plan(batch, case.window, PlainKernel.tile(case.group))
    plain_pool = pool.clone()
    plain = PlainKernel(plan, device)(query, key, value, plain_pool, softmax)
    plan = make_plan(batch, case.window, TritonKernel.tile(case.group)._replace(keys=100))
    if first_slot:
        plan.keys[:] += first_slot
        plan.slot_mapping[:] += first_slot
        far = pool.new_empty(first_slot + SLOTS, *pool.shape[1:])
        far[ZERO_SLOT], far[first_slot:] = 0, pool
        pool = far
    got = TritonKernel(plan, device)(query, key, value, pool, softmax)

    torch.testing.assert_close(pool[first_slot:], plain_pool, rtol=0, atol=0, equal_nan=True)
    assert_close(got, plain)
    expected = torch.stack(list(textbook(batch, query, plain_pool, softmax, case.window)))
    assert_close(got, expected)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(CASES)))
def test_a_mixed_batch_matches(device, seed, name):
    case = CASES[name]
    compare(case, seed, device, prefill=TritonKernel.tile(case.group).rows + 2)


@pytest.mark.parametrize("name", BFLOAT16)
def test_the_shapes_of_real_models_match_in_bfloat16(device, name):
    case, seeds = BFLOAT16[name], range(20)
    if device.type == "cpu":
        case, seeds = case._replace(key_heads=1), [1]
    for seed in seeds:
        compare(case, seed, device, prefill=1 + 15 * seed)


def test_offsets_into_the_pool_may_pass_32_bits(device):
    """On a CPU, the 4 GB before the slots in use are never touched and take no memory."""
    case = Case(key_heads=1, dtype=torch.float16)
    compare(case, 0, device, prefill=3, first_slot=2**31 // (case.key + case.value))


def test_a_program_takes_several_blocks_when_there_are_few_programs(device, monkeypatch):
    monkeypatch.setattr(gpu_attention, "_PROGRAMS", 3)
    compare(Case(), 1, device, prefill=12)


def test_sinks_of_another_shape_are_refused(device):
    batch = Batch([0], [0], [PAGE], [Span(0, 1, array("i", [PAGE]))])
    kernel = TritonKernel(make_plan(batch, 0, TritonKernel.tile(1)), device)
    states, pool = torch.zeros(1, 2, 16, device=device), torch.zeros(32, 2, 32, device=device)
    with pytest.raises(Unsupported, match="sinks"):
        kernel(
            states, states, states, pool, SoftmaxSettings(1.0, sinks=torch.zeros(1, device=device))
        )
