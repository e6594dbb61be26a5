"""The most tokens a second that a machine could make on a workload."""

import random
from itertools import pairwise, takewhile
from operator import eq
from typing import NamedTuple, Self

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.engine.contender import Widths
from benchmarks.engine.machine import Machine
from benchmarks.engine.workloads import Completion, Prompt, each_sample, search


class Costs(NamedTuple):
    """Of a dense model with full attention. Experts and windows would cost less."""

    token_flops: int
    logits_flops: int
    attention_flops: int  # For one query and one key, over all heads and layers.
    weight_bytes: float
    kv_bytes: float  # For one token.

    def stored_as(self, widths: Widths) -> Self:
        return self._replace(
            weight_bytes=self.weight_bytes * widths.weight, kv_bytes=self.kv_bytes * widths.kv
        )


def model_costs(model: str) -> Costs:
    """At one byte a number. `stored_as` gives a contender's."""
    config = AutoConfig.from_pretrained(model).get_text_config()
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config)
    body = empty.base_model.num_parameters(exclude_embeddings=True)
    head = empty.get_output_embeddings().weight.numel()
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    per_head = config.num_hidden_layers * head_size
    return Costs(
        token_flops=2 * body,
        logits_flops=2 * head,
        attention_flops=4 * heads * per_head,
        weight_bytes=body + head,
        kv_bytes=2 * kv_heads * per_head,
    )


def limit(prompts: list[Prompt], steps: int, costs: Costs, machine: Machine) -> float:
    """Shared tokens are prefilled once, and all samples then decode together."""

    def one_pass(tokens: int, logits: int, keys: int, kv_tokens: int) -> float:
        flops = tokens * costs.token_flops + logits * costs.logits_flops
        flops += keys * costs.attention_flops
        read = costs.weight_bytes + kv_tokens * costs.kv_bytes
        return max(flops / machine.flops, read / machine.bytes_per_second)

    distinct = distinct_spans(prompts)
    keys = sum(sum(span) + len(span) for span in distinct)
    seconds = one_pass(sum(map(len, distinct)), len(prompts), keys, 0)
    rng = random.Random(0)

    def decode(wave: list[Prompt]) -> list[Completion]:
        nonlocal seconds
        if wave is not prompts:  # A beam's last token was sampled, and has yet to be run.
            lengths = [len(beam.tokens) for beam in wave]
            seconds += one_pass(len(wave), len(wave), sum(lengths), distinct_tokens(wave))
        for made in range(1, max(prompt.new_tokens for prompt in wave)):
            active = [prompt for prompt in wave if prompt.new_tokens > made]
            lengths = [len(prompt.tokens) + made for prompt in each_sample(active)]
            rows = len(lengths)
            seconds += one_pass(rows, rows, sum(lengths), distinct_tokens(active) + rows * made)
        return [Completion([*rng.randbytes(each.new_tokens)], None) for each in each_sample(wave)]

    tokens = sum(len(completion.tokens) for completion in search(decode, prompts, steps))
    return tokens / seconds


def distinct_spans(prompts: list[Prompt]) -> list[range]:
    """For each prompt, the positions that it shares with none before it in sorted order."""
    texts = sorted(prompt.tokens for prompt in prompts)
    spans = []
    for before, text in pairwise([[], *texts]):
        same = takewhile(bool, map(eq, before, text))
        spans.append(range(sum(same), len(text)))
    return spans


def distinct_tokens(prompts: list[Prompt]) -> int:
    return sum(map(len, distinct_spans(prompts)))
