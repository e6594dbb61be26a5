"""A streaming worker with no model, whose faults a test can choose, and ways to drive a worker."""

import asyncio
import os
import random
import time
from types import SimpleNamespace

from scaffold import (
    ConfigError,
    GenerationTask,
    Request,
    ScaffoldingLlm,
    Token,
    Worker,
    WorkerError,
)
from scaffold.core.contracts.partial import PartialGeneration, current_partial


class Toy(Worker):
    """Says `max_tokens` words that depend on its salt, the prompt, and the words before."""

    def __init__(self, name="toy", *, pause=0.0, salt="", dies_after=None):
        self.name, self.pause, self.salt, self.dies_after = name, pause, salt, dies_after
        self.tasks, self.running, self.events = [], 0, []
        self.alive = True

    def stats(self):
        return SimpleNamespace(alive=self.alive)

    @property
    def fingerprint(self):
        return f"toy{self.salt}"

    async def start(self):
        self.events.append("start")

    async def stop(self):
        self.events.append("stop")

    async def run_task(self, task):
        return [item async for item in self.stream_task(task)][-1]

    async def stream_task(self, task):
        self.tasks.append(task)
        if task.prompt == "refuse":
            raise ConfigError("The toy refuses.")
        if task.prompt == "bug":
            raise ZeroDivisionError("a bug")
        if task.prompt == "exit":
            os._exit(1)
        if task.prompt == f"end the engine of {os.getpid()}":
            self.alive = False
        if not self.alive:
            raise WorkerError("The engine has stopped.")
        partial = current_partial.get() or PartialGeneration()
        partial.prompt_tokens = 3
        text, tokens = task.prefix or "", []
        self.running += 1
        try:
            for count in range(task.max_tokens or 4):
                if self.dies_after is not None and count >= self.dies_after:
                    raise WorkerError(f"{self.name} is down.")
                await asyncio.sleep(self.pause)
                word = self._special(task) or word_after(self.salt, task.prompt, text)
                text += word
                tokens.append(Token(text=word))
                partial.completion_tokens = len(tokens)
                yield tokens[-1]
        finally:
            self.running -= 1
        yield partial.generation(tokens, "length", logprobs=False)

    def _special(self, task):
        facts = {"pid": os.getpid(), "running": self.running - 1, "home": os.environ.get("HOME")}
        return str(facts.get(str(task.prompt), ""))


def word_after(salt, prompt, text):
    return f"w{random.Random(f'{salt}{prompt}{text}').randrange(1000)} "


def words(prompt, count=4, salt="", start=""):
    text = start
    for _ in range(count):
        text += word_after(salt, prompt, text)
    return text


def relay(prompt, work=None, **fields):
    return (yield GenerationTask(prompt=prompt, **fields) if work is None else work)


def run(worker, work):
    """The result of a task, or the results of a list of them."""
    with ScaffoldingLlm(relay, worker, timeout=120) as llm:
        return llm.generate(Request("", work=work)).output


def generate(worker, prompt="Hello", **fields):
    return run(worker, GenerationTask(prompt=prompt, **fields))


def stream(worker, prompt="Hello", **fields):
    """The text that was streamed, and the finished handle."""
    with ScaffoldingLlm(relay, worker, timeout=120) as llm:
        handle = llm.generate_async(prompt, stream=True, **fields)
        shown = []
        try:
            shown.extend(chunk.text for chunk in handle)
        except WorkerError:
            assert handle.error is not None
        return "".join(shown), handle


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
