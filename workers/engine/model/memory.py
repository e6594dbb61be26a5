"""How large the KV pool may be."""

from collections import Counter

import torch

from scaffold.core.base.errors import ConfigError
from scaffold.workers.engine.model.paged import Layer
from scaffold.workers.engine.options import Options
from scaffold.workers.engine.scheduling.prefix_tree import PAGE
from scaffold.workers.shared.devices import card_of, free_bytes

_GPU_FRACTION = 0.7  # The rest is for activations, a reward model's too.
_GPU_RESERVE = 3 * 2**30  # On a full card they get this many bytes, or else half of what is free.
_GPU_PLENTY = 10 * 2**30  # On a large card they get no more than this.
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
        elif card_of(layers[0].device) is not None:
            spare = max(fits - _GPU_RESERVE // max(cost.values()), fits // 2)
            ample = max(int(fits * _GPU_FRACTION), fits - _GPU_PLENTY // max(cost.values()))
            share = min(ample, spare) // (1 + options.neighbours)
            tokens = min(share, batch_size * context)
        else:
            usual = min(int(fits * _HOST_FRACTION), _HOST_TOKENS)
            tokens = max(usual, min(int(fits * _HOST_FRACTION_FOR_A_CONTEXT), context))
    if not 0 < tokens <= fits:
        raise ConfigError(
            f"Beside the model there is memory for a cache of {fits:,} tokens, and {tokens:,} "
            "will not do. Change kv_cache_tokens or memory_fraction, or use a smaller model."
        )
    return -(-tokens // PAGE)


def yielding_cards(layers: list[Layer], options: Options) -> tuple[int, ...]:
    """The GPUs on which the cache gives way to a later worker. A size that the user set stays."""
    cards = {card for layer in layers if (card := card_of(layer.device)) is not None}
    if not cards or options.kv_cache_tokens or options.memory_fraction:
        return ()
    return tuple(range(options.tensor_parallel) if options.tensor_parallel > 1 else cards)
