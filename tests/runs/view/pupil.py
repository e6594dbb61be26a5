"""A scripted model that does sums in steps, and the runs that the viewer's tests look at."""

import json
import random
import re
import zlib

from scaffold import (
    Generation,
    Reward,
    RewardTask,
    Token,
    ToolCall,
    Usage,
    Worker,
    WorkerError,
)
from scaffold.cli.main import main

PUPIL = f"{__file__}:Pupil"


class Pupil(Worker):
    """Adds the numbers of a question. Without a seed's luck it is one or two off.

    Greedy, it is wrong where the sum is a multiple of 3. A question with "flaky" in it loses some
    of its samples, and one with "broken" all of them.
    """

    fingerprint = "pupil"
    _model_name = "pupil-1"

    async def run_task(self, task):
        if isinstance(task, RewardTask):
            return Reward(score=zlib.crc32(task.response.encode()) % 100 / 100, scale="probability")
        question, rng = task.messages[-1]["content"], random.Random(task.seed)
        if "broken" in question or ("flaky" in question and rng.random() < 0.4):
            raise WorkerError("The server hung up.")
        total = sum(map(int, re.findall(r"\d+", question.rpartition("\n")[2])))
        slip = total % 3 == 0 if task.temperature == 0 else rng.choice([0, 0, 0, 1, 1, 2])
        steps = [
            f"Start with the first number, in {rng.choice(['tens', 'ones', 'pairs', 'fives'])}.",
            f"Add the second, and carry {rng.randrange(90)} times nothing.",
            f"The answer is {total + slip}{rng.choice(['', '', '.0'])}.",
        ]
        text = "\n\n".join(steps[(task.prefix or "").count("\n\n") :])
        words = re.findall(r"\s+|\S+", text)
        return Generation(
            text=text,
            logprobs=[Token(text=word, logprob=-(rng.random() ** 4)) for word in words],
            usage=Usage(prompt_tokens=len(question.split()), completion_tokens=len(words)),
        )


class Reciter(Worker):
    """Gives its replies in turn. An exception is raised, and a pair is a call of a tool."""

    fingerprint = "reciter"

    def __init__(self, *replies):
        self._replies = iter(replies)

    async def run_task(self, task):
        reply = next(self._replies)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, tuple):
            call = ToolCall(name=reply[0], arguments=reply[1])
            return Generation(text="", tool_calls=[call], finish_reason="tool_calls")
        usage = Usage(prompt_tokens=11, completion_tokens=4)
        return reply if isinstance(reply, Generation) else Generation(text=reply, usage=usage)


def evaluate(folder, questions=24):
    """Runs `scaffold eval`, and returns its folder."""
    rows = [
        {
            "id": f"q{at}",
            "question": f"Ada has {at + 3} pears and buys {2 * at + at % 4} more. How many now?",
            "answer": 3 * at + 3 + at % 4,
            "subject": ["pears", "shopping", "sums"][at % 3],
        }
        for at in range(questions)
    ]
    rows[1]["question"] = f"A flaky one. {rows[1]['question']}"
    rows[2]["question"] = f"A broken one. {rows[2]['question']}"
    source = folder / "pears.jsonl"
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = "--method sample,vote -n 3,8 --seed 0 --temperature 0.7 --group-by subject"
    main(["eval", str(source), "--model", PUPIL, *flags.split(), "-o", str(folder / "pears")])
    return folder / "pears"
