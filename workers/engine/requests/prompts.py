"""From a task's prompt to token ids."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from scaffold.core.base.errors import ConfigError, describe
from scaffold.core.contracts.tasks import GenerationTask, Message
from scaffold.core.contracts.thoughts import THINK, after_template, marks_in, open_thought
from scaffold.workers.engine.requests.thinking import own_marks, with_effort
from scaffold.workers.engine.sampling.place import Place, place_after
from scaffold.workers.shared.marks import Marks

logger = logging.getLogger("scaffold")

# How much of a prompt of ids is decoded to see whether it ends inside a thought.
_THOUGHT_TOKENS = 32768
# Few texts have more characters a token, so one that is longer than this allows is measured first.
_CHARACTERS_A_TOKEN = 6
_SLICE = 8192


@dataclass(frozen=True)
class Rendered:
    ids: list[int]
    place: Place
    text: str | None = None  # With the flags of `Marks`.
    special_tokens: bool = False  # Whether the tokenizer added its own to `text`.
    is_chat: bool = False
    left_out: tuple[str, ...] = ()


class Prompts:
    def __init__(self, tokenizer: Any, vocabulary: int, context: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._context = context
        self._marks = Marks(tokenizer)
        self._line_break = Rendered(tokenizer.encode("\n", add_special_tokens=False), Place(), "\n")
        self._thought_marks = own_marks(tokenizer)
        self._has_warned = False

    def render(
        self, task: GenerationTask, chat: list[Message] | None = None, tools: Any = None
    ) -> Rendered:
        """The prompt and the prefix. `chat`, if given, stands in for the task's messages."""
        prefix, marks = task.prefix or "", self._thought_marks
        is_text = isinstance(task.prompt, str)
        is_ids = not is_text and isinstance(task.prompt[0], int)
        if is_ids and len(task.prompt) > self._context:
            raise self._too_long(f"{len(task.prompt)} tokens")
        templated = not (task.raw or is_ids) and self._tokenizer.chat_template is not None
        if templated:
            options, left_out = self._template_options(task)
            start = self._apply_template(chat or task.messages, tools, options)
            self._refuse_if_huge(start + prefix)
            mark, prefix = after_template(start, prefix, marks or THINK)
            opened = open_thought(mark + prefix)
            text = start + self._flag_prefix(prefix, opened)
            place = place_after(start + prefix, opened, marks, is_start=not prefix.strip())
            rendered = self._encode(text, place, special_tokens=False, is_chat=True)
            return replace(rendered, left_out=left_out)

        has_options = task.chat_template_kwargs or task.reasoning_effort
        if task.system is not None or has_options or chat or not (is_text or is_ids):
            why = "A raw prompt, or one of token ids, skips the" if task.raw or is_ids else None
            raise ConfigError(
                f"{why or 'This model has no'} chat template, which messages, system, tools, "
                "reasoning_effort and chat_template_kwargs need. Put everything in one text."
            )
        if isinstance(task.prompt, str):
            text = task.prompt + prefix
            self._refuse_if_huge(text)
            bos = self._tokenizer.bos_token
            place = place_after(text, open_thought(text), marks, is_start=False)
            return self._encode(text, place, not (bos and text.startswith(bos)))
        ids = self.checked([token for token in task.prompt if isinstance(token, int)])
        known = [token for token in ids[-_THOUGHT_TOKENS:] if token < len(self._tokenizer)]
        text = self._tokenizer.decode(known) + prefix
        place = place_after(text, open_thought(text), marks, is_start=False)
        return Rendered(ids + self.continuation(Rendered(ids, place), prefix), place)

    def continuation(self, prompt: Rendered, text: str) -> list[int]:
        """The tokens of `text` as they would be after the prompt, if the two do not merge."""
        if not text:
            return []
        self._refuse_if_huge(text)
        if prompt.is_chat:  # An EOS at the very end asks how likely the answer is to end there.
            body = text.removesuffix(self._tokenizer.eos_token or "")
            text = self._marks.flag_answer(body) + text[len(body) :]
        # On its own, a text may be given a leading space that it does not have.
        for before in (prompt, self._line_break):
            if before.text is not None:
                joined = self._encode(
                    before.text + text, Place(), before.special_tokens, prompt.is_chat
                ).ids
                if joined[: len(before.ids)] == before.ids:
                    return joined[len(before.ids) :]
        return self._encode(text, Place(), False, prompt.is_chat).ids

    def checked(self, ids: list[int]) -> list[int]:
        """On a GPU, one id out of range would end every request in the process."""
        for token in (min(ids), max(ids)):
            if not 0 <= token < self._vocabulary:
                raise ConfigError(
                    f"Token id {token} is outside the model's vocabulary of {self._vocabulary}."
                )
        return ids

    def _template_options(self, task: GenerationTask) -> tuple[dict[str, Any], tuple[str, ...]]:
        """The template's variables, and the task's optional fields that it cannot follow."""
        options, effort = task.chat_template_kwargs or {}, task.reasoning_effort
        if effort is None:
            return options, ()
        options, shortfall = with_effort(self._tokenizer, self._thought_marks, effort, options)
        if shortfall is None:
            return options, ()
        if "reasoning_effort" not in (task.optional or ()):
            raise ConfigError(shortfall)
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The chat template cannot follow reasoning_effort=%r, so that level is left out.",
                effort,
            )
        return options, ("reasoning_effort",)

    def _apply_template(self, chat: list[Message], tools: Any, options: Any) -> str:
        flagged = {
            name: value if name.endswith(("_token", "chat_template")) else self._marks.flag(value)
            for name, value in options.items()
        }
        options = {"add_generation_prompt": True, **flagged, "tokenize": False}
        chat, tools = self._marks.flag_chat(chat), self._marks.flag(tools)
        template = partial(self._tokenizer.apply_chat_template, tools=tools, **options)
        try:
            return self._marks.render(template, chat)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"The chat template refused the prompt. {describe(error)}") from error

    def _flag_prefix(self, prefix: str, opened: str) -> str:
        """A prefix may end within the mark that closes its thought, which then stays a mark."""
        closing = opened.removeprefix(marks.opening) if (marks := marks_in(opened)) else opened
        return self._marks.flag_answer(prefix.removesuffix(closing)) + closing

    def _refuse_if_huge(self, text: str) -> None:
        """Tokenise a slice at a time, and only as far as it takes to see that the text cannot fit.

        A whole text of megabytes takes seconds and a gigabyte, while the engine stands still.
        """
        if len(text) <= max(_SLICE, _CHARACTERS_A_TOKEN * self._context):
            return
        count = 0
        for start in range(0, len(text), _SLICE):
            part = text[start : start + _SLICE].encode(errors="replace").decode()  # Surrogates.
            count += len(self._tokenizer.encode(part, add_special_tokens=False, verbose=False))
            if count > 1.5 * self._context:  # Slices have a few more tokens than the whole.
                raise self._too_long(f"{len(text)} characters")

    def _too_long(self, size: str) -> ConfigError:
        return ConfigError(
            f"The prompt has {size}, which leaves no room in the model's context of "
            f"{self._context}."
        )

    def _encode(
        self, text: str, place: Place, special_tokens: bool, is_chat: bool = False
    ) -> Rendered:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ConfigError(f"The prompt is not valid Unicode: {error}.") from None
        if is_chat:
            ids = self._marks.encode(text, add_special_tokens=False).inputs["input_ids"]
        else:
            ids = self._tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False)
        if not ids and self._tokenizer.bos_token_id is not None:
            ids = [self._tokenizer.bos_token_id]
        if not ids:
            raise ConfigError("The prompt is empty, and this model has no token to start from.")
        return Rendered(self.checked(ids), place, text, special_tokens, is_chat)
