"""`--prices` and `--max-cost`, and what the commands say about money."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from scaffold import ConfigError, Usage
from scaffold.cli.options import Options
from scaffold.cli.terminal import note
from scaffold.cli.user_code import is_file
from scaffold.core.base.errors import CostLimitReached
from scaffold.core.scheduler.cost import Meter, Prices, format_cost

_EXAMPLE = "--prices input=2.5,output=10"


def meter_of(options: Options, *, limited: bool = True) -> Meter | None:
    """A new meter for the flags, or None if they give no prices."""
    if not options.prices:
        if options.max_cost is not None:
            raise ConfigError(f"--max-cost needs the cost of a million tokens: {_EXAMPLE}")
        return None
    amounts: dict[str, dict[str, float]] = defaultdict(dict)
    for pair in ",".join(options.prices).split(","):
        name, _, text = pair.partition("=")
        tag, _, kind = name.strip().rpartition(".")
        if kind not in ("input", "output", "cached"):
            raise ConfigError(f"--prices sets input, output and cached, not {pair!r}: {_EXAMPLE}")
        try:
            amounts[tag or "generation"][kind] = float(text)
        except ValueError:
            raise ConfigError(f"In --prices, {pair!r} needs a plain number: {_EXAMPLE}") from None
    models = [tag for tag, model in options.more_workers.items() if not is_file(model)]
    for tag in ("generation", *models, *amounts):
        if not {"input", "output"} <= amounts.get(tag, {}).keys():
            lead = "" if tag == "generation" else f"{tag}."
            raise ConfigError(
                f"--prices needs {lead}input and {lead}output. Use 0 if they are free."
            )
    prices = {tag: Prices(**each) for tag, each in amounts.items()}
    return Meter(prices, options.max_cost if limited else None)


def cost_note(usage: Usage) -> str:
    """A sentence to follow a summary, or "" without prices."""
    if usage.cost is None:
        return ""
    return (
        f" Cost: {format_cost(usage.cost)}, for {usage.prompt_tokens:,} input tokens "
        f"({usage.cached_tokens:,} cached) and {usage.completion_tokens:,} output tokens "
        f"({usage.reasoning_tokens:,} reasoning)."
    )


def stop_at_the_limit(stop: CostLimitReached, *, resumes: bool) -> NoReturn:
    then = " The same command again goes on from here, and may spend as much again."
    note(f"Stopped by --max-cost. {stop}{then if resumes else ''}", "yellow")
    raise typer.Exit(1)


@contextmanager
def stopping_at_the_limit(*, resumes: bool) -> Iterator[None]:
    try:
        yield
    except CostLimitReached as stop:
        stop_at_the_limit(stop, resumes=resumes)
