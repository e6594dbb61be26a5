"""How sure a model was along a text, in few enough points for a curve."""

import math
from itertools import pairwise
from statistics import fmean
from typing import Any

from scaffold.core.contracts.tokens import TokenArray

_MOST_POINTS = 200


def confidence_curve(tokens: TokenArray, text: object) -> dict[str, Any] | None:
    """For each stretch of `step` tokens: its length in characters, and its probability in percent.

    That is the geometric mean of its tokens' probabilities. The tokens' own text is included,
    unless it is `text`.
    """
    step = math.ceil(len(tokens) / _MOST_POINTS) or 1
    lengths, percents = [], []
    for start, stop in pairwise(range(0, len(tokens) + step, step)):
        known = [max(min(each, 0), -100) for each in tokens.logprobs[start:stop] if each == each]
        lengths.append(sum(map(_utf16_length, tokens.texts[start:stop])))
        percents.append(round(100 * math.exp(fmean(known))) if known else None)
    if all(percent is None for percent in percents):
        return None
    curve = {"tokens": len(tokens), "step": step, "lengths": lengths, "percents": percents}
    spelled = "".join(tokens.texts)
    return curve if spelled == text else curve | {"text": spelled}


def _utf16_length(text: str) -> int:
    """The length that a script sees."""
    return len(text) if text.isascii() else len(text.encode("utf-16-le", "surrogatepass")) // 2
