"""One checkout's side of the race. It uses public names only, so that any release can run it.

It reads the name of a setting from each line of its input, and answers with a line of JSON.
"""

import gc
import json
import sys
import threading
import time
from typing import Any

from scaffold import GenerationTask, ScaffoldingLlm, Steps
from scaffold.workers import LocalWorker

PROMPTS, SAMPLES, PROMPT_TOKENS, STEPS = 16, 16, 128, 128
BUSY = "beside a busy thread"
SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "top_p=0.9": {"top_p": 0.9},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.1},
    "logprobs=5": {"logprobs": 5},
    "json_schema": {"json_schema": {"type": "string", "minLength": 999}, "ignore_eos": False},
    BUSY: {},
}


def samples(prompt: list[int], **fields: Any) -> Steps[int]:
    drafts = yield [GenerationTask(prompt=prompt, max_tokens=STEPS, **fields)] * SAMPLES
    return sum(draft.usage.completion_tokens for draft in drafts)


def measure(llm: ScaffoldingLlm, setting: str) -> dict[str, float]:
    prompts = [[(first + 7 * n) % 256 for n in range(PROMPT_TOKENS)] for first in range(PROMPTS)]
    moments: list[float] = []  # When each collection of garbage started and stopped.
    done = threading.Event()

    def compute() -> None:
        while setting == BUSY and not done.is_set():
            sum(range(100))

    threading.Thread(target=compute).start()
    gc.callbacks.append(lambda *_: moments.append(time.perf_counter()))
    started = time.perf_counter()
    results = llm.generate(prompts, progress=False, **{"ignore_eos": True} | SETTINGS[setting])
    seconds = time.perf_counter() - started
    gc.callbacks.pop()
    done.set()
    if sum(result.output for result in results) != PROMPTS * SAMPLES * STEPS:
        raise RuntimeError(f"Some samples ended early with {setting}.")
    pauses = [stop - start for start, stop in zip(moments[::2], moments[1::2], strict=False)]
    return {"step": 1000 * seconds / STEPS, "pause": 1000 * max(pauses, default=0)}


if __name__ == "__main__":
    sizes: dict[str, Any] = {"max_batch_size": PROMPTS * SAMPLES, "kv_cache_tokens": 2**16}
    worker = LocalWorker(sys.argv[1], device="cpu", dtype="float32", **sizes)
    with worker, ScaffoldingLlm(samples, worker, seed=0) as llm:
        for line in sys.stdin:
            print(json.dumps(measure(llm, line.strip())), flush=True)
