"""Tiny models of every family and variant that a `Decoder` describes."""

import torch

from tests.models import tiny_model

_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def longrope(switch):
    factors = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "attention_factor": 1.2}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": switch, **factors}
    return {"original_max_position_embeddings": switch, "rope_parameters": rope}


VARIANTS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "sliding_window": 5}),
    "llama3 rope": ("llama", {"rope_parameters": _LLAMA3 | _STRETCHED}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 1.0}}),
    "gelu": ("llama", {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "ministral": ("ministral", _SLIDING),
    "qwen2": ("qwen2", _SLIDING),
    "qwen2 yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn"} | _STRETCHED}),
    "qwen3": ("qwen3", _SLIDING | {"use_sliding_window": True, "head_dim": 24}),
    "phi3": ("phi3", {"sliding_window": 5, "partial_rotary_factor": 0.75}),
    "phi3 longrope": ("phi3", longrope(switch=512)),
    "granite": ("granite", {"embedding_multiplier": 3.0}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
}


def tiny_decoder(variant, **config):
    """Its norms and biases are random too, since ones and zeros would hide a mistake."""
    architecture, settings = VARIANTS[variant]
    model = tiny_model(architecture, **(settings | config))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:
                weight.add_(torch.randn_like(weight) * 0.3)
    return model
