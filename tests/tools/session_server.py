"""An MCP server of the older kind, with sessions, for the faults that a real one will not show."""

import json
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OBJECT = {"type": "object"}
PAGES = {
    None: {
        "tools": [{"name": "a", "inputSchema": OBJECT, "outputSchema": OBJECT}],
        "nextCursor": "",
    },
    "": {"tools": [{"name": "b", "inputSchema": OBJECT}]},
}
HELLO = {"capabilities": {"tools": {}}, "serverInfo": {"name": "old", "version": "1"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        params, session = request.get("params") or {}, self.headers["Mcp-Session-Id"]
        if params.get("name") == "freeze":
            self.server.frozen.add(session)
        if self.headers["Authorization"] != "key":
            self.reply(401)
        elif "id" not in request:
            self.reply(202)
        elif session in self.server.frozen:
            self.server.ended.wait()
        elif request["method"] == "initialize":
            self.answer(request, HELLO | {"protocolVersion": params["protocolVersion"]})
        elif request["method"] == "tools/list":
            self.answer(request, PAGES[params.get("cursor")])
        elif request["method"] == "tools/call":
            text = "x" * params["arguments"]["size"]
            self.answer(request, {"content": [{"type": "text", "text": text}]})
        else:
            self.reply(400)

    def do_DELETE(self):
        if self.headers["Mcp-Session-Id"] in self.server.frozen:
            self.server.ended.wait()
        else:
            self.reply(200)

    def do_GET(self):
        self.reply(405)

    def answer(self, request, result):
        message = json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result})
        self.reply(200, f"data: {message}\n\n".encode())

    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Mcp-Session-Id", self.headers["Mcp-Session-Id"] or uuid.uuid4().hex)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serve_sessions():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.frozen, server.ended = set(), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/mcp"
        finally:
            server.ended.set()
            server.shutdown()
