"""The start-up check accepts rounding, and refuses a fault in any part of a batch."""

import pytest
import torch

from scaffold.workers.engine.check import Check
from scaffold.workers.engine.model.attention import PlainKernel
from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.model.twin import make_twin
from scaffold.workers.engine.scheduling.admission import Admission
from scaffold.workers.engine.scheduling.batcher import Batcher
from scaffold.workers.engine.scheduling.sequence import LogitRow, Unsupported
from tests.engine.model.test_architectures import warnings
from tests.engine.support import generate, random_ids, tiny_worker
from tests.models import tiny_model


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def batcher(model):
    paged = PagedModel(make_twin(model), PlainKernel)
    paged.allocate(24)
    return Batcher(paged, 24, Admission("continuous", 8))


class Spoilt:
    """A real runner, with noise in place of the chosen reads."""

    def __init__(self, model, is_chosen):
        self._runner, self._is_chosen = batcher(model), is_chosen

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def step(self):
        logits, reads = self._runner.step()
        rows = [logits[row] for _, row in reads]
        for index, (sequence, _) in enumerate(reads):
            if self._is_chosen(sequence):
                rows[index] = rows[index][torch.randperm(len(rows[index]))]
        return torch.stack(rows), [LogitRow(each, row) for row, (each, _) in enumerate(reads)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("entries", [[0, 8], [3, 4], [7, 15]])
def test_large_biases_in_half_precision(dtype, entries, caplog):
    model, ids = tiny_model("qwen2"), random_ids(0, 40)
    for layer in model.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.bias.view(-1, 16)[:, entries] = 200
    with tiny_worker(model.to(dtype)) as worker:
        generate(worker, ids, max_tokens=2)
        assert generate(worker, ids, max_tokens=2).usage.cached_tokens == len(ids) - 1
    assert warnings(caplog) == []


FAULTS = {
    "the repeat": lambda sequence: sequence.id == 3,
    "first tokens": lambda sequence: sequence.num_output_tokens == 0,
    "one row": lambda sequence: (sequence.id, sequence.num_output_tokens) == (1, 2),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("architecture", "dtype"), [("llama", torch.float32), ("qwen3_moe", torch.bfloat16)]
)
def test_a_fault_in_part_of_the_batch(architecture, dtype, fault):
    model = tiny_model(architecture).to(dtype)
    check = Check(model, 512)
    check.run(Spoilt(model, lambda _: False))
    with pytest.raises(Unsupported, match="off by"):
        check.run(Spoilt(model, FAULTS[fault]))


def test_rounding_that_sends_a_token_to_other_experts():
    for seed in range(40):  # Which weights tip a choice depends on torch and the processor.
        model = tiny_model("gpt_oss", seed).bfloat16()
        for layer in model.model.layers:  # The experts are nearly tied.
            router = layer.mlp.router.weight
            router.copy_(router[0] * (1 + 0.1 * torch.randn_like(router)))
        check = Check(model, 512)
        check.run(batcher(model))
        if check.errors(batcher(model), 0).max() > 0.15:
            return
    pytest.fail("No seed sent a token to other experts.")
