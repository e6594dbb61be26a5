"""Two runners for a model with dynamic RoPE.

A prompt past the stated length has keys that depend on its length, so it can share none through
the prefix cache and goes to the slower runner. Every other text keeps the fast one.
"""

from torch import Tensor

from scaffold.workers.engine.scheduling.sequence import LogitRow, Occupancy, Runner, Sequence


class ByLength:
    """When both runners have work, they take turns."""

    def __init__(self, short: Runner, long: Runner, stated: int) -> None:
        self._short, self._long, self._stated = short, long, stated
        self._last = short

    @property
    def computed_prompt_tokens(self) -> int:
        return self._short.computed_prompt_tokens + self._long.computed_prompt_tokens

    def add(self, sequence: Sequence) -> None:
        self._runner_of(sequence).add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._runner_of(sequence).remove(sequence)

    def step(self) -> tuple[Tensor, list[LogitRow]]:
        other = self._long if self._last is self._short else self._short
        if (busy := other.occupancy()).running or busy.waiting:
            self._last = other
        return self._last.step()

    def recover(self, out_of_memory: bool) -> list[Sequence]:
        return self._last.recover(out_of_memory)

    def occupancy(self) -> Occupancy:
        both = zip(self._short.occupancy(), self._long.occupancy(), strict=True)
        return Occupancy(*map(sum, both))

    def _runner_of(self, sequence: Sequence) -> Runner:
        return self._long if sequence.prompt_length > self._stated else self._short
