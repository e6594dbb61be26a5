"""`scaffold eval`: several methods on the same questions, beside greedy."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from scaffold import ConfigError
from scaffold.cli.files import (
    File,
    Reading,
    check_prompts_were_whole,
    input_flag,
    print_row,
    run_settings,
)
from scaffold.cli.measuring import Contest
from scaffold.cli.methods import Method, greedy_beside, several_methods, split_commas
from scaffold.cli.models import open_workers
from scaffold.cli.money import stop_at_the_limit
from scaffold.cli.options import (
    Json,
    ManyOptions,
    Options,
    flag,
    method_flag,
    methods_flag,
    shared_options,
)
from scaffold.cli.tables import print_report
from scaffold.cli.terminal import console, note, printable, reserve_stdout
from scaffold.cli.user_code import own_grader
from scaffold.core.base.errors import CostLimitReached
from scaffold.core.base.plain import plain
from scaffold.runs.evaluation.answer_key import AnswerKey, NoAnswers, check_nothing_leaks
from scaffold.runs.evaluation.grading import Grader
from scaffold.runs.evaluation.report import Report, file_name
from scaffold.runs.evaluation.scoreboard import Scoreboard
from scaffold.runs.evaluation.shots import add_shots
from scaffold.runs.input.chats import as_text
from scaffold.runs.input.prompts import Prompts
from scaffold.runs.output.manifest import read_versioned, without_secrets
from scaffold.runs.output.output import check_paths
from scaffold.runs.output.report_file import store_report
from scaffold.runs.output.writers import SUFFIXES

_SHOWN_CHARACTERS = 6000


@dataclasses.dataclass(frozen=True)
class Questions:
    """The flags that say how the questions are asked, graded and summed."""

    answer_column: Annotated[
        str | None, input_flag("The column of right answers, or a path: a.b.")
    ] = None
    shots: Annotated[
        int | None, input_flag("Put so many worked examples before each question.", min=0)
    ] = None
    shots_file: Annotated[Path | None, input_flag("The file whose first rows they are.")] = None
    grader: Annotated[
        str | None,
        flag("Grades", "Grade with your function of (output, row).", metavar="FILE.py:NAME"),
    ] = None
    group_by: Annotated[
        str | None, flag("Grades", "Split the table by this column.", metavar="COLUMN")
    ] = None
    keep_samples: Annotated[
        bool, flag("Grades", "Write every sample with its answer and grade.", "--keep-samples")
    ] = False


@shared_options
def evaluate(
    options: ManyOptions,
    reading: Reading,
    questions: Questions,
    file: File = Path("-"),
    method: Annotated[list[str] | None, methods_flag("sample,vote")] = None,
    n: Annotated[list[str] | None, method_flag("Such as 4,8,16.", "-n", metavar="N,...")] = None,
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
    if questions.keep_samples and output is None:
        raise ConfigError("--keep-samples writes into the folder of -o. Name one.")
    with reserve_stdout(), ExitStack() as stack:
        methods = _methods(options, split_commas(method), _widths(split_commas(n)))
        own = None if questions.grader is None else own_grader(questions.grader)
        prompts = stack.enter_context(reading.open(file))
        key = _prepare_questions(prompts, questions, reading)
        grader = stack.enter_context(closing(Grader(key, own)))
        board = stack.enter_context(closing(Scoreboard(prompts, questions.group_by)))
        draw = None if plot is None else _plotter(plot, output)
        if output is not None:
            _prepare_folder(output, file, prompts, methods)
        workers = stack.enter_context(open_workers(options))
        settings = run_settings(
            options,
            workers,
            template=reading.template,
            shots=questions.shots or None,
            shots_file=questions.shots_file,
            grader=questions.grader,
            group_by=questions.group_by,
        )
        contest = Contest(methods, prompts, workers, output, key, grader, board)
        _show_first_question(prompts, grader, options)
        report = Report(
            input=prompts.name,
            questions=len(prompts),
            settings=without_secrets(plain(settings)),
            results=[],
        )
        measuring = stack.enter_context(closing(contest.run(keep_samples=questions.keep_samples)))
        stop = None
        try:
            for line, spent in measuring:
                report.results.append(line)
                report.spent = spent
                if output is not None:  # After each method, since the next may never end.
                    store_report(output / "eval.json", report.model_dump())
        except CostLimitReached as error:
            stop = error

    if report.results:
        _present(report, draw, as_json)
    if stop is not None:
        stop_at_the_limit(stop, resumes=output is not None)
    if failed := sum(line.failed for line in report.results):
        retry = " Run the same command again to retry them." if output else ""
        note(f"{failed:,} requests failed, and count as wrong.{retry}", "red")
        raise typer.Exit(1)


def _present(report: Report, draw: Callable[[Report], None] | None, as_json: bool) -> None:
    if as_json:
        print_row(report.model_dump())
    else:
        print_report(report)
    if draw is not None:
        draw(report)


def _prepare_questions(prompts: Prompts, flags: Questions, reading: Reading) -> AnswerKey | None:
    """Check the prompts and add the examples. With a grader, the file needs no right answers."""
    check_nothing_leaks(prompts, flags.answer_column)
    try:
        key = AnswerKey(prompts, flags.answer_column)
    except NoAnswers:
        if flags.grader is None:
            raise
        key = None
    if flags.shots != 0 and (flags.shots is None) != (flags.shots_file is None):
        raise ConfigError("Give both --shots K and --shots-file, whose first K rows are shown.")
    if flags.shots and flags.shots_file is not None:
        with dataclasses.replace(reading, limit=flags.shots).open(flags.shots_file) as examples:
            add_shots(prompts, examples, flags.shots, flags.answer_column)
    return key


def _show_first_question(prompts: Prompts, grader: Grader, options: Options) -> None:
    row = next(iter(prompts))
    text = as_text(row.prompt)
    if (hidden := len(text) - _SHOWN_CHARACTERS) > 0:
        half = _SHOWN_CHARACTERS // 2
        text = f"{text[:half]}\n[{hidden:,} more characters]\n{text[-half:]}"
    if options.system is not None:
        note(f"The system message: {options.system}")
    note(f"The first of {len(prompts):,} prompt(s):")
    console(stderr=True).print(printable(text), soft_wrap=True)
    if (expected := grader.expected(row)) is not None:
        note(f"Its right answer: {expected[:_SHOWN_CHARACTERS]}")


def _methods(options: Options, specs: list[str], widths: list[int]) -> list[Method]:
    named = [spec for spec in specs or ["sample", "vote"] if spec != "greedy"]
    others = several_methods(options, named, widths)
    greedy = greedy_beside(options, others)
    taken = {file_name(greedy.name, greedy.width): "greedy"}
    for method in others:
        name = file_name(method.name, method.width).casefold()
        if method.name == "greedy" or name in taken:
            raise ConfigError(
                f"The name {method.name} is too like {taken.get(name, 'greedy')}. "
                f"Give another with NAME={method.spec}."
            )
        taken[name] = method.name
    return [greedy, *others]


def _widths(texts: list[str]) -> list[int]:
    if not all(text.isdecimal() and int(text) for text in texts):
        raise ConfigError(f"-n takes whole numbers from 1, such as 4,8,16, not {','.join(texts)}.")
    return sorted(set(map(int, texts)))


def _prepare_folder(folder: Path, source: Path, prompts: Prompts, methods: list[Method]) -> None:
    if not folder.is_dir() and (folder.exists() or folder.suffix.lower() in SUFFIXES):
        raise ConfigError(f"For eval, -o is a folder, not {folder}. --json prints the report.")
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / "eval.json").exists():
        read_versioned(folder / "eval.json", "scaffold-eval")
    for record in sorted(folder.glob("*.jsonl.run.json")):
        check_prompts_were_whole(prompts, folder / record.name.removesuffix(".run.json"), folder)
    for method in methods:
        check_paths(source, folder / file_name(method.name, method.width))


def _plotter(path: Path, output: Path | None) -> Callable[[Report], None]:
    """Fail now, not after the night's run."""
    from scaffold.runs.evaluation.plot import draw

    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"The plot's name must end in .png, .svg or .pdf: {path}.")
    if not path.parent.is_dir() and path.parent != output:
        raise ConfigError(f"There is no folder {path.parent} for the plot.")
    return lambda report: draw(report, path)
