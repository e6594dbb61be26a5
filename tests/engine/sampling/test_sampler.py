import math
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

from scaffold.workers.engine.sampling.sampler import (
    Draw,
    Penalties,
    Sampling,
    _penalise,
    _weights,
    sample,
)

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


def test_the_distributions_are_those_of_transformers_in_a_mixed_batch():
    logits = logits_of(len(SETTINGS))
    weights = _weights(logits - logits.amax(1, True), [Sampling(**each) for each in SETTINGS])
    for row, settings in enumerate(SETTINGS):
        torch.testing.assert_close(
            weights[row] / weights[row].sum(), expected(logits[row], **settings)
        )


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(varying):
    logits, count = logits_of(1), 6000
    streams = [(n, 7) if varying == "seed" else (7, n) for n in range(count)]
    draws = [Draw(0, position, Sampling(seed)) for seed, position in streams]
    drawn = Counter(each.token for each in sample(logits, draws))
    chances = expected(logits[0])
    # Tokens by rank, in 20 bins of about equal mass.
    order = chances.argsort(descending=True)
    bins = (chances[order].cumsum(0) * 19.99).long()
    wanted = torch.zeros(20).index_add_(0, bins, chances[order] * count)
    got = torch.zeros(20).index_add_(0, bins, torch.tensor([float(drawn[int(t)]) for t in order]))
    chi_square = ((got - wanted) ** 2 / wanted)[wanted > 0].sum()
    assert chi_square < 44  # The 99.9th percentile for 19 degrees of freedom.


def test_a_draw_does_not_depend_on_the_batch_or_on_rounding():
    logits = logits_of(len(SETTINGS))
    draws = [Draw(row, 3, Sampling(seed=-row, **each)) for row, each in enumerate(SETTINGS)]
    together = sample(logits, draws)
    assert together == [sample(logits, [draw])[0] for draw in draws]
    assert together == sample(logits + 1e-5 * logits.roll(1), draws)


def test_log_probabilities_are_raw():
    logits = logits_of(1)
    raw = logits[0].log_softmax(0)
    settings = [Sampling(temperature=0.2, top_k=2, logprobs=3), Sampling(logprobs=0), Sampling()]
    three, none, unasked = sample(logits, [Draw(0, 0, each) for each in settings])
    assert three.logprob == pytest.approx(raw[three.token].item())
    assert [token for token, _ in three.top] == raw.topk(3).indices.tolist()
    assert (none.logprob, none.top) == (pytest.approx(raw[none.token].item()), [])
    assert unasked.logprob is None


def test_penalties():
    logits = logits_of(1, 6)
    penalties = Penalties(repetition=1.5, presence=0.25, frequency=0.5, counts={0: 0, 1: 0})
    for token in (2, 2, 3):
        penalties.note(token)
    wanted = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([[0, 1, 2, 3]]), logits.clone())[0]
    logits = logits.repeat(2, 1)
    _penalise(logits, [None, penalties])
    assert torch.equal(logits[:1], logits_of(1, 6))
    torch.testing.assert_close(logits[1], wanted - torch.tensor([0, 0, 1.25, 0.75, 0, 0]))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_p": 0.5}])
def test_nan_fails_its_row_alone(settings):
    logits = logits_of(2)
    logits[0, 5] = math.nan
    bad, good = sample(logits, [Draw(row, 0, Sampling(**settings)) for row in range(2)])
    assert bad.token == -1
    assert good == sample(logits, [Draw(1, 0, Sampling(**settings))])[0]
