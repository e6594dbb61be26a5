"""Repetition, presence and frequency penalties, from counts that stay on the device.

Each penalised text has a seat in one table, which lists its distinct tokens and how often it has
generated each. A step sends only what changed: one entry a text. Repetition counts the prompt too,
as in transformers. The other two count the answer only, which begins with a task's `prefix`.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from scaffold.workers.engine.sampling.sources import Source
from scaffold.workers.engine.transfers import send


@dataclass(slots=True)
class _Seat:
    number: int
    read: int = 0  # How many of the text's tokens are in the table.
    columns: dict[int, int] = field(default_factory=dict)  # By token.
    counts: list[int] = field(default_factory=list)  # By column.


class TokenCounts:
    """Unused entries name the token `spare`, which must be a column of padding in the scores."""

    def __init__(self, spare: int, device: torch.device) -> None:
        self._spare = spare
        self._seats: dict[Source, _Seat] = {}
        self._width = 0
        # For each seat and column, a token and its count. Seat 0 stays empty, for all other rows.
        self._table = torch.full((1, 1, 2), spare, dtype=torch.int32, device=device)

    def seat(self, sources: list[Source]) -> None:
        """From now on, count for these texts and no others."""
        wanted = [source for source in sources if source.sampling.is_penalised]
        self._seats = {source: self._seats[source] for source in wanted if source in self._seats}
        if newcomers := [source for source in wanted if source not in self._seats]:
            taken = {seat.number for seat in self._seats.values()}
            free = [n for n in range(1, len(wanted) + 1) if n not in taken][: len(newcomers)]
            self._seats.update(zip(newcomers, map(_Seat, free), strict=True))
            self._make_room(len(wanted) + 1, 0)
            self._table.index_fill_(0, send(np.array(free), self._table.device), self._spare)

    def seat_numbers(self, sources: list[Source]) -> list[int]:
        return [self._seats[each].number if each in self._seats else 0 for each in sources]

    def catch_up(self) -> None:
        """Count the tokens that the texts have gained."""
        changes: list[int] = []
        for source, seat in self._seats.items():
            tokens, columns, counts = source.tokens, seat.columns, seat.counts
            start = source.prompt_length - source.prefix_length
            if len(tokens) - seat.read == 1 and seat.read >= start:
                news = {tokens[-1]: 1}
            else:
                news = dict.fromkeys(tokens[seat.read :], 0)
                for token in tokens[max(seat.read, start) :]:
                    news[token] += 1
            seat.read = len(tokens)
            for token, count in news.items():
                column = columns.setdefault(token, len(counts))
                if column == len(counts):
                    counts.append(0)
                counts[column] += count
                changes += (seat.number, column, token, counts[column])
        if changes:
            self._width = max(len(seat.counts) for seat in self._seats.values())
            self._make_room(0, self._width)
            sent = send(np.array(changes, np.int32).reshape(-1, 4), self._table.device)
            self._table.index_put_((sent[:, 0], sent[:, 1]), sent[:, 2:])

    def penalise(self, scores: Tensor, seats: Tensor, settings: Tensor) -> None:
        """`settings` has each row's repetition, presence and frequency penalty."""
        tokens, counts = self._table[:, : self._width].index_select(0, seats).unbind(2)
        repetition, presence, frequency = settings.split(1, 1)
        tokens = tokens.long()
        old = scores.gather(1, tokens)
        new = torch.where(old > 0, old / repetition, old * repetition)
        scores.scatter_(1, tokens, new.sub_(counts.sign() * presence).sub_(counts * frequency))

    def _make_room(self, seats: int, columns: int) -> None:
        old = self._table
        if seats > old.shape[0] or columns > old.shape[1]:
            shape = (max(seats, old.shape[0]), max(2 * columns, old.shape[1]), 2)
            self._table = old.new_full(shape, self._spare)
            self._table[: old.shape[0], : old.shape[1]] = old
