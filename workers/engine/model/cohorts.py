"""The slower runner, for models that the paged one cannot serve: it uses the model's own cache.

Such a cache cannot take in a newcomer. So sequences that start together form a cohort with a
cache of its own, which shrinks as they end, and a step advances each cohort in turn.
"""

import inspect
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from scaffold.workers.engine.model.rope import Stretch
from scaffold.workers.engine.scheduling.admission import Admission
from scaffold.workers.engine.scheduling.sequence import LogitRow, Occupancy, Sequence, Unsupported

# Who may share a cohort: it depends on whether the model honours padding, and on whether its
# cache can select rows.
Mixing = Literal["any", "equal length", "alone"]

_PREFILL_TOKENS = 4096  # For the prompts of one cohort, padding included.


@dataclass(eq=False)
class _Cohort:
    rows: dict[Sequence, int]  # Equal prompts share a row, until they have a token of their own.
    mask: Tensor | None = None
    cache: Any = None


class ModelCacheRunner:
    """A text that outgrows `short_context` is computed afresh: LongRoPE then changes every key."""

    def __init__(
        self, model: Any, admission: Admission, mixing: Mixing, short_context: int | None
    ) -> None:
        self.computed_prompt_tokens = 0
        self._model = model
        self._admission = admission
        self._mixing = mixing
        self._short_context = short_context
        self._stretch = Stretch(model)
        self._cohorts: dict[Sequence, _Cohort] = {}
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._accepts = inspect.signature(base.forward).parameters
        names = ("cache", "cache_params", "state")
        self._cache_name = next((n for n in names if n in self._accepts), "past_key_values")

    def add(self, sequence: Sequence) -> None:
        self._admission.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._cohorts:
            del self._cohorts.pop(sequence).rows[sequence]
        self._admission.remove(sequence)
        if not self._cohorts and not self._admission.waiting:
            self._admission.relax()

    def step(self) -> tuple[Tensor, list[LogitRow]]:
        self._admission.count_step()
        self._admit()
        logits: list[Tensor] = []
        reads: list[LogitRow] = []
        for cohort in dict.fromkeys(self._cohorts.values()):
            done = sum(map(len, logits))
            if cohort.mask is not None and cohort.mask.shape[1] == self._short_context:
                cohort.rows = {sequence: row for row, sequence in enumerate(cohort.rows)}
                cohort.mask = cohort.cache = None
            rows = self._prefill(cohort) if cohort.mask is None else self._decode(cohort)
            each = rows.shape[1]
            logits.append(rows.flatten(0, 1))
            for sequence, row in cohort.rows.items():
                reads += [LogitRow(sequence, done + row * each + index) for index in range(each)]
        return torch.cat(logits), reads

    def recover(self, out_of_memory: bool) -> list[Sequence]:
        sequences = list(self._cohorts)
        self._cohorts.clear()
        if not out_of_memory or len(sequences) == 1:
            for sequence in sequences:
                self._admission.remove(sequence)
            return sequences
        self._admission.put_back(reversed(sequences))
        self._admission.halve_batch(len(sequences))
        return []

    def occupancy(self) -> Occupancy:
        return Occupancy(len(self._cohorts), len(self._admission.waiting), 0)

    def _admit(self) -> None:
        limit, claim = self._admission.limit, self._admission.claim()
        if claim is None:
            # If every freed seat were filled at once, each newcomer would end up in a cohort alone.
            if limit - len(self._cohorts) < min(len(self._admission.waiting), limit // 2):
                return
        elif len(self._cohorts) >= limit:
            del self._cohorts.pop(claim.victim).rows[claim.victim]
            self._admission.put_back([claim.victim, claim.newcomer])
        cohort, longest = _Cohort({}), 0
        texts: dict[tuple[int, ...], int] = {}
        while (sequence := self._admission.next(len(self._cohorts))) is not None:
            text = tuple(sequence.tokens)
            longest = max(longest, len(text))
            if cohort.rows:
                padded = (len(texts) + (text not in texts)) * longest
                fits = text in texts or padded <= _PREFILL_TOKENS
                if not fits or not self._can_join(sequence, next(iter(cohort.rows))):
                    return
            if text not in texts:
                self.computed_prompt_tokens += sequence.prompt_length
                sequence.prefilled = sequence.prompt_length
            cohort.rows[sequence] = texts.setdefault(text, len(texts))
            self._cohorts[sequence] = cohort
            self._admission.admit(sequence)

    def _can_join(self, sequence: Sequence, member: Sequence) -> bool:
        if self._mixing == "alone" or _outputs(sequence) != _outputs(member):
            return False
        if not self._stretch.is_same(sequence.prompt_length, member.prompt_length):
            return False
        return self._mixing == "any" or len(sequence.tokens) == len(member.tokens)

    def _prefill(self, cohort: _Cohort) -> Tensor:
        texts = list({row: sequence.tokens for sequence, row in cohort.rows.items()}.values())
        longest = max(map(len, texts))
        tokens = self._tensor([[0] * (longest - len(text)) + text for text in texts])
        mask = self._tensor([[0] * (longest - len(text)) + [1] * len(text) for text in texts])
        return self._forward(cohort, tokens, mask, _outputs(next(iter(cohort.rows))))

    def _decode(self, cohort: _Cohort) -> Tensor:
        mask, rows = cohort.mask, list(cohort.rows.values())
        assert mask is not None
        if rows != list(range(len(mask))):
            cohort.cache.reorder_cache(self._tensor(rows))
            cohort.rows = {sequence: row for row, sequence in enumerate(cohort.rows)}
            mask = mask[rows]
        tokens = self._tensor([sequence.tokens[-1:] for sequence in cohort.rows])
        return self._forward(cohort, tokens, torch.cat([mask, torch.ones_like(tokens)], 1), 1)

    def _forward(self, cohort: _Cohort, tokens: Tensor, mask: Tensor, outputs: int) -> Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        optional = {
            "attention_mask": None if mask.all() else mask,
            "position_ids": positions,
            "logits_to_keep": outputs,
        }
        arguments = {name: value for name, value in optional.items() if name in self._accepts}
        arguments[self._cache_name] = cohort.cache
        self._stretch.to(next(iter(cohort.rows)).prompt_length)
        result = self._model(input_ids=tokens, use_cache=True, **arguments)
        if self._cache_name not in result:
            raise Unsupported("it returns no cache")
        cohort.cache, cohort.mask = result[self._cache_name], mask
        logits: Tensor = result.logits[:, -outputs:]
        return logits

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self._model.device)


def _outputs(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.first_logit_position
