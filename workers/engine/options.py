"""`LocalWorker`'s arguments, on their way to the engine's thread or process."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from scaffold.core.base.errors import ConfigError, check_count
from scaffold.workers.engine.scheduling.admission import Batching


@dataclass(frozen=True)
class Options:
    model: Any
    loading: Mapping[str, Any]  # The other arguments of `load`.
    batching: Batching = "continuous"
    max_batch_size: int | None = None
    kv_cache_tokens: int | None = None
    memory_fraction: float | None = None
    tensor_parallel: int = 1
    quantization: Literal["int8"] | None = None
    neighbours: int = 0  # Engines on the same GPU that will size their caches after this one.

    def __post_init__(self) -> None:
        if self.batching not in get_args(Batching):
            raise ConfigError(
                f"batching must be 'continuous', 'static' or 'none', not {self.batching!r}."
            )
        if self.quantization not in (None, "int8"):
            raise ConfigError(f"quantization must be 'int8' or None, not {self.quantization!r}.")
        check_count("max_batch_size", self.max_batch_size, optional=True)
        check_count("kv_cache_tokens", self.kv_cache_tokens, optional=True)
        check_count("tensor_parallel", self.tensor_parallel)
        fraction = self.memory_fraction
        if fraction is not None and not (isinstance(fraction, int | float) and 0 < fraction < 1):
            raise ConfigError(f"memory_fraction must be between 0 and 1, not {fraction!r}.")
        if fraction is not None and self.kv_cache_tokens is not None:
            raise ConfigError("kv_cache_tokens and memory_fraction both size the cache. Pass one.")


def wants_plain_kernels() -> bool:
    setting = os.environ.get("SCAFFOLD_KERNELS") or "tuned"
    if setting not in ("tuned", "plain"):
        raise ConfigError(f"SCAFFOLD_KERNELS must be 'tuned' or 'plain', not {setting!r}.")
    return setting == "plain"
