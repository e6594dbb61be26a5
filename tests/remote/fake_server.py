"""A scripted OpenAI-compatible server on loopback, for the faults that real ones show rarely.

`FakeServer(reply, ...)` answers each POST with the next reply, and repeats the last. A reply is a
list of stream frames, a `Status`, or a function of the request's body that returns either. Among
the frames, a float is a pause. A GET gets the `Status` in `pages` for its path, or else `listing`.
"""

import json
import select
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = object()  # A frame: wait until the client leaves.
DROP = object()  # A frame: close the connection in mid-body.


@dataclass
class Status:
    """A reply that is not a stream."""

    code: int
    body: object
    headers: dict = field(default_factory=dict)


def delta(content=None, finish=None, logprobs=None, **fields):
    choice = {"index": 0, "delta": {"content": content, **fields}, "finish_reason": finish}
    return {"choices": [choice | ({"logprobs": logprobs} if logprobs else {})]}


def usage(prompt, completion, cached=0):
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    return {"choices": [], "usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}


def answer(*pieces, finish="stop"):
    return [*map(delta, pieces), delta(finish=finish), usage(5, len(pieces)), "data: [DONE]"]


class FakeServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, *replies, owner="someone"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.listing = Status(200, {"data": [{"id": "model", "owned_by": owner}]})
        self.pages = {}
        self.replies = list(replies)
        self.paths, self.bodies, self.headers, self.times = [], [], [], []
        self.client_left = threading.Event()
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        self.client_left.set()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        self._send_status(self.server.pages.get(self.path.partition("?")[0], self.server.listing))

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with server.lock:
            server.paths.append(self.path)
            server.bodies.append(body)
            server.headers.append(self.headers)
            server.times.append(time.monotonic())
            reply = server.replies.pop(0) if len(server.replies) > 1 else server.replies[0]
        reply = reply(body) if callable(reply) else reply
        if isinstance(reply, Status):
            self._send_status(reply)
        else:
            self._send_stream(reply)

    def _send_status(self, reply):
        data = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        self._start(reply.code, "application/json", {"content-length": len(data), **reply.headers})
        self.wfile.write(data)

    def _send_stream(self, frames):
        self._start(200, "text/event-stream", {"transfer-encoding": "chunked"})
        for frame in frames:
            if frame is HANG and select.select([self.connection], [], [], 60)[0]:
                self.server.client_left.set()
            if frame is HANG or frame is DROP:
                self.close_connection = True
                return
            if isinstance(frame, float):
                time.sleep(frame)
                continue
            if isinstance(frame, dict):
                frame = f"data: {json.dumps(frame)}"
            data = frame if isinstance(frame, bytes) else f"{frame}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def _start(self, code, kind, headers):
        self.send_response(code)
        if self.close_connection:  # The client asked for that, and takes silence for a no.
            self.send_header("connection", "close")
        for name, value in {"content-type": kind, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
