"""Picks the fastest way to run a model that passes the start-up check."""

import os
import threading
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch

from scaffold.core.base.errors import ConfigError, describe
from scaffold.core.base.loop import logger
from scaffold.workers.engine import transfers
from scaffold.workers.engine.check import Check
from scaffold.workers.engine.cpu.compact import expand
from scaffold.workers.engine.cpu.model import cpu_model
from scaffold.workers.engine.model.attention import PlainKernel
from scaffold.workers.engine.model.by_length import ByLength
from scaffold.workers.engine.model.cohorts import Mixing, ModelCacheRunner
from scaffold.workers.engine.model.lengths import (
    Limits,
    context_length,
    fixed_length,
    short_context,
)
from scaffold.workers.engine.model.memory import pool_pages, yielding_cards
from scaffold.workers.engine.model.paged import PagedModel
from scaffold.workers.engine.model.rope import stretches
from scaffold.workers.engine.model.twin import make_twin
from scaffold.workers.engine.options import Options, wants_plain_kernels
from scaffold.workers.engine.sampling.truncation import (
    Nucleus,
    nucleus_by_candidates,
    nucleus_by_sorting,
)
from scaffold.workers.engine.scheduling.admission import Admission
from scaffold.workers.engine.scheduling.batcher import Batcher
from scaffold.workers.engine.scheduling.prefix_tree import PAGE
from scaffold.workers.engine.scheduling.sequence import Runner, Unsupported
from scaffold.workers.shared.devices import empty_reserve, is_out_of_memory
from scaffold.workers.shared.pretrained import Loaded

_sizing = threading.Lock()  # Or two workers could each take a share of the same free memory.


class Builder:
    """Makes a runner, and another whenever the weights change."""

    limits: Limits  # Of the last runner.

    def __init__(self, loaded: Loaded, options: Options) -> None:
        self._loaded = loaded
        self._options = options
        self._config = loaded.model.config.get_text_config()
        self._kinds = set(getattr(self._config, "layer_types", None) or ())
        self._on_gpu = loaded.model.device.type == "cuda"
        self._plain = wants_plain_kernels()
        self._warned: set[str] = set()
        self._context = self._fixed = fixed_length(self._config)
        if options.tensor_parallel == 1 and any(map(stretches, loaded.model.modules())):
            self._context = context_length(self._config)
        self._pages: int | None = None
        self.neighbours = options.neighbours
        self.cards: tuple[int, ...] = ()  # Those on which the cache may give way.

    def build(self) -> Runner:
        check = Check(self._loaded.model, self._fixed, quantised=bool(self._options.quantization))
        self.limits = Limits(self._context, self._context, check.vocabulary)
        batch_size = self._options.max_batch_size or (256 if self._on_gpu else 64)
        chunk = 2048 if self._on_gpu else 512
        admission = partial(Admission, self._options.batching, batch_size, chunk)
        try:
            model = self._paged_model(check)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if self._options.tensor_parallel > 1 or self._options.quantization:
                how = "quantised" if self._options.quantization else "split"
                raise ConfigError(f"{self._loaded.name} cannot be {how}: {_why(error)}.") from error
            self._warn(
                f"{self._loaded.name} runs on a slower path without the prefix cache, since "
                f"{_why(error)}."
            )
            return self._cohort_runner(check, admission())
        with _sizing:
            if self._pages is None:
                options = replace(self._options, neighbours=self.neighbours)
                self._pages = pool_pages(model.layers, options, self._context, batch_size)
                self.cards = yielding_cards(model.layers, options)
            model.allocate(self._pages)
        self.limits = self.limits._replace(capacity=min(self._context, self._pages * PAGE))
        batcher = Batcher(model, self._pages, admission())
        if self._context > self._fixed:
            return ByLength(batcher, self._cohort_runner(check, admission()), self._fixed)
        return batcher

    def vacate(self) -> None:
        """Call it once the runner is dropped. The next one gets a cache of a new size."""
        self._pages = None
        empty_reserve()
        if self._options.tensor_parallel > 1:
            torch.distributed.barrier()

    def _paged_model(self, check: Check) -> PagedModel:
        kinds = self._kinds
        if others := kinds - {"full_attention", "sliding_attention"}:
            raise Unsupported(f"it has {' and '.join(sorted(others))} layers")
        if short_context(self._config):
            raise Unsupported("its position encoding changes with the length of the text")

        model, failure = self._try_tuned(check)
        if model is None:
            expand(self._loaded.model)
            model = PagedModel(make_twin(self._loaded.model), PlainKernel)
            check.paged(model)

        # The check's texts are too short to notice a window that only a mask would apply.
        slides = "sliding_attention" in kinds or not kinds
        window = getattr(self._config, "sliding_window", None) if slides else None
        if window and window < self._context and not any(layer.window for layer in model.layers):
            raise Unsupported("its attention is not told of its sliding window")
        if failure is not None:
            self._warn(f"{self._loaded.name} runs without the tuned kernels, since {failure}.")
        return model

    def _try_tuned(self, check: Check) -> tuple[PagedModel | None, str | None]:
        """The tuned model if there is one and it passes, and else why it failed."""
        owned = isinstance(self._options.model, str | os.PathLike)
        try:
            if self._options.quantization:
                model = cpu_model(self._loaded.model, quantised=True)
            else:
                model = None if self._plain else _tuned_model(self._loaded.model, owned)
            if model is not None:
                check.paged(model)
        except Exception as error:
            if self._options.quantization:  # No other path would honour it.
                raise
            return None, _why(error)
        return model, None

    def _cohort_runner(self, check: Check, admission: Admission) -> Runner:
        twin = make_twin(self._loaded.model)
        short = short_context(self._config)
        # Padding moves these boundaries, which lie beyond the check's short texts.
        can_pad = not short and "chunked_attention" not in self._kinds
        for mixing in get_args(Mixing)[0 if can_pad else 1 :]:
            try:
                check.run(ModelCacheRunner(twin, Admission("continuous", 8), mixing, short))
            except Exception as error:
                failure = error
            else:
                return ModelCacheRunner(twin, admission, mixing, short)
        raise ConfigError(f"{self._loaded.name} cannot be run: {_why(failure)}.") from failure

    def nucleus(self) -> Nucleus:
        """The way to find top-p's tokens that suits the device."""
        device = self._loaded.model.device
        if not transfers.has_own_queue(device):
            return nucleus_by_candidates
        if not self._plain:
            try:
                from scaffold.workers.engine.gpu.nucleus import check_nucleus, nucleus_by_search

                check_nucleus(device)
                return nucleus_by_search
            except Exception as error:
                self._warn(f"top_p sorts the whole vocabulary, since {_why(error)}.")
        return nucleus_by_sorting

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


def _tuned_model(model: Any, owned: bool) -> PagedModel | None:
    """None where the plain path is all there is."""
    if model.device.type == "cpu":
        return cpu_model(model)
    if model.device.type == "cuda":
        from scaffold.workers.engine.gpu.model import gpu_model

        return gpu_model(model, owned)
    return None


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"it raised {describe(error)}"
