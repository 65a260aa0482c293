"""An HTTP proxy that reaches only the loopback ports that a test has given it."""

import base64
import contextlib
import socket
import threading
from urllib.parse import quote, urlsplit

from .web import Handler, LoopbackServer, Response


def pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class ProxyHandler(Handler):
    def answer(self, request):
        tunnel = request.method == "CONNECT"
        url = urlsplit("//" + self.path if tunnel else self.path)
        if not self.server.admits(request):
            self.respond(Response(status=407, headers={"Proxy-Authenticate": 'Basic realm="tests"'}))
            return
        try:
            target = socket.create_connection(("127.0.0.1", self.server.routes[url.hostname]))
        except (KeyError, OSError):
            self.respond(Response(status=502))
            return
        self.close_connection = True
        with target:
            if tunnel:
                self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                target.sendall(self.forwarded_head(url) + request.body)
            threading.Thread(target=pump, args=[self.connection, target], daemon=True).start()
            pump(target, self.connection)

    def forwarded_head(self, url):
        lines = [f"{self.command} {url._replace(scheme='', netloc='').geturl() or '/'} HTTP/1.1", "Connection: close"]
        for name, value in self.headers.items():
            if not name.lower().startswith(("proxy-", "connection")):
                lines.append(f"{name}: {value}")
        return "\r\n".join([*lines, "", ""]).encode("latin-1")


class Proxy(LoopbackServer):
    """Takes CONNECT and absolute URLs. Set `credentials` to None for an open proxy."""

    def __init__(self, credentials=("proxy-user", "p@ss:w0rd/secret")):
        self.credentials = credentials
        self.routes = {}
        super().__init__(ProxyHandler)

    @property
    def url(self):
        """The value for HTTPS_PROXY or HTTP_PROXY."""
        login = ":".join(quote(part, safe="") for part in self.credentials) + "@" if self.credentials else ""
        return f"http://{login}127.0.0.1:{self.port}"

    def route(self, host, port):
        """Send all that is asked of a host name to this loopback port."""
        self.routes[host] = port

    def admits(self, request):
        if not self.credentials:
            return True
        expected = "Basic " + base64.b64encode(":".join(self.credentials).encode()).decode()
        return request.headers.get("Proxy-Authorization") == expected
