"""A stand-in chat server that only waits, so that a benchmark measures its client."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any


@contextmanager
def servers(count: int, latency: float, tokens: int, slots: int = 10**6) -> Iterator[list[str]]:
    """Base URLs on loopback, all in one child process. Each serves `slots` requests at a time."""
    command = [sys.executable, __file__, json.dumps([count, latency, tokens, slots])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        yield [f"http://127.0.0.1:{port}/v1" for port in json.loads(child.stdout.readline())]


def _replies(tokens: int) -> tuple[list[bytes], list[bytes]]:
    """The whole reply and the streamed one, each as the writes that put it on the wire."""
    common = {"id": "chatcmpl-1", "created": 0, "model": "model"}
    usage = {"prompt_tokens": 9, "completion_tokens": tokens, "total_tokens": tokens + 9}

    def frame(**fields: Any) -> str:
        return json.dumps(common | {"object": "chat.completion.chunk", **fields})

    def choice(finish: str | None, **fields: Any) -> list[dict[str, Any]]:
        return [{"index": 0, "finish_reason": finish, **fields}]

    message = {"role": "assistant", "content": " word" * tokens}
    whole = frame(object="chat.completion", choices=choice("stop", message=message), usage=usage)
    events = [frame(choices=choice(None, delta={"content": " word"}))] * tokens
    events += [frame(choices=choice("stop", delta={})), frame(choices=[], usage=usage), "[DONE]"]
    pieces = [f"data: {event}\n\n" for event in events] + [""]
    chunks = [f"{len(piece):x}\r\n{piece}\r\n" for piece in pieces]
    head = "HTTP/1.1 200 OK\r\ncontent-type: {}\r\n{}\r\n\r\n"
    chunks[0] = head.format("text/event-stream", "transfer-encoding: chunked") + chunks[0]
    chunks[tokens - 1 :] = ["".join(chunks[tokens - 1 :])]
    whole = head.format("application/json", f"content-length: {len(whole)}") + whole
    return [whole.encode()], [chunk.encode() for chunk in chunks]


async def _answer(
    replies: tuple[list[bytes], list[bytes]],
    latency: float,
    slots: asyncio.Semaphore,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = head.partition(b"content-length:")[2].split(b"\r\n")[0]
            body = json.loads(await reader.readexactly(int(length or 0)) or "{}")
            async with slots:
                writes, started = replies[bool(body.get("stream"))], time.monotonic()
                for count, data in enumerate(writes, 1):  # A stream's tokens come one at a time.
                    await asyncio.sleep(started + latency * count / len(writes) - time.monotonic())
                    writer.write(data)
    writer.close()


async def _main(count: int, latency: float, tokens: int, slots: int) -> None:
    listeners = []
    for _ in range(count):
        answer = partial(_answer, _replies(tokens), latency, asyncio.Semaphore(slots))
        listeners.append(await asyncio.start_server(answer, "127.0.0.1", 0, backlog=2048))
    print([listener.sockets[0].getsockname()[1] for listener in listeners], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # Until the parent ends.


if __name__ == "__main__":
    asyncio.run(_main(*json.loads(sys.argv[1])))
