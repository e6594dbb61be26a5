"""The engine's loop: take commands, run a step, sample, report. It sleeps when it has no work."""

import traceback
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from queue import SimpleQueue
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from scaffold.core.errors import ScaffoldError, WorkerError, describe
from scaffold.workers.devices import check_still_works, is_out_of_memory
from scaffold.workers.engine.build import Builder
from scaffold.workers.engine.messages import (
    Cancel,
    Command,
    EngineStats,
    Event,
    Report,
    Stop,
    Submit,
    Update,
)
from scaffold.workers.engine.model.weights import check_weights, load_weights
from scaffold.workers.engine.options import Options
from scaffold.workers.engine.requests.intake import Intake
from scaffold.workers.engine.requests.jobs import GenerationJob, Job
from scaffold.workers.engine.sampling.sampler import Drawn, sample
from scaffold.workers.engine.scheduling.sequence import Runner
from scaffold.workers.pretrained import Loaded, load
from scaffold.workers.weight_watch import WeightWatch

_CHANGED = (
    "The model's weights changed while this task ran, and it cannot start again. "
    "Let tasks finish before a training step."
)


def load_model(options: Options) -> Loaded:
    return load(options.model, auto_class=AutoModelForCausalLM, **options.loading)


class Engine:
    """Make it and call `serve` on one thread, since torch's modes belong to a thread."""

    def __init__(self, loaded: Loaded, options: Options, watch: WeightWatch | None = None) -> None:
        """A model that its owner can still change comes with a `watch`."""
        torch.set_grad_enabled(False)
        if loaded.model.device.type == "cuda":
            torch.cuda.set_device(loaded.model.device)
        self._loaded = loaded
        self._builder = Builder(loaded, options)
        self._failure = ""
        self._runner: Runner | None = self._build()
        self._watch = watch
        # After the first forward pass, in which a quantised model may rearrange its weights.
        self._edition = 0 if watch is None else watch.look_afresh()
        self._intake = Intake(loaded, self._builder.limits)
        self.fingerprint = loaded.fingerprint()
        self._restarted: set[int] = set()
        self._jobs: dict[int, Job] = {}
        self._queued: deque[Submit | Update] = deque()  # Not empty for long, but for an update.
        self._events: list[Event] = []
        self._generated = self._prefilled_before = 0

    def serve(self, inbox: SimpleQueue[list[Command]], report: Callable[[Report], None]) -> None:
        """Return at `Stop`. A task's failure is reported; only one of the engine's own raises."""
        while True:
            while not (self._jobs or self._queued or self._events) or not inbox.empty():
                if not self._receive(inbox.get()):
                    return
            if self._queued and not self._jobs and isinstance(self._queued[0], Submit):
                self._follow_weights(by_values=True)
            self._start_queued()
            if self._jobs:
                self._step()
            events, self._events = self._events, []
            report(Report(events, self._stats()))

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            raise WorkerError(
                f"The model's new weights could not be taken: {self._failure} "
                "Call update_weights() again."
            )
        return self._runner

    def _stats(self) -> EngineStats:
        if self._runner is None:
            return EngineStats(self._generated, self._prefilled_before)
        prefilled = self._prefilled_before + self._runner.computed_prompt_tokens
        return EngineStats(self._generated, prefilled, *self._runner.load())

    def _build(self) -> Runner:
        return self._builder.build()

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
        if id in self._jobs:
            self.runner.remove(self._jobs.pop(id).sequence)
        elif self._queued:
            self._queued = deque(command for command in self._queued if command.id != id)
        self._events.append(Event(id))  # Nobody waits for it, but it sends out fresh counts.

    def _start_queued(self) -> None:
        while self._queued and not (self._jobs and isinstance(self._queued[0], Update)):
            command = self._queued.popleft()
            try:
                if isinstance(command, Submit):
                    job = self._intake.job(command)
                    self.runner.add(job.sequence)
                    self._jobs[command.id] = job
                else:
                    check_weights(self._loaded.model, command.state_dict or {})
                    self._update(command)
            except Exception as error:
                self._fail(command.id, error)

    def _update(self, command: Update) -> None:
        self._rebuild(command.state_dict or {})
        self.fingerprint = self._loaded.fingerprint()
        self._events.append(Event(command.id, outcome=self.fingerprint))

    def _rebuild(self, state_dict: Mapping[str, Any]) -> None:
        self._prefilled_before = self._stats().prefilled_tokens
        self._runner = None  # The old pool and packed weights go before the new ones come.
        try:
            load_weights(self._loaded.model, state_dict)
            if self._watch is not None:
                self._edition = self._watch.look_afresh()
            self._runner = self._build()
        except Exception as error:
            self._failure = describe(error)
            raise

    def _follow_weights(self, *, by_values: bool) -> bool:
        """If the model's owner has changed it, start again on the new weights and return True."""
        if self._watch is None or self._watch.edition(by_values=by_values) == self._edition:
            return False
        commands = []
        for id, job in self._jobs.items():
            is_shown = job.command.stream and job.sequence.answered
            if is_shown or (job.sequence.answered and id in self._restarted):
                self._fail(id, WorkerError(_CHANGED))
            else:
                commands.append(job.command)
        self._restarted = {command.id for command in commands}
        self._jobs.clear()
        self._queued.extendleft(reversed(commands))
        with suppress(Exception):  # Each task will fail with the cause.
            self._rebuild({})
        return True

    def _step(self) -> None:
        try:
            logits, reads = self.runner.step()
            jobs = [self._jobs[sequence.id] for sequence, _ in reads]
            draws = [
                self._jobs[sequence.id].draw(row, nth)
                for _, own in groupby(reads, attrgetter("sequence"))
                for nth, (sequence, row) in enumerate(own)
            ]
            results = sample(logits, draws)
        except Exception as error:
            check_still_works(self._loaded.model.device)
            if self._follow_weights(by_values=False):
                return
            for sequence in self.runner.recover(is_out_of_memory(error)):
                del self._jobs[sequence.id]
                self._fail(sequence.id, error)
            return
        if self._follow_weights(by_values=False):  # The step may have seen both old and new.
            return
        for job, drawn in zip(jobs, results, strict=True):
            if job.sequence.id in self._jobs:  # A scored one may have failed at an earlier token.
                self._take(job, drawn)
        if any(drawn.token < 0 for drawn in results):
            # NaN spreads to the tokens before it, which the cache would hand to others.
            for sequence in self.runner.recover(out_of_memory=False):
                self.runner.add(sequence)

    def _take(self, job: Job, drawn: Drawn) -> None:
        id = job.sequence.id
        try:
            if drawn.token < 0:
                raise WorkerError("The model's logits are not finite. Try another dtype.")
            self._generated += isinstance(job, GenerationJob)
            self._events.append(job.take(drawn))
        except Exception as error:
            self._fail(id, error)
        if self._events[-1].outcome is not None:
            self.runner.remove(self._jobs.pop(id).sequence)

    def _fail(self, id: int, cause: Exception) -> None:
        _drop_frames(cause)
        error = cause
        if not isinstance(cause, ScaffoldError):
            error = WorkerError(f"The engine failed: {describe(cause)}")
            error.__cause__ = cause
        self._events.append(Event(id, outcome=error))


def _drop_frames(error: BaseException | None) -> None:
    """Or a user who keeps a failed result would keep the step's tensors, and the weights."""
    while error is not None and error.__traceback__ is not None:
        if not isinstance(error, ScaffoldError):
            error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
