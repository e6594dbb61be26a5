"""What the sampler knows of each text that it draws for."""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from scaffold.workers.engine.sampling.grammar import Grammar


@dataclass(frozen=True, slots=True)
class Sampling:
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    logprobs: int | None = None
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0

    @property
    def is_penalised(self) -> bool:
        return self.repetition != 1 or self.presence != 0 or self.frequency != 0


@dataclass(eq=False, slots=True)
class Source:
    """`tokens` is the sequence's own list, which grows as tokens are committed."""

    sampling: Sampling
    tokens: list[int]
    prompt_length: int = 0
    grammar: "Grammar | None" = None
    forced: deque[int] | None = None  # Score these tokens instead of drawing. They leave as taken.
    prefix_length: int = 0  # The last tokens of the prompt that begin the answer.
