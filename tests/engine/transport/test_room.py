"""Local workers share a GPU in any order. The card is simulated, and the workers are real."""

import gc
import weakref

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from scaffold import ConfigError, GenerationTask, ScaffoldingLlm, WorkerError
from scaffold.workers import LocalRewardWorker, LocalWorker
from scaffold.workers.engine.model import memory
from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.transport import room
from scaffold.workers.shared import pretrained
from tests.engine.support import greedy, random_ids
from tests.models import byte_tokenizer, tiny_model

GB = 2**18  # Scaled down, so that the real caches of a tiny model fill the card.
IDS = random_ids(0, 20)


class Card:
    """Counts the caches and the models that are alive. A model has the size that the test gave."""

    def __init__(self):
        self.size = self.next_model = 0
        self.on_load = lambda: None
        self.models = weakref.WeakKeyDictionary()
        self.paged = weakref.WeakSet()

    def caches(self):
        return sorted(sum(pool.nbytes for pool in each.pools) / GB for each in self.paged)

    def free(self):
        return self.size - sum(self.models.values()) - sum(self.caches())


@pytest.fixture
def card(monkeypatch):
    card, allocate, from_pretrained = Card(), PagedModel.allocate, pretrained.from_pretrained

    def count_cache(self, pages):
        card.paged.add(self)
        allocate(self, pages)

    def count_model(*arguments):
        model = from_pretrained(*arguments)
        if isinstance(model, torch.nn.Module):
            card.on_load()
            card.models[model] = card.next_model
            if card.free() < 0:
                raise WorkerError("CUDA out of memory.")
        return model

    monkeypatch.setattr(PagedModel, "allocate", count_cache)
    monkeypatch.setattr(pretrained, "from_pretrained", count_model)
    monkeypatch.setattr(pretrained, "pick_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr(memory, "card_of", lambda _: 0)
    monkeypatch.setattr(memory, "free_bytes", lambda _: max(0, int(card.free() * GB)))
    monkeypatch.setattr(memory, "_GPU_RESERVE", 3 * GB)
    gc.freeze()  # Each resize collects garbage, which is slow among the suite's objects.
    yield card
    gc.unfreeze()


@pytest.fixture
def generator(card, tiny_folder):
    def make(size, **options):
        card.next_model = size
        return LocalWorker(tiny_folder, dtype="float32", process=False, **options)

    return make


@pytest.fixture
def reward(card, tmp_path):
    config = tiny_model(num_labels=1).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)

    def make(size, **options):
        card.next_model = size
        return LocalRewardWorker(tmp_path, dtype="float32", **options)

    return make


@pytest.mark.parametrize(("size", "first", "second"), [(80, 16, 16), (24, 3, 15)])
def test_either_order_ends_alike(card, generator, reward, size, first, second):
    card.size = size
    with reward(second), generator(first) as worker:
        expected, caches = greedy(worker, [IDS], 4), card.caches()
    gc.collect()
    with generator(first) as worker:
        fingerprint = worker.fingerprint
        with reward(second):
            assert card.caches() == pytest.approx(caches, abs=0.3)
            assert min(card.free(), *caches) > 2.5
            assert (greedy(worker, [IDS], 4), worker.fingerprint) == (expected, fingerprint)


def test_two_generators_both_get_a_share(card, generator):
    card.size = 80
    with generator(16) as one, generator(16) as two:
        assert min(card.caches()) > 15
        assert card.free() > 8
        assert greedy(one, [IDS], 4) == greedy(two, [IDS], 4)


def test_tasks_go_on_across_a_load(card, generator, reward):
    def controller(_):
        task = GenerationTask(prompt=IDS, max_tokens=200, temperature=0, ignore_eos=True)
        return (yield task).token_ids

    card.size = 80
    with generator(16) as worker, ScaffoldingLlm(controller, worker) as llm:
        handles = [llm.generate_async("before")]
        card.on_load = lambda: handles.append(llm.generate_async("meanwhile"))
        with reward(30):
            before, meanwhile = (handle.result().output for handle in handles)
    assert len(before) == 200
    assert meanwhile == before


@pytest.mark.parametrize(("size", "error"), [(30, WorkerError), (21, ConfigError)])
def test_a_model_that_does_not_fit_leaves_the_first_as_it_was(card, generator, reward, size, error):
    card.size = 24
    with generator(3) as worker:
        caches = card.caches()
        with pytest.raises(error, match=r"out of memory|too little of the GPU"):
            reward(size)
        assert card.caches() == caches
        assert len(greedy(worker, [IDS], 4)[0]) == 4


@pytest.mark.parametrize(
    ("first", "second"), [({"kv_cache_tokens": 512}, {}), ({}, {"device": "cuda:1"})]
)
def test_a_cache_stays_if_its_size_was_set_or_it_is_elsewhere(
    card, generator, reward, first, second
):
    card.size = 80
    with generator(16, **first):
        [paged] = card.paged
        with reward(1, **second):
            assert list(card.paged) == [paged]


@pytest.mark.parametrize("options", [{"process": True}, {"tensor_parallel": 2}])
def test_an_engine_in_other_processes_gives_way(tiny_folder, options):
    with LocalWorker(tiny_folder, device="cpu", dtype="float32", **options) as worker:
        expected, link = greedy(worker, [IDS], 4), worker._client.link
        link.ready = link.ready._replace(cards=(0,))
        room.move_in(worker, worker._client)
        with room.making_room({0}, undo=pytest.fail) as neighbours:
            assert neighbours == 1
        assert greedy(worker, [IDS], 4) == expected
        assert worker.stats().prefilled_tokens == 2 * len(IDS)  # The cache was a new one.
