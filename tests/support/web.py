"""HTTP on loopback: a server with canned or computed answers, and a plain client."""

import contextlib
import http.client
import json
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from .waiting import PATIENCE


class HasBody:
    @property
    def text(self):
        return self.body.decode()

    def json(self):
        return json.loads(self.body)


@dataclass
class Request(HasBody):
    method: str
    path: str
    query: dict
    headers: object
    body: bytes
    client_port: int  # The same for requests that share a connection.


@dataclass
class Response(HasBody):
    """The body is bytes, a str (HTML), a dict or list (JSON), or an iterator of chunks to stream.

    An iterator that raises ConnectionError cuts the stream.
    """

    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)  # A list gives a header several times.
    interim: bytes = b""  # Sent before it.


def encode(body):
    """A body's bytes, and the headers that say what they are."""
    if isinstance(body, dict | list):
        return json.dumps(body).encode(), {"Content-Type": "application/json"}
    if isinstance(body, str):
        return body.encode(), {"Content-Type": "text/html; charset=utf-8"}
    return body, {}


class LoopbackServer(ThreadingHTTPServer):
    """Serves from a thread until close(), which also cuts the connections that are open."""

    request_queue_size = 128

    def __init__(self, handler, host="127.0.0.1", port=0, tls=None):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), handler)
        self.host, self.port, self.tls = host, self.server_address[1], tls
        self.requests = []
        self._connections = []
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def finish_request(self, connection, address):
        with contextlib.suppress(OSError):  # Clients hang up, and reject certificates.
            if self.tls:
                connection = self.tls.wrap_socket(connection, server_side=True)
            self._connections.append(connection)
            with connection:
                super().finish_request(connection, address)

    def drop_connections(self):
        while self._connections:
            with contextlib.suppress(OSError):
                self._connections.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self.shutdown()
        self.server_close()
        self.drop_connections()


class Handler(BaseHTTPRequestHandler):
    """Records each request and passes it to answer()."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def dispatch(self):
        path, _, query = self.path.partition("?")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, path, dict(parse_qsl(query)), self.headers, body, self.client_address[1])
        self.server.requests.append(request)
        self.answer(request)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_CONNECT = dispatch

    def answer(self, request):
        answer = self.server.routes.get(request.path, Response(status=404))
        answer = answer(request) if callable(answer) else answer
        self.respond(answer if isinstance(answer, Response) else Response(answer))

    def respond(self, response):
        body, headers = encode(response.body)
        whole = isinstance(body, bytes)
        headers |= {"Content-Length": len(body)} if whole else {"Transfer-Encoding": "chunked"}
        self.wfile.write(response.interim)
        self.send_response(response.status)
        for name, value in (headers | response.headers).items():
            for line in value if isinstance(value, list) else [value]:
                self.send_header(name, line)
        self.end_headers()
        if self.command == "HEAD":
            return
        if whole:
            self.wfile.write(body)
            return
        for chunk in filter(None, body):
            data = encode(chunk)[0]
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")


class WebServer(LoopbackServer):
    def __init__(self, **options):
        self.routes = {}
        super().__init__(Handler, **options)

    def url(self, path="/"):
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.tls else 'http'}://{host}:{self.port}{path}"

    def route(self, path, answer):
        """Answer a path with a Response, a body, or a function from Request to either. Returns the URL."""
        self.routes[path] = answer
        return self.url(path)


def fetch(url, body=None, *, method=None, headers=None, timeout=PATIENCE):
    """One plain HTTP request, POST if it has a body. It uses no proxy, follows no redirect and takes any status."""
    parts = urlsplit(url)
    body, described = encode(body)
    with contextlib.closing(http.client.HTTPConnection(parts.hostname, parts.port, timeout=timeout)) as connection:
        target = parts._replace(scheme="", netloc="").geturl() or "/"
        connection.request(method or ("GET" if body is None else "POST"), target, body, described | (headers or {}))
        reply = connection.getresponse()
        return Response(reply.read(), reply.status, reply.headers)
