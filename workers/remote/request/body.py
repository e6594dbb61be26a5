"""A generation task as one kind of server wants it."""

import json
from typing import Any

from scaffold.core.contracts.tasks import GenerationTask
from scaffold.core.contracts.tools import json_schema_of, tools_by_name
from scaffold.workers.remote.connection import Json
from scaffold.workers.remote.errors import Refused
from scaffold.workers.remote.profile import Profile
from scaffold.workers.remote.profiles import OPTIONS
from scaffold.workers.remote.request.turns import chat_for

CHAT, COMPLETIONS = "/chat/completions", "/completions"
# Objects to which both we and `extra_body` may contribute.
_SHARED = ("provider", "reasoning")
_FIT_SCHEMA = "Answer with JSON that fits this JSON Schema:\n"


def refuse(profile: Profile, what: str) -> Refused:
    if profile.api == "responses":
        return Refused(f"The server's Responses API cannot honour {what}. Drop it.")
    if profile.name == "generic":
        return Refused(
            f"This server is of no known kind, so it might ignore {what}. "
            "Name its kind with server=, or send its own fields in extra_body."
        )
    return Refused(f"The server ({profile.name}) cannot honour {what}. Use another, or drop it.")


def is_raw(task: GenerationTask) -> bool:
    """Whether the task skips the chat template."""
    return bool(task.raw) or (isinstance(task.prompt, list) and isinstance(task.prompt[0], int))


def build(model: str, task: GenerationTask, profile: Profile) -> tuple[str, Json]:
    """The route and the body. Raises if the server would ignore part of the task.

    A body for `COMPLETIONS` that has no prompt needs one from `Template.continuing`.
    """
    options = _options(task, profile)
    if is_raw(task):
        route, prompt = COMPLETIONS, {"prompt": _raw_prompt(task, profile, options)}
    elif task.prefix and profile.render and (profile.prefix is None or _is_plain(task)):
        given = options | {"an image or other media": _has_media(task) or None}
        _forbid(given, "prefix on this server", "tools", "json_schema", "an image or other media")
        for name in ("chat_template_kwargs", "reasoning_effort"):  # They went into the prompt.
            options.pop(name, None)
        route, prompt = COMPLETIONS, {}
    else:
        route, prompt = CHAT, _chat(task, profile)

    body: Json = {"model": model, **prompt, "stream": _can_stream(task, profile), **profile.always}
    body |= _limit(options.pop("max_tokens", None), route, profile)
    if profile.effort_in_template and options.pop("reasoning_effort", None):
        options["chat_template_kwargs"] = template_switches(task)
    if profile.generation_config:
        settings = {"do_sample": True, "top_k": options.pop("top_k", None)}
        body["generation_config"] = json.dumps({k: v for k, v in settings.items() if v is not None})
    for name, value in options.items():
        body |= _translate(name, value, route, profile)
    # Around a stop string servers merge or hold back tokens, which spoils their log-probabilities.
    if task.stop and profile.max_stops and task.logprobs is None:
        body["stop"] = list(task.stop[: profile.max_stops])
    for name, value in (task.extra_body or {}).items():
        is_shared = name in _SHARED and name in body and isinstance(value, dict)
        body[name] = body[name] | value if is_shared else value
    if body.get("n", 1) != 1:
        raise Refused("A task is one sample, so extra_body cannot set n. Yield several tasks.")
    if not body["stream"]:
        body.pop("stream_options", None)
    return route, body


def given_options(task: GenerationTask) -> Json:
    """The task's fields that ask something of a server."""
    values = {name: getattr(task, name) for name in OPTIONS}
    return {
        name: value
        for name, value in values.items()
        if value is not None
        and (value or name not in ("ignore_eos", "tools", "chat_template_kwargs"))
    }


def takes(profile: Profile, name: str, value: Any) -> bool:
    if name == "reasoning_effort" and value in profile.efforts:
        return True
    return name in profile.fields or name == "max_tokens"  # The client can enforce that itself.


def own_limit(task: GenerationTask, profile: Profile) -> int | None:
    """The task's `max_tokens`, if the server cannot be relied on to keep it."""
    is_sent = "max_tokens" in profile.fields and (task.max_tokens or 0) >= profile.least_tokens
    return None if is_sent and not profile.may_ignore_limit else task.max_tokens


def template_switches(task: GenerationTask) -> Json:
    """The chat template's variables, with `reasoning_effort` as templates read it."""
    switches: Json = {}
    if effort := task.reasoning_effort:
        switches["enable_thinking"] = effort != "none"
        if effort != "none":
            switches["reasoning_effort"] = effort
    return switches | (task.chat_template_kwargs or {})


def _can_stream(task: GenerationTask, profile: Profile) -> bool:
    if task.tools and task.logprobs is not None and not profile.streams_tool_logprobs:
        return False
    return not (task.logprobs and profile.counts_logprobs)


def _limit(wanted: int | None, route: str, profile: Profile) -> Json:
    limit = wanted or (profile.raw_limit if route == COMPLETIONS else profile.chat_limit)
    if not limit or "max_tokens" not in profile.fields:
        return {}
    limit = max(profile.least_tokens, min(limit, profile.most_tokens or limit))
    return {profile.fields["max_tokens"]: limit}


def _is_plain(task: GenerationTask) -> bool:
    """Whether the task needs nothing that only the chat route has."""
    return not (task.tools or task.json_schema is not None or _has_media(task))


def _has_media(task: GenerationTask) -> bool:
    """Rendered as text, a chat keeps only a placeholder of an image."""
    lists = [turn["content"] for turn in task.messages if isinstance(turn.get("content"), list)]
    return any(isinstance(part, dict) and "text" not in part for parts in lists for part in parts)


def _options(task: GenerationTask, profile: Profile) -> Json:
    options = given_options(task)
    for name, value in options.items():
        if not takes(profile, name, value):
            raise refuse(profile, f"{name}={value!r}" if name == "reasoning_effort" else name)
    return options


def _translate(name: str, value: Any, route: str, profile: Profile) -> Json:
    match name:
        case "logprobs" if route == CHAT and not profile.counts_logprobs:
            return {"logprobs": True, "top_logprobs": value} if value else {"logprobs": True}
        case "logprobs":
            return {"logprobs": max(value, 1)}  # llama-server reads 0 as none at all.
        case "tools":
            return {"tools": list(tools_by_name(value).values())}
        case "json_schema" if profile.json_mode:
            return {"response_format": {"type": "json_object"}}
        case "json_schema":
            schema = {"name": "answer", "schema": json_schema_of(value)}
            return {"response_format": {"type": "json_schema", "json_schema": schema}}
        case "top_k":
            return {"top_k": value or profile.no_top_k}
        case "reasoning_effort" if value in profile.efforts:
            return dict(profile.efforts[value])
    outer, _, inner = profile.fields[name].partition(".")
    return {outer: {inner: value} if inner else value}


def _chat(task: GenerationTask, profile: Profile) -> Json:
    messages = chat_for(profile, task.messages)
    if task.json_schema is not None and profile.json_mode:
        messages = _with_instruction(
            messages, _FIT_SCHEMA + json.dumps(json_schema_of(task.json_schema))
        )
    if not task.prefix:
        return {"messages": messages}
    if profile.prefix is None:
        raise refuse(profile, "prefix")
    chat: Json = {"messages": [*messages, {"role": "assistant", "content": task.prefix}]}
    if profile.prefix == "flag":
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    return chat


def _with_instruction(chat: list[Json], text: str) -> list[Json]:
    """Many templates take only one system message, so the text joins the one that is there."""
    first = chat[0]
    if first["role"] == "system" and isinstance(first.get("content"), str):
        return [first | {"content": f"{first['content']}\n\n{text}"}, *chat[1:]]
    return [{"role": "system", "content": text}, *chat]


def _raw_prompt(task: GenerationTask, profile: Profile, options: Json) -> Any:
    given = options | {"system": task.system, "prefix": task.prefix or None}
    _forbid(given, "a raw prompt", "system", "tools", "json_schema")
    _forbid(given, "a raw prompt", "chat_template_kwargs", "reasoning_effort")
    if isinstance(task.prompt, str):
        if not profile.raw:
            raise refuse(profile, "raw")
        return task.prompt + (task.prefix or "")
    if not isinstance(task.prompt[0], int):
        raise Refused("raw skips the chat template, so it needs text, not messages.")
    if not profile.token_ids:
        raise refuse(profile, "a prompt of token ids")
    _forbid(given, "a prompt of token ids", "prefix")
    return task.prompt


def _forbid(given: Json, beside: str, *names: str) -> None:
    for name in names:
        if given.get(name) is not None:
            raise Refused(f"OpenAIWorker cannot combine {name} with {beside}. Drop one.")
