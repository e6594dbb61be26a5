"""One forward pass, as the scheduler hands it to a model."""

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Span(NamedTuple):
    """Neighbouring rows of a batch that belong to one text, whose tokens are in `slots`."""

    first_row: int
    end_row: int
    slots: "array[int]"


@dataclass(slots=True)
class Batch:
    """One packed forward pass, with a row for each token.

    A batch has the very list of `spans` that the last one had if it runs the same texts, each one
    token further, and no text shares its last slot.
    """

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slot_mapping: list[int] = field(default_factory=list)  # The slot for each row's key and value.
    spans: list[Span] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)  # The rows whose logits are wanted.
    fed: "Tensor | None" = None  # Replaces the first `tokens`, which only the device knows yet.
