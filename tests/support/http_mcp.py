"""Synthetic remote MCP servers on a WebServer, with hooks for the ways in which real ones misbehave."""

import itertools
import json
import queue

from .web import Response

EVENTS = {"Content-Type": "text/event-stream"}
CUT = object()


def event(message, **fields):
    """One server-sent event."""
    lines = [f"{name}: {value}" for name, value in fields.items()]
    return "\r\n".join([*lines, f"data: {json.dumps(message) if message else ''}", "", ""]).encode()


def stream(*chunks):
    """An event stream of these chunks. CUT breaks the connection."""
    return Response(_until_cut(chunks), headers=EVENTS)


def _until_cut(chunks):
    for chunk in chunks:
        if chunk is CUT:
            raise ConnectionError
        yield chunk


def text_reply(message, text):
    return {"jsonrpc": "2.0", "id": message["id"], "result": {"content": [{"type": "text", "text": text}]}}


class StreamableServer:
    """Streamable HTTP. Every tool answers with its argument `text`.

    `on[method]` is a function from a message to the response to give instead, or to None. "GET" counts as a method,
    and is given the request. `calls` holds the text of each tools/call that arrived in a live session.
    """

    def __init__(self, web, path="/mcp", *, sessions=True, events=False, push=False, protocol=None):
        self.web, self.url = web, web.route(path, self.answer)
        self.keeps_sessions, self.events, self.push, self.protocol = sessions, events, push, protocol
        self.tools = ["echo"]
        self.on = {}
        self.expired = Response(status=404)
        self.sessions, self.messages, self.calls, self.streams = set(), [], [], []
        self._numbers = itertools.count(1)

    def received(self, method):
        return [message for message in self.messages if message.get("method") == method]

    def new_session(self):
        self.sessions.add(session := f"session-{next(self._numbers)}")
        return session

    def open_stream(self, *first):
        self.streams.append(chunks := queue.Queue())
        return Response(_until_cut(itertools.chain(first, iter(chunks.get, None))), headers=EVENTS)

    def announce_change(self):
        self.streams[-1].put(event({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}))

    def reply(self, message):
        params = message.get("params", {})
        if message["method"] == "tools/call":
            return text_reply(message, params["arguments"].get("text", ""))
        if message["method"] == "initialize":
            version = self.protocol or params["protocolVersion"]
            result = {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": {"name": "mock"}}
        else:
            result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in self.tools]}
        return {"jsonrpc": "2.0", "id": message["id"], "result": result}

    def note(self, message):
        """Record a message, and return what its hook answers."""
        self.messages.append(message)
        if message.get("method") == "tools/call":
            self.calls.append(message["params"]["arguments"].get("text"))
        return self.on.get(message.get("method"), lambda _: None)(message)

    def answer(self, request):
        message = request.json() if request.method == "POST" else {}
        starting = message.get("method") == "initialize"
        if self.keeps_sessions and not starting and request.headers["Mcp-Session-Id"] not in self.sessions:
            return self.expired
        if request.method == "DELETE":
            self.sessions.discard(request.headers["Mcp-Session-Id"])
            return Response()
        if request.method == "GET":
            instead = self.on.get("GET", lambda _: None)(request)
            return instead or (self.open_stream(b": open\n\n") if self.push else Response(status=405))
        if instead := self.note(message):
            return instead
        if "id" not in message or "method" not in message:
            return Response(status=202)
        response = stream(event(self.reply(message))) if self.events else Response(self.reply(message))
        if starting and self.keeps_sessions:
            response.headers = response.headers | {"Mcp-Session-Id": self.new_session()}
        return response


class LegacyServer(StreamableServer):
    """HTTP+SSE. The stream's URL takes no POST."""

    def __init__(self, web, path="/sse", *, accepted=202):
        super().__init__(web, path)
        self.accepted = accepted
        web.route("/messages", self.take_message)

    def answer(self, request):
        if request.method != "GET":
            return Response(status=405)
        instead = self.on.get("GET", lambda _: None)(request)
        return instead or self.open_stream(f"event: endpoint\ndata: /messages?id={self.new_session()}\n\n".encode())

    def take_message(self, request):
        if request.query["id"] not in self.sessions:
            return self.expired
        if instead := self.note(message := request.json()):
            return instead
        if "id" in message and "method" in message:
            self.streams[-1].put(event(self.reply(message), event="message"))
        return Response(status=self.accepted)
