"""How large the cache is by default."""

import pytest

from scaffold import ConfigError
from scaffold.workers.engine.model import memory
from tests.engine.support import generate, random_ids, tiny_worker
from tests.models import tiny_model

BYTES_PER_TOKEN = 2 * 2 * 2 * 16 * 4


def test_a_long_prompt_needs_no_setting():
    model = tiny_model(max_position_embeddings=65536, num_hidden_layers=1)
    with tiny_worker(model) as worker:
        assert generate(worker, random_ids(0, 20000), max_tokens=1).usage.prompt_tokens == 20000


def test_a_full_context_leaves_most_of_a_small_machine_free(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: 50_000 * BYTES_PER_TOKEN)
    model = tiny_model(max_position_embeddings=65536)
    with tiny_worker(model) as worker, pytest.raises(ConfigError, match=r"cache of 20,?000"):
        generate(worker, random_ids(0, 30000))
