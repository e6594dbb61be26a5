"""A real server on a thread, and a worker that misbehaves on request."""

import asyncio
import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace

import openai
from prometheus_client.parser import text_string_to_metric_families

from scaffold import ScaffoldingLlm, Token, Worker, WorkerError
from scaffold.core.contracts.partial import current_partial
from scaffold.server.exchange import answer
from scaffold.server.listener import Listener, bind
from scaffold.server.service import Limits, Service

LIMITS = Limits(body_bytes=20_000, n=4, tokens=400, requests=64)


class Parrot(Worker):
    """Repeats the last message, a character a token. At "~" it waits, and at "!" it fails."""

    def __init__(self):
        self.tasks = []
        self.waiting = 0
        self.released = False

    async def run_task(self, task):
        return [item async for item in self.stream_task(task)][-1]

    async def stream_task(self, task):
        self.tasks.append(task)
        tokens = []
        for character in task.messages[-1]["content"]:
            if character == "!":
                raise WorkerError("The parrot is ill.")
            if character == "~":
                await self._wait()
            tokens.append(Token(text=character))
            yield tokens[-1]
        yield current_partial.get().generation(tokens, "stop", logprobs=False)

    async def _wait(self):
        self.waiting += 1
        try:
            while not self.released:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
        finally:
            self.waiting -= 1


class Site:
    def __init__(self, url, api_key=None):
        self.url = url
        self.port = int(url.removesuffix("/v1").rpartition(":")[2])
        self.client = openai.OpenAI(base_url=url, api_key=api_key or "none", max_retries=0)

    def chat(self, text, model="sample", **fields):
        return self.client.chat.completions.create(model=model, messages=user(text), **fields)

    def respond(self, input, model="sample", **fields):
        return self.client.responses.create(model=model, input=input, **fields)

    def open(self, body=None, path="/v1/chat/completions", headers=()):
        """Send a request with no client library in the way, and return its connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json", **dict(headers)}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def send(self, *args, **kwargs):
        with closing(self.open(*args, **kwargs)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.send(path="/metrics")[1])
            for sample in family.samples
            if sample.name == f"scaffold_{name}" and labels.items() <= sample.labels.items()
        )


def user(text):
    return [{"role": "user", "content": text}]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(worker, methods, *, api_key=None, system=None, timeout=None, digests=None, **limits):
    with ScaffoldingLlm(answer, worker, timeout=timeout) as llm, bind("127.0.0.1", 0) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)  # A short reply fills it.
        stats = getattr(worker, "stats", None)
        limits = replace(LIMITS, **limits)
        service = Service(llm, methods, limits, system=system, engine_stats=stats, digests=digests)
        listener = Listener(service, sock, api_key=api_key, drain_seconds=0)
        thread = threading.Thread(target=listener.listen)
        thread.start()
        site = Site(listener.url, api_key)
        try:
            yield site
        finally:
            site.client.close()
            listener.should_exit = True
            thread.join()
