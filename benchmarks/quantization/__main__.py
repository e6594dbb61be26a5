"""How far int8 weights move a model's predictions of real text from those of fp32.

python -m benchmarks.quantization LICENSE README.md
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from scaffold import ScaffoldingLlm, ScoreTask, run
from scaffold.workers import LocalWorker
from scaffold.workers.engine.sampling.sampler import Sampler

_LENGTH = 256


def engine_logprobs(model: str, texts: list[list[int]], **options: Any) -> Tensor:
    """Whole distributions, taken where the engine hands its logits to the sampler."""
    rows, draw = [], Sampler.draw

    def noted(sampler: Sampler, logits: Tensor) -> Any:
        rows.append(logits.float().log_softmax(1))
        return draw(sampler, logits)

    def score(ids: list[int]) -> Any:
        return run(ScoreTask(prompt=ids[:1], continuation=ids[1:]))

    with (
        LocalWorker(model, device="cpu", **options) as worker,
        ScaffoldingLlm(score, worker) as llm,
    ):
        Sampler.draw = noted  # type: ignore[assignment, method-assign]
        try:
            for ids in texts:
                llm.generate(ids)
        finally:
            Sampler.draw = draw  # type: ignore[method-assign]
    return torch.cat(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="Text, of which each start is used.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1024, help="From each file.")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    texts = []
    for file in arguments.files:
        ids = tokenizer.encode(file.read_text(), verbose=False)[: arguments.tokens]
        texts += [ids[start : start + _LENGTH] for start in range(0, len(ids) - 1, _LENGTH)]
    with torch.no_grad():
        model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        exact = torch.cat([model(torch.tensor([ids])).logits[0, :-1] for ids in texts])
        exact = exact.log_softmax(1)
    del model

    print(f"Against transformers in fp32, on {len(exact):,} tokens:\n")
    print("| dtype | quantization | KL divergence | Same top token |\n|---|---|---|---|")
    for dtype, quantization in [(d, q) for q in (None, "int8") for d in ("float32", "bfloat16")]:
        got = engine_logprobs(arguments.model, texts, dtype=dtype, quantization=quantization)
        divergence = (exact.exp() * (exact - got)).sum(1).mean()
        same = (exact.argmax(1) == got.argmax(1)).float().mean()
        print(f"| {dtype} | {quantization} | {divergence:.4f} | {same:.1%} |", flush=True)


if __name__ == "__main__":
    main()
