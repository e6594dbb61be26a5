"""The front door: a controller and its workers, called from any thread."""

import asyncio
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any, Self, overload

from scaffold.core import batch
from scaffold.core.base import loop
from scaffold.core.base.errors import ConfigError, check_count
from scaffold.core.base.scratch import Occurrences
from scaffold.core.contracts.controller import AnyController, check_controller
from scaffold.core.contracts.request import Request, Settings, is_one_prompt, request_key
from scaffold.core.contracts.tasks import Message, Tag, check_sampling
from scaffold.core.contracts.threads import is_async
from scaffold.core.contracts.worker import Worker, stop_worker
from scaffold.core.identity.pins import Pin, identified
from scaffold.core.identity.subject import Subject
from scaffold.core.journal.replay import Replay
from scaffold.core.scheduler.cost import Meter, Prices
from scaffold.core.scheduler.handle import NESTING_HINT, ScaffoldingResult
from scaffold.core.scheduler.scheduler import Scheduler
from scaffold.core.scheduler.state import Chunk, RequestState
from scaffold.core.trace.tree import Trace

if TYPE_CHECKING:
    from scaffold.core.journal.file import Journal

OnePrompt = str | Mapping[str, Any] | Request | list[int] | list[Message] | list[dict[str, str]]

_SETTINGS = frozenset({"seed", "timeout", "token_budget"})

# `generate_iter` reads this many times the cap ahead, so that one slow request idles no slot.
_READ_AHEAD = 4


class ScaffoldingLlm:
    """Runs a controller for each prompt, and sends its tasks to workers.

    Args:
        prototype_controller: A generator function or a `Controller`.
        workers: Workers by tag, or one worker for generation.
        max_parallel_requests: The most requests that run at once. The others wait in order.
        seed: Gives each task without a seed its own, the same on every rerun.
        timeout: Seconds that a request may take, counted from its admission.
        token_budget: The most tokens that a request may generate, over all its tasks.
        journal: A file that records each finished task, and from which a rerun replays it. It is
            locked until `shutdown`.
        prices: What the generation worker's tokens cost, or each worker's by its tag.
        max_cost: The most that all requests may spend together. Replayed tasks are free.

    `seed`, `timeout` and `token_budget` are defaults, which a call or a `Request` can override.
    """

    def __init__(
        self,
        prototype_controller: AnyController,
        workers: Worker | Mapping[Any, Worker],
        *,
        max_parallel_requests: int = 64,
        seed: int | None = None,
        timeout: float | None = None,
        token_budget: int | None = None,
        journal: str | os.PathLike[str] | None = None,
        prices: Prices | Mapping[Any, Prices] | None = None,
        max_cost: float | None = None,
    ) -> None:
        check_controller("The controller", prototype_controller)
        check_count("max_parallel_requests", max_parallel_requests)
        self._settings = Settings(seed, timeout, token_budget)
        self._workers = _check_workers(workers)
        self._scheduler = Scheduler(prototype_controller, self._workers, max_parallel_requests)
        if prices is not None or max_cost is not None:
            self._use_meter(Meter(prices, max_cost))
        self._window = _READ_AHEAD * max_parallel_requests
        self._seen = Occurrences()
        self._lock = threading.Lock()  # Orders submissions against shutdown.
        self._closed = False
        self._pid = os.getpid()
        self._journal = None if journal is None else _open_journal(journal)

    @overload
    def generate(
        self,
        prompts: OnePrompt,
        /,
        *,
        seed: int | None = None,
        timeout: float | None = None,
        token_budget: int | None = None,
        progress: bool | None = None,
        **kwargs: Any,
    ) -> ScaffoldingResult: ...

    @overload
    def generate(
        self,
        prompts: Iterable[Any],
        /,
        *,
        seed: int | None = None,
        timeout: float | None = None,
        token_budget: int | None = None,
        progress: bool | None = None,
        **kwargs: Any,
    ) -> list[ScaffoldingResult]: ...

    def generate(
        self,
        prompts: Any,
        /,
        *,
        seed: int | None = None,
        timeout: float | None = None,
        token_budget: int | None = None,
        progress: bool | None = None,
        **kwargs: Any,
    ) -> ScaffoldingResult | list[ScaffoldingResult]:
        """Run one prompt or many, and wait. Other keyword arguments go to the controller.

        One prompt gives its result, or raises. Many give a list in input order, in which a
        failure costs only its own slot. By default a terminal gets a progress bar for many.
        """
        loop.refuse_on_loop("generate()", NESTING_HINT)
        submitter = self._submitter(seed, timeout, token_budget, kwargs)
        if not is_one_prompt(prompts):
            prompts = list(prompts)
            with submitter() as submit:
                return batch.wait_for_all(self._scheduler, submit, prompts, progress)
        with submitter() as submit:
            [handle] = submit([prompts], None)
        try:
            return handle.result()
        finally:
            handle.cancel()  # After Ctrl-C; otherwise it is done already.

    def generate_iter(
        self,
        prompts: Any,
        /,
        *,
        ordered: bool = True,
        seed: int | None = None,
        timeout: float | None = None,
        token_budget: int | None = None,
        progress: bool | None = None,
        **kwargs: Any,
    ) -> batch.Results:
        """Like `generate` for many prompts, but lazy. Closing the iterator cancels the rest.

        It reads at most four times `max_parallel_requests` prompts ahead of what it has yielded.
        Both `for` and `async for` work.
        """
        submitter = self._submitter(seed, timeout, token_budget, kwargs)
        source = [prompts] if is_one_prompt(prompts) else prompts

        def steps() -> batch.Steps:
            with submitter() as submit:
                yield from batch.iterate(
                    self._scheduler,
                    submit,
                    source,
                    window=self._window,
                    ordered=ordered,
                    progress=progress,
                )

        return batch.Results(steps())

    def generate_async(
        self,
        prompt: OnePrompt,
        /,
        *,
        stream: bool = False,
        seed: int | None = None,
        timeout: float | None = None,
        token_budget: int | None = None,
        **kwargs: Any,
    ) -> ScaffoldingResult:
        """Submit one prompt and return its handle at once. With `stream`, iterate over it."""
        if not is_one_prompt(prompt):
            raise ConfigError("generate_async takes one prompt. Call it once for each.")
        with self._submitter(seed, timeout, token_budget, kwargs, stream)() as submit:
            return submit([prompt], None)[0]

    def enable_output_task_collection(self) -> None:
        """From now on, results carry the controller's `task_collections`."""
        self._scheduler.setup.shows_collections = True

    def shutdown(self, shutdown_workers: bool = False) -> None:
        """Cancel what is left, and wait until every handle is resolved. Safe to call twice."""
        loop.refuse_on_loop("shutdown()", "Use `async with llm:`.")
        self._close(shutdown_workers).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.wrap_future(self._close(False))

    def _use_meter(self, meter: Meter) -> None:
        """Count the spending here. The methods of one command share a meter, and so its limit."""
        if unknown := meter.prices.keys() - self._scheduler.setup.routes.keys():
            raise ConfigError(f"There are prices for {min(unknown)!r}, but no worker has that tag.")
        self._scheduler.setup.meter = meter

    def _close(self, shutdown_workers: bool) -> Future[None]:
        async def close() -> None:
            if self._pid != os.getpid():  # The requests and workers are the parent's.
                return
            await self._scheduler.close()
            if self._journal is not None:
                self._journal.close()
            if shutdown_workers:
                stops = map(stop_worker, self._workers.values())
                for outcome in await asyncio.gather(*stops, return_exceptions=True):
                    if outcome is not None:
                        raise outcome

        async def close_for_sure() -> None:
            await asyncio.shield(close())  # Or a cancelled `async with` would keep the lock.

        with self._lock:
            self._closed = True
            return loop.spawn(close_for_sure())

    def _submitter(
        self,
        seed: int | None,
        timeout: float | None,
        token_budget: int | None,
        kwargs: dict[str, Any],
        stream: bool = False,
    ) -> Callable[[], AbstractContextManager[batch.Submit]]:
        """Check one call's settings. The call then submits its prompts within a `with`."""
        self._check_open()
        settings = self._settings.override(seed=seed, timeout=timeout, token_budget=token_budget)
        scheduler, journal, seen_in_call = self._scheduler, self._journal, Occurrences()
        open_replay = None if journal is None else _replays_from(journal)

        def make_handle(
            prompt: Any, on_done: batch.OnDone | None, pin: Pin | None
        ) -> ScaffoldingResult:
            own, has_seed, arguments = settings, seed is not None, kwargs
            if isinstance(prompt, Request):
                prompt, arguments = prompt.prompt, {**kwargs, **prompt.kwargs}
                given = {name: arguments.pop(name) for name in _SETTINGS & arguments.keys()}
                own = settings.override(**given)
                has_seed = has_seed or given.get("seed") is not None
            key = ""
            if own.seed is not None or journal is not None:
                key = request_key(prompt, seen_in_call if has_seed else self._seen)
            request = Request(prompt, **arguments)
            chunks: list[Chunk] | None = [] if stream else None
            state = RequestState(scheduler.setup, request, own, key, chunks, open_replay, pin)
            handle = ScaffoldingResult(scheduler, state)
            if on_done is not None:
                state.on_done = partial(on_done, handle)
            return handle

        def submit(
            pin: Pin | None, prompts: list[Any], on_done: batch.OnDone | None
        ) -> list[ScaffoldingResult]:
            with self._lock:
                self._check_open()
                handles = [make_handle(prompt, on_done, pin) for prompt in prompts]
                if pin is not None:
                    pin.count(len(handles))
                scheduler.submit([handle._state for handle in handles])
            return handles

        @contextmanager
        def pinned() -> Iterator[batch.Submit]:
            workers: list[Subject] = list(self._workers.values())
            workers = identified(workers) if journal is None else workers
            pin = Pin(workers) if workers else None
            try:
                yield partial(submit, pin)
            finally:
                if pin is not None:
                    pin.release()

        return pinned

    def _check_open(self) -> None:
        if self._pid != os.getpid():
            raise ConfigError("This ScaffoldingLlm was made before a fork. Make one in the child.")
        if self._closed:
            raise ConfigError("This ScaffoldingLlm was shut down. Make a new one.")


def _open_journal(path: str | os.PathLike[str]) -> "Journal":
    from scaffold.core.journal.file import Journal  # Not at the top: most runs have none.

    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"journal must be a path such as 'run.jsonl', not {path!r}.")
    return Journal(os.path.expanduser(path))


def _replays_from(journal: "Journal") -> Callable[[RequestState, Trace], Replay]:
    """For the requests of one call, which ask a server about its checkpoint only once."""
    from scaffold.core.journal.attempt import Attempt
    from scaffold.core.journal.checkpoints import Checkpoints
    from scaffold.core.journal.resume import replay_of

    checkpoints = Checkpoints()

    def open_replay(state: RequestState, root: Trace) -> Replay:
        prompt = state.request.prompt
        return replay_of(Attempt(journal, checkpoints, state.key, prompt, state.settings, root))

    return open_replay


def _check_workers(workers: Any) -> dict[Tag, Worker]:
    tagged: dict[Tag, Worker]
    tagged = dict(workers) if isinstance(workers, Mapping) else {"generation": workers}
    for tag, worker in tagged.items():
        if not isinstance(tag, str | Enum):
            raise ConfigError(f"A worker's tag is a string or an Enum member, not {tag!r}.")
        if not isinstance(worker, Worker):
            raise ConfigError(
                f"The worker for {tag!r} is {worker!r}, not a Worker instance. "
                "Use LocalWorker(name) for a model, or FunctionWorker(fn) for a function."
            )
        if not (is_async(worker.run_task) or is_async(inspect.unwrap(worker.run_task))):
            raise ConfigError(
                f"{type(worker).__name__}.run_task must be written `async def run_task`. "
                "For blocking code, use FunctionWorker(fn), which runs it on a thread."
            )
        check_sampling(f"{type(worker).__name__}.defaults", worker.defaults)
    return tagged
