"""Small batches, and a tuned model beside a plain one."""

from array import array

import torch

from scaffold.workers.engine.gpu.model import gpu_model
from scaffold.workers.engine.model.attention import PlainKernel
from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.model.twin import make_twin
from scaffold.workers.engine.scheduling.batch import Batch, Span
from scaffold.workers.engine.scheduling.prefix_tree import PAGE

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_close(got, expected):
    """To within the rounding of the first one's type."""
    tolerance = TOLERANCES[got.dtype]
    torch.testing.assert_close(got.double(), expected.double(), rtol=tolerance, atol=tolerance)


def normal_maker(device, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def batch_of(*texts):
    """A text is its slots, and how many of the last are new. Its last logits are wanted."""
    batch = Batch()
    for slots, new in texts:
        rows = len(batch.tokens)
        batch.spans.append(Span(rows, rows + new, array("i", slots)))
        batch.tokens += [slot * 7 % 256 for slot in slots[-new:]]
        batch.positions += range(len(slots) - new, len(slots))
        batch.slot_mapping += slots[-new:]
        batch.outputs.append(rows + new - 1)
    return batch


STEM = list(range(PAGE, PAGE + 30))
PREFILL = batch_of((STEM, 30), ([60, 61], 2))
DECODE = batch_of(([*STEM, 50], 1), ([*STEM, 51], 1), ([60, 61, 62], 1))
ALONE = batch_of(([*STEM, 50, 52], 1))
CHUNK = batch_of(([70, 71], 2))
CHUNK.outputs.clear()  # The middle of a prompt.


def tuned_model(model, buckets=(), owned=False):
    tuned = gpu_model(model, owned)
    tuned.buckets = tuned.buckets and buckets
    tuned.allocate(4)
    return tuned


def both(model, buckets):
    plain = PagedModel(make_twin(model), PlainKernel)
    plain.allocate(4)
    return tuned_model(model, buckets), plain


def assert_same_logits(tuned, plain, batches):
    for batch in batches:
        torch.testing.assert_close(tuned(batch), plain(batch), rtol=1e-4, atol=1e-4)


def watch_replays(model):
    replayed = []
    for rows, replay in model.graphs.items():
        model.graphs[rows] = lambda rows=rows, replay=replay: (replayed.append(rows), replay())
    return replayed
