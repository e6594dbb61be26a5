"""One try at a generation: its request, the changes that the server forces, and its reply."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import NamedTuple

from scaffold.core.base.errors import WorkerError
from scaffold.core.contracts.partial import PartialGeneration, current_partial
from scaffold.core.contracts.tasks import GenerationTask
from scaffold.core.contracts.thoughts import THINK, ThoughtMarks
from scaffold.workers.remote.connection import Connection, Json
from scaffold.workers.remote.errors import NotFound, Refused
from scaffold.workers.remote.ollama import Ollama
from scaffold.workers.remote.pacing.pacer import Pacer, Ticket
from scaffold.workers.remote.pacing.retries import Deadline
from scaffold.workers.remote.profile import Profile
from scaffold.workers.remote.reply.bill import Bill
from scaffold.workers.remote.reply.reply import Reply
from scaffold.workers.remote.request.adaptation import Adaptation
from scaffold.workers.remote.request.body import CHAT, COMPLETIONS, build
from scaffold.workers.remote.request.room import within_room
from scaffold.workers.remote.responses import stream_responses
from scaffold.workers.remote.self_hosted.llama_cpp import LlamaSampling
from scaffold.workers.remote.self_hosted.template import Template
from scaffold.workers.remote.self_hosted.vocabulary import Vocabulary
from scaffold.workers.shared.resume import Items


class Request(NamedTuple):
    """`prompt_end` is the text in which the prompt ends, if we have seen it."""

    route: str
    body: Json
    prompt_end: str | None
    is_shrunk: bool = False


class Generator:
    def __init__(
        self, model: str, connection: Connection, profile: Profile, pacer: Pacer, api: str | None
    ) -> None:
        self._model = model
        self._connection = connection
        self._pacer = pacer
        self._bill = Bill()
        self._adaptation = Adaptation(model, profile, api)
        self._ollama = Ollama(model, connection)
        self._llama = LlamaSampling(model, connection) if profile.name == "llama.cpp" else None
        self.vocabulary = Vocabulary(model, connection, profile)
        self.template = Template(model, connection, profile, self._ollama)

    async def stream(self, task: GenerationTask, deadline: Deadline) -> Items:
        task = await self.vocabulary.plain_task(task)
        # Only a task that names a mark, or a reply that has a thought, costs a request for them.
        marks = await self.template.marks(task) if _names_a_mark(task) else THINK
        if task.stop:
            task = task.model_copy(update={"stop": marks.stops(task.stop)})
        partial = current_partial.get() or PartialGeneration()
        trial = self._adaptation.first(task)
        request = await self._request(trial.task, trial.profile, marks)
        while True:
            try:
                async with self._pacer.request(task, deadline) as ticket:
                    partial.left_out = trial.left_out
                    reply = Reply(trial.task, trial.profile, partial, request.prompt_end)
                    with self._billing(task, reply, partial, ticket):
                        async with aclosing(await self._send(trial.profile, request)) as batches:
                            async for chunks in batches:
                                if not ticket.is_taken:
                                    self._pacer.taken(ticket)
                                    self._adaptation.keep(task, trial)
                                if reply.begins_thought(chunks):
                                    reply.use_marks(await self.template.marks(task))
                                for chunk in chunks:
                                    for token in reply.feed(chunk):
                                        yield token
                                if reply.overrun and not self._bill.reads_on(reply, partial):
                                    break
                    ticket.used = partial.usage if partial.prompt_tokens else None
                break
            except (Refused, NotFound) as refusal:
                if ticket.is_taken:
                    raise
                # `max_tokens` is a cap, as on a local model, though some servers want room for all.
                fitting = within_room(request.route, request.body, refusal)
                if fitting is not None and not request.is_shrunk:
                    request = request._replace(body=fitting, is_shrunk=True)
                else:
                    trial = self._adaptation.after(task, trial, request.body, refusal)
                    request = await self._request(trial.task, trial.profile, marks)
        tokens, result = reply.end()
        if reply.lacks_logprobs:
            self._adaptation.note_loss("logprobs")
        for token in tokens:
            yield token
        yield result

    @contextmanager
    def _billing(
        self, task: GenerationTask, reply: Reply, partial: PartialGeneration, ticket: Ticket
    ) -> Iterator[None]:
        """Only a request that fails before any reply is free. One that we leave may be running."""
        is_free = False
        try:
            yield
        except WorkerError:
            is_free = not ticket.is_taken
            raise
        finally:
            if not is_free:
                self._bill.add(task, reply, partial)

    async def _send(self, profile: Profile, request: Request) -> AsyncGenerator[list[Json], None]:
        if profile.name == "ollama":
            return self._ollama.stream(request.route, request.body)
        if profile.api == "responses":
            context = await self._llama.context() if self._llama else None
            return stream_responses(self._connection, request.body, context)
        return self._connection.stream(request.route, request.body)

    async def _request(
        self, task: GenerationTask, profile: Profile, marks: ThoughtMarks
    ) -> Request:
        route, body = build(self._model, task, profile)
        prompt_end = body["prompt"] if isinstance(body.get("prompt"), str) else None
        if task.tools and profile.drops_tools:
            await self.template.check_tools(body["tools"])
        if route == CHAT and task.prefix and profile.appends_prefix:
            _, body = build(self._model, await self.template.as_appended(task, marks), profile)
        if route == CHAT and task.prefix and profile.prefix == "turn":
            await self.template.check_last_turn(body)
        if route == COMPLETIONS and "prompt" not in body:
            try:
                body["prompt"], prompt_end = await self.template.continuing(task, marks)
            except NotFound:  # A gateway may pass on OpenAI's routes alone.
                if profile.prefix is None:
                    raise
                return await self._request(task, replace(profile, render=None), marks)
        if self._llama:
            body = await self._llama.complete(body, marks)
        return Request(route, body, prompt_end)


def _names_a_mark(task: GenerationTask) -> bool:
    """In a prefix or a stop string, `<think>` and `</think>` stand for the model's own marks."""
    return any(
        mark in text for text in (task.prefix or "", *(task.stop or ())) for mark in THINK.all
    )
