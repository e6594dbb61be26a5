"""Reward models in this process: one score for a response, or one for each of its steps."""

import contextlib
import inspect
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers

from scaffold.core.base.errors import ConfigError, WorkerError, check_count
from scaffold.core.contracts.results import Reward, Scale, Usage
from scaffold.workers.engine.transport.room import cards_wanted, making_room
from scaffold.workers.function import FunctionWorker
from scaffold.workers.reward.encoder import Encoder, Text, check_format
from scaffold.workers.shared.devices import is_out_of_memory
from scaffold.workers.shared.labels import is_placeholder, leaning
from scaffold.workers.shared.pretrained import Loaded, load
from scaffold.workers.shared.weight_watch import WeightWatch

_BATCH_TOKENS = 16_384  # Padding included. One longer text still runs, alone.


class LocalRewardWorker(FunctionWorker):
    """Scores `RewardTask`s in batches. A task that is cancelled before its batch never runs.

    A classifier with one output gives that logit, and one with more the probability of `label`.
    A step model gives a probability for each step, and the last of them as the score.

    Args:
        label: The name or index of the good class. Of two, the default is the one whose name
            shows it to be good, or else LABEL_1.
        step_separator: Makes this a step model. It follows each step, whose score is read there.
        verdict_tokens: The good and the bad token, if the step model is a language model.
        template: The model's input, with `{prompt}` and `{response}`. By default that is the
            chat template, or else the pair of texts.
        max_length: The most tokens of an input. By default, the model's own limit.
        truncate: The side from which to cut a longer input. By default its task fails.
    """

    _stops_unstarted = True

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        model_kwargs: Mapping[str, Any] | None = None,
        label: str | int | None = None,
        step_separator: str | None = None,
        verdict_tokens: tuple[str, str] | None = None,
        template: str | None = None,
        max_length: int | None = None,
        truncate: Literal["left", "right"] | None = None,
        max_batch_size: int = 16,
    ) -> None:
        check_count("max_batch_size", max_batch_size)
        check_count("max_length", max_length, optional=True)
        check_format(step_separator, verdict_tokens, template, truncate)
        super().__init__(self._score_tasks, batch_size=max_batch_size)
        held: list[Loaded] = []
        with making_room(cards_wanted(model, device, model_kwargs), undo=held.clear):
            held.append(
                load(
                    model,
                    auto_class=_TrainedHead(bool(step_separator), bool(verdict_tokens)),
                    tokenizer=tokenizer,
                    device=device,
                    dtype=dtype,
                    revision=revision,
                    trust_remote_code=trust_remote_code,
                    model_kwargs=model_kwargs,
                )
            )
        [loaded] = held
        self._model = loaded.model
        base = getattr(loaded.model, "get_base_model", lambda: loaded.model)()  # Under an adapter.
        self._accepts = inspect.signature(type(base).forward).parameters
        self._separator = step_separator
        positions = getattr(loaded.model.config, "max_position_embeddings", None)
        limits = (max_length, positions, loaded.tokenizer.model_max_length, 1 << 30)
        longest = min(limit for limit in limits if limit)
        self._encoder = Encoder(loaded.tokenizer, step_separator, template, longest, truncate)
        self._columns = [self._encoder.token_id(token) for token in verdict_tokens or ()]
        self._label = 0 if verdict_tokens else _label_index(loaded.model.config, label)
        self._reward_scale = _expected_scale(loaded.model, step_separator)
        reading = (self._label, self._columns, step_separator, template, longest, truncate)
        self._reading = ascii(reading)
        self._digest = loaded.fingerprint()
        self._watch = WeightWatch(loaded) if loaded.model is model else None

    @property
    def fingerprint(self) -> str:
        if self._watch is not None:  # Its owner may have trained the model.
            self._digest = self._watch.fingerprint(by_values=not (self._queue or self._jobs))
        return f"{self._digest}-{self._reading}"

    def _review(self, task: Any, result: Any) -> Any:
        """Journals of the first release hold rewards without their scale."""
        if isinstance(result, Reward) and result.scale is None:
            return result.model_copy(update={"scale": self._reward_scale})
        return result

    async def stop(self) -> None:
        self._model = self._watch = None

    def _score_tasks(self, tasks: list[Any]) -> list[Reward | Exception]:
        results: dict[int, Reward | Exception] = {}
        texts: dict[int, Text] = {}
        for index, task in enumerate(tasks):
            try:
                texts[index] = self._encoder.encode(task)
            except Exception as error:
                results[index] = error
        longest_first = sorted(texts, key=lambda index: -len(texts[index]))
        while longest_first:
            size = _BATCH_TOKENS // len(texts[longest_first[0]]) or 1
            batch, longest_first = longest_first[:size], longest_first[size:]
            results.update(zip(batch, self._score([texts[i] for i in batch]), strict=True))
        torch.cuda.empty_cache()  # An engine in another process may need the memory.
        return [results[index] for index in range(len(tasks))]

    def _score(self, texts: list[Text]) -> list[Reward | Exception]:
        try:
            logits = self._forward(texts)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            logits = None  # Retried outside, once the traceback has let go of the tensors.
        if logits is not None:
            return [self._read(text, row) for text, row in zip(texts, logits, strict=True)]
        if half := len(texts) // 2:
            return self._score(texts[:half]) + self._score(texts[half:])
        return [WorkerError(f"Out of memory on {len(texts[0])} tokens. Set a lower max_length.")]

    def _forward(self, texts: list[Text]) -> list[torch.Tensor]:
        """For each text, a row of logits for each step, or one row for the whole."""
        model, width = self._model, max(map(len, texts))
        if model is None:
            raise WorkerError("This LocalRewardWorker was shut down. Make a new one.")
        with _for_scoring(model, texts) as pad, torch.inference_mode():
            inputs = {}
            for name in texts[0].inputs:
                filler = [pad if name == "input_ids" else 0]
                rows = [text.inputs[name] + filler * (width - len(text)) for text in texts]
                inputs[name] = torch.tensor(rows, device=model.device)
            savings: dict[str, Any] = {"use_cache": False} if "use_cache" in self._accepts else {}
            kept = list(range(width))
            if self._columns and "logits_to_keep" in self._accepts:  # Each is a whole vocabulary.
                kept = sorted({end for text in texts for end in text.step_ends})
                savings["logits_to_keep"] = torch.tensor(kept)
            logits = model(**inputs, **savings)[0]
        if logits.ndim != (3 if self._separator else 2):
            raise ConfigError(
                f"{type(model).__name__} does not fit these settings. A model that scores tokens "
                "needs step_separator, and one that scores whole texts takes none."
            )
        if not self._separator:
            return list(logits[:, None])
        return [
            rows[[bisect_left(kept, end) for end in text.step_ends]]
            for text, rows in zip(texts, logits, strict=True)
        ]

    def _read(self, text: Text, logits: torch.Tensor) -> Reward:
        usage = Usage(prompt_tokens=len(text), calls=1)
        logits = (logits[:, self._columns] if self._columns else logits).float()
        if logits.shape[1] > 1:
            scores = logits.softmax(-1)[:, self._label].tolist()
        else:
            scores = (logits.sigmoid() if self._separator else logits)[:, 0].tolist()
        steps = scores if self._separator else None
        scale: Scale = "logit" if logits.shape[1] == 1 and not self._separator else "probability"
        return Reward(score=scores[-1], step_scores=steps, usage=usage, scale=scale)


@dataclass(frozen=True)
class _TrainedHead:
    """An auto class that refuses a checkpoint whose head transformers would fill at random."""

    steps: bool
    verdicts: bool

    def from_pretrained(self, name: str, **options: Any) -> Any:
        kind = (
            "AutoModelForTokenClassification"
            if self.steps
            else "AutoModelForSequenceClassification"
        )
        if self.verdicts:
            kind = "AutoModelForCausalLM"
        elif options["trust_remote_code"]:
            config = transformers.AutoConfig.from_pretrained(name, **options)
            custom = getattr(config, "auto_map", {})
            if kind not in custom and "AutoModel" in custom:  # Qwen's step models, for one.
                kind = "AutoModel"
        auto_class = getattr(transformers, kind)
        model, report = auto_class.from_pretrained(name, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise ValueError(  # `load` reports it, with the model's name.
                f"It is no reward model of the kind that {kind} loads: it lacks {missing[0]}."
            )
        return model


def _expected_scale(model: Any, step_separator: str | None) -> Scale | None:
    """The scale of the model's rewards, for a journal that stored them without one."""
    if step_separator:
        return "probability"
    if not type(model).__module__.startswith("transformers."):
        return None  # A custom head may have fewer outputs than its config has labels.
    return "logit" if len(model.config.id2label) == 1 else "probability"


def _label_index(config: Any, label: str | int | None) -> int:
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


@contextlib.contextmanager
def _for_scoring(model: Any, texts: list[Text]) -> Iterator[int]:
    """Give the id to pad with, and afterwards leave the model as it was.

    A decoder's classifier reads the last token that is not padding, and fails on a batch if its
    config names no such token. An id that the batch lacks leaves each text its own last token.
    """
    config = model.config.get_text_config()
    own = getattr(config, "pad_token_id", None)
    training = [module for module in model.modules() if module.training]
    if own is None:
        used = {token for text in texts for token in text.inputs["input_ids"]}
        config.pad_token_id = min(set(range(len(used) + 1)) - used)
    model.eval()
    try:
        yield config.pad_token_id
    finally:
        config.pad_token_id = own
        for module in training:  # Not `train()`, which would wake parts that were frozen.
            module.training = True
