"""The commands with which the first release wrote fixtures/models-1, and the models they ran on."""

from tests.models import byte_tokenizer, tiny_model

LOCAL = "-m tiny --device cpu --dtype float32 --max-tokens 6 --seed 1"
REMOTE = "-m model --base-url {url} --max-tokens 16 --seed 1"

COMMANDS = {
    "remote-vote.jsonl": f"run {REMOTE} --method vote -n 5",
    "remote-sample.csv": f"run {REMOTE}",
    "remote-eval": f"eval {REMOTE} --method sample,vote -n 3",
    "local-vote.json": f"run {LOCAL} --method vote -n 3",
    "local-best.jsonl": f"run {LOCAL} --method best-of-n -n 2 --reward-model rater",
    "local-beam.jsonl": f"run {LOCAL} --method beam -n 2 --reward-model rater",
    "steps.jsonl": "run -m mine.py:steps --method beam -n 2 --reward-model rater --seed 1"
    " --device cpu --dtype float32",
    "named.tsv": "run -m mine.py:named --method vote -n 3 --seed 1 --token-budget 9",
    "own.jsonl": "run -m mine.py:Own --method best-of-n -n 2 --seed 1"
    " --reward-model mine.py:brevity",
}
UNNAMED = "run -m mine.py:unnamed --seed 1"


def arguments(command, output, url=""):
    name, *flags = command.format(url=url).split()
    return [name, "in.jsonl", "-o", output, *flags]


def holds(now, then):
    """Whether JSON data has all that it had. Objects may have gained fields."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def save_models(folder):
    """Their weights come from whole numbers, so they are the same on every machine."""
    import torch
    from transformers import AutoModelForSequenceClassification

    rater = AutoModelForSequenceClassification.from_config(tiny_model(num_labels=1).config)
    for name, model in {"tiny": tiny_model(), "rater": rater}.items():
        for number, (_, weight) in enumerate(sorted(model.state_dict().items())):
            steps = (torch.arange(weight.numel()) + 977 * number) ** 2 % 8191 % 255 - 127
            weight.copy_(steps.reshape(weight.shape) / 256 if weight.ndim > 1 else 1.0)
        model.save_pretrained(folder / name)
        byte_tokenizer().save_pretrained(folder / name)
