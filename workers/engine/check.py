"""The start-up check: a runner is used only if it agrees with the model's own forward pass."""

import random
from typing import Any

import torch
from torch import Tensor

from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.model.twin import make_twin, set_attention
from scaffold.workers.engine.scheduling.admission import Admission
from scaffold.workers.engine.scheduling.batcher import Batcher
from scaffold.workers.engine.scheduling.sequence import Runner, Sequence, Unsupported

_STEPS = 3
_PAGES = 24


class Check:
    """Three short texts, two of which begin alike, are prefilled and then decoded."""

    def __init__(self, model: Any, context: int) -> None:
        pick = random.Random(0)
        known = range(min(model.get_input_embeddings().weight.shape[0], 1000))
        # Long enough for a kernel's loop over keys to go round more than once.
        length = max(_STEPS + 1, min(context, 200 if model.device.type == "cuda" else 40))
        first = pick.choices(known, k=length)
        branch = first[: length - _STEPS - 1] + pick.choices(known, k=_STEPS + 1)
        self._texts = [first, branch, pick.choices(known, k=_STEPS + 2)[:length]]

        reference = make_twin(model)
        set_attention(reference, "eager")  # The others leave out soft caps or sinks.
        self._expected = [
            reference(input_ids=torch.tensor([text], device=model.device), use_cache=False)
            .logits[0, -_STEPS:]
            .float()
            for text in self._texts
        ]
        self.vocabulary: int = self._expected[0].shape[1]
        rough = model.dtype != torch.float32 or getattr(model, "is_quantized", False)
        self._tolerance = 0.15 if rough else 0.01

    def paged(self, model: PagedModel) -> None:
        model.allocate(_PAGES)
        self.run(Batcher(model, _PAGES, Admission("continuous", 8, max_chunk=64)))

    def run(self, runner: Runner) -> None:
        """Raise `Unsupported` unless the runner gives the expected logits."""
        texts = [*self._texts, self._texts[0]]  # A repeat, as the samples of one prompt are.
        prompts = [text[: 1 - _STEPS] for text in texts]
        sequences = [Sequence(index, ids, len(ids)) for index, ids in enumerate(prompts)]
        got: list[list[Tensor]] = [[] for _ in texts]
        for sequence in sequences:
            runner.add(sequence)
        while any(runner.load()):
            logits, reads = runner.step()
            for sequence, row in reads:
                got[sequence.id].append(logits[row].to(torch.float32, copy=True))
                sequence.answered += 1
                if sequence.answered == _STEPS:
                    runner.remove(sequence)
                else:
                    sequence.tokens.append(texts[sequence.id][len(sequence.tokens)])

        for rows, expected in zip(got, self._expected, strict=False):
            spread = (expected - expected.mean(1, keepdim=True)).norm(dim=1)
            # The median, since rounding may send one token to other experts.
            error = ((torch.stack(rows) - expected).norm(dim=1) / spread).median().item()
            if not error <= self._tolerance:
                raise Unsupported(f"its logits are off by {error:.1%}")
