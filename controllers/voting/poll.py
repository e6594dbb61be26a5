"""The count of one vote: its groups of samples, and how far the leader is ahead."""

import heapq
from collections.abc import Callable, Hashable, KeysView
from dataclasses import dataclass, field
from fractions import Fraction

from scaffold import ScaffoldingOutput
from scaffold.controllers.base.method import is_whole

Weight = float | Fraction


@dataclass(eq=False)
class Group:
    """The samples that voted for one thing, and its name."""

    name: object
    members: list[ScaffoldingOutput] = field(default_factory=list)
    weight: Weight = 0


class Poll:
    def __init__(self) -> None:
        self.groups: list[Group] = []
        self._by_key: dict[Hashable, Group] = {}
        self._largest: list[Group] = []  # The two groups with the most members.

    def keys(self) -> KeysView[Hashable]:
        return self._by_key.keys()

    @property
    def voters(self) -> list[ScaffoldingOutput]:
        return [member for group in self.groups for member in group.members]

    def add(self, key: Hashable, name: object, sample: ScaffoldingOutput, weight: Weight) -> None:
        """Count a vote for the group with this key. A new key opens a group with this name."""
        if key not in self._by_key:
            self._by_key[key] = Group(name)
            self.groups.append(self._by_key[key])
        group = self._by_key[key]
        group.members.append(sample)
        group.weight += weight
        self._largest = heapq.nlargest(2, {*self._largest, group}, key=_size)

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
        first, second, *_ = [*map(_size, self._largest), 0, 0]
        return first, second

    def gap(self) -> Weight:
        """The leader's weight less the runner-up's."""
        first, second, *_ = [*heapq.nlargest(2, (group.weight for group in self.groups)), 0, 0]
        return first - second

    def share(self) -> float | None:
        """The leader's part of the whole weight, if there is such a thing."""
        weights = [group.weight for group in self.groups]
        return float(max(weights) / sum(weights)) if any(weights) else None


def _size(group: Group) -> int:
    return len(group.members)
