"""Loopback servers that answer as a test tells them to, and keep what they were asked."""

import json
import socket
import socketserver
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from typing import Any

from websockets.sync.server import serve

VM = {
    "id": "vm-1",
    "vmInstanceId": "i",
    "state": "running",
    "image": "default",
    "createdAt": "2030-01-01T00:00:00Z",
    "cpus": 1,
    "memoryBytes": 2,
    "diskBytes": 3,
    "domains": [],
    "env": {},
    "ports": [],
}
RESULT = {
    "id": "c1",
    "stdout": "out",
    "stderr": "",
    "exitCode": 0,
    "statusCode": 0,
    "timedOut": False,
    "truncated": False,
}
CUT = object()


def refusal(status, code, message="it went wrong"):
    return status, {"code": code, "message": message}


def lines(*objects):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n\n" for each in objects).encode()


@dataclass
class Request:
    method: str
    target: str
    headers: Any
    body: Any


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(
            Request(self.command, self.path, self.headers, json.loads(body or "null"))
        )
        reply = self.server.replies.pop(0) if self.server.replies else refusal(418, "UNEXPECTED")
        if reply is CUT:
            return
        status, body = reply if isinstance(reply, tuple) else (200, reply)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *arguments):
        pass


@contextmanager
def http_server(path=None, tls=None):
    """Each of its `replies` is a body, a status and a body, or CUT."""
    kind = socketserver.ThreadingUnixStreamServer if path else socketserver.ThreadingTCPServer
    with kind(path or ("127.0.0.1", 0), _Handler) as server:
        server.requests, server.replies = [], []
        server.url = path or f"{'https' if tls else 'http'}://127.0.0.1:{server.server_address[1]}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def socket_server(tls=None):
    """Each of its `scripts` is for one connection: a refusal, or messages to send, of which CUT may be last.

    After those it keeps what it `received`, and sets `left` when the client leaves.
    """

    def admit(connection, request):
        server.requests.append(Request("GET", request.path, request.headers, None))
        connection.script = server.scripts.pop(0) if server.scripts else refusal(418, "UNEXPECTED")
        if isinstance(connection.script, tuple):
            return connection.respond(connection.script[0], json.dumps(connection.script[1]))

    def play(connection):
        for message in connection.script:
            if message is CUT:
                return connection.socket.shutdown(socket.SHUT_RDWR)
            connection.send(message if isinstance(message, bytes) else json.dumps(message))
        server.received += [json.loads(each) if isinstance(each, str) else each for each in connection]
        server.left.set()

    with serve(play, "127.0.0.1", 0, process_request=admit, max_size=4 << 20, ssl=tls) as server:
        server.requests, server.scripts, server.received, server.left = [], [], [], threading.Event()
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.socket.getsockname()[1]}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
