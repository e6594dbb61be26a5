"""The programs in journal-v1-moved.jsonl, which the first release ran."""

import itertools
import json

from scaffold import Generation, ScaffoldingLlm, Token, ToolCall, Worker
from scaffold.controllers import (
    AdaptiveVote,
    DeepConf,
    MajorityVote,
    SelfRefine,
    ToolUse,
    TreeOfThoughts,
)

SURE = [Token(text="", logprob=-1, top_logprobs=[Token(text="", logprob=-1)])]


class Model(Worker):
    """No two of its replies are equal, since each has its own number of prompt tokens."""

    fingerprint = "moved"

    def __init__(self, reply, first=1):
        self.reply, self.numbers, self.asked = reply, itertools.count(first), []

    async def run_task(self, task):
        self.asked.append(json.dumps([task.messages, task.prefix, task.stop_when is None]))
        number = next(self.numbers)
        return Generation(**self.reply(task, number), usage={"prompt_tokens": number})


def echo(word: str) -> str:
    """Say a word."""
    return word


def agent(task, number):
    if task.messages[-1]["role"] == "tool":
        return {"text": "The answer is 3."}
    return {"text": "", "tool_calls": [ToolCall(name="echo", arguments={"word": "a"})]}


def writer(task, number):
    if len(task.messages) > 1:
        return {"text": "The answer is 7."}
    if task.messages[0]["content"] != "Refine.":
        return {"text": "It is too short."}
    return {"text": "It makes 7. See step 2." if number == 2 else "It makes 7."}


def essayist(task, number):
    return {"text": f"Sleep restores the body. See chapter {number}.", "logprobs": SURE}


def thinker(task, number):
    question = task.messages[-1]["content"]
    if "impossible" not in question:
        return {"text": "The answer is 24." if task.prefix else "Add.\nHalve."}
    if "Add." in question and "Halve." not in question:
        return {"text": "I am sure", "finish_reason": "length"}
    return {"text": "likely"}


PROGRAMS = {
    "Vote.": (ToolUse(MajorityVote(n=3), tools=echo), agent),
    "Act.": (ToolUse(AdaptiveVote(max_n=8), tools=echo), agent),
    "Refine.": (SelfRefine(AdaptiveVote(max_n=6), max_rounds=1), writer),
    "Write.": (DeepConf(n=5, warmup=3), essayist),
    "Think.": (TreeOfThoughts(b=2, m=2, max_steps=2), thinker),
}


def run(journal, prompt, method=None, first=1000):
    """The tasks that were sent, and the number of each generation that the method got."""
    own, reply = PROGRAMS[prompt]
    model = Model(reply, first)
    with ScaffoldingLlm(method or own, model, journal=journal) as llm:
        trace = llm.generate(prompt).trace
    results = [node.result for node in trace.walk() if node.name == "GenerationTask"]
    return model.asked, [each.usage.prompt_tokens for each in results if each is not None]
