"""What the server adds to a request, beside the library and a bare FastAPI route in the same run.

The worker answers at once, so all that is left is overhead. The server has a process of its own.
"""

import argparse
import http.client
import json
import multiprocessing
import socket
import statistics
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from scaffold import Generation, ScaffoldingLlm, Token, Worker
from scaffold.controllers import Sample
from scaffold.server.exchange import answer
from scaffold.server.listener import Listener, bind
from scaffold.server.service import Limits, Service

TOKENS = [Token(text=" word")] * 64
ANSWER = Generation(text="".join(token.text for token in TOKENS))
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]


class InstantWorker(Worker):
    async def run_task(self, task: Any) -> Generation:
        return ANSWER

    async def stream_task(self, task: Any) -> AsyncGenerator[Any, None]:
        for item in (*TOKENS, ANSWER):
            yield item


def serve(sock: socket.socket) -> None:
    async def bare(request: Request) -> Response:
        await request.body()
        return Response(ANSWER.text)

    with ScaffoldingLlm(answer, InstantWorker()) as llm:
        service = Service(llm, {"sample": Sample()}, Limits(2**20, 1, 64, 64))
        listener = Listener(service, sock, api_key=None, drain_seconds=0)
        app = listener.config.app
        assert isinstance(app, FastAPI)
        app.post("/bare")(bare)
        listener.listen()


def post(connection: http.client.HTTPConnection, path: str, stream: bool) -> None:
    body = json.dumps({"model": "sample", "messages": CHAT, "stream": stream}).encode()
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    if connection.getresponse().read().count(b" word") != len(TOKENS):
        raise RuntimeError("A request failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()
    with bind("127.0.0.1", 0) as sock, ScaffoldingLlm(Sample(), InstantWorker()) as llm:
        sock.listen()
        server = multiprocessing.get_context("spawn").Process(target=serve, args=[sock])
        server.start()
        send = partial(post, http.client.HTTPConnection(*sock.getsockname(), timeout=60))
        contenders: dict[str, Callable[[], object]] = {
            "library": lambda: llm.generate(CHAT),
            "library, streamed": lambda: list(llm.generate_async(CHAT, stream=True)),
            "bare route": lambda: send("/bare", False),
            "server": lambda: send("/v1/chat/completions", False),
            "server, streamed": lambda: send("/v1/chat/completions", True),
        }
        times: dict[str, list[float]] = {name: [] for name in contenders}
        try:
            for turn in range(-50, args.requests):  # The first are a warm-up.
                for name, contender in contenders.items():
                    started = time.perf_counter()
                    contender()
                    if turn >= 0:
                        times[name].append((time.perf_counter() - started) * 1e3)
        finally:
            server.terminate()
            server.join()

    median = {name: statistics.median(samples) for name, samples in times.items()}
    for name, samples in times.items():
        worst = statistics.quantiles(samples, n=100)[-1]
        line = f"{name:18} median {median[name]:5.2f} ms   99th percentile {worst:5.2f} ms"
        if name.startswith("server"):
            added = median[name] - median[name.replace("server", "library")]
            line += f"   adds {added:.2f} ms ({added / median['bare route']:.1f}x the bare route)"
        print(line)


if __name__ == "__main__":
    main()
