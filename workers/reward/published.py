"""The published reward models that need more than a classifier's defaults, and how to know them."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from scaffold.workers.reward.encoder import Format
from scaffold.workers.reward.heads import GatedHead, TwoLayerHead, ValueHead


@dataclass(frozen=True, kw_only=True)
class Published:
    """One family of models.

    Attributes:
        names: A pattern for its repositories' names, without their owner.
        architectures: Values in a config that, beside `weight`, no other model has.
        weight: One weight of its head.
        loader: The class that loads it.
    """

    names: str
    architectures: tuple[str, ...] = ()
    weight: str
    loader: Any
    format: Format


PUBLISHED = (
    Published(
        names="math-shepherd-mistral-7b-prm",
        weight="lm_head.weight",
        loader=AutoModelForCausalLM,
        format=Format(
            step_separator=" ки\n", verdict_tokens=("+", "-"), template="{prompt} {response}"
        ),
    ),
    Published(
        names=r"Llama3\.1-8B-PRM-(Deepseek|Mistral)-Data",
        weight="lm_head.weight",
        loader=AutoModelForCausalLM,
        format=Format(layout="turns", verdict_tokens=("+", "-")),
    ),
    Published(
        names=r"Qwen2\.5-Math-(PRM-\d+B|7B-PRM800K)",
        architectures=("Qwen2ForProcessRewardModel",),
        weight="score.0.weight",
        loader=TwoLayerHead,
        format=Format(
            step_separator="<extra_0>",
            system=r"Please reason step by step, and put your final answer within \boxed{}.",
        ),
    ),
    Published(
        names=r"Skywork-o1-Open-PRM-Qwen-2\.5-[\d.]+B",
        # Not Qwen2ForCausalLM: TRL gives any policy a value head with the same names.
        architectures=("Qwen2ForPrmModel", "Qwen2ForRewardModel"),
        weight="v_head.summary.weight",
        loader=ValueHead,
        format=Format(layout="lines"),
    ),
    Published(
        names=r"ArmoRM-Llama3-8B-v0\.1",
        architectures=("LlamaForRewardModelWithGating",),
        # QRM states the same architecture, but its gate has no weights at this place.
        weight="gating.layers.1.weight",
        loader=GatedHead,
        format=Format(prompt_end="<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"),
    ),
)


def recognise(
    name: str, architectures: Collection[str] | None, weights: Callable[[], Collection[str]]
) -> Published | None:
    """`name` is a hub name or a folder. `weights` lists the weights' names, which may be slow."""
    path = Path(os.path.abspath(name))
    is_cached = path.parent.name == "snapshots"  # As in models--OWNER--NAME/snapshots/COMMIT.
    repository = path.parent.parent.name.rpartition("--")[2] if is_cached else path.name
    for family in PUBLISHED:
        is_named = re.fullmatch(family.names, repository, re.IGNORECASE)
        is_stated = any(each in family.architectures for each in architectures or ())
        if (is_named or is_stated) and family.weight in weights():
            return family
    return None
