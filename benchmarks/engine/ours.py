"""The local engine, reached as a user reaches it: a controller under `llm.generate`."""

import json
import logging
import time
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from benchmarks.engine.contender import Contender, Setup, Widths, model_folder
from benchmarks.engine.workloads import (
    TEMPERATURE,
    Completion,
    Prompt,
    Workload,
    best_beams,
    each_sample,
)
from scaffold import GenerationTask, Request, ScaffoldingLlm, Steps
from scaffold.workers import LocalWorker

# Stated, since a model's own generation_config.json may set any of them.
_SAMPLING: dict[str, Any] = {"temperature": TEMPERATURE, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_INT8_BYTES = 1 + 4 / 64  # Each group of 64 weights has a scale in fp32.


def beam_search(
    tokens: list[int], *, samples: int, new_tokens: int, steps: int = 1
) -> Steps[list[Completion]]:
    """With one step it is plain sampling."""
    prompts = [Prompt(tokens, samples, new_tokens)]
    made: list[Completion] = []
    for step in range(steps):
        if step:
            prompts = best_beams(prompts, made[-samples:])
        asked_at = time.perf_counter()
        drafts = yield [
            GenerationTask(prompt=each.tokens, max_tokens=new_tokens, ignore_eos=True, **_SAMPLING)
            for each in each_sample(prompts)
        ]
        made += [Completion(d.token_ids, asked_at + d.time_to_first_token) for d in drafts]
    return made


def _widths(setup: Setup, quantization: str | None) -> Widths:
    widths = Widths.of(setup.dtype)
    if quantization:
        return widths._replace(weight=_INT8_BYTES)
    if setup.device == "cpu":  # Weights need not be wider in memory than in the checkpoint.
        config = json.loads(Path(model_folder(setup.model), "config.json").read_text())
        stored = Widths.of(config.get("dtype") or config.get("torch_dtype") or "float32")
        return widths._replace(weight=min(widths.weight, stored.weight))
    return widths


class Scaffold(Contender):
    def __init__(self, setup: Setup, workload: Workload, **options: Any) -> None:
        self.settings = ", ".join(f"{key}={value}" for key, value in options.items()) or "defaults"
        log = BufferingHandler(capacity=100)
        log.setLevel(logging.WARNING)
        logging.getLogger("scaffold").addHandler(log)
        dtype = setup.asked_dtype
        self._worker = LocalWorker(setup.model, device=setup.device, dtype=dtype, **options)
        logging.getLogger("scaffold").removeHandler(log)
        for record in log.buffer:  # Each fallback gives one, and a figure must not hide that.
            self.settings += f"; warning: {record.getMessage()}"
        self.widths = _widths(setup, options.get("quantization"))
        self._llm = ScaffoldingLlm(beam_search, self._worker)

    def run(self, prompts: list[Prompt], steps: int) -> list[Completion]:
        requests = [
            Request(prompt.tokens, samples=prompt.samples, new_tokens=prompt.new_tokens)
            for prompt in prompts
        ]
        results = self._llm.generate(requests, steps=steps, progress=False)
        return [completion for result in results for completion in result.output]

    def prefilled_tokens(self) -> int:
        return self._worker.stats().prefilled_tokens
