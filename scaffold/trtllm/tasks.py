"""Tasks that are filled in where they stand, and the output that is made from one."""

from dataclasses import dataclass, field
from typing import Any, Self

from scaffold import Usage
from scaffold.core.contracts.tasks import Tag


@dataclass
class Logprob:
    """`rank` is 1 for the likeliest token, and None for one outside the top `num_logprobs`."""

    logprob: float
    rank: int | None = None


TokenLogprobs = list[dict[int | str, Logprob]]
"""For each generated token, itself and its alternatives: by id, or by text if there are no ids."""


@dataclass
class ScaffoldingOutput:
    """A task's result, under the names of each release of TensorRT-LLM."""

    text: str | None = None
    token_ids: list[int] | None = field(default=None, repr=False)
    finish_reason: str | None = None
    logprobs: TokenLogprobs | None = field(default=None, repr=False)
    cumulative_logprob: float | None = None
    customized_output: Any = None

    @property
    def output_str(self) -> str | None:
        return self.text

    @output_str.setter
    def output_str(self, text: str | None) -> None:
        self.text = text

    @property
    def outputs(self) -> list[Self]:
        return [self]


@dataclass
class Task:
    """`worker_tag` picks the worker, which gets `custom_input_params` as its task's `data`."""

    worker_tag: Tag | None = None
    custom_input_params: dict[str, Any] | None = None
    custom_output_params: dict[str, Any] | None = None


@dataclass
class GenerationTask(Task):
    """Continue `input_str`, which reaches the model with no chat template."""

    input_tokens: list[int] | None = None
    input_str: str | None = None
    skip_tokenizer: bool = False
    skip_detokenizer: bool = False
    streaming: bool = False
    streaming_output_flag: bool = False

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    frequency_penalty: float | None = 0.0
    presence_penalty: float | None = 0.0
    seed: int | None = None
    stop: str | list[str] | None = field(default_factory=list)
    ignore_eos: bool = False
    num_logprobs: int | None = None

    # No worker takes these. They are here so that a task which sets one can be refused.
    n: int = 1
    best_of: int | None = None
    echo: bool | None = False
    logit_bias: dict[str, float] | None = None
    suffix: str | None = None
    user: str | None = None
    return_context_logits: bool | None = False

    output_str: str | None = None
    output_tokens: list[int] | None = field(default=None, repr=False)
    finish_reason: str | None = None
    logprobs: TokenLogprobs | None = field(default=None, repr=False)
    cumulative_logprob: float | None = None
    usage: Usage | None = None
    customized_result_fields: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def create_from_prompt(cls, prompt: str) -> Self:
        return cls(input_str=prompt)

    def create_scaffolding_output(self) -> ScaffoldingOutput:
        return ScaffoldingOutput(
            self.output_str,
            self.output_tokens,
            self.finish_reason,
            self.logprobs,
            self.cumulative_logprob,
        )

    @property
    def result(self) -> ScaffoldingOutput | None:
        """A copy of the result's fields. Assign it to another task to give that task the same."""
        return None if self.output_str is None else self.create_scaffolding_output()

    @result.setter
    def result(self, result: ScaffoldingOutput | None) -> None:
        result = result or ScaffoldingOutput()
        self.output_str, self.output_tokens = result.text, result.token_ids
        self.finish_reason = result.finish_reason
        self.logprobs, self.cumulative_logprob = result.logprobs, result.cumulative_logprob

    @property
    def outputs(self) -> list[ScaffoldingOutput] | None:
        return None if self.result is None else [self.result]


@dataclass
class RewardTask(Task):
    """Score `output_str` as a response to `input_str`, or `input_str` alone if there is none.

    `steps` tells a step model where the response's steps end.
    """

    input_tokens: list[int] | None = None
    input_str: str | None = None
    output_str: str | None = None
    steps: list[str] | None = None

    reward_value: float | None = None
    step_scores: list[float] | None = None
