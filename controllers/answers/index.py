"""Find, among many answers, the few that may be the same as a new one.

Every answer is filed under keys, such that two answers that are the same share a key. Numbers,
words, times and JSON have exact keys. A formula is filed by its magnitude at a fixed point, which
the Math-Verify child works out once. A shared key proves nothing, so the caller still compares.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from pydantic import BaseModel

from scaffold.controllers.answers.notation import read_json
from scaffold.controllers.answers.same import Outline, magnitudes, outline

_ANY = "any"  # The cell of a formula whose magnitude is unknown.
_ALL = "all"  # The cell that every answer with a magnitude is also in.


class AnswerIndex:
    """Holds answers by their number, from 0. Its methods may block, as `same_answer` does."""

    def __init__(self) -> None:
        self._size = 0
        self._filed: dict[Hashable, list[int]] = defaultdict(list)
        self._families: set[str] = set()
        # Magnitudes may start the child, so they wait until the answers call for algebra.
        self._unmeasured: list[tuple[int, Outline]] = []

    def __len__(self) -> int:
        return self._size

    def add(self, answer: Any) -> None:
        keys, shape = _keys(answer)
        for key in keys:
            self._filed[key].append(self._size)
        if shape is not None:
            self._families.add(shape.family)
            self._unmeasured.append((self._size, shape))
        self._size += 1

    def candidates(self, answer: Any) -> list[int]:
        """The numbers of all answers that may be the same, in order."""
        keys, shape = _keys(answer)
        if shape and (rivals := [each for each in self._families if shape.needs_algebra(each)]):
            self._measure()
            keys += [(family, cell) for cell in _cells_near(shape) for family in rivals]
        return sorted({number for key in keys for number in self._filed.get(key, ())})

    def _measure(self) -> None:
        while self._unmeasured:
            number, shape = self._unmeasured[-1]
            cells = _cells(shape)
            for cell in [*cells, _ALL] if cells else []:
                self._filed[shape.family, cell].append(number)
            self._unmeasured.pop()


def _keys(answer: Any) -> tuple[list[Hashable], Outline | None]:
    """An answer's exact keys, and its outline if algebra may find it equal to another."""
    keys: list[Hashable] = []
    value = read_json(answer) if isinstance(answer, str) else answer
    if value is not None:
        keys.append(("value", _value_hash(value)))
    if not isinstance(answer, str) and type(answer) not in (int, float):
        return keys, None
    shape = outline(str(answer))
    return [*keys, *shape.keys], shape if shape.family != "literal" else None


def _value_hash(value: Any) -> int:
    """Equal for equal values, in any order of keys. A loop, since nesting can be deep."""
    total, pending = 0, [(0, value)]
    while pending:
        place, each = pending.pop()
        each = each.model_dump() if isinstance(each, BaseModel) else each
        if isinstance(each, dict | list | tuple):
            items = each.items() if isinstance(each, dict) else enumerate(each)
            pending += [(hash((place, key)), item) for key, item in items]
        elif isinstance(each, set | frozenset):
            total += hash((place, frozenset(each)))
        elif isinstance(each, str | int | float | Decimal | Fraction):
            total += hash((place, each))
    return total


def _cells(shape: Outline) -> list[int | str]:
    logs = magnitudes(shape)
    return [_ANY] if logs is None else [_cell(log) for log in logs]


def _cells_near(shape: Outline) -> Iterator[int | str]:
    for cell in _cells(shape):
        yield _ALL if cell == _ANY else _ANY
        yield from (cell - 1, cell, cell + 1) if isinstance(cell, int) else [cell]


def _cell(log: float) -> int | str:
    """Where a magnitude lies, on a scale on which equal answers are under one apart.

    Math-Verify rounds a decimal to six places, and `same_answer` allows at most one part in 10,000.
    Above 1,000 the cells widen, so that they stay wider than the error of a float.
    """
    if log == -math.inf:
        return "zero"
    linear = math.asinh(math.exp(log) / 1e3) if log < 100 else log - math.log(500)
    return math.floor(log / 1e-3 + linear * 1e3 / 1e-5)
