"""The server's tokenizer and chat template, which OpenAI's API does not show."""

import asyncio
from typing import Any

from scaffold.core.base.errors import WorkerError
from scaffold.core.contracts.tasks import GenerationTask
from scaffold.core.contracts.thoughts import (
    THOUGHT_MARKS,
    ThoughtMarks,
    after_template,
    marks_of,
)
from scaffold.workers.remote.connection import Connection, Json
from scaffold.workers.remote.errors import NotFound, Refused, Transient
from scaffold.workers.remote.ollama import Ollama
from scaffold.workers.remote.profile import Profile
from scaffold.workers.remote.request.body import CHAT, template_switches
from scaffold.workers.remote.request.turns import chat_for

_OPENINGS = tuple(marks.opening for marks in THOUGHT_MARKS)
_END_TOKENS = 8  # Enough to hold a mark that opens a thought.


class Template:
    def __init__(
        self, model: str, connection: Connection, profile: Profile, ollama: Ollama
    ) -> None:
        self._model = model
        self._connection = connection
        self._profile = profile
        self._ollama = ollama
        self._probing = asyncio.Lock()
        self._takes_tools: bool | None = None
        self._rendered: str | None = None if profile.render or profile.appends_prefix else ""

    async def tokenize(self, **fields: Any) -> list[int]:
        """The ids of a `prompt`, or of `messages` up to where the answer begins."""
        return list((await self._post("tokenize", **fields))["tokens"])

    async def marks(self, task: GenerationTask) -> ThoughtMarks:
        """The marks of the model's thoughts. `THINK`, if the server does not show them."""
        return marks_of(await self._greeting(task.extra_body))

    async def header(self) -> str:
        """What must stand between a rendered chat and the text of an answer."""
        greeting = await self._greeting(None)
        return after_template(greeting, "A", marks_of(greeting))[1].removesuffix("A")

    async def continuing(
        self, task: GenerationTask, marks: ThoughtMarks
    ) -> tuple[str | list[int], str]:
        """The task's chat and prefix as one raw prompt, and the answer so far."""
        if self._profile.render != "tokenize":
            text = await self._render(task)
            mark, rest = after_template(text, task.prefix or "", marks)
            return text + rest, mark + rest
        # As ids, since not every tokenizer reads its own special tokens back from text.
        ids = await self.tokenize(**self._chat(task))
        end = await self._detokenize(ids[-_END_TOKENS:])
        mark, rest = after_template(end, task.prefix or "", marks)
        return ids + await self.tokenize(prompt=rest, add_special_tokens=False), mark + rest

    async def as_appended(self, task: GenerationTask, marks: ThoughtMarks) -> GenerationTask:
        """The task for SGLang, which would put a prefix's `<think>` after the template's own."""
        if not task.prefix or not task.prefix.startswith(_OPENINGS):
            return task
        try:
            ids = await self.tokenize(**self._chat(task))
            end = await self._detokenize(ids[-_END_TOKENS:])
        except (NotFound, Refused):  # Older versions tokenize no chat.
            return task
        return task.model_copy(update={"prefix": after_template(end, task.prefix, marks)[1]})

    async def check_last_turn(self, body: Json) -> None:
        """Find out whether Ollama's template continues a last assistant turn, or ends it."""
        prefix = body["messages"][-1]["content"]
        if not (await self._ollama.render(body)).rstrip().endswith(prefix.strip()):
            raise Refused(
                "The model's template on Ollama would start a new turn after prefix. Drop the "
                "task's tools, json_schema or images, or give the model a TEMPLATE that leaves "
                "a last assistant turn open."
            )

    async def check_tools(self, tools: list[Json]) -> None:
        """Find out, once, whether tools make the prompt any longer."""
        async with self._probing:
            if self._takes_tools is None:
                hello = [{"role": "user", "content": "Hello"}]
                bare = {"model": self._model, "messages": hello, "max_tokens": 1}
                sizes = [
                    (await self._connection.fetch(CHAT, body))["usage"]["prompt_tokens"]
                    for body in (bare, bare | {"tools": tools})
                ]
                self._takes_tools = sizes[1] > sizes[0]
        if not self._takes_tools:
            raise Refused(
                "The server would ignore tools, since the model's chat template has no place for "
                "them. Serve the model with a template that has, or use LocalWorker."
            )

    async def _greeting(self, extra_body: Json | None) -> str:
        """A chat of our own as the template renders it, since a user's may quote any mark."""
        async with self._probing:
            if self._rendered is None:
                task = GenerationTask(prompt="Hello", extra_body=extra_body)
                try:
                    if self._profile.render in ("apply-template", "ollama"):
                        self._rendered = await self._render(task)
                    else:
                        self._rendered = await self._detokenize(
                            await self.tokenize(**self._chat(task))
                        )
                except Transient:
                    raise
                except (
                    WorkerError,
                    LookupError,
                ):  # A gateway, or an SGLang that tokenizes no chat.
                    self._rendered = ""
            return self._rendered

    async def _detokenize(self, ids: list[int]) -> str:
        if self._profile.render == "tokenize":
            return str((await self._post("detokenize", tokens=ids))["prompt"])
        return str((await self._post("detokenize", tokens=ids, skip_special_tokens=False))["text"])

    async def _render(self, task: GenerationTask) -> str:
        if self._profile.render == "ollama":
            # With the task's own options, or Ollama would load the model again for each request.
            chat = {"model": self._model, "messages": task.messages}
            effort = {"reasoning_effort": task.reasoning_effort}
            return await self._ollama.render(chat | effort | (task.extra_body or {}))
        return str((await self._post("apply-template", **self._chat(task)))["prompt"])

    def _chat(self, task: GenerationTask) -> Json:
        messages = chat_for(self._profile, task.messages)
        return {"messages": messages, "chat_template_kwargs": template_switches(task)}

    async def _post(self, route: str, **fields: Any) -> Any:
        body = {"model": self._model, **fields}
        return await self._connection.fetch(self._connection.beside_api(route), body)
