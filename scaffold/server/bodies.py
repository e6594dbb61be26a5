"""What a client may send. A field that would change the answer is honoured or refused."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from scaffold.core.contracts.tasks import Message
from scaffold.core.contracts.tools import Schema, to_json, tools_by_name
from scaffold.server.errors import ApiError
from scaffold.server.wire import Json
from scaffold.workers.tool_calls.described_tools import reply_schema

# GenerationTask checks the ranges of these.
_SAMPLING = {
    "temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty",
    "repetition_penalty", "stop", "ignore_eos", "max_tokens",
}  # fmt: skip
_BOOKKEEPING = {
    "user", "metadata", "store", "service_tier", "safety_identifier", "prediction",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
}  # fmt: skip
# Not supported, but some clients always send them with the value that does nothing.
_IDLE: dict[str, object] = {
    "echo": False, "best_of": 1, "logit_bias": {}, "suffix": "", "modalities": ["text"],
    "background": False, "truncation": "disabled",
}  # fmt: skip
# llama.cpp's clients send -1 for a fresh seed, and for no limit.
_IDLE |= {"seed": -1, "max_tokens": -1}

# Any other name could reach `apply_chat_template` itself, and replace the template.
TemplateSwitch = Literal["enable_thinking", "thinking", "reasoning_effort"]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Effort = Annotated[str, Field(pattern=r"^\w{1,32}$")]  # A chat template may print it.
Stop = Annotated[str, Field(max_length=256)]
# A list is checked up to its first fault. An error for each item would hold up every client.
TokenIds = Annotated[
    list[Annotated[int, Field(strict=True, ge=0)]], Field(min_length=1, fail_fast=True)
]
_IMAGE_ADDRESSES = ("data:", "http://", "https://")
_MOST_FIELDS = 256
MOST_ITEMS = 16_384


def few_fields(fields: object) -> object:
    if isinstance(fields, dict) and len(fields) > _MOST_FIELDS:
        raise ValueError(f"an object may have at most {_MOST_FIELDS} fields")
    return fields


def _listed(value: object) -> object:
    is_one = not isinstance(value, list) or (value and isinstance(value[0], int))
    return [value] if is_one else value


def content_of(content: object) -> object:
    """A message's content as text or, if it has an image, as parts."""
    if not isinstance(content, list):
        return "" if content is None else content
    parts = [*map(_part, content)]
    if any(part["type"] != "text" for part in parts):
        return parts
    return "\n".join(part["text"] for part in parts)


def _part(part: object) -> Json:
    match part:
        case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        # The model's server opens the address, so a `file:` one could show a client its files.
        case {"image_url": {"url": str(url)} as image} if url.startswith(_IMAGE_ADDRESSES):
            detail = {"detail": image["detail"]} if image.get("detail") in ("low", "high") else {}
            return {"type": "image_url", "image_url": {"url": url, **detail}}
    raise ValueError("a part must be text, or an image with a data:, http: or https: URL")


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SchemaFormat(BaseModel):
    definition: Schema = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None

    def constraint(self) -> Schema | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": "object"}
        if self.json_schema is None:
            raise ApiError(400, "response_format needs a json_schema.", param="response_format")
        return self.json_schema.definition


class CommonFields(BaseModel):
    """What every route takes."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: (
        Annotated[list[Stop], Field(max_length=32, fail_fast=True), BeforeValidator(_listed)] | None
    ) = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_what_says_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("the body must be a JSON object")
        few_fields(fields)
        ignored = _BOOKKEEPING - cls.model_fields.keys()
        return {
            name: value
            for name, value in fields.items()
            if value is not None and value != _IDLE.get(name) and name not in ignored
        }


class Body(CommonFields):
    """A request as the service runs it: a chat, or prompts to complete."""

    is_chat: ClassVar[bool]

    n: int = Field(default=1, ge=1)
    response_format: ResponseFormat | None = None
    max_tokens: int | None = None

    def prompts(self, system: str | None) -> list[Any]:
        """The prompts, given the operator's system message for chats that have none."""
        raise NotImplementedError

    def task_fields(self) -> dict[str, Any]:
        """The fields of `GenerationTask` that the client has set."""
        fields = self.model_dump(include=_SAMPLING) | self._own_fields()
        if self.top_k == -1:  # vLLM's way to turn it off.
            fields["top_k"] = 0
        if self.response_format is not None:
            fields.setdefault("json_schema", self.response_format.constraint())
        return {name: value for name, value in fields.items() if value is not None}

    def _own_fields(self) -> dict[str, Any]:
        raise NotImplementedError


class CompletionBody(Body):
    is_chat = False

    prompt: Annotated[
        list[str | TokenIds],
        Field(min_length=1, max_length=MOST_ITEMS),
        Field(fail_fast=True),
        BeforeValidator(_listed),
    ]
    logprobs: Alternatives | None = None
    echo: bool = False

    def prompts(self, system: str | None) -> list[Any]:
        return list(self.prompt)

    def _own_fields(self) -> dict[str, Any]:
        return {"raw": True, "logprobs": self.logprobs}


class Named(BaseModel):
    name: str


class CalledFunction(Named):
    arguments: str | Json = "{}"


class Call(BaseModel):
    """Other keys are dropped: a client's own, such as `parsed_arguments`, upset a strict host."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    extra_content: Any = None


class Thought(BaseModel):
    """A host gets it as a part or an item, so the type is checked: it must be no file or tool."""

    model_config = ConfigDict(extra="allow")

    type: Literal["reasoning", "thinking"]


class Turn(BaseModel):
    """Other keys are dropped, since clients send our replies back with all that they hold.

    The fields after `tool_call_id` are those that a model's host may want back.
    """

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | list[Json], BeforeValidator(content_of)] = ""
    name: str | None = None
    tool_calls: Annotated[list[Call], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = Field(
        default=None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    reasoning_details: Any = None
    reasoning_items: Annotated[list[Thought], Field(fail_fast=True)] | None = None
    thinking_parts: Annotated[list[Thought], Field(fail_fast=True)] | None = None
    extra_content: Any = None
    phase: str | None = None

    def message(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


class NamedChoice(BaseModel):
    function: Named


class ChatBody(Body):
    is_chat = True

    messages: list[Turn] = Field(min_length=1, max_length=MOST_ITEMS, fail_fast=True)
    max_completion_tokens: int | None = None
    reasoning_effort: Effort | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Schema] = Field(default_factory=list, max_length=128, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: (
        Annotated[dict[TemplateSwitch, bool | str], BeforeValidator(few_fields)] | None
    ) = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @model_validator(mode="after")
    def _check_together(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError("add_generation_prompt must be the opposite of continue_final_message")
        ends_in_answer = len(self.messages) > 1 and self.messages[-1].role == "assistant"
        if self.continue_final_message and not ends_in_answer:
            raise ValueError("continue_final_message needs a prompt and then an assistant message")
        return self

    def forced_tools(self) -> dict[str, Schema]:
        """The tools of which the reply must call one. Tasks ask for that with a JSON schema."""
        if self.tool_choice in ("auto", "none"):
            return {}
        tools = tools_by_name(self.tools)
        if isinstance(self.tool_choice, NamedChoice):
            tools = {name: tools[name] for name in tools.keys() & {self.tool_choice.function.name}}
        if not tools:
            raise ApiError(400, "tool_choice needs a tool that is in tools.", param="tool_choice")
        return tools

    def prompts(self, system: str | None) -> list[Any]:
        chat = [turn.message() for turn in self.messages]
        if self.continue_final_message:
            del chat[-1]
        if system is not None and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": system})
        if forced := self.forced_tools():
            order = (
                '\n\nCall one of these tools. Reply with {"name": <tool>, "arguments": {...}}.\n'
                + "\n".join(to_json(tool["function"]) for tool in forced.values())
            )
            has_parts = isinstance(chat[0]["content"], list)
            chat[0]["content"] += [{"type": "text", "text": order}] if has_parts else order
        # The same prompt to a worker, and what a method written for text prompts expects.
        first = chat[0]["content"]
        is_text = isinstance(first, str) and chat == [{"role": "user", "content": first}]
        return [first if is_text else chat]

    def _own_fields(self) -> dict[str, Any]:
        fields = self.model_dump(include={"chat_template_kwargs", "reasoning_effort"})
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        if self.logprobs:
            fields["logprobs"] = self.top_logprobs
        if self.continue_final_message:
            fields["prefix"] = self.messages[-1].content
        if forced := self.forced_tools():
            fields["json_schema"] = reply_schema(forced, None)
        elif self.tools and self.tool_choice == "auto":
            fields["tools"] = list(tools_by_name(self.tools).values())
        return fields
