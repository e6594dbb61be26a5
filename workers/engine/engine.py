"""The engine's loop: take commands, run a step, report. It sleeps when it has no work."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from queue import SimpleQueue
from typing import Any

import torch

from scaffold.core.base.errors import WorkerError, describe
from scaffold.workers.engine import transfers
from scaffold.workers.engine.build import Builder
from scaffold.workers.engine.messages import (
    Cancel,
    Command,
    EngineStats,
    Event,
    Ready,
    Report,
    Stop,
    Submit,
    Update,
)
from scaffold.workers.engine.model.weights import check_weights, load_weights
from scaffold.workers.engine.options import Options
from scaffold.workers.engine.requests.intake import Intake
from scaffold.workers.engine.sampling.sampler import Sampler
from scaffold.workers.engine.scheduling.sequence import Runner
from scaffold.workers.engine.steps import News, Stepper, WeightsChanged
from scaffold.workers.shared.pretrained import Loaded
from scaffold.workers.shared.weight_watch import WeightWatch

_CHANGED = (
    "The model's weights changed while this task ran, and it cannot start again. "
    "Let tasks finish before a training step."
)


class Engine:
    """Make it and call `serve` on one thread, since torch's modes belong to a thread."""

    def __init__(self, loaded: Loaded, options: Options, watch: WeightWatch | None = None) -> None:
        """A model that its owner can still change comes with a `watch`."""
        torch.set_grad_enabled(False)
        if loaded.model.device.type == "cuda":
            torch.cuda.set_device(loaded.model.device)
        self._loaded = loaded
        self._options = options
        self._builder = Builder(loaded, options)
        self._watch = watch
        self._stepper: Stepper | None = None
        self._failure = ""  # Why there is no stepper.
        self._intake = Intake(loaded.tokenizer, getattr(loaded.model, "generation_config", None))
        self._set_up()
        # After the first forward pass, in which a quantised model may rearrange its weights.
        self._edition = 0 if watch is None else watch.look_afresh()
        self.ready = Ready(
            loaded.fingerprint(),
            self._builder.limits.context,
            self._intake.limit,
            self._builder.cards,
        )
        self._queued: deque[Submit | Update] = deque()  # Not empty for long, but for an update.
        self._restarted: set[int] = set()
        self._news = News()
        self._generated = self._prefilled_before = 0

    def serve(
        self,
        inbox: SimpleQueue[list[Command]],
        report: Callable[[Report], None],
        while_busy: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Return at `Stop`. A task's failure is reported; only one of the engine's own raises."""
        while self._receive(inbox.get()):
            with while_busy():
                while self._is_running or self._queued or self._news.events:
                    while not inbox.empty():
                        if not self._receive(inbox.get()):
                            return
                    self._start_queued()
                    self._step()
                    news, self._news = self._news, News()
                    self._generated += len(news.counts)
                    report(Report(news.events, self._stats(), news.counts))

    @property
    def _is_running(self) -> bool:
        return self._stepper is not None and bool(self._stepper.jobs)

    def _stats(self) -> EngineStats:
        if self._stepper is None:
            return EngineStats(self._generated, self._prefilled_before)
        runner = self._stepper.runner
        prefilled = self._prefilled_before + runner.computed_prompt_tokens
        return EngineStats(self._generated, prefilled, *runner.occupancy())

    def _build(self) -> Runner:
        return self._builder.build()

    def _set_up(self) -> None:
        runner, device = self._build(), self._loaded.model.device
        limits = self._builder.limits
        self._intake.limits = limits
        sampler = Sampler(
            limits.vocabulary, device, self._builder.nucleus(), self._intake.suppressed
        )
        # Ranks are sent their batches through the host, so the tokens must be there first.
        overlaps = transfers.has_own_queue(device) and self._options.tensor_parallel == 1
        self._stepper = Stepper(runner, sampler, device, self._is_stale, overlaps=overlaps)

    def _receive(self, commands: list[Command]) -> bool:
        """False at `Stop`. Not within `serve`, whose variables would keep an update's weights."""
        for command in commands:
            if isinstance(command, Stop):
                return False
            if isinstance(command, Cancel):
                self._cancel(command.id)
            else:
                self._queued.append(command)
        return True

    def _cancel(self, id: int) -> None:
        if self._stepper is not None and id in self._stepper.jobs:
            self._stepper.remove(id)
        elif self._queued:
            self._queued = deque(command for command in self._queued if command.id != id)
        self._news.events.append(Event(id))  # Nobody waits for it, but it sends out fresh counts.

    def _start_queued(self) -> None:
        is_first = self._queued and not self._is_running and isinstance(self._queued[0], Submit)
        if is_first and self._is_stale(by_values=True):
            self._start_again()
        while self._queued and not (self._is_running and isinstance(self._queued[0], Update)):
            command = self._queued.popleft()
            try:
                if isinstance(command, Update):
                    check_weights(self._loaded.model, command.state_dict or {})
                    self._update(command)
                elif self._stepper is None:
                    raise WorkerError(
                        f"The model's new weights could not be taken: {self._failure} "
                        "Call update_weights() again."
                    )
                else:
                    self._stepper.add(self._intake.job(command))
            except Exception as error:
                self._news.fail(command.id, error)

    def _step(self) -> None:
        try:
            if self._stepper is not None and self._stepper.jobs:
                self._stepper.step(self._news)
            return
        except WeightsChanged:
            pass  # Its traceback holds the old cache, which must go before the new one comes.
        self._start_again()

    def _update(self, command: Update) -> None:
        if command.vacates:
            self._prefilled_before = self._stats().prefilled_tokens
            self._stepper = None
            self._builder.vacate()
        else:
            self._builder.neighbours = command.neighbours
            self._rebuild(command.state_dict or {})
        self._news.events.append(Event(command.id, outcome=self._loaded.fingerprint()))

    def _rebuild(self, state_dict: Mapping[str, Any]) -> None:
        self._prefilled_before = self._stats().prefilled_tokens
        self._stepper = None  # The old pool and packed weights go before the new ones come.
        try:
            load_weights(self._loaded.model, state_dict)
            if self._watch is not None:
                self._edition = self._watch.look_afresh()
            self._set_up()
        except Exception as error:
            self._failure = describe(error)
            raise

    def _is_stale(self, *, by_values: bool = False) -> bool:
        return self._watch is not None and self._watch.edition(by_values=by_values) != self._edition

    def _start_again(self) -> None:
        """The model's owner has changed it. The jobs begin anew, on the new weights."""
        commands = []
        for id, job in self._stepper.jobs.items() if self._stepper else ():
            if job.sequence.num_output_tokens and (job.command.stream or id in self._restarted):
                self._news.fail(id, WorkerError(_CHANGED))
            else:
                commands.append(job.command)
        self._restarted = {command.id for command in commands}
        self._queued.extendleft(reversed(commands))
        with suppress(Exception):  # Each task will fail with the cause.
            self._rebuild({})
