"""Gives a question's k-th sample the same seed in every method.

The scheduler seeds a task by its path in the method's tree, and the fifth sample of a vote has
another path than the fifth of an adaptive vote. Here each branch or generation that a method starts
takes the next number, and is seeded as that branch of a plain vote would be. The numbers follow the
order in which the method yields, so they do not depend on what ends first.
"""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

from scaffold.controllers.base.relay import relay, wrap_branch
from scaffold.core.contracts.controller import Steps
from scaffold.core.contracts.request import TreePath, task_seed
from scaffold.core.contracts.tasks import GenerationTask, with_derived_seed


def with_shared_seeds(
    steps: Steps[Any], seed: int, request: str, given: Sequence[int] = ()
) -> Steps[Any]:
    """Like `yield from steps`, but each generation without a seed gets its sample's.

    `given` has the seeds that the first samples had in a stored run.
    """
    numbers = itertools.count()

    def seeded(work: Any, path: TreePath) -> Any:
        if isinstance(work, GenerationTask) and work.seed is None:
            own = given[path[1]] if path[1] < len(given) else task_seed(seed, request, path)
            return with_derived_seed(work, own)
        return wrap_branch(
            work, lambda steps: relay(steps, lambda inner, place: seeded(inner, path + place))
        )

    def numbered(work: Any, place: TreePath) -> Any:
        if isinstance(work, GenerationTask):
            return seeded(work, (0, next(numbers), 0, 0))
        return seeded(work, (0, next(numbers))) if inspect.isgenerator(work) else work

    return relay(steps, numbered)
