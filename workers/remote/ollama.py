"""Ollama's own API, behind the bodies and chunks of OpenAI's.

Ollama's OpenAI routes drop the start of a chat that does not fit the context, forget it when the
answer fills the context, and sample with a `top_k` of 40 and a repeat penalty. No field of theirs
turns any of that off, and `/api/chat` and `/api/generate` have a field for each.
"""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from scaffold.core.contracts.tasks import Message
from scaffold.workers.remote.connection import Connection, Json
from scaffold.workers.remote.errors import NotFound, Refused

_OLDEST = (0, 13)  # It is known to honour `truncate` and `shift`, which old versions ignore.
_PLAIN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repeat_penalty": 1.0}
_OPTIONS = {"max_tokens": "num_predict"} | {
    name: name
    for name in (*_PLAIN, "min_p", "seed", "stop", "presence_penalty", "frequency_penalty")
}
_PARAMETER = re.compile(r"^(\w+) +(.+)$", re.MULTILINE)
_BASE64 = re.compile(r"data:[^,]*;base64,")
_ADVICE = {
    "context length": "Shorten the prompt, or start Ollama with a larger OLLAMA_CONTEXT_LENGTH, "
    "or give the model a larger num_ctx.",
    "does not support thinking": "Drop reasoning_effort.",
    "think value": "Give reasoning_effort one of those levels, or 'none'.",
}


class Ollama:
    def __init__(self, model: str, connection: Connection) -> None:
        self._model = model
        self._connection = connection
        self._asking = asyncio.Lock()
        self._parameters: list[tuple[str, str]] | None = None

    async def stream(self, route: str, body: Json) -> AsyncGenerator[list[Json], None]:
        """As `Connection.stream`. The body shows which of the two routes is meant."""
        native = _native_body(body, await self._modelfile())
        url = self._connection.beside_api("api/chat" if "messages" in native else "api/generate")
        with _explained():
            async with aclosing(self._connection.stream(url, native, bare_lines=True)) as batches:
                async for replies in batches:
                    yield [_chunk(reply) for reply in replies]

    async def render(self, body: Json) -> str:
        """The prompt that the model's template makes of a chat."""
        native = _native_body(body, await self._modelfile())
        native |= {"_debug_render_only": True, "stream": False}
        with _explained():
            reply = await self._connection.fetch(self._connection.beside_api("api/chat"), native)
        return str(reply["_debug_info"]["rendered_template"])

    async def _modelfile(self) -> list[tuple[str, str]]:
        """The parameters that the model's makers set."""
        async with self._asking:
            if self._parameters is None:
                await self._check_version()
                route = self._connection.beside_api("api/show")
                shown = await self._connection.fetch(route, {"model": self._model})
                self._parameters = _PARAMETER.findall(shown.get("parameters") or "")
            return self._parameters

    async def _check_version(self) -> None:
        try:
            reply = await self._connection.fetch(self._connection.beside_api("api/version"))
        except NotFound:
            raise Refused(
                "Ollama cuts a long chat with no error unless it is called at /api, and this "
                "address has no such routes. Give Ollama's own address, or have the gateway "
                "pass /api on."
            ) from None
        version = tuple(map(int, re.findall(r"\d+", reply["version"])[:2]))
        if (0, 0) < version < _OLDEST:  # A build from source calls itself 0.0.0.
            raise Refused(
                f"Ollama {reply['version']} may cut a long chat with no error. "
                f"Upgrade it to {_OLDEST[0]}.{_OLDEST[1]} or later."
            )


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        for words, advice in _ADVICE.items():
            if words in str(refusal):
                raise Refused(f"{refusal}. {advice}") from None
        raise


def _native_body(body: Json, modelfile: list[tuple[str, str]]) -> Json:
    """Fields that OpenAI's API lacks, which come from `extra_body`, pass as they are."""
    body = {name: value for name, value in body.items() if name != "stream_options"}
    chosen = dict(modelfile)
    options: Json = {name: value for name, value in _PLAIN.items() if name not in chosen}
    options |= {_OPTIONS[name]: body.pop(name) for name in _OPTIONS if name in body}
    if isinstance(options.get("stop"), list):  # They would replace those that end the model's turn.
        options["stop"] = options["stop"] + [_unquote(v) for name, v in modelfile if name == "stop"]
    native: Json = {"truncate": False, "shift": False, "options": options | body.pop("options", {})}
    effort = body.pop("reasoning_effort", None) or body.pop("reasoning", {}).get("effort")
    if "messages" in body:
        native["messages"] = _messages(body.pop("messages"))
        if effort:  # Only the chat template acts on it.
            native["think"] = False if effort == "none" else effort
    else:
        native |= {"raw": True, "think": False}  # The marks of a thought then stay in the text.
        if "logprobs" in body:
            native |= {"logprobs": True, "top_logprobs": body.pop("logprobs")}
    if "tools" in body:
        native["tools"] = [_tool(tool) for tool in body.pop("tools")]
    if (form := body.pop("response_format", None)) and form["type"] != "text":
        native["format"] = form["json_schema"]["schema"] if "json_schema" in form else "json"
    return native | body


def _unquote(text: str) -> str:
    """Go's quoting, which differs from JSON's only for unprintable characters."""
    return str(json.loads(re.sub(r"(\\\\)|\\x", lambda found: found[1] or r"\u00", text)))


def _messages(chat: list[Message]) -> list[Json]:
    turns: list[Json] = []
    names: dict[Any, str] = {}
    for message in chat:
        turn: Json = {"role": message["role"], **_content(message.get("content") or "")}
        if thought := message.get("reasoning") or message.get("reasoning_content"):
            turn["thinking"] = thought
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
            names[call.get("id")] = name
            function = {"name": name, "arguments": _arguments(name, arguments)}
            turn.setdefault("tool_calls", []).append({"id": call.get("id"), "function": function})
        if message["role"] == "tool":
            turn["tool_call_id"] = message.get("tool_call_id")
            turn["tool_name"] = message.get("name") or names.get(turn["tool_call_id"])
        turns.append(turn)
    return turns


def _arguments(name: str, arguments: Any) -> Any:
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        raise Refused(f"The chat holds a call of {name} whose arguments are not JSON.") from None


def _content(content: str | list[Json]) -> Json:
    if isinstance(content, str):
        return {"content": content}
    media = [_media(part) for part in content if "text" not in part]
    text = "\n\n".join(part["text"] for part in content if "text" in part)
    return {"content": text, "images": media}


def _media(part: Json) -> str:
    if "input_audio" in part:
        return str(part["input_audio"]["data"])
    image = part.get("image_url", "")
    url = str(image.get("url") if isinstance(image, dict) else image)
    if not (start := _BASE64.match(url)):
        raise Refused("Ollama takes text, audio, and images that are base64 data: URLs.")
    return url[start.end() :]


def _tool(tool: Json) -> Json:
    """Ollama reads a `$ref` as an empty schema, so each is replaced by what it names."""
    root = tool["function"].get("parameters", {})
    named = {
        f"#/{group}/{name}": schema
        for group in ("$defs", "definitions")
        for name, schema in root.get(group, {}).items()
    }

    def expand(value: Any, within: tuple[str, ...]) -> Any:
        if isinstance(value, list):
            return [expand(item, within) for item in value]
        if not isinstance(value, dict):
            return value
        fields = {name: expand(item, within) for name, item in value.items()}
        reference = value.get("$ref")
        if isinstance(reference, str) and reference in named and reference not in within:
            del fields["$ref"]
            return expand(named[reference], (*within, reference)) | fields
        return fields

    return tool | {"function": tool["function"] | {"parameters": expand(root, ())}}


def _chunk(reply: Json) -> Json:
    message = reply.get("message") or {}
    choice = {
        "delta": {
            "content": message.get("content") or reply.get("response"),
            "reasoning": message.get("thinking") or reply.get("thinking"),
            "tool_calls": message.get("tool_calls"),
        },
        "logprobs": {"content": reply.get("logprobs")},
        "finish_reason": reply.get("done_reason"),
    }
    if not reply.get("done"):
        return {"choices": [choice]}
    usage = {
        "prompt_tokens": reply.get("prompt_eval_count"),
        "completion_tokens": reply.get("eval_count"),
    }
    return {"choices": [choice], "usage": usage}
