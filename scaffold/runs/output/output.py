"""A run's output file, which only that same run may write again.

A resumed run starts from the first row, since the journal replays finished work for free. It reads
the stored rows alongside, so that one can stand in for a row that goes worse this time. The rows go
to a draft, which replaces the output only once it has as many. So the output never loses ground.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from scaffold.core.base import loop
from scaffold.core.base.errors import ConfigError
from scaffold.core.base.plain import plain
from scaffold.core.contracts.worker import Worker
from scaffold.core.identity.subject import HOW_TO_NAME, as_name, culprit_in
from scaffold.core.journal.checkpoints import changed, shown_by
from scaffold.core.journal.file import Journal
from scaffold.runs.input.prompts import Prompts, Row
from scaffold.runs.output.manifest import Manifest, without_secrets
from scaffold.runs.output.stored import Unreadable, results_in, stored_rows
from scaffold.runs.output.writers import Cell, check_suffix, writer_for

Write = Callable[[Mapping[str, Any]], None]
Stored = Iterator[dict[str, Any]]

_SAVE_SECONDS = 2.0
_FINGERPRINT = "_fingerprint"
_HASH_OF_CODE = re.compile(r"\w+-(?:[0-9a-f]{16}|[0-9a-f]{32})|mcp-[-0-9a-f]+")  # No model's.
_SAME_AS = "--model-option same_as="
_SERVED = re.compile(r"(.+) at (https?://\S+)")


def beside(output: Path, suffix: str) -> Path:
    return output.with_name(output.name + suffix)


def no_output(write: Write) -> AbstractContextManager[tuple[Write, Stored]]:
    """Like `Output.open`, for rows that go to no file of ours."""
    return nullcontext((write, iter(())))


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
        self,
        path: Path,
        prompts: Prompts,
        settings: dict[str, Any],
        names: dict[str, str],
        workers: Iterable[Worker],
    ) -> None:
        self.path = path
        self.journal = beside(path, ".journal")
        self._prompts, self._workers = prompts, list(workers)
        self._manifest_path = beside(path, ".run.json")
        self.manifest = Manifest(
            settings=without_secrets(plain(settings)),
            input=prompts.name,
            input_rows=len(prompts),
            input_sha256=prompts.digest(len(prompts)),
            columns=names,
        )
        self._only_replays = self._is_unhashed = False
        self._continue_previous()

    @contextmanager
    def open(self) -> Iterator[tuple[Write, Stored]]:
        """Give a function that writes a row, and the results of the rows that are stored.

        Hold the journal meanwhile: it is the lock.
        """
        self._continue_previous()  # Another run may have come and gone while the model loaded.
        manifest, error = self.manifest, self.manifest.columns["error"]
        writer = writer_for(self.path, [*self._prompts.columns, *manifest.columns.values()])
        if not self._only_replays:
            manifest.checkpoints |= self._checkpoints()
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
            lost_samples = row.get(manifest.columns.get("failed_samples", error))
            failed = failed or row[error] is not None or bool(lost_samples)
            file.write_row(writer.row(row))
            if time.monotonic() - saved > _SAVE_SECONDS:
                save()

        behind = self._count_stored()
        save()
        rows = stored_rows(self.path)
        file = _CatchingUp(self.path.resolve(), behind, before_publishing=rows.close)
        try:
            with closing(file), closing(rows):
                file.write(writer.header)
                try:
                    yield write, (results_in(row, manifest.columns) for row in rows)
                except BaseException:
                    with suppress(OSError):  # So that Ctrl-C leaves valid JSON.
                        file.write(writer.footer)
                    raise
                file.write(writer.footer)
                if file.is_behind:
                    raise self._refusal("its input lost rows during the run")
                file.publish()
            manifest.complete = not failed
        finally:
            manifest.output_sha256 = _sha256(self.path)
            save()

    def _count_stored(self) -> int:
        """A killed run left no hash of its output, so each row is compared with its input."""
        count, inputs = 0, iter(self._prompts)
        try:
            for count, row in enumerate(stored_rows(self.path), 1):  # noqa: B007
                if self._is_unhashed and not self._came_from(row, next(inputs, None)):
                    raise Unreadable
        except Unreadable:
            raise self._refusal("it was changed after the last run") from None
        return count

    def _came_from(self, stored: dict[str, Any], row: Row | None) -> bool:
        if row is None:
            return False
        then = dict(zip(row.columns, _values_of(stored, row, self._prompts), strict=False))
        texts = (writer_for(self.path, list(row.columns)).row(each) for each in (then, row.columns))
        return len({text.encode(errors="backslashreplace") for text in texts}) == 1

    def _continue_previous(self) -> None:
        previous = Manifest.read(self._manifest_path)
        if previous is None:
            return
        self._is_unhashed = previous.output_sha256 is None
        difference = self._difference(previous)
        if difference is None:
            self.manifest.seconds = previous.seconds
            self.manifest.checkpoints = previous.checkpoints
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
            raise self._refusal(difference)

    def _refusal(self, difference: str) -> ConfigError:
        return ConfigError(
            f"Cannot resume {self.path}: {difference}. Choose another output, or delete "
            "this one and keep the journal, which replays the calls that still match."
        )

    def _difference(self, previous: Manifest) -> str | None:
        now, then = self.manifest.settings, without_secrets(previous.settings)
        names = sorted(now | then, key=lambda name: name.endswith(_FINGERPRINT))
        for name in names:
            if name.endswith(_FINGERPRINT) and name in now and name in then:
                tag = name.removesuffix(_FINGERPRINT)
                if difference := _other_worker(tag, str(then[name]), str(now[name])):
                    return difference
            elif now.get(name) != then.get(name):
                return f"{name} was {then.get(name)!r} and is now {now.get(name)!r}"
        rows = previous.input_rows  # More may have been added at the end.
        if rows > len(self._prompts) or self._prompts.digest(rows) != previous.input_sha256:
            return f"it was made from other rows ({rows:,} of {previous.input})"
        served = self._checkpoints() if previous.checkpoints else {}
        if place := changed(previous.checkpoints, served):
            was, address = previous.checkpoints[place], place.rpartition(" at ")[2]
            return (
                f"{place} is another checkpoint now. The server showed {was}, and now shows "
                f"{served[place]}. If the weights are the same, add {_SAME_AS}{address}"
            )
        return None

    def _checkpoints(self) -> dict[str, str]:
        """What the workers' servers show now. One that is down shows nothing."""
        asking = [loop.spawn(shown_by(worker)) for worker in self._workers]
        shown = {place: each for done in asking for place, each in (done.result() or {}).items()}
        return {place: without_secrets(each) for place, each in shown.items()}


def _other_worker(tag: str, then: str, now: str) -> str | None:
    """Why the worker is not known to be the one that wrote the rows, and how to say that it is."""
    if culprit := culprit_in(now):
        cause = f"nothing tells whether the {tag} worker has changed, since it reaches {culprit}"
    elif as_name(then) != now:
        cause = f"{tag}{_FINGERPRINT} was {then!r} and is now {now!r}"
    else:
        return None
    before, after = _SERVED.fullmatch(then), _SERVED.fullmatch(now)
    if before and after and before[1] == after[1]:
        return f"{cause}. If it is the same model, add {_SAME_AS}{before[2]}"
    if not _HASH_OF_CODE.fullmatch(as_name(now)):
        return cause
    naming = HOW_TO_NAME.format(as_name(then))
    return f"{cause}. If it answers as it did, it resumes under its old name: {naming}"


def _values_of(stored: dict[str, Any], row: Row, prompts: Prompts) -> list[Any]:
    """What a stored row has in its input's columns. They come first, and a table has them all."""
    is_table = any(isinstance(value, Cell) for value in stored.values())
    by_name = dict(zip(prompts.columns, stored.values(), strict=False)) if is_table else stored
    return [by_name.get(name) for name in row.columns]


class _CatchingUp:
    """Writes to a draft, and to the file itself from the first row that the file lacks."""

    def __init__(self, path: Path, rows: int, before_publishing: Callable[[], None]) -> None:
        self._path = path
        self._draft = beside(path, ".partial")
        self._behind = rows
        self._before_publishing = before_publishing
        self._published = False
        self._file = self._draft.open("wb", buffering=0)

    @property
    def is_behind(self) -> bool:
        return self._behind > 0

    def write(self, text: str) -> None:
        """All of the text or none, so that a full disk leaves no torn row."""
        # Half a character becomes `\ud83d`, which is also how JSON spells it.
        start, rest = self._file.tell(), memoryview(text.encode(errors="backslashreplace"))
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            self._file.truncate(self._file.seek(start))
            raise

    def write_row(self, text: str) -> None:
        self.write(text)
        self._behind -= 1
        if self._behind < 0:
            self.publish()

    def publish(self) -> None:
        if not self._published:
            os.fsync(self._file.fileno())  # Or a power cut could leave neither file's rows.
            self._file.close()  # Windows cannot rename an open file, nor replace one.
            self._before_publishing()
            if self._path.exists():
                self._draft.chmod(self._path.stat().st_mode)
            self._draft.replace(self._path)
            self._file = self._path.open("ab", buffering=0)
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
