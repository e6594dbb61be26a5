"""HTTP to one server: JSON in, JSON or a stream of it out, and errors that are safe to show.

The openai package brings the transport, its usual headers and proxies. Its typed layer is passed
by, since it walks every body, builds a model for every chunk, and hides some errors in a stream.
"""

import asyncio
import base64
import concurrent.futures
import json
import math
import os
import re
import threading
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from functools import partial
from time import monotonic
from typing import Any
from urllib.parse import quote, quote_plus

import aiohttp
import anyio
import httpx2
import openai

from scaffold.core.base.errors import ConfigError, WorkerError, describe
from scaffold.core.base.surrogates import mend
from scaffold.workers.remote.access.keys import Keys, ambient_headers, is_loopback
from scaffold.workers.remote.errors import NotFound, Refused, Transient
from scaffold.workers.remote.pacing.waits import retry_after, until_reset

Json = dict[str, Any]

OPENAI_URL = "https://api.openai.com/v1"
NOT_FOUND_HINT = "Check the model's name, and base_url, which usually ends in /v1."
_NO_KEY = "no-key-was-given"  # The package insists on a key, and most local servers need none.
_SILENT_SECONDS = 600.0
# The last two are how TLS fails in mid-stream. No layer above wraps them.
_NETWORK_FAULTS = (
    openai.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError, OSError, anyio.EndOfStream,
)  # fmt: skip
# Waiting helps with neither a spent quota nor a request that is larger than a minute's limit.
_NO_CREDIT = re.compile("insufficient_quota|request too large", re.IGNORECASE)
_DAILY = re.compile("per.?day", re.IGNORECASE)
_STATUS_OF = {
    "invalid_request_error": 400, "invalid_prompt": 400, "context_length_exceeded": 400,
    "rate_limit_exceeded": 429, "rate_limit_error": 429,
}  # fmt: skip
_EVENTS = {"content-type": "text/event-stream"}  # Whatever the server calls its stream.
_ERROR_FIELD = re.compile(rb"^error:(.*)", re.MULTILINE)  # Older llama-servers send this field.
_SECRET_NAME = re.compile("key|token|secret|sig|auth|pass|code", re.IGNORECASE)


class Connection:
    def __init__(
        self, base_url: str | None, api_key: str | None, client: openai.AsyncOpenAI | None
    ) -> None:
        if client is not None:
            if not isinstance(client, openai.AsyncOpenAI):
                raise ConfigError(f"client must be an AsyncOpenAI, not {type(client).__name__}.")
            if base_url is not None or api_key is not None:
                raise ConfigError("A client has its own base_url and api_key. Drop these or it.")
            base_url, api_key = str(client.base_url), client.api_key
        self._url = _parse_url(base_url or os.environ.get("OPENAI_BASE_URL") or OPENAI_URL)
        keys = Keys(self._url)
        if client is not None:
            keys.check_client(client.api_key)
        elif api_key:
            keys.check_given(api_key, with_address=bool(base_url))
        self._key = (api_key or keys.key).strip()
        self._headers = keys.headers
        self._advice = "Check api_key." if api_key or client else keys.advice
        if self._url.userinfo:
            self._advice = "Check the login in the address."
        # Some vendors answer a missing key with 400 or 403.
        self._lacks_key = keys.vendor is not None and not self._key and client is None
        self._given = client
        self.server = keys.vendor.server if keys.vendor else None
        self.is_openai = self.server == "openai"
        self.name = address_of(str(self._url))
        self.keep_alive = True
        self.needs_v1 = False
        self.last_heard = -math.inf  # When the server last sent a reply or a chunk, by `monotonic`.
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError("The API key holds a character that no key has. Copy it again.")
        if self.is_openai and self._lacks_key:
            raise ConfigError(
                f"{self.name} needs a key. {self._advice} For a server of your own, pass base_url."
            )
        # The URL's login and query are passed apart, so that they reach routes outside /v1 too.
        login = f"{self._url.username}:{self._url.password}".encode()
        self._login = base64.b64encode(login).decode() if self._url.userinfo else ""

    def open(self, timeout: float | None) -> None:
        """A task that may take `timeout` seconds may also spend them queued or thinking."""
        if self._given is not None:
            self._client = self._given
            return
        # The default transport costs more for each request the more are in flight. To this one,
        # 0 means no cap on connections; the worker has its own. Servers drop idle ones at 5 s.
        limits = httpx2.Limits(max_connections=0, keepalive_expiry=4)
        http = openai.DefaultAioHttpClient(
            limits=limits,
            # Through a proxy, a key for this machine would leave it.
            mounts={f"all://{self._url.netloc.decode()}": None} if is_loopback(self._url) else None,
            event_hooks={"request": [partial(_drop_after_redirect, [*self._headers])]},
        )
        headers: dict[str, Any] = dict.fromkeys(ambient_headers(os.environ), openai.omit)
        headers |= {"Authorization": f"Bearer {self._key or _NO_KEY}", **self._headers}
        if self._login:
            headers["Authorization"] = f"Basic {self._login}"
        self._client = openai.AsyncOpenAI(
            base_url=self.name,
            api_key=self._key or _NO_KEY,
            default_headers=headers,
            default_query=dict(self._url.params),
            timeout=httpx2.Timeout(max(_SILENT_SECONDS, timeout or 0), connect=5),
            http_client=http,
        )
        self._forgotten = weakref.finalize(
            self, _close_forgotten, self._client, asyncio.get_running_loop(), os.getpid()
        )

    async def close(self) -> None:
        if self._given is None:
            self._forgotten.detach()
            await self._client.close()

    def beside_api(self, route: str) -> str:
        """The address of a route that lies outside /v1."""
        return f"{self.name.removesuffix('/v1')}/{route}"

    def tell(self, what: str) -> str:
        """A message about this server. Servers quote a wrong key, so it is taken out."""
        in_query = [value for name, value in self._url.params.items() if _SECRET_NAME.search(name)]
        in_url = [self._url.password or self._url.username, *in_query]
        in_url += [spell(secret, safe="") for secret in in_url for spell in (quote, quote_plus)]
        for secret in (self._key, self._login, *self._headers.values(), *in_url):
            if len(secret) > 5:  # Shorter ones are placeholders, and would match ordinary words.
                what = what.replace(secret, "[key]")
        return f"{self.name} {mend(' '.join(what.split())[:600])}"

    async def fetch(self, route: str, body: Json | None = None) -> Any:
        """POST the body, or GET if there is none."""
        return self._parse((await self._send(route, body, stream=False)).content)

    async def stream(
        self, route: str, body: Json, *, bare_lines: bool = False
    ) -> AsyncGenerator[list[Json], None]:
        """The reply's chunks, in batches. A whole reply is one chunk.

        With `bare_lines` each line is a chunk, as Ollama sends them, and not a server-sent event.
        """
        response = await self._send(route, body, stream=True)
        try:
            if bare_lines:
                async for text in _whole_lines(response):
                    if chunks := [self._parse(line) for line in text.split(b"\n") if line.strip()]:
                        yield chunks
            elif "json" in response.headers.get("content-type", ""):
                yield [self._parse(await response.aread())]
            else:
                events = httpx2.Response(
                    200, headers=_EVENTS, content=self._in_form(response), request=response.request
                )
                async for event in httpx2.EventSource(events, max_event_size=None):
                    if event.data.strip() not in ("[DONE]", ""):
                        yield [self._parse(event.data)]
        except _NETWORK_FAULTS as error:
            raise Transient(self.tell(f"broke off its reply: {_cause(error)}")) from None
        finally:
            await response.aclose()

    async def _in_form(self, response: httpx2.Response) -> AsyncIterator[bytes]:
        """The stream without the servers' departures from the standard, which a parser drops."""
        async for text in _whole_lines(response):
            if b"error:" in text and (failure := _ERROR_FIELD.search(text)):
                raise Transient(self.tell(f"failed: {failure[1].decode(errors='replace')}"))
            yield text

    def _parse(self, data: bytes | str) -> Any:
        self.last_heard = monotonic()
        text = data if isinstance(data, str) else data.decode(errors="replace")
        try:
            value = json.loads(text)
        except ValueError:
            raise WorkerError(self.tell(f"sent something other than JSON: {text}")) from None
        if isinstance(value, dict) and (value.get("error") or value.get("object") == "error"):
            raise self.failure_in_reply(value)
        return value

    def failure_in_reply(self, reply: Json) -> WorkerError:
        """The error that a reply with status 200 holds."""
        details = _details(reply)
        status = details.get("code")
        if not isinstance(status, int):
            status = _STATUS_OF.get(str(status)) or _STATUS_OF.get(str(details.get("type")), 500)
        return self._failure(status, details, {})

    async def _send(self, route: str, body: Json | None, *, stream: bool) -> httpx2.Response:
        options: openai.RequestOptions = {"max_retries": 0}
        if not self.keep_alive:
            options["headers"] = {"Connection": "close"}
        if self.needs_v1 and route.startswith("/") and self._url.path == "/":
            route = f"/v1{route}"
        try:
            if body is None:
                return await self._client.get(route, cast_to=httpx2.Response, options=options)
            return await self._client.post(
                route, cast_to=httpx2.Response, body=body, options=options, stream=stream
            )
        except openai.APIStatusError as error:
            failure = self._failure(error.status_code, _details(error.body), error.response.headers)
        except _NETWORK_FAULTS as error:
            failure = Transient(self.tell(f"did not answer: {_cause(error)}"))
        except (TypeError, ValueError) as error:
            failure = Refused(f"The request cannot be sent as JSON: {describe(error)}")
        raise failure  # Out here it has no __context__, which would hold the key.

    def _failure(self, status: int, details: Json, headers: Mapping[str, str]) -> WorkerError:
        message = self.tell(f"answered {status}: {_reason(details)}")
        if status == 401 or (self._lacks_key and status in (400, 403)):
            return WorkerError(f"{message.rstrip('.')}. {self._advice}")
        if status in (400, 413, 422):
            return Refused(message)
        wait = retry_after(headers)
        if _NO_CREDIT.search(str(details)) or (wait is None and _DAILY.search(str(details))):
            return WorkerError(message)
        if status == 429 and wait is None:
            wait = until_reset(headers, _reason(details))
        if (status in (408, 409, 429) or status >= 500) and status != 501:
            return Transient(message, status, wait)
        if status == 404:
            return NotFound(f"{message.rstrip('.')}. {NOT_FOUND_HINT}")
        return WorkerError(message)


async def _whole_lines(response: httpx2.Response) -> AsyncIterator[bytes]:
    rest = b""
    async for data in response.aiter_bytes():
        lines, end, rest = (rest + data).rpartition(b"\n")
        if end:
            yield lines + end
    # A server may leave its last line or event unended. A line that was cut is no chunk.
    if not rest or rest.endswith(b"}"):
        yield rest + b"\n\n"


async def _drop_after_redirect(names: list[str], request: httpx2.Request) -> None:
    """httpx drops the key on a redirect to another server, and would pass these headers on."""
    if "authorization" not in request.headers:
        for name in names:
            request.headers.pop(name, None)


def _close_forgotten(client: openai.AsyncOpenAI, loop: asyncio.AbstractEventLoop, pid: int) -> None:
    """Close the client of a worker that nobody shut down, or aiohttp would complain."""
    if pid == os.getpid():
        closing = asyncio.run_coroutine_threadsafe(client.close(), loop)
        if threading.current_thread() is threading.main_thread():  # The process may be ending.
            concurrent.futures.wait([closing], timeout=1)


def address_of(url: str) -> str:
    """The URL without its login and its query, which may hold keys."""
    return str(_parse_url(url).copy_with(userinfo=b"", query=None)).rstrip("/")


def _parse_url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text)
        if url.scheme in ("http", "https") and url.host:
            return url
    except (httpx2.InvalidURL, TypeError):
        pass
    raise ConfigError("base_url must be an http or https URL, such as http://localhost:8000/v1.")


def _cause(error: BaseException) -> str:
    """The layers above it call most faults a time-out."""
    return _cause(error.__cause__) if error.__cause__ else describe(error)


def _details(body: object) -> Json:
    """The fields of an error, whether it is nested, flat or only text."""
    if isinstance(body, list) and body:  # Gemini's.
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    return body if isinstance(body, dict) else {"message": body or "no reason given"}


def _reason(details: Json) -> str:
    reason = str(details.get("message") or details.get("detail") or details)
    if (name := details.get("param")) and str(name) not in reason:
        reason = f"{reason} ({name})"
    metadata = details.get("metadata")  # OpenRouter passes its provider's own words on here.
    return (
        f"{reason}: {metadata['raw']}"
        if isinstance(metadata, dict) and "raw" in metadata
        else reason
    )
