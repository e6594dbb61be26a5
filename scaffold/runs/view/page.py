"""A journal, a run or an evaluation as one HTML page that needs nothing else.

Each request's tree is a block of JSON of its own, which is parsed when it is opened or searched.
A last block has the runs, with a short entry for each request.
"""

import itertools
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from scaffold.core.base.errors import ConfigError
from scaffold.core.journal.file import JournalReader
from scaffold.core.trace.html import embed, frame
from scaffold.core.trace.shown import shown
from scaffold.runs.output.manifest import Manifest
from scaffold.runs.output.output import beside
from scaffold.runs.view.attempts import attempts
from scaffold.runs.view.entries import Entry, entry_of
from scaffold.runs.view.evaluation import outputs_in, read_report, report_for_page
from scaffold.runs.view.outputs import runs_of_output
from scaffold.runs.view.runs import Run, split_into_runs
from scaffold.runs.view.unnoted import add_notes

_SCRIPT = Path(__file__).with_name("script")


def write_page(source: str | os.PathLike[str], out_path: str | os.PathLike[str]) -> int:
    """Write the page, and return how many requests it shows. The run may still be going.

    `source` is a journal, a run's output, or a folder of outputs such as an evaluation's.
    """
    source, out = Path(source), Path(out_path)
    if out.exists() and source.exists() and out.samefile(source):
        raise ConfigError(f"{out} is the journal itself. Give the page another name.")
    if _is_no_page(out):
        raise ConfigError(f"{out} exists, and is no web page. Give the page another name.")
    title = source.resolve().name if source.is_dir() else _output_of(source).name
    head, tail = frame(title, _SCRIPT / "main.js", _SCRIPT / "page.css")
    with _replacing(out) as page:
        page.write(head)
        reader = _Reader(page)
        data: dict[str, Any] = {"title": title, "isFolder": source.is_dir()}
        if source.is_dir():
            report = read_report(source)
            runs = reader.folder(source, outputs_in(source, report), has_report=report is not None)
            data["report"] = report and report_for_page(report)
        else:
            runs = reader.file(source)
        page.write(embed("page", data | {"runs": [run.listed() for run in runs]}) + tail)
    return sum(len(run.entries) for run in runs)


class _Reader:
    """Reads runs, and meanwhile writes their requests' trees to the page."""

    def __init__(self, page: TextIO) -> None:
        self._page = page
        self._numbers = itertools.count()

    def folder(self, folder: Path, outputs: dict[Path, str], *, has_report: bool) -> list[Run]:
        if not outputs and not has_report:
            raise ConfigError(
                f"{folder} is a folder with no evaluation or output in it. "
                "Name a journal, or the -o of `scaffold run` or `scaffold eval`."
            )
        runs, earlier = [], []
        for path, name in outputs.items():
            *others, run = self.file(path)
            run.name = name
            runs.append(run)
            earlier += others
        return runs + earlier

    def file(self, path: Path) -> list[Run]:
        output = _output_of(path)
        journal, manifest = beside(output, ".journal"), Manifest.read(beside(output, ".run.json"))
        if manifest is None:
            journal = journal if journal.is_file() else path
            return split_into_runs(journal.name, self._entries(journal))
        return runs_of_output(output, manifest, self._entries(journal) if journal.exists() else [])

    def _entries(self, path: Path) -> list[Entry]:
        entries = []
        with closing(JournalReader(path)) as journal:
            for request in journal.requests():
                for attempt in attempts(journal.records(request)):
                    number = next(self._numbers)
                    add_notes(attempt)
                    tree = shown(attempt.start["prompt"], attempt.nodes, attempt.tokens())
                    self._page.write(embed(str(number), tree))
                    entries.append(entry_of(attempt, number))
        return entries


def _output_of(path: Path) -> Path:
    """The output whose journal this is, or else the path itself."""
    output = path.with_name(path.stem) if path.suffix == ".journal" else path
    return output if beside(output, ".run.json").is_file() else path


@contextmanager
def _replacing(out: Path) -> Iterator[TextIO]:
    """A draft that takes the page's place once it is whole, so that a failure spares the old."""
    draft = out.resolve().with_name(f"{out.name}.partial")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as page:
            yield page
        if out.exists():
            draft.chmod(out.stat().st_mode)
        draft.replace(out.resolve())
    except OSError as error:
        action = f"write the page {out}"
        if error.filename not in (None, str(draft), str(out)):
            action = f"read {error.filename}"
        raise ConfigError(f"Cannot {action}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def _is_no_page(path: Path) -> bool:
    """Such as another journal, or a link to an output."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(1024).lstrip()[:1] not in ("", "<")
