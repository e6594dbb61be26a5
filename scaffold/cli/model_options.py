"""`--model-option`: which worker takes each name, and which of them a run must record."""

import inspect
from typing import Any

import scaffold.workers
from scaffold import ConfigError
from scaffold.cli.options import SAMPLING_FLAGS, Options

_ONLY_AS_FLAGS = {
    "model": "--model",
    "base_url": "--base-url",
    "engine": "--engine",
    "num_gpus": "--num-gpus",
}
_ALSO_FLAGS = {
    "device": "device",
    "dtype": "dtype",
    "quantization": "quantization",
    "tensor_parallel": "num_gpus",
}
_OF_ONE_MODEL = {"tokenizer", "revision"}

# These change no answer, or only in ways that the worker's fingerprint shows. Some hold secrets.
_UNRECORDED = {
    *("api_key", "max_concurrency", "max_retries", "same_as", "timeout"),
    *("api", "requests_per_minute", "tokens_per_minute"),
    *("device", "dtype", "model_kwargs", "revision", "trust_remote_code"),
    *("batching", "kv_cache_tokens", "max_batch_size", "memory_fraction"),
    *("process", "quantization", "tensor_parallel"),
}


def speak_of_a_local_model(options: Options) -> bool:
    if options.given("engine", *_ALSO_FLAGS.values()):
        return True
    names = options.model_settings.keys()
    return bool(names and (names & _arguments(remote=False)) - _arguments(remote=True))


def check_model_options(options: Options, *, remote: bool) -> None:
    settings = options.model_settings
    for name in settings:
        if name in _ONLY_AS_FLAGS:
            raise ConfigError(f"--model-option cannot set {name}. Use {_ONLY_AS_FLAGS[name]}.")
        # vLLM has hundreds of options, and its worker checks them.
        if options.engine != "vllm" and name not in (known := _arguments(remote=remote)):
            kind = "a server's" if remote else "a local"
            raise ConfigError(
                f"There is no option {name!r} for {kind} model. Try {', '.join(sorted(known))}."
            )
    flags = {name: flag for name, flag in _ALSO_FLAGS.items() if name in settings}
    flags |= {
        f"defaults' {name}": name for name in SAMPLING_FLAGS if name in options.model_defaults
    }
    for name, flag in flags.items():
        if options.given(flag):
            raise ConfigError(
                f"--{flag.replace('_', '-')} and --model-option both set {name}. Drop one of them."
            )


def arguments_for(options: Options, tag: str) -> dict[str, Any]:
    settings = options.model_settings.items()
    return {n: value for n, value in settings if tag == "generation" or n not in _OF_ONE_MODEL}


def recorded(options: Options) -> dict[str, Any]:
    if options.engine == "vllm":  # Its fingerprint shows all the others, and some hold secrets.
        return {"defaults": options.model_defaults} if options.model_defaults else {}
    return {n: value for n, value in options.model_settings.items() if n not in _UNRECORDED}


def _arguments(*, remote: bool) -> set[str]:
    worker = scaffold.workers.OpenAIWorker if remote else scaffold.workers.LocalWorker
    # A client is an object, which no command line can give.
    return inspect.signature(worker).parameters.keys() - {"client", *_ONLY_AS_FLAGS}
