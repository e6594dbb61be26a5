"""The pool's file: a line for each result, with an index on disk so that memory stays flat."""

import json
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from scaffold.core.base.errors import ConfigError, JournalError
from scaffold.core.base.scratch import scratch_table

_HEADER = b'{"format": "scaffold-pool", "version": 1}\n'
_KEY = re.compile(rb'\["(\w+)", ')


class SampleStore:
    """Results by key. A line that a crash tore is passed over, and its sample is drawn again."""

    def __init__(self, path: Path | None) -> None:
        self._name = path or "in the temporary folder"
        self._file: IO[bytes] = (
            tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            if path is None
            else path.open("a+b", buffering=0)
        )
        self._index = scratch_table("lines (key TEXT PRIMARY KEY, start INT, size INT, uses INT)")
        self._file.seek(0)
        with open(self._file.fileno(), "rb", closefd=False) as lines:
            line = lines.readline(len(_HEADER))
            is_ours, start = _HEADER.startswith(line), len(line)
            for line in lines if is_ours else ():
                if line.endswith(b"\n") and (found := _KEY.match(line)):
                    self._enter(found[1].decode(), start, len(line))
                start += len(line)
        if not is_ours:
            self.close()
            raise ConfigError(f"{path} is no pool that this release wrote. Choose another output.")
        if start < len(_HEADER):
            self._append(_HEADER[start:])
        elif not line.endswith(b"\n"):
            self._append(b"\n")

    def has(self, key: str) -> bool:
        return self._place(key) is not None

    def get(self, key: str) -> Any:
        if (place := self._place(key)) is not None:
            self._file.seek(place[0])
            with suppress(ValueError):
                return json.loads(self._file.read(place[1]))[1]
        return None

    def put(self, key: str, result: Any) -> None:
        line = json.dumps([key, result]).encode() + b"\n"
        self._enter(key, self._append(line), len(line))

    def use(self, key: str) -> bool:
        """Count a use of the result since the file was opened. True if it is not the first."""
        self._index.execute("UPDATE lines SET uses = uses + 1 WHERE key = ?", (key,))
        query = "SELECT 1 FROM lines WHERE key = ? AND uses > 1"
        return self._index.execute(query, (key,)).fetchone() is not None

    def close(self) -> None:
        self._file.close()
        self._index.close()

    def _place(self, key: str) -> Any:
        return self._index.execute("SELECT start, size FROM lines WHERE key = ?", (key,)).fetchone()

    def _enter(self, key: str, start: int, size: int) -> None:
        self._index.execute("REPLACE INTO lines VALUES (?, ?, ?, 0)", (key, start, size))

    def _append(self, line: bytes) -> int:
        try:
            self._file.seek(0, os.SEEK_END)
            rest = memoryview(line)
            while rest:
                rest = rest[self._file.write(rest) :]
            return self._file.tell() - len(line)
        except OSError as error:
            raise JournalError(
                f"Cannot write to the pool of samples {self._name}: {error.strerror}. "
                "Make room and run again to resume."
            ) from error
