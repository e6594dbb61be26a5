"""The engine on a thread of this process."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from scaffold.core.base.errors import WorkerError, describe
from scaffold.core.base.loop import logger
from scaffold.workers.engine.engine import Engine
from scaffold.workers.engine.messages import Command, Ready, Stop
from scaffold.workers.engine.transport.client import Listener
from scaffold.workers.engine.transport.interpreter import quick_turns


class ThreadLink:
    def __init__(self, make_engine: Callable[[], Engine], listener: Listener) -> None:
        self._inbox: SimpleQueue[list[Command]] = SimpleQueue()
        ready: Future[Ready] = Future()
        self._thread = threading.Thread(
            target=self._run,
            args=(make_engine, listener, ready),
            name="scaffold-engine",
            daemon=True,
        )
        self._thread.start()
        try:
            self.ready = ready.result()
        except BaseException:
            self.close()
            raise

    def send(self, commands: list[Command]) -> None:
        self._inbox.put(commands)

    def close(self) -> None:
        """Wait for the step under way: Python aborts if it exits while torch is at work."""
        self._inbox.put([Stop()])
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(
        self, make_engine: Callable[[], Engine], listener: Listener, ready: Future[Ready]
    ) -> None:
        try:
            engine = make_engine()
        except BaseException as error:
            ready.set_exception(error)
            return
        ready.set_result(engine.ready)
        try:
            engine.serve(self._inbox, listener, quick_turns)
        except BaseException as error:
            logger.exception("The engine has stopped.")
            listener(WorkerError(f"The engine has stopped: {describe(error)}"))
