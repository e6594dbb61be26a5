"""Turns logits into tokens on the device, each row by settings of its own.

Drawing only queues work. The tokens can feed the next step where they are, and the host waits for
them once, when it reads the `Drawing`. The rows' settings are sent when the batch changes, and not
with every step.
"""

import math
from collections.abc import Collection
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scaffold.workers.engine.sampling.penalties import TokenCounts
from scaffold.workers.engine.sampling.race import Race, stream_keys
from scaffold.workers.engine.sampling.sources import Source
from scaffold.workers.engine.sampling.truncation import Nucleus, least_of_top_k
from scaffold.workers.engine.transfers import Download, send

_CPU_SCORES = 800_000  # So many floats stay in the processor's cache.
_GREEDY_BELOW = 1e-5


class SampledTokens(NamedTuple):
    """A step's results, by read. The last three hold only for rows that asked for them."""

    tokens: list[int]  # -1 where the logits held no finite choice.
    logprobs: list[float]  # Of the raw logits, before any setting.
    top_ids: NDArray[np.int32]
    top_logprobs: NDArray[np.float64]


class Drawing:
    """A row has its token, and then perhaps its logprob and pairs of an alternative's id and
    logprob. Floats travel as their bits, so that one copy brings everything."""

    def __init__(self, packed: Tensor) -> None:
        self._packed = packed
        self._download = Download(packed)

    def feed(self, reads: list[int] | slice) -> Tensor:
        """These reads' tokens, on the device, fit to be a model's input."""
        tokens = self._packed[:, 0].clamp(min=0)
        return tokens[reads if isinstance(reads, slice) else send(np.array(reads), tokens.device)]

    def wait(self) -> SampledTokens:
        packed = self._download.wait()
        floats = packed.view(np.float32)[:, 1::2].astype(np.float64)
        logprobs = floats[:, :1].ravel().tolist()
        return SampledTokens(packed[:, 0].tolist(), logprobs, packed[:, 2::2], floats[:, 1:])


class Suppressed(NamedTuple):
    """The tokens that a model's generation config rules out: anywhere, and as an answer's first."""

    always: Collection[int] = ()
    first: Collection[int] = ()


class Sampler:
    def __init__(
        self,
        vocabulary: int,
        device: torch.device,
        nucleus: Nucleus,
        suppressed: Suppressed = Suppressed(),  # noqa: B008
    ) -> None:
        self._vocabulary = vocabulary
        self._device = device
        self._nucleus = nucleus
        self._race = Race(vocabulary, device)
        self._never, self._never_first = (
            send(np.array([id for id in ids if 0 <= id < vocabulary], np.int64), device)
            for ids in suppressed
        )
        self._bits = send(1 << np.arange(8, dtype=np.uint8), device)
        self.reset()

    def reset(self) -> None:
        """Forget every text, as after a step that failed halfway."""
        self._counts = TokenCounts(self._vocabulary, self._device)
        self._groups: list[_Group] = []

    def arrange(self, rows: list[int], sources: list[Source]) -> None:
        """Say which row of the logits each source reads, in the steps from now on."""
        kinds: dict[str, list[int]] = {}
        for read, source in enumerate(sources):
            kind = "greedy" if source.sampling.temperature < _GREEDY_BELOW else "random"
            kinds.setdefault(kind if source.forced is None else "forced", []).append(read)
        on_cpu = self._device.type == "cpu"
        size = max(1, _CPU_SCORES // self._vocabulary) if on_cpu else len(rows)
        self._counts.seat(sources)
        self._groups = []
        for kind, reads in kinds.items():
            for start in range(0, len(reads), size):
                self._groups.append(_Group(self, kind, reads[start : start + size], rows, sources))
        self._forced = [sources[read] for read in kinds.get("forced", ())]

    def draw(self, logits: Tensor) -> Drawing:
        self._counts.catch_up()
        targets = [
            source.forced[nth]
            for source, reads in groupby(self._forced)
            if source.forced is not None
            for nth, _ in enumerate(reads)
        ]
        parts = [self._draw(logits, group, targets) for group in self._groups]
        if len(parts) == 1:
            return Drawing(parts[0])
        packed = parts[0].new_zeros(sum(map(len, parts)), max(part.shape[1] for part in parts))
        for group, part in zip(self._groups, parts, strict=True):
            packed[group.reads, : part.shape[1]] = part
        return Drawing(packed)

    def _draw(self, logits: Tensor, group: "_Group", targets: list[int]) -> Tensor:
        """A forced group takes its tokens from the front of `targets`."""
        count, vocabulary = len(group.sources), self._vocabulary
        scores = logits.new_empty(count, self._race.width, dtype=torch.float32)
        scores[:, :vocabulary] = logits[group.rows]
        scores[:, vocabulary:].fill_(-torch.inf)
        raw = None if group.alternatives is None else scores.log_softmax(1)

        if group.kind != "forced":
            self._constrain(scores, group)
        best = scores.amax(1, keepdim=True)
        if group.kind == "forced":
            tokens = send(np.array(targets[:count]), self._device)[:, None]
            del targets[:count]
        elif group.kind == "greedy":
            tokens = scores.argmax(1, keepdim=True)
        else:
            positions = [len(source.tokens) for source in group.sources]
            tokens = self._race(self._weights(scores.sub_(best), group), group.keys, positions)

        columns = [tokens.masked_fill(~best.isfinite(), -1).int()]
        if raw is not None:
            columns.append(raw.gather(1, tokens).view(torch.int32))
            if group.alternatives:
                top = raw[:, :vocabulary].topk(min(group.alternatives, vocabulary))
                pairs = (top.indices.int(), top.values.view(torch.int32))
                columns.append(torch.stack(pairs, 2).flatten(1))
        return torch.cat(columns, 1)

    def _constrain(self, scores: Tensor, group: "_Group") -> None:
        if group.is_penalised:
            self._counts.penalise(scores, group.seats, group.penalties)
        if len(self._never):
            scores.index_fill_(1, self._never, -torch.inf)
        if len(self._never_first):
            first = np.array([len(each.tokens) == each.prompt_length for each in group.sources])
            banned = scores[:, self._never_first]
            banned.masked_fill_(send(first, self._device)[:, None], -torch.inf)
            scores[:, self._never_first] = banned
        if group.has_grammars:
            from scaffold.workers.engine.sampling.grammar import packed_masks

            if (masks := packed_masks([source.grammar for source in group.sources])) is not None:
                bits = (send(masks, self._device)[:, :, None] & self._bits).flatten(1)
                known = slice(self._vocabulary)
                scores[:, known].masked_fill_(bits[:, known] == 0, -torch.inf)

    def _weights(self, scores: Tensor, group: "_Group") -> Tensor:
        """Temperature, then top-k, top-p and min-p. The best token's score is 0, its weight 1."""
        sharpness, top_k, top_p, open_top_p, floor = group.shaping.split(1, 1)
        weights = scores.mul_(sharpness).exp2_()
        if group.most_k:
            floor = floor.maximum(least_of_top_k(weights, top_k.long(), top_p, group.most_k))
        if group.has_nucleus:
            floor = floor.maximum(self._nucleus(weights, open_top_p))
        if group.most_k or group.has_nucleus or group.has_min_p:
            weights.mul_(weights >= floor)
        return weights


class _Group:
    """Reads of one kind, which are drawn together, with their settings as columns."""

    def __init__(
        self, sampler: Sampler, kind: str, reads: list[int], rows: list[int], sources: list[Source]
    ) -> None:
        self._device, self._counts = sampler._device, sampler._counts
        self.kind = kind
        self.sources = [sources[read] for read in reads]
        self.reads, self.rows = self._index(reads), self._index([rows[read] for read in reads])
        self._settings = settings = [source.sampling for source in self.sources]
        self._ks = [each.top_k if each.top_k < sampler._vocabulary else 0 for each in settings]
        asked = [each.logprobs for each in settings if each.logprobs is not None]
        self.alternatives = max(asked, default=None)
        self.most_k = max(self._ks)
        self.has_nucleus = any(
            e.top_p < 1 and not k for e, k in zip(settings, self._ks, strict=True)
        )
        self.has_min_p = any(each.min_p for each in settings)
        self.has_grammars = any(source.grammar for source in self.sources)
        self.is_penalised = any(each.is_penalised for each in settings)

    @cached_property
    def keys(self) -> NDArray[np.uint64]:
        return stream_keys(each.seed for each in self._settings)

    @cached_property
    def shaping(self) -> Tensor:
        """Sharpness, top-k, top-p, top-p where there is no top-k, and min-p."""
        sharpness = (math.log2(math.e) / min(each.temperature, 1e30) for each in self._settings)
        return self._floats(
            (sharp, k, each.top_p, 1.0 if k else each.top_p, each.min_p)
            for sharp, k, each in zip(sharpness, self._ks, self._settings, strict=True)
        )

    @cached_property
    def penalties(self) -> Tensor:
        return self._floats((e.repetition, e.presence, e.frequency) for e in self._settings)

    @cached_property
    def seats(self) -> Tensor:
        return send(np.array(self._counts.seat_numbers(self.sources)), self._device)

    def _floats(self, rows: Any) -> Tensor:
        return send(np.array(list(rows), np.float32), self._device)

    def _index(self, places: list[int]) -> Tensor | slice:
        if places == list(range(places[0], places[-1] + 1)):  # The usual case, and much quicker.
            return slice(places[0], places[-1] + 1)
        return send(np.array(places), self._device)
