"""`ScoreTask` and `RewardTask`, on the servers that have a route for them."""

from typing import Any

from scaffold.core.base.errors import WorkerError
from scaffold.core.contracts.results import Reward, Score, Usage
from scaffold.core.contracts.scales import UnknownScale, value
from scaffold.core.contracts.tasks import GenerationTask, Message, RewardTask, ScoreTask
from scaffold.workers.remote.connection import Connection, Json
from scaffold.workers.remote.errors import Refused
from scaffold.workers.remote.profile import Profile
from scaffold.workers.remote.reply.logprobs import read_logprobs, share_out
from scaffold.workers.remote.request.body import COMPLETIONS, refuse
from scaffold.workers.remote.self_hosted.template import Template
from scaffold.workers.remote.self_hosted.vocabulary import Vocabulary
from scaffold.workers.shared.labels import is_placeholder, leaning


class Scorer:
    def __init__(
        self,
        model: str,
        connection: Connection,
        profile: Profile,
        template: Template,
        vocabulary: Vocabulary,
    ) -> None:
        self._model = model
        self._connection = connection
        self._profile = profile
        self._tokenize = template.tokenize
        self._header = template.header
        self._vocabulary = vocabulary

    async def score(self, task: ScoreTask) -> Score:
        if not self._profile.score:
            raise refuse(self._profile, "a ScoreTask")
        # As token ids, or a token could straddle the end of the prompt.
        prompt = await self._prompt_ids(task)
        scored = await self._continuation_ids(task)
        ids = prompt + scored
        others = task.logprobs or 0
        asked = {"echo": True, "logprobs": max(1, others), "max_tokens": 1}
        reply = await self._post(COMPLETIONS, prompt=ids, **asked)
        tokens = read_logprobs(reply["choices"][0], others)[len(prompt) : len(ids)]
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
        chat = await self._vocabulary.plain_chat(chat)
        classify = self._connection.beside_api("classify")
        if self._profile.reward == "classify_chat":
            reply = await self._post(classify, messages=chat, use_activation=False)
            logits, name = reply["data"][0]["probs"], reply["data"][0].get("label")
        elif self._profile.reward == "classify_ids":
            ids = await self._tokenize(messages=chat, add_generation_prompt=False)
            reply = await self._post(classify, input_ids=ids)
            logits, name = reply["embedding"], None
        else:
            query = "\n\n".join(str(message["content"]) for message in chat[:-1])
            reply = await self._post("/rerank", query=query, documents=[chat[-1]["content"]])
            score = reply["results"][0]["relevance_score"]
            # Some rerankers give a logit here and some a probability, and the reply does not say.
            is_logit = not 0 <= score <= 1
            return Reward(score=score, scale="logit" if is_logit else None, usage=_usage(reply))
        return _as_reward(logits, name, _usage(reply))

    async def _prompt_ids(self, task: ScoreTask) -> list[int]:
        ids = [item for item in task.prompt if isinstance(item, int)]
        if not ids and not task.raw:
            chat = GenerationTask(prompt=task.prompt, system=task.system).messages
            # Without add_generation_prompt, which SGLang refuses unless the template is Jinja.
            ids = await self._tokenize(messages=await self._vocabulary.plain_chat(chat))
            is_plain = isinstance(task.continuation, str) and not task.continuation.startswith("<|")
            if is_plain and (header := await self._header()):
                ids += await self._tokenize(prompt=header, add_special_tokens=False)
            return ids
        if task.system is not None or not (ids or isinstance(task.prompt, str)):
            raise Refused("A raw prompt is text or token ids, with no system message.")
        return ids or await self._tokenize(prompt=task.prompt)

    async def _continuation_ids(self, task: ScoreTask) -> list[int]:
        if not isinstance(task.continuation, str):
            return task.continuation
        pieces = [task.continuation]
        if not task.raw and not any(isinstance(item, int) for item in task.prompt):
            pieces = await self._vocabulary.plain_pieces(task.continuation)
        ids = []
        for piece in pieces:
            ids += await self._tokenize(prompt=piece, add_special_tokens=False)
        return ids

    async def _post(self, route: str, **body: Any) -> Any:
        return await self._connection.fetch(route, {"model": self._model, **body})


def _as_reward(logits: list[float], name: str | None, usage: Usage) -> Reward:
    """`name` is that of the likeliest label, which is the only name that a server shows."""
    if len(logits) == 1:
        return Reward(score=logits[0], scale="logit", usage=usage)
    if len(logits) == 2:
        good = _good_label(name, logits.index(max(logits)))
        chance = value(logits[good] - logits[1 - good], "logit")  # The softmax of two.
        return Reward(score=chance, scale="probability", usage=usage)
    raise WorkerError(f"A reward model has one or two labels, and this one has {len(logits)}.")


def _good_label(name: str | None, index: int) -> int:
    if name is None or is_placeholder(name):
        return 1
    if lean := leaning(name):
        return index if lean > 0 else 1 - index
    raise UnknownScale(
        f"The reward model has a label {name!r}, and that name does not show whether it is the "
        "good one. Load the model with LocalRewardWorker(label=...), or serve it with labels "
        'named "good" and "bad" in its id2label.'
    )


def _usage(reply: Json) -> Usage:
    counts = reply.get("usage") or reply.get("meta_info") or {}
    return Usage(prompt_tokens=counts.get("prompt_tokens") or 0, calls=1)
