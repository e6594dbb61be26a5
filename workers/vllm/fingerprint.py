"""Tells one vLLM engine's answers from another's. The weights are read from their files."""

import hashlib
import json
import os
import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scaffold.core.identity.subject import unknown
from scaffold.workers.vllm.launch import Setup

# These change no answer beyond rounding, or only in ways that the digest shows otherwise.
_INCIDENTAL = {
    *("model", "tokenizer", "revision", "tokenizer_revision", "dtype", "quantization"),
    *("download_dir", "hf_token", "trust_remote_code", "max_model_len", "max_logprobs"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "cpu_offload_gb", "block_size"),
    *("max_num_seqs", "max_num_batched_tokens", "num_gpu_blocks_override"),
    *("enable_prefix_caching", "enable_chunked_prefill", "enforce_eager", "compilation_config"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("enable_expert_parallel", "distributed_executor_backend", "use_tqdm_on_load"),
}
_OTHER_WEIGHTS = ("*.bin", "*.pt", "*.gguf")


def fingerprint(setup: Setup, options: Mapping[str, Any]) -> str:
    model, tokenizer = setup.config.model_config, setup.tokenizer
    kind = f"vllm-{model.hf_config.model_type}"
    files = _file_digests(model)
    if not files:
        return unknown(f"{kind}-{secrets.token_hex(8)}", "weights that are not in local files")
    sampling = model.try_get_generation_config()
    sampling.pop("transformers_version", None)
    parts = [
        files,
        sampling,
        [tokenizer.get_vocab(), tokenizer.chat_template],
        [model.dtype, model.quantization, setup.context],
        {name: value for name, value in options.items() if name not in _INCIDENTAL},
    ]
    text = json.dumps(parts, sort_keys=True, default=repr)
    return f"{kind}-{hashlib.blake2b(text.encode(), digest_size=12).hexdigest()}"


def _file_digests(model: Any) -> list[str]:
    """Of the config, the model's code and its weights, wherever they lie."""
    from huggingface_hub import try_to_load_from_cache

    if is_local := os.path.isdir(model.model):
        folder = Path(model.model)
    elif isinstance(
        config := try_to_load_from_cache(model.model, "config.json", revision=model.revision), str
    ):
        folder = Path(config).parent
    else:
        return []
    weights = [*folder.glob("*.safetensors")] or [
        path for pattern in _OTHER_WEIGHTS for path in folder.glob(pattern)
    ]
    if not weights:  # With `download_dir` they are elsewhere, but the folder is named by a commit.
        return [] if is_local else [folder.name]
    others = [*folder.glob("config.json"), *folder.glob("model*.py")]
    with ThreadPoolExecutor() as threads:
        return list(threads.map(_sha256, sorted(weights + others)))


def _sha256(path: Path) -> str:
    target = path.resolve()
    if target.parent.name == "blobs" and len(target.name) == 64:  # The hub's cache has done it.
        return target.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
