"""The table of servers: the hosted APIs, and then those that people run themselves.

A row leaves out a field that the server would ignore, or that none of its models takes. What only
some of its models refuse is learnt from their refusals, in `request/adaptation.py`.
"""

from dataclasses import replace

from scaffold.core.contracts.thoughts import MISTRAL, THINK
from scaffold.workers.remote.profile import USAGE, Profile


def _named(names: str, **renamed: str) -> dict[str, str]:
    return {name: name for name in names.split()} | renamed


_BASIC = _named("max_tokens temperature top_p tools")
_PENALTIES = _named("presence_penalty frequency_penalty")
_STANDARD = _BASIC | _PENALTIES | _named("seed logprobs json_schema reasoning_effort")
_SAMPLERS = _named("top_k min_p repetition_penalty")
_EXTENDED = _STANDARD | _SAMPLERS | _named("ignore_eos chat_template_kwargs")
_BEYOND_RESPONSES = ("seed", *_PENALTIES, *_SAMPLERS, "ignore_eos")

_THOUGHT = _named("reasoning_content")
# A server of no known kind gets back whatever it sent, and so does one that may stand before it.
_ALL_TURN_FIELDS = _THOUGHT | _named("reasoning_details extra_content thinking_parts")

_USAGE_AS_IT_GOES = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
# The marks of a thought may be special tokens, which these servers leave out of the text.
_KEEP_SPECIAL = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
_KEEP_MARKS = {"preserved_tokens": THINK.tags + MISTRAL.tags}
_BEYOND_ANY_CONTEXT = 2**30  # The refusal will say how much room there is.
# For a server that may not stop at the end of the context, where a loop would never end.
_LONG_ANSWER = 32_768

_NO_THINKING = {"none": {"thinking": {"type": "disabled"}}}
_THINKING_BUDGETS = {
    effort: {"thinking": {"type": "enabled", "budget_tokens": tokens}}
    for effort, tokens in {"low": 1024, "medium": 4096, "high": 16_384}.items()
}

_OPENAI = Profile(
    name="openai",
    fields=_STANDARD | {"max_tokens": "max_completion_tokens"},
    max_stops=0,  # Its reasoning models take none.
    responses_only=r"^(gpt-|o\d).*-(pro|codex|deep-research)\b|^codex-",
    raw=False,
    token_ids=False,
    keeps_text=True,
)
_TABLE = (
    _OPENAI,
    # Azure AI Foundry serves open models beside OpenAI's.
    replace(_OPENAI, name="azure", turn_fields=_THOUGHT, keeps_text=False, calls_as_text=True),
    Profile(
        name="anthropic",
        fields=_BASIC | _named("json_schema"),
        efforts=_NO_THINKING | _THINKING_BUDGETS,
        raw=False,
        token_ids=False,
        keeps_text=True,
    ),
    Profile(
        name="deepseek",
        fields=_BASIC | _PENALTIES | _named("logprobs json_schema reasoning_effort"),
        doubtful=dict.fromkeys(("temperature", "top_p", *_PENALTIES), "while the model thinks"),
        efforts=_NO_THINKING,
        json_mode=True,
        turn_fields=_THOUGHT,
        token_ids=False,
    ),
    Profile(
        name="gemini",
        fields=_BASIC | _named("presence_penalty logprobs json_schema reasoning_effort"),
        turn_fields=_named("extra_content"),
        unsigned_call={
            "extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}
        },
        raw=False,
        token_ids=False,
        keeps_text=True,
    ),
    Profile(
        name="groq",
        fields=_BASIC
        | _PENALTIES
        | _named("seed json_schema reasoning_effort", max_tokens="max_completion_tokens"),
        turn_fields={"reasoning_content": "reasoning"},
        raw=False,
        token_ids=False,
    ),
    Profile(
        name="mistral",
        fields=_BASIC | _PENALTIES | _named("json_schema reasoning_effort", seed="random_seed"),
        always={},  # Its last chunk has the usage, unasked.
        turn_fields=_named("thinking_parts"),
        raw=False,
        token_ids=False,
    ),
    Profile(
        name="openrouter",
        fields=_STANDARD | _SAMPLERS | {"reasoning_effort": "reasoning.effort"},
        always=USAGE | {"provider": {"require_parameters": True}},
        turn_fields=_named("reasoning_details", reasoning_content="reasoning"),
        token_ids=False,
        calls_as_text=True,
    ),
    Profile(
        name="together",
        fields=_STANDARD | _SAMPLERS | _named("chat_template_kwargs"),
        always=USAGE | {"context_length_exceeded_behavior": "truncate"},  # It lowers max_tokens.
        efforts={"none": {"reasoning": {"enabled": False}}},
        counts_logprobs=True,
        turn_fields={"reasoning_content": "reasoning"},
        token_ids=False,
        raw_limit=_LONG_ANSWER,
        calls_as_text=True,
    ),
    Profile(
        name="generic",
        fields=_STANDARD,
        turn_fields=_ALL_TURN_FIELDS,
        raw_limit=_LONG_ANSWER,
        calls_as_text=True,
    ),
    Profile(
        name="vllm",
        fields=_EXTENDED,
        always=_USAGE_AS_IT_GOES | _KEEP_SPECIAL,
        no_top_k=-1,
        turn_fields=_THOUGHT,
        responses_fields=(*_BEYOND_RESPONSES, "chat_template_kwargs"),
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
        doubtful={"seed": "depending on its version and flags"},
        always=_USAGE_AS_IT_GOES | _KEEP_SPECIAL,
        max_stops=32,
        no_top_k=-1,
        turn_fields=_THOUGHT,
        raw_limit=_BEYOND_ANY_CONTEXT,
        prefix="flag",
        appends_prefix=True,
        calls_as_text=True,
        vocabulary="batch",
        drops_tools=True,
        score=True,
        reward="classify_ids",
    ),
    Profile(
        name="llama.cpp",
        fields=_EXTENDED | {"repetition_penalty": "repeat_penalty"},
        always=USAGE | {"timings_per_token": True} | _KEEP_MARKS,
        effort_in_template=True,
        max_stops=32,
        turn_fields=_THOUGHT,
        responses_fields=(*_BEYOND_RESPONSES, "chat_template_kwargs"),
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
        fields=_BASIC | _named("seed top_k min_p logprobs json_schema reasoning_effort"),
        max_stops=32,
        turn_fields=_THOUGHT,
        token_ids=False,
        prefix="turn",
        render="ollama",
        vocabulary="listed",
    ),
    Profile(
        name="transformers",
        fields=_BASIC | _named("seed top_k chat_template_kwargs reasoning_effort"),
        effort_in_template=True,
        max_stops=32,
        turn_fields=_THOUGHT,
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
        turn_fields=_ALL_TURN_FIELDS,
        responses_fields=_BEYOND_RESPONSES,
        prefix="flag",
        keeps_text=True,
    ),
)
PROFILES = {profile.name: profile for profile in _TABLE}
# No server honours a field that vLLM does not.
OPTIONS = tuple(PROFILES["vllm"].fields)
