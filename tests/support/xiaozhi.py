"""Xiaozhi's side of the MCP endpoint: the official cloud and the self-hosted relay.

Built on the websockets library, so that the bridge's own codec is checked against another one.
The server runs on an event loop in a thread; everything that tests call blocks.
"""

import asyncio
import base64
import contextlib
import hashlib
import itertools
import json
import logging
import threading
import time
import uuid
import zlib
from dataclasses import dataclass
from urllib.parse import quote

from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed
from websockets.protocol import State

from .rpc import Client, Closed, RpcError, ToolResult, by_name, hello
from .waiting import PATIENCE, wait_for

YEAR = 365.25 * 86400
CLOUD_TOOLS = {"get_weather", "get_current_time", "play_music", "search_music", "get_random_jokes"}
SELF_HOSTED_TOOLS = {"get_weather", "web_search", "get_lunar", "play_music", "change_role", "handle_exit_intent"}
MAX_TOOLS = 128
FAILED = ("Failed: ", "失败：")

# Tests break connections on purpose; the library would log a traceback for each.
QUIET = logging.getLogger("simulator")
QUIET.disabled = True


@dataclass
class Attempt:
    """One upgrade request, accepted or not. `agent` is None for a token that was never handed out."""

    time: float
    agent: str | None
    path: str
    headers: object


class Link(Client):
    """One connection from the bridge."""

    def __init__(self, server, socket, agent):
        super().__init__()
        self.server, self.socket, self.agent = server, socket, agent
        self.opened = time.monotonic()
        self.initialized = None  # The result of initialize, after a handshake.
        self.listed = None  # The tools by name that the handshake found.
        self.ready = True  # False while the server is greeting the bridge.
        self.silent = False
        self.deaf = False

    @property
    def live(self):
        return self.socket.state is State.OPEN and not (self.silent or self.deaf)

    @property
    def close_code(self):
        """The code in the bridge's close frame; 1006 if it sent none; None while open."""
        return self.socket.close_code

    def send_raw(self, message):
        """Send a str as a text message, bytes as a binary one, or a list of either as fragments."""
        try:
            self.server.run(self.socket.send(message))
        except ConnectionClosed as error:
            raise Closed(str(error)) from None

    def send_bytes(self, data):
        """Write straight to the stream, for frames that no library would send."""
        self.server.do(self.socket.transport.write, data)

    def close(self, code=1000, reason=""):
        self.server.run(self.socket.close(code, reason))
        self.wait_closed()

    def abort(self):
        """Drop TCP with no close frame."""
        self.server.do(self.socket.transport.abort)
        self.wait_closed()

    def go_silent(self):
        """Keep TCP open, but neither read nor send: not even a pong."""
        self.silent = True
        self.server.do(self.socket.transport.pause_reading)
        if self.socket.keepalive_task:
            self.server.do(self.socket.keepalive_task.cancel)


def accepted(tools, own):
    """A list as a server and its model take it: whole, or not at all."""
    assert not own & set(tools), f"Duplicate tool names: {sorted(own & set(tools))}"
    assert len(tools) <= MAX_TOOLS, f"{len(tools)} tools are more than the model takes"
    return tools


class CloudLink(Link):
    def tools(self, timeout=PATIENCE):
        return accepted(super().tools(timeout), CLOUD_TOOLS)

    def _parse(self, raw):
        message, limit = super()._parse(raw), self.server.max_reply
        is_list = isinstance(message, dict) and "tools" in message.get("result", ())
        if limit and not is_list and len(raw.encode()) > limit:
            return ValueError(f"the cloud takes no reply over {limit} bytes: {raw[:200]!r}")
        return message

    def _call_params(self, name, arguments):
        caller = {"clientId": None, "serialNumber": "", "speakerId": None}
        return {"name": name, "arguments": arguments, **caller, "_meta": {**caller, "agentId": agent_id(self.agent)}}

    def handshake(self):
        capabilities = {"sampling": {}, "roots": {"listChanged": False}}
        self.initialized = self.request("initialize", hello("xz-mcp-broker", "0.0.1", capabilities=capabilities))
        self.notify("notifications/initialized")
        self.listed = self.tools(timeout=3 * PATIENCE)
        return self.listed


class RelayLink(Link):
    def __init__(self, *args):
        super().__init__(*args)
        self._new_caller()

    def _new_caller(self):
        self._caller, self._ids = uuid.uuid4(), itertools.count(1)

    def _next_id(self):
        return f"{self._caller}_n_{next(self._ids)}"

    def _receive(self, raw):
        self.deaf |= isinstance(raw, bytes)
        super()._receive(raw)

    def send(self, message):
        if self.deaf:
            raise RpcError({"code": -32001, "message": "the relay has no tool registered for this agent"})
        super().send(message)

    def end_call(self, id, timeout=PATIENCE):
        """What the model sees. An MCP error never reaches it: that is read aloud, and ends the turn."""
        reply = self.reply(id, timeout)
        assert "error" not in reply and not reply["result"].get("isError"), f"read aloud: {reply}"
        return ToolResult(reply["result"])

    def _has_failed(self, result):
        return result.text.startswith(FAILED)

    def handshake(self):
        """A device arrives: three messages back to back, after which its ids start again at 1."""
        self._new_caller()
        capabilities = {"roots": {"listChanged": True}, "sampling": {}}
        first = self.begin("initialize", hello("XiaozhiMCPEndpointClient", "1.0.0", capabilities=capabilities))
        self.notify("notifications/initialized", {})
        second = self.begin("tools/list")
        self.initialized, self.listed = self.result(first), accepted(by_name(self.result(second)), SELF_HOSTED_TOOLS)
        self._ids = itertools.count(1)
        return self.listed


def agent_id(agent):
    return zlib.crc32(agent.encode())


class Endpoint:
    """What the cloud and the relay share. An agent is any name; each has a token of its own."""

    def __init__(self, *, host="127.0.0.1", tls=None):
        self.host, self.tls, self.port = host, tls, 0
        self.attempts, self.links = [], []
        self.tokens = {}
        self._refused = {}
        self._server = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE)

    def do(self, function, *args):
        async def on_the_loop():
            return function(*args)

        return self.run(on_the_loop())

    def start(self):
        """Listen, on the same port as before."""

        async def listen():
            options = {"ssl": self.tls, "ping_interval": self.ws_ping_every, "max_size": None, "close_timeout": 2}
            return await serve(self._serve, self.host, self.port, process_request=self._admit, logger=QUIET, **options)

        self._server = self.run(listen())
        self.port = self._server.sockets[0].getsockname()[1]

    def stop(self):
        """Go down: drop every link and refuse connections until start()."""
        self.do(self._server.close, False)
        for link in list(self.links):
            self.do(link.socket.transport.abort)
        with contextlib.suppress(TimeoutError):  # A peer may sit in an unfinished upgrade.
            self.run(asyncio.wait_for(self._server.wait_closed(), 2))

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def token(self, agent="main"):
        if agent not in self.tokens:
            self.tokens[agent] = self.mint(agent)
        return self.tokens[agent]

    def url(self, agent="main", *, host=None):
        """The URL that a user would paste. `host` puts another name in it, for proxies and certificates."""
        host = host or (f"[{self.host}]" if ":" in self.host else self.host)
        return f"{'wss' if self.tls else 'ws'}://{host}:{self.port}{self.path}?token={self.token(agent)}"

    def refuse(self, agent="main", status=None):
        """Treat the agent's token as bad from now on, or answer its upgrades with an HTTP status."""
        self._refused[agent] = status

    def accept(self, agent="main"):
        del self._refused[agent]

    def links_of(self, agent="main"):
        return [link for link in self.links if link.agent == agent]

    def wait_link(self, agent="main", *, after=None, ready=True, timeout=PATIENCE):
        """The agent's newest live link, opened later than `after`, and greeted unless ready=False."""
        __tracebackhide__ = True

        def newest():
            links = [link for link in self.links_of(agent) if not after or link.opened > after.opened]
            return next((link for link in reversed(links) if link.live and (link.ready or not ready)), None)

        return wait_for(newest, f"a link from {agent}", timeout, interval=0.005)

    def _agent_of(self, request):
        """Tokens are compared as sent, so one that was decoded or encoded again is a stranger."""
        words = request.path.partition("?")[2].split("&")
        return next((agent for agent, token in list(self.tokens.items()) if f"token={token}" in words), None)

    def _welcome(self, agent):
        return agent is not None and agent not in self._refused

    def _admit(self, socket, request):
        agent = self._agent_of(request)
        self.attempts.append(Attempt(time.monotonic(), agent, request.path, request.headers))
        if request.path.partition("?")[0] != self.path:
            return socket.respond(403, "Forbidden")
        if status := self._refused.get(agent):
            return socket.respond(status, "Refused")
        return None

    async def _read(self, link):
        self.links.append(link)
        try:
            with contextlib.suppress(ConnectionClosed):
                async for message in link.socket:
                    if self.max_size and len(message.encode() if isinstance(message, str) else message) > self.max_size:
                        await link.socket.close(1009, "message too big")
                        break
                    link._receive(message)
        finally:
            link._end()


class Cloud(Endpoint):
    """The official cloud. Set the attributes below before the bridge dials."""

    path = "/mcp/"
    max_size = 40_000  # A longer message is answered with close 1009. None: no limit.
    max_reply = 8192  # A longer reply to anything but tools/list fails the test. None: no limit.
    greet = True  # Send initialize and tools/list on connect.
    ping_every = 60  # JSON-RPC pings; the link is dropped if one takes half as long.
    ws_ping_every = None

    def mint(self, agent, expires_in=YEAR):
        """A JWT shaped like the real ones."""
        expiry, number = int(time.time() + expires_in), agent_id(agent)
        claims = {"userId": 1, "agentId": number, "endpointId": f"agent_{number}", "purpose": "mcp-endpoint"}
        claims |= {"iat": int(expiry - YEAR), "exp": expiry}
        parts = [json.dumps(part).encode() for part in ({"alg": "ES256", "typ": "JWT"}, claims)]
        parts.append(hashlib.sha512(parts[1]).digest())
        return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)

    def _admit(self, socket, request):
        if refusal := super()._admit(socket, request):
            return refusal
        if "token=" not in request.path:
            return socket.respond(400, "Missing token")
        return None if self._welcome(self._agent_of(request)) else socket.respond(401, "Invalid token")

    async def _serve(self, socket):
        link = CloudLink(self, socket, self._agent_of(socket.request))
        if self.greet:
            link.ready = False
            threading.Thread(target=self._attend, args=[link], daemon=True).start()
        await self._read(link)

    def _attend(self, link):
        def over():
            return link.closed or link.silent

        with contextlib.suppress(Closed):
            try:
                link.handshake()
                link.ready = True
                while True:
                    time.sleep(self.ping_every)
                    if over():
                        return
                    link.ping(timeout=self.ping_every / 2)
            except (AssertionError, RpcError) as fault:
                if not over():
                    print(f"The cloud drops {link.agent}: {fault}")
                    link.abort() if link.ready else link.close(4004, "Internal server error")


class Relay(Endpoint):
    """xinnan-tech's mcp-endpoint-server. It says nothing until link.handshake() plays a device."""

    path = "/mcp_endpoint/mcp/"
    max_size = 1 << 20
    ws_ping_every = 20

    def mint(self, agent):
        """Percent-encoded base64, always with a plus, a slash and padding in it."""
        return quote(base64.b64encode(b"\xfb\xff\xbf" + hashlib.sha256(agent.encode()).digest()), safe="")

    async def _serve(self, socket):
        agent = self._agent_of(socket.request)
        if not self._welcome(agent):
            await socket.close(1008, "token解密失败")
            return
        link = RelayLink(self, socket, agent)
        # The clean-up of a replaced socket deregisters its successor, which stays open but deaf.
        replaced = [old for old in self.links_of(agent) if old.socket.state is State.OPEN and not old.deaf]
        link.deaf = bool(replaced)
        await asyncio.gather(self._read(link), *(old.socket.close(1000, "新连接替换") for old in replaced))
