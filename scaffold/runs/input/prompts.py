"""A file of prompts, which is checked whole and then read a row at a time."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

from scaffold.core.base.errors import ConfigError
from scaffold.runs.input.chats import Prompt
from scaffold.runs.input.columns import Columns, describe_wanted, is_among
from scaffold.runs.input.layout import PROMPT_COLUMNS, QuestionLayout, Row, TemplateLayout
from scaffold.runs.input.records import Format, Records, Wanted, open_records
from scaffold.runs.input.sources import name_of
from scaffold.runs.input.template import fields_of

__all__ = ["Prompts", "Row", "open_prompts"]


class Prompts:
    """Iterates over a file's rows. All are checked first, so a broken one costs no compute.

    Attributes:
        records: The whole file, whatever the limit.
        columns: Every column's name, in the order in which they first appear.
    """

    def __init__(
        self,
        name: str,
        records: Records,
        column: str | None,
        template: str | None,
        limit: int | None,
    ) -> None:
        self.name = name
        self.records = records
        self.header = Columns(name, (record for _, record in islice(records, limit)))
        if not self.header.rows:
            raise ConfigError(f"{name} holds no prompts.")
        self.columns = self.header.names
        self.layout = (
            QuestionLayout(self.header, column)
            if template is None
            else TemplateLayout(self.header, template)
        )
        self._rewrites: list[Callable[[Row], Prompt]] = []
        self._digests: dict[int, str] = {}
        self.digest(len(self))  # Which makes every prompt.

    def __len__(self) -> int:
        return self.header.rows

    def __iter__(self) -> Iterator[Row]:
        for place, record in islice(self.records, len(self)):  # The file may be growing.
            row = self.layout.row(place, record)
            for rewrite in self._rewrites:
                row = replace(row, prompt=rewrite(row))
            yield row

    def rewrite(self, prompt_of: Callable[[Row], Prompt]) -> None:
        """From now on, give each row this prompt."""
        self._rewrites.append(prompt_of)
        self._digests.clear()

    def digest(self, count: int) -> str:
        """A hash of the first `count` rows, whatever the format that they were saved in."""
        if count not in self._digests:
            self._digests[count] = _digest([row.prompt, row.columns] for row in islice(self, count))
        return self._digests[count]

    def missing_from(self, count: int, digest: str) -> str | None:
        """What the prompts with this digest lacked, if they were these rows' bare questions."""
        # A stored run may have taken more rows than today's limit does.
        records = islice(self.records, min(count, sys.maxsize))
        try:
            rows = (self.layout.row(place, record) for place, record in records)
            if digest != _digest([row.question, row.columns] for row in rows):
                return None
        except ConfigError:
            return None
        for row in islice(self, min(count, len(self))):
            if row.choices is not None and row.prompt != row.question:
                return "their choices"
            if self.layout.row(row.place, row.columns).prompt != row.question:
                return "their passage"
        return None


@contextmanager
def open_prompts(
    path: Path,
    *,
    column: str | None = None,
    template: str | None = None,
    limit: int | None = None,
    format: Format | None = None,
    encoding: str | None = None,
) -> Iterator[Prompts]:
    """Open a file of prompts, a folder of such files, or standard input for "-"."""
    if column is not None and template is not None:
        raise ConfigError("Give --prompt-column or --template, not both.")
    named = fields_of(template) if template is not None else [column] if column else []
    names = [*named, *(path.partition(".")[0] for path in named)]
    names = names or [name for tier in PROMPT_COLUMNS for name in tier]
    description = describe_wanted(named, PROMPT_COLUMNS, "--prompt-column")
    wanted = Wanted(lambda name: is_among(name, names), description)
    with open_records(path, wanted, format, encoding) as records:
        yield Prompts(name_of(path), records, column, template, limit)


def _digest(rows: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row, sort_keys=True).encode())
    return digest.hexdigest()
