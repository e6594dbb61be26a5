"""Chooses the tokens of each step: decode for all who run, and a chunk of prefill.

A token is computed if it is new to the tree or its logits are wanted, and then once for all who
need it. So samples that arrive together share their prefill, down to the last token's logits, and
go on sharing rows for as long as they draw the same tokens. A sequence whose text has become its
own moves to the `Lanes`.

A step can also be scheduled before the last one's tokens are known. Those tokens are *pending*.
Sequences with a pending token cannot be compared, so they all move to the lanes at once.
"""

from array import array
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from scaffold.workers.engine.scheduling.admission import Admission
from scaffold.workers.engine.scheduling.batch import Batch, Span
from scaffold.workers.engine.scheduling.lanes import Lanes
from scaffold.workers.engine.scheduling.prefix_tree import DISCARD_SLOT, PAGE, Cursor, PrefixTree
from scaffold.workers.engine.scheduling.sequence import Feed, LogitRow, Occupancy, Sequence

if TYPE_CHECKING:
    from torch import Tensor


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
        self._lanes = Lanes({})
        self._batch = Batch()
        self._reads: list[LogitRow] = []

    def add(self, sequence: Sequence) -> None:
        self.admission.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._release(sequence)
        self.admission.remove(sequence)
        if not self.running and not self.admission.waiting:  # Memory may be back next time.
            self.admission.relax()

    def step(self) -> "tuple[Tensor, list[LogitRow]]":
        self._schedule_all(None)
        return self.forward(self._batch), self._reads

    def step_ahead(self, feed: Feed) -> "tuple[Tensor, list[LogitRow]] | None":
        """Like `step`, while the last step's tokens are pending. None if nothing can run yet."""
        self._schedule_all(feed)
        return (self.forward(self._batch), self._reads) if self._batch.tokens else None

    def recover(self, out_of_memory: bool) -> list[Sequence]:
        """The tree lists tokens that the failed step never computed, so it is emptied."""
        sequences = list(self.running)
        self.running.clear()
        self._lanes = Lanes({})
        self.tree.clear()
        rows = len(self._batch.tokens)
        if not (out_of_memory and sequences) or (len(sequences) == 1 and rows <= 1):
            for sequence in sequences:
                self.admission.remove(sequence)
            return sequences
        self.admission.put_back(reversed(sequences))
        if rows > 2 * len(sequences) or len(sequences) == 1:
            self.admission.halve_chunk(rows)
        else:
            self.admission.halve_batch(len(sequences))
        return []

    def occupancy(self) -> Occupancy:
        return Occupancy(len(self.running), len(self.admission.waiting), self.tree.held_pages)

    def _schedule_all(self, feed: Feed | None) -> None:
        self.admission.count_step()
        last_reads = self._reads
        self._pending = Counter(read.sequence for read in last_reads) if feed else Counter()
        self._prefill_left = self.admission.chunk
        self._is_short = False  # Of pages, so that nobody may start.
        self._row_of_slot: dict[int, int] = {}
        self._output_of_row: dict[int, int] = {}

        self._give_way()
        lanes = self._arrange_lanes(ahead=feed is not None)
        self._batch = batch = lanes.advance(self.tree)
        self._reads = lanes.reads
        if feed is None:
            batch.tokens = [sequence.tokens[-1] for sequence in lanes.members]
        elif last_reads is lanes.reads:
            batch.fed = feed(slice(None))
        elif lanes.members:
            places = {sequence: place for place, (sequence, _) in enumerate(last_reads)}
            batch.fed = feed([places[sequence] for sequence in lanes.members])

        if len(self.running) > len(lanes.members):
            for sequence in [each for each in self.running if each not in lanes.members]:
                self._place(sequence)
        while self._prefill_left > 0 and not self._is_short and self._admit():
            pass

    def _give_way(self) -> None:
        """Preempt a large group's sequences for a small group's. Their text stays cached."""
        while (claim := self.admission.claim()) is not None:
            has_seat = len(self.running) < self.admission.limit
            if has_seat and (cursor := self._cursor_if_room(claim.newcomer)) is not None:
                self.tree.release(cursor)
                return
            self._release(claim.victim)
            # The newcomer first, or the victim would take back the pages that are saved up for it.
            self.admission.put_back([claim.victim, claim.newcomer])

    def _arrange_lanes(self, *, ahead: bool) -> Lanes:
        """The last step's lanes if they can all go on, and else new ones. They get pages first."""
        lanes = self._lanes
        if len(self.running) > len(lanes.members) or lanes.steps_left <= 0:
            for sequence in self._ready_for_lanes(ahead):
                self.tree.detach(self.running[sequence])
            lanes = self._new_lanes()
        while lanes.pages_needed > self.tree.available_pages:
            self._make_room()
            lanes = self._new_lanes()
        return lanes

    def _ready_for_lanes(self, ahead: bool) -> list[Sequence]:
        """Those in the tree that lack only their newest token, and share it with nobody."""
        by_text: dict[object, list[Sequence]] = {}
        for sequence, cursor in self.running.items():
            if cursor.left_at is None and self._steps_left(sequence) > 0:
                stored, known = len(cursor.slots), len(sequence.tokens)
                if ahead and stored == known == self._first_logit_position(sequence):
                    by_text[sequence] = [sequence]
                elif (
                    not ahead
                    and sequence.num_output_tokens
                    and stored == known - 1 == sequence.first_logit_position
                ):
                    by_text.setdefault((cursor.slots[-1], sequence.tokens[-1]), []).append(sequence)
        return [alike[0] for alike in by_text.values() if len(alike) == 1]

    def _new_lanes(self) -> Lanes:
        members = {
            sequence: cursor
            for sequence, cursor in self.running.items()
            if cursor.left_at is not None and self._steps_left(sequence) > 0
        }
        self._lanes = Lanes(members, min(map(self._steps_left, members), default=0))
        return self._lanes

    def _first_logit_position(self, sequence: Sequence) -> int:
        return sequence.first_logit_position + self._pending.get(sequence, 0)

    def _steps_left(self, sequence: Sequence) -> int:
        return sequence.limit - sequence.num_output_tokens - self._pending.get(sequence, 0)

    def _release(self, sequence: Sequence) -> None:
        self.tree.release(self.running.pop(sequence), sequence.tokens)
        if sequence in self._lanes.members:
            self._lanes = Lanes({})

    def _admit(self) -> bool:
        sequence = self.admission.next(len(self.running))
        if sequence is None or sequence in self._pending:  # It gave way in this very step.
            return False
        if (cursor := self._cursor_if_room(sequence)) is None:
            return False
        self.admission.admit(sequence)
        self.running[sequence] = cursor
        self._place(sequence)
        return True

    def _cursor_if_room(self, sequence: Sequence) -> Cursor | None:
        cursor = self.tree.cursor()
        self.tree.follow(cursor, sequence.tokens, sequence.first_logit_position)
        needed = -(-(len(sequence.tokens) - len(cursor.slots)) // PAGE)
        # A page to spare for each who runs, or the newcomer would soon be preempted.
        if self.running and needed + len(self.running) > self.tree.available_pages:
            self.tree.release(cursor)
            return None
        return cursor

    def _place(self, sequence: Sequence) -> None:
        while sequence in self.running and not self._schedule(sequence):
            if next(reversed(self.running)) in self._lanes.members:
                self._is_short = True  # The newest has its row already, so this one waits.
                return
            self._make_room()

    def _make_room(self) -> None:
        """Preempt the newest sequence, which has no rows in this step yet."""
        self._is_short = True
        self._release(sequence := next(reversed(self.running)))
        if self.running:
            self.admission.put_back([sequence])
        else:  # It fits alone, but not on a path of half-used pages that others left.
            self.tree.clear()
            self.running[sequence] = self.tree.cursor()

    def _schedule(self, sequence: Sequence) -> bool:
        """Add the sequence's next tokens to the batch. False if there is no page for them."""
        cursor, tokens, wanted = (
            self.running[sequence],
            sequence.tokens,
            self._first_logit_position(sequence),
        )
        if wanted == len(tokens):  # Its next token is pending, or it needs no more.
            return True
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
        batch, wanted = self._batch, self._first_logit_position(sequence)
        if self._reads is self._lanes.reads:  # The lanes keep their own lists for the next step.
            self._reads, batch.spans = self._reads.copy(), batch.spans.copy()
        first_row = len(batch.tokens)
        for position in range(start, len(slots)):
            slot = slots[position]
            row = self._row_of_slot.setdefault(slot, len(batch.tokens))
            if row == len(batch.tokens):
                batch.tokens.append(sequence.tokens[position])
                batch.positions.append(position)
                batch.slot_mapping.append(slot if position >= new else DISCARD_SLOT)
                if position < sequence.prompt_length:
                    self._prefill_left -= 1
                    self.computed_prompt_tokens += 1
                    sequence.prefilled += not sequence.num_output_tokens
                elif position < len(sequence.tokens) - 1:
                    self._prefill_left -= 1
            if position >= wanted:
                output = self._output_of_row.setdefault(row, len(batch.outputs))
                if output == len(batch.outputs):
                    batch.outputs.append(row)
                self._reads.append(LogitRow(sequence, output))
        if len(batch.tokens) > first_row:
            batch.spans.append(Span(first_row, len(batch.tokens), slots))
