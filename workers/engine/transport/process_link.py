"""The engine in a child process. This side loads neither torch nor the model."""

import contextlib
import os
import pickle
import threading
from queue import SimpleQueue

from scaffold.core.base.child import Child
from scaffold.core.base.errors import ConfigError, WorkerError, describe
from scaffold.workers.engine.messages import Command, Event, Ready, Report, Stop, Update
from scaffold.workers.engine.options import Options
from scaffold.workers.engine.transport.client import Listener


class ProcessLink:
    def __init__(self, options: Options, listener: Listener) -> None:
        if not isinstance(options.model, str | os.PathLike):
            raise ConfigError(
                "With process or tensor_parallel the child loads the model, so pass a hub name or "
                "a folder. update_weights(state_dict) sends it new weights."
            )
        self._listener = listener
        self._outbox: SimpleQueue[list[Command] | Stop] = SimpleQueue()
        self._child = Child("scaffold.workers.engine.transport.process_main:serve")
        try:
            self.ready = self._shake_hands(options)
        except BaseException:
            self._child.kill()
            raise
        # Pipes block, and the loop must not.
        for target in (self._write, self._read):
            threading.Thread(target=target, name="scaffold-engine-pipe", daemon=True).start()

    def send(self, commands: list[Command]) -> None:
        self._outbox.put(commands)

    def close(self) -> None:
        self._outbox.put(Stop())
        self._child.kill()

    def _shake_hands(self, options: Options) -> Ready:
        try:
            self._child.send(options)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigError(f"The arguments cannot go to a child: {describe(error)}") from None
        reply: Ready | Exception = self._child.receive()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _write(self) -> None:
        with contextlib.suppress(WorkerError):  # The reader reports it.
            while self._post(self._outbox.get()):
                pass

    def _post(self, commands: list[Command] | Stop) -> bool:
        """False at `Stop`. Not within `_write`, whose variables would keep an update's weights."""
        if isinstance(commands, Stop):
            return False
        parcels = []
        for command in commands:
            if not isinstance(command, Stop):
                try:  # One by one, so that a task which cannot travel fails alone.
                    parcels.append((command.id, pickle.dumps(_on_the_host(command))))
                except Exception as error:
                    self._listener(undeliverable(command.id, error))
        self._child.send(parcels)
        return True

    def _read(self) -> None:
        news: Report | WorkerError
        while True:
            try:
                news = self._child.receive()
            except WorkerError as error:
                news = WorkerError(f"The engine has stopped. {error}")
            self._listener(news)
            if isinstance(news, WorkerError):
                self.close()
                return


def _on_the_host(command: Command) -> Command:
    """A pickled tensor returns to its GPU, which is full, and a view brings its whole base."""
    if not isinstance(command, Update) or command.state_dict is None:
        return command
    weights = {
        name: value.detach().to("cpu", copy=True) if hasattr(value, "detach") else value
        for name, value in command.state_dict.items()
    }
    return command._replace(state_dict=weights)


def undeliverable(id: int, error: Exception) -> Report:
    failure = ConfigError(f"This cannot be sent to the engine's process: {describe(error)}")
    return Report([Event(id, outcome=failure)], None, {})
