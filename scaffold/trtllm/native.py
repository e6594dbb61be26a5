"""The controllers that hand their tasks to a worker."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from enum import Enum
from typing import Any

from scaffold import ConfigError, Steps
from scaffold.trtllm.controller import Controller
from scaffold.trtllm.tasks import GenerationTask, RewardTask

_DEFAULTS = dataclasses.asdict(GenerationTask())


class NativeGenerationController(Controller):
    """Generates for each task. `sampling_params` fills the fields that a task left at default.

    `custom_sampling_params` is the earlier name of that argument.
    """

    class WorkerTag(Enum):
        GENERATION = "generation"

    def __init__(
        self,
        sampling_params: Mapping[str, Any] | None = None,
        streaming: bool = False,
        *,
        custom_sampling_params: Mapping[str, Any] | None = None,
    ) -> None:
        self.sampling_params = {**(custom_sampling_params or {}), **(sampling_params or {})}
        self.streaming = streaming
        if unknown := [name for name in self.sampling_params if name not in _DEFAULTS]:
            raise ConfigError(
                f"sampling_params has {unknown[0]!r}, which is no field of a GenerationTask. "
                "Correct the name, or set it in the worker's `defaults`."
            )

    def process(self, tasks: list[GenerationTask], **kwargs: Any) -> Steps[None]:
        for task in tasks:
            task.worker_tag = self.WorkerTag.GENERATION
            task.streaming_output_flag = self.streaming
            for name, value in self.sampling_params.items():
                if getattr(task, name) in (None, _DEFAULTS[name]):
                    setattr(task, name, copy.copy(value))
        yield tasks


class NativeRewardController(Controller):
    """Sets `scores`, with one for each `RewardTask` or finished `GenerationTask`.

    A `GenerationTask` that has no output yet is a question to a judge. The reward worker generates
    its reply, and `scores` is left for a subclass to set.
    """

    class WorkerTag(Enum):
        REWARD = "reward"

    scores: list[float] | None = None

    def process(self, tasks: list[GenerationTask | RewardTask], **kwargs: Any) -> Steps[None]:
        asked = [task if _asks_a_judge(task) else self._reward_task(task) for task in tasks]
        for task in asked:
            task.worker_tag = self.WorkerTag.REWARD
        yield asked
        rated = [task for task in asked if isinstance(task, RewardTask)]
        self.scores = list(map(self._score, rated)) if len(rated) == len(asked) else None

    def _reward_task(self, task: GenerationTask | RewardTask) -> RewardTask:
        if isinstance(task, RewardTask):
            return task
        return RewardTask(
            input_str=task.input_str,
            output_str=task.output_str,
            custom_input_params=task.custom_input_params,
        )

    def _score(self, task: RewardTask) -> float:
        assert task.reward_value is not None
        return task.reward_value


def _asks_a_judge(task: GenerationTask | RewardTask) -> bool:
    return isinstance(task, GenerationTask) and task.output_str is None


class PRMController(NativeRewardController):
    """Scores a response by the product of its steps' scores, which a step model gives.

    Args:
        tokenizer: Not used, since the worker has its own.
        split_steps: With False the whole response is one step.
        step_token: The text between two steps.
        separate_token: Not used. It is the `step_separator` of a `LocalRewardWorker`.
    """

    def __init__(
        self,
        tokenizer: Any = None,
        split_steps: bool = True,
        step_token: str = "\n\n",
        separate_token: str = "<extra_0>",
    ) -> None:
        self.split_steps = split_steps
        self.step_token = step_token
        self.separate_token = separate_token

    def _reward_task(self, task: GenerationTask | RewardTask) -> RewardTask:
        asked = super()._reward_task(task)
        text = (asked.input_str if asked.output_str is None else asked.output_str) or ""
        steps = text.split(self.step_token) if self.split_steps else []
        asked.steps = asked.steps or [step for step in steps if step.strip()] or [text]
        return asked

    def _score(self, task: RewardTask) -> float:
        if task.step_scores is None or not all(0 <= score <= 1 for score in task.step_scores):
            raise ConfigError(
                f"PRMController needs a probability for each step, but got {task.step_scores}. "
                f"Use LocalRewardWorker(model, step_separator={self.separate_token!r})."
            )
        return math.prod(task.step_scores)
