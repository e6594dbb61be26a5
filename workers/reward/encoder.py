"""From a `RewardTask` to a reward model's tokens, and the places at which its steps are scored."""

import copy
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Literal

from scaffold.core.base.errors import ConfigError
from scaffold.core.contracts.tasks import GenerationTask, Message, RewardTask
from scaffold.workers.shared.marks import Encoded, Marks, unflagged

Side = Literal["left", "right"]


@dataclass(frozen=True)
class Format:
    """How a model wants its input. The first three fields are `LocalRewardWorker`'s options.

    Attributes:
        layout: With "lines", each line is tokenised alone, and a step is scored at the line break
            that ends it. With "turns", each step is a user's turn, which a verdict answers.
        system: The system prompt of a chat that has none.
        prompt_end: The text whose first token stands for the prompt, if the model reads that.
    """

    step_separator: str | None = None
    verdict_tokens: tuple[str, str] | None = None
    template: str | None = None
    layout: Literal["lines", "turns"] | None = None
    system: str | None = None
    prompt_end: str | None = None

    @property
    def by_step(self) -> bool:
        return bool(self.step_separator or self.layout)


@dataclass(frozen=True)
class Text:
    inputs: dict[str, list[int]]
    step_ends: list[int]
    prompt_end: int | None = None

    def __len__(self) -> int:
        return len(self.inputs["input_ids"])


class Encoder:
    def __init__(
        self, tokenizer: Any, form: Format, max_length: int, truncate: Side | None
    ) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)  # Cutting changes a tokenizer's state.
        self._tokenizer.truncation_side = truncate or "right"
        self._marks = Marks(self._tokenizer, [form.step_separator] if form.step_separator else [])
        self._format = form
        self._max_length = max_length
        self._truncate = truncate

    def encode(self, task: Any) -> Text:
        """Its errors are the task's own, so a pool does not take them for a broken replica."""
        if not isinstance(task, RewardTask):
            raise ConfigError(f"LocalRewardWorker runs RewardTask only, not {type(task).__name__}.")
        chat = self._marks.flag_chat(GenerationTask(prompt=task.prompt).messages)
        layouts = {None: self._as_answer, "lines": self._as_lines, "turns": self._as_turns}
        text = layouts[self._format.layout](task, chat)
        if not 0 < len(text) <= self._max_length:
            raise ConfigError(
                f"The prompt and response have {len(text)} tokens, and the reward model takes 1 to "
                f"{self._max_length}. To cut long ones, pass truncate='left' or 'right'."
            )
        if self._format.by_step and not text.step_ends:
            raise ConfigError("No step's end is left among the reward model's tokens.")
        if self._format.prompt_end and text.prompt_end is None:
            raise ConfigError(
                f"The reward model reads the prompt at {self._format.prompt_end!r}, which the "
                "template or truncate left out of its input."
            )
        return text

    def _as_answer(self, task: RewardTask, chat: list[Message]) -> Text:
        response, ends = self._marks.flag(task.response), list[int]()
        if separator := self._format.step_separator:
            response, ends = _join_steps(self._marks.flag(_steps(task)), separator)
        parts, templated = self._render(chat, response)
        encoded = self._tokenize(parts, templated)
        if ends:
            if (start := unflagged(parts[0]).rfind(unflagged(response)[: ends[-1] + 1])) < 0:
                raise ConfigError("The chat template alters the steps. Pass a template instead.")
            places = (encoded.token_at(start + end) for end in ends)
            ends = [place for place in places if place is not None]
        prompt_end = None
        # In the flagged text, where a response that quotes the mark does not match.
        if (mark := self._format.prompt_end) and (start := parts[0].rfind(mark)) >= 0:
            prompt_end = encoded.token_at(len(unflagged(parts[0][:start])))
        return Text(encoded.inputs, ends, prompt_end)

    def _as_turns(self, task: RewardTask, chat: list[Message]) -> Text:
        steps = self._marks.flag(_steps(task))
        steps[0] = f"{_as_text(chat)} {steps[0]}"

        def answered_with(verdict: str) -> str:
            reply = {"role": "assistant", "content": verdict}
            pairs = (({"role": "user", "content": step}, reply) for step in steps)
            return self._apply_template([turn for pair in pairs for turn in pair])

        # The two texts differ at the verdicts alone, whatever signs the steps hold.
        good, bad = map(answered_with, self._format.verdict_tokens or ())
        pairs = enumerate(zip(unflagged(good), unflagged(bad), strict=True))
        encoded = self._tokenize([good], True)
        places = (encoded.token_at(at) for at, (one, other) in pairs if one != other)
        return Text(encoded.inputs, [place - 1 for place in places if place])

    def _as_lines(self, task: RewardTask, chat: list[Message]) -> Text:
        """Tokenised whole, a line's last sign and its line break would often be one token."""

        def tokens(text: str) -> list[int]:
            return self._marks.encode(text, add_special_tokens=False).inputs["input_ids"]

        ids = tokens(f"{self._tokenizer.bos_token or ''}{_as_text(chat)}\n")
        line_break, ends = tokens("\n"), list[int]()
        for step in self._marks.flag(task.steps or task.response.split("\n")):
            for line in step.split("\n"):
                ids += tokens(line) + line_break
            if task.steps or step.strip():
                ends.append(len(ids) - 1)
        ends = ends or [len(ids) - 1]
        if self._truncate:
            start = max(0, len(ids) - self._max_length) if self._truncate == "left" else 0
            ids = ids[start : start + self._max_length]
            ends = [end - start for end in ends if 0 <= end - start < len(ids)]
        return Text({"input_ids": ids, "attention_mask": [1] * len(ids)}, ends)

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

    def _render(self, chat: list[Message], response: str) -> tuple[list[str], bool]:
        """One text or a pair, and whether it holds its special tokens already."""
        form = self._format
        if form.template is None and self._tokenizer.chat_template:
            if form.system and chat[0]["role"] != "system":
                chat = [{"role": "system", "content": form.system}, *chat]
            return [self._apply_template([*chat, {"role": "assistant", "content": response}])], True
        prompt = _as_text(chat)
        if form.template is None and self._tokenizer.sep_token and not form.by_step:
            return [prompt, response or " "], False  # An empty one would not count as a pair.
        template = form.template or "{prompt}\n{response}"
        return [template.format(prompt=prompt, response=response)], False

    def _apply_template(self, chat: list[Message]) -> str:
        template = partial(self._tokenizer.apply_chat_template, tokenize=False)
        return self._marks.render(template, chat)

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


def _as_text(chat: list[Message]) -> str:
    return "\n".join(message.get("content") or "" for message in chat)


def _steps(task: RewardTask) -> list[str]:
    return task.steps or [step for step in task.response.split("\n\n") if step.strip()] or [""]


def _join_steps(steps: list[str], separator: str) -> tuple[str, list[int]]:
    """The steps with their separators, and the unflagged character at which each is scored."""
    trailing = len(separator) - len(separator.rstrip() or separator)
    ends = accumulate(len(unflagged(step)) + len(separator) for step in steps)
    return separator.join([*steps, ""]), [end - trailing - 1 for end in ends]
