"""What runs in the engine's child process."""

import contextlib
import gc
import pickle
import threading
import traceback
from queue import SimpleQueue

from scaffold.core.base.channel import Channel
from scaffold.core.base.errors import ConfigError
from scaffold.workers.engine.engine import Engine
from scaffold.workers.engine.loading import load_model
from scaffold.workers.engine.messages import Command, Stop
from scaffold.workers.engine.options import Options
from scaffold.workers.engine.transport.process_link import undeliverable


def serve(channel: Channel) -> None:
    options: Options = channel.receive()
    try:
        if options.tensor_parallel > 1:
            from scaffold.workers.engine.transport.ranks import lead

            engine = lead(options, channel)
        else:
            engine = Engine(load_model(options), options)
    except ConfigError as error:  # Any other error reaches the parent as a traceback.
        error.add_note(traceback.format_exc())
        channel.send(error)
        return
    gc.freeze()  # Or each full collection would walk all that torch and the model have made.
    channel.send(engine.ready)
    inbox: SimpleQueue[list[Command]] = SimpleQueue()
    threading.Thread(target=_read, args=(channel, inbox), daemon=True).start()
    engine.serve(inbox, channel.send)


def _read(channel: Channel, inbox: SimpleQueue[list[Command]]) -> None:
    with contextlib.suppress(EOFError):
        while True:
            inbox.put(_unpack(channel))
    inbox.put([Stop()])


def _unpack(channel: Channel) -> list[Command]:
    commands = []
    for id, parcel in channel.receive():
        try:
            commands.append(pickle.loads(parcel))
        except Exception as error:
            channel.send(undeliverable(id, error))
    return commands
