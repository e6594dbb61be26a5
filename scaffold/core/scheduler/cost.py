"""Money: what a call costs, and a limit on what calls may spend together.

A call's cost is known only when it ends, and hundreds of calls start at once. So each call first
reserves what it is likely to cost at most, and waits while the reservations fill the limit. The
spending then passes the limit by about one call, however many are queued.

The limit refuses calls only once no paid call is running. So nothing that was paid for is
cancelled, and a journal holds all of it.
"""

import asyncio
import heapq
import itertools
import math
import reprlib
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from scaffold.core.base.errors import ConfigError, CostLimitReached
from scaffold.core.contracts.partial import PartialGeneration, estimated_prompt, estimated_tokens
from scaffold.core.contracts.results import NO_USAGE, Generation, Usage
from scaffold.core.contracts.tasks import GenerationTask, ScoreTask, Task, tag_name

_LONG_REPLY = 32_768  # The tokens reserved for a worker's first replies, if nothing limits them.


@dataclass(frozen=True, kw_only=True)
class Prices:
    """What a million tokens cost. Thoughts are output. By default `cached` costs as `input`."""

    input: float
    output: float
    cached: float | None = None

    def __post_init__(self) -> None:
        for name, price in vars(self).items():
            if not (name == "cached" and price is None):
                _check_amount(f"The price of {name} tokens", price)

    def _of(self, prompt: int, cached: int, completion: int) -> float:
        discount = 0 if self.cached is None else self.input - self.cached
        return (prompt * self.input - cached * discount + completion * self.output) / 1e6


class Meter:
    """Prices calls by their worker's tag, and counts what they spend. It runs on the loop."""

    def __init__(self, prices: Prices | Mapping[Any, Prices] | None, limit: float | None) -> None:
        if prices is None:
            raise ConfigError("max_cost needs prices, such as Prices(input=2.5, output=10).")
        tagged = prices if isinstance(prices, Mapping) else {"generation": prices}
        if not all(isinstance(each, Prices) for each in tagged.values()):
            raise ConfigError(
                "prices is a Prices(input=..., output=...), or a dict of them by worker tag, "
                f"not {reprlib.repr(prices)}."
            )
        if limit is not None:
            _check_amount("max_cost", limit)
        self.prices = {tag_name(tag): each for tag, each in tagged.items()}
        self.limit = limit
        self.spent = 0.0
        self._reserved: dict[asyncio.Future[None], float] = {}
        self._waiting: list[tuple[float, int, asyncio.Future[None], Task[Any]]] = []
        self._arrivals = itertools.count()
        self._longest: dict[str, int] = {}  # Of each worker's finished replies.

    def priced(
        self, task: Task[Any], usage: Usage, result: Any = None, billed: Usage = NO_USAGE
    ) -> Usage:
        """The usage with its cost, which is at least that of what the host has `billed`.

        Text that the worker did not count is charged by its size.
        """
        prices = self._prices_for(task)
        if prices is None:
            return usage
        completion = never_free(usage, result).completion_tokens
        prompt = usage.prompt_tokens or (estimated_prompt(task) if completion else 0)
        cost = max(
            prices._of(prompt, usage.cached_tokens, completion),
            prices._of(billed.prompt_tokens, billed.cached_tokens, billed.completion_tokens),
        )
        return usage.model_copy(update={"cost": cost})

    @asynccontextmanager
    async def paying(
        self,
        task: Task[Any],
        partial: PartialGeneration,
        outcome: Callable[[], Any],
        rank: float = 0,
    ) -> AsyncIterator[None]:
        """Wait until the limit has room for the task, and afterwards charge what it used.

        `outcome` gives the task's result at the end, or None if it failed or was cancelled.
        Lower ranks go first, so that a limit finishes early requests instead of starting all.
        """
        prices = self._prices_for(task)
        if prices is None or not (prices.input or prices.output):
            yield
            return

        def used() -> Usage:
            usage = getattr(outcome(), "usage", NO_USAGE)
            is_counted = isinstance(usage, Usage) and (
                usage.prompt_tokens or usage.completion_tokens
            )
            return never_free(usage if is_counted else partial.usage, outcome())

        partial.is_priced = True
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        try:
            if self.limit is not None:
                heapq.heappush(self._waiting, (rank, next(self._arrivals), turn, task))
                self._admit(self.limit)
                await turn
            yield
            tag = tag_name(task.worker_tag)
            written = max(used().completion_tokens, partial.billed.completion_tokens)
            self._longest[tag] = max(self._longest.get(tag, 0), written)
        finally:
            self.spent += self.priced(task, used(), billed=partial.billed).cost or 0
            if self.limit is not None:
                self._reserved.pop(turn, None)
                # Later, so that this request's next step is in the queue ahead of later requests.
                turn.get_loop().call_soon(turn.get_loop().call_soon, self._admit, self.limit)

    def _admit(self, limit: float) -> None:
        while self._waiting:
            *_, turn, task = self._waiting[0]
            if not turn.done():
                if self.spent + sum(self._reserved.values()) < limit:
                    self._reserved[turn] = self._most_likely_cost(task)
                    turn.set_result(None)
                elif self._reserved:
                    return
                else:
                    spent, most = format_cost(self.spent), format_cost(limit)
                    turn.set_exception(CostLimitReached(f"Spent {spent} of a limit of {most}."))
            heapq.heappop(self._waiting)

    def _most_likely_cost(self, task: Task[Any]) -> float:
        tag, reply = tag_name(task.worker_tag), 0
        if isinstance(task, GenerationTask):
            reply = 2 * self._longest.get(tag, 0) or task.max_tokens or _LONG_REPLY
            reply = min(reply, task.max_tokens or reply)
        return self.prices[tag]._of(estimated_prompt(task), 0, reply)

    def _prices_for(self, task: Task[Any]) -> Prices | None:
        tag = tag_name(task.worker_tag)
        if tag not in self.prices and isinstance(task, GenerationTask | ScoreTask):
            raise ConfigError(
                f"The worker for {tag!r} has no prices, so the cost would be too low. "
                "Give it prices too, of zero if it is free."
            )
        return self.prices.get(tag)


def never_free(usage: Usage, result: Any) -> Usage:
    """Text whose tokens nobody counted is charged by its length, or no limit would ever end."""
    if usage.completion_tokens or not isinstance(result, Generation) or not result.raw_text:
        return usage
    tokens = len(result.token_ids or result.logprobs or ()) or estimated_tokens(result.raw_text)
    return usage.model_copy(update={"completion_tokens": tokens})


def format_cost(cost: float) -> str:
    """Two decimals, or as many as a small amount needs to show three digits."""
    return f"{cost:,.{max(2, 2 - math.floor(math.log10(cost or 1)))}f}"


def _check_amount(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ConfigError(f"{name} must be a number from 0 up, not {value!r}.")
