"""The `scaffold` command: its sub-commands, and one line for whatever goes wrong in them."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from scaffold.cli.commands.ask import ask
from scaffold.cli.commands.evaluate import evaluate
from scaffold.cli.commands.run import run
from scaffold.cli.commands.serve import serve
from scaffold.cli.commands.view import view
from scaffold.cli.env_file import load_env_file
from scaffold.cli.errors import report
from scaffold.cli.terminal import Warnings

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(ask)
app.command()(run)
app.command("eval")(evaluate)
app.command()(view)
app.command()(serve)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(metadata.version("scaffold-llm"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Better answers from a language model by sampling, voting, scoring and searching."""


def main(args: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit code."""
    args = sys.argv[1:] if args is None else args
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For a terminal that lacks a character.
    logger, warnings = logging.getLogger("scaffold"), Warnings()
    logger.addHandler(warnings)
    try:
        load_env_file(Path(".env"))
        if not sys.stderr.isatty():  # Now, since it is read when a method imports transformers.
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        return app(args or ["--help"], prog_name="scaffold", standalone_mode=False) or 0
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and isinstance(error.__context__, BrokenPipeError):
            raise  # Typer's quiet end for a reader that has left, as `head` does.
        report("Error", error)
        return 2
    finally:
        logger.removeHandler(warnings)
