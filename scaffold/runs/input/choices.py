"""The options of a multiple-choice question, in the layouts in which benchmarks are published."""

import ast
import hashlib
import json
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any

from scaffold.runs.input.columns import Columns, fold, value_at

_LISTS = (
    "choices", "options", "endings", "answer_choices", "answer_options", "target_scores",
    "question.choices", "question.options",
)  # fmt: skip
_ONE_OPTION = re.compile(r"(|op|option|choice|ans|answer|ending|sol)([a-z]|\d\d?)")
_RIGHT_OPTION = ("correct_answer", "correct", "right_answer")
_WRONG_OPTION = re.compile(r"(?:incorrect|wrong|distractor)(?:answer)?(?:s|\d+)")
_INSTRUCTION = 'End your reply with "The answer is" and the letter of the right choice.'


class NoChoices(ValueError):
    """A cell holds something other than a question's options."""


@dataclass(frozen=True)
class Choices:
    """The options in the order in which they are shown, lettered from A.

    Attributes:
        labels: What the file calls each option, if it does.
        right: The index of the right option, if the layout itself marks one.
    """

    texts: Sequence[str]
    labels: Sequence[str] = ()
    right: int | None = None

    def added_to(self, question: str) -> str:
        """The question with its options, unless it lists them already."""
        lettered = list(zip(LETTERS, self.texts, strict=False))
        if all(re.search(rf"\b{a}[.):\]]\s*{re.escape(text)}", question) for a, text in lettered):
            return question
        lines = "\n".join(f"{letter}. {text}" for letter, text in lettered)
        return f"{question.rstrip()}\n\n{lines}\n\n{_INSTRUCTION}"


@dataclass(frozen=True)
class ChoiceColumns:
    """Where a file has its options. `read` gives None for a row without any."""

    names: list[str]
    read: Callable[[dict[str, Any]], Choices | None]


def find_choices(columns: Columns) -> ChoiceColumns | None:
    if lists := columns.among(_LISTS):
        return ChoiceColumns(lists[:1], lambda record: _listed(value_at(record, lists[0])))
    right = columns.among(_RIGHT_OPTION)[:1]
    wrong = [name for name in columns.names if _WRONG_OPTION.fullmatch(fold(name))]
    if right and wrong:
        return ChoiceColumns(right + wrong, lambda record: _shuffled(record, right[0], wrong))
    if labelled := _a_column_each(columns.names):
        return ChoiceColumns(list(labelled.values()), lambda record: _spread(record, labelled))
    return None


def parsed(cell: Any) -> Any:
    """A table's cell as the list or mapping that it spells, in JSON or as pandas writes one."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        # Python would join the items of a NumPy array, which have no commas between them.
        if not re.search(r"""['"]\s+['"]""", cell):
            with (
                suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
                warnings.catch_warnings(action="ignore"),
            ):
                return ast.literal_eval(cell.strip())
    return cell


def _listed(cell: Any) -> Choices | None:
    match parsed(cell):
        case None | "" | []:
            return None
        case {"text": list(texts), "label": list(labels)} if len(texts) == len(labels):
            return _choices(texts, labels)
        case [{"text": _, "label": _}, *_] as items if all(isinstance(i, dict) for i in items):
            return _choices([i.get("text") for i in items], [i.get("label") for i in items])
        case list(texts):
            return _choices(texts)
        case dict(by_label) if _is_series([str(label).lower() for label in by_label]):
            return _spread(by_label, {str(label): label for label in by_label})
        case dict(scores) if _marks_one(list(scores.values())):
            return _choices(list(scores), right=list(scores.values()).index(1))
    raise NoChoices


def _spread(record: dict[str, Any], labelled: dict[str, str]) -> Choices | None:
    """A question with fewer options than the others leaves its last columns empty."""
    texts = [record.get(name) for name in labelled.values()]
    while texts and (texts[-1] is None or not str(texts[-1]).strip()):
        texts.pop()
    return _choices(texts, list(labelled)[: len(texts)]) if texts else None


def _shuffled(record: dict[str, Any], right: str, wrong: list[str]) -> Choices:
    """The seed is the options themselves, so every run, model and format gets the same order."""
    cells = [record.get(right)]
    for name in wrong:
        cell = parsed(record.get(name)) if fold(name).endswith("s") else [record.get(name)]
        if not isinstance(cell, list):
            raise NoChoices
        cells += [each for each in cell if each not in (None, "")]
    texts = _texts(cells)
    seed = json.dumps(texts)
    order = sorted(
        range(len(texts)), key=lambda at: hashlib.sha256(f"{at}{seed}".encode()).digest()
    )
    return Choices([texts[at] for at in order], right=order.index(0))


def _choices(cells: list[Any], labels: Sequence[Any] = (), right: int | None = None) -> Choices:
    texts = _texts(cells)
    lettered = zip(LETTERS, texts, strict=False)
    marks = [re.match(rf"\(?{letter}[.):]\s*(?=\S)", text) for letter, text in lettered]
    if all(marks):  # They come with the letters that we would add.
        texts = [mark.string[mark.end() :] for mark in marks if mark]
    return Choices(texts, [str(label) for label in labels], right)


def _texts(cells: list[Any]) -> list[str]:
    if not 2 <= len(cells) <= 26 or not all(isinstance(c, str | int | float) for c in cells):
        raise NoChoices
    return [str(cell).strip() for cell in cells]


def _a_column_each(names: list[str]) -> dict[str, str]:
    """Columns such as `A` to `D`, or `option1` and `option2`, by their labels."""
    families: dict[str, dict[str, str]] = {}
    for name in names:
        if found := _ONE_OPTION.fullmatch(fold(name)):
            families.setdefault(found[1], {})[found[2]] = name
    for stem, family in families.items():
        labels = sorted(family, key=lambda label: label.zfill(2))
        while labels and not _is_series(labels):
            labels.pop()
        # Two bare columns are as likely to be operands, and `answer1` a second right answer.
        is_lettered = labels[:1] == ["a"]
        if stem == "":
            fits = is_lettered and len(labels) > 2
        else:
            fits = is_lettered if stem.startswith("ans") else bool(labels)
        if fits:
            return {label: family[label] for label in labels}
    return {}


def _is_series(labels: list[str]) -> bool:
    count = len(labels)
    numbers = [str(number) for number in range(count + 1)]
    return count > 1 and labels in (list(LETTERS.lower()[:count]), numbers[:-1], numbers[1:])


def _marks_one(scores: list[Any]) -> bool:
    return scores.count(1) == 1 and scores.count(0) == len(scores) - 1
