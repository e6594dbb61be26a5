"""What workers and the built-in controllers return."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from scaffold.core.contracts.tokens import Tokens

FinishReason = Literal["stop", "length", "stop_when", "tool_calls"]


def _check_range(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError("a scale is (lowest, highest), such as (0, 10)")
    return ends


Scale = (
    Literal["probability", "logit"]
    | Annotated[tuple[FiniteFloat, FiniteFloat], AfterValidator(_check_range)]
)


def is_outside(score: float, scale: Scale | None) -> bool:
    if scale is None or scale == "logit":
        return False
    low, high = (0, 1) if scale == "probability" else scale
    return score < low or score > high


class Frozen(BaseModel):
    """A value that cannot change and rejects unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Usage(Frozen):
    """Token and call counts, and what they cost.

    `cached_tokens` is the part of `prompt_tokens` not computed again, and `reasoning_tokens` the
    part of `completion_tokens` that was thought. Without prices, `cost` is None.
    """

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    calls: int = 0
    reasoning_tokens: int = Field(default=0, exclude_if=lambda count: not count)
    cost: float | None = Field(default=None, exclude_if=lambda cost: cost is None)

    def __add__(self, other: "Usage") -> "Usage":
        return total_usage((self, other))


def total_usage(parts: Iterable[Usage]) -> Usage:
    prompt = cached = completion = calls = reasoning = 0
    cost = None
    for part in parts:
        prompt += part.prompt_tokens
        cached += part.cached_tokens
        completion += part.completion_tokens
        calls += part.calls
        reasoning += part.reasoning_tokens
        if part.cost is not None:
            cost = part.cost + (cost or 0)
    return Usage(
        prompt_tokens=prompt,
        cached_tokens=cached,
        completion_tokens=completion,
        calls=calls,
        reasoning_tokens=reasoning,
        cost=cost,
    )


def usage_less(whole: Usage, part: Usage) -> Usage:
    rest = {name: None if n is None else n - (getattr(part, name) or 0) for name, n in whole}
    return Usage.model_validate(rest)


NO_USAGE = Usage()


class ToolCall(Frozen):
    """A model's request to call a tool. Its host wants `provider_fields` back with the call."""

    name: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    id: str | None = None
    provider_fields: dict[str, Any] | None = Field(default=None, repr=False)


class Generation(Frozen):
    """The result of a `GenerationTask`.

    `text` is the new answer without thoughts; `prefix + raw_text` continues it exactly.
    `budget_exceeded` says that the request's token budget, not `max_tokens`, cut it short.
    `provider_fields` is what the model's host wants back with this turn, such as a signature.
    `left_out` names the task's `optional` fields that the model did not take.
    """

    text: str
    reasoning: str | None = None
    raw_text: str = Field(default_factory=lambda fields: fields.get("text", ""))
    token_ids: list[int] | None = Field(default=None, repr=False)
    prompt_token_ids: list[int] | None = Field(default=None, repr=False)
    logprobs: Tokens | None = Field(default=None, repr=False)
    tool_calls: list[ToolCall] = Field(default_factory=list)
    finish_reason: FinishReason = "stop"
    budget_exceeded: bool = False
    usage: Usage = NO_USAGE
    time_to_first_token: float | None = None
    provider_fields: dict[str, Any] | None = Field(default=None, repr=False)
    left_out: tuple[str, ...] = Field(default=(), exclude_if=lambda names: not names)

    @property
    def message(self) -> dict[str, Any]:
        """The whole reply as the assistant's turn in a chat."""
        turn: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            turn["reasoning_content"] = self.reasoning
        if self.tool_calls:
            turn["tool_calls"] = list(map(_call_in_chat, self.tool_calls))
        return turn | (self.provider_fields or {})


def _call_in_chat(call: ToolCall) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function} | (call.provider_fields or {})


class Reward(Frozen):
    """The result of a `RewardTask`. Higher is better.

    `scale` says what the scores are: "probability", "logit", or ratings from (lowest, highest).
    """

    score: float
    step_scores: list[float] | None = None
    usage: Usage = NO_USAGE
    scale: Scale | None = None

    @model_validator(mode="after")
    def _check_scores(self) -> Self:
        for score in (self.score, *(self.step_scores or ())):
            if is_outside(score, self.scale):
                raise ValueError(f"the score {score:g} is outside its scale, {self.scale}")
        return self


def as_reward(number: Any) -> Reward:
    """A bare number states no scale, but a bool is a probability."""
    return Reward(score=float(number), scale="probability" if isinstance(number, bool) else None)


class Score(Frozen):
    """The result of a `ScoreTask`: the continuation's tokens, and the sum of their `logprob`s."""

    logprobs: Tokens = Field(repr=False)
    total: float
    usage: Usage = NO_USAGE


class ScaffoldingOutput(Frozen):
    """What a built-in controller returns: the chosen sample, and those it was chosen from.

    `failed` counts the samples that raised, and `cut_short` the counted ones that ran into a
    token limit. `budget_exceeded` says that the token budget shortened or prevented a sample.
    `messages` is the whole conversation, if the method held one.
    """

    text: str
    answer: Any = None
    score: float | None = None
    confidence: float | None = None
    candidates: list["ScaffoldingOutput"] = Field(default_factory=list, repr=False)
    generation: Generation | None = Field(default=None, repr=False)
    failed: int = 0
    cut_short: int = 0
    budget_exceeded: bool = False
    messages: list[dict[str, Any]] | None = Field(default=None, repr=False)
