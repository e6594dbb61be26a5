"""Tiny checkpoints that vLLM can load. Each function returns a model that gives the same logits."""

import copy
import json
from itertools import pairwise

import torch
from safetensors.torch import save_file

from tests.models import byte_tokenizer, tiny_model

_SHAPE = {"hidden_size": 128, "head_dim": 32, "vocab_size": 320}  # vLLM's kernels need such sizes.

CALL = '{"name": "count", "arguments": {"word": "a"}}'
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}"
)
CHAINS = [
    ["?", "<think>", "h", "m", "</think>", "n", "o", "</s>"],
    ["!", "n"],
    ["#", "<tool_call>", CALL, "</tool_call>", "</s>"],
    ["@", "@"],
    ["%", "<|step|>"],
]


def _save(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return model


def llama(folder):
    return _save(tiny_model(**_SHAPE), folder)


def hybrid(folder):
    """Qwen3-Next: a layer of gated delta net, as Qwen3.5 has too, and one of attention."""
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    linear |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    layers = ["linear_attention", "full_attention"]
    shape = _SHAPE | {"head_dim": 128, "initializer_range": 0.08}
    shape |= {
        "num_experts": 2,
        "num_experts_per_tok": 2,
    }  # All, so rounding cannot reroute a token.
    shape |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    return _save(tiny_model("qwen3_next", layer_types=layers, **linear, **shape), folder)


def int8(folder):
    """Weights and activations in 8 bits, in the format of compressed-tensors."""
    model = _save(tiny_model(**_SHAPE, initializer_range=0.08), folder)
    tensors = dict(model.state_dict())
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            scale = weight.abs().amax(1, keepdim=True) / 127
            tensors[name], tensors[f"{name}_scale"] = (weight / scale).round().to(torch.int8), scale
            weight.copy_(tensors[name] * scale)
    save_file(tensors, folder / "model.safetensors")
    bits = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": bits | {"strategy": "channel", "dynamic": False},
        "input_activations": bits | {"strategy": "token", "dynamic": True},
    }
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"all": group},
        "ignore": ["lm_head"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return model


def reciter(folder):
    """It looks at the last token alone, and writes the one that follows it in `CHAINS`."""
    tokenizer = copy.deepcopy(byte_tokenizer(TEMPLATE))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", CALL])
    model = tiny_model(**_SHAPE | {"hidden_size": 320}, num_hidden_layers=1)
    weights = model.state_dict()
    weights["model.embed_tokens.weight"].copy_(torch.eye(320))
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        weights[f"model.layers.0.{name}.weight"].zero_()
    weights["lm_head.weight"] *= 0.1
    for chain in CHAINS:
        for before, after in pairwise(tokenizer.convert_tokens_to_ids(chain)):
            weights["lm_head.weight"][after, before] = 2
    stated = model.generation_config
    stated.max_new_tokens, stated.suppress_tokens = (
        40,
        tokenizer.convert_tokens_to_ids(["<|step|>"]),
    )
    return _save(model, folder, tokenizer)
