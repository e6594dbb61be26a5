"""`scaffold view`: a journal as a page."""

from pathlib import Path
from typing import Annotated

import typer

from scaffold import ConfigError
from scaffold.cli.terminal import printable
from scaffold.runs.output.output import beside
from scaffold.runs.view.page import write_page


def view(
    journal: Annotated[Path, typer.Argument(help="A journal, or the output of a run.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The page. Default: JOURNAL.html.")
    ] = None,
    launch: Annotated[bool, typer.Option("--open", help="Open the page in a browser.")] = False,
) -> None:
    """Write one HTML page that shows what each request did."""
    if journal.is_dir():
        raise ConfigError(f"{journal} is a folder. Name one of the journals or outputs in it.")
    if beside(journal, ".journal").is_file():
        journal = beside(journal, ".journal")
    page = output or beside(journal, ".html")
    if page.suffix.lower() not in (".html", ".htm"):  # So that it never replaces a run's file.
        raise ConfigError(f"The page's name must end in .html: {page}.")
    write_page(journal, page)
    print(printable(str(page)))
    if launch:
        typer.launch(page.resolve().as_uri())
