"""examples/grpo.py on TRL itself: two steps on a tiny random model."""

import runpy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from scaffold.workers.engine.cpu.step import NativeModel

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"


def share_of_odd_tokens(completion_ids, **columns):
    """A random model never gets a sum right, and equal rewards would teach it nothing."""
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def largest_error(model, rollouts):
    """Of the rollouts' log-probabilities, against a plain forward pass."""
    errors = []
    columns = ("prompt_ids", "completion_ids", "logprobs", "env_mask")
    for prompt, ids, logprobs, mask in zip(*map(rollouts.get, columns), strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        wanted = logits.log_softmax(-1)[range(len(ids)), ids]
        errors.append(((wanted - torch.tensor(logprobs)) * torch.tensor(mask)).abs().max())
    return max(errors)


def test_two_steps(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setattr("scaffold.workers.shared.devices._cpu_has_bf16", lambda: False)
    example = runpy.run_path(str(EXAMPLE))
    draw, native_step = example["Rollouts"].draw, NativeModel._logits_of
    policies, rollouts, native_steps = [], [], []

    def counted(self, batch):
        native_steps.append(batch)
        return native_step(self, batch)

    def watched(self, prompts, trainer):
        native_steps.clear()
        rollouts.append(draw(self, prompts, trainer))
        assert len(native_steps) >= max(map(sum, rollouts[-1]["env_mask"])), "left the fast path"
        policies.append(AutoModelForCausalLM.from_pretrained(tiny_folder))
        policies[-1].load_state_dict(trainer.model.state_dict())
        return rollouts[-1]

    monkeypatch.setattr(NativeModel, "_logits_of", counted)
    monkeypatch.setattr(example["Rollouts"], "draw", watched)
    example["train"](tiny_folder, 2, str(tmp_path), share_of_odd_tokens)

    (before, after), (first, second) = policies, rollouts
    assert largest_error(before, first) < 1e-4
    assert largest_error(after, second) < 1e-4
    assert largest_error(before, second) > 1e-3  # So stale weights in the engine would show.
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not saved.lm_head.weight.equal(after.lm_head.weight)

    pairs = zip(first["completion_ids"], first["env_mask"], strict=True)
    masked = {bytes(t for t, own in zip(*pair, strict=True) if not own) for pair in pairs}
    assert masked - {b""} == {example["CUE"].encode()}
    assert len(set(map(tuple, first["completion_ids"]))) == 8
