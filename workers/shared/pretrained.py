"""Loads a model and its tokenizer on the best device there is, for every local worker."""

import hashlib
import os
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from scaffold.core.base.errors import ConfigError, WorkerError, describe
from scaffold.workers.shared.checkpoints import find_checkpoint, is_all_bfloat16
from scaffold.workers.shared.devices import pick_device, pick_dtype

# The options of `from_pretrained` that say how to reach any repository, and where to look in one.
_ACCESS = ("token", "cache_dir", "local_files_only", "proxies", "trust_remote_code")
_PLACE = ("revision", "subfolder", "gguf_file")


@dataclass(frozen=True)
class Loaded:
    model: Any
    tokenizer: Any
    name: str
    is_narrow: bool = False  # It was asked for in fp32, and is still its checkpoint's bf16.

    def fingerprint(self) -> str:
        """A digest of the model and the tokenizer as they are now, wherever they came from."""
        digest = hashlib.blake2b(digest_size=12)
        config = self.model.config.to_dict()
        for incidental in ("_name_or_path", "transformers_version"):
            config.pop(incidental, None)
        stated = getattr(self.model, "generation_config", None)
        sampling = {} if stated is None else stated.to_diff_dict()
        sampling.pop("transformers_version", None)
        adapters = adapter_settings(filter(is_adapter, self.model.modules()))
        text = (len(self.tokenizer), self.tokenizer.chat_template)
        settings = (sorted(config.items()), sorted(sampling.items()), adapters, text)
        digest.update(ascii(settings).encode())
        for name, tensor in self.model.state_dict().items():
            digest.update(ascii((name, summarise(tensor))).encode())
        return f"{self.model.config.model_type}-{digest.hexdigest()}"


def is_adapter(module: torch.nn.Module) -> bool:
    return hasattr(module, "disable_adapters") and hasattr(module, "base_layer")


def adapter_settings(layers: Iterable[Any]) -> list[object]:
    """What decides the output of PEFT's layers, besides their weights."""
    return [
        (layer.active_adapters, layer.disable_adapters, getattr(layer, "scaling", None))
        for layer in layers
    ]


def load(
    model: Any,
    *,
    auto_class: Any,
    tokenizer: Any = None,
    device: Any = None,
    dtype: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    model_kwargs: Mapping[str, Any] | None = None,
    widened_later: Collection[str] = (),
) -> Loaded:
    """`model` is a hub name, a folder or a loaded model. A loaded one is never changed.

    For the types of model in `widened_later`, the caller takes on widening bf16 weights to fp32.
    """
    is_narrow = False
    options = {"revision": revision, "trust_remote_code": trust_remote_code, **(model_kwargs or {})}
    if isinstance(model, torch.nn.Module) and hasattr(model, "config"):
        _check_as_loaded(model, device, dtype, model_kwargs)
        name = getattr(model.config, "name_or_path", "")
        if tokenizer is None and not name:
            raise ConfigError("This model does not name its tokenizer. Pass tokenizer=.")
    elif isinstance(model, str | os.PathLike):
        name = os.path.expanduser(model)
        place = pick_device(device)
        stated = options.pop("torch_dtype", None) or options.get("dtype")  # Its older name.
        if stated is not None and dtype is not None:
            raise ConfigError("The dtype is given twice: as an argument and in model_kwargs.")
        options["dtype"] = stated or pick_dtype(dtype, place)
        if not options.keys() & {"device_map", "distributed_config"}:
            options["device_map"] = place  # Each tensor goes from the file to the device.
            # Kernels from the hub would replace the layers that the engine fuses itself.
            options.setdefault("use_kernels", "kernel_config" in options)
        with _loading(name):
            source = find_checkpoint(name, whereabouts(options))
        if auto_class is AutoModelForCausalLM and source.needs_image_class:
            auto_class = AutoModelForImageTextToText
        is_plain = set(model_kwargs or ()) <= {*_ACCESS, *_PLACE} - {"gguf_file"}
        if is_plain and options["dtype"] == torch.float32 and source.model_type in widened_later:
            with _loading(name):
                is_narrow = is_all_bfloat16(name, whereabouts(options))
            options["dtype"] = torch.bfloat16 if is_narrow else torch.float32
        model = from_pretrained(auto_class, name, options)
        if tokenizer is None:
            tokenizer = source.base_with_tokenizer
    else:
        raise ConfigError(
            f"model must be a hub name, a folder or a loaded model, not {reprlib.repr(model)}."
        )

    if tokenizer is None:
        tokenizer = from_pretrained(AutoTokenizer, name, whereabouts(options))
    elif isinstance(tokenizer, str | os.PathLike):
        access = {key: options[key] for key in _ACCESS if key in options}
        tokenizer = from_pretrained(AutoTokenizer, os.path.expanduser(tokenizer), access)
    return Loaded(model, tokenizer, name or type(model).__name__, is_narrow)


def whereabouts(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a model's options that its tokenizer and its config need too."""
    return {key: options[key] for key in (*_ACCESS, *_PLACE) if key in options}


def _check_as_loaded(model: Any, device: Any, dtype: Any, model_kwargs: object) -> None:
    place = model.device if device in (None, "auto") else pick_device(device)
    moved = place.type != model.device.type or place.index not in (None, model.device.index or 0)
    cast = dtype not in (None, "auto") and pick_dtype(dtype, model.device) != model.dtype
    if moved or cast or model_kwargs:
        raise ConfigError(
            f"A loaded model is used as it is ({model.dtype} on {model.device}). "
            "Convert it yourself, or pass its name with device, dtype and model_kwargs."
        )


def from_pretrained(auto_class: Any, name: str, options: Mapping[str, Any]) -> Any:
    with _loading(name):
        return auto_class.from_pretrained(name, **options)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    if name.startswith((".", os.sep)) and not os.path.isdir(name):
        raise ConfigError(f"There is no folder {name!r}.")
    try:
        yield
    except Exception as error:
        kind = ConfigError if isinstance(error, OSError | ValueError | TypeError) else WorkerError
        raise kind(f"Could not load {name!r}. {describe(error)}") from error


def summarise(tensor: Any) -> object:
    """A checksum, and some values in case two were swapped. It runs at the speed of memory."""
    if hasattr(tensor, "summary"):  # A packed weight, which took it from the original.
        return tensor.summary
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if hasattr(tensor, "__tensor_flatten__"):  # A quantised tensor wraps plain ones.
        return [summarise(getattr(tensor, part)) for part in tensor.__tensor_flatten__()[0]]
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.is_quantized:
        return type(tensor).__name__
    data = tensor.detach().reshape(-1).view(torch.uint8)
    sample = data[:: len(data) // 64 | 1].tolist()
    if len(data) % 4 == 0 and data.storage_offset() % 4 == 0:
        data = data.view(torch.int32)
    return tensor.dtype, tensor.shape, data.sum(dtype=data.dtype).item(), sample
