"""The start-up check: a runner is used only if it agrees with the model's own forward pass.

Every row of a small batch is compared. Rounding alone can spoil a row, by sending its token to
other experts or its attention to another key, and no bound on the error tells that from a fault.
But rounding strikes where the tokens happen to fall, and a fault strikes the same part of the batch
each time. So after a bad row the batch runs again on other tokens, until each of its rows has been
right once.
"""

import random
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.model.twin import make_twin, set_attention
from scaffold.workers.engine.scheduling.admission import Admission
from scaffold.workers.engine.scheduling.batcher import Batcher
from scaffold.workers.engine.scheduling.sequence import Runner, Sequence, Unsupported

_STEPS = 3
_PAGES = 24
_TRIALS = 12


class _Trial(NamedTuple):
    texts: list[list[int]]
    expected: Tensor  # [texts, steps, vocabulary]


class Check:
    """A text, a branch of it, a short text and the first text again are prefilled and decoded."""

    def __init__(self, model: Any, context: int, *, quantised: bool = False) -> None:
        self._reference = make_twin(model)
        set_attention(self._reference, "eager")  # The others leave out soft caps or sinks.
        # Long enough for a kernel's loop over keys to go round more than once.
        self._length = max(_STEPS + 1, min(context, 200 if model.device.type == "cuda" else 40))
        self._trials = [self._make_trial(0)]
        self.vocabulary: int = self._trials[0].expected.shape[2]
        rough = quantised or model.dtype != torch.float32 or getattr(model, "is_quantized", False)
        self._tolerance = 0.15 if rough else 0.01
        routes = any("expert" in name for name, _ in model.named_modules())
        self._most_trials = _TRIALS if rough or routes else 1

    def paged(self, model: PagedModel) -> None:
        model.allocate(_PAGES)
        self.run(Batcher(model, _PAGES, Admission("continuous", 8, max_chunk=64)))

    def run(self, runner: Runner) -> None:
        """Raise `Unsupported` unless the runner gives the expected logits."""
        least = torch.tensor(torch.inf)
        for number in range(self._most_trials):
            errors = self.errors(runner, number)
            if not errors.isfinite().all():
                raise Unsupported("its logits are not finite")
            least = torch.minimum(least, errors)
            if least.max() <= self._tolerance:
                return
        raise Unsupported(f"its logits are off by {least.max():.1%}")

    def errors(self, runner: Runner, number: int) -> Tensor:
        """Of each text and step, as a share of the spread of the expected logits."""
        if number == len(self._trials):
            self._trials.append(self._make_trial(number))
        texts, expected = self._trials[number]
        return ((_logits(runner, texts) - expected).std(2) / expected.std(2)).cpu()

    def _make_trial(self, seed: int) -> _Trial:
        pick, model, length = random.Random(seed), self._reference, self._length
        known = range(min(model.get_input_embeddings().weight.shape[0], 1000))
        first = pick.choices(known, k=length)
        branch = first[: length - _STEPS - 1] + pick.choices(known, k=_STEPS + 1)
        texts = [first, branch, pick.choices(known, k=_STEPS + 2)[:length]]
        inputs = [torch.tensor(batch, device=model.device) for batch in (texts[:2], texts[2:])]
        with _WideScores(model.dtype), ExitStack() as hooks:
            for module in model.modules():
                # transformers rounds RoPE's angles and each of its terms. A fused layer rounds only
                # the sum, and perhaps the angles. The trials take these three ways in turn.
                if seed % 3 and type(module).__name__.endswith("RotaryEmbedding"):
                    hooks.enter_context(module.register_forward_hook(_widen_angles))
                    if seed % 3 == 1:
                        hooks.enter_context(module.register_forward_pre_hook(_widen_input))
            expected = [
                text[-_STEPS:].float()
                for ids in inputs
                for text in model(input_ids=ids, use_cache=False).logits
            ]
        # A repeat, as the samples of one prompt are.
        return _Trial([*texts, first], torch.stack([*expected, expected[0]]))


def _logits(runner: Runner, texts: list[list[int]]) -> Tensor:
    prompts = [text[: 1 - _STEPS] for text in texts]
    got: list[list[Tensor]] = [[] for _ in texts]
    for index, ids in enumerate(prompts):
        runner.add(Sequence(index, ids, len(ids)))
    while any(runner.occupancy()):
        logits, reads = runner.step()
        for sequence, row in reads:
            got[sequence.id].append(logits[row].to(torch.float32, copy=True))
            sequence.num_output_tokens += 1
            if sequence.num_output_tokens == _STEPS:
                runner.remove(sequence)
            else:
                sequence.tokens.append(texts[sequence.id][len(sequence.tokens)])
    return torch.stack([torch.stack(rows) for rows in got])


def _widen_input(module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*(states.float() for states in inputs[:1]), *inputs[1:])


def _widen_angles(module: Any, inputs: Any, angles: Any) -> Any:
    return tuple(each.float() for each in angles) if isinstance(angles, tuple) else angles


class _WideScores(TorchFunctionMode):
    """Computes eager attention in fp32, as fused kernels do, and leaves the weights as they are.

    Qwen2's biases give scores that overflow fp16, and that bf16 rounds by hundreds.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_product = func in (torch.matmul, Tensor.matmul) and self._dtype != torch.float32
        if is_product and [each.ndim for each in args] == [4, 4]:
            left, right = args
            if right.stride(2) == 1 and right.stride(3) != 1:  # Keys, transposed.
                return left.to(self._dtype).float() @ right.to(self._dtype).float()
            return (left.float() @ right.float()).to(right.dtype)
        return func(*args, **(kwargs or {}))
