"""A run's output file, which only that same run may write again.

A resumed run starts from the first row, since the journal replays finished work for free. Its rows
go to a draft that replaces the output once it has caught up, so the output never loses ground.
"""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scaffold.core.errors import ConfigError
from scaffold.core.journal.file import Journal
from scaffold.core.plain import plain
from scaffold.runs.manifest import Manifest
from scaffold.runs.prompts import Prompts
from scaffold.runs.writers import check_suffix, writer_for

Write = Callable[[Mapping[str, Any]], None]

_SAVE_SECONDS = 2.0


def beside(output: Path, suffix: str) -> Path:
    return output.with_name(output.name + suffix)


def check_paths(source: Path, output: Path) -> None:
    """Refuse all that can be refused before a model is loaded."""
    check_suffix(output)
    if not output.parent.is_dir():
        raise ConfigError(f"There is no folder {output.parent} for the output.")
    for suffix in ("", ".partial", ".journal", ".run.json"):
        path = beside(output, suffix)
        if path.exists() and source.exists() and path.samefile(source):
            raise ConfigError(f"{path} is the input. Choose another output.")
    if output.exists() and not output.is_file():
        raise ConfigError(f"{output} is not a file. Choose another output.")
    if Manifest.read(beside(output, ".run.json")) is None and _size(output):
        raise ConfigError(f"{output} exists, and this run did not write it. Choose another output.")
    if beside(output, ".journal").exists():  # A second model might not fit beside a running one.
        Journal(beside(output, ".journal")).close()


class Output:
    """Making one checks that the file is this run's own, and writes nothing."""

    def __init__(
        self, path: Path, prompts: Prompts, settings: dict[str, Any], names: dict[str, str]
    ) -> None:
        self.path = path
        self.journal = beside(path, ".journal")
        self._prompts = prompts
        self._manifest_path = beside(path, ".run.json")
        self.manifest = Manifest(
            settings=plain(settings),
            input=prompts.name,
            input_rows=len(prompts),
            input_sha256=prompts.digest(len(prompts)),
            columns=names,
        )
        self._only_replays = False
        self._continue_previous()

    @contextmanager
    def open(self) -> Iterator[Write]:
        """Give a function that writes a row. Hold the journal meanwhile: it is the lock."""
        self._continue_previous()  # Another run may have come and gone while the model loaded.
        manifest, error = self.manifest, self.manifest.columns["error"]
        writer = writer_for(self.path, [*self._prompts.columns, *manifest.columns.values()])
        earlier, started = manifest.seconds, time.monotonic()
        saved, failed = started, False

        def save() -> None:
            nonlocal saved
            saved = time.monotonic()
            if not self._only_replays:
                manifest.seconds = round(earlier + saved - started, 3)
            manifest.write(self._manifest_path)

        def write(row: Mapping[str, Any]) -> None:
            nonlocal failed
            failed = failed or row[error] is not None
            file.write(writer.row(row))
            if time.monotonic() - saved > _SAVE_SECONDS:
                save()

        save()
        file = _CatchingUp(self.path.resolve())
        try:
            file.write(writer.header)
            yield write
            file.write(writer.footer)
            file.publish()
            manifest.complete = not failed
        finally:
            file.close()
            manifest.output_sha256 = _sha256(self.path)
            save()

    def _continue_previous(self) -> None:
        previous = Manifest.read(self._manifest_path)
        if previous is None:
            return
        difference = self._difference(previous)
        if difference is None:
            self.manifest.seconds = previous.seconds
            self._only_replays = (
                previous.complete
                and previous.input_rows == len(self._prompts)
                and self.journal.exists()
            )
            self.manifest.complete = self._only_replays
        if not _size(self.path):
            return
        if difference is None and previous.output_sha256 not in (None, _sha256(self.path)):
            difference = "it was changed after the last run"
        if difference is None and not self.journal.exists():
            difference = f"without {self.journal.name}, every row would be drawn again"
        if difference is not None:
            raise ConfigError(
                f"Cannot resume {self.path}: {difference}. Choose another output, or delete "
                "this one and keep the journal, which replays the calls that still match."
            )

    def _difference(self, previous: Manifest) -> str | None:
        now, then = self.manifest.settings, previous.settings
        for name in now | then:
            if now.get(name) != then.get(name):
                return f"{name} was {then.get(name)!r} and is now {now.get(name)!r}"
        rows = previous.input_rows  # More may have been added at the end.
        if rows > len(self._prompts) or self._prompts.digest(rows) != previous.input_sha256:
            return f"it was made from other rows ({rows:,} of {previous.input})"
        return None


class _CatchingUp:
    """Writes to a draft, and to the file itself from the moment that the draft is as long."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._draft = beside(path, ".partial")
        self._behind = _size(path)
        self._published = False
        self._file = self._draft.open("wb")

    def write(self, text: str) -> None:
        # Half a character becomes `\ud83d`, which is also how JSON spells it.
        self._behind -= self._file.write(text.encode(errors="backslashreplace"))
        self._file.flush()
        if self._behind <= 0:
            self.publish()

    def publish(self) -> None:
        if not self._published:
            self._file.close()  # Windows cannot rename an open file.
            if self._path.exists():
                self._draft.chmod(self._path.stat().st_mode)
            self._draft.replace(self._path)
            self._file = self._path.open("ab")
            self._published = True

    def close(self) -> None:
        self._file.close()
        self._draft.unlink(missing_ok=True)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _sha256(path: Path) -> str | None:
    if not path.exists():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
