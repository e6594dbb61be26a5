"""Asks the server which of the marks in a task are tokens of its model, and breaks those."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from scaffold.core.base.errors import WorkerError
from scaffold.core.contracts.tasks import GenerationTask, Message
from scaffold.core.contracts.tools import tools_by_name
from scaffold.workers.remote.connection import Connection
from scaffold.workers.remote.errors import Transient
from scaffold.workers.remote.profile import Profile
from scaffold.workers.remote.request.body import is_raw
from scaffold.workers.remote.self_hosted import marks

T = TypeVar("T")

_MOST_REMEMBERED = 10_000


class Vocabulary:
    def __init__(self, model: str, connection: Connection, profile: Profile) -> None:
        self._model = model
        self._connection = connection
        self._profile = profile
        self._asking = asyncio.Lock()
        self._is_token: dict[str, bool] = {}
        self._listed: set[str] | None = None

    async def plain_task(self, task: GenerationTask) -> GenerationTask:
        """The task, with no mark in its chat, its prefix or its tools that could make a turn."""
        if self._profile.keeps_text or is_raw(task):
            return task
        chat = task.messages
        tools = list(tools_by_name(task.tools).values()) if task.tools else None

        def rewrite(is_special: marks.IsSpecial) -> GenerationTask:
            fields = {
                "prompt": marks.break_chat(chat, is_special),
                "system": None,
                "prefix": marks.break_marks(task.prefix, is_special, "assistant"),
                "tools": marks.break_marks(tools, is_special, "system"),
            }
            return task.model_copy(update=fields)

        return await self._apply(rewrite)

    async def plain_chat(self, chat: list[Message]) -> list[Message]:
        return await self._apply(lambda is_special: marks.break_chat(chat, is_special))

    async def plain_pieces(self, answer: str) -> list[str]:
        """An answer in pieces, none of which holds a whole mark that could make a turn."""
        return await self._apply(lambda special: marks.split_marks(answer, special, "assistant"))

    async def _apply(self, rewrite: Callable[[marks.IsSpecial], T]) -> T:
        """A first pass changes nothing, and collects the marks to ask about in one request."""
        suspects: set[str] = set()

        def note(mark: str) -> bool:
            suspects.add(mark)
            return False

        unchanged = rewrite(note)
        if not suspects:
            return unchanged
        special = await self._special(suspects)
        return rewrite(special.__contains__) if special else unchanged

    async def _special(self, suspects: set[str]) -> set[str]:
        if self._profile.vocabulary is not None:
            try:
                return await self._remembered(suspects)
            except Transient:
                raise
            except (WorkerError, LookupError):  # A gateway may pass on OpenAI's routes alone.
                pass
        return set(filter(marks.is_known, suspects))

    async def _remembered(self, suspects: set[str]) -> set[str]:
        async with self._asking:
            if len(self._is_token) > _MOST_REMEMBERED:
                self._is_token.clear()
            if new := sorted(suspects - self._is_token.keys()):
                tokens = await self._tokens_among(new)
                self._is_token |= {mark: mark in tokens for mark in new}
            return {mark for mark in suspects if self._is_token[mark]}

    async def _tokens_among(self, texts: list[str]) -> set[str]:
        """A set that holds each of the texts that is a single token."""
        lines = "\n".join(texts)
        match self._profile.vocabulary:
            case "pieces":
                reply = await self._post("tokenize", content=lines, with_pieces=True)
                return {str(token["piece"]) for token in reply["tokens"]}
            case "token_strs":
                reply = await self._post("tokenize", prompt=lines, return_token_strs=True)
                return set(reply["token_strs"])
            case "batch":
                reply = await self._post("tokenize", prompt=texts, add_special_tokens=False)
                pairs = zip(texts, reply["tokens"], strict=True)
                return {text for text, ids in pairs if len(ids) == 1}
        if self._listed is None:
            reply = await self._post("api/show", verbose=True)
            tokens = reply["model_info"]["tokenizer.ggml.tokens"]
            self._listed = {token for token in tokens if token.startswith(("<", "[", "]"))}
        return self._listed

    async def _post(self, route: str, **fields: Any) -> Any:
        body = {"model": self._model, **fields}
        return await self._connection.fetch(self._connection.beside_api(route), body)
