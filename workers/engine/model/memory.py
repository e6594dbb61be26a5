"""How large the KV pool may be."""

from collections import Counter

import torch

from scaffold.core.base.errors import ConfigError
from scaffold.workers.engine.model.paged import Layer
from scaffold.workers.engine.options import Options
from scaffold.workers.engine.scheduling.prefix_tree import PAGE
from scaffold.workers.shared.devices import free_bytes

_GPU_FRACTION = 0.7  # The rest is for activations.
# A CPU shares its memory with everything else that the user runs, and a cache fills up in time.
_HOST_FRACTION, _HOST_TOKENS = 0.25, 16384
_HOST_FRACTION_FOR_A_CONTEXT = 0.4  # Two workers that size their caches together still fit.


def pool_pages(layers: list[Layer], options: Options, context: int, batch_size: int) -> int:
    cost: Counter[torch.device] = Counter()
    for layer in layers:
        cost[layer.device] += layer.bytes_per_token
    fits = min(free_bytes(device) // size for device, size in cost.items())

    if options.tensor_parallel > 1:  # Every rank must have the same pages.
        least = torch.tensor(fits, device=layers[0].device)
        torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN)
        fits = int(least) // (1 if least.is_cuda else options.tensor_parallel)

    tokens = options.kv_cache_tokens
    if tokens is None:
        if options.memory_fraction is not None:
            tokens = int(fits * options.memory_fraction)
        elif layers[0].device.type == "cuda":
            tokens = min(int(fits * _GPU_FRACTION), batch_size * context)
        else:
            usual = min(int(fits * _HOST_FRACTION), _HOST_TOKENS)
            tokens = max(usual, min(int(fits * _HOST_FRACTION_FOR_A_CONTEXT), context))
    if not 0 < tokens <= fits:
        raise ConfigError(
            f"Beside the model there is memory for a cache of {fits:,} tokens, and {tokens:,} "
            "will not do. Change kv_cache_tokens or memory_fraction, or use a smaller model."
        )
    return -(-tokens // PAGE)
