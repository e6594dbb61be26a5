"""Turns logits into tokens, each row with settings and a random stream of its own.

A token wins a race: its weight is divided by exponential noise, and the largest is drawn. The noise
is a hash of the seed, the position and the token, so the batch has no part in it. Rounding does
differ between batches, but it changes a race only in a near tie, where a cumulative sum would
shift at every boundary. To need little noise, blocks of tokens race first, and then the winner's
tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 256
_CPU_ROWS = 16  # So many rows of floats stay in the processor's cache.
_FIRST_CANDIDATES = 256
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True, slots=True)
class Sampling:
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    logprobs: int | None = None


@dataclass(slots=True)
class Penalties:
    """Repetition counts the prompt too, as in transformers. The others follow OpenAI's rule."""

    repetition: float
    presence: float
    frequency: float
    counts: dict[int, int]  # How often each token was generated: 0 if only the prompt has it.

    def note(self, token: int) -> None:
        self.counts[token] = self.counts.get(token, 0) + 1


class Draw(NamedTuple):
    row: int
    position: int
    sampling: Sampling
    penalties: Penalties | None = None
    allowed: Tensor | None = None  # A flag for each token.
    forced: int | None = None  # Score this token instead of drawing one.


class Drawn(NamedTuple):
    token: int  # -1 if the logits held no finite choice.
    logprob: float | None = None
    top: list[tuple[int, float]] | None = None


def sample(logits: Tensor, draws: list[Draw]) -> list[Drawn]:
    """Log-probabilities are those of the raw logits, before any setting."""
    kinds: dict[str, list[int]] = {}
    for index, draw in enumerate(draws):
        kind = "greedy" if draw.sampling.temperature < _GREEDY_BELOW else "random"
        kinds.setdefault(kind if draw.forced is None else "forced", []).append(index)
    size = _CPU_ROWS if logits.device.type == "cpu" else len(draws)
    queued = []
    for kind, indexes in kinds.items():
        for start in range(0, len(indexes), size):
            part = indexes[start : start + size]
            queued.append((part, _sample_alike(logits, [draws[index] for index in part], kind)))

    # Read last, so that a GPU is not kept waiting between the kinds.
    results = [Drawn(-1)] * len(draws)
    for part, tensors in queued:
        for index, token, *scores in zip(part, *(each.tolist() for each in tensors), strict=True):
            count = draws[index].sampling.logprobs
            if count is None:
                results[index] = Drawn(token)
            else:
                logprob, ids, values = scores
                top = list(zip(ids[:count], values, strict=False))
                results[index] = Drawn(token, logprob, top)
    return results


def _sample_alike(logits: Tensor, draws: list[Draw], kind: str) -> list[Tensor]:
    scores = _copy_rows(logits, [draw.row for draw in draws])
    counts = [draw.sampling.logprobs for draw in draws if draw.sampling.logprobs is not None]
    raw = scores.log_softmax(1) if counts else None

    _penalise(scores, [draw.penalties for draw in draws])
    if bound := {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}:
        rows = _send(torch.tensor(list(bound)), scores)
        allowed = _send(torch.stack(list(bound.values())), scores)
        scores[rows] = scores[rows].where(allowed, -torch.inf)
    best = scores.amax(1, keepdim=True)
    if kind == "forced":
        tokens = _column([draw.forced for draw in draws], torch.int64, logits)
    elif kind == "greedy":
        tokens = scores.argmax(1, keepdim=True)
    else:
        tokens = _race(_weights(scores.sub_(best), [draw.sampling for draw in draws]), draws)
        tokens.clamp_(max=scores.shape[1] - 1)  # NaN can make padding win.

    results = [tokens.where(best.isfinite(), -1)[:, 0]]
    if raw is not None:
        top = raw.topk(min(max(counts), raw.shape[1]))
        results += [raw.gather(1, tokens)[:, 0], top.indices, top.values]
    return results


def _copy_rows(logits: Tensor, rows: list[int]) -> Tensor:
    if rows == list(range(rows[0], rows[-1] + 1)):  # The usual case, and several times quicker.
        return logits[rows[0] : rows[-1] + 1].to(torch.float32, copy=True)
    return logits[_send(torch.tensor(rows), logits)].float()


def _penalise(scores: Tensor, penalties: list[Penalties | None]) -> None:
    """All rows at once, since on a GPU every small operation costs as much as a large one."""
    places, factors, costs = [], [], []
    for row, each in enumerate(penalties):
        if each is not None:
            counts = np.fromiter(each.counts.values(), np.float32)
            places.append(np.fromiter(each.counts, np.int64) + row * scores.shape[1])
            factors.append(np.full_like(counts, each.repetition))
            costs.append((counts > 0) * np.float32(each.presence) + counts * each.frequency)
    if places:
        place, factor, cost = (
            _send(torch.from_numpy(np.concatenate(parts)), scores)
            for parts in (places, factors, costs)
        )
        old = scores.view(-1)[place]
        scores.view(-1)[place] = torch.where(old > 0, old / factor, old * factor) - cost


def _weights(scores: Tensor, settings: list[Sampling]) -> Tensor:
    """Temperature, then top-k, top-p and min-p. The best token's score is 0, and its weight 1."""
    sharpness = [math.log2(math.e) / min(each.temperature, 1e30) for each in settings]
    weights = scores.mul_(_column(sharpness, torch.float32, scores)).exp2_()
    cuts = any(each.top_k or each.top_p < 1 for each in settings)
    if cuts or any(each.min_p for each in settings):
        floor = _column([each.min_p for each in settings], torch.float32, scores)
        if cuts:
            floor = floor.maximum(_least_kept(weights, settings))
        weights.mul_(weights >= floor)
    return weights


def _least_kept(weights: Tensor, settings: list[Sampling]) -> Tensor:
    vocabulary = weights.shape[1]
    ks = [each.top_k if each.top_k < vocabulary else 0 for each in settings]
    top_k = _column(ks, torch.int64, weights)
    top_p = _column([each.top_p for each in settings], torch.float32, weights)
    open_ended = any(each.top_p < 1 and not k for each, k in zip(settings, ks, strict=True))
    # A full sort is slow, and the best few hundred tokens nearly always hold enough of the mass.
    count = min(vocabulary, max(*ks, _FIRST_CANDIDATES if open_ended else 1))
    while True:
        values = weights.topk(count).values
        within = (torch.arange(count, device=weights.device) < top_k) | (top_k == 0)
        total = (values * within).sum(1, keepdim=True)
        if open_ended:
            total = total.where(top_k > 0, weights.sum(1, keepdim=True))
        kept = within & ((values.cumsum(1) - values < top_p * total) | (top_p == 1))
        if not open_ended or count == vocabulary:
            break
        if not (kept[:, -1:] & (top_k == 0) & (top_p < 1)).any():
            break
        count = min(vocabulary, count * 16)
    least = values.gather(1, (kept.sum(1, keepdim=True) - 1).clamp_(min=0))
    return least * ((top_k > 0) | (top_p < 1))


def _race(weights: Tensor, draws: list[Draw]) -> Tensor:
    if weights.shape[1] % _BLOCK:
        weights = pad(weights, (0, -weights.shape[1] % _BLOCK))
    blocks = weights.view(len(draws), -1, _BLOCK)
    streams = [_signed(_mix(_mix(draw.sampling.seed) + draw.position)) for draw in draws]
    noise = _exponential(_column(streams, torch.int64, weights), blocks.shape[1] + _BLOCK)
    block = (blocks.sum(2) / noise[:, _BLOCK:]).argmax(1, keepdim=True)
    inside = blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0]
    return block * _BLOCK + (inside / noise[:, :_BLOCK]).argmax(1, keepdim=True)


# The constants of SplitMix64 (Steele, Lea and Flood 2014).
_STRIDE = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_MASK = (1 << 64) - 1


def _mix(value: int) -> int:
    value = (value + _STRIDE) & _MASK
    for shift, factor in _ROUNDS:
        value = ((value ^ (value >> shift)) * factor) & _MASK
    return value ^ (value >> 31)


def _exponential(streams: Tensor, count: int) -> Tensor:
    """Each stream's first numbers. torch has no unsigned shift, so the sign is masked away."""
    bits = streams + torch.arange(count, device=streams.device) * _signed(_STRIDE)
    for shift, factor in _ROUNDS:
        bits = (bits ^ ((bits >> shift) & (_MASK >> shift))) * _signed(factor)
    # Small noise is what lets a rare token win, so that end keeps its precision.
    uniform = (((bits >> 16) & (_MASK >> 16)) + 1).float() * 2.0**-48
    return -torch.log1p(-uniform.clamp_(max=1 - 2.0**-24))


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def _column(values: Sequence[object], dtype: torch.dtype, like: Tensor) -> Tensor:
    return _send(torch.tensor(values, dtype=dtype), like)[:, None]


def _send(tensor: Tensor, like: Tensor) -> Tensor:
    """To the other's device. Only a copy from pinned memory does not wait for the GPU."""
    if like.is_cuda:
        return tensor.pin_memory().to(like.device, non_blocking=True)
    return tensor.to(like.device)
