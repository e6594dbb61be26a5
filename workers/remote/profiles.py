"""How OpenAI-compatible servers differ. Status 200 does not prove that a field was honoured."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from scaffold.core.contracts.thoughts import THOUGHT_MARKS


def _named(names: str, **renamed: str) -> dict[str, str]:
    return {name: name for name in names.split()} | renamed


_BASIC = _named("max_tokens temperature top_p seed tools")
_STANDARD = _BASIC | _named("presence_penalty frequency_penalty logprobs json_schema")
_EXTENDED = _STANDARD | _named("top_k min_p repetition_penalty ignore_eos chat_template_kwargs")
_USAGE_AS_IT_GOES = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
# Outside a chat, llama-server leaves any other special token out of the text.
_KEEP_MARKS = {"preserved_tokens": [mark for each in THOUGHT_MARKS for mark in each.all]}
_BEYOND_ANY_CONTEXT = 2**30  # The refusal will say how much room there is.
# For a server that may not stop at the end of the context, where a loop would never end.
_LONG_ANSWER = 32_768


@dataclass(frozen=True, kw_only=True)
class Profile:
    """One kind of server.

    Attributes:
        fields: The task fields that it honours, and its name for each.
        always: What goes into every generation request.
        max_stops: How many stop strings it takes. The client enforces all of them anyway.
        no_top_k: Its `top_k` for "no limit".
        raw: `/completions` takes text without applying the chat template.
        token_ids: `/completions` takes token ids.
        raw_limit: The `max_tokens` of a task with none, where `/completions` would stop early.
        chat_limit: The same for the chat route.
        needs_v1: Outside /v1 it has the same routes, but `/completions` is not OpenAI's.
        prefix: Its chat route continues an answer given a flag, or given a last assistant turn.
        appends_prefix: It puts a prefix after the template's own start of an answer.
        render: Its route that applies the chat template. A prefix is then continued as a raw
            prompt, since a template may trim a last turn or rewrite its thoughts.
        doubtful_seed: Whether it honours `seed` depends on its version and flags.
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
    always: Mapping[str, Any] = field(default_factory=dict)
    max_stops: int = 4
    no_top_k: int = 0
    raw: bool = True
    token_ids: bool = True
    raw_limit: int | None = None
    chat_limit: int | None = None
    needs_v1: bool = False
    prefix: Literal["flag", "turn"] | None = None
    appends_prefix: bool = False
    render: Literal["apply-template", "tokenize", "ollama"] | None = None
    doubtful_seed: bool = False
    generation_config: bool = False
    drops_tools: bool = False
    calls_as_text: bool = False
    keeps_text: bool = False
    vocabulary: Literal["pieces", "token_strs", "batch", "listed"] | None = None
    streams_tool_logprobs: bool = True
    keep_alive: bool = True
    score: bool = False
    reward: Literal["classify_chat", "classify_ids", "rerank"] | None = None


PROFILES = {
    profile.name: profile
    for profile in (
        Profile(name="generic", fields=_STANDARD, raw_limit=_LONG_ANSWER, calls_as_text=True),
        Profile(
            name="openai",
            fields=_STANDARD | {"max_tokens": "max_completion_tokens"},
            max_stops=0,  # Its reasoning models take none.
            raw=False,
            token_ids=False,
            keeps_text=True,
        ),
        Profile(
            name="vllm",
            fields=_EXTENDED,
            always=_USAGE_AS_IT_GOES,
            no_top_k=-1,
            raw_limit=_BEYOND_ANY_CONTEXT,
            prefix="flag",
            render="tokenize",
            vocabulary="token_strs",
            drops_tools=True,
            score=True,
            reward="classify_chat",
        ),
        Profile(
            name="sglang",
            fields=_EXTENDED,
            always=_USAGE_AS_IT_GOES,
            max_stops=32,
            no_top_k=-1,
            raw_limit=_BEYOND_ANY_CONTEXT,
            prefix="flag",
            appends_prefix=True,
            doubtful_seed=True,
            calls_as_text=True,
            vocabulary="batch",
            drops_tools=True,
            score=True,
            reward="classify_ids",
        ),
        Profile(
            name="llama.cpp",
            fields=_EXTENDED | {"repetition_penalty": "repeat_penalty"},
            always={"timings_per_token": True} | _KEEP_MARKS,
            max_stops=32,
            needs_v1=True,
            render="apply-template",  # Given a last assistant turn, it may repeat that turn.
            drops_tools=True,
            vocabulary="pieces",
            streams_tool_logprobs=False,
            keep_alive=False,
            reward="rerank",
        ),
        Profile(
            name="ollama",
            # One of its two engines ignores penalties, and nothing tells which runs a model.
            fields=_BASIC | _named("top_k min_p logprobs json_schema"),
            max_stops=32,
            token_ids=False,
            prefix="turn",
            render="ollama",
            vocabulary="listed",
        ),
        Profile(
            name="transformers",
            fields=_BASIC | _named("top_k chat_template_kwargs"),
            max_stops=32,
            token_ids=False,
            raw_limit=_LONG_ANSWER,
            chat_limit=_LONG_ANSWER,
            generation_config=True,
            calls_as_text=True,
            drops_tools=True,
        ),
        Profile(
            name="scaffold",
            fields=_EXTENDED,
            always=_USAGE_AS_IT_GOES,
            prefix="flag",
            keeps_text=True,
        ),
    )
}

_OWNERS = {
    "vllm": "vllm",
    "sglang": "sglang",
    "llamacpp": "llama.cpp",
    "library": "ollama",
    "scaffold": "scaffold",
}


def recognise(listing: Any) -> Profile:
    """The profile of the server that gave this answer to `GET /models`."""
    models = listing.get("data") if isinstance(listing, dict) else None
    for model in models if isinstance(models, list) else ():
        if not isinstance(model, dict):
            continue
        owner = str(model.get("owned_by"))
        if name := _OWNERS.get(owner):
            return PROFILES[name]
        if re.search(rf"(^|/){re.escape(owner)}/[^/]+:[^/]+$", str(model.get("id"))):
            return PROFILES["ollama"]  # A model from outside its library: owner/name:tag.
        if model.get("status") in ({"value": "loaded"}, {"value": "unloaded"}):
            return PROFILES["transformers"]
    return PROFILES["generic"]


def recognise_routes(description: Any) -> Profile:
    """The same for `GET /openapi.json`, which alone gives an older `transformers serve` away."""
    routes = description.get("paths") if isinstance(description, dict) else None
    is_transformers = isinstance(routes, dict) and routes.keys() >= {"/load_model", "/reset"}
    return PROFILES["transformers" if is_transformers else "generic"]
