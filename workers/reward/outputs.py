"""Which of a model's outputs is the score, and what its columns mean."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.results import Scale
from scaffold.workers.shared.labels import is_placeholder, leaning

_OWN_WAY = "Score with it in a FunctionWorker, whose function picks the number."


def tensors_of(output: Any) -> dict[str, Tensor]:
    """The tensors that a forward pass returned, by name and in order."""
    if isinstance(output, Tensor):
        output = [output]
    if isinstance(output, list | tuple):
        output = {f"output {index}": value for index, value in enumerate(output)}
    fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    return {name: value for name, value in fields.items() if isinstance(value, Tensor)}


def score_name(tensors: Mapping[str, Tensor], *, by_step: bool) -> str:
    """A model with many objectives may return those as its `logits`, beside a `score`."""
    named = [name for name in ("logits", "score") if name in tensors]
    single = [name for name in named if tensors[name].shape[1:] in ((), (1,)) and not by_step]
    if choices := single or named or list(tensors) * (len(tensors) == 1):
        return choices[0]
    raise ConfigError(
        f"The reward model returns {', '.join(tensors) or 'no tensor'}, and nothing that is named "
        f"logits or score. {_OWN_WAY}"
    )


def check_columns(count: int, config: Any) -> None:
    """Several numbers make a score only if they are the labels that the config lists."""
    if count not in (1, len(config.id2label)):
        raise ConfigError(
            f"The reward model gives {count} numbers where its config has {len(config.id2label)} "
            f"label(s), so none of them is clearly the score. A language model needs "
            f"verdict_tokens. Any other model needs code of your own. {_OWN_WAY}"
        )


def read(logits: Tensor, column: int, problem: str | None, by_step: bool) -> tuple[Tensor, Scale]:
    """A score for each row. `problem` says how a classifier's several outputs were trained."""
    logits = logits.float()
    if logits.shape[1] == 1:
        column, problem = 0, "regression"
    if problem is None:
        return torch.softmax(logits, -1)[:, column], "probability"
    if problem == "regression" and not by_step:
        return logits[:, column], "logit"
    return logits[:, column].sigmoid(), "probability"


def problem_of(config: Any) -> str | None:
    """How a classifier's outputs were trained, unless it was as a choice of one label."""
    problem: str | None = getattr(config, "problem_type", None)
    is_choice = problem == "single_label_classification" or len(config.id2label) == 1
    return None if is_choice else problem


def label_index(config: Any, label: str | int | None) -> int:
    names: dict[int, str] = config.id2label
    if label is None and len(names) <= 2:
        if len(names) == 1 or all(map(is_placeholder, names.values())):
            return len(names) - 1
        if lean := leaning(names[1]) - leaning(names[0]):
            return int(lean > 0)
    for index, name in names.items():
        if label in (index, name):
            return index
    known = ", ".join(map(repr, names.values()))
    if label is None:
        raise ConfigError(
            f"The names of this model's labels do not show the good one. Pass label=, one of "
            f"{known}. On the command line that is --reward-option label=NAME."
        )
    raise ConfigError(f"label must name the good class, one of {known}; not {label!r}.")
