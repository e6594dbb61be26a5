"""Train a model with TRL's GRPO, on rollouts that a controller draws from the local engine.

It needs `pip install trl`. docs/training.md explains each part.

    python examples/grpo.py --steps 20 --output tuned
"""

import argparse
import random
from typing import Any

import torch
from datasets import Dataset
from huggingface_hub import constants
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from scaffold import Generation, GenerationTask, ScaffoldingLlm, Steps
from scaffold.controllers import extract_answer
from scaffold.workers import LocalWorker

constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report each trainer to the hub.

# GRPO takes each rollout for a draw from the policy, so the model's own settings must not apply.
PLAIN_SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
CUE = "\nThe answer is"


def think_then_answer(prompt: Any, *, tokens: int = 48) -> Steps[list[Generation]]:
    """Let the model work for a while. If it has not finished by then, ask for its answer."""
    work = yield GenerationTask(prompt=prompt, max_tokens=tokens, logprobs=0)
    if work.finish_reason != "length":
        return [work]
    # Ids, because text that is tokenised again may not give the tokens that the model drew.
    so_far = work.prompt_token_ids + work.token_ids
    answer = yield GenerationTask(prompt=so_far, prefix=CUE, max_tokens=8, logprobs=0)
    return [work, answer]


def as_rollout(turns: list[Generation]) -> dict[str, list[Any]]:
    """One sequence in TRL's form. `env_mask` keeps the controller's own tokens out of the loss."""
    prompt = turns[0].prompt_token_ids
    ids, logprobs, mask = [], [], []
    for turn in turns:
        inserted = turn.prompt_token_ids[len(prompt) + len(ids) :]
        ids += inserted + turn.token_ids
        logprobs += [0.0] * len(inserted) + [token.logprob for token in turn.logprobs]
        mask += [0] * len(inserted) + [1] * len(turn.token_ids)
    return {"prompt_ids": prompt, "completion_ids": ids, "logprobs": logprobs, "env_mask": mask}


class Rollouts(TrainerCallback):
    """Draws the trainer's rollouts, and gives the engine the new weights after each step."""

    def __init__(self, llm: ScaffoldingLlm, worker: LocalWorker) -> None:
        self.llm, self.worker = llm, worker

    def draw(self, prompts: list[Any], trainer: GRPOTrainer) -> dict[str, list[Any]]:
        # TRL has already repeated each prompt `num_generations` times.
        rollouts = [as_rollout(result.output) for result in self.llm.generate(prompts)]
        return {name: [rollout[name] for rollout in rollouts] for name in rollouts[0]}

    def on_step_end(self, *args: Any, model: Any, **kwargs: Any) -> None:
        self.worker.update_weights(model.state_dict())


def sums(count: int) -> Dataset:
    numbers = random.Random(0)
    pairs = [(numbers.randrange(10, 100), numbers.randrange(10, 100)) for _ in range(count)]
    return Dataset.from_list(
        [
            {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "total": str(a + b)}
            for a, b in pairs
        ]
    )


def is_right(completions: list[Any], total: list[str], **columns: Any) -> list[float]:
    answers = [extract_answer(completion[-1]["content"]) for completion in completions]
    return [float(answer == wanted) for answer, wanted in zip(answers, total, strict=True)]


def train(model: str, steps: int, output: str, reward: Any = is_right) -> GRPOTrainer:
    config = GRPOConfig(
        output_dir=output,
        max_steps=steps,
        num_generations=4,
        per_device_train_batch_size=8,
        learning_rate=1e-5,
        logging_steps=1,
        bf16=torch.cuda.is_available(),
        report_to="none",
        save_strategy="no",
    )
    # By its name, so that the engine has a copy of its own, which the trainer cannot patch.
    with (
        LocalWorker(model, defaults=PLAIN_SAMPLING, kv_cache_tokens=8192) as worker,
        ScaffoldingLlm(think_then_answer, worker, seed=0) as llm,
    ):
        rollouts = Rollouts(llm, worker)
        trainer = GRPOTrainer(
            model,
            reward_funcs=reward,
            args=config,
            train_dataset=sums(1000),
            rollout_func=rollouts.draw,
            callbacks=[rollouts],
        )
        trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Teach a model to add, with GRPO.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", default="tuned", help="The folder for the trained model.")
    train(**vars(parser.parse_args()))
