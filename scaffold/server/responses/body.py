"""What a client may send to `/v1/responses`, and the chat request that means the same."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from scaffold.core.contracts.tools import Schema
from scaffold.server.bodies import (
    MOST_ITEMS,
    Alternatives,
    ChatBody,
    CommonFields,
    Effort,
    Named,
    few_fields,
)
from scaffold.server.errors import ApiError
from scaffold.server.responses.items import Item, as_chat
from scaffold.server.wire import Json


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class Closed(BaseModel):
    """An object whose unknown fields are refused, since they may change the answer."""

    model_config = ConfigDict(extra="forbid")


class Reasoning(Closed):
    """The whole thought is returned, so a wish for a summary changes nothing."""

    effort: Effort | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto", "all_turns"] | None = None


class TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    definition: Schema | None = Field(default=None, alias="schema")


class Text(Closed):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["medium"] | None = None


class FunctionTool(BaseModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class FunctionChoice(Named):
    type: Literal["function"]


class AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Named] = Field(max_length=128, fail_fast=True)


class ResponseBody(CommonFields):
    input: Annotated[
        list[Item], Field(max_length=MOST_ITEMS, fail_fast=True), BeforeValidator(_as_items)
    ]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: Annotated[dict[str, str], BeforeValidator(few_fields)] = Field(default_factory=dict)
    max_output_tokens: int | None = Field(default=None, ge=1)
    reasoning: Annotated[Reasoning, BeforeValidator(few_fields)] = Reasoning()
    text: Annotated[Text, BeforeValidator(few_fields)] = Text()
    tools: list[FunctionTool] = Field(default_factory=list, max_length=128, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = Field(default_factory=list, max_length=32, fail_fast=True)
    top_logprobs: Alternatives = 0

    @field_validator("tools", mode="before")
    @classmethod
    def _refuse_hosted_tools(cls, tools: Any) -> Any:
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and (kind := tool.get("type")) != "function":
                raise ValueError(f"only function tools are supported, not {kind!r}")
        return tools

    def as_chat(self, items: list[Item]) -> ChatBody:
        """`items` is the whole conversation: that of the previous response, and then the input."""
        messages = as_chat(items, self.instructions)
        if not messages:
            raise ApiError(400, "The input has no message.", param="input")
        return ChatBody.model_validate(
            self.model_dump(include={*CommonFields.model_fields} - {"stream_options"})
            | self._tool_fields()
            | {
                "messages": messages,
                "max_tokens": self.max_output_tokens,
                "reasoning_effort": self.reasoning.effort,
                "response_format": self._response_format(),
                "logprobs": "message.output_text.logprobs" in self.include or self.top_logprobs > 0,
                "top_logprobs": self.top_logprobs,
            }
        )

    def settings(self) -> Json:
        """The fields that a response repeats."""
        repeated = {
            "instructions", "previous_response_id", "store", "metadata", "max_output_tokens",
            "temperature", "top_p", "top_logprobs", "tools", "tool_choice", "parallel_tool_calls",
        }  # fmt: skip
        shape = self.text.format.model_dump(by_alias=True, exclude_none=True)
        if "schema" in shape:
            shape.setdefault("name", "answer")
        fields = self.model_dump(include=repeated)
        return fields | {"reasoning": {"effort": self.reasoning.effort}, "text": {"format": shape}}

    def _tool_fields(self) -> Json:
        tools, choice = self.tools, self.tool_choice
        mode: str | Json
        if isinstance(choice, AllowedTools):
            allowed = {tool.name for tool in choice.tools}
            tools, mode = [tool for tool in tools if tool.name in allowed], choice.mode
        else:
            mode = choice if isinstance(choice, str) else {"function": {"name": choice.name}}
        return {
            "tools": [{"function": tool.model_dump(exclude_none=True)} for tool in tools],
            "tool_choice": mode,
            "parallel_tool_calls": self.parallel_tool_calls,
        }

    def _response_format(self) -> Json:
        shape = self.text.format
        if shape.type != "json_schema":
            return {"type": shape.type}
        if shape.definition is None:
            raise ApiError(400, "A text.format of json_schema needs a schema.", param="text")
        return {"type": shape.type, "json_schema": {"schema": shape.definition}}
