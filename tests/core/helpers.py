"""Small workers and controllers that the core's tests share."""

import asyncio
import subprocess
import sys
import textwrap
import time

from scaffold import Generation, GenerationTask, ScaffoldingLlm, Token, Usage, Worker
from scaffold.core.contracts.partial import current_partial

PATIENCE = 30  # Seconds. Only a failing test waits this long.


def say(prompt, **fields):
    return GenerationTask(prompt=prompt, **fields)


def echo(prompt, **fields):
    return (yield say(prompt, **fields))


def texts(results):
    return [result.text for result in results]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


class Puppet(Worker):
    """Does as the prompt says: "hang", "fail", or else echo it, with the task's seed if any.

    A prompt "text@3" takes three units of a clock that counts turns of the loop, so that the order
    of arrival is the same on any machine. A task uses all its `max_tokens`, or else one token.
    """

    def __init__(self, **defaults):
        self.defaults = defaults
        self.tasks, self.cancelled = [], []
        self.running = self.peak = 0

    @property
    def prompts(self):
        return [task.prompt for task in self.tasks]

    async def run_task(self, task):
        self.tasks.append(task)
        self.running += 1
        self.peak = max(self.peak, self.running)
        text, _, delay = task.prompt.partition("@")
        try:
            for _ in range(1 + 10 * int(delay or 0)):
                await asyncio.sleep(0)
            if text == "hang":
                await asyncio.Event().wait()
        except asyncio.CancelledError:
            self.cancelled.append(task.prompt)
            current_partial.get().completion_tokens = 2
            raise
        finally:
            self.running -= 1
        if text.startswith("fail"):
            raise ValueError(text)
        return Generation(
            text=text if task.seed is None else f"{text}/{task.seed}",
            finish_reason="length" if task.max_tokens else "stop",
            usage=Usage(prompt_tokens=3, completion_tokens=task.max_tokens or 1),
        )


class Speller(Worker):
    """Streams the prompt back, a letter a token."""

    fingerprint = "speller"

    def __init__(self):
        self.calls = self.closed = 0

    async def run_task(self, task):
        return [item async for item in self.stream_task(task)][-1]

    async def stream_task(self, task):
        self.calls += 1
        try:
            for letter in task.prompt:
                await asyncio.sleep(0)
                yield Token(text=letter, id=ord(letter))
            yield Generation(text=task.prompt, usage=Usage(completion_tokens=len(task.prompt)))
        finally:
            self.closed += 1
            if partial := current_partial.get():
                partial.prompt_tokens = 7


class After:
    """A watcher with state."""

    def __init__(self, count):
        self.left = count

    def __call__(self, token):
        self.left -= 1
        return self.left == 0


def run_one(controller, worker=None, prompt="q", **settings):
    """The finished handle of one request, failed or not."""
    with ScaffoldingLlm(controller, worker or Puppet(), timeout=PATIENCE, **settings) as llm:
        return llm.generate((prompt,))[0]


def sent_back(item, worker=None, **settings):
    """What a controller gets for yielding `item`. What is thrown into it is returned too."""

    def controller(prompt):
        try:
            return (yield item)
        except Exception as error:
            return error

    return run_one(controller, worker, **settings).output


def start_script(body, *arguments):
    header = (
        "import os, sys, time\nfrom scaffold import *\n"
        "from scaffold.workers import FunctionWorker\nfrom tests.core.helpers import *\n"
    )
    root = __file__.rsplit("tests", 1)[0]
    command = [sys.executable, "-u", "-c", header + textwrap.dedent(body), *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, cwd=root, text=True, **pipes)


def run_script(body, *arguments):
    with start_script(body, *arguments) as process:
        try:
            out, err = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0, err
    return out, err
