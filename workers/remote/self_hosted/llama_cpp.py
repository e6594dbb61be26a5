"""Takes llama-server's built-in sampling out of a request, since nobody chose it."""

import asyncio
import math
from collections import Counter
from typing import Any
from urllib.parse import quote

from scaffold.core.base.errors import WorkerError
from scaffold.core.contracts.thoughts import ThoughtMarks
from scaffold.workers.remote.connection import Connection, Json
from scaffold.workers.remote.errors import Transient

_BUILT_IN = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_PLAIN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_PENALTIES = {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_BUILT_IN_WINDOW, _WHOLE_CONTEXT = 64, -1


class LlamaSampling:
    def __init__(self, model: str, connection: Connection) -> None:
        self._model = model
        self._connection = connection
        self._asking = asyncio.Lock()
        self._settings: Json | None = None
        self._context: int | None = None

    async def complete(self, body: Json, marks: ThoughtMarks) -> Json:
        """The body, with plain sampling where the task, the operator and the model say nothing."""
        settings = await self._server_settings()
        chosen = {
            name
            for name, value in _BUILT_IN.items()
            if not math.isclose(settings.get(name, value), value, rel_tol=1e-6)
        }
        if chosen:
            chosen.add("top_p")  # Many makers choose the very value that is built in.
        added: Json = {name: value for name, value in _PLAIN.items() if name not in chosen}
        is_penalised = any(body.get(name, off) != off for name, off in _PENALTIES.items())
        window = settings.get("repeat_last_n", _BUILT_IN_WINDOW)
        if is_penalised and window == _BUILT_IN_WINDOW and "repeat_last_n" not in body:
            added["repeat_last_n"] = _WHOLE_CONTEXT
            if penalty := body.get("frequency_penalty"):
                # The server counts the prompt too, and would all but ban a long one's common words.
                counts = Counter(await self._prompt_ids(body))
                refunds = [[id_, count * penalty] for id_, count in counts.items()]
                body = body | {"logit_bias": refunds + _pairs(body.get("logit_bias") or [])}
        kept = dict.fromkeys([*body.get("preserved_tokens", ()), *marks.tags])
        return added | body | {"preserved_tokens": list(kept)}

    async def context(self) -> int | None:
        """The most tokens that a prompt and its answer may have together."""
        await self._server_settings()
        return self._context

    async def _server_settings(self) -> Json:
        """Its flags and the model's file both end up in these."""
        async with self._asking:
            if self._settings is None:
                route = self._connection.beside_api(f"props?model={quote(self._model, safe='')}")
                try:
                    props = await self._connection.fetch(route)
                    self._settings = props["default_generation_settings"]["params"]
                    self._context = props["default_generation_settings"].get("n_ctx")
                except Transient:
                    raise
                except (WorkerError, KeyError):  # A gateway may pass on OpenAI's routes alone.
                    self._settings = {}
            return self._settings

    async def _prompt_ids(self, body: Json) -> list[int]:
        prompt = body.get("prompt")
        if prompt is None:
            prompt = (await self._post("apply-template", **body))["prompt"]
        if isinstance(prompt, str):
            prompt = (await self._post("tokenize", model=self._model, content=prompt))["tokens"]
        return list(prompt)

    async def _post(self, route: str, **body: Any) -> Any:
        return await self._connection.fetch(self._connection.beside_api(route), body)


def _pairs(biases: Json | list[Any]) -> list[Any]:
    """A `logit_bias` as a list, in which a token may stand twice. Its biases then add up."""
    if isinstance(biases, list):
        return biases
    return [[int(key) if str(key).isdigit() else key, bias] for key, bias in biases.items()]
