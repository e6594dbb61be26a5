"""Random controller trees, and two ways to run them: the scheduler, and a plain interpreter.

A task says in its `data` how long it takes. The scheduler runs on a simulated clock, so races and
time-outs come out the same on any machine, and the interpreter can work them out by arithmetic.
"""

import asyncio
import random
import selectors
from collections import deque
from dataclasses import dataclass
from math import inf
from unittest import mock

from scaffold import (
    BudgetExceeded,
    CallTask,
    Generation,
    ParallelProcess,
    Task,
    Usage,
    Worker,
)
from scaffold.core.contracts.partial import current_partial
from tests.core.helpers import say


@dataclass(frozen=True)
class Shape:
    """What a tree may contain."""

    serial: bool = False  # One task at a time.
    repeatable: bool = False  # Nothing that a rerun tries anew: no time-outs, no failing models.
    ties: bool = False  # Whole seconds, so that many events fall in one turn of the loop.


def tree(seed, shape, opened, depth=3):
    """A controller that follows from its seed, and whose output shows all that it saw."""
    rng, seen = random.Random(seed), []

    def seconds():
        return rng.randrange(3) if shape.ties else rng.uniform(0.1, 3)

    def task():
        text, took = "fail" if rng.random() < 0.1 else f"t{rng.randrange(1000)}", seconds()
        if rng.random() < 0.2 or (text == "fail" and shape.repeatable):
            return CallTask(fn=later, args=(text, took))
        data = {"seconds": took, "tokens": rng.randint(1, 9), "stopping": seconds()}
        if shape.serial:
            data["stopping"] = 0
        return say(text, max_tokens=rng.choice([None, *range(2, 10)]), data=data)

    def branch():
        if depth == 0 or rng.random() < 0.4:
            return task()
        return tree(rng.random(), shape, opened, depth - 1)

    def parallel():
        enough, took, step = rng.randint(1, 4), seconds(), len(seen)

        def check(results):
            count = yield CallTask(fn=later, args=(len(results), took))
            assert (len(seen), seed in opened) == (step, True), "it outlived its ParallelProcess"
            return count == enough

        return ParallelProcess(
            [branch() for _ in range(rng.randint(0 if seen else 1, 4))],
            until=rng.choice([None, check, lambda results: len(results) == enough]),
            limit=1 if shape.serial else rng.choice([None, 1, 2]),
            ordered=rng.random() < 0.5,
            timeout=None if shape.repeatable or rng.random() < 0.6 else rng.uniform(1, 9),
            return_exceptions=rng.random() < 0.4,
        )

    def several():
        return [task() for _ in range(1 if shape.serial else 2)]

    opened.append(seed)
    try:
        for _ in range(rng.randint(1, 3)):
            item, catches = rng.choice([task, several, parallel, parallel])(), rng.random() < 0.7
            try:
                seen.append(simplify((yield item)))
            except Exception as error:
                if not catches:
                    raise
                seen.append(simplify(error))
        return seen
    finally:
        opened.remove(seed)


def simplify(value):
    if isinstance(value, list):
        return [simplify(item) for item in value]
    if isinstance(value, Exception):
        return type(value).__name__
    return value.text if isinstance(value, Generation) else value


async def later(value, seconds):
    await asyncio.sleep(seconds)
    if value == "fail":
        raise ValueError
    return value


class Timed(Worker):
    """Does as a task's `data` says. A task that fails or is cancelled has made one token."""

    def __init__(self):
        self.calls = self.running = 0

    async def run_task(self, task):
        self.calls += 1
        self.running += 1
        current_partial.get().completion_tokens = 1
        try:
            text = await later(task.prompt, task.data["seconds"])
        except asyncio.CancelledError:
            await asyncio.sleep(task.data["stopping"] / 2)
            raise
        finally:
            self.running -= 1
        tokens = min(task.data["tokens"], task.max_tokens or inf)
        return Generation(text=f"{text}x{tokens}", usage=Usage(completion_tokens=tokens))


class Clock(selectors.DefaultSelector):
    """Jumps to the next timer instead of waiting for it."""

    now = 0.0

    def select(self, timeout):
        assert timeout is not None, "deadlock: every task waits, and no timer is set"
        self.now += timeout
        return super().select(0)


def simulate(main):
    """Run a coroutine, and with it the scheduler, on a simulated clock."""
    clock = Clock()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    try:
        with mock.patch("scaffold.core.base.loop._loop", loop):
            return loop.run_until_complete(main)
    finally:
        loop.close()


class Interpreter:
    """The meaning of a yield, one task after another. Its budget is right for serial trees only.

    Each method takes the time at which an item starts and at which it would be cancelled. It gives
    the time at which it ends, `inf` if cancelled, and its result or exception.
    """

    def __init__(self, budget=inf):
        self.budget, self.spent = budget, 0

    def play(self, item, now, stop):
        if now >= stop:
            return inf, None
        if isinstance(item, Task):
            return self._task(item, now, stop)
        if isinstance(item, list):
            item = ParallelProcess(item)
        if isinstance(item, ParallelProcess):
            return self._parallel(item, now, stop)
        value = None
        while now < inf:
            try:
                wanted = item.throw(value) if isinstance(value, Exception) else item.send(value)
            except StopIteration as end:
                return now, end.value
            except Exception as error:
                return now, error
            now, value = self.play(wanted, now, stop)
        return inf, None

    def _task(self, task, now, stop):
        if isinstance(task, CallTask):
            text, seconds = task.args
            value, tokens, wasted = text, 0, 0
        elif self.spent == self.budget:
            return now, BudgetExceeded()
        else:
            tokens = min(task.data["tokens"], task.max_tokens or inf, self.budget - self.spent)
            text, seconds = task.prompt, task.data["seconds"]
            value, wasted = f"{text}x{tokens}", 1
        end = now + seconds if now + seconds < stop else inf
        self.spent += wasted if end == inf or text == "fail" else tokens
        return end, ValueError() if text == "fail" else value

    def _parallel(self, spec, now, stop):
        deadline = now + (spec.timeout or inf)
        unstarted, running, arrived, results = deque(enumerate(spec.branches)), [], {}, []
        while len(results) < len(spec.branches):
            if len(results) not in arrived and all(end > now for end, _, _ in running):
                while unstarted and len(running) < (spec.limit or inf):
                    index, branch = unstarted.popleft()
                    end, value = self.play(branch, now, min(stop, deadline))
                    if end == inf and deadline < stop:
                        end, value = deadline, TimeoutError()
                    running.append((end, index, value))
                now = max(now, min(running)[0])
            if now == inf:
                break
            running.sort()
            while running and running[0][0] <= now:
                _, index, value = running.pop(0)
                if isinstance(value, Exception) and not (spec.until or spec.return_exceptions):
                    return now, value
                arrived[index if spec.ordered else len(arrived)] = value
            if len(results) in arrived:
                results.append(arrived[len(results)])
                if isinstance(results[-1], Exception) and not spec.return_exceptions:
                    return now, results[-1]
                enough = spec.until is not None and spec.until(results)
                if not isinstance(enough, bool):
                    now, enough = self.play(enough, now, stop)
                if enough:
                    break
        return now, results
