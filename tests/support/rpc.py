"""A blocking MCP client, the same over a simulated Xiaozhi link and over stdio."""

import contextlib
import itertools
import json
import threading
import time

from .waiting import PATIENCE

NEXT = object()


class Closed(Exception):
    """The connection ended before the awaited message came."""


class RpcError(Exception):
    def __init__(self, error):
        super().__init__(error)
        self.code, self.message = error["code"], error["message"]


class ToolResult(dict):
    """The result of tools/call."""

    @property
    def text(self):
        return "\n".join(item["text"] for item in self["content"] if item["type"] == "text")

    @property
    def is_error(self):
        return bool(self.get("isError"))

    def json(self):
        return json.loads(self.text)


class Client:
    """Subclasses give send_raw, and feed _receive and _end."""

    def __init__(self):
        self.received = []  # Every message from the other side, as it was sent.
        self.unread = []  # Those that no one has waited for yet, parsed.
        self.closed = False
        self._changed = threading.Condition()
        self._ids = itertools.count()

    def _receive(self, raw):
        with self._changed:
            self.received.append(raw)
            self.unread.append(self._parse(raw))
            self._changed.notify_all()

    def _parse(self, raw):
        """The message, or a ValueError that fails whoever reads on."""
        try:
            return json.loads(raw)
        except ValueError:
            return ValueError(f"not JSON: {raw[:200]!r}")

    def _has_failed(self, result):
        return result.is_error

    def _end(self):
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def _next_id(self):
        return next(self._ids)

    def _call_params(self, name, arguments):
        return {"name": name, "arguments": arguments}

    def send(self, message):
        self.send_raw(json.dumps(message))

    def notify(self, method, params=None):
        self.send({"jsonrpc": "2.0", "method": method, **({} if params is None else {"params": params})})

    def begin(self, method, params=None, id=NEXT):
        """Send a request without waiting, and return its id."""
        id = self._next_id() if id is NEXT else id
        self.send({"jsonrpc": "2.0", "id": id, "method": method, **({} if params is None else {"params": params})})
        return id

    def begin_call(self, name, arguments=None, id=NEXT):
        return self.begin("tools/call", self._call_params(name, arguments or {}), id)

    def take(self, matches=lambda message: True, what="a message", timeout=PATIENCE):
        """Wait for the first unread message that matches, and remove it from `unread`."""
        __tracebackhide__ = True
        deadline = time.monotonic() + timeout
        with self._changed:
            while True:
                for index, message in enumerate(self.unread):
                    assert not isinstance(message, ValueError), message
                    if matches(message):
                        return self.unread.pop(index)
                if self.closed:
                    raise Closed(f"closed while waiting for {what}")
                if not self._changed.wait(deadline - time.monotonic()):
                    raise AssertionError(f"waited {timeout} s for {what}")

    def reply(self, id, timeout=PATIENCE):
        """The whole reply to a request. The id must come back with its type unchanged."""

        def matches(message):
            return "id" in message and "method" not in message and repr(message["id"]) == repr(id)

        return self.take(matches, f"the reply to {id!r}", timeout)

    def result(self, id, timeout=PATIENCE):
        reply = self.reply(id, timeout)
        if "error" in reply:
            raise RpcError(reply["error"])
        return reply["result"]

    def end_call(self, id, timeout=PATIENCE):
        return ToolResult(self.result(id, timeout))

    def notification(self, method, timeout=PATIENCE):
        return self.take(lambda message: "method" in message and message["method"] == method, method, timeout)

    def request(self, method, params=None, timeout=PATIENCE):
        return self.result(self.begin(method, params), timeout)

    def call(self, name, arguments=None, timeout=PATIENCE):
        return self.end_call(self.begin_call(name, arguments), timeout)

    def ok(self, name, arguments=None, timeout=PATIENCE):
        """The text of a call that must succeed."""
        result = self.call(name, arguments, timeout)
        assert not self._has_failed(result), result
        return result.text

    def fails(self, name, arguments=None, timeout=PATIENCE):
        """The text of a call that must fail."""
        result = self.call(name, arguments, timeout)
        assert self._has_failed(result), result
        return result.text

    def tools(self, timeout=PATIENCE):
        """The first page of tools/list, by name."""
        return by_name(self.request("tools/list", {}, timeout))

    def ping(self, timeout=PATIENCE):
        """The seconds that a JSON-RPC ping takes."""
        start = time.monotonic()
        assert self.request("ping", {}, timeout) == {}
        return time.monotonic() - start

    def wait_closed(self, timeout=PATIENCE):
        with self._changed:
            assert self._changed.wait_for(lambda: self.closed, timeout), f"still open after {timeout} s"


def by_name(listing):
    tools = {tool["name"]: tool for tool in listing["tools"]}
    assert len(tools) == len(listing["tools"]), "a name is listed twice"
    return tools


def hello(name, version, protocol="2024-11-05", capabilities=None):
    """The params of initialize."""
    info = {"name": name, "version": version}
    return {"protocolVersion": protocol, "capabilities": capabilities or {}, "clientInfo": info}


class StdioClient(Client):
    """Talks to a Process that was started with talk=True."""

    def __init__(self, process):
        super().__init__()
        self.process = process
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.popen.stdout as lines:
            for line in lines:
                self._receive(line)
        self._end()

    def send_raw(self, line):
        self.process.popen.stdin.write((line.encode() if isinstance(line, str) else line) + b"\n")
        self.process.popen.stdin.flush()

    def handshake(self, protocol="2025-11-25"):
        result = self.request("initialize", hello("tests", "1", protocol))
        self.notify("notifications/initialized")
        return result

    def close(self):
        """Close its stdin, and return its exit status."""
        with contextlib.suppress(BrokenPipeError):
            self.process.popen.stdin.close()
        return self.process.wait()
