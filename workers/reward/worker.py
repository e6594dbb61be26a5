"""Reward models in this process: one score for a response, or one for each of its steps."""

import contextlib
import inspect
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch

from scaffold.core.base.errors import ConfigError, WorkerError, check_count
from scaffold.core.contracts.results import Reward, Scale, Usage
from scaffold.core.contracts.tasks import RewardTask
from scaffold.workers.engine.transport.room import cards_wanted, making_room
from scaffold.workers.function import FunctionWorker
from scaffold.workers.reward import outputs
from scaffold.workers.reward.encoder import Encoder, Format, Text, check_format
from scaffold.workers.reward.heads import Head
from scaffold.workers.reward.loading import TrainedHead
from scaffold.workers.reward.published import recognise
from scaffold.workers.shared.devices import is_out_of_memory
from scaffold.workers.shared.pretrained import Loaded, load
from scaffold.workers.shared.weight_watch import WeightWatch

_BATCH_TOKENS = 16_384  # Padding included. One longer text still runs, alone.


class LocalRewardWorker(FunctionWorker):
    """Scores `RewardTask`s in batches. A task that is cancelled before its batch never runs.

    A classifier with one output gives that logit, and one with more the probability of `label`.
    A step model gives a probability for each step, and the last of them as the score.
    A model in the table of `published.py`, such as Qwen2.5-Math-PRM, needs only its name.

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
        given = Format(step_separator, verdict_tokens, template)
        held: list[Loaded] = []
        with making_room(cards_wanted(model, device, model_kwargs), undo=held.clear):
            held.append(
                load(
                    model,
                    auto_class=TrainedHead(given),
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
        self._format = form = _format_of(base, loaded.name, given)
        positions = getattr(loaded.model.config, "max_position_embeddings", None)
        limits = (max_length, positions, loaded.tokenizer.model_max_length, 1 << 30)
        longest = min(limit for limit in limits if limit)
        self._encoder = Encoder(loaded.tokenizer, form, longest, truncate)
        self._columns = [self._encoder.token_id(token) for token in form.verdict_tokens or ()]
        self._label = 0 if self._columns else outputs.label_index(base.config, label)
        self._problem = None if self._columns else outputs.problem_of(base.config)
        width, moved_output = len(self._columns or base.config.id2label), None
        if not type(base).__module__.startswith("transformers."):
            width, moved_output = self._try_own_code(Encoder(loaded.tokenizer, form, 1 << 30, None))
        _, self._reward_scale = self._scores(torch.zeros(1, width))
        reading = (self._label, self._columns, form.step_separator, form.template)
        # Only what is set, so that the journals of a model that needs none of these stay valid.
        rarer = (form.layout, form.system, form.prompt_end, self._problem, moved_output)
        self._reading = ascii((*reading, longest, truncate, *filter(None, rarer)))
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

    def _try_own_code(self, encoder: Encoder) -> tuple[int, str | None]:
        """How many columns the model's score has, and its name unless it is the first output."""
        text = encoder.encode(RewardTask(prompt="What is 1 + 1?", response="2"))
        tensors, kept = self._run([text])
        name = outputs.score_name(tensors, by_step=self._format.by_step)
        [logits] = self._rows(tensors[name], [text], kept)
        return logits.shape[1], None if name == next(iter(tensors)) else name

    def _forward(self, texts: list[Text]) -> list[torch.Tensor]:
        tensors, kept = self._run(texts)
        name = outputs.score_name(tensors, by_step=self._format.by_step)
        return self._rows(tensors[name], texts, kept)

    def _run(self, texts: list[Text]) -> tuple[dict[str, torch.Tensor], list[int]]:
        """The model's outputs, and the places of the tokens that those cover."""
        model, width = self._model, max(map(len, texts))
        if model is None:
            raise WorkerError("This LocalRewardWorker was shut down. Make a new one.")
        with _for_scoring(model, texts) as pad, torch.inference_mode():
            inputs: dict[str, Any] = {"use_cache": False} if "use_cache" in self._accepts else {}
            for name in texts[0].inputs:
                filler = [pad if name == "input_ids" else 0]
                rows = [text.inputs[name] + filler * (width - len(text)) for text in texts]
                inputs[name] = torch.tensor(rows, device=model.device)
            kept = list(range(width))
            if self._columns and "logits_to_keep" in self._accepts:  # Each is a whole vocabulary.
                kept = sorted({end for text in texts for end in text.step_ends})
                inputs["logits_to_keep"] = torch.tensor(kept)
            if "prompt_ends" in self._accepts:
                inputs["prompt_ends"] = [text.prompt_end for text in texts]
            return outputs.tensors_of(model(**inputs)), kept

    def _rows(self, logits: torch.Tensor, texts: list[Text], kept: list[int]) -> list[torch.Tensor]:
        """For each text, a row of logits for each step, or one row for the whole."""
        by_step = self._format.by_step
        logits = logits[:, None] if logits.ndim == 1 else logits
        if logits.shape[:-1] != ((len(texts), len(kept)) if by_step else (len(texts),)):
            raise ConfigError(
                f"{type(self._model).__name__} does not fit these settings. A model that scores "
                "tokens needs step_separator, and one that scores whole texts takes none."
            )
        if self._columns:
            logits = logits[..., self._columns]
        else:
            outputs.check_columns(logits.shape[-1], self._model.config)
        if not by_step:
            return list(logits[:, None])
        return [
            rows[[bisect_left(kept, end) for end in text.step_ends]]
            for text, rows in zip(texts, logits, strict=True)
        ]

    def _scores(self, logits: torch.Tensor) -> tuple[torch.Tensor, Scale]:
        return outputs.read(logits, self._label, self._problem, self._format.by_step)

    def _read(self, text: Text, logits: torch.Tensor) -> Reward | Exception:
        scores, scale = self._scores(logits)
        if not scores.isfinite().all():
            return WorkerError("The reward model's score is not finite. Try dtype='float32'.")
        return Reward(
            score=scores[-1].item(),
            step_scores=scores.tolist() if self._format.by_step else None,
            usage=Usage(prompt_tokens=len(text), calls=1),
            scale=scale,
        )


def _format_of(model: Any, name: str, given: Format) -> Format:
    """A published model's own format, but for the options that the user gave."""
    family = recognise(name, model.config.architectures, model.state_dict)
    if family is None:
        return given
    is_complete = given.step_separator and (
        given.verdict_tokens or not family.format.verdict_tokens
    )
    if is_complete and not isinstance(model, Head):  # The user describes the whole input.
        return given
    options = {option: value for option, value in vars(given).items() if value is not None}
    fixed = {"verdict_tokens", *(("step_separator", "template") if family.format.layout else ())}
    if not family.format.by_step:
        fixed.add("step_separator")
    if refused := sorted(options.keys() & fixed):
        raise ConfigError(f"{name} has an input format of its own, and takes no {refused[0]}.")
    return replace(family.format, **options)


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
