"""Run a function in a fresh interpreter that can be killed and cannot outlive this process.

`multiprocessing` will not do: `fork` is unsafe beside threads, and `spawn` runs the user's
`__main__` again.

Every child has a guard, a shell in the same process group that waits on a pipe which only the
parent can write to. However the parent ends, the pipe closes and the guard kills the group. That
needs no help from a child that is stuck holding the GIL and, unlike PR_SET_PDEATHSIG, does not
fire when the thread that started the child ends. The group also keeps the terminal's Ctrl-C away.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import weakref
from io import FileIO
from typing import Any, Self

from scaffold.core.base.channel import Channel
from scaffold.core.base.errors import ConfigError, WorkerError

_GUARD = "trap '' HUP INT TERM; read _; kill -s KILL 0"

# `scaffold` is loaded by location, since any file of that name on the path beats an editable
# install. The traceback is cut to what a pipe holds, and os._exit waits for no stray thread.
_BOOT = """\
import sys
_, target, reader, writer, errors, package, *sys.path[:] = sys.argv
del sys.argv[1:]
import os, pkgutil, traceback
from importlib.util import module_from_spec, spec_from_file_location
status = 1
try:
    spec = spec_from_file_location("scaffold", package)
    sys.modules["scaffold"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["scaffold"])
    from scaffold.core.base.child import _connect
    channel = _connect(int(reader), int(writer))
    pkgutil.resolve_name(target)(channel)
    status = 0
except BaseException:
    os.set_blocking(int(errors), False)
    os.write(int(errors), traceback.format_exc().encode(errors="replace")[-16000:])
finally:
    os._exit(status)
"""

_pipes: weakref.WeakSet[FileIO] = weakref.WeakSet()
_no_fork = threading.RLock()


class Child:
    """A process that runs `function(channel)`, where `target` is `"package.module:function"`.

    `send` and `receive` are those of `Channel`, but raise `WorkerError` once the child has ended,
    with its traceback if it raised. What the child prints goes to standard error. It is killed,
    with any processes it started, by `kill`, the end of a `with` block, garbage collection or exit.
    """

    def __init__(self, target: str) -> None:
        if os.name != "posix":
            raise ConfigError(f"{target} needs a POSIX child process. On Windows, use WSL.")
        self.target = target
        self._owner = os.getpid()
        self._traceback = b""
        self._reporting = threading.RLock()  # a signal handler may kill while it is held
        try:
            with _no_fork:
                self._start()
        except OSError as error:
            raise WorkerError(
                f"Could not start {sys.executable!r} to run {target}: {error}. "
                "Check sys.executable and the limits on processes and open files."
            ) from error

    def _start(self) -> None:
        watched, lifeline = _pipe()
        child_reader, writer = _pipe()
        reader, child_writer = _pipe()
        self._errors, child_errors = _pipe()
        self._channel = Channel(reader, writer)
        os.set_blocking(self._errors.fileno(), False)
        with watched, child_reader, child_writer, child_errors, contextlib.ExitStack() as undo:
            for pipe in (lifeline, reader, writer, self._errors):
                undo.enter_context(pipe)
            guard = subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=watched, process_group=0)
            processes = [guard]
            ends = (self._channel, lifeline, self._errors)
            self._stop = weakref.finalize(
                self, _stop, self._owner, processes, ends, self._reporting
            )
            undo.callback(self._stop)
            fds = (child_reader.fileno(), child_writer.fileno(), child_errors.fileno())
            package = str(sys.modules["scaffold"].__file__)
            arguments = [self.target, *map(str, fds), package, *_import_path()]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2 if sys.__stderr__ else subprocess.DEVNULL,
                pass_fds=fds,
                process_group=guard.pid,
            )
            processes.append(self._process)
            undo.pop_all()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        """False in a fork of the parent too, which has to start a child of its own."""
        return os.getpid() == self._owner and self._process.poll() is None

    @property
    def returncode(self) -> int | None:
        """The exit status, or minus the signal that ended the child; `None` while it runs."""
        return self._process.poll()

    def send(self, message: object, timeout: float | None = None) -> None:
        self._check_owner()
        try:
            self._channel.send(message, timeout)
        except EOFError:
            raise self._ended() from None

    def receive(self, timeout: float | None = None) -> Any:
        self._check_owner()
        try:
            return self._channel.receive(timeout)
        except EOFError:
            raise self._ended() from None

    def kill(self) -> None:
        """End the child now. Threads that wait on it get `WorkerError`."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def _check_owner(self) -> None:
        if os.getpid() != self._owner:
            raise WorkerError(
                f"The process that runs {self.target} was started before a fork and belongs to "
                f"process {self._owner}. Start a new one in this process."
            )

    def _ended(self) -> WorkerError:
        # The pipes close a moment before the status can be read.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        with self._reporting, contextlib.suppress(ValueError):  # `kill` has closed the pipe
            self._traceback += self._errors.read() or b""
        if self._traceback:
            details = self._traceback.decode(errors="replace")
            return WorkerError(f"{self.target} failed in its child process:\n{details}")
        code = self.returncode
        if code is None:
            how = "closed its channel"
        elif code < 0:
            how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        else:
            how = f"exited with status {code}"
        return WorkerError(
            f"The process that runs {self.target} {how}. Its output, if any, is on standard error."
        )


def _pipe() -> tuple[FileIO, FileIO]:
    import fcntl  # Windows has none, and must still be able to import this module

    ends = []
    for fd, mode in zip(os.pipe(), "rw", strict=True):
        # With a standard stream closed, the pipe takes its number and the child would replace it.
        with FileIO(fd, mode):
            ends.append(FileIO(fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3), mode))
    _pipes.update(ends)
    return ends[0], ends[1]


def _import_path() -> list[str]:
    """Our import path, with the user's folders last so that their files shadow nothing."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    own = {os.path.realpath("."), os.path.dirname(os.path.realpath(script)) if script else ""}
    path = [entry for entry in sys.path if isinstance(entry, str)]
    return sorted(path, key=lambda entry: os.path.realpath(entry) in own)


def _stop(
    owner: int,
    processes: list[subprocess.Popen[bytes]],
    ends: tuple[Channel | FileIO, ...],
    reporting: contextlib.AbstractContextManager[object],
) -> None:
    if os.getpid() != owner:
        for process in processes:
            process.poll()  # Popen learns that it is not ours, and does not warn that it runs
        return
    # The guard is reaped only here, so the group's id cannot have passed to a stranger.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(processes[0].pid, signal.SIGKILL)
    with reporting:  # another thread may be reading the traceback
        for end in ends:
            end.close()
    for process in processes:
        # A process inside a driver call can take long to die, and must not hold up the exit.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)


def _connect(reader: int, writer: int) -> Channel:
    """The child's side of the start-up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # for tools that signal a whole process tree
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # or a print could suspend this background group
    pipes = FileIO(reader, "r"), FileIO(writer, "w")
    for pipe in pipes:
        os.set_inheritable(pipe.fileno(), False)
    _pipes.update(pipes)
    return Channel(*pipes)


def _after_fork() -> None:
    # A fork's copies of the pipes would hide each side's death from the other.
    for pipe in _pipes:
        pipe.close()
    global _no_fork
    _no_fork = threading.RLock()


if os.name == "posix":
    os.register_at_fork(
        before=lambda: _no_fork.acquire(),
        after_in_parent=lambda: _no_fork.release(),
        after_in_child=_after_fork,
    )
