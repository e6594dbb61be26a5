"""The ways in which one kind of server can differ from another. `profiles` has the table."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Body = Mapping[str, Any]

USAGE = {"stream_options": {"include_usage": True}}
_IN_RESPONSES = (
    "max_tokens", "temperature", "top_p", "tools", "logprobs", "json_schema", "reasoning_effort",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Profile:
    """One kind of server. Status 200 does not prove that it honoured a field.

    Attributes:
        fields: The task fields that it honours, and its name for each. A dot nests a name.
        doubtful: The fields that it takes and may ignore, each with the reason.
        always: What goes into every generation request.
        efforts: What it wants for a `reasoning_effort` that it does not take by that name.
        effort_in_template: Only the model's chat template can act on `reasoning_effort`.
        counts_logprobs: On the chat route too, `logprobs` is a count. A stream has no alternatives.
        json_mode: It takes no schema, but can be made to answer in JSON.
        max_stops: How many stop strings it takes. The client enforces all of them anyway.
        no_top_k: Its `top_k` for "no limit".
        least_tokens: The lowest `max_tokens` that it takes. The client enforces a lower one.
        most_tokens: The highest that it takes.
        may_ignore_limit: Its name for `max_tokens` is a guess, so the client enforces that too.

        turn_fields: What it takes back with an assistant's turn, and its name for each.
        unsigned_call: What it wants on a tool call that another model made.
        api: The route to which chats go.
        responses_only: A pattern for the names of its models that have no chat route.
        responses_fields: What its Responses API takes beyond OpenAI's.

        raw: `/completions` takes text without applying the chat template.
        token_ids: `/completions` takes token ids.
        raw_limit: The `max_tokens` of a task with none, where `/completions` would stop early.
        chat_limit: The same for the chat route.
        needs_v1: Outside /v1 it has the same routes, but `/completions` is not OpenAI's.
        prefix: Its chat route continues an answer given a flag, or given a last assistant turn.
        appends_prefix: It puts a prefix after the template's own start of an answer.
        render: Its route that applies the chat template. A prefix is then continued as a raw
            prompt, since a template may trim a last turn or rewrite its thoughts.
        generation_config: It is greedy unless transformers' settings say otherwise.
        drops_tools: It ignores tools if the model's chat template has no place for them.
        calls_as_text: Unless it has a parser for the model, a tool call comes back as text.
        keeps_text: It never reads a special token out of a message's content.
        vocabulary: How it tells which texts are single tokens.
        streams_tool_logprobs: A stream can have both tools and log-probabilities.
        keep_alive: A connection can be used again after a stream.
        score: It has `/tokenize`, and echoes the prompt's log-probabilities.
        reward: How it serves a reward model.
    """

    name: str
    fields: Mapping[str, str]
    doubtful: Mapping[str, str] = field(default_factory=dict)
    always: Body = field(default_factory=lambda: USAGE)
    efforts: Mapping[str, Body] = field(default_factory=dict)
    effort_in_template: bool = False
    counts_logprobs: bool = False
    json_mode: bool = False
    max_stops: int = 4
    no_top_k: int = 0
    least_tokens: int = 1
    most_tokens: int | None = None
    may_ignore_limit: bool = False

    turn_fields: Mapping[str, str] = field(default_factory=dict)
    unsigned_call: Body = field(default_factory=dict)
    api: Literal["chat", "responses"] = "chat"
    responses_only: str | None = None
    responses_fields: tuple[str, ...] = ()

    raw: bool = True
    token_ids: bool = True
    raw_limit: int | None = None
    chat_limit: int | None = None
    needs_v1: bool = False
    prefix: Literal["flag", "turn"] | None = None
    appends_prefix: bool = False
    render: Literal["apply-template", "tokenize", "ollama"] | None = None
    generation_config: bool = False
    drops_tools: bool = False
    calls_as_text: bool = False
    keeps_text: bool = False
    vocabulary: Literal["pieces", "token_strs", "batch", "listed"] | None = None
    streams_tool_logprobs: bool = True
    keep_alive: bool = True
    score: bool = False
    reward: Literal["classify_chat", "classify_ids", "rerank"] | None = None

    def on_responses(self) -> "Profile":
        """The same server, called at `/responses`. The names are still those of a chat's body."""
        own = {name: self.fields[name] for name in self.responses_fields}
        thought = {"reasoning_content"} & self.turn_fields.keys() if own else set()
        return replace(
            self,
            api="responses",
            fields={name: name for name in _IN_RESPONSES if name in self.fields} | own,
            # A later turn brings the thoughts back, so the server need not keep the conversation.
            always={name: value for name, value in self.always.items() if name not in USAGE}
            | {"store": False, "include": ["reasoning.encrypted_content"]},
            efforts={},
            counts_logprobs=False,
            max_stops=self.max_stops if own else 0,
            turn_fields={name: name for name in ("reasoning_items", "phase", *thought)},
            unsigned_call={},
        )
