"""vLLM's offline engine. Written from its documentation: this adapter has not been run."""

import time

import vllm  # type: ignore[import-not-found, unused-ignore]

from benchmarks.engine.contender import Contender, Setup
from benchmarks.engine.workloads import TEMPERATURE, Completion, Prompt, Workload


class Vllm(Contender):
    def __init__(self, setup: Setup, workload: Workload) -> None:
        self.settings = f"prefix caching, version {vllm.__version__}"
        self._llm = vllm.LLM(
            setup.model,
            dtype=setup.dtype,
            max_model_len=workload.common + workload.own[1] + workload.steps * workload.new[1] + 1,
            enable_prefix_caching=True,
            disable_log_stats=False,  # Or outputs carry no times.
        )

    def sample(self, prompts: list[Prompt]) -> list[Completion]:
        sampling = [
            vllm.SamplingParams(
                n=each.samples, max_tokens=each.new_tokens, temperature=TEMPERATURE, ignore_eos=True
            )
            for each in prompts
        ]
        inputs = [{"prompt_token_ids": each.tokens} for each in prompts]
        started = time.perf_counter()
        made = []
        for result in self._llm.generate(inputs, sampling, use_tqdm=False):
            wait = getattr(result.metrics, "first_token_latency", None)
            first_at = started + wait if wait else None
            made += [Completion(list(output.token_ids), first_at) for output in result.outputs]
        return made
