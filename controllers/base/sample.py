"""One generation: the baseline, and the default `inner` of the other methods."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from scaffold import GenerationTask, ScaffoldingOutput, Steps, run
from scaffold.controllers.base.method import Method, as_output
from scaffold.core.contracts.tasks import check_sampling


@dataclass(frozen=True, init=False, eq=False)
class Sample(Method):
    """Draws one sample. Takes any field of `GenerationTask` but `prompt` and `seed`.

    The keyword arguments of a call override these. With a `json_schema`, `answer` is the parsed
    object.
    """

    sampling: Mapping[str, Any]

    def __init__(self, **sampling: Any) -> None:
        object.__setattr__(self, "sampling", check_sampling("Sample", sampling))

    def generate(self, prompt: Any, **kwargs: Any) -> Steps[ScaffoldingOutput]:
        fields = {**self.sampling, **check_sampling("Sample", kwargs)} if kwargs else self.sampling
        task = GenerationTask(prompt=prompt, **fields)
        return as_output((yield from run(task)), task.json_schema)
