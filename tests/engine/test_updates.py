"""New weights: those that `update_weights` brings, and those that a trainer writes unannounced."""

import gc
import weakref

import pytest
import torch

from scaffold import ConfigError, ScaffoldingLlm, WorkerError
from scaffold.controllers import Sample
from scaffold.workers.engine.model.paged import PagedModel
from tests.engine.support import generate, greedy, random_ids, reference, tiny_worker, wait_until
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
        with pytest.raises(WorkerError, match=r"boom.*update_weights\(\) again"):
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


IDS = random_ids(0, 40)


def train(model, **options):
    ids = torch.tensor([IDS])
    with torch.enable_grad():
        model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.05, **options).step()


def write_data(model):
    for weight, new in zip(model.parameters(), tiny_model(seed=1).parameters(), strict=True):
        weight.data.copy_(new)


def swap_a_layer(model):
    model.model.layers[0] = tiny_model(seed=1).model.layers[0]


@pytest.mark.parametrize(
    "change", [train, lambda model: train(model, fused=True), write_data, swap_a_layer]
)
def test_a_change_that_nobody_announces_gives_the_new_weights_tokens(change):
    model = tiny_model()
    with tiny_worker(model) as worker:
        before = greedy(worker, [IDS], 8)
        change(model)
        assert before != greedy(worker, [IDS], 8) == [reference(model, IDS, 8)]


def test_a_journal_replays_only_while_the_weights_stay(tmp_path):
    def ask():
        with ScaffoldingLlm(Sample(temperature=0), worker, journal=tmp_path / "j") as llm:
            result = llm.generate(IDS, max_tokens=8, ignore_eos=True)
        assert result.output.generation.token_ids == reference(model, IDS, 8)
        return result.trace.children[0].replayed

    model = tiny_model()
    with tiny_worker(model) as worker:
        assert [ask(), ask()] == [False, True]
        train(model, fused=True)
        assert [ask(), ask()] == [False, True]


def test_switching_an_adapter_off_is_noticed():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(tiny_model(), lora).eval()
    with tiny_worker(model) as worker:
        adapted = greedy(worker, [IDS], 8)
        with model.disable_adapter():
            assert adapted != greedy(worker, [IDS], 8) == [reference(tiny_model(), IDS, 8)]
        assert greedy(worker, [IDS], 8) == adapted


@pytest.mark.parametrize("stream", [False, True])
def test_a_step_in_mid_answer_restarts_it_or_fails_its_stream(stream, monkeypatch):
    model, forward, steps = tiny_model(), PagedModel.__call__, []

    def train_at_the_fifth(self, batch):
        steps.append(batch)
        if len(steps) == 5:
            train(model, fused=True)
        return forward(self, batch)

    with tiny_worker(model) as worker, ScaffoldingLlm(Sample(temperature=0), worker) as llm:
        monkeypatch.setattr(PagedModel, "__call__", train_at_the_fifth)
        handle = llm.generate_async(IDS, max_tokens=12, ignore_eos=True, stream=stream)
        if stream:
            with pytest.raises(WorkerError, match="weights changed"):
                handle.result()
        else:
            assert handle.output.generation.token_ids == reference(model, IDS, 12)
