"""What is known of a generation that has not ended.

A task that is cancelled or cut by `stop_when` never returns its result, yet its tokens count. So
the scheduler gives each task a `PartialGeneration`, which a worker fills in before it lets go.
"""

from bisect import bisect_left
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from scaffold.core.contracts.results import NO_USAGE, FinishReason, Generation, Usage
from scaffold.core.contracts.tasks import Task
from scaffold.core.contracts.thoughts import split_thoughts
from scaffold.core.contracts.tokens import NO_ID, Token, TokenArray

_BYTES_A_TOKEN = 4


@dataclass(slots=True)
class PartialGeneration:
    """`billed` is what a host charges for all of the task's tries, with estimates for its gaps."""

    prompt_token_ids: list[int] | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    time_to_first_token: float | None = None
    open_thought: str = ""
    left_out: tuple[str, ...] = ()
    billed: Usage = NO_USAGE
    is_priced: bool = False  # Whether anyone reads `billed`.

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            completion_tokens=self.completion_tokens,
            calls=1,
            reasoning_tokens=self.reasoning_tokens,
        )

    def generation(
        self, tokens: Sequence[Token], finish_reason: FinishReason, *, logprobs: bool
    ) -> Generation:
        """The whole result of a generation that ends with these tokens."""
        self.completion_tokens = len(tokens)
        tokens = TokenArray.of(tokens)
        raw_text = "".join(tokens.texts)
        reasoning, text = split_thoughts(raw_text, self.open_thought)
        usage = self.usage
        if reasoning is not None:
            # All the tokens before the one in which the answer begins, the marks included.
            start = raw_text.rfind(text)
            thought = bisect_left(list(accumulate(map(len, tokens.texts))), start + 1)
            usage = usage.model_copy(update={"reasoning_tokens": thought})
        ids = tokens.ids.tolist()
        return Generation(
            text=text,
            reasoning=reasoning,
            raw_text=raw_text,
            token_ids=None if NO_ID in ids else ids,
            prompt_token_ids=self.prompt_token_ids,
            logprobs=tokens if logprobs else None,
            finish_reason=finish_reason,
            usage=usage,
            time_to_first_token=self.time_to_first_token,
            left_out=self.left_out,
        )


current_partial: ContextVar[PartialGeneration | None] = ContextVar("scaffold_partial", default=None)


def estimated_prompt(task: Task[Any]) -> int:
    """About how many tokens a model reads for the task."""
    names = ("system", "prompt", "prefix", "continuation", "response")
    return sum(estimated_tokens(getattr(task, name, None)) for name in names)


def estimated_tokens(value: Any) -> int:
    """For text, token ids or a chat. It leaves out images, whose size says nothing."""
    if isinstance(value, str):
        return -(-len(value.encode(errors="replace")) // _BYTES_A_TOKEN)
    if isinstance(value, list):
        return sum(map(estimated_tokens, value))
    if isinstance(value, dict):
        return estimated_tokens(value.get("content") or value.get("text"))
    return int(isinstance(value, int))
