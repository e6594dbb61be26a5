"""Token counts, from each server's own form of them."""

from scaffold.core.contracts.partial import PartialGeneration
from scaffold.workers.remote.connection import Json


def read_usage(chunk: Json, partial: PartialGeneration) -> int | None:
    """Fill in the counts that the chunk has, and return its count of generated tokens."""
    usage = chunk.get("usage") or (chunk.get("x_groq") or {}).get("usage")
    if not usage:
        if not (timings := chunk.get("timings")):  # llama-server's running count.
            return None
        partial.cached_tokens = timings.get("cache_n", 0)
        partial.prompt_tokens = timings.get("prompt_n", 0) + partial.cached_tokens
        return _first(timings, "predicted_n")
    prompt = _first(usage, "prompt_tokens", "input_tokens")
    written = _first(usage, "completion_tokens", "output_tokens")
    thought = _first(
        usage,
        "completion_tokens_details.reasoning_tokens",
        "output_tokens_details.reasoning_tokens",
        "reasoning_tokens",
    )
    # Gemini and xAI charge for thoughts, but count them only in the total.
    apart = max(0, _first(usage, "total_tokens") - prompt - written) if prompt else 0
    partial.prompt_tokens = prompt
    partial.reasoning_tokens = thought or apart
    partial.cached_tokens = _first(
        usage,
        "prompt_tokens_details.cached_tokens",
        "input_tokens_details.cached_tokens",
        "prompt_cache_hit_tokens",
        "cached_tokens",
        "num_cached_tokens",
    )
    return written + apart


def _first(counts: Json, *paths: str) -> int:
    for path in paths:
        outer, _, name = path.rpartition(".")
        if count := ((counts.get(outer) or {}) if outer else counts).get(name):
            return int(count)
    return 0
