"""What `update_weights` leaves behind, when it works and when it does not."""

import gc
import weakref

import pytest
import torch

from scaffold import ConfigError, WorkerError
from scaffold.workers.engine.paged import PagedModel
from tests.engine.support import generate, greedy, reference, tiny_worker, wait_until
from tests.models import tiny_model


def test_an_update_that_fails_halfway_can_be_tried_again(monkeypatch):
    def no_memory(*_):
        raise torch.OutOfMemoryError("boom")

    new = tiny_model(seed=1)
    with tiny_worker() as worker:
        with monkeypatch.context() as patch:
            patch.setattr(PagedModel, "allocate", no_memory)
            with pytest.raises(WorkerError, match="boom"):
                worker.update_weights(new.state_dict())
        with pytest.raises(WorkerError, match="Call it again"):
            generate(worker, [1], max_tokens=1)
        worker.update_weights(new.state_dict())
        assert greedy(worker, [[1, 2]], 4) == [reference(new, [1, 2], 4)]


def test_a_value_that_the_models_dtype_cannot_hold_changes_nothing():
    model = tiny_model().half()
    with tiny_worker(model) as worker, pytest.raises(ConfigError, match="too large"):
        worker.update_weights({"model.norm.weight": torch.full([64], 1e5)})
    assert model.model.norm.weight.isfinite().all()


def test_neither_the_state_dict_nor_the_old_cache_is_kept(monkeypatch):
    allocate, pools = PagedModel.allocate, []

    def noted(self, pages):
        allocate(self, pages)
        pools.append(weakref.ref(self.pools[0]))

    monkeypatch.setattr(PagedModel, "allocate", noted)
    with tiny_worker() as worker:
        state = {"model.norm.weight": torch.ones(64)}
        gone = [weakref.ref(state["model.norm.weight"]), *pools]
        worker.update_weights(state)
        del state
        wait_until(lambda: gc.collect() >= 0 and all(ref() is None for ref in gone), seconds=10)
