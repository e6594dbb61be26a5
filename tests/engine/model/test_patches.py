"""A model whose `forward` was set on the instance runs on the fast path, as in eval mode."""

import copy
import functools
from types import MethodType

import pytest
import torch
from accelerate import cpu_offload
from accelerate.utils import convert_outputs_to_fp32
from peft import LoraConfig, get_peft_model

from scaffold import ScoreTask
from tests.engine.model.test_architectures import warnings
from tests.engine.support import generate, random_ids, reference_logprobs, run_all, tiny_worker
from tests.models import tiny_model

IDS = random_ids(0, 30)


def as_a_trainer(model):
    original = model.forward

    @functools.wraps(type(model).forward)
    def forward(self, *args, for_loss=False, **kwargs):
        return self.model(*args, **kwargs) if for_loss else original(*args, **kwargs)

    model.forward = MethodType(forward, model)


def as_accelerate(model):
    """`Accelerator.prepare` with mixed precision, whose own state would outlive the test."""
    autocast = torch.autocast("cpu", torch.bfloat16)
    model._original_forward = model.forward
    if hasattr(model.forward, "__func__"):
        model.forward = MethodType(convert_outputs_to_fp32(autocast(model.forward.__func__)), model)
    else:
        model.forward = convert_outputs_to_fp32(autocast(model.forward))


def as_a_script(model):
    scope = {"original": model.forward}
    model.forward = eval("lambda *args, **kwargs: original(*args, **kwargs)", scope)


def as_an_object(model):
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def run(self, *args, **kwargs):
            return self.inner(*args, **kwargs)

    model.forward = functools.partial(Wrapper(model.forward).run)


def assert_scores(worker, model):
    [score] = run_all(worker, [ScoreTask(prompt=IDS[:10], continuation=IDS[10:])])
    expected = reference_logprobs(model, IDS)[range(9, 29), IDS[10:]]
    assert [token.logprob for token in score.logprobs] == pytest.approx(expected, abs=1e-3)
    assert generate(worker, IDS, max_tokens=1).usage.cached_tokens


@pytest.mark.parametrize(
    "wrappers",
    [[as_a_trainer], [as_accelerate], [as_a_script, as_accelerate], [as_an_object]],
    ids=lambda wrappers: "+".join(each.__name__ for each in wrappers),
)
def test_lora_with_dropout_in_training(wrappers, caplog):
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    model = get_peft_model(tiny_model(), lora)
    plain = copy.deepcopy(model).eval()
    for wrap in wrappers:
        wrap(model.get_base_model())
        wrap(model)
    forward = model.train().forward
    with tiny_worker(model) as worker:
        assert_scores(worker, plain)
        new = {name: each / 2 for name, each in plain.state_dict().items() if "lora_" in name}
        worker.update_weights(new)
        plain.load_state_dict(new, strict=False)
        assert_scores(worker, plain)
    assert model.training
    assert model.forward is forward
    assert warnings(caplog) == []


def test_a_wrapper_that_changes_the_logits_counts(caplog):
    model = tiny_model()
    original = model.forward

    def forward(*args, **kwargs):
        result = original(*args, **kwargs)
        result.logits = result.logits / 2
        return result

    model.forward = forward
    with tiny_worker(model) as worker:
        assert_scores(worker, model)
    assert warnings(caplog) == []


def test_offloaded_layers(caplog):
    model = tiny_model()
    plain = copy.deepcopy(model)
    cpu_offload(model.model.layers[1], torch.device("cpu"))
    as_a_trainer(model)
    with tiny_worker(model) as worker:
        assert_scores(worker, plain)
    assert warnings(caplog) == []
