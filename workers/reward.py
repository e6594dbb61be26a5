"""Reward models in this process: one score for a response, or one for each of its steps."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import torch
import transformers

from scaffold.core.errors import ConfigError, WorkerError, check_count
from scaffold.core.results import Reward, Usage
from scaffold.core.tasks import GenerationTask, RewardTask
from scaffold.workers.function import FunctionWorker
from scaffold.workers.pretrained import load

_BATCH_TOKENS = 16_384  # Padding included. One longer text still runs, alone.


@dataclass(frozen=True)
class _Text:
    inputs: dict[str, list[int]]
    step_ends: list[int]

    def __len__(self) -> int:
        return len(self.inputs["input_ids"])


class LocalRewardWorker(FunctionWorker):
    """Scores `RewardTask`s in batches. A task that is cancelled before its batch never runs.

    A classifier with one output gives that logit, and one with more the probability of `label`.
    A step model gives a probability for each step, and the last of them as the score.

    Args:
        label: The name or index of the good class. Of two, it is the second by default.
        step_separator: Makes this a step model. It follows each step, whose score is read there.
        verdict_tokens: The good and the bad token, if the step model is a language model.
        template: The model's input, with `{prompt}` and `{response}`. By default that is the
            chat template, or else the pair of texts.
        max_length: The most tokens of an input. By default, the model's own limit.
        truncate: The side from which to cut a longer input. By default its task fails.
    """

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
        _check_format(step_separator, verdict_tokens, template, truncate)
        super().__init__(self._score_tasks, batch_size=max_batch_size)
        loaded = load(
            model,
            auto_class=_TrainedHead(bool(step_separator), bool(verdict_tokens)),
            tokenizer=tokenizer,
            device=device,
            dtype=dtype,
            revision=revision,
            trust_remote_code=trust_remote_code,
            model_kwargs=model_kwargs,
        )
        self._model = loaded.model
        self._tokenizer = copy.deepcopy(loaded.tokenizer)  # Cutting changes a tokenizer's state.
        self._tokenizer.truncation_side = truncate or "right"
        self._separator = step_separator
        self._template = template
        self._truncate = truncate
        positions = getattr(loaded.model.config, "max_position_embeddings", None)
        limits = (max_length, positions, self._tokenizer.model_max_length, 1 << 30)
        self._max_length = min(limit for limit in limits if limit)
        self._columns = [self._token_id(token) for token in verdict_tokens or ()]
        self._label = 0 if verdict_tokens else _label_index(loaded.model.config, label)
        reading = (self._label, self._columns, step_separator, template, self._max_length, truncate)
        self._fingerprint = f"{loaded.fingerprint()}-{reading!a}"

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def _score_tasks(self, tasks: list[Any]) -> list[Reward | Exception]:
        results: dict[int, Reward | Exception] = {}
        texts: dict[int, _Text] = {}
        for index, task in enumerate(tasks):
            try:
                texts[index] = self._encode(task)
            except Exception as error:
                results[index] = error
        longest_first = sorted(texts, key=lambda index: -len(texts[index]))
        while longest_first:
            size = _BATCH_TOKENS // len(texts[longest_first[0]]) or 1
            batch, longest_first = longest_first[:size], longest_first[size:]
            results.update(zip(batch, self._score([texts[i] for i in batch]), strict=True))
        return [results[index] for index in range(len(tasks))]

    def _score(self, texts: list[_Text]) -> list[Reward | Exception]:
        try:
            logits = self._forward(texts)
        except torch.OutOfMemoryError:
            logits = None  # Retried outside, once the traceback has let go of the tensors.
        if logits is not None:
            return [self._read(text, row) for text, row in zip(texts, logits, strict=True)]
        if half := len(texts) // 2:
            return self._score(texts[:half]) + self._score(texts[half:])
        return [WorkerError(f"Out of memory on {len(texts[0])} tokens. Set a lower max_length.")]

    def _forward(self, texts: list[_Text]) -> torch.Tensor:
        model, width = self._model, max(map(len, texts))
        with _for_scoring(model, texts) as pad, torch.inference_mode():
            inputs = {}
            for name in texts[0].inputs:
                filler = [pad if name == "input_ids" else 0]
                rows = [text.inputs[name] + filler * (width - len(text)) for text in texts]
                inputs[name] = torch.tensor(rows, device=model.device)
            logits: torch.Tensor = model(**inputs)[0]
        if logits.ndim != (3 if self._separator else 2):
            raise ConfigError(
                f"{type(model).__name__} does not fit these settings. A model that scores tokens "
                "needs step_separator, and one that scores whole texts takes none."
            )
        return logits

    def _read(self, text: _Text, logits: torch.Tensor) -> Reward:
        usage = Usage(prompt_tokens=len(text), calls=1)
        logits = logits[text.step_ends] if self._separator else logits[None]
        logits = (logits[:, self._columns] if self._columns else logits).float()
        if logits.shape[1] > 1:
            scores = logits.softmax(-1)[:, self._label].tolist()
        else:
            scores = (logits.sigmoid() if self._separator else logits)[:, 0].tolist()
        return Reward(
            score=scores[-1], step_scores=scores if self._separator else None, usage=usage
        )

    def _encode(self, task: Any) -> _Text:
        """Its errors are the task's own, so a pool does not take them for a broken replica."""
        if not isinstance(task, RewardTask):
            raise ConfigError(f"LocalRewardWorker runs RewardTask only, not {type(task).__name__}.")
        response, ends = task.response, list[int]()
        if self._separator:
            response, ends = _mark_steps(task, self._separator)
        parts, templated = self._render(task, response)
        encoding = self._tokenizer(
            *parts,
            add_special_tokens=not templated,
            return_attention_mask=True,
            truncation=bool(self._truncate),
            max_length=self._max_length if self._truncate else None,
            verbose=False,
        )
        if not 0 < (length := len(encoding["input_ids"])) <= self._max_length:
            raise ConfigError(
                f"The prompt and response have {length} tokens, and the reward model takes 1 to "
                f"{self._max_length}. To cut long ones, pass truncate='left' or 'right'."
            )
        if ends:
            if (start := parts[0].rfind(response[: ends[-1] + 1])) < 0:
                raise ConfigError("The chat template alters the steps. Pass a template instead.")
            places = (encoding.char_to_token(start + end) for end in ends)
            if not (ends := [place for place in places if place is not None]):
                raise ConfigError("No step_separator is left among the reward model's tokens.")
        return _Text(dict(encoding), ends)

    def _render(self, task: RewardTask, response: str) -> tuple[list[str], bool]:
        """One text or a pair, and whether it holds its special tokens already."""
        chat = GenerationTask(prompt=task.prompt).messages
        if self._template is None and self._tokenizer.chat_template:
            chat.append({"role": "assistant", "content": response})
            return [self._tokenizer.apply_chat_template(chat, tokenize=False)], True
        prompt = "\n".join(message.get("content") or "" for message in chat)
        if self._template is None and self._tokenizer.sep_token and not self._separator:
            return [prompt, response or " "], False  # An empty one would not count as a pair.
        template = self._template or "{prompt}\n{response}"
        return [template.format(prompt=prompt, response=response)], False

    def _token_id(self, token: str) -> int:
        ids: list[int] = self._tokenizer.encode(token, add_special_tokens=False)
        if len(ids) != 1:
            raise ConfigError(f"The verdict {token!r} is {len(ids)} tokens, and must be one.")
        return ids[0]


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


def _check_format(separator: Any, verdicts: Any, template: Any, truncate: Any) -> None:
    if separator is not None and not (isinstance(separator, str) and separator):
        raise ConfigError(f"step_separator must be text that is not empty, not {separator!r}.")
    if verdicts is not None and not (separator and len(verdicts) == 2):
        raise ConfigError("verdict_tokens is a pair such as ('+', '-'), and needs step_separator.")
    if truncate not in (None, "left", "right"):
        raise ConfigError(f"truncate must be 'left', 'right' or None, not {truncate!r}.")
    try:
        fits = template is None or "\0" in template.format(prompt="", response="\0")
    except (AttributeError, LookupError, ValueError):
        fits = False
    if not fits:
        raise ConfigError(
            "template must hold {response}, and may hold {prompt}. Double other braces."
        )


def _label_index(config: Any, label: str | int | None) -> int:
    names: dict[int, str] = config.id2label
    if label is None and len(names) <= 2:
        return len(names) - 1
    for index, name in names.items():
        if label in (index, name):
            return index
    known = ", ".join(map(repr, names.values()))
    raise ConfigError(f"label must name the good class, one of {known}; not {label!r}.")


def _mark_steps(task: RewardTask, separator: str) -> tuple[str, list[int]]:
    """The steps with their separators, and the character at which each is scored.

    Going by place, a step that quotes the separator still gets one score.
    """
    steps = task.steps or [step for step in task.response.split("\n\n") if step.strip()] or [""]
    trailing = len(separator) - len(separator.rstrip() or separator)
    ends = accumulate(len(step) + len(separator) for step in steps)
    return separator.join([*steps, ""]), [end - trailing - 1 for end in ends]


@contextlib.contextmanager
def _for_scoring(model: Any, texts: list[_Text]) -> Iterator[int]:
    """Give the id to pad with, and afterwards leave the model as it was.

    A decoder's classifier reads the last token that is not padding, and fails on a batch if its
    config names no such token. An id that the batch lacks leaves each text its own last token.
    """
    config = model.config.get_text_config()
    own, training = getattr(config, "pad_token_id", None), model.training
    if own is None:
        used = {token for text in texts for token in text.inputs["input_ids"]}
        config.pad_token_id = min(set(range(len(used) + 1)) - used)
    model.eval()
    try:
        yield config.pad_token_id
    finally:
        config.pad_token_id = own
        model.train(training)
