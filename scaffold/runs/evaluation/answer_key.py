"""A file's right answers, which may be plain, at the end of a worked solution, or a choice."""

import json
import re
import reprlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from string import ascii_uppercase as LETTERS
from typing import Any

from scaffold.controllers.answers import extract_answer, kind_of, same_answer
from scaffold.controllers.answers.extract import unit_of
from scaffold.controllers.answers.notation import split_units
from scaffold.controllers.answers.units import units_clash
from scaffold.core.base.errors import ConfigError
from scaffold.runs.input.chats import ends_with_reply, with_question
from scaffold.runs.input.choices import Choices, parsed
from scaffold.runs.input.columns import Tiers, is_among, overlaps, value_at
from scaffold.runs.input.layout import TemplateLayout
from scaffold.runs.input.prompts import Prompts, Row
from scaffold.runs.output.rows import Read

_ANSWER_COLUMNS: Tiers = (
    ("answer",),
    ("final_answer", "expected_answer", "gold_answer", "correct_answer"),
    ("gold", "ground_truth", "target", "expected", "reference"),
    ("solution",),
    ("answer_key", "answer_index", "answer_idx", "correct_option", "answers.text"),
    ("label", "answers"),
)
_MARKED = re.compile(r"####|\\boxed|\\fbox|\banswer(?: is\b|:)", re.IGNORECASE)
_WORKED = re.compile(r"####|\\boxed|\\fbox|\n")
_LIST_ITEM = re.compile(r"\s*(?:\(?\w{1,2}[.)]|[-*•])\s")
_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d+|[1-9]\d{0,2}(?:[.\s]\d{3})+)(?:,\d+)?")
_DECIMAL_POINT = re.compile(r"[-+]?(?:\d+|[1-9]\d{0,2}(?:[,\s]\d{3})+)(?:\.\d+)?")

Pointer = Callable[[str, Choices], int | None]
"""One way in which a cell names an option. It gives the option's index, if the cell fits."""


class NoAnswers(ConfigError):
    """The file does not hold one right answer for each row."""


class AnswerKey:
    """Finds the right answers, and what kind of answer the file asks for."""

    def __init__(self, prompts: Prompts, column: str | None = None) -> None:
        self._prompts = prompts
        self.column = answer_column(prompts, column)
        self._is_templated = isinstance(prompts.layout, TemplateLayout)
        self._pointers = self._find_pointers()
        self._has_decimal_comma = prompts.records.has_semicolons and self._find_decimal_comma()
        choices = prompts.layout.choices
        self._is_lettered = not choices or not any(
            overlaps(shown, name) for shown in prompts.layout.used for name in choices.names
        )
        if self._is_templated and self._is_lettered and self._pointers:
            prompts.rewrite(_with_choices)
        kinds = {kind_of(self.expected(row)) for row in prompts}
        # One kind for the whole file, so that a method learns nothing of a row's own answer.
        kinds -= {"number"} if "formula" in kinds else set()
        self._kind = kinds.pop() if len(kinds) == 1 else None

    def expected(self, row: Row) -> str:
        """The right answer as a reply would state it. That of a choice is its letter."""
        if (choices := self._choices(row)) is not None:
            return LETTERS[self._right_option(row, choices)]
        text = self.cell(row)
        if self._has_decimal_comma and _DECIMAL_COMMA.fullmatch(text):
            return re.sub(r"[.\s]", "", text).replace(",", ".")
        return (extract_answer(text) or text) if is_worked(text) else text

    def cell(self, row: Row) -> str:
        """The cell as text. A list that holds one answer is that answer."""
        value = None if self.column is None else value_at(row.columns, self.column)
        if isinstance(listed := parsed(value), list) and _are_texts(listed):
            value = listed
        if isinstance(value, list) and value:
            if any(each != value[0] for each in value):
                raise NoAnswers(
                    f"{row.place}: {self.column!r} holds several answers, {reprlib.repr(value)}. "
                    f"Take one with --answer-column {self.column}.0, or give a --grader."
                )
            value = value[0]
        if not isinstance(value, str | int | float) or not str(value).strip():
            raise NoAnswers(
                f"{row.place}: {self.column!r} holds no answer as text or a number. "
                "Name another column or a path such as a.b with --answer-column."
            )
        return str(value).strip()

    def reader(self, row: Row) -> Read:
        """Finds a reply's answer. It knows the question's options or the file's kind, no more."""
        if (choices := self._choices(row)) is None:
            return partial(extract_answer, kind=self._kind) if self._kind else extract_answer
        read = partial(extract_answer, choices=choices.texts)
        return read if self._is_lettered else lambda text: read(text) or extract_answer(text)

    def matches(self, row: Row, answer: Any, text: str) -> bool:
        """Whether a reply with this answer and this text is right."""
        expected = self.expected(row)
        if "\n" in expected and text.split() == expected.split():
            return True
        if answer is None:
            return False
        if (choices := self._choices(row)) is None:
            spellings = {str(answer), answer if isinstance(answer, str) else json.dumps(answer)}
            is_same = any(same_answer(each, expected) for each in spellings)
            unit = split_units(expected)[1].strip()
            return is_same and not (unit and units_clash(unit, unit_of(str(answer), text)))
        if letter := extract_answer(str(answer), choices=choices.texts):
            return letter == expected
        # The user's template may have asked for the option's number.
        return not self._is_lettered and same_answer(str(answer), self.cell(row))

    def _choices(self, row: Row) -> Choices | None:
        return row.choices if self._pointers else None

    def _right_option(self, row: Row, choices: Choices) -> int:
        if choices.right is not None:
            return choices.right
        cell = self.cell(row)
        for pointer in self._pointers:
            if (index := pointer(cell, choices)) is not None:
                return index
        raise NoAnswers(
            f"{row.place}: the right answer {reprlib.repr(cell)} names none of the choices "
            f"{reprlib.repr(choices.texts)}. Give a letter, an index or the choice's text. If "
            "these are no choices, write the prompt with --template."
        )

    def _find_pointers(self) -> list[Pointer]:
        """The way of naming an option that fits the whole file, whatever the limit.

        `1` may be a label, an option's text, or an index from 0 or from 1, and one row seldom
        tells which. If no way fits every row, each row is read by its label or its text.
        """
        fitting: list[Pointer] | None = None
        for row, choices in self._every_question_with_choices():
            if choices.right is not None:
                return [_by_text]
            with suppress(NoAnswers):
                cell = self.cell(row)
                if fitting is None:
                    is_number = isinstance(value_at(row.columns, str(self.column)), int | list)
                    indexes: list[Pointer] = [partial(_by_index, first=first) for first in (0, 1)]
                    rest: list[Pointer] = (
                        [*indexes, _by_text] if is_number else [_by_text, *indexes]
                    )
                    fitting = [_by_label, _by_letter, *rest]
                still = [pointer for pointer in fitting if pointer(cell, choices) is not None]
                if still or self._is_templated:
                    fitting = still
                else:
                    return [_by_label, _by_letter, _by_text]
        return (fitting or [])[:1]

    def _every_question_with_choices(self) -> Iterator[tuple[Row, Choices]]:
        if self._prompts.layout.choices is not None:
            yield from ((row, row.choices) for row in self._every_row() if row.choices)

    def _every_row(self) -> Iterator[Row]:
        with suppress(ConfigError):  # A fault past the limit is no concern of this run.
            for place, record in self._prompts.records:
                yield self._prompts.layout.row(place, record)

    def _find_decimal_comma(self) -> bool:
        """Whether the answers are written as `1.234,5`. `1,234` alone could be either number."""
        unclear = None
        for row in self._every_row():
            cell = str(value_at(row.columns, str(self.column))).strip()
            comma, point = _DECIMAL_COMMA.fullmatch(cell), _DECIMAL_POINT.fullmatch(cell)
            if bool(comma) != bool(point):
                return bool(comma)
            if comma and "," in cell and row.choices is None:
                unclear = unclear or f"{row.place}: the comma in the right answer {cell!r}"
        if unclear:
            raise NoAnswers(
                f"{unclear} may mark decimals or thousands, since the file has semicolons. "
                "Write decimals with a point, and thousands with no mark."
            )
        return False


def answer_column(prompts: Prompts, given: str | None) -> str | None:
    """The column or path of the right answers, or None if the choices mark the right one."""
    first, shown = next(iter(prompts)), prompts.layout.used[0]
    if given is None and first.choices is not None and first.choices.right is not None:
        return None
    has_column = any(map(prompts.header.among, _ANSWER_COLUMNS))
    if given is None and not has_column and ends_with_reply(value_at(first.columns, shown)):
        return f"{shown}.-1.value"
    try:
        return prompts.header.find(given, _ANSWER_COLUMNS, "--answer-column")
    except ConfigError as error:
        raise (NoAnswers(str(error)) if given is None else error) from None


def check_nothing_leaks(prompts: Prompts, given: str | None) -> None:
    """Refuse prompts that would give the answers away."""
    column = None
    with suppress(NoAnswers):
        column = answer_column(prompts, given)
    is_templated = isinstance(prompts.layout, TemplateLayout)
    for name in prompts.layout.used:
        is_dropped_turn = not is_templated and column == f"{name}.-1.value"
        holds_answer = column is not None and overlaps(name, column) and not is_dropped_turn
        if holds_answer or is_among(name, ["solution"]):
            raise ConfigError(f"The prompt would show the model {name!r}. Leave it out.")
    for row in prompts:
        if not isinstance(row.prompt, str) and row.prompt[-1]["role"] == "assistant":
            raise ConfigError(f"{row.place}: the chat ends with the answer. Drop that turn.")


def is_worked(text: str) -> bool:
    """Whether a cell is a solution that ends in the answer. A list of items is an answer."""
    is_list = all(_LIST_ITEM.match(line) for line in text.splitlines() if line.strip())
    return bool(_WORKED.search(text) and (_MARKED.search(text) or not is_list))


def _with_choices(row: Row) -> Any:
    return with_question(row.prompt, row.choices.added_to) if row.choices else row.prompt


def _are_texts(values: list[Any]) -> bool:
    """`["12"]` in a table's cell is a list, but `[1, 2]` may be an interval."""
    return bool(values) and all(isinstance(value, str) for value in values)


def _by_label(cell: str, choices: Choices) -> int | None:
    return _place_of(cell.strip("(). "), choices.labels)


def _by_letter(cell: str, choices: Choices) -> int | None:
    found = re.fullmatch(r"\(?([A-Za-z])(?:[.):].*)?", cell, re.DOTALL)
    return _place_of(found[1], list(LETTERS[: len(choices.texts)])) if found else None


def _by_text(cell: str, choices: Choices) -> int | None:
    return choices.texts.index(cell) if cell in choices.texts else _place_of(cell, choices.texts)


def _by_index(cell: str, choices: Choices, first: int) -> int | None:
    found = re.fullmatch(r"(\d{1,2})(?:\.0+)?", cell)
    index = int(found[1]) - first if found else -1
    return index if 0 <= index < len(choices.texts) else None


def _place_of(cell: str, names: Any) -> int | None:
    return next((at for at, name in enumerate(names) if name.casefold() == cell.casefold()), None)
