"""The socket, and the web server's life on it."""

import asyncio
import os
import socket
from types import FrameType

import uvicorn

from scaffold.core.base.errors import ConfigError
from scaffold.server.app import create_app, is_loopback
from scaffold.server.service import Service

# After the drain, how long clients have to read that their requests were cancelled.
_LAST_SECONDS = 5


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
            timeout_graceful_shutdown=int(drain_seconds) + _LAST_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._socket = sock
        self._drain_seconds = drain_seconds
        sock.listen(config.backlog)

    def listen(self) -> None:
        self.run([self._socket])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own would raise the signal again at the end, before the workers have stopped.
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._service.cancel_all)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain_seconds, self._service.cancel_all)
        await super().shutdown(sockets)
