"""A text on its way through the model, and the contract of what runs it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False, slots=True)
class Sequence:
    """`tokens` is the prompt and what follows it: generated so far, or given to be scored."""

    id: int
    tokens: list[int]
    prompt_length: int
    limit: int = sys.maxsize  # The most tokens that it may be given after the prompt.
    group: int = 0  # Sequences with one number take their turn together. See `Admission`.
    num_output_tokens: int = 0  # Those after the prompt that were sampled or scored.
    prefilled: int = 0  # Prompt tokens that were computed for this sequence, not found cached.

    @property
    def first_logit_position(self) -> int:
        """The first position whose logits are still needed. So are those of all later ones."""
        return self.prompt_length + self.num_output_tokens - 1

    @property
    def cached_tokens(self) -> int:
        return max(0, self.prompt_length - self.prefilled)


class LogitRow(NamedTuple):
    """The row of a step's logits that predicts a sequence's next token."""

    sequence: Sequence
    row: int


Feed = Callable[[list[int] | slice], "Tensor"]
"""Gives the tokens that are being drawn for some of the last step's reads, still on the device."""


class Occupancy(NamedTuple):
    running: int
    waiting: int
    held_pages: int


class Unsupported(Exception):
    """A runner cannot run this model exactly. The message says why."""


class Runner(Protocol):
    """Decides what runs in each step, and runs it."""

    @property
    def computed_prompt_tokens(self) -> int: ...

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence) -> None: ...

    def step(self) -> "tuple[Tensor, list[LogitRow]]":
        """The logits last until the next step. A scored sequence may have several reads.

        A step that reads what the last one read returns the same list.
        """

    def recover(self, out_of_memory: bool) -> list[Sequence]:
        """Empty the cache after a fault. Return the sequences that were dropped, not requeued."""

    def occupancy(self) -> Occupancy: ...
