"""Steps generators and runs their branches. frame.py has the theory."""

import inspect
from asyncio import TimerHandle
from collections.abc import Iterable
from types import GeneratorType
from typing import Any

from scaffold.core.base.errors import ConfigError
from scaffold.core.base.loop import logger
from scaffold.core.contracts.controller import (
    REUSED_GENERATOR,
    Branch,
    ParallelProcess,
    Steps,
    wrong_yield,
)
from scaffold.core.contracts.notes import current_notes
from scaffold.core.contracts.request import TreePath
from scaffold.core.contracts.tasks import Task
from scaffold.core.scheduler.call import Call
from scaffold.core.scheduler.frame import Driver, Frame, Parent
from scaffold.core.trace.tree import Trace, end_trace


class GeneratorFrame(Frame):
    """Steps one generator."""

    __slots__ = ("child", "generator", "step", "trace")

    def __init__(
        self, run: Driver, parent: Parent, generator: Steps[Any], trace: Trace, branch: TreePath
    ) -> None:
        super().__init__(run, parent, branch)
        self.generator = generator
        self.trace = trace
        self.context.run(current_notes.set, trace.notes)
        self.step = 0
        self.child: Frame | None = None

    def start(self) -> None:
        if not self.live:
            return
        if inspect.getgeneratorstate(self.generator) != inspect.GEN_CREATED:
            self._end(None, ConfigError(REUSED_GENERATOR))
        else:
            self.settle(self, None, None)

    def settle(self, child: Frame, value: Any, error: BaseException | None) -> None:
        if not self.live:
            return
        self.child = None
        try:
            if error is None:
                item = self.context.run(self.generator.send, value)
            else:
                item = self.context.run(self.generator.throw, error)
        except StopIteration as stop:
            self._end(stop.value, None)
        except BaseException as failure:  # Even sys.exit fails this request alone.
            self._end(None, failure)
        else:
            self._spawn(item)

    def close(self) -> Iterable[Frame]:
        end_trace(self.trace, "cancelled", None, None)
        self.context.run(_close_generator, self.generator)
        child, self.child = self.child, None
        return () if child is None else (child,)

    def _spawn(self, item: object) -> None:
        path = (*self.trace.path, self.step)
        self.step += 1
        if isinstance(item, Task):
            self.child = Call(self.run, self, item, (*path, 0), self.trace, self.branch)
        elif isinstance(item, ParallelProcess):
            self.child = Fork(self, item, path)
        elif isinstance(item, list | tuple) and all(isinstance(task, Task) for task in item):
            self.child = Fork(self, ParallelProcess(item), path)
        else:
            self.run.soon(self.settle, self, None, wrong_yield(item))
            return
        self.run.soon(self.child.start)

    def _end(self, value: Any, error: BaseException | None) -> None:
        end_trace(self.trace, "done" if error is None else "failed", value, error)
        self.finish(value, error)


class Fork(Frame):
    """Runs the branches of one `ParallelProcess`."""

    __slots__ = (  # noqa: RUF023
        "spec", "path", "trace", "launched", "running", "arrived", "taken", "results",
        "check", "timer",
    )  # fmt: skip

    def __init__(self, generator: GeneratorFrame, spec: ParallelProcess, path: TreePath) -> None:
        super().__init__(generator.run, generator, generator.branch)
        self.spec = spec
        self.path = path
        self.trace = generator.trace
        self.launched = 0
        self.running: dict[Frame, int] = {}
        # Outcomes wait here for their turn, which is the index or else the order of arrival.
        self.arrived: dict[int, tuple[Any, BaseException | None]] = {}
        self.taken = 0
        self.results: list[Any] = []
        self.check: Frame | None = None  # An `until` generator at work.
        self.timer: TimerHandle | None = None

    def start(self) -> None:
        if self.live:
            if self.spec.timeout is not None:
                self.timer = self.run.later(self.spec.timeout, self._time_out)
            self._advance()

    def settle(self, child: Frame, value: Any, error: BaseException | None) -> None:
        if not self.live:
            return
        if child is self.check:
            self.check = None
            if error is not None or self._is_true(value):
                self._end(error)
        else:
            self._arrive(self.running.pop(child), value, error)
        self._advance()

    def close(self) -> Iterable[Frame]:
        if self.timer is not None:
            self.timer.cancel()
        children = self._drop_branches()
        if self.check is not None:
            children.append(self.check)
            self.check = None
        return children

    def _arrive(self, index: int, value: Any, error: BaseException | None) -> None:
        if error is not None and self.spec.until is None and not self.spec.return_exceptions:
            self._end(error)
        else:
            turn = index if self.spec.ordered else self.taken + len(self.arrived)
            self.arrived[turn] = (value, error)

    def _advance(self) -> None:
        """Take the outcomes whose turn has come; then end, or start more branches."""
        while self.live and self.check is None and self.taken in self.arrived:
            value, error = self.arrived.pop(self.taken)
            self.taken += 1
            if error is not None and not self.spec.return_exceptions:
                self._end(error)
            else:
                self.results.append(value if error is None else error)
                self._ask_until()
        if not self.live or self.check is not None:
            return
        branches, limit = self.spec.branches, self.spec.limit
        if self.taken == len(branches):
            self._end(None)
        while self.launched < len(branches) and (limit is None or len(self.running) < limit):
            self.running[self._launch(branches[self.launched], self.launched)] = self.launched
            self.launched += 1

    def _ask_until(self) -> None:
        if self.spec.until is None:
            return
        try:
            verdict = self.context.run(self.spec.until, self.results)
        except BaseException as error:
            self._end(error)
            return
        if isinstance(verdict, GeneratorType):
            self.check = self._launch(verdict, -self.taken)
        elif self._is_true(verdict):
            self._end(None)

    def _is_true(self, verdict: object) -> bool:
        try:
            return bool(verdict)
        except BaseException as error:  # An array, say.
            self._end(error)
            return False

    def _launch(self, work: Branch[Any], index: int) -> Frame:
        path, branch = (*self.path, index), (*self.branch, index)
        frame: Frame
        if isinstance(work, Task):
            frame = Call(self.run, self, work, path, self.trace, branch)
        else:
            trace = Trace(path, getattr(work, "__qualname__", "branch"))
            self.trace.children.append(trace)
            frame = GeneratorFrame(self.run, self, work, trace, branch)
        self.run.soon(frame.start)
        return frame

    def _time_out(self) -> None:
        unfinished = [*self.running.values(), *range(self.launched, len(self.spec.branches))]
        self.run.cancel_frames(self._drop_branches())
        for index in unfinished:
            if self.live:
                late = TimeoutError(f"Branch {index} did not finish in {self.spec.timeout:g} s.")
                self._arrive(index, None, late)
        self._advance()

    def _drop_branches(self) -> list[Frame]:
        """Close the branches that have not started, and hand over the running ones."""
        for branch in self.spec.branches[self.launched :]:
            if not isinstance(branch, Task):
                _close_generator(branch)
        self.launched = len(self.spec.branches)
        running = list(self.running)
        self.running.clear()
        return running

    def _end(self, error: BaseException | None) -> None:
        self.run.cancel_frames(self.close())
        self.finish(self.results, error)


def _close_generator(generator: Steps[Any]) -> None:
    try:
        generator.close()
    except BaseException:
        logger.exception("A cancelled controller failed while it was being closed.")
