"""What `run` and `eval` share: the flags for a file of prompts, and a pass over its rows."""

import functools
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer
from rich import progress
from rich.text import Text

from scaffold import (
    BudgetExceeded,
    ConfigError,
    Request,
    ScaffoldingLlm,
    ScaffoldingResult,
    Worker,
    WorkerError,
)
from scaffold.cli.errors import report
from scaffold.cli.model_options import recorded
from scaffold.cli.models import model_name
from scaffold.cli.options import Options, flag
from scaffold.cli.terminal import console, note, one_line
from scaffold.core.base.errors import describe
from scaffold.runs.batch import Totals, output_row, passed_over, run_rows, setback
from scaffold.runs.input.prompts import Prompts, Row, open_prompts
from scaffold.runs.input.records import Format
from scaffold.runs.output.manifest import Manifest
from scaffold.runs.output.output import Stored, Write, beside
from scaffold.runs.output.rows import result_columns

_ROUTINE = (BudgetExceeded, TimeoutError, WorkerError)  # Failures that are no bug in the method.

input_flag = functools.partial(flag, "Input")

File = Annotated[
    Path,
    typer.Argument(
        help="JSON Lines, JSON, CSV, TSV, Parquet, lines, or a folder of shards; "
        "- for standard input."
    ),
]

ColumnsOf = Callable[[Row, ScaffoldingResult, dict[str, Any] | None], dict[str, Any]]
"""Gives a row's result columns. The third argument is the stored row, if that is to be kept."""


@dataclass(frozen=True)
class Reading:
    """The flags that say how to read the file."""

    prompt_column: Annotated[str | None, input_flag("The prompt's column, or a path: a.b.")] = None
    template: Annotated[
        str | None, input_flag('Make the prompt from columns: "Solve: {problem}".')
    ] = None
    limit: Annotated[int | None, input_flag("Take only the first rows.", min=1)] = None
    format: Annotated[
        Format | None,
        input_flag("jsonl, json, csv, tsv, parquet or lines. Default: detected.", metavar="NAME"),
    ] = None
    encoding: Annotated[str | None, input_flag("Such as cp1251. Default: detected.")] = None

    def open(self, file: Path) -> AbstractContextManager[Prompts]:
        if str(file) == "-" and sys.stdin.isatty():
            raise ConfigError("Name a file of prompts, or pipe one in.")
        return open_prompts(
            file,
            column=self.prompt_column,
            template=self.template,
            limit=self.limit,
            format=self.format,
            encoding=self.encoding,
        )


def check_prompts_were_whole(prompts: Prompts, output: Path, named: Path) -> None:
    """Refuse an output whose model saw only the bare questions. `named` is what -o names."""
    stored = Manifest.read(beside(output, ".run.json"))
    if stored and (lacked := prompts.missing_from(stored.input_rows, stored.input_sha256)):
        raise ConfigError(
            f"The prompts of {output} lacked {lacked}, so its answers mean nothing and it cannot "
            f"be continued. Start again with another -o than {named}, which is left as it is."
        )


def run_settings(
    options: Options, workers: Mapping[str, Worker], **more: object
) -> dict[str, object]:
    """What decides a run's answers. A time-out or a cap may change between attempts."""
    settings = {
        "model": model_name(options),
        "model_options": recorded(options) or None,
        **more,
        "options": options.settings or None,
        **options.sampling,
        **options.given("seed", "token_budget"),
        "reward_model": options.reward_model if "reward" in workers else None,
        "workers": {tag: each for tag, each in options.more_workers.items() if tag in workers}
        or None,
        **{f"{tag}_fingerprint": worker.fingerprint for tag, worker in workers.items()},
    }
    return {name: value for name, value in settings.items() if value is not None}


def print_row(row: Mapping[str, Any], file: TextIO | None = None) -> None:
    print(json.dumps(row), file=file, flush=True)  # In ASCII, so it cannot steer a terminal.


def process(
    llm: ScaffoldingLlm,
    prompts: Prompts,
    names: Mapping[str, str],
    write: Write,
    stored: Stored,
    label: str,
    *,
    request_of: Callable[[Row], Request],
    columns_of: ColumnsOf = lambda row, result, kept: kept or result_columns(result),
    shows_bar: bool = True,
    with_gaps: bool = False,
) -> Totals:
    """Run every row, and write and count it, or else the stored one if that is better."""
    totals, troubles = Totals(), _Troubles()
    with (
        _progress_bar(label, len(prompts), shows_bar and sys.stderr.isatty()) as show,
        closing(run_rows(llm, prompts, request_of, with_gaps=with_gaps)) as finished,
    ):
        for row, result in finished:
            before = next(stored, None)
            cause = setback(result, before)
            values = columns_of(row, result, None if cause is None else before)
            write(output_row(row, values, names))
            totals.add(values)
            show(totals, result)
            troubles.add(row, result, cause)
    troubles.sum_up(label)
    return totals


@dataclass
class _Troubles:
    """What the rows' own columns do not show."""

    has_shown_bug: bool = False
    empty: int = 0
    partial: int = 0
    cause: str = ""
    kept: int = 0
    setback: str = ""

    def add(self, row: Row, result: ScaffoldingResult, setback: str | None) -> None:
        if setback is not None:
            self.kept += 1
            self.setback = self.setback or setback
        if result.error is None:
            if setback is not None:
                return
            self.empty += result.output is None
            if (error := passed_over(result)) is not None:
                self.partial += 1
                self.cause = self.cause or describe(error)
        elif not (self.has_shown_bug or isinstance(result.error, _ROUTINE)):
            self.has_shown_bug = True
            report(f"The row at {row.place} failed", result.error)

    def sum_up(self, label: str) -> None:
        if self.kept:
            rows = f"{self.kept:,} row(s) of {label} keep their stored answers"
            note(f"Warning: {rows}, since they went worse this time: {self.setback}", "yellow")
        if self.partial:
            rows = f"{self.partial:,} row(s) of {label}"
            note(
                f"Warning: {rows} were answered without a call that failed: {self.cause}", "yellow"
            )
        if self.empty:
            rows = f"{label} returned None for {self.empty:,} row(s)"
            note(f"Warning: {rows}. A method must `return` its output.", "yellow")


@contextmanager
def _progress_bar(
    label: str, rows: int, is_shown: bool
) -> Iterator[Callable[[Totals, ScaffoldingResult], None]]:
    if not is_shown:
        yield lambda totals, result: None
        return

    class Status(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            speed, failed = task.fields["tokens"] / (task.elapsed or 1), task.fields["failed"]
            return Text.assemble(
                f"{speed:,.0f} tokens/s, ", (f"{failed:,} failed", "red" if failed else "")
            )

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        Status(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console(stderr=True),
        transient=True,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(one_line(label), total=rows, tokens=0, failed=0)
        tokens = 0

        def show(totals: Totals, result: ScaffoldingResult) -> None:
            nonlocal tokens
            nodes = result.trace.walk() if result.trace else ()
            tokens += sum(node.usage.completion_tokens for node in nodes if not node.replayed)
            bar.update(task, completed=totals.rows, tokens=tokens, failed=totals.failed)

        yield show
