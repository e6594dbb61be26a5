"""Chat and tool calls, until the model answers."""

import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from pydantic_core import to_json

from scaffold import (
    BudgetExceeded,
    CallTask,
    ConfigError,
    Generation,
    GenerationTask,
    ScaffoldingOutput,
    Steps,
    ToolCall,
    ToolCallTask,
    ToolListTask,
    note,
    run,
    run_parallel,
)
from scaffold.controllers.base.method import Count, Inner, Method, output_of, sampling_of
from scaffold.controllers.base.sample import Sample
from scaffold.core.base.errors import check_seconds, describe
from scaffold.core.contracts.tasks import Message, Tag, current_defaults
from scaffold.core.contracts.tools import (
    FunctionTool,
    Schema,
    check_arguments,
    tools_by_name,
)

Source = Callable[..., Any] | Tag


@dataclass(frozen=True)
class ToolUse(Method):
    """Lets the model call tools. A turn's calls run at once, and their errors go to the model.

    The output is the last turn. Its `candidates` are all the turns, and its `messages` the whole
    conversation. `cut_short` is 1 if the turn limit or the token budget ended the chat.

    Args:
        inner: Writes each turn, given the chat and `tools`.
        tools: Python functions, and the tags of workers that have tools. A call's `tools`
            replaces these.
        max_turns: The most times that the model speaks. The last time, it is offered no tools.
        tool_timeout: Seconds after which a call has failed.
    """

    inner: Inner = field(default_factory=Sample)
    _: KW_ONLY
    tools: Source | Sequence[Source] = "tools"
    max_turns: Count = 8
    tool_timeout: float | None = 60.0

    def __post_init__(self) -> None:
        if isinstance(self.inner, list | tuple):
            raise ConfigError("Pass the tools by name: ToolUse(tools=[...]).")
        object.__setattr__(self, "tools", _read_sources(self.tools))
        check_seconds("tool_timeout", self.tool_timeout)
        super().__post_init__()
        if self.max_turns == 1:
            raise ConfigError("max_turns must be at least 2: one to call a tool, one to answer.")

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        box = _Toolbox(kwargs.get("data"))
        yield from box.fill(_read_sources(kwargs.pop("tools", None) or self.tools))
        chat = GenerationTask(prompt=prompt).messages
        system = _system_turn(sampling_of(self.inner, kwargs))
        try:
            output = yield from self._converse(chat, box, kwargs)
        finally:
            note("Conversation", messages=system + chat)
        return output.model_copy(update={"messages": system + chat})

    def _converse(
        self, chat: list[Message], box: "_Toolbox", kwargs: dict[str, Any]
    ) -> Steps[ScaffoldingOutput]:
        """Adds each turn and each result to `chat`."""
        turns: list[ScaffoldingOutput] = []
        while True:
            # The last turn has no tools, so that a model which would go on calling them answers.
            is_last = len(turns) + 1 == self.max_turns
            offer = {} if is_last else {"tools": [*box.schemas.values()]}
            try:
                steps = self.inner(list(chat), **offer, **kwargs)
                turn = yield from output_of(steps, kwargs.get("json_schema"))
            except BudgetExceeded:
                if not turns:
                    raise
                return _conclude(turns, cut_short=1, budget_exceeded=True)
            turns.append(turn)
            reply = _as_reply(turn, len(turns))
            chat.append(reply.message)
            if is_last:
                return _conclude(turns, cut_short=1)
            if not reply.tool_calls:
                return _conclude(turns)

            results = yield from run_parallel(
                map(box.call, reply.tool_calls), timeout=self.tool_timeout, return_exceptions=True
            )
            for call, result in zip(reply.tool_calls, results, strict=True):
                chat.append({"role": "tool", "tool_call_id": call.id, "content": _as_text(result)})


def _as_reply(turn: ScaffoldingOutput, number: int) -> Generation:
    """The turn's generation, with the text that `inner` returned and an id for every call."""
    generation = turn.generation or Generation(text=turn.text)
    calls = [
        call.model_copy(update={"id": call.id or f"call{number:03}{index:02}"})
        for index, call in enumerate(generation.tool_calls)
    ]
    return generation.model_copy(update={"text": turn.text, "tool_calls": calls})


def _system_turn(sampling: dict[str, Any]) -> list[Message]:
    """The turn that a `system` field puts before the chat, if any."""
    defaults = current_defaults.get()(sampling.get("worker_tag", "generation"))
    system = sampling.get("system", defaults.get("system"))
    return [] if system is None else [{"role": "system", "content": system}]


def _conclude(turns: list[ScaffoldingOutput], **fields: Any) -> ScaffoldingOutput:
    last = turns[-1]
    if last.generation is not None and last.generation.tool_calls:  # A limit ended the chat.
        cut = last.generation.model_copy(update={"finish_reason": "length"})
        fields |= {"answer": None, "generation": cut}
    return last.model_copy(update={"candidates": turns, **fields})


class _Toolbox:
    """One request's tools, and who runs each."""

    def __init__(self, data: Any) -> None:
        self.schemas: dict[str, Schema] = {}
        self._owners: dict[str, FunctionTool | Tag] = {}
        self._data = data

    def fill(self, sources: Sequence[FunctionTool | Tag]) -> Steps[None]:
        for source in sources:
            if isinstance(source, FunctionTool):
                offered = [source.schema]
            else:
                offered = yield from run(ToolListTask(worker_tag=source, data=self._data))
            self.schemas = tools_by_name([*self.schemas.values(), *offered])
            self._owners = dict.fromkeys(self.schemas, source) | self._owners

    def call(self, call: ToolCall) -> Steps[Any]:
        name, arguments, data = call.name, call.arguments, self._data
        if name not in self._owners:
            raise ConfigError(
                f"There is no tool {name!r}. The tools are {', '.join(self.schemas)}."
            )
        owner = self._owners[name]
        if isinstance(owner, FunctionTool):
            return (yield CallTask(fn=owner, args=(arguments,), data=data))
        # Off the loop, since a schema's patterns can be slow on a model's text.
        yield CallTask(fn=check_arguments, args=(self.schemas[name], arguments), data=data)
        return (yield ToolCallTask(worker_tag=owner, name=name, arguments=arguments, data=data))


def _read_sources(tools: Any) -> tuple[FunctionTool | Tag, ...]:
    sources = tools if isinstance(tools, list | tuple) else [tools]
    for source in sources:
        if not (callable(source) or isinstance(source, Tag)):
            raise ConfigError(
                f"ToolUse cannot run {reprlib.repr(source)}. Give it functions, or the tags under "
                "which ScaffoldingLlm has tool workers."
            )
    return tuple(
        source if isinstance(source, FunctionTool | Tag) else FunctionTool(source)
        for source in sources
    )


def _as_text(result: object) -> str:
    if isinstance(result, BaseException):
        result = f"Error: {describe(result)}"
    elif not isinstance(result, str):
        with suppress(ValueError):
            result = to_json(result).decode()
    # A file name can hold a lone surrogate, which no worker takes in a prompt.
    return str(result).encode(errors="backslashreplace").decode()
