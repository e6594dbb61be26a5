"""The model under test: a real one, or a large shape with random weights and no download."""

import gc
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from benchmarks.engine.contender import Setup

SHAPES: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "Qwen3-1.7B": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
}


def write_random_model(shape: str, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
    """A whole checkpoint, so that each contender loads it by name as it would a real one."""
    config = AutoConfig.for_model(
        **SHAPES[shape], max_position_embeddings=8192, bos_token_id=1, eos_token_id=2
    )
    torch.manual_seed(0)
    with device:  # A CPU takes minutes to draw billions of numbers.
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.save_pretrained(folder)
    del model
    gc.collect()
    torch.cuda.empty_cache()  # The contenders size their caches from what is free.
    names = ["<unk>", "<s>", "</s>", *(f"w{id_}" for id_ in range(3, config.vocab_size))]
    backend = Tokenizer(WordLevel({name: id_ for id_, name in enumerate(names)}, "<unk>"))
    PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)


def load_model(setup: Setup) -> Any:
    dtype = getattr(torch, setup.dtype)
    model: Any = AutoModelForCausalLM.from_pretrained(setup.model, dtype=dtype)
    return model.to(setup.device)


def plain_words(model: str) -> list[int]:
    """The ids that prompts are drawn from: no special token, and no part of a character."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = tokenizer.batch_decode([[id_] for id_ in range(len(tokenizer))])
    return [id_ for id_, text in enumerate(texts) if text.isascii() and text.strip().isalnum()]
