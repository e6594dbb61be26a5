import functools

import numpy as np
import pytest

from scaffold.runs.evaluation.statistics import paired_interval


@pytest.mark.parametrize(("wins", "losses", "pairs"), [(12, 2, 50), (0, 0, 30), (3, 9, 14)])
def test_the_score_test_just_rejects_each_end(wins, losses, pairs):
    """The likeliest rates are found by a search here, and by a formula in the product."""
    for end in paired_interval(wins, losses, pairs):
        loss = np.linspace(max(0, -end), (1 - end) / 2, 100_001)[1:-1]
        ties = pairs - wins - losses
        likelihood = wins * np.log(loss + end) + losses * np.log(loss)
        best = loss[np.argmax(likelihood + ties * np.log(1 - 2 * loss - end))]
        deviation = np.sqrt(pairs * (2 * best + end - end**2))
        assert abs(wins - losses - pairs * end) / deviation == pytest.approx(1.96, abs=1e-3)


@pytest.mark.parametrize(
    ("win", "loss", "pairs"), [(0.15, 0.05, 40), (0.1, 0.1, 200), (0.04, 0.02, 500)]
)
def test_the_paired_interval_covers_the_truth_95_times_in_100(win, loss, pairs):
    draws = np.random.default_rng(0).multinomial(pairs, [win, loss, 1 - win - loss], 4000)
    interval = functools.cache(paired_interval)
    ends = [interval(wins, losses, pairs) for wins, losses, _ in draws.tolist()]
    assert 0.935 < np.mean([low <= win - loss <= high for low, high in ends]) < 0.97
