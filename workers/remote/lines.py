"""A connection that also reads a stream of one JSON object a line, as Ollama sends."""

from collections.abc import AsyncGenerator

from scaffold.workers.remote.connection import _NETWORK_FAULTS, Connection, Json, _cause
from scaffold.workers.remote.errors import Transient


class LineConnection(Connection):
    async def stream_lines(self, route: str, body: Json) -> AsyncGenerator[list[Json], None]:
        """The reply's objects, as many at a time as have arrived."""
        response = await self._send(route, body, stream=True)
        try:
            rest = b""
            async for data in response.aiter_bytes():
                *lines, rest = (rest + data).split(b"\n")
                yield [self._parse(line) for line in lines if line.strip()]
            if rest.endswith(b"}"):
                yield [self._parse(rest)]
        except _NETWORK_FAULTS as error:
            raise Transient(self.tell(f"broke off its reply: {_cause(error)}")) from None
        finally:
            await response.aclose()
