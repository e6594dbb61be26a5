"""Runs the jobs, a step at a time. A step is scheduled, launched and committed.

To launch a step is to queue its forward pass and its draw. To commit it is to wait for its tokens
and hand them to the jobs. On a CPU these follow each other. On a GPU the next forward pass is
launched first, on tokens that only the device has yet:

    host:  launch n+1 | commit n, draw n+1 | launch n+2 | commit n+1, draw n+2 |
    GPU:   ..forward n, draw n | forward n+1 ............, draw n+1 | forward n+2 ...

So the GPU has work while the host does its own, and each draw still knows every earlier token, as
penalties and schemas need. A job that ends in step n already has a row in step n+1. That row's
token is dropped, so results are the same either way.
"""

import traceback
from collections.abc import Callable

import torch
from torch import Tensor

from scaffold.core.base.errors import ScaffoldError, WorkerError, describe
from scaffold.workers.engine.messages import Event
from scaffold.workers.engine.requests.jobs import GenerationJob, Job
from scaffold.workers.engine.sampling.sampler import Drawing, Sampler
from scaffold.workers.engine.sampling.sources import Sampling, Source
from scaffold.workers.engine.scheduling.batcher import Batcher
from scaffold.workers.engine.scheduling.sequence import LogitRow, Runner
from scaffold.workers.shared.devices import check_still_works, is_out_of_memory

_NOBODY = Source(Sampling(temperature=0), [])  # Reads the row of a job that has ended.


class WeightsChanged(Exception):
    """A step may have seen both old weights and new ones, and was not committed."""


class News:
    """What has happened since the last report."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.counts: dict[int, int] = {}  # The tokens so far of each job that gained one.

    def fail(self, id: int, cause: Exception) -> None:
        _drop_frames(cause)
        error = cause
        if not isinstance(cause, ScaffoldError):
            error = WorkerError(f"The engine failed: {describe(cause)}")
            error.__cause__ = cause
        self.events.append(Event(id, outcome=error))


class Stepper:
    """For one set of weights. `is_stale` says whether they have changed since."""

    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        device: torch.device,
        is_stale: Callable[[], bool],
        *,
        overlaps: bool,
    ) -> None:
        self.runner = runner
        self.jobs: dict[int, Job] = {}
        self._sampler = sampler
        self._device = device
        self._is_stale = is_stale
        self._ahead = runner if overlaps and isinstance(runner, Batcher) else None
        self._drawing: Drawing | None = None  # Of the step that is launched but not committed.
        self._reads: list[LogitRow] = []  # Those for which the sampler is arranged.
        self._readers: list[Job | None] = []

    def add(self, job: Job) -> None:
        self.runner.add(job.sequence)
        self.jobs[job.sequence.id] = job

    def remove(self, id: int) -> None:
        job = self.jobs.pop(id)
        job.is_over, job.source.grammar = True, None
        self.runner.remove(job.sequence)

    def step(self, news: News) -> None:
        """A job's failure goes into the news. Raises `WeightsChanged`, or if the device is lost."""
        try:
            if self._ahead is None or self._drawing is None:
                self._draw(*self.runner.step())
                if self._ahead is None:
                    self._commit(news)
            else:
                try:
                    launched = self._ahead.step_ahead(self._drawing.feed)
                finally:  # Should the next step fail, this one's tokens are still good.
                    is_sound = self._commit(news)
                if is_sound and launched is not None and self.jobs:
                    self._draw(*launched)
        except WeightsChanged:
            raise
        except Exception as error:
            self._recover(error, news)

    def _draw(self, logits: Tensor, reads: list[LogitRow]) -> None:
        if reads is not self._reads:
            self._readers = [self.jobs.get(sequence.id) for sequence, _ in reads]
            sources = [_NOBODY if job is None else job.source for job in self._readers]
            self._sampler.arrange([row for _, row in reads], sources)
            self._reads = reads
        self._drawing = self._sampler.draw(logits) if reads else None

    def _commit(self, news: News) -> bool:
        """False if the cache had to be emptied, and with it any step launched since."""
        drawing, self._drawing = self._drawing, None
        if drawing is None:
            return True
        drawn, counts = drawing.wait(), news.counts
        if self._is_stale():
            raise WeightsChanged
        for read, (job, token) in enumerate(zip(self._readers, drawn.tokens, strict=True)):
            if job is None or job.is_over:
                continue
            id = job.sequence.id
            try:
                if token < 0:
                    raise WorkerError("The model's logits are not finite. Try another dtype.")
                event = job.take(token, drawn, read)
            except Exception as error:
                news.fail(id, error)
                self.remove(id)
                continue
            if type(job) is GenerationJob:
                counts[id] = job.sequence.num_output_tokens
            if event is not None:
                news.events.append(event)
                if event.outcome is not None:
                    self.remove(id)
        if -1 not in drawn.tokens:
            return True
        # NaN spreads to the tokens before it, which the cache would hand to others.
        for sequence in self.runner.recover(out_of_memory=False):
            self.runner.add(sequence)
        return False

    def _recover(self, error: Exception, news: News) -> None:
        self._drawing, self._reads, self._readers = None, [], []
        check_still_works(self._device)
        if self._is_stale():
            raise WeightsChanged
        self._sampler.reset()
        for sequence in self.runner.recover(is_out_of_memory(error)):
            del self.jobs[sequence.id]
            news.fail(sequence.id, error)


def _drop_frames(error: BaseException | None) -> None:
    """Or a user who keeps a failed result would keep the step's tensors, and the weights."""
    while error is not None and error.__traceback__ is not None:
        if not isinstance(error, ScaffoldError):
            error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
