"""A generation task as one kind of server wants it."""

import json
import re
from typing import Any

from scaffold.core.contracts.tasks import GenerationTask
from scaffold.core.contracts.tools import json_schema_of, tools_by_name
from scaffold.workers.remote.connection import Json
from scaffold.workers.remote.errors import Refused
from scaffold.workers.remote.profiles import PROFILES, Profile

CHAT, COMPLETIONS = "/chat/completions", "/completions"
_OPTIONS = tuple(PROFILES["vllm"].fields)  # No server honours a field that vLLM does not.
# How vLLM, SGLang and OpenAI say that a request does not fit the model.
_NO_ROOM = re.compile(r"maximum context length|greater than max_model_len|tokens'? is too large")
_CONTEXT = re.compile(r"(?:context length is |context length of |max_model_len=\D*|at most )(\d+)")
_PROMPT = re.compile(r"(\d+) (?:tokens from the input|in the messages|in your prompt|input tokens)")


def refuse(profile: Profile, what: str) -> Refused:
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
        options.pop("chat_template_kwargs", None)
        route, prompt = COMPLETIONS, {}
    else:
        route, prompt = CHAT, _chat(task, profile)

    body: Json = {"model": model, **prompt, "stream": True}
    body |= {"stream_options": {"include_usage": True}, **profile.always}
    if task.tools and task.logprobs is not None and not profile.streams_tool_logprobs:
        body["stream"] = False
    if limit := profile.raw_limit if route == COMPLETIONS else profile.chat_limit:
        body["max_tokens"] = limit
    if profile.generation_config:
        settings = {"do_sample": True, "top_k": options.pop("top_k", None)}
        body["generation_config"] = json.dumps({k: v for k, v in settings.items() if v is not None})
    for name, value in options.items():
        body |= _translate(name, value, route, profile)
    # Around a stop string servers merge or hold back tokens, which spoils their log-probabilities.
    if task.stop and profile.max_stops and task.logprobs is None:
        body["stop"] = list(task.stop[: profile.max_stops])
    body |= task.extra_body or {}
    if body.get("n", 1) != 1:
        raise Refused("A task is one sample, so extra_body cannot set n. Yield several tasks.")
    if not body["stream"]:
        del body["stream_options"]
    return route, body


def within_room(route: str, body: Json, refusal: Refused) -> Json | None:
    """The body to send again, if the server may have refused a token limit beyond its own.

    Its own is then the lower one, so nothing is lost. A prompt that is too long fails once more.
    """
    limits = [name for name in ("max_tokens", "max_completion_tokens") if body.get(name)]
    if not limits or not _NO_ROOM.search(str(refusal)):
        return None
    if route == CHAT:
        return {name: value for name, value in body.items() if name not in limits}
    # Here no limit would mean 16 tokens, so the room is worked out from the refusal's numbers.
    context, prompt = _CONTEXT.search(str(refusal)), _PROMPT.search(str(refusal))
    room = int(context[1]) if context else 0
    if prompt:
        room -= int(prompt[1]) + 1  # Some versions of SGLang refuse an exact fit.
    elif isinstance(body["prompt"], list):
        room -= len(body["prompt"]) + 1
    return body | {limits[0]: room} if 0 < room < body[limits[0]] else None


def explain(task: GenerationTask, body: Json, refusal: Refused) -> Refused:
    """The refusal, which may be of a token limit that the user never gave."""
    if task.max_tokens is not None or "max_tokens" not in body or "token" not in str(refusal):
        return refusal
    return Refused(
        f"{str(refusal).rstrip('.')}. The task has no max_tokens, so the worker asked for "
        f"{body['max_tokens']}, since the server would stop early. If that is too many, set it."
    )


def _is_plain(task: GenerationTask) -> bool:
    """Whether the task needs nothing that only the chat route has."""
    return not (task.tools or task.json_schema is not None or _has_media(task))


def _has_media(task: GenerationTask) -> bool:
    """Rendered as text, a chat keeps only a placeholder of an image."""
    lists = [turn["content"] for turn in task.messages if isinstance(turn.get("content"), list)]
    return any(isinstance(part, dict) and "text" not in part for parts in lists for part in parts)


def _options(task: GenerationTask, profile: Profile) -> Json:
    options = {}
    for name in _OPTIONS:
        value = getattr(task, name)
        if value is None or (name in ("ignore_eos", "tools", "chat_template_kwargs") and not value):
            continue
        if name not in profile.fields:
            raise refuse(profile, name)
        options[name] = value
    return options


def _translate(name: str, value: Any, route: str, profile: Profile) -> Json:
    match name:
        case "logprobs" if route == CHAT:
            return {"logprobs": True, "top_logprobs": value} if value else {"logprobs": True}
        case "logprobs":
            return {"logprobs": max(value, 1)}  # llama-server reads 0 as none at all.
        case "tools":
            return {"tools": list(tools_by_name(value).values())}
        case "json_schema":
            schema = {"name": "answer", "schema": json_schema_of(value)}
            return {"response_format": {"type": "json_schema", "json_schema": schema}}
        case "top_k":
            return {"top_k": value or profile.no_top_k}
    return {profile.fields[name]: value}


def _chat(task: GenerationTask, profile: Profile) -> Json:
    if not task.prefix:
        return {"messages": task.messages}
    if profile.prefix is None:
        raise refuse(profile, "prefix")
    chat: Json = {"messages": [*task.messages, {"role": "assistant", "content": task.prefix}]}
    if profile.prefix == "flag":
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    return chat


def _raw_prompt(task: GenerationTask, profile: Profile, options: Json) -> Any:
    given = options | {"system": task.system, "prefix": task.prefix or None}
    _forbid(given, "a raw prompt", "system", "tools", "json_schema", "chat_template_kwargs")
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
