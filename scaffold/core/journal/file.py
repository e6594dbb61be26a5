"""The journal's file: append-only lines, with an index of them by request that is kept on disk."""

import codecs
import contextlib
import json
import os
import re
import sqlite3
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from scaffold.core.base.errors import ConfigError, JournalError
from scaffold.core.base.loop import logger
from scaffold.core.base.scratch import scratch_table
from scaffold.core.journal.records import FORMAT, VERSION, Record, from_line, to_line

_HEADER = to_line({"format": FORMAT, "version": VERSION})
# Opening reads no more of a line than this, which is many times faster than parsing it.
_REQUEST = re.compile(rb'"request":\s*"([\w-]+)"')
_OLDER = re.compile(rb'"version":\s*(1)\b')
# Windows forbids reading a locked byte, so the lock is on one that no journal reaches.
_LOCKED_BYTE = 1 << 40
SYNC_SECONDS = 2.0

_open_files: weakref.WeakSet[FileIO] = weakref.WeakSet()


class JournalReader:
    """A journal as it was when opened. Reading needs no lock, since lines never change."""

    _MODE = "r"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._size = 0  # Where the last whole line ends.
        self._warned: set[str] = set()
        self._older_at: int | None = None  # Where the header says that the version is 1.
        try:
            if self.path.exists() and not self.path.is_file():
                raise ConfigError(f"The journal {self.path} must be a regular file.")
            with contextlib.ExitStack() as undo:
                self._file = undo.enter_context(FileIO(self.path, self._MODE))
                self._index = scratch_table(
                    "lines (request TEXT, start INT, size INT, PRIMARY KEY (request, start))"
                )
                undo.callback(self._index.close)
                self._open(undo)
                self._release = weakref.finalize(self, undo.pop_all().close)
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"Cannot open the journal {self.path}: {_cause(error)}.") from error
        self._release.atexit = False  # The loop's thread may be writing until the very end.

    def requests(self) -> Iterator[str]:
        """The keys of the requests, in the order of their first lines."""
        query = "SELECT request FROM lines GROUP BY request ORDER BY min(start)"
        return (request for (request,) in self._index.execute(query))

    def records(self, request: str) -> list[Record]:
        """A request's records, oldest first."""
        query = "SELECT start, size FROM lines WHERE request = ? ORDER BY start"
        records = []
        for start, size in self._index.execute(query, (request,)).fetchall():
            self._file.seek(start)
            try:
                records.append(from_line(self._file.read(size)))
            except (ValueError, RecursionError):
                self._skip(start)
        return records

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", message)

    def close(self) -> None:
        self._release()

    def _open(self, undo: contextlib.ExitStack) -> None:
        self._file.seek(0)
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            header = lines.readline(4096)
            if not header.endswith(b"\n") and _HEADER.startswith(header.replace(b"1", b"2")):
                # Empty, or torn.
                return
            self._check_header(header)
            self._size = len(header)
            self._index.executemany("INSERT INTO lines VALUES (?, ?, ?)", self._scan(lines))

    def _check_header(self, line: bytes) -> None:
        if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise ConfigError(f"{self.path} is UTF-16 text, but a journal is UTF-8.")
        header = _parse(line)
        is_ours = isinstance(header, dict) and header.get("format") == FORMAT
        version = header.get("version") if isinstance(header, dict) else None
        if not is_ours or not isinstance(version, int | float):
            raise ConfigError(
                f"{self.path} is not a journal: its first line is not a journal's header. "
                "The file was left as it is."
            )
        if older := _OLDER.search(line):
            self._older_at = older.start(1)
        if version not in (1, VERSION):
            raise ConfigError(
                f"The journal {self.path} has format version {version!r}, and this release reads "
                f"versions 1 and {VERSION}. Upgrade scaffold, or use another file."
            )

    def _scan(self, lines: Iterator[bytes]) -> Iterator[tuple[str, int, int]]:
        for line in lines:
            if not line.endswith(b"\n") and _parse(line) is None:  # Torn by a crash.
                return
            if found := _REQUEST.search(line):
                yield found[1].decode(), self._size, len(line)
            elif line.strip():
                self._skip(self._size)
            self._size += len(line)

    def _skip(self, start: int) -> None:
        self.warn_once(
            "damage",
            f"The journal {self.path} has a damaged line at byte {start}. Such lines are skipped.",
        )


class Journal(JournalReader):
    """A journal that one run appends to. Used on the loop only, once it is open."""

    _MODE = "a+"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._unwritten: deque[tuple[str, bytes]] = deque()
        with contextlib.suppress(OSError):  # Opening the file names the cause.
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        super().__init__(path)

    def append(self, *records: Record) -> None:
        """Write records. After a `JournalError` they are kept, and the next call tries again."""
        if self._file.closed:  # A task that ignored its cancellation has ended at last.
            return
        self._unwritten.extend((record["request"], to_line(record)) for record in records)
        try:
            while self._unwritten:
                self._upgrade()
                request, line = self._unwritten[0]
                start = self._write(line)
                self._unwritten.popleft()
                self._index.execute(
                    "INSERT INTO lines VALUES (?, ?, ?)", (request, start, len(line))
                )
        except (OSError, sqlite3.Error) as error:
            raise JournalError(
                f"Cannot write to the journal {self.path}: {_cause(error)}. "
                "What it holds is intact. Make room and run again to resume."
            ) from error

    def close(self) -> None:
        if not self._file.closed:
            with contextlib.suppress(JournalError):  # The requests concerned have reported it.
                self.append()
            self._closed.set()
            self._syncer.join()  # A sync under way holds the file open, and with it the lock.
            with contextlib.suppress(OSError):
                os.fsync(self._file.fileno())
        super().close()

    def _open(self, undo: contextlib.ExitStack) -> None:
        _open_files.add(self._file)
        self._lock(undo)
        super()._open(undo)
        if self._file.seek(0, os.SEEK_END) > self._size:
            self._file.truncate(self._size)
        if not self._size:
            self._write(_HEADER)
        self._file.seek(self._size - 1)
        if self._file.read(1) != b"\n":
            self._write(b"\n")
        self._closed = closed = threading.Event()
        undo.callback(closed.set)  # For a journal that is dropped without `close`.
        self._syncer = threading.Thread(
            target=_keep_synced, args=(self._file, closed), name="scaffold-journal", daemon=True
        )
        self._syncer.start()

    def _upgrade(self) -> None:
        """Raise an old header's version, or its own release would misread the lines to come."""
        if self._older_at is not None:
            with self.path.open("r+b") as file:  # Our own handle can only append.
                file.seek(self._older_at)
                file.write(str(VERSION).encode())
            self._older_at = None

    def _lock(self, undo: contextlib.ExitStack) -> None:
        """The system drops this lock with the process, so a crash leaves nothing to clean up."""
        try:
            if sys.platform == "win32":
                import msvcrt

                self._file.seek(_LOCKED_BYTE)
                msvcrt.locking(self._file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise self._in_use() from None
        except OSError:  # Some cluster file systems have no locks.
            self._lock_by_marker(undo)

    def _lock_by_marker(self, undo: contextlib.ExitStack) -> None:
        """The marker names its process and host, so that host takes it over after a crash."""
        from filelock import SoftFileLock, Timeout

        marker = f"{self.path.resolve()}.lock"
        try:
            # Taking over from a dead process can take a second try.
            undo.enter_context(SoftFileLock(marker, timeout=0.2, thread_local=False))
        except Timeout:
            raise self._in_use(
                f" If it ran on another machine and died, delete {marker}."
            ) from None

    def _in_use(self, more: str = "") -> ConfigError:
        return ConfigError(
            f"The journal {self.path} is in use by another run. Wait for that to end "
            f"(in this process, call its shutdown()), or use another file.{more}"
        )

    def _write(self, line: bytes) -> int:
        """Append a whole line or nothing, and return where it starts."""
        start, rest = self._size, memoryview(line)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            self._file.truncate(start)
            raise
        self._size += len(line)
        return start


def _keep_synced(file: FileIO, closed: threading.Event) -> None:
    """Bound what a power cut can lose. A sync can take seconds, so it is kept off the loop."""
    synced, warned = 0, False
    while not closed.wait(SYNC_SECONDS):
        try:
            if (size := os.fstat(file.fileno()).st_size) != synced:
                os.fsync(file.fileno())
                synced = size
        except (OSError, ValueError) as error:
            if not (warned or closed.is_set()):
                warned = True
                logger.warning("Cannot sync %s (%s). A power cut may lose lines.", file.name, error)


def _parse(line: bytes) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _cause(error: Exception) -> str:
    if isinstance(error, sqlite3.Error):
        return f"its index in the temporary folder failed ({error})"
    return getattr(error, "strerror", None) or str(error)


def _close_after_fork() -> None:
    # A fork's copy of the file would hold the lock after this process has been killed.
    for file in _open_files:
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_after_fork)
