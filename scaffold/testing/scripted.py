"""Run a controller against scripted results, with no model, thread or loop."""

import copy
import re
import reprlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any

from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.controller import (
    AnyController,
    ParallelProcess,
    Steps,
    check_controller,
    wrong_yield,
)
from scaffold.core.contracts.notes import Note, current_notes
from scaffold.core.contracts.partial import PartialGeneration
from scaffold.core.contracts.results import FinishReason, Generation, Reward, as_reward
from scaffold.core.contracts.tasks import CallTask, GenerationTask, RewardTask, Task, tag_name
from scaffold.core.contracts.text import StopScanner
from scaffold.core.contracts.thoughts import open_thought
from scaffold.core.contracts.tokens import Token

Script = Iterable[Any] | Callable[[Any], Any]


@dataclass(frozen=True)
class ScriptedRun:
    """What a controller returned and noted, the tasks that were answered, and unused results."""

    output: Any
    tasks: list[Any]
    unused: list[Any]
    notes: list[Note] = field(default_factory=list)


def run_scripted(
    controller: AnyController, prompt: Any, script: Script | Mapping[Any, Script], /, **kwargs: Any
) -> ScriptedRun:
    """Run `controller(prompt, **kwargs)` in this thread, and answer its tasks from `script`.

    A script is a list of results, a function of the task, or a mapping from worker tags to those.
    An exception fails its task, and a number is a `Reward`. A string or a list of `Token`s is what
    the model would write: a word is a token, and `stop`, `max_tokens` and `stop_when` cut it.

    Branches run one after the other, each to its end, so one that `until` cancels never starts.
    A `CallTask` runs its function. Time-outs never fire.
    """
    check_controller("The controller", controller)
    player = _Player(script)
    steps = controller(prompt, **kwargs)
    if not isinstance(steps, GeneratorType):
        raise ConfigError(f"The controller returned {reprlib.repr(steps)} without yielding.")
    notes: list[Note] = []
    outer_notes = current_notes.set(notes)
    try:
        output = player.play(steps)
    except _ScriptFault as fault:
        raise AssertionError(str(fault)) from fault.__cause__
    finally:
        current_notes.reset(outer_notes)
    lists = [source for source in player.sources.values() if isinstance(source, deque)]
    return ScriptedRun(output, player.tasks, [result for each in lists for result in each], notes)


class _ScriptFault(BaseException):
    """The test's fault. Never shown to the controller, which might take it for a failed sample."""


class _Player:
    def __init__(self, script: Script | Mapping[Any, Script]) -> None:
        tagged = (
            {tag_name(t): s for t, s in script.items()} if isinstance(script, Mapping) else None
        )
        self.sources: dict[str | None, Any] = {}
        for tag, source in [(None, script)] if tagged is None else tagged.items():
            if isinstance(source, str) or not (callable(source) or isinstance(source, Iterable)):
                raise ConfigError(f"A script is a list or a function, not {reprlib.repr(source)}.")
            self.sources[tag] = source if callable(source) else deque(source)
        self.tasks: list[Any] = []

    def play(self, steps: Steps[Any]) -> Any:
        resume: Callable[[Any], Any] = steps.send
        value = None
        while True:
            try:
                item = resume(value)
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = steps.send, self._carry_out(item)
            except Exception as error:
                resume, value = steps.throw, error

    def _carry_out(self, item: object) -> Any:
        if isinstance(item, Task):
            return self._answer(item)
        if isinstance(item, ParallelProcess):
            return self._fork(item)
        if isinstance(item, list | tuple) and all(isinstance(task, Task) for task in item):
            return self._fork(ParallelProcess(item))
        raise wrong_yield(item)

    def _fork(self, process: ParallelProcess) -> list[Any]:
        results: list[Any] = []
        for branch in process.branches:
            try:
                results.append(
                    self._answer(branch) if isinstance(branch, Task) else self.play(branch)
                )
            except Exception as error:
                if not process.return_exceptions:
                    raise
                results.append(error)
            verdict = process.until is not None and process.until(results)
            if self.play(verdict) if isinstance(verdict, GeneratorType) else verdict:
                break
        return results

    def _answer(self, task: Task[Any]) -> Any:
        if isinstance(task, CallTask):
            return task.fn(*task.args)
        self.tasks.append(task)
        source = self.sources.get(tag_name(task.worker_tag), self.sources.get(None))
        try:
            if not callable(source) and not source:
                raise _ScriptFault(
                    f"The script has no result for task {len(self.tasks)}: {_brief(task)}"
                )
            value = source(task) if callable(source) else source.popleft()
        except AssertionError as error:
            raise _ScriptFault(f"The script failed on {_brief(task)}: {error}") from error
        if isinstance(value, Exception):
            raise value
        return _as_result(task, value)


def _as_result(task: Task[Any], value: Any) -> Any:
    if isinstance(task, GenerationTask) and not isinstance(value, Generation):
        if isinstance(value, str):
            return _generate(task, [Token(text=word) for word in re.findall(r" ?\S+|\s", value)])
        if isinstance(value, list) and all(isinstance(token, Token) for token in value):
            return _generate(task, value)
    elif isinstance(task, RewardTask) and not isinstance(value, Reward):
        if isinstance(value, int | float):
            return as_reward(value)
    else:
        return value
    raise _ScriptFault(f"The script answers {_brief(task)} with {reprlib.repr(value)}.")


def _generate(task: GenerationTask, script: list[Token]) -> Generation:
    scanner = StopScanner(task.stop or ())
    tokens: list[Token] = []
    for token in script[: task.max_tokens]:
        tokens += scanner.push(token)
        if scanner.stopped:
            break
    tokens += scanner.flush()
    reason: FinishReason = "stop" if scanner.stopped or len(tokens) == len(script) else "length"
    if watcher := copy.deepcopy(task.stop_when):
        last = next((index for index, token in enumerate(tokens) if watcher(token)), None)
        if last is not None:
            tokens, reason = tokens[: last + 1], "stop_when"
    partial = PartialGeneration(open_thought=open_thought(task.prefix or ""))
    return partial.generation(tokens, reason, logprobs=task.logprobs is not None)


def _brief(task: Task[Any]) -> str:
    fields = ", ".join(f"{name}={reprlib.repr(value)}" for name, value in task if value is not None)
    return f"{type(task).__name__}({fields})"
