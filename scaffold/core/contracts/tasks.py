"""What controllers yield. A task is a frozen value, so it can be repeated, retried or sent away."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from enum import Enum
from numbers import Integral
from typing import Annotated, Any, Generic, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, field_validator

from scaffold.core.base.errors import ConfigError, describe
from scaffold.core.contracts.results import Frozen, Generation, Reward, Score
from scaffold.core.contracts.tokens import Token

R = TypeVar("R")
Tag = str | Enum
Message = dict[str, Any]
Finite = Annotated[float, Field(allow_inf_nan=False)]


def tag_name(tag: Tag) -> str:
    """An Enum member with a string value names the same worker as that string."""
    if isinstance(tag, Enum):
        return tag.value if isinstance(tag.value, str) else f"{type(tag).__name__}.{tag.name}"
    return tag


def is_chat_or_ids(items: Sequence[object]) -> bool:
    return bool(items) and (
        all(issubclass(kind, Integral) for kind in set(map(type, items)))
        or all(isinstance(item, Mapping) and "role" in item for item in items)
    )


def _check_prompt(prompt: object) -> object:
    if isinstance(prompt, str) or (isinstance(prompt, list | tuple) and is_chat_or_ids(prompt)):
        return prompt
    raise ValueError(
        "a prompt is text, a non-empty list of token ids, or a non-empty list of messages "
        f"that each have a 'role'; got {reprlib.repr(prompt)}"
    )


# Without `fail_fast`, the list type that does not fit would make an error for each of the items.
Prompt = Annotated[
    str
    | Annotated[list[Message], Field(fail_fast=True)]
    | Annotated[list[int], Field(fail_fast=True)],
    BeforeValidator(_check_prompt),
]


class Task(Frozen, Generic[R]):
    """A unit of work whose result is an `R`. Subclass `Task[YourResult]` to add your own.

    `worker_tag` picks the worker. `data` is the user's own, and no model sees it.
    """

    worker_tag: Tag = "generation"
    data: Any = None


class GenerationTask(Task[Generation]):
    """Generate one sample. A field left at None is unset, and the worker's default applies.

    `optional` names the fields that a worker may leave out, with a warning, if its model does not
    take them. It is no part of the task's identity in a journal.
    """

    prompt: Prompt
    system: str | None = None
    raw: bool | None = None
    prefix: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: Finite | None = Field(default=None, ge=0)
    top_p: Finite | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=0)
    min_p: Finite | None = Field(default=None, ge=0, le=1)
    presence_penalty: Finite | None = None
    frequency_penalty: Finite | None = None
    repetition_penalty: Finite | None = Field(default=None, gt=0)
    seed: int | None = None
    stop: Sequence[str] | None = None
    ignore_eos: bool | None = None
    logprobs: int | None = Field(default=None, ge=0)
    stop_when: Callable[[Token], object] | None = None
    tools: Sequence[Any] | None = None
    json_schema: dict[str, Any] | type[BaseModel] | None = None
    reasoning_effort: str | None = Field(default=None, min_length=1)
    chat_template_kwargs: dict[str, Any] | None = None
    extra_body: dict[str, Any] | None = None
    optional: tuple[str, ...] | None = None

    @field_validator("optional")
    @classmethod
    def _check_names(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if unknown := set(names or ()) - cls.model_fields.keys():
            raise ValueError(f"a task has no field {min(unknown)!r}")
        return names

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: object) -> object:
        if isinstance(stop, str):
            stop = [stop]
        if isinstance(stop, list | tuple):
            if "" in stop:
                raise ValueError("a stop string cannot be empty")
            return list(stop)
        return stop

    @property
    def messages(self) -> list[Message]:
        """The prompt as a chat, `system` included."""
        if isinstance(self.prompt, str):
            chat: list[Message] = [{"role": "user", "content": self.prompt}]
        else:
            chat = [dict(message) for message in self.prompt if isinstance(message, dict)]
            if not chat:
                raise ConfigError("A prompt of token ids has no messages; read task.prompt.")
        if self.system is None:
            return chat
        if chat[0]["role"] == "system":
            raise ConfigError("The chat has a system message and `system` is set too; drop one.")
        return [{"role": "system", "content": self.system}, *chat]


class ScoreTask(Task[Score]):
    """How likely the model finds `continuation` as the start of its answer to `prompt`.

    `prompt`, `system` and `raw` are read as in a `GenerationTask`. `logprobs` asks for so many of
    the likeliest tokens at each place, as each token's `top_logprobs`.
    """

    prompt: Prompt
    continuation: str | list[int] = Field(min_length=1)
    system: str | None = None
    raw: bool | None = None
    logprobs: int | None = Field(default=None, ge=0)


class RewardTask(Task[Reward]):
    """Score a response to a prompt, as a whole or step by step."""

    worker_tag: Tag = "reward"
    prompt: Prompt
    response: str
    steps: list[str] | None = None


class ToolListTask(Task[list[dict[str, Any]]]):
    """Ask a worker for the schemas of its tools, in the form that `GenerationTask.tools` takes."""

    worker_tag: Tag = "tools"


class ToolCallTask(Task[str]):
    """Call one of a worker's tools. The result is the tool's output as text."""

    worker_tag: Tag = "tools"
    name: str
    arguments: dict[str, Any] = Field(default_factory=dict)


class CallTask(Task[Any]):
    """Run blocking user code, `fn(*args)`, on a thread. The result is its return value.

    An async function is awaited instead, and so can be cancelled.
    """

    worker_tag: Tag = "call"
    fn: Callable[..., Any]
    args: tuple[Any, ...] = ()


current_defaults: ContextVar[Callable[[Tag], Mapping[str, Any]]] = ContextVar(
    "scaffold_defaults", default=lambda tag: {}
)
"""While a controller runs, this gives the `defaults` of the worker that has a tag."""


def check_sampling(owner: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `GenerationTask` fields that many samples will share. Unset ones are dropped."""
    if fields.get("seed") is not None:
        raise ConfigError(
            f"{owner} takes no seed, since every sample would be the same. "
            "Pass seed= to ScaffoldingLlm or to generate()."
        )
    if "prompt" in fields:
        raise ConfigError(f"{owner} takes no prompt. Pass it to generate().")
    try:
        task = GenerationTask(prompt="", **fields)
    except ValidationError as error:
        raise ConfigError(f"{owner}: {describe(error)}") from None
    return {name: getattr(task, name) for name, value in fields.items() if value is not None}


def with_derived_seed(task: GenerationTask, seed: int) -> GenerationTask:
    """The task with a seed that we made for it, which a server that takes none can do without."""
    return task.model_copy(update={"seed": seed, "optional": (*(task.optional or ()), "seed")})


def deciding_fields(task: Task[Any]) -> dict[str, Any]:
    """The fields that say which result a task asks for. Unset ones are left out."""
    fields = {name: value for name, value in task if value is not None}
    if isinstance(task, GenerationTask):
        fields.pop("optional", None)
    return fields


def with_defaults(task: GenerationTask, defaults: Mapping[str, Any]) -> GenerationTask:
    """The task with its unset fields filled in."""
    missing = {name: value for name, value in defaults.items() if getattr(task, name) is None}
    if isinstance(missing.get("stop"), str):  # A copy is not validated.
        missing["stop"] = [missing["stop"]]
    return task.model_copy(update=missing) if missing else task
