"""The flags that the commands share."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from scaffold import ConfigError
from scaffold.controllers.registry import METHODS


def flag(panel: str, text: str, *names: str, **settings: Any) -> Any:
    if "min" in settings:
        settings["metavar"] = "N"
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **settings)


model_flag = functools.partial(flag, "Model")
method_flag = functools.partial(flag, "Method")
sampling_flag = functools.partial(flag, "Sampling")
limit_flag = functools.partial(flag, "Limits")

SAMPLING_FLAGS = ("system", "max_tokens", "temperature", "top_p", "reasoning_effort")

# The default models are small, and at temperature 1 the smallest write nonsense.
_DEFAULT_MODELS_SAMPLING = {"temperature": 0.7, "top_p": 0.9}

_METHOD_NAMES = f"{', '.join(METHODS)}, or path/to/file.py:name"

OneMethod = Annotated[str, method_flag(f"{_METHOD_NAMES}. Default: sample.", "--method")]
Width = Annotated[int | None, method_flag("How many samples, beams or rounds.", "-n", min=1)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Journal = Annotated[
    Path | None, typer.Option(help="Record every model call here, and replay those it holds.")
]


def methods_flag(default: str) -> Any:
    several = "Repeat it, or use commas. NAME=METHOD gives one another name."
    return method_flag(
        f"{_METHOD_NAMES}. {several} Default: {default}.", "--method", metavar="METHOD,..."
    )


@dataclass(frozen=True)
class Options:
    """Each field is a flag of every command that is wrapped in `shared_options`."""

    model: Annotated[
        str | None,
        model_flag(
            "A hub name, a folder, a server's model, or a worker as path/to/file.py:name. "
            "Default: one that fits this machine.",
            "--model",
            "-m",
        ),
    ] = None
    model_option: Annotated[
        list[str] | None,
        model_flag("An argument of the model's worker. Repeatable.", metavar="NAME=VALUE"),
    ] = None
    base_url: Annotated[
        str | None, model_flag("An OpenAI-compatible server. Default: $OPENAI_BASE_URL.")
    ] = None
    reward_model: Annotated[
        str | None, model_flag("A local reward model or file.py:name, for the methods that score.")
    ] = None
    reward_option: Annotated[
        list[str] | None,
        model_flag("An argument of LocalRewardWorker. Repeatable.", metavar="NAME=VALUE"),
    ] = None
    worker: Annotated[
        list[str] | None,
        model_flag(
            "A further worker, for the tasks with this tag. MODEL is as for --model. Repeatable.",
            metavar="TAG=MODEL",
        ),
    ] = None
    engine: Annotated[
        str | None, model_flag("What runs a local model: local, which is our own engine, or vllm.")
    ] = None
    device: Annotated[str | None, model_flag("For local models: cpu, cuda, cuda:1 or mps.")] = None
    dtype: Annotated[str | None, model_flag("For local models: float32, bfloat16, ...")] = None
    quantization: Annotated[
        str | None,
        model_flag("int8 halves a local model's memory on a CPU. vLLM has its own methods."),
    ] = None
    num_gpus: Annotated[int | None, model_flag("Split the model over GPUs.", min=1)] = None
    option: Annotated[
        list[str] | None,
        method_flag(
            "Set an option of the method. Repeatable.", "--option", "-O", metavar="NAME=VALUE"
        ),
    ] = None
    mcp: Annotated[
        list[str] | None,
        method_flag("An MCP server, for --method tools. Repeatable.", metavar="COMMAND|URL"),
    ] = None
    system: Annotated[str | None, sampling_flag("The system message.")] = None
    max_tokens: Annotated[int | None, sampling_flag("The most tokens a sample.", min=1)] = None
    temperature: Annotated[float | None, sampling_flag("0 is greedy.", min=0)] = None
    top_p: Annotated[float | None, sampling_flag("Nucleus sampling.", min=0, max=1)] = None
    reasoning_effort: Annotated[
        str | None, sampling_flag("How long a model thinks: low, medium, high.", metavar="LEVEL")
    ] = None
    seed: Annotated[
        int | None,
        sampling_flag(
            "Repeat the random draws. In half precision, another batch can still change a sample.",
            metavar="N",
        ),
    ] = None
    token_budget: Annotated[
        int | None, limit_flag("The most tokens a prompt, over all its samples.", min=1)
    ] = None
    timeout: Annotated[float | None, limit_flag("The most seconds a prompt.", metavar="N")] = None
    prices: Annotated[
        list[str] | None,
        limit_flag(
            "The cost of a million tokens: input=2.5,output=10,cached=0.25. "
            "For a --worker, write TAG.input=...",
            metavar="NAME=PRICE,...",
        ),
    ] = None
    max_cost: Annotated[
        float | None, limit_flag("Stop once the command has spent this, at --prices.", min=0)
    ] = None

    @property
    def sampling(self) -> dict[str, Any]:
        """The fields of `GenerationTask` that the flags set, or that the default model needs."""
        return self.implied_sampling | self.given(*SAMPLING_FLAGS)

    @property
    def implied_sampling(self) -> dict[str, Any]:
        """The part of `sampling` that no flag asked for."""
        implied = {} if self.model else _DEFAULT_MODELS_SAMPLING
        asked = self.given(*implied) | self.model_defaults
        return {name: value for name, value in implied.items() if name not in asked}

    @property
    def model_settings(self) -> dict[str, Any]:
        """The arguments of the model's worker that --model-option sets."""
        return parse_settings(self.model_option or (), texts=("api_key", "revision", "tokenizer"))

    @property
    def model_defaults(self) -> dict[str, Any]:
        defaults = self.model_settings.get("defaults") or {}
        if not isinstance(defaults, dict):
            raise ConfigError("""--model-option defaults takes JSON, such as '{"top_k": 20}'.""")
        return defaults

    @property
    def scheduling(self) -> dict[str, Any]:
        """The arguments of `ScaffoldingLlm` that the flags set."""
        return self.given("seed", "timeout", "token_budget")

    @property
    def settings(self) -> dict[str, Any]:
        """The method's own arguments."""
        return parse_settings(self.option or ())

    @property
    def tool_servers(self) -> dict[str, str]:
        """Each --mcp by its worker's tag: "tools", "tools-2" and so on."""
        servers = enumerate(self.mcp or (), 1)
        return {"tools" if place == 1 else f"tools-{place}": server for place, server in servers}

    @property
    def more_workers(self) -> dict[str, str]:
        """Each --worker by its tag."""
        taken = {"generation": "--model", "reward": "--reward-model"}
        taken |= dict.fromkeys(self.tool_servers, "--mcp")
        models = {}
        for pair in self.worker or ():
            tag, _, model = pair.partition("=")
            if not (tag and model):
                raise ConfigError(f"--worker is TAG=MODEL or TAG=file.py:name, not {pair!r}.")
            if tag in taken:
                raise ConfigError(f"--worker {pair}: the tag {tag!r} belongs to {taken[tag]}.")
            models[tag], taken[tag] = model, "another --worker"
        return models

    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass(frozen=True)
class ManyOptions(Options):
    """For the commands that answer many prompts."""

    max_parallel_requests: Annotated[
        int, limit_flag("The most prompts at once. Default: 64.", min=1)
    ] = 64

    @property
    def scheduling(self) -> dict[str, Any]:
        return super().scheduling | self.given("max_parallel_requests")


def parse_settings(pairs: Iterable[str], texts: Container[str] = ()) -> dict[str, Any]:
    """NAME=VALUE pairs. A value is JSON if it can be and is not one of `texts`, and else text."""
    settings = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise ConfigError(f"An option is NAME=VALUE, such as early_stop=false, not {pair!r}.")
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            value = None if text == "None" else text
        name = name.replace("-", "_")
        settings[name] = text if name in texts else value
    return settings


def shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each parameter that is a dataclass, such as `Options`, into a flag for each field."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)
    }
    flags = [
        inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type
        )
        for group in groups.values()
        for field in dataclasses.fields(group)
    ]

    @functools.wraps(command)
    def with_flags(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        command(**values)

    own = [parameter for parameter in parameters if parameter.name not in groups]
    with_flags.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    return with_flags
