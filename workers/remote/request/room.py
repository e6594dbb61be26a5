"""Asks for fewer tokens when a server says that they do not fit its context."""

import re

from scaffold.core.base.errors import WorkerError
from scaffold.core.contracts.tasks import GenerationTask
from scaffold.workers.remote.connection import Json
from scaffold.workers.remote.errors import Refused
from scaffold.workers.remote.request.body import CHAT

# How vLLM, SGLang and OpenAI say that a request does not fit the model.
_NO_ROOM = re.compile(r"maximum context length|greater than max_model_len|tokens'? is too large")
_CONTEXT = re.compile(r"(?:context length is |context length of |max_model_len=\D*|at most )(\d+)")
_PROMPT = re.compile(r"(\d+) (?:tokens from the input|in the messages|in your prompt|input tokens)")


def within_room(route: str, body: Json, refusal: WorkerError) -> Json | None:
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


def explain(task: GenerationTask, body: Json, refusal: WorkerError) -> WorkerError:
    """The refusal, which may be of a token limit that the user never gave."""
    is_ours = task.max_tokens is None and "max_tokens" in body
    if not (is_ours and isinstance(refusal, Refused) and "token" in str(refusal)):
        return refusal
    return Refused(
        f"{str(refusal).rstrip('.')}. The task has no max_tokens, so the worker asked for "
        f"{body['max_tokens']}, since the server would stop early. If that is too many, set it."
    )
