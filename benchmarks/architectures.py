"""Holds the engine to `generate` on every causal language model that transformers has.

Each is built tiny, with random weights, and with windows and chunks of 60 tokens: more than the
start-up check sees, and less than the prompts here. A model whose config will not shrink by the
rules below, or that `generate` cannot run, is skipped. The exit status is 1 if any is wrong or
fails.
"""

import argparse
import logging
import random
import sys
import warnings
from collections import defaultdict
from logging.handlers import BufferingHandler
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.engine.workloads import SMOL
from scaffold import ConfigError, ScaffoldingLlm
from scaffold.controllers import Sample
from scaffold.workers import LocalWorker

# The names that configs have for each size.
_NAMES = {
    1: "n_group n_groups topk_group first_k_dense_replace depth attn_layer_offset pad_token_id",
    2: "num_experts_per_tok moe_k moe_topk decoder_layers encoder_layers max_window_layers "
    "num_kv_shared_layers attn_layer_period bos_token_id eos_token_id",
    4: "num_hidden_layers n_layer n_layers num_attention_heads num_key_value_heads n_head n_heads "
    "decoder_attention_heads encoder_attention_heads num_experts n_routed_experts "
    "num_local_experts moe_num_experts",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads num_heads",
    16: "head_dim v_head_dim kv_lora_rank q_lora_rank hidden_size_per_layer_input mamba_d_head "
    "mamba_d_state mamba_chunk_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "global_head_dim",
    60: "sliding_window sliding_window_size window_size attention_window_size keep_window_size "
    "attention_chunk_size floor_scale index_topk original_max_position_embeddings",
    64: "hidden_size d_model n_embd word_embed_proj_dim intermediate_size intermediate_size_mlp "
    "ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim",
    260: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings",
}
_SMALL: dict[str, Any] = {name: size for size, names in _NAMES.items() for name in names.split()}
_SMALL |= {"initializer_range": 0.2, "use_sliding_window": True, "is_decoder": True}
_SMALL |= {"attn_layer_indices": [1]}
_NEW_TOKENS = 5


def shrunk(config: Any) -> dict[str, Any]:
    stated = config.to_dict()
    if config.get_text_config() is not config and not config.is_encoder_decoder:
        parts = {name: getattr(config, name, None) for name in config.sub_configs}
        return {n: shrunk(p) | {"model_type": p.model_type} for n, p in parts.items() if p}
    fields = {n: v for n, v in _SMALL.items() if n in stated and not isinstance(stated[n], list)}
    if "qk_rope_head_dim" in stated:
        fields.pop("head_dim", None)
    if "num_kv_shared_layers" in stated:
        fields["layer_types"] = ["sliding_attention", "full_attention"] * 2
    if "original_max_position_embeddings" in (rope := stated.get("rope_parameters") or {}):
        fields["rope_parameters"] = rope | {"original_max_position_embeddings": 60}
    return fields


def tiny(kind: str) -> Any:
    config = AutoConfig.for_model(kind, **shrunk(AutoConfig.for_model(kind)))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > 10**8:
            raise ValueError("It is still large.")
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()


def expected_logprobs(model: Any, prompt: list[int]) -> torch.Tensor:
    """Of each greedy token."""
    ids = torch.tensor([prompt])
    settings = {"do_sample": False, "eos_token_id": [], "forced_eos_token_id": None}
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=_NEW_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
        **settings,
    )
    return torch.cat(output.logits).log_softmax(1).amax(1)


def verdict(kind: str, prompts: list[list[int]], tokenizer: Any, log: BufferingHandler) -> str:
    try:
        model = tiny(kind)
        expected = torch.stack([expected_logprobs(model, prompt) for prompt in prompts])
    except Exception:
        return "skipped"
    log.flush()
    try:
        worker = LocalWorker(model, tokenizer=tokenizer, kv_cache_tokens=1024)
    except ConfigError:
        return "refused"
    greedy = Sample(temperature=0, max_tokens=_NEW_TOKENS, ignore_eos=True, logprobs=0)
    with worker, ScaffoldingLlm(greedy, worker) as llm:
        results = llm.generate(prompts, progress=False)
    if any(result.error for result in results):
        return "FAILED"
    got = [[token.logprob for token in result.output.generation.logprobs] for result in results]
    if not torch.allclose(torch.tensor(got), expected, atol=2e-3):
        return "WRONG"
    return "agree, on a slower path" if log.buffer else "agree"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    kinds = parser.parse_args().kinds
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    logging.getLogger("scaffold").addHandler(log := BufferingHandler(100))
    ids = random.Random(0).choices(range(3, 256), k=250)
    prompts = [ids[:150], ids[:100] + ids[150:170], ids[170:177], ids[180:]]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    groups = defaultdict(list)
    for kind in kinds:
        groups[verdict(kind, prompts, tokenizer, log)].append(kind)
    for name, members in groups.items():
        print(f"{len(members)} {name}: {' '.join(members)}\n")
    return int("WRONG" in groups or "FAILED" in groups)


if __name__ == "__main__":
    sys.exit(main())
