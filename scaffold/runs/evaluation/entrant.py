"""A method as it takes part in an evaluation: fitted to each question, and with shared seeds."""

import inspect
from typing import Any

from scaffold.controllers import (
    AdaptiveVote,
    BestOfN,
    LeadVote,
    MajorityVote,
    Sample,
    extract_answer,
)
from scaffold.controllers.base.method import Method, replace_parts, sampling_of
from scaffold.core.base.scratch import Occurrences
from scaffold.core.contracts.controller import AnyController, Steps
from scaffold.core.contracts.request import Request, request_key
from scaffold.runs.evaluation.answer_key import AnswerKey
from scaffold.runs.evaluation.seeds import with_shared_seeds
from scaffold.runs.evaluation.unnumbered import UnnumberedSamples
from scaffold.runs.input.prompts import Row
from scaffold.runs.output.rows import Read


class Entrant:
    """The controller for one pass over the questions, and the maker of its requests.

    Args:
        key: Tells a built-in vote how to read its samples.
        seed: The evaluation's, if this method is to draw the samples that the others draw.
        stored: Those of a stored run that did not number its samples, which are then used instead.
    """

    def __init__(
        self,
        method: AnyController,
        key: AnswerKey | None,
        seed: int | None,
        stored: UnnumberedSamples | None = None,
    ) -> None:
        self.__name__ = getattr(method, "__name__", type(method).__name__)  # For the trace.
        self.task_collections = getattr(method, "task_collections", {})
        self._method = method
        self._key = key
        self._seed = seed
        self._stored = stored
        self._seen = Occurrences()

    def request(self, row: Row) -> Request:
        read = extract_answer if self._key is None else self._key.reader(row)
        name = "" if self._seed is None else request_key(row.prompt, self._seen)
        given = None if self._stored is None else self._stored.seeds(name, row.prompt)
        return Request(row.prompt, read=read, name=name, given=given)

    def __call__(
        self, prompt: Any, *, read: Read, name: str, given: list[int] | None
    ) -> Steps[Any]:
        steps: Steps[Any] = _reading_with(read, self._method)(prompt)
        if self._seed is None or given == [] or not inspect.isgenerator(steps):
            return steps
        return with_shared_seeds(steps, self._seed, name, given or ())


def only_samples(method: Any) -> bool:
    """Whether the method draws independent samples of the prompt, and just chooses among them."""
    if type(method) in (MajorityVote, AdaptiveVote, LeadVote, BestOfN):
        return type(method.inner) is Sample and method.extract is extract_answer
    return type(method) is Sample


def _reading_with(read: Read, method: Any) -> Any:
    """The method with this reader wherever it, or a method inside it, has the default one."""
    is_ours = isinstance(method, Method) and type(method).__module__.startswith("scaffold.")
    if read is extract_answer or not is_ours or not hasattr(method, "inner"):
        return method
    is_default = getattr(method, "extract", None) is extract_answer
    takes_reader = is_default and "json_schema" not in sampling_of(method, {})
    changes = {"extract": read} if takes_reader else {}
    return replace_parts(method, lambda part: _reading_with(read, part), **changes)
