"""From a `RewardTask` to a reward model's tokens, and the places at which its steps are scored."""

import copy
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Literal

from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.tasks import GenerationTask, RewardTask
from scaffold.workers.shared.marks import Encoded, Marks, unflagged

Side = Literal["left", "right"]


@dataclass(frozen=True)
class Text:
    inputs: dict[str, list[int]]
    step_ends: list[int]

    def __len__(self) -> int:
        return len(self.inputs["input_ids"])


class Encoder:
    def __init__(
        self,
        tokenizer: Any,
        separator: str | None,
        template: str | None,
        max_length: int,
        truncate: Side | None,
    ) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)  # Cutting changes a tokenizer's state.
        self._tokenizer.truncation_side = truncate or "right"
        self._marks = Marks(self._tokenizer, [separator] if separator else [])
        self._separator = separator
        self._template = template
        self._max_length = max_length
        self._truncate = truncate

    def encode(self, task: Any) -> Text:
        """Its errors are the task's own, so a pool does not take them for a broken replica."""
        if not isinstance(task, RewardTask):
            raise ConfigError(f"LocalRewardWorker runs RewardTask only, not {type(task).__name__}.")
        response, ends = self._marks.flag(task.response), list[int]()
        if self._separator:
            response, ends = _join_steps(self._marks.flag(_steps(task)), self._separator)
        parts, templated = self._render(task, response)
        encoded = self._tokenize(parts, templated)
        if not 0 < (length := len(encoded.inputs["input_ids"])) <= self._max_length:
            raise ConfigError(
                f"The prompt and response have {length} tokens, and the reward model takes 1 to "
                f"{self._max_length}. To cut long ones, pass truncate='left' or 'right'."
            )
        if ends:
            if (start := unflagged(parts[0]).rfind(unflagged(response)[: ends[-1] + 1])) < 0:
                raise ConfigError("The chat template alters the steps. Pass a template instead.")
            places = (encoded.token_at(start + end) for end in ends)
            if not (ends := [place for place in places if place is not None]):
                raise ConfigError("No step_separator is left among the reward model's tokens.")
        return Text(encoded.inputs, ends)

    def _tokenize(self, parts: list[str], templated: bool) -> Encoded:
        """Quoted marks are spelled out after the cut, so a text may need to be cut shorter."""
        room = self._max_length
        while True:
            encoded = self._marks.encode(
                *parts,
                add_special_tokens=not templated,
                return_attention_mask=True,
                truncation=bool(self._truncate),
                max_length=room if self._truncate else None,
            )
            length = len(encoded.inputs["input_ids"])
            if not self._truncate or length <= self._max_length or room == 1:
                return encoded
            room = max(1, room * self._max_length // length)

    def _render(self, task: RewardTask, response: str) -> tuple[list[str], bool]:
        """One text or a pair, and whether it holds its special tokens already."""
        chat = self._marks.flag_chat(GenerationTask(prompt=task.prompt).messages)
        if self._template is None and self._tokenizer.chat_template:
            chat.append({"role": "assistant", "content": response})
            template = partial(self._tokenizer.apply_chat_template, tokenize=False)
            return [self._marks.render(template, chat)], True
        prompt = "\n".join(message.get("content") or "" for message in chat)
        if self._template is None and self._tokenizer.sep_token and not self._separator:
            return [prompt, response or " "], False  # An empty one would not count as a pair.
        layout = self._template or "{prompt}\n{response}"
        return [layout.format(prompt=prompt, response=response)], False

    def token_id(self, token: str) -> int:
        ids: list[int] = self._tokenizer.encode(token, add_special_tokens=False)
        if len(ids) != 1:
            raise ConfigError(f"The verdict {token!r} is {len(ids)} tokens, and must be one.")
        return ids[0]


def check_format(separator: Any, verdicts: Any, template: Any, truncate: Any) -> None:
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


def _steps(task: RewardTask) -> list[str]:
    return task.steps or [step for step in task.response.split("\n\n") if step.strip()] or [""]


def _join_steps(steps: list[str], separator: str) -> tuple[str, list[int]]:
    """The steps with their separators, and the unflagged character at which each is scored."""
    trailing = len(separator) - len(separator.rstrip() or separator)
    ends = accumulate(len(unflagged(step)) + len(separator) for step in steps)
    return separator.join([*steps, ""]), [end - trailing - 1 for end in ends]
