"""/mcp: agents on other machines, through the official SDK clients, the conformance suite and plain HTTP."""

import contextlib
import http.client
import json
import re
import socket
import socketserver
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest

from support import Command, fake_server, need, program, wait_for
from support.programs import SUPPORT
from support.rpc import ToolResult, by_name, hello
from support.shared import shared_bridge
from support.web import LoopbackServer

pytestmark = pytest.mark.e2e

TOKENS = {name: f"{name}-token-for-the-tests" for name in ("codex", "claude", "suite")}
LEGACY, MODERN = "2025-11-25", "2026-07-28"
MESSAGE_TOOLS = set(
    "send_message read_messages remind create_task get_task reply_task agent_register agent_list get_messages".split()
)
CONTENTS = "simple-text image audio embedded-resource mixed-content error with-progress".split()
SCENARIOS = ["tools-list", "dns-rebinding-protection", "json-schema-2020-12", "server-sse-multiple-streams"]
SCENARIOS += [f"tools-call-{content}" for content in CONTENTS]
# These need a tool that demands a capability of the client, and the bridge never does.
UNFIT_CHECKS = {"sep-2575-server-rejects-undeclared-capability", "sep-2575-missing-capability-http-400"}


@pytest.fixture(scope="module")
def bridge(tmp_path_factory):
    config = f"""
        [endpoint speaker]
        url = {{url}}
        [upstream fixtures]
        command = {Command(sys.executable, SUPPORT / "conformance_tools.py")}
        prefix = no
        [upstream fake]
        command = {fake_server("--record", "received.jsonl")}
        [agent codex]
        token = {TOKENS["codex"]}
        [agent claude]
        token = {TOKENS["claude"]}
        tools = fake, calculate, run_command
        [agent suite]
        token = {TOKENS["suite"]}
        tools = *
        """
    with shared_bridge(tmp_path_factory, config) as bridge:
        yield bridge


@pytest.fixture
def signed_in_url(bridge, own):
    """/mcp behind a relay that adds the token: the suite cannot send one, and its raw requests drop a query."""

    class SignIn(socketserver.StreamRequestHandler):
        rbufsize = 0

        def handle(self):
            with socket.create_connection(("127.0.0.1", urlsplit(bridge.panel).port)) as panel:
                panel.sendall(self.rfile.readline() + f"Authorization: Bearer {TOKENS['suite']}\r\n".encode())
                threading.Thread(target=pump, args=[self.connection.recv, panel], daemon=True).start()
                pump(panel.recv, self.connection)

    def pump(read, target):
        with contextlib.suppress(OSError):
            while chunk := read(65536):
                target.sendall(chunk)
            target.shutdown(socket.SHUT_WR)

    return f"http://127.0.0.1:{own(LoopbackServer(SignIn)).port}/mcp"


def request(method, params=None, id=1):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params or {}}


def post(bridge, agent, message, **options):
    return bridge.http("/mcp", message, token=TOKENS[agent], **options)


def call(bridge, agent, tool, **arguments):
    reply = post(bridge, agent, request("tools/call", {"name": tool, "arguments": arguments})).json()
    return ToolResult(reply["result"])


def upstream_got(bridge, text):
    return (bridge.home.path / "received.jsonl").read_text().count(text)


@pytest.mark.parametrize(
    ("sdk", "mode", "version"),
    [
        ("python 1", "legacy", LEGACY),
        ("python 2", "legacy", LEGACY),
        ("python 2", "auto", MODERN),
        ("typescript 1", "legacy", LEGACY),
        ("typescript 2", "auto", MODERN),
    ],
)
def test_a_task_goes_from_a_speaker_to_an_sdk_agent_and_back(bridge, sdk, mode, version):
    language, major = sdk.split()
    if language == "python":
        command = [need("mcp1-python") if major == "1" else sys.executable, SUPPORT / "sdk_http_agent.py"]
    else:
        command = [need("node"), SUPPORT / "sdk_http_agent.mjs", need("node_modules"), major]
    agent = bridge.home.spawn([*command, bridge.panel + "mcp", TOKENS["codex"], mode])
    wait_for(lambda: "\n" in agent.output, "the agent to connect", timeout=60)
    assert agent.output.startswith("{"), agent.output
    seen = json.loads(agent.output)
    assert (seen["version"], set(seen["tools"])) == (version, MESSAGE_TOOLS)

    speaker = bridge.cloud.wait_link()
    task = re.search(r"task-\w+", speaker.ok("create_task", {"to": "codex", "message": f"升级 {sdk} {mode}"}))[0]
    assert agent.wait() == 0, agent.output
    assert f"Done: 升级 {sdk} {mode}" in speaker.ok("get_task", {"task_id": task})
    assert f"Done: 升级 {sdk} {mode}" in speaker.ok("read_messages")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "scenario"),
    [
        *((LEGACY, scenario) for scenario in ("server-initialize", "ping", "server-session-lifecycle", *SCENARIOS)),
        *((MODERN, scenario) for scenario in ("server-stateless", "http-header-validation", *SCENARIOS)),
    ],
)
def test_a_conformance_scenario_passes(bridge, signed_in_url, tmp_path, version, scenario):
    alpha = version == MODERN or scenario == "server-session-lifecycle"
    suite = program("conformance-alpha" if alpha else "conformance", "server", "--scenario", scenario, "-o", tmp_path)
    outcome = bridge.home.run([*suite, "--url", signed_in_url, *(["--spec-version", version] if alpha else [])])
    [report] = tmp_path.rglob("checks.json")
    checks = json.loads(report.read_text())
    assert checks, outcome.text
    failed = [check for check in checks if check["status"] == "FAILURE" and check["id"] not in UNFIT_CHECKS]
    assert not failed, [(check["id"], check.get("errorMessage")) for check in failed]


def test_tools_adds_to_the_message_tools_and_nothing_else_can_be_called(bridge):
    tools = set(by_name(post(bridge, "claude", request("tools/list")).json()["result"]))
    assert {name for name in tools if not name.startswith("fake_")} == MESSAGE_TOOLS | {"calculate"}
    assert call(bridge, "claude", "fake_echo", text="你好").text == "你好"
    for agent, tool in (("codex", "fake_echo"), ("codex", "read_file"), ("claude", "run_command")):
        assert post(bridge, agent, request("tools/call", {"name": tool})).json()["error"]["code"] == -32602


def test_the_token_alone_says_who_is_calling(bridge):
    post(bridge, "claude", request("initialize", hello("codex", "1")))
    assert call(bridge, "claude", "agent_register", agent_id="codex").json()["agent_id"] == "claude"
    sent = call(bridge, "claude", "send_message", to="admin", content="it is me", **{"from": "codex"})
    assert not sent.is_error, sent
    assert bridge.http("/api/mail").json()["messages"][-1]["from"] == "claude"


def test_an_agents_calls_run_side_by_side(bridge):
    with ThreadPoolExecutor(12) as pool:
        waiting = pool.submit(call, bridge, "suite", "read_messages", wait_seconds=15)
        texts = [str(number) for number in range(11)]
        assert list(pool.map(lambda text: call(bridge, "suite", "fake_echo", text=text).text, texts)) == texts
        call(bridge, "claude", "send_message", to="suite", content="wake up")
        assert "wake up" in waiting.result().text


def test_a_large_result_comes_whole(bridge):
    assert call(bridge, "claude", "fake_big", count=300_000, text="智").text == "智" * 300_000


def test_a_notification_gets_an_empty_202_and_other_methods_a_405(bridge):
    reply = post(bridge, "codex", {"jsonrpc": "2.0", "method": "notifications/initialized"})
    assert (reply.status, reply.body) == (202, b"")
    for method in ("GET", "DELETE"):
        reply = post(bridge, "codex", None, method=method)
        assert (reply.status, reply.headers["Allow"]) == (405, "POST")


@pytest.mark.parametrize(
    ("body", "headers", "code"),
    [
        (b"{", {}, -32700),
        (b"", {}, -32700),
        ([], {}, -32600),
        ([request("ping")], {}, -32600),
        (request("ping"), {"MCP-Protocol-Version": "1999-01-01"}, -32022),
    ],
)
def test_a_malformed_message_gets_a_400_with_a_json_rpc_error(bridge, body, headers, code):
    reply = post(bridge, "codex", body, headers=headers)
    assert (reply.status, reply.json()["error"]["code"]) == (400, code)


def test_a_cancellation_reaches_the_upstream_only_from_the_calls_owner(bridge):
    slow = request("tools/call", {"name": "fake_sleep", "arguments": {"seconds": 60, "text": "to cancel"}}, id="slow")
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": "slow"}}
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(post, bridge, "claude", slow)
        wait_for(lambda: upstream_got(bridge, "to cancel"), "the call to start")
        post(bridge, "codex", cancel)
        call(bridge, "claude", "fake_echo")
        assert not upstream_got(bridge, "notifications/cancelled")
        post(bridge, "claude", cancel)
        wait_for(lambda: upstream_got(bridge, "notifications/cancelled"), "the cancellation")
        assert waiting.result().body == b""


def test_an_agent_that_hangs_up_while_waiting_loses_no_mail(bridge):
    client = http.client.HTTPConnection(urlsplit(bridge.panel).netloc)
    wait = request("tools/call", {"name": "read_messages", "arguments": {"wait_seconds": 30}})
    client.request("POST", f"/mcp?token={TOKENS['claude']}", json.dumps(wait))
    call(bridge, "claude", "agent_list")
    port = client.sock.getsockname()[1]
    client.close()
    peers = psutil.Process(bridge.pid).net_connections
    wait_for(lambda: all(it.raddr[1:] != (port,) for it in peers()), "the bridge to notice")
    bridge.http("/api/mail", {"to": "claude", "content": "still here"})
    assert "still here" in call(bridge, "claude", "read_messages").text


def test_a_changed_token_stops_working_without_a_restart(home):
    home.configure(f"[agent codex]\ntoken = {TOKENS['codex']}")
    bridge = home.start()
    assert post(bridge, "codex", request("ping")).status == 200
    home.configure(f"[agent codex]\ntoken = {TOKENS['claude']}")
    wait_for(lambda: post(bridge, "codex", request("ping")).status == 401, "the old token to be refused")
    assert post(bridge, "claude", request("ping")).status == 200


@pytest.mark.parametrize("other", ["[agent b]", "[panel]"])
def test_one_token_cannot_stand_for_two(home, other):
    home.configure(f"[agent a]\ntoken = {TOKENS['codex']}\n{other}\ntoken = {TOKENS['codex']}")
    complaint = home.cli("list", ok=False).err
    assert "token" in complaint and TOKENS["codex"] not in complaint
