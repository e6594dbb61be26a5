"""Stands in for the model, so that a command starts without torch and its faults can be chosen.

`python -m tests.cli.fake_model ARGS` is `scaffold ARGS` on this model. It logs its calls to the
file in $CALL_LOG, and takes $DELAY seconds a token.
"""

import asyncio
import os
import random
import re
import sys

import scaffold.workers
from scaffold import Generation, Token, Usage, Worker, WorkerError
from scaffold.cli.main import main


class FakeModel(Worker):
    """Echoes what follows "say ", or adds the numbers: wrongly 3 times in 10 unless greedy."""

    def __init__(self):
        self.tasks = []
        self.failing = set()
        self.name = None

    def load(self, model, **options):
        self._lifecycle = None  # Each command shuts its worker down.
        self.name, self.options = model, options
        return self

    @property
    def fingerprint(self):
        return f"fake-{self.name}"

    async def run_task(self, task):
        return [item async for item in self.stream_task(task)][-1]

    async def stream_task(self, task):
        self.tasks.append(task)
        self._log("start", task)
        prompt, rng = task.messages[-1]["content"], random.Random(task.seed)
        if prompt in self.failing or task.seed in self.failing:
            raise WorkerError("The model is down.")
        total = sum(map(int, re.findall(r"\d+", prompt)))
        if task.temperature != 0 and rng.random() < 0.3:
            total += rng.randint(1, 9)
        text = prompt[4:] if prompt.startswith("say ") else f"Call {task.seed} gives {total}"
        tokens = [Token(text=word, logprob=-rng.random()) for word in re.split(r"(?= )", text)]
        for token in tokens:
            await asyncio.sleep(float(os.environ.get("DELAY", 0)) * 2 * rng.random())
            yield token
        self._log("end", task)
        usage = Usage(prompt_tokens=1, completion_tokens=len(tokens), calls=1)
        yield Generation(text=text, logprobs=tokens, usage=usage)

    def _log(self, event, task):
        if path := os.environ.get("CALL_LOG"):
            with open(path, "a") as log:
                log.write(f"{event} {task.seed}\n")


if __name__ == "__main__":
    scaffold.workers.load_worker = FakeModel().load
    sys.exit(main())
