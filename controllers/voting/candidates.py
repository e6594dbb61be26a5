"""Samples as a model reads them, for the methods that show it several at once."""

import random
from collections.abc import Sequence

from scaffold import ScaffoldingOutput
from scaffold.controllers.answers.extract import without_thoughts
from scaffold.controllers.voting.actions import written_calls


def shown(sample: ScaffoldingOutput) -> str:
    """The reply without its thoughts, and then its tool calls."""
    calls = [f"Tool call: {call}" for call in written_calls(sample)]
    return "\n".join([without_thoughts(sample.text).strip(), *calls]).strip()


def listed(samples: Sequence[ScaffoldingOutput]) -> str:
    """Numbered from 0, as the models that were trained for GenSelect expect."""
    return "\n\n".join(f"Solution {i}:\n{shown(sample)}" for i, sample in enumerate(samples))


def lottery(samples: Sequence[ScaffoldingOutput], turn: int = 0) -> random.Random:
    """Seeded by the samples, so that a seeded rerun or a replayed journal draws the same."""
    return random.Random(ascii([turn, *map(shown, samples)]))
