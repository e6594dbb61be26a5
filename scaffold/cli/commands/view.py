"""`scaffold view`: a journal, a run or an evaluation as a page."""

from pathlib import Path
from typing import Annotated

import typer

from scaffold import ConfigError
from scaffold.cli.terminal import printable
from scaffold.runs.output.output import beside
from scaffold.runs.view.page import write_page


def view(
    journal: Annotated[
        Path, typer.Argument(help="A journal, the output of a run, or an evaluation's folder.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The page. Default: JOURNAL.html, or FOLDER/eval.html."
        ),
    ] = None,
    launch: Annotated[bool, typer.Option("--open", help="Open the page in a browser.")] = False,
) -> None:
    """Write one HTML page that shows each answer, and why it won."""
    if journal.name == "eval.json":
        journal = journal.parent
    page = output or _default_page(journal)
    if page.suffix.lower() not in (".html", ".htm"):  # So that it never replaces a run's file.
        raise ConfigError(f"The page's name must end in .html: {page}.")
    write_page(journal, page)
    print(printable(str(page)))
    if launch:
        typer.launch(page.resolve().as_uri())


def _default_page(source: Path) -> Path:
    if source.is_dir():
        return source / "eval.html"
    return beside(source, ".journal.html" if beside(source, ".journal").is_file() else ".html")
