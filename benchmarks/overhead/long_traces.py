"""Dynasor, a tool loop and a beam search of any length, on a scripted model."""

import random
import zlib
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Any

from scaffold import (
    Generation,
    Reward,
    RewardTask,
    ScaffoldingLlm,
    ScaffoldingResult,
    Token,
    ToolCall,
    Usage,
    Worker,
)
from scaffold.controllers import BeamSearch, Dynasor, ToolUse

_WORDS = [Token(text=f" {id:03x}", id=id) for id in range(4096)]


class Scripted(Worker):
    """Writes random words of four characters. With `ids` it returns its prompt's ids too."""

    fingerprint = "scripted"

    def __init__(self, step_tokens: int = 64, *, ids: bool = False) -> None:
        self.calls = 0
        self._step_tokens, self._ids = step_tokens, ids

    async def run_task(self, task: Any) -> Any:
        self.calls += 1
        if isinstance(task, RewardTask):
            return Reward(score=zlib.crc32(task.response.encode()) / 2**32)
        return self._generation(task, self._words(task))

    async def stream_task(self, task: Any) -> AsyncGenerator[Any, None]:
        self.calls += 1
        words = [*self._words(task), Token(text="\n\n  ", id=4096)]
        for word in words:
            yield word
        yield self._generation(task, words)

    def _words(self, task: Any) -> list[Token]:
        count = min(task.max_tokens or self._step_tokens, self._step_tokens)
        return random.Random(task.seed).choices(_WORDS, k=count)

    def _generation(self, task: Any, words: list[Token]) -> Generation:
        text, prompt_ids = "".join(word.text for word in words), None
        if self._ids:
            prompt = "".join(str(turn["content"]) for turn in task.messages) + (task.prefix or "")
            prompt_ids = memoryview(prompt[: len(prompt) // 4 * 4].encode()).cast("i").tolist()
        return Generation(
            text=text,
            prompt_token_ids=prompt_ids,
            tool_calls=[ToolCall(name="look_up", arguments={"words": text})] if task.tools else [],
            finish_reason="length" if task.max_tokens == len(words) else "stop",
            usage=Usage(completion_tokens=len(words)),
        )


async def look_up(words: str) -> str:
    """Find what is known about some words."""
    return words[::-1]


METHODS: dict[str, Callable[[int], tuple[Any, dict[str, Any]]]] = {
    "Dynasor": lambda steps: (Dynasor(), {"max_tokens": 64 * steps}),
    "tool loop": lambda steps: (ToolUse(tools=[look_up], max_turns=steps), {}),
    "beam search": lambda steps: (BeamSearch(n=16, max_steps=steps), {}),
}


def run(method: str, steps: int, journal: Path | None, model: Scripted) -> ScaffoldingResult:
    controller, arguments = METHODS[method](steps)
    workers = {"generation": model, "reward": model}
    with ScaffoldingLlm(controller, workers, seed=0, journal=journal) as llm:
        return llm.generate("What is the answer?", **arguments)
