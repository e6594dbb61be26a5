"""A vote on prose: the sample that has the most in common with the others wins.

This is minimum Bayes risk decoding, with the overlap of n-grams as its utility. Two texts agree by
the cosine of their sets of words and word pairs. A cosine is linear in each text, so one sum over
all the texts gives every mean, and the vote takes linear time, as all work on the event loop must.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from scaffold import ScaffoldingOutput
from scaffold.controllers.answers.extract import without_thoughts
from scaffold.controllers.answers.scan import words


def agreement(samples: Sequence[ScaffoldingOutput]) -> list[float]:
    """Each sample's mean agreement with the others, from 0 to 1."""
    grams = [_grams(without_thoughts(sample.text)) for sample in samples]
    total: dict[object, float] = defaultdict(float)
    for own in grams:
        for gram in own:
            total[gram] += len(own) ** -0.5

    def with_others(own: set[object]) -> float:
        return math.fsum(total[gram] for gram in own) * len(own) ** -0.5 - 1 if own else 0

    # Rounded, so that equal means tie, and the first sample wins.
    return [abs(round(with_others(own) / max(1, len(grams) - 1), 9)) for own in grams]


def _grams(text: str) -> set[object]:
    tokens = words(text.casefold())
    return {*tokens, *itertools.pairwise(tokens)}
