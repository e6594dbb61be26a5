"""`scaffold eval`: several methods on the same questions, beside greedy."""

import dataclasses
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from scaffold import ConfigError, Worker
from scaffold.cli.files import File, Reading, input_flag, print_row, process, run_settings
from scaffold.cli.methods import Method, build_method, several_methods, split_commas
from scaffold.cli.models import open_llm, open_workers
from scaffold.cli.options import (
    Json,
    ManyOptions,
    Options,
    method_flag,
    methods_flag,
    shared_options,
)
from scaffold.cli.terminal import console, note, one_line, reserve_stdout
from scaffold.core.base.plain import plain
from scaffold.runs.evaluation import GRADE_COLUMNS, AnswerKey, Grader, Line, Report
from scaffold.runs.input.prompts import Prompts
from scaffold.runs.output.manifest import read_versioned, without_secrets
from scaffold.runs.output.output import Output, check_paths, no_output
from scaffold.runs.output.report_file import store_report
from scaffold.runs.output.rows import RESULT_COLUMNS, free_names
from scaffold.runs.output.writers import SUFFIXES


@shared_options
def evaluate(
    options: ManyOptions,
    reading: Reading,
    file: File = Path("-"),
    method: Annotated[list[str] | None, methods_flag("sample,vote")] = None,
    n: Annotated[list[str] | None, method_flag("Such as 4,8,16.", "-n", metavar="N,...")] = None,
    answer_column: Annotated[str | None, input_flag("The column of right answers.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A folder for the rows and report. Allows resuming."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw accuracy against tokens: .png, .svg or .pdf.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure the accuracy and the cost of methods on questions with known answers."""
    with reserve_stdout():
        methods = _methods(options, split_commas(method), _widths(split_commas(n)))
        with reading.open(file) as prompts:
            key = AnswerKey(prompts, answer_column)
            draw = None if plot is None else _plotter(plot, output)
            if output is not None:
                _prepare_folder(output, file, methods)
            with open_workers(options) as workers:
                settings = run_settings(options, workers, template=reading.template)
                report = Report(
                    input=prompts.name,
                    questions=len(prompts),
                    settings=without_secrets(plain(settings)),
                    results=[],
                )
                for line in _measure(methods, prompts, key, workers, output):
                    report.results.append(line)
                    if output is not None:  # After each method, since the next may never end.
                        store_report(output / "eval.json", report.model_dump())

    if as_json:
        print_row(report.model_dump())
    else:
        console(stderr=False).print(_table(report))
    if draw is not None:
        draw(report)
    if failed := sum(line.failed for line in report.results):
        retry = " Run the same command again to retry them." if output else ""
        note(f"{failed:,} requests failed, and count as wrong.{retry}", "red")
        raise typer.Exit(1)


def _measure(
    methods: list[Method],
    prompts: Prompts,
    key: AnswerKey,
    workers: Mapping[str, Worker],
    folder: Path | None,
) -> Iterator[Line]:
    names = free_names((*RESULT_COLUMNS, *GRADE_COLUMNS), prompts.columns)
    outputs: dict[str, Output] = {}
    if folder is not None:  # All are checked before the first one spends anything.
        for method in methods:
            # Only its own workers, so that it resumes beside a new method that brings another.
            own = {tag: worker for tag, worker in workers.items() if method.may_use(tag)}
            settings = run_settings(method.options, own, method=method.spec, n=method.width)
            outputs[_label(method)] = Output(
                folder / _file_name(method), prompts, settings, names, own.values()
            )
    for method in methods:
        label, grader, started = _label(method), Grader(key), time.monotonic()
        out = outputs.get(label)
        journal = out.journal if out else None
        with (
            open_llm(
                method.options, method.controller, workers, method.worker_defaults, journal
            ) as llm,
            out.open() if out else no_output(lambda row: None) as (write, stored),
        ):
            totals = process(llm, prompts, names, write, stored, label, grader=grader)
        seconds = out.manifest.seconds if out else time.monotonic() - started
        note(f"{label}: {grader.correct:,} of {totals.rows:,} right in {seconds:,.1f} s.")
        yield grader.line(method.name, method.width, totals, seconds)


def _methods(options: Options, specs: list[str], widths: list[int]) -> list[Method]:
    greedy = dataclasses.replace(options, temperature=0.0, option=None)
    others = [spec for spec in specs or ["sample", "vote"] if spec != "greedy"]
    methods = [build_method(greedy, "greedy", "sample", None)]
    taken = {_file_name(methods[0]): "greedy"}
    for method in several_methods(options, others, widths):
        file_name = _file_name(method).casefold()
        if method.name == "greedy" or file_name in taken:
            raise ConfigError(
                f"The name {method.name} is too like {taken.get(file_name, 'greedy')}. "
                f"Give another with NAME={method.spec}."
            )
        taken[file_name] = method.name
        methods.append(method)
    return methods


def _label(method: Method) -> str:
    return method.name if method.width is None else f"{method.name}-{method.width}"


def _file_name(method: Method) -> str:
    return re.sub(r"[^\w-]+", "-", _label(method)).strip("-") + ".jsonl"


def _widths(texts: list[str]) -> list[int]:
    if not all(text.isdecimal() and int(text) for text in texts):
        raise ConfigError(f"-n takes whole numbers from 1, such as 4,8,16, not {','.join(texts)}.")
    return sorted(set(map(int, texts)))


def _prepare_folder(folder: Path, source: Path, methods: list[Method]) -> None:
    if not folder.is_dir() and (folder.exists() or folder.suffix.lower() in SUFFIXES):
        raise ConfigError(f"For eval, -o is a folder, not {folder}. --json prints the report.")
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / "eval.json").exists():
        read_versioned(folder / "eval.json", "scaffold-eval")
    for method in methods:
        check_paths(source, folder / _file_name(method))


def _plotter(path: Path, output: Path | None) -> Callable[[Report], None]:
    """Fail now, not after the night's run."""
    from scaffold.runs.plot import draw

    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"The plot's name must end in .png, .svg or .pdf: {path}.")
    if not path.parent.is_dir() and path.parent != output:
        raise ConfigError(f"There is no folder {path.parent} for the plot.")
    return lambda report: draw(report, path)


def _table(report: Report) -> Table:
    table = Table("method", box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for name in ("n", "accuracy", "95% interval", "pass@n", "tokens/question", "seconds"):
        table.add_column(name, justify="right")
    for line in report.results:
        table.add_row(
            one_line(line.method) + (f" ({line.failed} failed)" if line.failed else ""),
            str(line.n or ""),
            f"{line.accuracy:.1%}",
            "{:.1%} to {:.1%}".format(*line.interval),
            f"{line.pass_at_n:.1%}",
            f"{line.tokens_per_question:,.0f}",
            f"{line.seconds:,.1f}",
        )
    return table
