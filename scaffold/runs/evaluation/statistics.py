"""The estimates and the 95% intervals of a report."""

import math
from collections.abc import Iterator

_Z = 1.959963984540054


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """The score interval (Wilson 1927), which holds up for few trials and near 0 or 1."""
    square = _Z**2
    centre = successes + square / 2
    half = _Z * math.sqrt(successes * (trials - successes) / trials + square / 4)
    low, high = (centre - half) / (trials + square), (centre + half) / (trials + square)
    return 0.0 if successes == 0 else low, 1.0 if successes == trials else high


def paired_interval(wins: int, losses: int, pairs: int) -> tuple[float, float]:
    """The score interval for a difference of paired shares (Tango 1998).

    It holds every difference that the score test does not reject. Unlike the mean plus or minus
    two standard errors, it does not shrink to a point when two methods never disagree.
    """
    return -_upper_end(losses, wins, pairs), _upper_end(wins, losses, pairs)


def pass_at_each_k(samples: int, right: int) -> Iterator[float]:
    """For k from 1, the chance that k of these samples hold a right one.

    The estimate is unbiased (Chen et al. 2021).
    """
    all_wrong = 1.0
    for left in range(samples, 0, -1):
        all_wrong *= max(left - right, 0) / left
        yield 1 - all_wrong


def _upper_end(wins: int, losses: int, pairs: int) -> float:
    low, high = (wins - losses) / pairs, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        variance = pairs * _variance(wins, losses, pairs, middle)
        is_rejected = (pairs * middle - (wins - losses)) ** 2 > _Z**2 * variance
        low, high = (low, middle) if is_rejected else (middle, high)
    return high


def _variance(wins: int, losses: int, pairs: int, difference: float) -> float:
    """The likeliest variance of one pair's difference, if its mean is `difference`."""
    linear = (2 * pairs - wins + losses) * difference - wins - losses
    constant = -losses * difference * (1 - difference)
    loss_rate = (math.sqrt(max(0, linear**2 - 8 * pairs * constant)) - linear) / (4 * pairs)
    return 2 * loss_rate + difference * (1 - difference)
