"""Bookkeeping that grows with the number of requests, kept on disk so that memory stays flat."""

import sqlite3
from collections import Counter

_IN_MEMORY = 4096


def scratch_table(definition: str) -> sqlite3.Connection:
    """A private database with one table. It takes 2 MB of memory, and leaves no file behind."""
    database = sqlite3.connect("", check_same_thread=False)  # Its owners use one thread at a time.
    database.execute("PRAGMA journal_mode = OFF")
    database.execute(f"CREATE TABLE {definition} WITHOUT ROWID")
    return database


class Occurrences:
    """Counts how often each key has come. Most calls see a few keys, and never touch the disk."""

    def __init__(self) -> None:
        self._recent: Counter[bytes] = Counter()
        self._older: sqlite3.Connection | None = None

    def add(self, key: bytes) -> int:
        """Count the key, and return how often it came before."""
        before = self._recent[key]
        if not before and self._older is not None:
            row = self._older.execute("SELECT times FROM seen WHERE key = ?", (key,)).fetchone()
            before = row[0] if row else 0
        self._recent[key] = before + 1
        if len(self._recent) >= _IN_MEMORY:
            self._older = self._older or scratch_table("seen (key BLOB PRIMARY KEY, times INT)")
            self._older.executemany("REPLACE INTO seen VALUES (?, ?)", sorted(self._recent.items()))
            self._recent.clear()
        return before

    def __del__(self) -> None:
        if self._older is not None:
            self._older.close()
