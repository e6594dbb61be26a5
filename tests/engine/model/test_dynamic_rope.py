"""With dynamic RoPE, each text gets the tokens that a fresh model generates for it alone."""

import pytest

from scaffold import ConfigError
from tests.engine.model.test_architectures import warnings
from tests.engine.support import (
    generate,
    greedy,
    random_ids,
    reference,
    reference_logprobs,
    tiny_worker,
    wait_idle,
)
from tests.models import tiny_model


def dynamic_model():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    return tiny_model(max_position_embeddings=64, rope_parameters=rope)


def test_tokens_depend_on_no_other_text(caplog):
    stem = random_ids(0, 200)
    prompts = [stem[:length] for length in (200, 100, 100, 65, 64, 60, 20)]
    expected = [reference(dynamic_model(), ids, 10) for ids in prompts]
    model = dynamic_model()
    reference_logprobs(model, stem)  # Its owner has grown the frequencies.
    with tiny_worker(model) as worker:
        assert greedy(worker, prompts, 10) == expected
        assert [greedy(worker, [ids], 10)[0] for ids in prompts] == expected
        assert generate(worker, stem[:60], max_tokens=1).usage.cached_tokens == 59
        with pytest.raises(ConfigError, match="context of 256"):
            generate(worker, stem * 2)
        wait_idle(worker)
    assert warnings(caplog) == []


@pytest.mark.parametrize("length", [60, 100])
def test_a_text_that_is_computed_again_keeps_its_tokens(length):
    model, passes = dynamic_model(), []

    def run_out(*_):
        passes.append(None)
        if len(passes) == 8 and is_armed:
            raise MemoryError

    model.lm_head.register_forward_hook(run_out)
    prompts, is_armed = [random_ids(seed, length) for seed in range(2)], False
    with tiny_worker(model) as worker:
        passes.clear()
        is_armed = True
        got = greedy(worker, prompts, 16)
    assert got == [reference(dynamic_model(), ids, 16) for ids in prompts]
