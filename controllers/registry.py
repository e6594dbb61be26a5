"""The built-in methods by name, for the commands and the server."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from scaffold import ConfigError, Controller, controllers
from scaffold.controllers.base.method import ROLES, nested_in
from scaffold.controllers.scoring.scorers import ConfidenceOrJudge
from scaffold.core.contracts.tasks import GenerationTask, Tag, tag_name

METHODS: Mapping[str, type[Controller]] = MappingProxyType(
    {
        "sample": controllers.Sample,
        "vote": controllers.MajorityVote,
        "adaptive-vote": controllers.AdaptiveVote,
        "lead-vote": controllers.LeadVote,
        "best-of-n": controllers.BestOfN,
        "select": controllers.Select,
        "aggregate": controllers.Aggregate,
        "cascade": controllers.Cascade,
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
        n: The method's width: its samples, beams, particles, simulations or rounds. That of a
            cascade is its fallback's.
        sampling: Fields of `GenerationTask` for every sample.
        options: The method's own arguments, and more fields for its samples. `scorer` may be
            "self-confidence", "judge" or a worker's tag. `inner` may name another method, and
            `inner.x` sets that one's `x`; `fallback` is the same. `sampling.x` is for the verdicts
            of "select".
    """
    method, known = _find(name)
    options = dict(options or {})
    if width := width_of(name, options):
        if n is not None and options.setdefault(width, n) != n:
            raise ConfigError(f"n is {n}, but the option {width} is {options[width]}. Drop one.")
    elif n not in (None, 1):
        what = "The fallback of cascade" if name == "cascade" else name
        raise ConfigError(f"{what} gives one answer, so n cannot be {n}. Try vote or best-of-n.")
    if name == "sample":
        return controllers.Sample(**{**(sampling or {}), **options})

    of_samples = [key for key in options if key in GenerationTask.model_fields and key not in known]
    sampling = {**(sampling or {}), **{key: options.pop(key) for key in of_samples}}
    nested = {role: _take(options, role) for role in (*ROLES, "sampling") if role in known}
    if unknown := [key for key in options if key not in known]:
        raise ConfigError(
            f"{name} has no option {unknown[0]!r}. Its options are {', '.join(known)}."
        )
    if not isinstance(options.get("sampling", {}), Mapping):
        raise ConfigError("Set each field of the verdicts apart, as in sampling.max_tokens=512.")
    options |= nested.pop("sampling", {})
    for role, own in nested.items():
        if isinstance(part := options.get(role, "vote" if name == "cascade" else "sample"), str):
            options[role] = _build_part(name, role, part, sampling, own)
    if name == "best-of-n":
        options.setdefault("scorer", ConfidenceOrJudge())
    if isinstance(scorer := options.get("scorer"), str) and scorer in _SCORERS:
        options["scorer"] = _SCORERS[scorer]()
    controller: Controller = method(**options)
    return controller


def _find(name: str) -> tuple[Any, list[str]]:
    """A method's class, and its options."""
    if name not in METHODS:
        raise ConfigError(f"There is no method {name!r}. The methods are {', '.join(METHODS)}.")
    method: Any = METHODS[name]
    return method, [field.name for field in dataclasses.fields(method)]


def _take(options: dict[str, Any], role: str) -> dict[str, Any]:
    """Take out the options that are written `role.x`."""
    keys = [key for key in options if key.startswith(f"{role}.")]
    return {key.removeprefix(f"{role}."): options.pop(key) for key in keys}


def _build_part(
    outer: str, role: str, name: str, sampling: Mapping[str, Any], options: dict[str, Any]
) -> Controller | list[Controller]:
    if (outer, role, name) == ("cascade", "inner", "vote"):
        options = {"n": 2, **options}
    tags = options.get("worker_tag", sampling.get("worker_tag"))
    if outer == "aggregate" and isinstance(tags, list):  # A mixture of agents.
        each = [options | {"worker_tag": tag} for tag in tags]
        return [build_method(name, sampling=sampling, options=own) for own in each]
    return build_method(name, sampling=sampling, options=options)


def width_of(name: str, options: Mapping[str, Any] | None = None) -> str | None:
    """The option that `n` sets, or None for a method that has no width."""
    if name != "cascade":
        return next((width for width in _WIDTHS if width in _find(name)[1]), None)
    options = dict(options or {})
    fallback = options.get("fallback", "vote")
    width = isinstance(fallback, str) and width_of(fallback, _take(options, "fallback"))
    return f"fallback.{width}" if width else None


def takes_scorer(name: str) -> bool:
    """Whether `options={"scorer": "reward"}` points this method at a reward worker."""
    return hasattr(METHODS.get(name), "scorer")


def needs_reward(controller: object) -> bool:
    """Whether a built-in method, or one nested in it, sends tasks to the "reward" worker."""
    scorers = (getattr(each, "scorer", None) for each in nested_in(controller))
    return any(isinstance(scorer, Tag) and tag_name(scorer) == "reward" for scorer in scorers)
