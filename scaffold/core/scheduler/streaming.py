"""Reads a worker's token stream, for the user who is watching and for `stop_when`."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from time import monotonic
from typing import Any

from scaffold.core.base.errors import WorkerError
from scaffold.core.contracts.partial import PartialGeneration
from scaffold.core.contracts.results import Generation
from scaffold.core.contracts.tasks import GenerationTask
from scaffold.core.contracts.tokens import Token, TokenLog
from scaffold.core.contracts.worker import Worker
from scaffold.core.identity.watchers import own_copy


async def stream(
    worker: Worker,
    task: GenerationTask,
    partial: PartialGeneration,
    show: Callable[[str], None] | None,
    tokens: TokenLog,
) -> Any:
    """Run the task token by token, and return its result. `tokens` gets those that are watched."""
    watcher = own_copy(task.stop_when)
    started, count = monotonic(), 0

    def is_last(token: Token) -> bool:
        nonlocal count
        count += 1
        if watcher is not None:
            tokens.append(token)
        if partial.time_to_first_token is None:
            partial.time_to_first_token = monotonic() - started
        if show is not None and token.text:
            show(token.text)
        return watcher is not None and bool(watcher(token))

    item = None
    async with aclosing(worker.stream_task(task.model_copy(update={"stop_when": None}))) as items:
        async for item in items:
            if not isinstance(item, Token):
                break
            partial.completion_tokens = max(partial.completion_tokens, count + 1)
            if is_last(item):
                break
        else:
            raise WorkerError(
                f"{type(worker).__name__}.stream_task ended without a result. "
                "Yield the Generation after the last Token."
            )

    if isinstance(item, Token):
        # The worker may have run ahead. Those tokens are dropped uncounted, so that the result
        # does not depend on timing.
        return partial.generation(tokens.array(), "stop_when", logprobs=task.logprobs is not None)
    if count or not isinstance(item, Generation):
        return item

    # The worker does not stream, so the whole result has come at once.
    if item.logprobs:
        if not any(is_last(token) for token in item.logprobs):
            return item
        whole = replace(
            partial,
            prompt_token_ids=item.prompt_token_ids,
            prompt_tokens=item.usage.prompt_tokens,
            cached_tokens=item.usage.cached_tokens,
        )
        return whole.generation(tokens.array(), "stop_when", logprobs=task.logprobs is not None)
    # Without tokens the text counts as one, as a server's chunk of several tokens does.
    if item.raw_text and is_last(Token(text=item.raw_text)):
        return item.model_copy(update={"finish_reason": "stop_when"})
    return item
