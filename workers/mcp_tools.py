"""The tools of a Model Context Protocol server."""

import asyncio
import hashlib
import os
import shlex
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio

from scaffold.core.base.errors import ConfigError, WorkerError, check_seconds, describe
from scaffold.core.contracts.tasks import ToolCallTask, ToolListTask
from scaffold.core.contracts.tools import Schema, to_json, tool_schema
from scaffold.core.contracts.worker import Worker
from scaffold.core.identity.files import digest_files, module_files
from scaffold.core.identity.walk import SECRET_NAME

try:
    import httpx2
    from mcp import Client, StdioServerParameters, stdio_client, types
    from mcp.client.streamable_http import streamable_http_client
except ImportError as error:
    raise ImportError("MCPWorker needs the `mcp` extra: pip install 'mcp>=2.4'") from error

# How long a server that left a call unanswered has to show that it still works.
PROBE_SECONDS = 5.0

Transport = AbstractAsyncContextManager[Any]


class MCPWorker(Worker):
    """Answers `ToolListTask` and `ToolCallTask`. A tool's error is raised as a `WorkerError`.

    A server that is found dead or frozen is replaced before the next task. No call is ever sent
    twice, since it may have had its effect.

    Args:
        server: A command to start and talk to over stdio, or the URL of a streamable HTTP server.
        env: Variables for the command. It inherits only a few, such as `PATH` and `HOME`.
        cwd: The command's working directory.
        headers: HTTP headers, such as `Authorization`.
        connect_timeout: Seconds that the server has to come up, and to list its tools.
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        connect_timeout: float | None = 60.0,
    ) -> None:
        check_seconds("connect_timeout", connect_timeout)
        self._transport: Callable[[], Transport]
        self._files: list[Path] = []
        if isinstance(server, str) and server.startswith(("http://", "https://")):
            if env is not None or cwd is not None:
                raise ConfigError("env and cwd are for a command, and this MCP server is a URL.")
            self._name = urlsplit(server).netloc.rpartition("@")[2]  # The rest may hold a secret.
            self._transport = partial(_over_http, server, _checked(headers or {}))
        else:
            words = _split(server) if isinstance(server, str) else list(map(str, server))
            if not words or headers is not None:
                raise ConfigError("MCPWorker takes a command, or a URL with optional headers.")
            self._name = words[0]
            folder = None if cwd is None else os.fspath(cwd)
            self._files = _files_of(words, Path(folder or ""))
            variables = {name: str(value) for name, value in (env or {}).items()}
            command = StdioServerParameters(
                command=words[0], args=words[1:], env=variables, cwd=folder
            )
            # A notebook's sys.stderr is no file that a child could inherit.
            self._transport = partial(stdio_client, command, sys.__stderr__ or sys.stderr)
        self._digest = _digest((server, env, cwd))
        self._headers = sorted(
            pair for pair in (headers or {}).items() if not SECRET_NAME.fullmatch(pair[0])
        )
        self._launched: list[str] = []  # The files' hashes when the server last started.
        self._timeout = connect_timeout
        self._link: _Link | None = None
        self._stopped = False

    @property
    def fingerprint(self) -> str:
        files = digest_files(self._files)
        if self._link is not None and not self._link.ended and files != self._launched:
            files += self._launched  # The server may run the old code and read the new data.
        more = [*files, *self._headers]
        return f"mcp-{self._digest}-{_digest(more)}" if more else f"mcp-{self._digest}"

    async def start(self) -> None:
        self._link = None  # A forked child inherits its parent's.

    async def stop(self) -> None:
        self._stopped = True
        if self._link is not None:
            await self._link.close()

    async def run_task(self, task: Any) -> Any:
        if isinstance(task, ToolListTask):
            if self._link is not None and self._link.client is not None:
                # The server may have died while idle, and a list is safe to ask for again.
                with suppress(WorkerError):
                    return await self._list_tools()
            return await self._list_tools()
        if not isinstance(task, ToolCallTask):
            raise WorkerError(f"MCPWorker lists and calls tools, and got a {type(task).__name__}.")
        async with self._client() as client:
            result = await client.call_tool(task.name, task.arguments)
        if result.is_error:
            raise WorkerError(_as_text(result) or f"The tool {task.name} failed.")
        return _as_text(result)

    async def _list_tools(self) -> list[Schema]:
        tools: dict[str, types.Tool] = {}
        cursors: list[str | None] = []  # Only None ends a list. An empty cursor is a cursor.
        cursor = None
        async with self._client() as client:
            with anyio.fail_after(self._timeout):
                while cursor not in cursors:
                    cursors.append(cursor)
                    page = await client.list_tools(cursor=cursor)
                    tools |= {tool.name: tool for tool in page.tools}
                    cursor = page.next_cursor
        return [
            tool_schema({"name": name, "description": t.description, "parameters": t.input_schema})
            for name, t in tools.items()
        ]

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[Client]:
        """A working client. If its use fails or is cancelled, the server is put in doubt."""
        link, client = await self._connect()
        try:
            yield client
        except asyncio.CancelledError:
            link.doubt()
            raise
        except Exception as error:
            link.doubt()
            raise WorkerError(f"The MCP server {self._name} failed: {_cause(error)}") from error

    async def _connect(self) -> tuple["_Link", Client]:
        while not self._stopped:
            if self._link is None or self._link.ended:
                self._launched = digest_files(self._files)
                self._link = _Link(self._transport(), self._timeout)
            link = self._link
            await link.settled.wait()
            if link.client is None:
                raise WorkerError(f"Cannot connect to the MCP server {self._name}: {link.failure}")
            if link.settled.is_set() and not link.ended:
                return link, link.client
        raise WorkerError("This MCPWorker was shut down. Make a new one.")


class _Link:
    """One connection, kept by a task of its own: the client must end in the task that began it.

    `settled` is clear while the server is starting or in doubt.
    """

    def __init__(self, transport: Transport, timeout: float | None) -> None:
        self.client: Client | None = None
        self.settled = asyncio.Event()
        self.ended = False
        self.failure = "it did not answer in time."
        self._doubted = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + (timeout or float("inf")))
        self._keeper = asyncio.create_task(self._keep(transport))

    def doubt(self) -> None:
        if not self.ended:
            self.settled.clear()
            self._doubted.set()

    async def close(self) -> None:
        self._scope.cancel()
        await self._keeper

    async def _keep(self, transport: Transport) -> None:
        try:
            with self._scope:
                # Only a result's text is used, so a flaw in its structured twin is no failure.
                client = Client(transport, cache=None, validate_tool_results=False)
                async with client as self.client:
                    while True:
                        self._scope.deadline = float("inf")
                        self.settled.set()
                        await self._doubted.wait()
                        # On the outer scope, since ending a session waits for the server too.
                        self._scope.deadline = anyio.current_time() + PROBE_SECONDS
                        await client.list_tools()
                        self._doubted.clear()
        except Exception as error:
            self.failure = _cause(error)
        finally:
            self.ended = True
            self.settled.set()


def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()


def _files_of(words: list[str], folder: Path) -> list[Path]:
    """The files that a command may run or read: its words, and the module after `-m`."""
    files = [folder / word.rpartition("=")[2] for word in words]
    for flag, module in pairwise(words):
        if flag == "-m":
            files += module_files(f"{module}.__main__", folder)
    return [file for file in files if file != Path(sys.executable)]


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise ConfigError(f"The MCP server's command cannot be read: {error}.") from None


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    """The HTTP client's own error would quote the value, which may be a secret."""
    for name, value in headers.items():
        is_text = isinstance(value, str) and value.isascii() and value.isprintable()
        if not is_text or value != value.strip():
            raise ConfigError(f"The header {name} must be one line of ASCII, with no outer spaces.")
    return dict(headers)


@asynccontextmanager
async def _over_http(url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
    # No limits here: a call's time is the caller's to say, and over stdio a result has any size.
    hooks = {"response": [_refuse_401]}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=None, event_hooks=hooks) as http,
        streamable_http_client(
            url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


async def _refuse_401(response: httpx2.Response) -> None:
    """The MCP client would say only that the server returned an error."""
    if response.status_code == 401:
        raise WorkerError("it wants credentials (HTTP 401). Check the Authorization header.")


def _as_text(result: types.CallToolResult) -> str:
    parts = []
    for block in result.content:
        text = getattr(getattr(block, "resource", block), "text", None)
        parts.append(f"[{getattr(block, 'uri', block.type)}]" if text is None else text)
    if not parts and result.structured_content is not None:
        return to_json(result.structured_content)
    return "\n".join(parts)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return describe(error)
