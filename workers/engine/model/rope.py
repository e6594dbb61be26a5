"""Dynamic RoPE without state.

Past a model's stated length, transformers stretches the frequencies to the longest text that it
has lately seen, so one text would change another's tokens. Here a token gets the frequencies that
`generate` gives it on a fresh model: those of the prompt's length if it is in the prompt, and else
those of the length that the text had when the token was added.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scaffold.workers.engine.model.lengths import context_length, fixed_length


class _Stateless:
    """Takes the place of a rotary module's `forward`."""

    def __init__(self, forward: Callable[..., Any], stated: int) -> None:
        self.prompt_length = 0
        self._forward = forward
        self.stated = stated

    def __call__(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        def encode(positions: Tensor) -> tuple[Tensor, ...]:
            parts = self._forward(x, positions, *args, **kwargs)
            return parts if isinstance(parts, tuple) else (parts,)

        encode(torch.zeros_like(position_ids[..., :1]))  # A short text resets the frequencies.
        results = encode(position_ids.clamp(max=self.stated - 1))
        rows = position_ids if position_ids.ndim == 2 else position_ids[0]  # Images have 3 axes.
        lengths = (rows + 1).clamp(min=self.prompt_length)
        for length in lengths[lengths > self.stated].unique().tolist():  # In rising order.
            chosen = lengths == length
            # One more position, the last of that length, makes the frequencies grow to it.
            positions = torch.nn.functional.pad(position_ids[..., chosen], (0, 1), value=length - 1)
            for result, part in zip(results, encode(positions.unsqueeze(-2)), strict=True):
                result[chosen] = part[0, :-1]
        return results if len(results) > 1 else results[0]


def stretches(module: Any) -> bool:
    """Whether it is a rotary module of transformers whose frequencies can grow."""
    is_dynamic = "dynamic" in str(getattr(module, "rope_type", ""))
    if not is_dynamic or not hasattr(module, "original_max_seq_len"):
        return False
    return fixed_length(module.config) < context_length(module.config)


def make_stateless(twin: Any) -> None:
    for module in twin.modules():
        if stretches(module):
            module.forward = _Stateless(module.forward, module.original_max_seq_len)


class Stretch:
    """Tells a twin's rotary modules, if they are dynamic, how long the prompts of a batch are."""

    def __init__(self, twin: Any) -> None:
        forwards = (module.forward for module in twin.modules())
        self._forwards = [forward for forward in forwards if isinstance(forward, _Stateless)]

    def is_same(self, one: int, other: int) -> bool:
        """Whether prompts of these two lengths get the same frequencies."""
        return one == other or all(max(one, other) <= each.stated for each in self._forwards)

    def to(self, prompt_length: int) -> None:
        for forward in self._forwards:
            forward.prompt_length = prompt_length
