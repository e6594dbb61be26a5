"""The built-in methods by name, for the commands and the server."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from scaffold import ConfigError, Controller, controllers
from scaffold.core.contracts.tasks import Tag, tag_name

METHODS: Mapping[str, type[Controller]] = MappingProxyType(
    {
        "sample": controllers.Sample,
        "vote": controllers.MajorityVote,
        "adaptive-vote": controllers.AdaptiveVote,
        "lead-vote": controllers.LeadVote,
        "best-of-n": controllers.BestOfN,
        "beam": controllers.BeamSearch,
        "dvts": controllers.DiverseTreeSearch,
        "particle-filter": controllers.ParticleFilter,
        "tot": controllers.TreeOfThoughts,
        "mcts": controllers.MCTS,
        "deepconf": controllers.DeepConf,
        "dynasor": controllers.Dynasor,
        "budget-forcing": controllers.BudgetForcing,
        "self-refine": controllers.SelfRefine,
        "tools": controllers.ToolUse,
    }
)

# What `n` sets: the first of these that a method has.
_WIDTHS = ("n", "max_n", "b", "max_rounds")
_SCORERS = {"self-confidence": controllers.SelfConfidence, "judge": controllers.Judge}


def build_method(
    name: str,
    *,
    n: int | None = None,
    sampling: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Controller:
    """Make a built-in method from plain values.

    Args:
        n: The method's width: its samples, beams, particles, simulations or rounds.
        sampling: Fields of `GenerationTask` for every sample.
        options: The method's own arguments. `scorer` may be "self-confidence", "judge" or a
            worker's tag. `inner` may name another method, and `inner.x` sets that one's `x`.
    """
    if name not in METHODS:
        raise ConfigError(f"There is no method {name!r}. The methods are {', '.join(METHODS)}.")
    method: Any = METHODS[name]
    options = dict(options or {})
    if width := width_of(name):
        if n is not None and options.setdefault(width, n) != n:
            raise ConfigError(f"n is {n}, but the option {width} is {options[width]}. Drop one.")
    elif n not in (None, 1):
        raise ConfigError(f"{name} gives one answer, so n cannot be {n}. Try vote or best-of-n.")
    if name == "sample":
        return controllers.Sample(**{**(sampling or {}), **options})

    nested = [key for key in options if key.startswith("inner.")]
    inner_options = {key.removeprefix("inner."): options.pop(key) for key in nested}
    known = [field.name for field in dataclasses.fields(method)]
    if unknown := [key for key in options if key not in known]:
        raise ConfigError(
            f"{name} has no option {unknown[0]!r}. Its options are {', '.join(known)}."
        )
    if isinstance(inner := options.get("inner", "sample"), str):
        options["inner"] = build_method(inner, sampling=sampling, options=inner_options)
    if name == "best-of-n":
        options.setdefault("scorer", "self-confidence")
    if isinstance(scorer := options.get("scorer"), str) and scorer in _SCORERS:
        options["scorer"] = _SCORERS[scorer]()
    controller: Controller = method(**options)
    return controller


def width_of(name: str) -> str | None:
    """The option that `n` sets, or None for a method that has no width."""
    method: Any = METHODS[name]
    fields = {field.name for field in dataclasses.fields(method)}
    return next((width for width in _WIDTHS if width in fields), None)


def takes_scorer(name: str) -> bool:
    """Whether `options={"scorer": "reward"}` points this method at a reward worker."""
    return hasattr(METHODS.get(name), "scorer")


def needs_reward(controller: object) -> bool:
    """Whether a built-in method, or one nested in it, sends tasks to the "reward" worker."""
    scorer, inner = getattr(controller, "scorer", None), getattr(controller, "inner", None)
    if isinstance(scorer, Tag) and tag_name(scorer) == "reward":
        return True
    return inner is not None and needs_reward(inner)
