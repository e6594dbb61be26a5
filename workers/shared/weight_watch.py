"""Notices when a model that the user passed in is changed behind a worker's back.

No one sign shows every change. Most operations in place raise a tensor's version counter, but
fused optimisers do not, so optimiser steps are counted too. A write through `.data` shows in
neither, and is looked for in a checksum of each tensor, which costs as much as one decode step.
"""

import functools
import threading
import time
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from scaffold.core.base import loop
from scaffold.workers.shared.pretrained import Loaded, adapter_settings, is_adapter, summarise

_SLOW_SECONDS = 0.01

_watches: "weakref.WeakSet[WeightWatch]" = weakref.WeakSet()


class WeightWatch:
    """Thread-safe. An edition is a number that rises whenever the model is seen to have changed."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded
        self._lock = threading.RLock()
        self._edition = 0
        self._rests_until = 0.0
        self._digest: tuple[int, str] | None = None
        self.look_afresh()
        _hook_optimisers()
        _watches.add(self)

    def edition(self, *, by_values: bool) -> int:
        """Reading values waits for a GPU, so ask for that only while the worker is idle."""
        with self._lock:
            if self._signs() != self._seen or (by_values and self._checksums() != self._values):
                self.look_afresh()
            return self._edition

    def fingerprint(self, *, by_values: bool) -> str:
        with self._lock:
            # The scheduler asks once a task. Slow sums may take half of its time at most.
            rests = loop.is_on_loop() and time.monotonic() < self._rests_until
            edition = self.edition(by_values=by_values and not rests)
            if self._digest is None or self._digest[0] != edition:
                self._digest = (edition, self._loaded.fingerprint())
            return self._digest[1]

    def look_afresh(self) -> int:
        """Take the model as it is now for a new edition."""
        with self._lock:
            modules = list(self._loaded.model.modules())
            self._parents = [module._modules for module in modules if module._modules]
            self._owners = [module._parameters for module in modules if module._parameters]
            self._adapters = list(filter(is_adapter, modules))
            self._steps = 0
            self._seen = self._signs()
            self._values = self._checksums()
            self._edition += 1
            return self._edition

    def note_step(self, trained: set[int]) -> None:
        self._steps += not trained.isdisjoint(map(id, self._weights()))

    def _weights(self) -> list[Tensor]:
        # Copies of the dicts, since a trainer's thread may be changing them.
        return [w for owner in self._owners for w in tuple(owner.values()) if w is not None]

    def _signs(self) -> object:
        weights = [
            (id(w), w.is_inference() or w._version, _is_plain(w) and w.data_ptr())
            for w in self._weights()
        ]
        modules = [id(child) for parent in self._parents for child in tuple(parent.values())]
        return self._steps, weights, modules, repr(adapter_settings(self._adapters))

    def _checksums(self) -> list[object]:
        start = time.monotonic()
        sums = [summarise(weight) for weight in self._weights() if _is_plain(weight)]
        if (seconds := time.monotonic() - start) > _SLOW_SECONDS:
            self._rests_until = start + 2 * seconds
        return sums


def _is_plain(weight: Tensor) -> bool:
    return type(weight) is torch.nn.Parameter and not weight.is_meta


@functools.cache
def _hook_optimisers() -> None:
    def after_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        if watches := list(_watches):
            trained = {id(weight) for group in optimiser.param_groups for weight in group["params"]}
            for watch in watches:
                watch.note_step(trained)

    register_optimizer_step_post_hook(after_step)
