"""The front door for a controller that fills in its tasks."""

import os
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Any, Self, overload

import scaffold
from scaffold import ConfigError, Request, Steps, Worker
from scaffold.core.contracts.request import is_one_prompt
from scaffold.core.contracts.tasks import Tag, tag_name
from scaffold.trtllm.bridge import Bridge
from scaffold.trtllm.controller import Controller, checked
from scaffold.trtllm.result import ScaffoldingResult


class ScaffoldingLlm:
    """Runs a clone of the controller for each prompt.

    The arguments are those of `scaffold.ScaffoldingLlm`. So are the keyword arguments of a call:
    `seed`, `timeout` and `token_budget` are the request's, and the others go to the controller.
    """

    def __init__(
        self,
        prototype_controller: Controller,
        workers: Worker | Mapping[Any, Worker],
        *,
        max_parallel_requests: int = 64,
        seed: int | None = None,
        timeout: float | None = None,
        token_budget: int | None = None,
        journal: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(prototype_controller, Controller):
            raise ConfigError(
                "The controller must be an instance of a scaffold.trtllm.Controller, not "
                f"{reprlib.repr(prototype_controller)}. Others run on scaffold.ScaffoldingLlm."
            )
        self.prototype_controller = prototype_controller
        self.workers = dict(workers) if isinstance(workers, Mapping) else {"generation": workers}
        self._routes = _routes(self.workers)
        self._shows_collections = False
        self._max_parallel_requests = max_parallel_requests

        def serve(prompt: Any, /, _bridge: Bridge, **kwargs: Any) -> Steps[Any]:
            controller = self.prototype_controller.clone()
            if self._shows_collections:
                _bridge.task_collections = controller.task_collections
            steps = controller.generate(prompt, **kwargs)
            return _bridge.run(checked(steps, f"{type(controller).__name__}.generate"))

        serve.__name__ = type(prototype_controller).__name__  # The root of each trace.
        self._llm = scaffold.ScaffoldingLlm(
            serve,
            {self._routes.get(tag, tag): worker for tag, worker in self.workers.items()},
            max_parallel_requests=max_parallel_requests,
            seed=seed,
            timeout=timeout,
            token_budget=token_budget,
            journal=journal,
        )

    @property
    def max_parallel_requests(self) -> int:
        return self._max_parallel_requests

    @max_parallel_requests.setter
    def max_parallel_requests(self, count: int) -> None:
        raise ConfigError(f"Pass max_parallel_requests={count} when you make the ScaffoldingLlm.")

    @overload
    def generate(self, prompts: str | Request, **kwargs: Any) -> ScaffoldingResult: ...

    @overload
    def generate(self, prompts: list[Any], **kwargs: Any) -> list[ScaffoldingResult]: ...

    def generate(self, prompts: Any, **kwargs: Any) -> ScaffoldingResult | list[ScaffoldingResult]:
        """Wait for one prompt's result, or for a list in which a failure costs only its slot."""
        if is_one_prompt(prompts):
            return ScaffoldingResult(self._llm.generate(self._request(prompts), **kwargs))
        handles = self._llm.generate(map(self._request, prompts), **kwargs)
        return [ScaffoldingResult(handle) for handle in handles]

    def generate_async(self, prompt: str | Request, **kwargs: Any) -> ScaffoldingResult:
        """Submit one prompt, and return its result at once, to be awaited or iterated over."""
        if not is_one_prompt(prompt):
            raise ConfigError("generate_async takes one prompt. Call it once for each.")
        return ScaffoldingResult(self._llm.generate_async(self._request(prompt), **kwargs))

    def enable_output_task_collection(self) -> None:
        """From now on, results carry the controller's `task_collections`."""
        self._shows_collections = True

    def shutdown(self, shutdown_workers: bool = False) -> None:
        """Cancel what is left, and wait until every result is resolved."""
        self._llm.shutdown(shutdown_workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    def _request(self, prompt: Any) -> Request:
        request = prompt if isinstance(prompt, Request) else Request(prompt)
        return Request(request.prompt, **request.kwargs, _bridge=Bridge(self._routes))


def _routes(tags: Iterable[Any]) -> dict[Tag, Tag]:
    """New names for Enum members that share a value, which the scheduler would take for one tag.

    Controllers each have their own `WorkerTag`, so two can say "generation" and mean two models.
    """
    names = {tag: tag_name(tag) for tag in tags}
    counts = Counter(names.values())
    return {
        tag: f"{type(tag).__qualname__}.{tag.name}#{index}"
        for index, (tag, name) in enumerate(names.items())
        if isinstance(tag, Enum) and counts[name] > 1
    }
