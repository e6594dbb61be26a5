"""Chooses the tokens of each step: decode for all who run, and a chunk of prefill.

A token is computed if it is new to the tree or its logits are wanted, and then once for all who
need it. So samples that arrive together share their prefill, down to the last token's logits.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from scaffold.workers.engine.scheduling.admission import Admission
from scaffold.workers.engine.scheduling.prefix_tree import DISCARD_SLOT, PAGE, Cursor, PrefixTree
from scaffold.workers.engine.scheduling.sequence import Read, Sequence

if TYPE_CHECKING:
    from torch import Tensor


class Span(NamedTuple):
    """Neighbouring rows of a batch that belong to one text, whose tokens are in `slots`."""

    first_row: int
    end_row: int
    slots: "array[int]"


@dataclass(slots=True)
class Batch:
    """One packed forward pass, with a row for each token."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)  # The slot for each row's key and value.
    spans: list[Span] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)  # The rows whose logits are wanted.


class Batcher:
    """The fast `Runner`. `forward` returns the logits of a batch's outputs."""

    def __init__(
        self, forward: "Callable[[Batch], Tensor]", pages: int, admission: Admission
    ) -> None:
        self.forward = forward
        self.tree = PrefixTree(pages)
        self.admission = admission
        self.running: dict[Sequence, Cursor] = {}  # Oldest first.
        self.computed_prompt_tokens = 0
        self._begin()

    def add(self, sequence: Sequence) -> None:
        self.admission.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.tree.release(self.running.pop(sequence))
        else:
            del self.admission.waiting[sequence]
        if not self.running and not self.admission.waiting:  # Memory may be back next time.
            self.admission.relax()

    def step(self) -> "tuple[Tensor, list[Read]]":
        self.admission.count_step()
        self._begin()
        for sequence in list(self.running):
            self._place(sequence)
        while self._prefill_left > 0 and not self._preempted and self._admit():
            pass
        return self.forward(self._batch), self._reads

    def recover(self, out_of_memory: bool) -> list[Sequence]:
        """The tree lists tokens that the failed step never computed, so it is emptied."""
        sequences = list(self.running)
        self.running.clear()
        self.tree.clear()
        rows = len(self._batch.tokens)
        if not out_of_memory or (len(sequences) == 1 and rows <= 1):
            return sequences
        self.admission.put_back(reversed(sequences))
        if rows > 2 * len(sequences) or len(sequences) == 1:
            self.admission.halve_chunk(rows)
        else:
            self.admission.halve_batch(len(sequences))
        return []

    def load(self) -> tuple[int, int, int]:
        return len(self.running), len(self.admission.waiting), self.tree.held_pages

    def _begin(self) -> None:
        self._batch = Batch()
        self._reads: list[Read] = []
        self._prefill_left = self.admission.chunk
        self._preempted = False
        self._row_of_slot: dict[int, int] = {}
        self._output_of_row: dict[int, int] = {}

    def _admit(self) -> bool:
        sequence = self.admission.next(len(self.running))
        if sequence is None:
            return False
        cursor = self.tree.cursor()
        self.tree.follow(cursor, sequence.tokens, sequence.wanted)
        needed = -(-(len(sequence.tokens) - len(cursor.slots)) // PAGE)
        # A page to spare for each who runs, or the newcomer would soon be preempted.
        if self.running and needed + len(self.running) > self.tree.available_pages:
            self.tree.release(cursor)
            return False
        self.admission.admit(sequence)
        self.running[sequence] = cursor
        self._place(sequence)
        return True

    def _place(self, sequence: Sequence) -> None:
        while sequence in self.running and not self._schedule(sequence):
            self._make_room()

    def _make_room(self) -> None:
        """Preempt the newest sequence, which has no rows in this step yet."""
        self._preempted = True
        sequence, cursor = self.running.popitem()
        self.tree.release(cursor)
        if self.running:
            self.admission.put_back([sequence])
        else:  # It fits alone, but not on a path of half-used pages that others left.
            self.tree.clear()
            self.running[sequence] = self.tree.cursor()

    def _schedule(self, sequence: Sequence) -> bool:
        """Add the sequence's next tokens to the batch. False if there is no page for them."""
        cursor, tokens, wanted = self.running[sequence], sequence.tokens, sequence.wanted
        self.tree.follow(cursor, tokens, wanted)
        start = len(cursor.slots)
        end = len(tokens)
        if end - start > 1:
            # Logits are large, so scoring takes only as many rows of them as decoding may.
            outputs_left = max(1, self.admission.limit - len(self._reads))
            end = min(end, start + self._prefill_left, wanted + outputs_left)
            if end <= start:
                return True
        self.tree.follow(cursor, tokens, end)
        first_new = len(cursor.slots)
        self.tree.grow(cursor, tokens, end)
        if len(cursor.slots) == start:
            return False
        self._add_rows(sequence, cursor.slots, start, first_new)
        return True

    def _add_rows(self, sequence: Sequence, slots: "array[int]", start: int, new: int) -> None:
        batch, wanted = self._batch, sequence.wanted
        first_row = len(batch.tokens)
        for position in range(start, len(slots)):
            slot = slots[position]
            row = self._row_of_slot.setdefault(slot, len(batch.tokens))
            if row == len(batch.tokens):
                batch.tokens.append(sequence.tokens[position])
                batch.positions.append(position)
                batch.writes.append(slot if position >= new else DISCARD_SLOT)
                if position < sequence.prompt_length:
                    self._prefill_left -= 1
                    self.computed_prompt_tokens += 1
                    sequence.prefilled += not sequence.answered
                elif position < len(sequence.tokens) - 1:
                    self._prefill_left -= 1
            if position >= wanted:
                output = self._output_of_row.setdefault(row, len(batch.outputs))
                if output == len(batch.outputs):
                    batch.outputs.append(row)
                self._reads.append(Read(sequence, output))
        if len(batch.tokens) > first_row:
            batch.spans.append(Span(first_row, len(batch.tokens), slots))
