"""Starts vLLM's engine, with the settings that a worker depends on."""

import asyncio
import dataclasses
import difflib
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from scaffold.core.base.errors import ConfigError, WorkerError, describe
from scaffold.workers.vllm import child_main

# vLLM's processes inherit these. A variable that the user has set wins.
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # Or its processes may listen on the machine's public address.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # A fork could copy a lock that the loop holds.
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # The commands print their answers on stdout.
}

_DO_IT_HERE = "The worker itself renders prompts and reads thoughts, tool calls and schemas"
_REFUSED = {
    "tensor_parallel_size": "Pass tensor_parallel",
    "generation_config": "Pass defaults",
    "override_generation_config": "Pass defaults",
    "seed": "Pass seed= to ScaffoldingLlm or to generate()",
    "reasoning_parser": _DO_IT_HERE,
    "skip_tokenizer_init": _DO_IT_HERE,
    "structured_outputs_config": _DO_IT_HERE,
}


class Setup(NamedTuple):
    config: Any  # vLLM's `VllmConfig`.
    tokenizer: Any
    context: int  # A started engine lowers `max_model_len` if its cache cannot hold this much.


def check_options(options: Mapping[str, Any]) -> None:
    for name in options.keys() & _REFUSED.keys():
        raise ConfigError(f"VllmWorker does not take {name}. {_REFUSED[name]}.")


def configure(options: Mapping[str, Any]) -> Setup:
    """All that can be checked before the weights are loaded."""
    vllm = _import_vllm()
    _check_names(options, [field.name for field in dataclasses.fields(vllm.AsyncEngineArgs)])
    usual = {
        "max_logprobs": -1,  # No limit.
        "max_model_len": -1,  # As much of the model's context as the cache can hold.
        "seed": secrets.randbits(31),  # With vLLM's 0, every run would draw the same samples.
        "structured_outputs_config": vllm.config.StructuredOutputsConfig(backend="guidance"),
        "tokenizer_mode": "hf",
    }
    try:
        config = vllm.AsyncEngineArgs(**usual | dict(options)).create_engine_config()
    except Exception as error:
        raise ConfigError(f"vLLM cannot load {options['model']!r}. {describe(error)}") from error
    return Setup(config, _load_tokenizer(config.model_config), config.model_config.max_model_len)


def launch(setup: Setup) -> Any:
    """Load the weights, and return vLLM's `AsyncLLM`."""
    from vllm.v1.engine.async_llm import AsyncLLM

    try:
        with _own_main_module(), _no_running_loop():
            return AsyncLLM.from_vllm_config(setup.config, disable_log_stats=True)
    except Exception as error:
        raise WorkerError(
            f"vLLM could not start, and its log above says why. {describe(error)}"
        ) from error


def _import_vllm() -> ModuleType:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        import vllm.config
    except ImportError as error:
        raise ConfigError(
            f"VllmWorker needs vLLM, which this Python cannot import ({describe(error)}). "
            "Install the build for your hardware: https://docs.vllm.ai"
        ) from error
    module: ModuleType = vllm
    return module


def _check_names(options: Mapping[str, Any], known: list[str]) -> None:
    for name in options.keys() - known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else "It takes those of its AsyncEngineArgs."
        raise ConfigError(f"vLLM has no option {name!r}. {hint}")


def _load_tokenizer(model: Any) -> Any:
    from transformers import AutoTokenizer

    from scaffold.workers.shared.pretrained import from_pretrained

    options = {
        "revision": model.tokenizer_revision,
        "token": model.hf_token,
        "trust_remote_code": model.trust_remote_code,
    }
    return from_pretrained(AutoTokenizer, model.tokenizer, options)


@contextmanager
def _own_main_module() -> Iterator[None]:
    """A spawned process runs its parent's main module again, and a script would load twice."""
    main = vars(sys.modules["__main__"])
    ours = {"__file__": child_main.__file__, "__spec__": None}
    theirs = {name: main[name] for name in ours if name in main}
    main.update(ours)
    try:
        yield
    finally:
        main.update(theirs)
        for name in ours.keys() - theirs.keys():
            del main[name]


@contextmanager
def _no_running_loop() -> Iterator[None]:
    """vLLM ties itself to the loop that it finds, such as a notebook's. It must run on ours."""
    running = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(running)
