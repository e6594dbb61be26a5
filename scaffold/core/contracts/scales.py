"""What a score means, as a value from 0 to 1. Thresholds, weights and products need that."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.results import Scale

Known = Scale | Literal["logprob"]

_MARGIN = 1e-7  # Keeps the logits of 0 and 1 finite.


class UnknownScale(ConfigError):
    """Nothing tells what a scorer's numbers mean. It fails the request, and not one sample."""


@dataclass(frozen=True)
class Rated:
    """The scores of a sample or of its steps. There are none if it was left unjudged.

    A `scale` of None is read from the scores. "rating" is a range that nobody stated, in which
    even a 1 may be the worst.
    """

    scores: tuple[float, ...] = ()
    scale: Known | Literal["rating"] | None = None


def scales_of(group: Iterable[Rated], asker: str, other_fix: str = "") -> list[Known]:
    """The scale of each. Unstated ones get the scale that all the group's scores allow."""
    group = list(group)
    bare = [s for each in group if each.scale is None for s in each.scores if math.isfinite(s)]
    logits = min(bare, default=0) < 0 or any(each.scale == "logit" for each in group)
    scales: list[Known] = []
    for each in group:
        unclear = [s for s in each.scores if 1 < s < math.inf and not (logits or each.scale)]
        if each.scale == "rating" or unclear:
            raise UnknownScale(
                f"{asker} needs the scale of its scorer, and {(unclear or each.scores)[0]:g} does "
                "not show it. Let the function or worker return Reward(score=x, scale=(0, 10)), "
                'with your lowest and highest rating, or Reward(score=x, scale="logit"). '
                f"A Judge takes scale=(0, 10) itself. {other_fix}".rstrip()
            )
        scales.append(each.scale or ("logit" if logits else "probability"))
    return scales


def value(score: float, scale: Known) -> float:
    """The score as a value from 0 to 1."""
    if scale == "logit":
        return math.exp(min(score, 0)) / (1 + math.exp(-abs(score)))  # It cannot overflow.
    if scale == "logprob":
        return math.exp(min(score, 0))
    low, high = (0, 1) if scale == "probability" else scale
    return min(max((score - low) / (high - low), 0.0), 1.0)


def logit(score: float, scale: Known) -> float:
    """The score as the input of a softmax. Logits and log-probabilities are that already."""
    if scale in ("logit", "logprob"):
        return score
    chance = min(max(value(score, scale), _MARGIN), 1 - _MARGIN)
    return math.log(chance / (1 - chance))
