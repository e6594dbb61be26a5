"""The socket, and the web server's life on it."""

import asyncio
import os
import socket
import time
from types import FrameType

import uvicorn

from scaffold.core.base.errors import ConfigError
from scaffold.server.app import create_app, is_loopback
from scaffold.server.service import Service

# After the drain, how long clients have to read that their requests were cancelled.
_LAST_SECONDS = 3


def bind(host: str, port: int) -> socket.socket:
    """Claim an address before the model loads. Connections are refused until a `Listener` runs."""
    sock = None
    try:
        # With the protocol spelt out, or asyncio would leave Nagle's delay on.
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0]
        )
        sock = socket.socket(family, kind, protocol)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        sock.bind(address)
    except OSError as error:
        if sock is not None:
            sock.close()
        raise ConfigError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Try another --port or --host."
        ) from None
    return sock


def is_local(sock: socket.socket) -> bool:
    return is_loopback(sock.getsockname()[0])


class Listener(uvicorn.Server):
    """Serves until SIGTERM or Ctrl-C, and then gives what it has admitted `drain_seconds` to end.

    A second signal cancels those requests at once.
    """

    def __init__(
        self,
        service: Service,
        sock: socket.socket,
        *,
        api_key: str | None,
        drain_seconds: float,
        key_may_be_known: bool = False,
    ) -> None:
        host, port = sock.getsockname()[:2]
        self.url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        local_only = is_local(sock) and (api_key is None or key_may_be_known)
        config = uvicorn.Config(
            create_app(service, api_key=api_key, local_only=local_only),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            # Longer than clients keep an idle connection, or we might close one as it is reused.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=int(drain_seconds) + _LAST_SECONDS + 2,
        )
        super().__init__(config)
        self._service = service
        self._socket = sock
        self._drain_seconds = drain_seconds
        # For each connection with unsent bytes: how many, and when its client last took any.
        self._unsent: dict[asyncio.Transport, tuple[int, float]] = {}
        sock.listen(config.backlog)

    def listen(self) -> None:
        self.run([self._socket])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own would raise the signal again at the end, before the workers have stopped.
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._give_up)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain_seconds, self._give_up)
        await super().shutdown(sockets)

    async def on_tick(self, counter: int) -> bool:
        """Drop the clients that have stopped reading. Only a transport can: ASGI has no abort."""
        now, before, self._unsent = time.monotonic(), self._unsent, {}
        for transport in self._transports():
            if size := transport.get_write_buffer_size():
                earlier, since = before.get(transport, (size, now))
                since = now if size < earlier else since
                self._unsent[transport] = (size, since)
                if now - since > self._service.limits.stall_seconds:
                    transport.abort()
        return await super().on_tick(counter)

    def _give_up(self) -> None:
        self._service.cancel_all()
        asyncio.get_running_loop().call_later(_LAST_SECONDS, self._drop_all)

    def _drop_all(self) -> None:
        """Or uvicorn would cancel the responses, and log a traceback for each."""
        for transport in self._transports():
            transport.abort()

    def _transports(self) -> list[asyncio.Transport]:
        return [connection.transport for connection in self.server_state.connections]
