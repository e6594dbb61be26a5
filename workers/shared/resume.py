"""Picks a broken stream up again, so that its reader sees no text twice."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from scaffold.core.base.errors import ConfigError, WorkerError
from scaffold.core.contracts.partial import PartialGeneration, current_partial
from scaffold.core.contracts.results import Generation
from scaffold.core.contracts.tasks import GenerationTask
from scaffold.core.contracts.tokens import Token, TokenLog

Items = AsyncGenerator[Any, None]
Source = Callable[[Any], Items]


class Resumable:
    """One task's stream, over as many attempts as it takes.

    A later attempt first runs the same task and skips what was shown, so a seeded sample stays the
    same. If the text comes out otherwise, it asks for the rest with the shown text as `prefix`.
    """

    def __init__(self, task: Any) -> None:
        self._task = task
        self._shown = TokenLog()

    async def attempt(self, source: Source) -> Items:
        behind = "".join(self._shown.array().texts)
        if not behind:
            self._shown = TokenLog()
        async with aclosing(source(self._task)) as items:
            async for item in items:
                if behind:
                    if not isinstance(item, Token):
                        break
                    if behind.startswith(item.text):
                        behind = behind.removeprefix(item.text)
                        continue
                    if not item.text.startswith(behind):
                        break
                    item = item.model_copy(update={"text": item.text.removeprefix(behind)})
                    behind = ""
                if isinstance(item, Token):
                    self._shown.append(item)
                yield item
            else:
                return
        async with aclosing(self._continue(source, self._task)) as items:
            async for item in items:
                yield item

    async def _continue(self, source: Source, task: GenerationTask) -> Items:
        partial = current_partial.get() or PartialGeneration()
        whole = replace(partial)  # The source is about to describe a longer prompt.
        before = len(self._shown)
        left = None if task.max_tokens is None else task.max_tokens - before
        wanted = task.logprobs is not None
        if left is not None and left <= 0:
            yield whole.generation(self._shown.array(), "length", logprobs=wanted)
            return
        if task.json_schema is not None or task.tools:
            raise WorkerError("The stream broke, and half a JSON value cannot be continued.")
        prefix = (task.prefix or "") + "".join(self._shown.array().texts)
        rest = task.model_copy(update={"prefix": prefix, "max_tokens": left})
        try:
            async with aclosing(source(rest)) as items:
                async for item in items:
                    partial.open_thought = whole.open_thought
                    partial.prompt_token_ids = whole.prompt_token_ids
                    if isinstance(item, Generation):
                        if len(self._shown) == before and item.raw_text:  # It does not stream.
                            self._shown.append(token := Token(text=item.raw_text))
                            yield token
                        result = whole.generation(
                            self._shown.array(), item.finish_reason, logprobs=wanted
                        )
                        written = {"completion_tokens": before + item.usage.completion_tokens}
                        usage = result.usage.model_copy(update=written)
                        yield result.model_copy(update={"usage": usage})
                        return
                    self._shown.append(item)
                    yield item
        except ConfigError as refusal:
            raise WorkerError(
                f"The stream broke after {before} tokens, and cannot be continued. {refusal}"
            ) from None
