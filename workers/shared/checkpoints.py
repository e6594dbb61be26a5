"""What a folder or a hub repository holds, as far as that decides how to load it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.utils.hub import cached_file
from transformers.utils.import_utils import is_peft_available

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


class Checkpoint(NamedTuple):
    model_type: str | None
    needs_image_class: bool  # It writes text, but transformers lists it only among image models.
    base_with_tokenizer: str | None  # The base model of an adapter that has no tokenizer.


def find_checkpoint(name: str, whereabouts: Mapping[str, Any]) -> Checkpoint:
    """A file that is missing or out of reach is left for `from_pretrained` to report."""
    config, base = _read(name, "config.json", whereabouts), None
    if not config and (adapter := _read(name, "adapter_config.json", whereabouts)):
        if not is_peft_available():
            raise ValueError("It is a PEFT adapter, which needs `pip install peft`.")
        if not (base := adapter.get("base_model_name_or_path")):
            raise ValueError("Its adapter_config.json must give a base_model_name_or_path.")
        config = _read(base, "config.json", {**whereabouts, "revision": None, "subfolder": ""})
        if any(_find(name, file, whereabouts) for file in _TOKENIZER_FILES):
            base = None
    kind = config.get("model_type")
    is_causal = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or (
        whereabouts.get("trust_remote_code")
        and "AutoModelForCausalLM" in config.get("auto_map", ())
    )
    reads_images = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    needs_image_class = reads_images and not is_causal and not config.get("is_encoder_decoder")
    return Checkpoint(kind, needs_image_class, base)


def is_all_bfloat16(name: str, whereabouts: Mapping[str, Any]) -> bool:
    """By the tensors themselves, since a checkpoint whose config says bf16 may hold fp32 norms."""
    index = _read(name, "model.safetensors.index.json", whereabouts).get("weight_map", {})
    for shard in set(index.values()) or ["model.safetensors"]:
        if (path := _find(name, shard, whereabouts)) is None:
            return False
        with safe_open(path, "pt") as file:
            if any(file.get_slice(key).get_dtype() != "BF16" for key in file.keys()):  # noqa: SIM118
                return False
    return _find(name, "adapter_config.json", whereabouts) is None


def _read(name: str, file: str, whereabouts: Mapping[str, Any]) -> dict[str, Any]:
    path = _find(name, file, whereabouts)
    return json.loads(Path(path).read_bytes()) if path else {}


def _find(name: str, file: str, whereabouts: Mapping[str, Any]) -> str | None:
    try:
        return cached_file(name, file, **whereabouts)
    except OSError:
        return None
