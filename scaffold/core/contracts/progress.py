"""What is known of a generation that has not ended.

A task that is cancelled or cut by `stop_when` never returns its result, yet its tokens count. So
the scheduler gives each task a `Progress`, which a worker fills in before it lets go.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from scaffold.core.contracts.results import FinishReason, Generation, Usage
from scaffold.core.contracts.thoughts import split_thoughts
from scaffold.core.contracts.tokens import NO_ID, Token, TokenArray


@dataclass(slots=True)
class Progress:
    prompt_token_ids: list[int] | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    time_to_first_token: float | None = None
    open_thought: str = ""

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
        ids = tokens.ids.tolist()
        return Generation(
            text=text,
            reasoning=reasoning,
            raw_text=raw_text,
            token_ids=None if NO_ID in ids else ids,
            prompt_token_ids=self.prompt_token_ids,
            logprobs=tokens if logprobs else None,
            finish_reason=finish_reason,
            usage=self.usage,
            time_to_first_token=self.time_to_first_token,
        )


current_progress: ContextVar[Progress | None] = ContextVar("scaffold_progress", default=None)
