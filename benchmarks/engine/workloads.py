"""What every contender is asked to do, as token ids."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TEMPERATURE = 0.8
_KEPT_BEAMS = 4


class Prompt(NamedTuple):
    tokens: list[int]
    samples: int
    new_tokens: int


class Completion(NamedTuple):
    tokens: list[int]
    first_token_at: float | None  # Of `time.perf_counter`.


@dataclass(frozen=True)
class Workload:
    """Lengths are in tokens. A pair is a range, over which the prompts are spread evenly."""

    name: str
    prompts: int
    common: int
    own: tuple[int, int]
    samples: int
    new: tuple[int, int]
    steps: int = 1  # More make it a beam search, with `samples` beams.
    model: str = SMOL
    shape: str | None = None  # It is for a GPU, and this model's shape with random weights.

    def __str__(self) -> str:
        length = _span(self.common + self.own[0], self.common + self.own[1])
        new = _span(*self.new)
        if self.steps > 1:
            return f"{self.samples} beams, {self.steps} steps of {new} on a prompt of {length}"
        prompts = f"{self.prompts} prompts" if self.prompts > 1 else "1 prompt"
        common = f" ({self.common:,} common)" if self.common else ""
        samples = f"{self.samples} samples each, " if self.samples > 1 else ""
        return f"{prompts} of {length}{common}, {samples}{_span(*self.new, 'new tokens')}"

    def scaled(self, factor: float) -> Self:
        def scale(pair: tuple[int, int]) -> tuple[int, int]:
            return max(2, round(pair[0] * factor)), max(2, round(pair[1] * factor))

        common = round(self.common * factor)
        return replace(self, common=common, own=scale(self.own), new=scale(self.new))

    def draw(self, words: Sequence[int], seed: int) -> list[Prompt]:
        """Each seed gives other tokens in the same shape."""
        rng = random.Random(f"{self.name} {seed}")
        common = rng.choices(words, k=self.common)
        own, new = (_spread(*pair, self.prompts) for pair in (self.own, self.new))
        random.Random(0).shuffle(new)
        return [
            Prompt(common + rng.choices(words, k=length), self.samples, new_tokens)
            for length, new_tokens in zip(own, new, strict=True)
        ]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("one", 1, 0, own=(16, 16), samples=1, new=(48, 48), model=SMOL_LARGE),
        Workload("vote", 1, 0, own=(128, 128), samples=8, new=(64, 64), model=SMOL_LARGE),
        Workload("long", prompts=1, common=0, own=(100, 100), samples=8, new=(1536, 1536)),
        Workload("samples", prompts=4, common=576, own=(40, 48), samples=16, new=(64, 64)),
        Workload("batch", prompts=32, common=0, own=(56, 72), samples=1, new=(16, 128)),
        Workload("single", prompts=1, common=0, own=(115, 115), samples=1, new=(64, 64)),
        Workload("tree", prompts=1, common=0, own=(600, 600), samples=16, new=(24, 24), steps=8),
        Workload("queue", prompts=192, common=0, own=(12, 20), samples=1, new=(4, 128)),
        Workload("gpu-samples", 16, 2048, (128, 128), 16, (256, 256), shape="Llama-3.1-8B"),
        Workload("gpu-reasoning", 16, 0, (128, 128), 16, (2048, 2048), shape="Qwen3-1.7B"),
    )
}


def warm_up(prompts: list[Prompt], device: str) -> list[Prompt]:
    """A longer decode would warm nothing more. A GPU has graphs to capture as the batch changes."""
    most = 4 if device == "cpu" else 256
    return [each._replace(new_tokens=min(each.new_tokens, most)) for each in prompts]


def each_sample(prompts: list[Prompt]) -> list[Prompt]:
    """The prompt of each completion, in the order that contenders return them."""
    return [prompt for prompt in prompts for _ in range(prompt.samples)]


def best_beams(prompts: list[Prompt], completions: list[Completion]) -> list[Prompt]:
    """The next step of a beam search. A hash stands in for a reward model, which is not timed."""
    beams = [
        prompt.tokens + completion.tokens
        for prompt, completion in zip(each_sample(prompts), completions, strict=True)
    ]
    kept = sorted(beams, key=lambda beam: hash(tuple(beam)))[:_KEPT_BEAMS]
    return [Prompt(beam, len(beams) // len(kept), prompts[0].new_tokens) for beam in kept]


def search(
    sample: Callable[[list[Prompt]], list[Completion]], prompts: list[Prompt], steps: int
) -> list[Completion]:
    """The completions of every step."""
    latest = sample(prompts)
    made = list(latest)
    for _ in range(steps - 1):
        prompts = best_beams(prompts, latest)
        latest = sample(prompts)
        made += latest
    return made


def _spread(low: int, high: int, count: int) -> list[int]:
    return [low + round((high - low) * index / max(1, count - 1)) for index in range(count)]


def _span(low: int, high: int, unit: str = "tokens") -> str:
    return f"{low:,} {unit}" if low == high else f"{low:,} to {high:,} {unit}"
