"""Loads a reward model's checkpoint whole, or not at all."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file

from scaffold.workers.reward.encoder import Format
from scaffold.workers.reward.published import recognise
from scaffold.workers.shared.pretrained import whereabouts

_BY_TOKEN, _BY_TEXT = "ForTokenClassification", "ForSequenceClassification"
_KEEP_THE_NAME = "If it is a copy of a published model, give its folder that model's name."
_WEIGHT_FILES = (
    *("model.safetensors.index.json", "model.safetensors"),
    *("pytorch_model.bin.index.json", "pytorch_model.bin"),
)


@dataclass(frozen=True)
class TrainedHead:
    """An auto class that refuses a checkpoint whose head would be made up, or read in part.

    It raises `ValueError`, which `load` reports with the model's name.
    """

    given: Format

    def from_pretrained(self, name: str, **options: Any) -> Any:
        config, _ = transformers.PreTrainedConfig.get_config_dict(name, **whereabouts(options))
        weights = partial(_weight_names, name, whereabouts(options))
        if family := recognise(name, config.get("architectures"), weights):
            loader, options = family.loader, options | {"trust_remote_code": None}
        else:
            loader = self._auto_class(config, options["trust_remote_code"])
        model, report = loader.from_pretrained(name, output_loading_info=True, **options)
        missing, unused = sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
        if missing and family:
            raise ValueError(f"Its checkpoint lacks {missing[0]}. Download it again.")
        has_code = config.get("auto_map") and not (family or options["trust_remote_code"])
        if missing:
            advice = "Its own code needs trust_remote_code=True." if has_code else _KEEP_THE_NAME
            raise ValueError(
                f"It is no reward model of the kind that {loader.__name__} loads: it lacks "
                f"{missing[0]}. {advice}"
            )
        if has_code and (unused := [key for key in unused if not key.startswith("lm_head.")]):
            raise ValueError(
                f"Only its own code uses its weight {unused[0]}. Pass trust_remote_code=True."
            )
        return model

    def _auto_class(self, config: Mapping[str, Any], trusts_code: bool) -> Any:
        if self.given.verdict_tokens:
            return transformers.AutoModelForCausalLM
        kind, other = (_BY_TOKEN, _BY_TEXT) if self.given.by_step else (_BY_TEXT, _BY_TOKEN)
        # The two kinds of head have the same weight names, so either would load as the other.
        for stated in config.get("architectures") or ():
            if stated.endswith(other):
                need = "takes no" if self.given.by_step else "needs"
                raise ValueError(f"It is a {stated}, which {need} step_separator.")
        custom = config.get("auto_map", {}) if trusts_code else {}
        if f"AutoModel{kind}" not in custom and "AutoModel" in custom:
            return transformers.AutoModel
        return getattr(transformers, f"AutoModel{kind}")


def _weight_names(name: str, place: Mapping[str, Any]) -> Collection[str]:
    """Files that are all missing or out of reach are left for `from_pretrained` to report."""
    for file in _WEIGHT_FILES:
        try:
            path = str(cached_file(name, file, **place))
        except OSError:
            continue
        if file.endswith(".json"):
            return list(json.loads(Path(path).read_bytes())["weight_map"])
        return list(load_state_dict(path, map_location="meta"))
    return ()
