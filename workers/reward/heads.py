"""The heads of published reward models that transformers has no class for.

Their repositories carry code for transformers 4. These classes have the same weight names, so the
checkpoints load without it.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaModel, LlamaPreTrainedModel, Qwen2Model, Qwen2PreTrainedModel


class Head:
    """What the classes below share. `model` is the decoder under the head."""

    model: Any
    _keys_to_ignore_on_load_unexpected: Any = ("lm_head.weight",)

    def _states(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        output = self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)
        states: Tensor = output.last_hidden_state
        return states


class TwoLayerHead(Head, Qwen2PreTrainedModel):
    """Gives each token the logits of a wrong step and of a right one."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        size = config.hidden_size
        self.model = Qwen2Model(config)
        self.score = nn.Sequential(nn.Linear(size, size), nn.ReLU(), nn.Linear(size, 2))
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: Any) -> Any:
        return self.score(self._states(input_ids, attention_mask))


class ValueHead(Head, Qwen2PreTrainedModel):
    """Gives each token one logit."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = Qwen2Model(config)
        self.v_head = nn.ModuleDict({"summary": nn.Linear(config.hidden_size, 1)})
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: Any) -> Any:
        return self.v_head["summary"](self._states(input_ids, attention_mask))


class GatedHead(Head, LlamaPreTrainedModel):
    """Rates the response on many objectives, and weighs them by what the prompt asks for."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        objectives = getattr(config, "num_objectives", 19)
        self.model = LlamaModel(config)
        self.regression_layer = nn.Linear(config.hidden_size, objectives, bias=False)
        self.reward_transform_matrix = nn.Parameter(torch.empty(objectives, objectives))
        self.gating = _Gate(config, objectives)
        self.post_init()  # type: ignore[no-untyped-call]

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, prompt_ends: list[int], **_: Any
    ) -> Any:
        states = self._states(input_ids, attention_mask)
        rows, ends = list(range(len(states))), (attention_mask.sum(1) - 1).tolist()
        ratings = self.regression_layer(states[rows, ends])
        ratings = ratings @ self.reward_transform_matrix.to(ratings.device)
        weights = self.gating(states[rows, prompt_ends]).to(ratings.device)
        return (weights * ratings).sum(-1)


class _Gate(nn.Module):
    def __init__(self, config: Any, objectives: int) -> None:
        super().__init__()
        hidden = [getattr(config, "gating_hidden_dim", 1024)] * getattr(
            config, "gating_n_hidden", 3
        )
        sizes = pairwise([config.hidden_size, *hidden, objectives])
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in sizes)
        self.logit_scale = nn.Parameter(torch.empty(1))
        self.temperature = getattr(config, "gating_temperature", 10)

    def forward(self, state: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            state = layer(state).relu()
        weights: Tensor = (last(state) / self.temperature).softmax(-1)
        return weights * self.logit_scale
