"""From flags to workers, and from those to a `ScaffoldingLlm`."""

import inspect
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import scaffold.workers
from scaffold import ConfigError, ScaffoldingLlm, ToolListTask, Worker
from scaffold.cli.model_options import arguments_for, check_model_options, speak_of_a_local_model
from scaffold.cli.money import meter_of
from scaffold.cli.options import Options, parse_settings
from scaffold.cli.terminal import note
from scaffold.cli.user_code import is_file, own_worker
from scaffold.controllers.registry import METHODS
from scaffold.core.contracts.controller import AnyController, run
from scaffold.core.scheduler.cost import Meter

_GIB = 2**30

# Apache-licensed and ungated, best first, each with the memory that it needs with its cache.
# A CPU is limited by speed long before memory.
_DEFAULTS = {
    "gpu": [
        (14 * _GIB, "Qwen/Qwen3-4B-Instruct-2507"),
        (5 * _GIB, "Qwen/Qwen2.5-1.5B-Instruct"),
        (0, "HuggingFaceTB/SmolLM2-360M-Instruct"),
    ],
    "cpu": [
        (5 * _GIB, "HuggingFaceTB/SmolLM2-360M-Instruct"),
        (0, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ],
}


@contextmanager
def open_workers(options: Options) -> Iterator[dict[str, Worker]]:
    """The workers of --model, --worker, --reward-model and --mcp, by tag.

    Those that are quick to fail come before the models that are slow to load.
    """
    meter_of(options)
    specs = {"generation": options.model, **options.more_workers}
    models = {tag: spec for tag, spec in specs.items() if spec is None or not is_file(spec)}
    reward = options.reward_model
    loads_reward = reward is not None and not is_file(reward)
    reward_options = parse_settings(options.reward_option or ())
    if reward_options and not loads_reward:
        raise ConfigError("--reward-option needs --reward-model with a hub name or a folder.")
    url = _server_url(options, list(models.values()))
    if options.model_option and not models:
        raise ConfigError("--model-option is for a model that is given by its name or folder.")
    check_model_options(options, remote=bool(url))
    local = options.given("device", "dtype")
    own = options.given("engine", "quantization")  # The reward model does not take these.
    if (url or not models) and (
        idle := ({} if loads_reward else local) | own | options.given("num_gpus")
    ):
        flag = next(iter(idle)).replace("_", "-")
        raise ConfigError(f"--{flag} is for a local model, and these flags load none.")
    if options.engine == "vllm" and options.device and not loads_reward:
        raise ConfigError("vLLM takes no --device. Choose its GPUs with CUDA_VISIBLE_DEVICES.")
    own |= options.given("dtype") if options.engine == "vllm" else local
    if not url and options.model in METHODS and not os.path.isdir(str(options.model)):
        raise ConfigError(f"-m is --model. For a method, write --method {options.model}.")

    with ExitStack() as stack:
        workers: dict[str, Worker] = {}
        for tag, server in options.tool_servers.items():
            workers[tag] = stack.enter_context(scaffold.workers.MCPWorker(server))
            _check_tools(workers[tag])
        for tag, spec in (specs | {"reward": reward}).items():
            if spec is not None and is_file(spec):
                workers[tag] = stack.enter_context(own_worker(spec))
        for tag, spec in models.items():
            worker = scaffold.workers.load_worker(
                spec or model_name(options),
                base_url=url,
                num_gpus=options.num_gpus,
                **({} if url else own),
                **arguments_for(options, tag),
            )
            workers[tag] = stack.enter_context(worker)
        if reward is not None and loads_reward:
            workers["reward"] = stack.enter_context(_load_reward(reward, local | reward_options))
        yield workers


@contextmanager
def open_llm(
    options: Options,
    controller: AnyController,
    workers: Mapping[str, Worker],
    defaults: Mapping[str, Any],
    journal: Path | None = None,
    meter: Meter | None = None,
) -> Iterator[ScaffoldingLlm]:
    """While it is open, the workers of --model and --worker have these `defaults` too.

    Those that are there for the default model's sake go to it alone. A command that opens
    several passes one `meter` to all, so that they share --max-cost.
    """
    asked = {key: value for key, value in defaults.items() if key not in options.implied_sampling}
    by_tag = {"generation": defaults, **dict.fromkeys(options.more_workers, asked)}
    with ExitStack() as stack:
        for tag, added in by_tag.items():
            if added:
                before = workers[tag].defaults
                _set_defaults(workers[tag], {**before, **added})
                stack.callback(_set_defaults, workers[tag], before)
        llm = ScaffoldingLlm(controller, workers, journal=journal, **options.scheduling)
        stack.enter_context(llm)
        if meter := meter or meter_of(options):
            llm._use_meter(meter)
        yield llm


def model_name(options: Options) -> str:
    return options.model or _announce_default(options.model_settings.get("device", options.device))


def default_model(kind: str, memory: int) -> str:
    """The best default for a "gpu" or "cpu" with this many bytes."""
    return next(name for needed, name in _DEFAULTS[kind] if memory >= needed)


def _server_url(options: Options, models: Collection[str | None]) -> str | None:
    """The server that has these models, or None if they are local. None is the default model.

    OPENAI_BASE_URL is often set for other programs. So it never takes prompts off the machine
    when the flags speak of a local model, and it is announced when it does.
    """
    if options.base_url:
        if not models or None in models:
            raise ConfigError("--base-url needs --model, the name that the server knows.")
        return options.base_url
    url = os.environ.get("OPENAI_BASE_URL")
    if not url or options.base_url == "" or speak_of_a_local_model(options):
        return None
    if not models or any(model is None or os.path.isdir(model) for model in models):
        return None
    host = urlsplit(url).netloc.rpartition("@")[2]
    note(f'Using the server at {host} (OPENAI_BASE_URL). For a local model, add --base-url "".')
    return url


def _set_defaults(worker: Worker, defaults: Mapping[str, Any]) -> None:
    try:
        object.__setattr__(worker, "defaults", defaults)  # The worker may be frozen.
    except AttributeError:
        raise ConfigError(
            f"The sampling flags cannot be added to {type(worker).__name__}.defaults. "
            "Make it a plain attribute."
        ) from None


def _check_tools(worker: Worker) -> None:
    """Fail once and before the model loads, not in every row."""
    with ScaffoldingLlm(lambda prompt: run(ToolListTask()), {"tools": worker}) as llm:
        llm.generate("")


def _load_reward(model: str, arguments: dict[str, Any]) -> Worker:
    known = list(inspect.signature(scaffold.workers.LocalRewardWorker).parameters)[1:]
    if unknown := [name for name in arguments if name not in known]:
        raise ConfigError(f"There is no reward option {unknown[0]!r}. Try {', '.join(known)}.")
    return scaffold.workers.LocalRewardWorker(model, **arguments)


@cache
def _announce_default(device: str | None) -> str:
    model = default_model(*_hardware(device))
    note(f"Using {model}. Choose another with --model.")
    return model


def _hardware(device: str | None) -> tuple[str, int]:
    """Total memory, not free memory, so that a resumed run picks the same model."""
    import psutil
    import torch

    if (device or "cuda").startswith("cuda") and torch.cuda.is_available():
        return "gpu", torch.cuda.get_device_properties(device).total_memory
    memory = psutil.virtual_memory().total
    if device in (None, "mps") and torch.backends.mps.is_available():
        return "gpu", memory // 2  # It shares this with everything else.
    return "cpu", memory
