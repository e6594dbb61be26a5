"""Which columns make a row's prompt: a template, or a question with its passage and choices."""

import reprlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from scaffold.core.base.errors import ConfigError
from scaffold.runs.input.chats import Prompt, as_prompt, as_text, with_question
from scaffold.runs.input.choices import Choices, NoChoices, find_choices
from scaffold.runs.input.columns import Columns, Tiers, fold, overlaps, value_at
from scaffold.runs.input.template import fields_of, fill

PROMPT_COLUMNS: Tiers = (
    ("prompt", "question", "problem", "messages", "instruction", "query"),
    ("input",),
    ("text", "prompts", "questions"),
    ("conversations", "body.messages", "body.prompt", "body.input", "ctx"),
)
_PASSAGES = ("passage", "context", "article", "paragraph", "story", "input")
# Each of these is the matter that a question asks about in one data set, and a note in another.
_UNCLEAR = (
    "text", "body", "content", "document", "documents", "contexts", "passages", "paragraphs",
    "background", "premise", "scenario", "table",
)  # fmt: skip


@dataclass(frozen=True)
class Row:
    """One record of a file, and the prompt that it makes.

    Attributes:
        columns: The whole record.
        data: The record without the prompt's column.
        question: The prompt's own column or the filled template, with nothing added.
    """

    place: str
    prompt: Prompt
    columns: dict[str, Any]
    data: dict[str, Any]
    question: Prompt
    choices: Choices | None


class TemplateLayout:
    """The user's template is the whole prompt.

    Attributes:
        used: The columns and paths whose values the prompt shows, choices aside.
    """

    def __init__(self, columns: Columns, template: str) -> None:
        self._template = template
        self._fields = {field: columns.find(field) for field in fields_of(template)}
        self.used = list(self._fields.values())
        self.choices = find_choices(columns)

    def row(self, place: str, record: dict[str, Any]) -> Row:
        prompt = fill(self._template, place, lambda field: value_at(record, self._fields[field]))
        choices = None
        with suppress(NoChoices):
            choices = self.choices.read(record) if self.choices else None
        return Row(place, prompt, record, record, prompt, choices)


class QuestionLayout:
    """The prompt is a question's passage, the question, and its lettered choices."""

    def __init__(self, columns: Columns, given: str | None) -> None:
        question = columns.find(given, PROMPT_COLUMNS, "--prompt-column")
        self._question = next(iter(columns.among([f"{question}.stem"])), question)
        self._passages = self._beside(columns.among(_PASSAGES))
        self.used = [self._question, *self._passages]
        self.choices = find_choices(columns)
        # Our own output has a `text` column, beside its `usage`.
        is_settled = given is not None or "usage" in columns.names
        self._unclear = [] if is_settled else self._beside(columns.among(_UNCLEAR))

    def row(self, place: str, record: dict[str, Any]) -> Row:
        question = prompt = as_prompt(place, self._question, value_at(record, self._question))
        for name in self._unclear:
            if (cell := record.get(name)) and str(cell) not in as_text(question):
                raise self._unknown_role(place, name, cell)
        for name in reversed(self._passages):
            prompt = self._with_passage(prompt, name, self._passage(place, name, record.get(name)))
        choices = None
        if self.choices is not None:
            try:
                choices = self.choices.read(record)
            except NoChoices:
                name = self.choices.names[-1]
                raise self._unknown_role(place, name, value_at(record, name)) from None
        if choices is not None:
            prompt = with_question(prompt, choices.added_to)
        data = {name: value for name, value in record.items() if name != self._question}
        return Row(place, prompt, record, data, question, choices)

    def _beside(self, names: list[str]) -> list[str]:
        return [name for name in names if not overlaps(name, self._question)]

    def _passage(self, place: str, name: str, cell: Any) -> str:
        parts = cell if isinstance(cell, list) else [] if cell is None else [cell]
        if not all(isinstance(part, str | int | float) for part in parts):
            raise self._unknown_role(place, name, cell)
        return "\n\n".join(map(str, parts)).strip()

    def _with_passage(self, prompt: Prompt, name: str, passage: str) -> Prompt:
        # A word or a number may stand in the question by chance, and a sentence does not.
        is_quoted = passage in as_text(prompt) and len(passage.split()) > 3
        if not passage or is_quoted or passage == prompt:
            return prompt
        if fold(name) == "input" and fold(self._question) == "instruction":
            return with_question(prompt, lambda text: f"{text}\n\n{passage}")
        return with_question(prompt, lambda text: f"{passage}\n\n{text}")

    def _unknown_role(self, place: str, name: str, cell: Any) -> ConfigError:
        parts = [*self._passages, name, self._question]
        if self.choices is not None and name in self.choices.names:
            parts = [*self._passages, self._question, *self.choices.names]
        shown = r"\n\n".join(f"{{{part}}}" for part in dict.fromkeys(parts))
        return ConfigError(
            f"{place}: it is unclear whether and how the model should see {name!r}, which holds "
            f"{reprlib.repr(cell)}. Give --template $'{shown}' to show it, or "
            f"--template '{{{self._question}}}' to leave it out."
        )
