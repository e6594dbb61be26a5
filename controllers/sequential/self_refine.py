"""Self-Refine (Madaan et al. 2023): draft, get feedback, and revise."""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

from scaffold import (
    CallTask,
    ConfigError,
    GenerationTask,
    RewardTask,
    ScaffoldingOutput,
    Steps,
    note,
    run,
)
from scaffold.controllers.answers.extract import is_cut
from scaffold.controllers.base.method import (
    Count,
    Inner,
    Method,
    Outcome,
    conclude,
    is_whole,
    output_of,
    sampling_of,
    standing,
    survivors,
)
from scaffold.controllers.base.sample import Sample
from scaffold.controllers.base.templates import check_template, fill, quote
from scaffold.controllers.scoring.scorers import Scorer, best_of, reward_task, sampling_for, scored
from scaffold.core.contracts.scales import Rated, scales_of, value

T = TypeVar("T")

_CRITIQUE = """\
Question:
{prompt}

Response:
{response}

Check the response. Point out each mistake, and say how to fix it. \
If there is nothing to fix, end with the line "No issues"."""

_REVISE = """\
Feedback on your response:
{feedback}

Write the whole response again, with this feedback applied."""

_GOOD_ENOUGH = 0.9 - 1e-9  # 9 of 10 must pass, however the division rounds.
_CUT = "It was cut off before its end. Keep it shorter."

_APPROVAL = re.compile(r"\bno issues(?: found)?\W{0,9}\Z", re.IGNORECASE)


@dataclass(frozen=True)
class SelfRefine(Method):
    """Revises a draft until it passes, at most `max_rounds` times. Each revision sees all before.

    With a `scorer`, a draft passes at `good_enough` and the best draft is returned. Without a
    scorer, a draft passes when the critique finds no fault, and the last draft is returned.
    A draft that was cut never passes, and any whole draft beats it.

    Args:
        critique: Asks the model for feedback, or is a function of the `RewardTask` that returns
            feedback, or None if there is nothing to fix. A function runs on a thread.
        revise: Hands the `{feedback}` to the model.
        good_enough: In the scorer's own units. By default it is 90% of the scorer's scale.
    """

    inner: Inner = field(default_factory=Sample)
    _: KW_ONLY
    max_rounds: Count = 4
    critique: str | Callable[[RewardTask], str | None] = _CRITIQUE
    critique_tokens: Count = 512
    revise: str = _REVISE
    scorer: Scorer | None = None
    good_enough: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_template("revise", self.revise, "feedback")
        if not callable(self.critique):
            check_template("critique", self.critique, "response")

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        history = prompt
        outcomes: list[Outcome] = []
        ratings: list[Rated] = []
        for revisions in range(self.max_rounds + 1):
            draft = yield from _attempt(self._draft(prompt, history, kwargs, ratings))
            outcomes.append(draft)
            if isinstance(draft, Exception) or revisions == self.max_rounds:
                break
            if self._passes(draft, ratings):
                break
            feedback = yield from self._feedback(prompt, draft.text, kwargs)
            if isinstance(feedback, Exception):
                outcomes.append(feedback)
                break
            if feedback is None and not is_whole(draft):
                feedback = _CUT
            note("Feedback", round=revisions + 1, feedback=feedback)
            if feedback is None and self.scorer is None:
                break
            request = fill(self.revise, feedback=feedback or "It did not pass a check.")
            history = [
                *GenerationTask(prompt=history).messages,
                {"role": "assistant", "content": draft.text},
                {"role": "user", "content": request},
            ]

        drafts = survivors(outcomes)
        if self.scorer is not None:
            winner = best_of(drafts)
        else:
            winner = max(
                reversed(drafts), key=lambda each: (standing(each), not each.budget_exceeded)
            )
        note("Drafts", samples=outcomes, chosen=winner, good_enough=self.good_enough)
        return conclude(winner, outcomes)

    def _draft(
        self, prompt: Any, history: Any, kwargs: dict[str, Any], ratings: list[Rated]
    ) -> Steps[ScaffoldingOutput]:
        steps = self.inner(history, **sampling_for(self.scorer, self.inner, kwargs))
        draft = yield from output_of(steps, kwargs.get("json_schema"))
        if self.scorer is None:
            return draft.model_copy(update={"score": None})  # An inner method's is not our check.
        draft, rated = yield from scored(self.scorer, prompt, draft, kwargs)
        ratings.append(rated)
        return draft

    def _passes(self, draft: ScaffoldingOutput, ratings: list[Rated]) -> bool:
        if draft.score is None or not is_whole(draft):
            return False
        if self.good_enough is not None:
            return draft.score >= self.good_enough
        scales = scales_of(ratings, "SelfRefine", "Or give SelfRefine a good_enough score.")
        return value(draft.score, scales[-1]) >= _GOOD_ENOUGH

    def _feedback(
        self, prompt: Any, response: str, kwargs: dict[str, Any]
    ) -> Steps[str | Exception | None]:
        if callable(self.critique):
            task = reward_task(prompt, response, kwargs)
            feedback = yield CallTask(fn=self.critique, args=(task,), data=task.data)
            if not isinstance(feedback, str | None):
                raise ConfigError(
                    f"critique must return text or None, not {type(feedback).__name__}. "
                    "Pass a function that gives a number or a bool as scorer."
                )
            return feedback or None
        ask = GenerationTask(
            prompt=quote(self.critique, prompt, response=response),
            max_tokens=self.critique_tokens,
            worker_tag=sampling_of(self.inner, kwargs).get("worker_tag", "generation"),
            data=kwargs.get("data"),
        )
        reply = yield from _attempt(run(ask))
        if isinstance(reply, Exception):
            return reply
        approves = not is_cut(reply) and _APPROVAL.search(reply.text)
        return None if approves else reply.text or reply.reasoning or ""


def _attempt(steps: Steps[T]) -> Steps[T | Exception]:
    """The result or the error. When the history outgrows the context, the drafts still stand."""
    try:
        return (yield from steps)
    except Exception as error:
        return error
