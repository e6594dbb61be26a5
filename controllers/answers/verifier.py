"""Ask Math-Verify, in a child process, and remember what it said.

One answer that sympy cannot evaluate would use up the time limit against every other answer in a
vote, and a pair that times out does not tell which of the two is to blame. So each answer is first
tried alone. One that fails is never sent again, and its partner's record stays clean.
"""

import os
import signal
import threading
from typing import Any

from scaffold.core.base.child import Child
from scaffold.core.base.errors import WorkerError

_TARGET = "scaffold.controllers.answers.symbolic:serve"
_START_TIMEOUT = 120.0

Question = str | tuple[str] | tuple[str, str]
"""An answer's magnitudes, whether one answer is usable, or whether two are equal."""


class Verifier:
    """Thread-safe. The child starts at the first question and takes one at a time.

    The limit is on CPU time, so a busy machine changes no verdict. `timeout` is the wall-clock
    limit for a child that gets no CPU at all.
    """

    def __init__(
        self, *, cpu_seconds: float = 2.0, timeout: float = 30.0, remember: int = 8192
    ) -> None:
        self._cpu_seconds = cpu_seconds
        self._timeout = timeout
        self._remember = remember
        self._verdicts: dict[Question, Any] = {}
        self._child: Child | None = None
        self._locks: dict[int, threading.Lock] = {}

    def same(self, a: str, b: str) -> bool:
        a, b = sorted((a, b))
        return bool(self._verdict((a,)) and self._verdict((b,)) and self._verdict((a, b)))

    def magnitudes(self, answer: str) -> list[float] | None:
        """None if they are unknown, and empty for an answer that equals no other."""
        found = self._verdict(answer)
        return None if found is True else found or []

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child = None

    def _verdict(self, question: Question) -> Any:
        if (known := self._verdicts.get(question)) is not None:
            return known
        # A lock for each process: a fork inherits a held lock without the thread that holds it.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if (known := self._verdicts.get(question)) is not None:
                return known
            try:
                verdict = self._ask(question)
            except TimeoutError:
                return False  # The machine's fault, not the answer's, so it is not remembered.
            if len(self._verdicts) >= self._remember:
                del self._verdicts[next(iter(self._verdicts))]
            self._verdicts[question] = verdict
            return verdict

    def _ask(self, question: Question) -> Any:
        # Something else may have killed the child, so a death counts only when it is repeated.
        for _ in range(2):
            child = self._running_child()
            try:
                child.send((question, self._cpu_seconds), self._timeout)
                return child.receive(self._timeout)
            except WorkerError:
                self.close()
                if child.returncode == -signal.SIGPROF:
                    break
            except BaseException:
                self.close()  # Its late reply would be taken for the next question's.
                raise
        return False

    def _running_child(self) -> Child:
        if self._child is None or not self._child.alive:
            self.close()
            try:
                self._child = Child(_TARGET)
                self._child.receive(_START_TIMEOUT)
            except (WorkerError, TimeoutError) as error:
                self.close()
                raise WorkerError(
                    "Math-Verify did not start, so these answers cannot be compared. Check that "
                    f"`import math_verify` works, or pass a `same` function of your own. {error}"
                ) from error
            except BaseException:
                self.close()
                raise
        return self._child
