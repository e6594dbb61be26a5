"""The vote and best-of-N. As in the library's own, a sample that fails costs only itself."""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

from scaffold import CallTask, ConfigError, Steps
from scaffold.controllers.base.method import standing
from scaffold.core.base.errors import check_count
from scaffold.trtllm.answers import read, vote
from scaffold.trtllm.controller import Attempts, Controller, steps_of
from scaffold.trtllm.tasks import GenerationTask

Arguments = Mapping[str, Any] | None


class _Sampler(Controller):
    def __init__(self, generation_controller: Controller, default_sample_num: int) -> None:
        check_count("default_sample_num", default_sample_num)
        self.generation_controller = generation_controller
        self.default_sample_num = default_sample_num

    def clone(self) -> Self:
        """An inner controller is copied by its own `clone`, which may share a tokenizer, say."""
        inner = (value for value in vars(self).values() if isinstance(value, Controller))
        return copy.deepcopy(self, {id(each): each.clone() for each in inner})

    def _draw(
        self, tasks: list[GenerationTask], sample_num: int, kwargs: Arguments
    ) -> Steps[list[list[GenerationTask]]]:
        """Process copies of the tasks, and return those that did not fail."""
        count = max(sample_num, self.default_sample_num)
        sampling = getattr(self.generation_controller, "sampling_params", None)
        if count > 1 and isinstance(sampling, Mapping) and sampling.get("seed") is not None:
            raise ConfigError(
                f"With a seed in sampling_params, all {count} samples would be the same. "
                "Pass seed= to ScaffoldingLlm instead."
            )
        copies = [copy.deepcopy(tasks) for _ in range(count)]
        outcomes = yield Attempts(
            [self.generation_controller.clone() for _ in copies],
            copies,
            [copy.deepcopy(kwargs or {}) for _ in copies],
        )
        pairs = zip(copies, outcomes, strict=True)
        if drawn := [each for each, outcome in pairs if not isinstance(outcome, BaseException)]:
            return drawn
        raise outcomes[0]


class MajorityVoteController(_Sampler):
    """Votes over `sample_num` runs of the controller, or `default_sample_num` if that is more."""

    def __init__(self, generation_controller: Controller, default_sample_num: int = 1) -> None:
        super().__init__(generation_controller, default_sample_num)

    def process(
        self,
        tasks: list[GenerationTask],
        sample_num: int = 1,
        generation_kwargs: Arguments = None,
        majority_vote_kwargs: Arguments = None,
    ) -> Steps[None]:
        candidates = yield from self._draw(tasks, sample_num, generation_kwargs)
        # On a thread, since comparing two formulas can take seconds.
        count = partial(self.majority_vote, candidates, **(majority_vote_kwargs or {}))
        index, _ = yield CallTask(fn=count)
        for task, winner in zip(tasks, candidates[index], strict=True):
            _adopt(task, winner)

    def majority_vote(
        self, candidates_tasks: list[list[GenerationTask]], **kwargs: Any
    ) -> tuple[int, str | None]:
        """The winner's index and its answer. Each run votes with its first task."""
        firsts = [tasks[0] for tasks in candidates_tasks]
        return vote([task.output_str for task in firsts], firsts[0].input_str)


class BestOfNController(_Sampler):
    """Keeps the best of `sample_num` runs, or of `default_sample_num` if that is more.

    The reward controller processes all the samples at once, and sets its `scores`.
    """

    def __init__(
        self,
        generation_controller: Controller,
        reward_controller: Controller,
        default_sample_num: int = 4,
    ) -> None:
        super().__init__(generation_controller, default_sample_num)
        self.reward_controller = reward_controller

    def process(
        self,
        tasks: list[GenerationTask],
        sample_num: int = 4,
        generation_kwargs: Arguments = None,
        reward_kwargs: Arguments = None,
        select_best_kwargs: Arguments = None,
    ) -> Steps[None]:
        if len(tasks) != 1:
            raise ConfigError(
                f"BestOfNController takes one task, not {len(tasks)}. "
                "Run one controller for each task in a ParallelProcess."
            )
        samples = [task for [task] in (yield from self._draw(tasks, sample_num, generation_kwargs))]
        yield from steps_of(self.reward_controller, samples, reward_kwargs or {})
        scores = getattr(self.reward_controller, "scores", None)
        if scores is None or len(scores) != len(samples):
            raise ConfigError(
                f"{type(self.reward_controller).__name__}.process must set self.scores to a list "
                f"of {len(samples)} numbers, one for each task. It is {scores!r}."
            )
        best, _ = self.select_best(samples, scores, **(select_best_kwargs or {}))
        _adopt(tasks[0], best)

    def select_best(
        self, tasks: list[GenerationTask], reward_values: Sequence[float], **kwargs: Any
    ) -> tuple[GenerationTask, int]:
        """The best task and its index. A whole sample beats a cut one, and the first wins a tie."""
        scores = [-math.inf if math.isnan(value) else value for value in map(float, reward_values)]
        standings = map(standing, read([task.output_str for task in tasks]))
        ranks = list(zip(standings, scores, strict=True))
        index = ranks.index(max(ranks))
        return tasks[index], index


def _adopt(task: GenerationTask, winner: GenerationTask) -> None:
    task.result = winner.result
    task.customized_result_fields = winner.customized_result_fields
    task.custom_output_params = winner.custom_output_params
