"""transformers' two ways to generate."""

import time
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from benchmarks.engine.contender import Contender, Setup, Widths
from benchmarks.engine.models import load_model
from benchmarks.engine.workloads import TEMPERATURE, Completion, Prompt, Workload, each_sample

# The fastest that we found on a CPU. On a GPU the library's defaults stand.
_GENERATE: dict[str, dict[str, Any]] = {
    "samples": {"rows": 16, "cache": "static"},
    "batch": {"rows": 16, "cache": "dynamic"},
    "single": {"rows": 1, "cache": "dynamic"},
}
_GENERATE_BATCH: dict[str, Any] = {
    "page_size": 16,
    "num_blocks": 1024,
    "max_batch_tokens": 256,
    "max_requests_per_batch": 16,
}


def _load(setup: Setup) -> Any:
    model = load_model(setup)
    # The model's own is replaced, or its EOS and its truncation would fill the gaps in ours.
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=TEMPERATURE, top_k=0, top_p=1.0, pad_token_id=0
    )
    return model


class Generate(Contender):
    """Padded batches of similar answer lengths. Each runs as long as its longest answer."""

    def __init__(self, setup: Setup, workload: Workload) -> None:
        self._model = _load(setup)
        self.widths = Widths.of(setup.dtype)
        chosen = _GENERATE.get(workload.name, {"rows": 64, "cache": "dynamic"})
        self._rows, self._cache = chosen["rows"], chosen["cache"]
        self.settings = f"{self._rows} rows a call, {self._cache} cache"

    def sample(self, prompts: list[Prompt]) -> list[Completion]:
        rows = each_sample(prompts)
        order = sorted(range(len(rows)), key=lambda index: rows[index].new_tokens)
        made: dict[int, Completion] = {}
        for start in range(0, len(order), self._rows):
            batch = order[start : start + self._rows]
            made.update(zip(batch, self._call([rows[index] for index in batch]), strict=True))
        return [made[index] for index in range(len(rows))]

    @torch.inference_mode()
    def _call(self, rows: list[Prompt]) -> list[Completion]:
        width = max(len(row.tokens) for row in rows)
        padded = [[-1] * (width - len(row.tokens)) + row.tokens for row in rows]
        ids = torch.tensor(padded, device=self._model.device)
        clock = _Clock()
        output = self._model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(row.new_tokens for row in rows),
            cache_implementation=self._cache,
            streamer=clock,
        )
        return [
            Completion(tokens[: row.new_tokens], clock.times[1])
            for row, tokens in zip(rows, output[:, width:].tolist(), strict=True)
        ]


class _Clock:
    """A streamer, which is handed the prompt and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class GenerateBatch(Contender):
    """The manager behind `generate_batch`, kept alive and given a length for each request.

    The method itself would set up its cache in every call, and takes one length for all.
    """

    def __init__(self, setup: Setup, workload: Workload) -> None:
        options = _GENERATE_BATCH if setup.device == "cpu" else {}
        self.settings = ", ".join(f"{key}={value}" for key, value in options.items()) or "defaults"
        self.widths = Widths.of(setup.dtype)
        model = _load(setup)
        model.generation_config.eos_token_id = -1
        with torch.inference_mode():
            self._manager = model.init_continuous_batching(
                continuous_batching_config=ContinuousBatchingConfig(**options)
            )
            self._manager.warmup()
            self._manager.start()

    def sample(self, prompts: list[Prompt]) -> list[Completion]:
        names: list[str] = []
        for prompt in prompts:
            self._manager.num_return_sequences = prompt.samples  # They fork from one prefill.
            name = self._manager.add_request(
                prompt.tokens, max_new_tokens=prompt.new_tokens, record_timestamps=True
            )
            names += [name, *(f"{name}__child#{index}" for index in range(prompt.samples - 1))]
        made: dict[str, Completion] = {}
        while len(made) < len(names):
            result = self._manager.get_result(timeout=1)
            if result is None:
                if not self._manager.is_running():
                    raise RuntimeError("Its thread has ended. The cause is on standard error.")
            elif result.error is not None:
                raise RuntimeError(result.error)
            elif result.is_finished():
                made[result.request_id] = Completion(result.generated_tokens, result.timestamps[0])
        return [made[name] for name in names]
