import math
import random
from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from scaffold.workers.engine.sampling.race import Race
from scaffold.workers.engine.sampling.sampler import Sampler
from scaffold.workers.engine.sampling.sources import Sampling, Source
from scaffold.workers.engine.sampling.truncation import nucleus_by_candidates, nucleus_by_sorting

SETTINGS = [
    {},
    {"temperature": 0.5},
    {"top_k": 5},
    {"top_k": 10**9},
    {"top_p": 0.3},
    {"top_p": 0.99, "temperature": 3.0},  # More tokens than the first guess holds.
    {"top_p": 1e-9},
    {"min_p": 0.2},
    {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
]


def logits_of(rows, vocabulary=1000):
    return 2 * torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(0))


def expected(logits, temperature=1.0, top_k=None, top_p=None, min_p=None):
    scores = TemperatureLogitsWarper(temperature)(None, logits[None].double())
    for warper, value in (
        (TopKLogitsWarper, top_k),
        (TopPLogitsWarper, top_p),
        (MinPLogitsWarper, min_p),
    ):
        scores = scores if value is None else warper(value)(None, scores)
    return scores.softmax(1)[0].float()


def sample(logits, sources, rows=None, nucleus=nucleus_by_candidates):
    sampler = Sampler(logits.shape[1], logits.device, nucleus)
    sampler.arrange(rows or list(range(len(sources))), sources)
    return sampler.draw(logits).wait()


def source(position=0, **settings):
    return Source(Sampling(**settings), [0] * position)


@pytest.fixture
def raced(monkeypatch):
    """The chances with which each step's random rows were drawn."""
    chances, race = [], Race.__call__

    def noted(self, weights, *streams):
        chances.append(weights / weights.sum(1, keepdim=True))
        return race(self, weights, *streams)

    monkeypatch.setattr(Race, "__call__", noted)
    return chances


@pytest.mark.parametrize("nucleus", [nucleus_by_candidates, nucleus_by_sorting])
def test_the_distributions_are_those_of_transformers_in_a_mixed_batch(raced, nucleus):
    logits = logits_of(len(SETTINGS))
    sample(logits, [source(**each) for each in SETTINGS], nucleus=nucleus)
    for row, settings in enumerate(SETTINGS):
        torch.testing.assert_close(raced[0][row, :1000], expected(logits[row], **settings))


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(varying):
    logits, count = logits_of(1), 6000
    streams = [(n, 7) if varying == "seed" else (7, n) for n in range(count)]
    sources = [Source(Sampling(seed), range(position)) for seed, position in streams]
    drawn = Counter(sample(logits, sources, [0] * count).tokens)
    chances = expected(logits[0])
    # Tokens by rank, in 20 bins of about equal mass.
    order = chances.argsort(descending=True)
    bins = (chances[order].cumsum(0) * 19.99).long()
    wanted = torch.zeros(20).index_add_(0, bins, chances[order] * count)
    got = torch.zeros(20).index_add_(0, bins, torch.tensor([float(drawn[int(t)]) for t in order]))
    chi_square = ((got - wanted) ** 2 / wanted)[wanted > 0].sum()
    assert chi_square < 44  # The 99.9th percentile for 19 degrees of freedom.


def test_a_draw_does_not_depend_on_the_batch_or_on_rounding():
    settings = [{"temperature": 0}, *SETTINGS, {"temperature": 0}]
    logits = logits_of(len(settings))
    sources = [source(3, seed=-row, **each) for row, each in enumerate(settings)]
    together = sample(logits, sources).tokens
    assert together == [sample(logits, [each], [row]).tokens[0] for row, each in enumerate(sources)]
    assert together == sample(logits + 1e-5 * logits.roll(1), sources).tokens


def test_log_probabilities_are_raw():
    logits = logits_of(1)
    raw = logits[0].log_softmax(0)
    sharp = source(temperature=0.2, top_k=2, logprobs=3, repetition=2)
    drawn = sample(logits, [sharp, source(temperature=0, logprobs=0), source()], [0] * 3)
    assert drawn.logprobs[:2] == pytest.approx(raw[drawn.tokens[:2]].tolist())
    assert drawn.top_ids[0].tolist() == raw.topk(3).indices.tolist()
    assert drawn.top_logprobs[0].tolist() == pytest.approx(raw.topk(3).values.tolist())


def test_penalties_follow_texts_that_grow_join_and_leave(raced):
    pick, logits = random.Random(0), logits_of(6, 40)
    sampler, sources = Sampler(40, logits.device, nucleus_by_candidates), []
    for step in range(60):
        if step % 7 == 0:
            sources = pick.sample(sources, min(len(sources), pick.randrange(5)))
            for penalties in ({}, {"repetition": 1.5, "presence": 0.25, "frequency": 0.1 * step}):
                sources.append(Source(Sampling(**penalties), pick.choices(range(40), k=9), 6))
            sampler.arrange(list(range(len(sources))), sources)
        tokens = sampler.draw(logits).wait().tokens
        for row, each in enumerate(sources):
            repeated = RepetitionPenaltyLogitsProcessor(float(each.sampling.repetition))
            wanted = repeated(torch.tensor([each.tokens]), logits[row][None].clone())[0]
            for token, count in Counter(each.tokens[6:]).items():
                wanted[token] -= each.sampling.presence + count * each.sampling.frequency
            torch.testing.assert_close(raced[-1][row, :40], wanted.softmax(0))
            each.tokens.append(tokens[row])


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_p": 0.5}, {"top_k": 3}])
def test_nan_fails_its_row_alone(settings):
    logits = logits_of(2)
    logits[0, 5] = math.nan
    tokens = sample(logits, [source(**settings), source(**settings)]).tokens
    assert tokens == [-1, *sample(logits, [source(**settings)], [1]).tokens]
