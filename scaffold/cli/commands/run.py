"""`scaffold run`: a file of prompts."""

import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from scaffold import ConfigError
from scaffold.cli.files import (
    File,
    Reading,
    check_prompts_were_whole,
    print_row,
    process,
    run_settings,
)
from scaffold.cli.methods import one_method
from scaffold.cli.models import open_llm, open_workers
from scaffold.cli.money import cost_note, stopping_at_the_limit
from scaffold.cli.options import Journal, ManyOptions, OneMethod, Width, shared_options
from scaffold.cli.terminal import note, reserve_stdout
from scaffold.runs.batch import requests_for
from scaffold.runs.output.output import Output, check_paths, no_output
from scaffold.runs.output.rows import RESULT_COLUMNS, free_names


@shared_options
def run(
    options: ManyOptions,
    reading: Reading,
    file: File = Path("-"),
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A .jsonl, .json, .csv or .tsv file. Default: standard output."
        ),
    ] = None,
    method: OneMethod = "sample",
    n: Width = None,
    journal: Journal = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the totals as JSON.")] = False,
) -> None:
    """Answer every prompt in a file. The same command again resumes, and retries the failures."""
    output = None if str(output) == "-" else output
    if output is not None:
        if journal is not None:
            raise ConfigError(f"With -o the journal is {output}.journal. Drop --journal.")
        check_paths(file, output)

    with ExitStack() as stack:
        stack.enter_context(stopping_at_the_limit(resumes=bool(output or journal)))
        stdout = stack.enter_context(reserve_stdout())
        chosen = one_method(options, method, n)
        prompts = stack.enter_context(reading.open(file))
        if output is not None and output.exists():
            check_prompts_were_whole(prompts, output, output)
        names = free_names(RESULT_COLUMNS, prompts.columns)
        for wanted, name in names.items():
            if name != wanted:
                note(f"The input has a column {wanted!r}, so the model's is called {name!r}.")
        workers = stack.enter_context(open_workers(options))
        out = None
        if output is not None:
            settings = run_settings(options, workers, method=method, n=n)
            out = Output(output, prompts, settings, names, workers.values())
            journal = out.journal
        llm = stack.enter_context(
            open_llm(options, chosen.controller, workers, chosen.worker_defaults, journal)
        )
        printing = no_output(partial(print_row, file=stdout))
        write, stored = stack.enter_context(out.open() if out else printing)
        started = time.monotonic()
        totals = process(
            llm,
            prompts,
            names,
            write,
            stored,
            method,
            request_of=requests_for(chosen.controller),
            shows_bar=out is not None or not stdout.isatty(),  # Rows would run through it.
            with_gaps=journal is None,
        )
    seconds = out.manifest.seconds if out else time.monotonic() - started

    tokens = totals.usage.completion_tokens
    if as_json and output is not None:
        counts = {"rows": totals.rows, "failed": totals.failed, "usage": totals.usage.model_dump()}
        print_row({"output": str(output), **counts, "seconds": seconds})
    note(
        f"{totals.rows:,} row(s), {totals.failed:,} failed, {tokens:,} tokens in {seconds:,.1f} s "
        f"({tokens / max(seconds, 1e-3):,.0f} tokens/s).{cost_note(totals.usage)}"
    )
    if totals.failed:
        retry = " Run the same command again to retry them." if journal else ""
        note(f"The column {names['error']!r} says why rows failed.{retry}", "red")
        raise typer.Exit(1)
