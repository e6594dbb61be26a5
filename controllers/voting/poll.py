"""The count of one vote: its groups of samples, and how far the leader is ahead."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction

from scaffold import ScaffoldingOutput
from scaffold.controllers.base.method import is_whole

Weight = float | Fraction


@dataclass
class Group:
    """The samples that voted for one thing, and its name."""

    name: object
    members: list[ScaffoldingOutput] = field(default_factory=list)
    weight: Weight = 0


class Poll:
    def __init__(self) -> None:
        self.groups: list[Group] = []
        self._largest: list[int] = []  # The two groups with the most members.

    @property
    def voters(self) -> list[ScaffoldingOutput]:
        return [member for group in self.groups for member in group.members]

    def add(self, index: int, name: object, sample: ScaffoldingOutput, weight: Weight) -> None:
        """Count a vote for a group. The index after the last opens one with this name."""
        if index == len(self.groups):
            self.groups.append(Group(name))
        self.groups[index].members.append(sample)
        self.groups[index].weight += weight
        self._largest = sorted({*self._largest, index}, key=self._size)[-2:]

    def reweigh(self, weight_of: Callable[[ScaffoldingOutput], Weight]) -> None:
        for group in self.groups:
            group.weight = sum(map(weight_of, group.members))

    def leader(self) -> Group | None:
        """The heaviest group. A tie goes to one with a whole sample, then to the first seen."""
        return max(
            self.groups,
            key=lambda group: (group.weight, any(map(is_whole, group.members))),
            default=None,
        )

    def top_two(self) -> tuple[int, int]:
        """The sizes of the two largest groups."""
        first, second, *_ = [*map(self._size, reversed(self._largest)), 0, 0]
        return first, second

    def gap(self) -> Weight:
        """The leader's weight less the runner-up's."""
        first, second, *_ = [*heapq.nlargest(2, (group.weight for group in self.groups)), 0, 0]
        return first - second

    def share(self) -> float | None:
        """The leader's part of the whole weight, if there is such a thing."""
        weights = [group.weight for group in self.groups]
        return float(max(weights) / sum(weights)) if any(weights) else None

    def _size(self, index: int) -> int:
        return len(self.groups[index].members)
