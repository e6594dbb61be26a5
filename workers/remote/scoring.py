"""`ScoreTask` and `RewardTask`, on the servers that have a route for them."""

import math
from typing import Any

from scaffold.core.errors import WorkerError
from scaffold.core.results import Reward, Score, Usage
from scaffold.core.tasks import GenerationTask, Message, RewardTask, ScoreTask
from scaffold.workers.remote.connection import Connection, Json
from scaffold.workers.remote.errors import Refused
from scaffold.workers.remote.profiles import Profile
from scaffold.workers.remote.reply import read_logprobs, share_out
from scaffold.workers.remote.request import COMPLETIONS, refuse
from scaffold.workers.remote.template import Template


class Scorer:
    def __init__(
        self, model: str, connection: Connection, profile: Profile, template: Template
    ) -> None:
        self._model = model
        self._connection = connection
        self._profile = profile
        self._tokenize = template.tokenize

    async def score(self, task: ScoreTask) -> Score:
        if not self._profile.score:
            raise refuse(self._profile, "a ScoreTask")
        # As token ids, or a token could straddle the end of the prompt.
        prompt = await self._prompt_ids(task)
        scored = task.continuation
        if isinstance(scored, str):
            scored = await self._tokenize(prompt=scored, add_special_tokens=False)
        ids = prompt + scored
        reply = await self._post(COMPLETIONS, prompt=ids, echo=True, logprobs=1, max_tokens=1)
        tokens = read_logprobs(reply["choices"][0].get("logprobs"), 0)[len(prompt) : len(ids)]
        logprobs = [token.logprob for token in tokens if token.logprob is not None]
        if len(logprobs) != len(scored):
            raise Refused("A ScoreTask needs the prompt's log-probabilities, and none came back.")
        if isinstance(task.continuation, str):
            tokens = share_out(task.continuation, tokens)
        tokens = [t.model_copy(update={"id": id_}) for t, id_ in zip(tokens, scored, strict=True)]
        return Score(logprobs=tokens, total=sum(logprobs), usage=_usage(reply))

    async def reward(self, task: RewardTask) -> Reward:
        """The score of the whole response, as from any outcome model."""
        if self._profile.reward is None:
            raise refuse(self._profile, "a RewardTask")
        asked = GenerationTask(prompt=task.prompt).messages
        chat: list[Message] = [*asked, {"role": "assistant", "content": task.response}]
        classify = self._connection.beside_api("classify")
        if self._profile.reward == "classify_chat":
            reply = await self._post(classify, messages=chat, use_activation=False)
            logits = reply["data"][0]["probs"]
        elif self._profile.reward == "classify_ids":
            ids = await self._tokenize(messages=chat, add_generation_prompt=False)
            reply = await self._post(classify, input_ids=ids)
            logits = reply["embedding"]
        else:
            query = "\n\n".join(str(message["content"]) for message in asked)
            reply = await self._post("/rerank", query=query, documents=[task.response])
            logits = [reply["results"][0]["relevance_score"]]
        return Reward(score=_as_score(logits), usage=_usage(reply))

    async def _prompt_ids(self, task: ScoreTask) -> list[int]:
        ids = [item for item in task.prompt if isinstance(item, int)]
        if not ids and not task.raw:
            chat = GenerationTask(prompt=task.prompt, system=task.system).messages
            # Without add_generation_prompt, which SGLang refuses unless the template is Jinja.
            return await self._tokenize(messages=chat)
        if task.system is not None or not (ids or isinstance(task.prompt, str)):
            raise Refused("A raw prompt is text or token ids, with no system message.")
        return ids or await self._tokenize(prompt=task.prompt)

    async def _post(self, route: str, **body: Any) -> Any:
        return await self._connection.fetch(route, {"model": self._model, **body})


def _as_score(logits: list[float]) -> float:
    if len(logits) == 1:
        return logits[0]
    if len(logits) == 2:
        return (1 + math.tanh((logits[1] - logits[0]) / 2)) / 2  # The softmax of the second.
    raise WorkerError(f"A reward model has one or two labels, and this one has {len(logits)}.")


def _usage(reply: Json) -> Usage:
    counts = reply.get("usage") or reply.get("meta_info") or {}
    return Usage(prompt_tokens=counts.get("prompt_tokens") or 0, calls=1)
