"""Xiaozhi's side of the WebSocket, on blocking sockets: it shares cores with what it measures, so it must be cheap."""

import base64
import hashlib
import itertools
import json
import re
import socket
import ssl
import struct
import subprocess
import time

TIMEOUT = 60
ACCEPT_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
TEXT, CLOSE, PING, PONG = 1, 8, 9, 10
INITIALIZE = {
    "protocolVersion": "2024-11-05",
    "capabilities": {"sampling": {}, "roots": {"listChanged": False}},
    "clientInfo": {"name": "xz-mcp-broker", "version": "0.0.1"},
}

# No id is used twice, so a reply that is repeated, or sent on a later connection, is always noticed.
ids = itertools.count(1)


class Fault(Exception):
    """The program under test did something wrong, so its figures would mean nothing."""


def frame(payload, opcode=TEXT):
    size = len(payload)
    if size < 126:
        return bytes((0x80 | opcode, size)) + payload
    if size < 65536:
        return struct.pack("!BBH", 0x80 | opcode, 126, size) + payload
    return struct.pack("!BBQ", 0x80 | opcode, 127, size) + payload


def failed(reply):
    return "error" in reply or bool(reply["result"].get("isError"))


def text_of(reply):
    return reply["error"]["message"] if "error" in reply else reply["result"]["content"][0]["text"]


def make_certificate(folder):
    """Write a self-signed certificate for 127.0.0.1, with its key beside it, and return its path."""
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN=benchmark"
        " -addext subjectAltName=IP:127.0.0.1 -addext keyUsage=digitalSignature,keyCertSign"
        " -keyout endpoint.key -out endpoint.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True, timeout=TIMEOUT)
    return folder / "endpoint.pem"


class Endpoint:
    """A listener on loopback: wss:// when given a certificate, otherwise ws://."""

    def __init__(self, certificate=None):
        self.certificate = certificate
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.listener.settimeout(TIMEOUT)
        self.links = []
        if certificate:
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.tls.load_cert_chain(certificate, certificate.with_suffix(".key"))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.listener.close()
        for link in self.links:
            link.socket.close()

    def url(self, user="alice"):
        scheme = "wss" if self.certificate else "ws"
        return f"{scheme}://127.0.0.1:{self.listener.getsockname()[1]}/mcp/?token=benchmark-{user}"

    def accept(self, expecting=None):
        """Take the next connection through the cloud's opening, up to a list of tools that must hold `expecting`."""
        connection, _ = self.listener.accept()
        connection.settimeout(TIMEOUT)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link = Link(self.tls.wrap_socket(connection, server_side=True) if self.certificate else connection)
        self.links.append(link)
        link.upgrade()
        link.request("initialize", INITIALIZE)
        link.socket.sendall(frame(b'{"jsonrpc":"2.0","method":"notifications/initialized"}'))
        link.tools = [tool["name"] for tool in link.request("tools/list")["result"]["tools"]]
        if expecting and expecting not in link.tools:
            raise Fault(f"{expecting} is not among the listed tools: {link.tools}")
        return link

    def accept_users(self, count, expecting=None):
        """Accept `count` connections and return them by user."""
        return {link.user: link for link in [self.accept(expecting) for _ in range(count)]}


class Link:
    """One connection from a bridge."""

    def __init__(self, connection):
        self.socket = connection
        self.buffer = b""
        self.fragments = b""
        self.user = None
        self.tools = []

    def read(self):
        data = self.socket.recv(65536)
        if not data:
            raise Fault("the bridge dropped the link")
        return data

    def upgrade(self):
        head = b""
        while b"\r\n\r\n" not in head:
            head += self.read()
        self.user = re.search(rb"token=benchmark-(\w+)", head)[1].decode()
        key = re.search(rb"(?i)sec-websocket-key: *(\S+)", head)[1]
        self.socket.sendall(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n" % base64.b64encode(hashlib.sha1(key + ACCEPT_GUID).digest())
        )

    def receive(self):
        """Read once, answer WebSocket pings, and return the JSON-RPC replies that are now whole."""
        data = self.buffer + self.read()
        replies, at, total = [], 0, len(data)
        while total - at >= 6:
            size, start = data[at + 1] & 127, at + 6
            if size >= 126:
                start += 2 if size == 126 else 8
                size = int.from_bytes(data[at + 2 : start - 4], "big")
            if start + size > total:
                break
            mask = (data[start - 4 : start] * (size // 4 + 1))[:size]
            masked = data[start : start + size]
            payload = (int.from_bytes(masked, "little") ^ int.from_bytes(mask, "little")).to_bytes(size, "little")
            final, opcode, at = data[at] & 0x80, data[at] & 15, start + size
            if opcode < CLOSE:
                self.fragments += payload
                if final:
                    message, self.fragments = json.loads(self.fragments.decode()), b""
                    if "method" not in message:
                        replies.append(message)
            elif opcode == PING:
                self.socket.sendall(frame(payload, PONG))
            elif opcode == CLOSE:
                raise Fault(f"the bridge closed the link: {int.from_bytes(payload[:2], 'big')} {payload[2:]!r}")
        self.buffer = data[at:]
        return replies

    def poll(self, seconds):
        """Like `receive`, but give up after `seconds`."""
        self.socket.settimeout(seconds)
        try:
            return self.receive()
        except TimeoutError:
            return []
        finally:
            self.socket.settimeout(TIMEOUT)

    def send(self, method, params=None):
        """Send a request and return its id."""
        number = next(ids)
        message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params or {}}
        self.socket.sendall(frame(json.dumps(message, ensure_ascii=False).encode()))
        return number

    def reply_to(self, number):
        """Wait for the reply to the only request in flight."""
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            replies = self.receive()
            if replies:
                if [reply["id"] for reply in replies] != [number]:
                    raise Fault(f"expected one reply to {number}, got {str(replies)[:300]}")
                return replies[0]
        raise Fault(f"request {number} was never answered")

    def request(self, method, params=None):
        return self.reply_to(self.send(method, params))

    def attempt(self, tool, arguments):
        """Call a tool and return the reply, good or bad."""
        return self.request("tools/call", {"name": tool, "arguments": arguments})

    def call(self, tool, **arguments):
        """Call a tool that must succeed, and return its text."""
        reply = self.attempt(tool, arguments)
        if failed(reply):
            raise Fault(f"{tool} failed: {text_of(reply)[:300]}")
        return text_of(reply)

    def drop(self, how="fin"):
        """End the link with a bare "fin", a TCP "reset", or a "close" frame like the cloud's 4004."""
        if how == "close":
            self.socket.sendall(frame(struct.pack("!H", 4004) + b"Internal server error", CLOSE))
        elif how == "reset":
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()
