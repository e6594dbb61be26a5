"""The messages between a process and its child. child.py starts the child."""

import os
import pickle
import select
import struct
import threading
import time
from io import FileIO
from typing import Any

_HEADER = struct.Struct("!Q")


class Channel:
    """Pickled messages over two pipes, for any number of threads.

    A time-out raises `TimeoutError` and loses nothing: the next call in that direction first
    finishes the message under way. Once the other end has gone, calls raise `EOFError`.
    """

    def __init__(self, reader: FileIO, writer: FileIO) -> None:
        self._reader, self._writer = reader, writer
        self._inbox, self._outbox = bytearray(), bytearray()
        self._reading, self._writing = threading.Lock(), threading.Lock()
        for pipe in (reader, writer):
            os.set_blocking(pipe.fileno(), False)

    def send(self, message: object, timeout: float | None = None) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        deadline = _Deadline(timeout)
        deadline.acquire(self._writing)
        try:
            self._outbox += _HEADER.pack(len(data)) + data
            while self._outbox:
                deadline.wait(self._writer, select.POLLOUT)
                del self._outbox[: self._writer.write(self._outbox) or 0]
        except BrokenPipeError:
            raise EOFError("The other process has ended.") from None
        finally:
            self._writing.release()

    def receive(self, timeout: float | None = None) -> Any:
        deadline = _Deadline(timeout)
        deadline.acquire(self._reading)
        try:
            self._fill(_HEADER.size, deadline)
            end = _HEADER.size + _HEADER.unpack_from(self._inbox)[0]
            self._fill(end, deadline)
            data = self._inbox[_HEADER.size : end]
            del self._inbox[:end]
        finally:
            self._reading.release()
        return pickle.loads(data)

    def close(self) -> None:
        """Close both pipes. End the other side first, so that calls in other threads return."""
        for lock, pipe in ((self._reading, self._reader), (self._writing, self._writer)):
            # A signal handler may be calling this above the very call that holds the lock.
            if lock.acquire(timeout=1):
                pipe.close()
                lock.release()

    def _fill(self, size: int, deadline: "_Deadline") -> None:
        while len(self._inbox) < size:
            deadline.wait(self._reader, select.POLLIN)
            chunk = self._reader.read(1 << 16)
            if chunk == b"":
                raise EOFError("The other process has ended.")
            self._inbox += chunk or b""


class _Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._start = time.monotonic()

    def acquire(self, lock: threading.Lock) -> None:
        if not lock.acquire(timeout=self._left()):
            raise self._expired()

    def wait(self, pipe: FileIO, event: int) -> None:
        if pipe.closed:
            raise EOFError("The channel is closed.")
        poll = select.poll()  # select.select fails on descriptors above 1023
        poll.register(pipe, event)
        if not poll.poll(None if self._timeout is None else 1000 * self._left()):
            raise self._expired()

    def _left(self) -> float:
        if self._timeout is None:
            return -1
        return max(0.0, self._start + self._timeout - time.monotonic())

    def _expired(self) -> TimeoutError:
        return TimeoutError(f"The other process did not respond within {self._timeout} s.")
