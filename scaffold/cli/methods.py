"""From --method, -n and --option to controllers."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from scaffold import ConfigError
from scaffold.cli.options import Options, parse_settings
from scaffold.cli.user_code import is_file, own_controller, takes_n
from scaffold.controllers import Sample, ToolUse, registry
from scaffold.controllers.base.method import ROLES, nested_in, sampling_of
from scaffold.core.contracts.controller import AnyController
from scaffold.core.contracts.tasks import GenerationTask, check_sampling

_HOW_IT_SAMPLES = {
    "temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty",
    "repetition_penalty", "logprobs", "optional",
}  # fmt: skip


@dataclass(frozen=True)
class Method:
    """A controller, and the flags that it was made from.

    Attributes:
        name: What a report or a client calls it.
        spec: A built-in name, or `path/to/file.py:name`.
    """

    name: str
    spec: str
    n: int | None
    options: Options
    controller: AnyController

    @property
    def width(self) -> int | None:
        """-n, or what it came to when it was not given."""
        name = None if is_file(self.spec) else registry.width_of(self.spec, self.options.settings)
        own = attrgetter(name)(self.controller) if name else getattr(self.controller, "n", None)
        width = self.n or own
        return width if isinstance(width, int) else None

    @property
    def worker_defaults(self) -> dict[str, Any]:
        """A user's own method need not take the sampling flags, so its workers fill them in."""
        return self.options.sampling if is_file(self.spec) else {}

    def may_use(self, tag: str) -> bool:
        """Whether it can send a task to the worker that the flags put under this tag."""
        if tag == "generation" or is_file(self.spec):
            return True
        if tag == "reward":
            return registry.needs_reward(self.controller)
        if tag in self.options.tool_servers:
            return any(isinstance(each, ToolUse) for each in nested_in(self.controller))
        values = self.options.settings.values()
        return any(tag in (value if isinstance(value, list) else [value]) for value in values)


def one_method(options: Options, spec: str, n: int | None) -> Method:
    method = build_method(options, spec, spec, n)
    _check_workers_are_used(options, [method])
    return method


def several_methods(options: Options, specs: Iterable[str], widths: Sequence[int]) -> list[Method]:
    """Each `SPEC` or `NAME=SPEC` at each width, or once if it has no width or sets its own."""
    named = _by_name(specs)
    methods = []
    for name, spec in named.items():
        own = _options_for(name, named, options)
        varies = widths and _takes_width(spec, own.settings)
        try:
            methods += [build_method(own, name, spec, n) for n in (widths if varies else [None])]
        except ConfigError as error:
            if advice := _advice_to_name_a_method(options, named, name, str(error)):
                raise ConfigError(f"{str(error).rstrip('.')}. {advice}") from None
            raise
    if max(widths, default=1) > 1 and all(method.n is None for method in methods):
        raise ConfigError(
            f"-n cannot be {max(widths)}: each method has no width, or sets its own. "
            "Try --method vote,best-of-n."
        )
    _check_workers_are_used(options, methods)
    return methods


def greedy_beside(options: Options, methods: Sequence[Method]) -> Method:
    """The baseline. It has the prompt and the limits that the methods share, at temperature 0."""
    built_in = [sampling_of(each.controller, {}) for each in methods if not is_file(each.spec)]
    first, *rest = built_in or [options.settings]
    shared = [
        f"{name}={json.dumps(value)}"
        for name, value in first.items()
        if name in GenerationTask.model_fields.keys() - _HOW_IT_SAMPLES
        and value != options.sampling.get(name)
        and all(other.get(name) == value for other in rest)
    ]
    own = dataclasses.replace(options, temperature=0.0, option=shared)
    method = build_method(own, "greedy", "sample", None)
    # Not an option, which would be a changed setting to every stored evaluation.
    sampling = sampling_of(method.controller, {"optional": ("temperature",)})
    return dataclasses.replace(method, controller=Sample(**sampling))


def build_method(options: Options, name: str, spec: str, n: int | None) -> Method:
    check_sampling("The sampling flags", options.sampling)
    if is_file(spec):
        controller = own_controller(spec, options.settings | ({} if n is None else {"n": n}))
    else:
        controller = _built_in(options, spec, n)
    return Method(name, spec, n, options, controller)


def split_commas(values: Iterable[str] | None) -> list[str]:
    """The values of a flag that may be repeated, or hold several."""
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def _built_in(options: Options, name: str, n: int | None) -> AnyController:
    if name not in registry.METHODS:
        raise ConfigError(
            f"There is no method {name!r}. The methods are {', '.join(registry.METHODS)}. "
            "Name your own as path/to/file.py:name."
        )
    settings = options.settings
    if options.reward_model is not None and registry.takes_scorer(name):
        settings.setdefault("scorer", "reward")
    for option in _tools_options(name, settings):
        if not options.mcp:
            raise ConfigError(
                "The method tools has no tools. Name a server with --mcp COMMAND or --mcp URL, "
                "or a ToolUse(tools=[...]) of your own with --method file.py:name."
            )
        settings.setdefault(option, list(options.tool_servers))
    built = registry.build_method(name, n=n, sampling=options.sampling, options=settings)
    if options.reward_model is None and registry.needs_reward(built):
        raise ConfigError(f"{name} scores with a reward model. Name one with --reward-model.")
    return built


def _by_name(specs: Iterable[str]) -> dict[str, str]:
    named = {}
    for each in specs:
        alias, _, spec = each.rpartition("=")
        name = alias or spec.rpartition(":")[2]
        if name in named:
            raise ConfigError(f"Two methods are named {name}. Write one as NAME={spec}.")
        named[name] = spec
    return named


def _options_for(name: str, names: Iterable[str], options: Options) -> Options:
    """`-O vote.early_stop=false` is for one method, and wins over `-O early_stop=true`."""
    pairs, prefixes = options.option or (), tuple(f"{each}." for each in names)
    common = [pair for pair in pairs if not pair.startswith(prefixes)]
    own = [pair.removeprefix(f"{name}.") for pair in pairs if pair.startswith(f"{name}.")]
    return dataclasses.replace(options, option=common + own)


def _advice_to_name_a_method(
    options: Options, named: Mapping[str, str], refuser: str, refusal: str
) -> str | None:
    """For an option that was given to all the methods, when only some of them take it."""

    def takes(name: str, pair: str) -> bool:
        try:
            build_method(dataclasses.replace(options, option=[pair]), name, named[name], None)
        except ConfigError:
            return False
        return True

    for pair in options.option or ():
        [key] = parse_settings([pair])
        is_refused = re.search(rf"\b{re.escape(key)}\b", refusal) and not takes(refuser, pair)
        if is_refused and (takers := [name for name in named if takes(name, pair)]):
            flags = " ".join(f"-O {name}.{pair}" for name in takers)
            return f"To give it to {' and '.join(takers)} alone, write {flags}."
    return None


def _takes_width(spec: str, settings: Mapping[str, Any]) -> bool:
    """Whether the method has a width that no option has set."""
    if is_file(spec):
        return takes_n(spec) and "n" not in settings
    width = registry.width_of(spec, settings) if spec in registry.METHODS else None
    return width is not None and width not in settings


def _check_workers_are_used(options: Options, methods: Sequence[Method]) -> None:
    def is_idle(tag: str) -> bool:
        return not any(method.may_use(tag) for method in methods)

    if options.reward_model is not None and is_idle("reward"):
        raise ConfigError(
            "Nothing would use --reward-model. Try --method best-of-n, or for a nested method "
            "-O inner.scorer=reward."
        )
    if options.mcp and is_idle("tools"):
        raise ConfigError("Nothing would use --mcp. Try --method tools, or -O inner=tools.")
    if tag := next(filter(is_idle, options.more_workers), None):
        raise ConfigError(
            f"Nothing would use --worker {tag}. Name a method of your own, or the tag in an "
            f"option such as -O inner.worker_tag={tag}."
        )


def _tools_options(name: str, settings: Mapping[str, Any]) -> list[str]:
    """The options that give each `ToolUse` its tools, however deep it is nested."""
    parts = [key for key in settings if key.rpartition(".")[2] in ROLES]
    return ["tools"] * (name == "tools") + [f"{k}.tools" for k in parts if settings[k] == "tools"]
