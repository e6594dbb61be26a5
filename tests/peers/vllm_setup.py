"""How the tests start vLLM: in the Python that `VLLM_PYTHON` names, small, and on loopback."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SMALL = {"enforce_eager": True, "max_num_seqs": 16, "max_num_batched_tokens": 512}


def vllm_python():
    if not (python := os.environ.get("VLLM_PYTHON")):
        pytest.skip("VLLM_PYTHON does not name a Python that has vLLM.")
    return Path(python).absolute()


def environment():
    openmp = vllm_python().parents[1] / "lib/libiomp5.so"  # Only a CPU build for x86 has it.
    return {
        # Without these, vLLM looks outside the machine.
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        # Only a CPU build reads these.
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": "0",  # On a busy machine, two threads wait for each other.
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        **({"LD_PRELOAD": str(openmp)} if openmp.exists() else {}),
        "PYTHONPATH": str(ROOT),
    }


def plain_logprobs(model, prompt, continuation):
    """Each next token's log-probabilities over the vocabulary, from one pass of transformers."""
    import torch

    with torch.no_grad():
        logits = model(torch.tensor([prompt + continuation])).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(-1)


def expect_as_transformers(model, prompt, tokens, tolerance=2e-3):
    """`tokens` follow the ids of `prompt`. Their alternatives are checked too."""
    rows = plain_logprobs(model, prompt, [token.id for token in tokens])
    for token, row in zip(tokens, rows, strict=True):
        assert token.logprob == pytest.approx(row[token.id].item(), abs=tolerance)
        best = row.topk(len(token.top_logprobs)).values.tolist()
        assert [top.logprob for top in token.top_logprobs] == pytest.approx(best, abs=tolerance)
