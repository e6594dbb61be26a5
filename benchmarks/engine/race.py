"""Runs the contenders on one workload, each in a process of its own and one at a time.

A contender's processes are suspended between its turns, so that none spins while another is timed.
"""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import psutil
import torch

from benchmarks.engine.contender import CONTENDERS, Round, Setup, Widths
from benchmarks.engine.machine import peak_resident_bytes
from benchmarks.engine.workloads import Prompt, Workload, warm_up
from scaffold import WorkerError
from scaffold.core.base.child import Child

# A whole round of many samples takes these minutes, and one prompt's samples warm them as well.
_SLOW = ("generate", "generate_batch", "scaffold-none")


@dataclass
class Outcome:
    settings: str = ""
    widths: Widths = field(default=Widths(0, 0))
    rounds: list[Round] = field(default_factory=list)
    peak_bytes: int = 0
    error: str | None = None


def race(
    names: list[str], setup: Setup, workload: Workload, rounds: list[list[Prompt]], timeout: float
) -> dict[str, Outcome]:
    """The first of `rounds` is the warm-up."""
    # On a GPU each engine sizes its cache from the free memory, so each gets the device alone.
    heats = [[name] for name in names] if setup.device.startswith("cuda") else [names]
    outcomes: dict[str, Outcome] = {}
    for heat in filter(None, heats):
        with ExitStack() as stack:
            lanes = [_Lane(name, setup, workload, timeout, stack) for name in heat]
            for lane in lanes:  # They load side by side, and all have before any is timed.
                lane.wait_until_loaded()
            for number, prompts in enumerate(rounds):
                turn = number % len(lanes)  # So that none always runs first.
                for lane in lanes[turn:] + lanes[:turn]:
                    lane.run(number, prompts)
        outcomes |= {lane.name: lane.outcome for lane in lanes}
    return outcomes


class _Lane:
    def __init__(
        self, name: str, setup: Setup, workload: Workload, timeout: float, stack: ExitStack
    ) -> None:
        self.name = name
        self.outcome = Outcome()
        self._label = f"{workload.name}, {name}"
        self._timeout = timeout
        self._device = setup.device
        self._is_driver = False
        self._gpu = setup.device if setup.device.startswith("cuda") else None
        self._free_before = torch.cuda.mem_get_info(self._gpu)[0] if self._gpu else 0
        self._child = stack.enter_context(Child("benchmarks.engine.contender:serve"))
        with self._noting_failure():
            self._child.send((CONTENDERS[name], setup, workload), timeout)

    def wait_until_loaded(self) -> None:
        if self.outcome.error is None:
            with self._noting_failure():
                loaded = self._child.receive(self._timeout)
                self.outcome.settings, self.outcome.widths, self._is_driver = loaded
                self._signal(signal.SIGSTOP)

    def run(self, number: int, prompts: list[Prompt]) -> None:
        if self.outcome.error is not None:
            return
        if number == 0:
            is_slow = self.name in _SLOW and prompts[0].samples > 1
            prompts = warm_up(prompts[:1] if is_slow else prompts, self._device)
        with self._noting_failure():
            self._signal(signal.SIGCONT)
            self._child.send(prompts, self._timeout)
            result: Round = self._child.receive(self._timeout)
            self._signal(signal.SIGSTOP)
            self.outcome.peak_bytes = max(self.outcome.peak_bytes, self._memory())
            if number:
                self.outcome.rounds.append(result)
            which = f"round {number}" if number else "warm-up"
            speed = f"{result.tokens / result.seconds:,.1f} tokens/s"
            print(f"{self._label}, {which}: {speed} in {result.seconds:.1f} s", file=sys.stderr)

    def _memory(self) -> int:
        if self._gpu:  # Allocators keep what they once took, so what is gone is their peak.
            return self._free_before - torch.cuda.mem_get_info(self._gpu)[0]
        return peak_resident_bytes(self._child.pid, itself=not self._is_driver)

    def _signal(self, number: signal.Signals) -> None:
        """Not to the whole group: its guard must stay awake, to end the rest if we are killed."""
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._child.pid)
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (WorkerError, TimeoutError) as error:
            self._child.kill()
            self.outcome.error = str(error).strip().splitlines()[-1]
            print(f"{self._label} failed: {error}", file=sys.stderr)
