"""Turns a task into a job, or says why it cannot run."""

import copy
import secrets
from functools import cached_property
from typing import TYPE_CHECKING, Any

from scaffold.core.errors import ConfigError
from scaffold.core.progress import Progress
from scaffold.core.tasks import GenerationTask, ScoreTask, with_defaults
from scaffold.core.text import StopScanner
from scaffold.core.tools import json_schema_of
from scaffold.workers.engine.messages import Submit
from scaffold.workers.engine.model.lengths import Limits
from scaffold.workers.engine.requests.jobs import GenerationJob, Job, ScoreJob
from scaffold.workers.engine.requests.prompts import Prompts, Rendered
from scaffold.workers.engine.requests.spelling import Spelling
from scaffold.workers.engine.sampling.sampler import Penalties, Sampling
from scaffold.workers.engine.scheduling.sequence import Sequence
from scaffold.workers.local_tools import involves_tools, prepare
from scaffold.workers.pretrained import Loaded

if TYPE_CHECKING:
    from scaffold.workers.engine.sampling.grammar import Grammars

_MOST_PENALTY = 1e6


class Intake:
    def __init__(self, loaded: Loaded, limits: Limits) -> None:
        # A fast tokenizer raises if its owner sets padding while another thread uses it.
        self._tokenizer = tokenizer = copy.deepcopy(loaded.tokenizer)
        self._limits = limits
        stated = getattr(loaded.model, "generation_config", None)
        self._defaults = _stated_defaults(stated)
        self._eos = _ids(getattr(stated, "eos_token_id", None)) | _ids(tokenizer.eos_token_id)
        self._spelling = Spelling(tokenizer)
        self._prompts = Prompts(tokenizer, limits.vocabulary)
        self._last: tuple[object, Rendered] | None = None

    def job(self, command: Submit) -> Job:
        if isinstance(command.task, ScoreTask):
            return self._score_job(command, command.task)
        task = with_defaults(command.task, self._defaults)
        if task.extra_body:
            raise ConfigError("extra_body is for remote servers. LocalWorker cannot honour it.")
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
        job = GenerationJob(
            command,
            Sequence(command.id, ids.copy(), len(ids)),
            self._spelling,
            Sampling(
                seed=secrets.randbits(64) if task.seed is None else task.seed,
                temperature=1.0 if task.temperature is None else task.temperature,
                top_k=task.top_k or 0,
                top_p=task.top_p or 1.0,
                min_p=task.min_p or 0.0,
                logprobs=task.logprobs,
            ),
            max_tokens=min(room, task.max_tokens or room),
            eos=frozenset() if task.ignore_eos else self._eos,
            scanner=StopScanner(task.stop or ()),
            progress=Progress(ids, len(ids), open_thought=prompt.open_thought),
            finish=None if plan is None else plan.finish,
        )
        penalties = (
            task.repetition_penalty or 1.0,
            task.presence_penalty or 0.0,
            task.frequency_penalty or 0.0,
        )
        if max(1 / penalties[0], *map(abs, penalties)) > _MOST_PENALTY:
            raise ConfigError(
                f"A penalty beyond {_MOST_PENALTY:g}, or its inverse, would overflow."
            )
        if penalties != (1, 0, 0):
            job.penalties = Penalties(*penalties, dict.fromkeys(ids, 0))
        if schema is not None:
            job.grammar = self._grammars.start(schema, prompt.open_thought, task.prefix or "")
        return job

    @cached_property
    def _grammars(self) -> "Grammars":
        from scaffold.workers.engine.sampling.grammar import (
            Grammars,  # Only schemas need llguidance.
        )

        return Grammars(self._tokenizer, self._limits.vocabulary, self._eos)

    def _score_job(self, command: Submit, task: ScoreTask) -> ScoreJob:
        prompt = self._render(GenerationTask(prompt=task.prompt, system=task.system, raw=task.raw))
        if isinstance(task.continuation, str):
            targets = self._prompts.continuation(prompt, task.continuation)
        else:
            targets = self._prompts.checked(task.continuation)
        if not targets:
            raise ConfigError(f"The continuation {task.continuation!r} has no tokens to score.")
        self._room_after(len(prompt.ids) + len(targets), "Prompt and continuation have", needed=0)
        sequence = Sequence(command.id, prompt.ids + targets[:-1], len(prompt.ids))
        return ScoreJob(command, sequence, self._spelling, targets)

    def _render(self, task: GenerationTask) -> Rendered:
        """The samples of a prompt arrive one after another, and are tokenised once."""
        key = (task.prompt, task.system, task.raw, task.prefix, task.chat_template_kwargs)
        if self._last is None or self._last[0] != key:
            self._last = (copy.deepcopy(key), self._prompts.render(task))
        return self._last[1]

    def _room_after(self, length: int, subject: str, needed: int) -> int:
        context, capacity = self._limits.context, self._limits.capacity
        if length + needed > context:
            raise ConfigError(
                f"{subject} {length} tokens, which leaves no room in the model's context "
                f"of {context}."
            )
        if length + needed > capacity:
            raise ConfigError(
                f"{subject} {length} tokens, which leaves no room in a cache of {capacity}. "
                "Raise kv_cache_tokens."
            )
        return capacity - length


def _stated_defaults(config: Any) -> dict[str, Any]:
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    stated = {name: getattr(config, name, None) for name in names}
    stated["max_tokens"] = getattr(config, "max_new_tokens", None)
    if stated["top_k"] == 1:  # Like temperature 0, it would make every vote unanimous.
        del stated["top_k"]
    return {name: value for name, value in stated.items() if value is not None and value > 0}


def _ids(stated: int | list[int] | None) -> frozenset[int]:
    return frozenset([stated] if isinstance(stated, int) else stated or ())
