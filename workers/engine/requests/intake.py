"""Turns a task into a job, or says why it cannot run."""

import copy
import secrets
from collections import deque
from functools import cached_property
from typing import TYPE_CHECKING, Any

from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.partial import PartialGeneration
from scaffold.core.contracts.tasks import GenerationTask, ScoreTask, with_defaults
from scaffold.core.contracts.text import TextScanner
from scaffold.core.contracts.tools import json_schema_of
from scaffold.workers.engine.messages import Submit
from scaffold.workers.engine.model.lengths import Limits
from scaffold.workers.engine.requests.jobs import GenerationJob, Job, ScoreJob
from scaffold.workers.engine.requests.prompts import Prompts, Rendered
from scaffold.workers.engine.requests.token_bytes import Speller, TokenBytes
from scaffold.workers.engine.sampling.sampler import Suppressed
from scaffold.workers.engine.sampling.sources import Sampling, Source
from scaffold.workers.engine.scheduling.sequence import Sequence
from scaffold.workers.tool_calls.local_tools import involves_tools, prepare

if TYPE_CHECKING:
    from scaffold.workers.engine.sampling.grammar import Grammars

_MOST_PENALTY = 1e6
_MORE_CACHE = "Raise kv_cache_tokens (in a command, --model-option kv_cache_tokens=N)"


class Intake:
    """`stated` is the model's generation config, and `more_cache` says how to enlarge the cache."""

    limits: Limits  # Set with each new runner.

    def __init__(self, tokenizer: Any, stated: Any, more_cache: str = _MORE_CACHE) -> None:
        self._more_cache = more_cache
        # A fast tokenizer raises if its owner sets padding while another thread uses it.
        self._tokenizer = tokenizer = copy.deepcopy(tokenizer)
        self._defaults = _stated_defaults(stated)
        self.limit: int | None = self._defaults.get("max_tokens")
        names = ("suppress_tokens", "begin_suppress_tokens")
        self.suppressed = Suppressed(*(_ids(getattr(stated, name, None)) for name in names))
        self._eos = _ids(getattr(stated, "eos_token_id", None)) | _ids(tokenizer.eos_token_id)
        self._token_bytes = TokenBytes(tokenizer)
        self._last: tuple[object, Rendered] | None = None

    def job(self, command: Submit) -> Job:
        if isinstance(command.task, ScoreTask):
            return self._score_job(command, command.task)
        task = with_defaults(command.task, self._defaults)
        if task.extra_body:
            raise ConfigError("extra_body is for remote servers. A local model cannot honour it.")
        plan = prepare(task, self._tokenizer) if involves_tools(task) else None
        if plan is None:
            prompt = self._render(task)
            schema = None if task.json_schema is None else json_schema_of(task.json_schema)
        else:
            prompt = self._prompts.render(task, plan.messages, plan.tools)
            schema = plan.json_schema
        if schema is not None and task.ignore_eos:
            raise ConfigError("json_schema ends with EOS, so it cannot go with ignore_eos.")

        ids = prompt.ids
        room = self._room_after(len(ids), "The prompt has", needed=1)
        wanted = min(task.max_tokens or self.limits.context, self.limits.context - len(ids))
        sequence = Sequence(command.id, ids.copy(), len(ids), min(wanted, room))
        sequence.group = _group_of(task)
        source = Source(_sampling(task), sequence.tokens, len(ids))
        if task.prefix and (task.presence_penalty or task.frequency_penalty):
            source.prefix_length = self._prefix_length(task, plan, ids)
        if schema is not None:
            source.grammar = self._grammars.start(schema, prompt.place, task.prefix or "")
        job = GenerationJob(
            command,
            sequence,
            source,
            Speller(self._token_bytes),
            eos=frozenset() if task.ignore_eos else self._eos,
            scanner=TextScanner(prompt.place.marks.stops(task.stop)) if task.stop else None,
            partial=PartialGeneration(
                ids, len(ids), open_thought=prompt.place.opened, left_out=prompt.left_out
            ),
            finish=None if plan is None else plan.finish,
        )
        if room < wanted:
            job.too_long = (
                f"The answer was not finished after {room} tokens, when it and the prompt filled a "
                f"cache of {self.limits.capacity}. {self._more_cache}, or lower max_tokens."
            )
        return job

    @cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self._tokenizer, self.limits.vocabulary, self.limits.context)

    @cached_property
    def _grammars(self) -> "Grammars":
        from scaffold.workers.engine.sampling.grammar import (
            Grammars,  # Only schemas need llguidance.
        )

        return Grammars(self._tokenizer, self.limits.vocabulary, self._eos)

    def _score_job(self, command: Submit, task: ScoreTask) -> ScoreJob:
        asked = GenerationTask(prompt=task.prompt, system=task.system, raw=task.raw)
        prompt = self._render(asked)
        if isinstance(task.continuation, str):
            place = prompt.place
            if prompt.is_chat and place.needs_lead and not task.continuation.startswith("<|"):
                prompt = self._render(asked.model_copy(update={"prefix": place.marks.header}))
            targets = self._prompts.continuation(prompt, task.continuation)
        else:
            targets = self._prompts.checked(task.continuation)
        if not targets:
            raise ConfigError(f"The continuation {task.continuation!r} has no tokens to score.")
        self._room_after(len(prompt.ids) + len(targets), "Prompt and continuation have", needed=0)
        sequence = Sequence(command.id, prompt.ids + targets[:-1], len(prompt.ids), len(targets))
        sequence.group = _group_of(task)
        source = Source(
            Sampling(logprobs=task.logprobs or 0), sequence.tokens, forced=deque(targets)
        )
        return ScoreJob(command, sequence, source, Speller(self._token_bytes))

    def _prefix_length(self, task: GenerationTask, plan: Any, ids: list[int]) -> int:
        """How many of the last ids spell the prefix. Its first may have merged with the prompt."""
        bare = task.model_copy(update={"prefix": None})
        before = self._prompts.render(bare, *((plan.messages, plan.tools) if plan else ())).ids
        differing = (at for at, (a, b) in enumerate(zip(before, ids, strict=False)) if a != b)
        return max(0, len(ids) - next(differing, len(before)))

    def _render(self, task: GenerationTask) -> Rendered:
        """The samples of a prompt arrive one after another, and are tokenised once."""
        shape = (task.prompt, task.system, task.raw, task.prefix)
        may_drop_effort = "reasoning_effort" in (task.optional or ())
        key = (*shape, task.chat_template_kwargs, task.reasoning_effort, may_drop_effort)
        if self._last is None or self._last[0] != key:
            rendered = self._prompts.render(task)  # First, so that a huge prompt is not copied.
            self._last = (copy.deepcopy(key), rendered)
        return self._last[1]

    def _room_after(self, length: int, subject: str, needed: int) -> int:
        context, capacity = self.limits.context, self.limits.capacity
        if length + needed > context:
            raise ConfigError(
                f"{subject} {length} tokens, which leaves no room in the model's context "
                f"of {context}."
            )
        if length + needed > capacity:
            raise ConfigError(
                f"{subject} {length} tokens, which leaves no room in a cache of {capacity}. "
                f"{self._more_cache}."
            )
        return capacity - length


def _group_of(task: GenerationTask | ScoreTask) -> int:
    """By the prompt, which the tasks of a vote or a search share even when a server brings them."""
    return hash(str(task.prompt))


def _sampling(task: GenerationTask) -> Sampling:
    sampling = Sampling(
        seed=secrets.randbits(64) if task.seed is None else task.seed,
        temperature=1.0 if task.temperature is None else task.temperature,
        top_k=task.top_k or 0,
        top_p=task.top_p or 1.0,
        min_p=task.min_p or 0.0,
        logprobs=task.logprobs,
        repetition=task.repetition_penalty or 1.0,
        presence=task.presence_penalty or 0.0,
        frequency=task.frequency_penalty or 0.0,
    )
    sizes = (1 / sampling.repetition, sampling.repetition, sampling.presence, sampling.frequency)
    if max(map(abs, sizes)) > _MOST_PENALTY:
        raise ConfigError(f"A penalty beyond {_MOST_PENALTY:g}, or its inverse, would overflow.")
    return sampling


def _stated_defaults(config: Any) -> dict[str, Any]:
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    stated = {name: getattr(config, name, None) for name in names}
    stated["max_tokens"] = getattr(config, "max_new_tokens", None)
    if stated["top_k"] == 1:  # Like temperature 0, it would make every vote unanimous.
        del stated["top_k"]
    return {name: value for name, value in stated.items() if value is not None and value > 0}


def _ids(stated: int | list[int] | None) -> frozenset[int]:
    return frozenset([stated] if isinstance(stated, int) else stated or ())
