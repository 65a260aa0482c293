"""Who gets in at the panel's port, and what a client can cost the bridge."""

import contextlib
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest

from support import PANEL_TOKEN, fake_server, fetch, free_port, need, wait_for
from support.shared import shared_bridge
from support.waiting import PATIENCE
from xiaozhi_bridge import ROUTES

pytestmark = pytest.mark.e2e

AGENT_TOKEN = "codex-token-for-the-tests"
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}


@pytest.fixture(scope="module")
def bridge(tmp_path_factory):
    config = f"""
        [endpoint main]
        url = {{url}}
        [upstream fake]
        command = {fake_server()}
        [agent codex]
        token = {AGENT_TOKEN}
        [agent tokenless]
        [panel]
        listen = 127.0.0.1:0
        token = {PANEL_TOKEN}
        hosts = bridge.example
        """
    with shared_bridge(tmp_path_factory, config) as bridge:
        yield bridge


def dial(bridge):
    return socket.create_connection(("127.0.0.1", urlsplit(bridge.panel).port), PATIENCE)


def head(*headers):
    lines = ["POST /api/call HTTP/1.1", "Host: localhost", f"Authorization: Bearer {PANEL_TOKEN}", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


def listening(bridge):
    return {it.laddr for it in psutil.Process(bridge.pid).net_connections() if it.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("token", [None, "wrong", PANEL_TOKEN[:-1], PANEL_TOKEN + "x", "é", AGENT_TOKEN])
def test_every_route_needs_the_panel_token(bridge, token):
    for route in [*ROUTES, "GET /", "GET /api/nothing"]:
        if (route, token) != ("GET /api/status", None):
            method, path = route.replace("*", "main").split()
            reply = bridge.http(path, method=method, token=token)
            assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer"), route
    assert len(bridge.cloud.attempts) == 1


def test_loopback_gets_the_two_counts_without_a_token_unless_a_proxy_forwarded_it(bridge):
    assert bridge.http("/api/status", token=None).json() == {"endpoints": 1, "connected": 1}
    for headers in ({"X-Forwarded-For": "192.0.2.1"}, {"Forwarded": "for=192.0.2.1"}, {"X-Real-IP": "192.0.2.1"}):
        assert bridge.http("/api/status", token=None, headers=headers).status == 401, headers


def test_the_token_may_be_in_the_address_and_stays_out_of_the_log(bridge):
    assert bridge.http(f"/?token={PANEL_TOKEN}", token=None).status == 200
    assert bridge.http(f"/api/endpoints?token={PANEL_TOKEN}", token=None).json()[0]["name"] == "main"
    assert PANEL_TOKEN not in bridge.home.log + bridge.output


def test_mcp_takes_only_an_agents_token(bridge):
    for token in (None, " ", "wrong", PANEL_TOKEN):
        assert bridge.http("/mcp", PING, token=token).status == 401
    assert bridge.http("/mcp", PING, token=AGENT_TOKEN).json()["result"] == {}
    assert bridge.http("/.well-known/oauth-protected-resource", token=None).status == 404


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("localhost:1234", None, 200),
        ("[::1]:1234", "http://[::1]:1234", 200),
        ("Bridge.Example", "https://bridge.example", 200),
        ("127.0.0.1:1234", "https://bridge.example", 200),
        ("127.0.0.1:1234", "https://bridge.example:8443", 200),
        ("other.example", None, 403),
        ("other.example", "http://other.example", 403),
        ("localhost.other.example", None, 403),
        ("127.0.0.1.other.example", None, 403),
        ("", None, 403),
        ("localhost:1234", "http://other.example", 403),
        ("localhost:1234", "http://localhost:5678", 403),
        ("localhost:1234", "null", 403),
    ],
)
def test_host_and_origin_are_checked_even_with_a_token(bridge, host, origin, status):
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    assert bridge.http("/api/endpoints", headers=headers).status == status
    assert bridge.http("/api/status", token=None, headers=headers).status == status
    assert bridge.http("/mcp", PING, token=AGENT_TOKEN, headers=headers).status == status


def test_the_page_has_a_strict_policy_and_no_outside_asset(bridge):
    reply = bridge.http("/")
    policy = dict(rule.strip().split(" ", 1) for rule in reply.headers["Content-Security-Policy"].split(";"))
    assert {policy[name] for name in ("default-src", "frame-ancestors", "base-uri", "form-action")} == {"'none'"}
    assert all(re.fullmatch(r"'sha256-\S+'", policy[name]) for name in ("script-src", "style-src"))
    assert policy["connect-src"] == "'self'"
    assert (reply.headers["Referrer-Policy"], reply.headers["Cache-Control"]) == ("no-referrer", "no-store")
    assert "Access-Control-Allow-Origin" not in reply.headers
    assert not re.search(r"""(src|href)=["'](?!data:)""", reply.text)


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (head("Content-Length: 999999999"), 413),
        (head("Content-Length: -1"), 411),
        (head("Transfer-Encoding: chunked"), 411),
        (head("X-Long: " + "x" * 70_000), 431),
        (head(*(f"X-{number}: x" for number in range(200))), 431),
    ],
    ids=["huge", "negative", "chunked", "long header", "many headers"],
)
def test_an_unbounded_request_is_refused_before_its_body(bridge, request_, status):
    with dial(bridge) as sock:
        sock.sendall(request_)
        assert int(sock.makefile("rb").readline().split()[1]) == status


def test_an_oversized_body_still_gets_its_answer(bridge):
    assert bridge.http("/api/call", b" " * (5 << 20)).status == 413


def test_slow_clients_are_cut_off_while_others_and_slow_calls_are_served(bridge):
    with dial(bridge) as silent, dial(bridge) as dripping, ThreadPoolExecutor() as pool:
        slow_call = pool.submit(bridge.http, "/api/call", {"tool": "fake_sleep", "arguments": {"seconds": 11}})
        dripping.sendall(head("Content-Length: 10000"))
        assert bridge.http("/api/status").status == 200

        def is_cut():
            try:
                dripping.sendall(b" ")
            except OSError:
                return True

        wait_for(is_cut, "the dripping client to be cut off", interval=0.2)
        assert silent.recv(1) == b""
        assert slow_call.result().json()["text"] == "awake"


def test_many_idle_connections_take_few_threads_and_leave_the_link_alone(bridge):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(dial(bridge)) for _ in range(100)]
        assert sockets[-1].recv(100).startswith(b"HTTP/1.0 503")
        assert psutil.Process(bridge.pid).num_threads() < 80
        assert bridge.cloud.wait_link().ok("fake_echo", {"text": "here"}) == "here"

    def is_served():
        with contextlib.suppress(OSError):
            return bridge.http("/api/status").status == 200

    wait_for(is_served, "the panel to answer again")


@pytest.mark.netns
def test_it_binds_loopback_and_keeps_its_first_token_privately(home):
    home.config.unlink()
    bridge = home.start()
    token = bridge.wait_output(r"token=(\w{22,})")[1]
    assert ("127.0.0.1", 37246) in listening(bridge)
    assert {address.ip for address in listening(bridge)} == {"127.0.0.1"}
    assert (home.path / ".env").stat().st_mode & 0o777 == 0o600
    bridge.stop()
    assert home.start().http("/api/endpoints", token=token).status == 200
    assert token not in home.log


@pytest.mark.netns
def test_no_network_is_trusted_and_allow_never_replaces_the_token(home):
    """The addresses are put on the loopback interface of this test's own namespace."""
    shared, lan, neighbour = addresses = "100.64.0.7", "192.168.1.7", "192.168.1.130"
    for address in addresses:
        subprocess.run([need("ip"), "address", "add", address, "dev", "lo"], check=True)
    panel = f"[panel]\nlisten = 0.0.0.0:37246\ntoken = {PANEL_TOKEN}"

    def status(address, token=PANEL_TOKEN):
        return fetch(f"http://{address}:37246/api/status?token={token}").status

    home.configure(panel)
    home.start()
    assert [status(address) for address in addresses] == [403, 403, 403]
    home.configure(panel, "allow = 192.168.1.0/25, fd00::/8")
    wait_for(lambda: status(lan) == 200, "the change to be taken")
    assert [status(lan, ""), status(neighbour), status(shared)] == [401, 403, 403]

    home.bridge.stop()
    home.configure(panel)
    home.start(env={"PANEL_ALLOW_CIDRS": "100.64.0.0/10"})
    assert [status(shared), status(shared, ""), status(lan)] == [200, 401, 403]


def test_an_allow_that_is_no_cidr_is_reported(home):
    home.configure("[panel]\nlisten = 127.0.0.1:0\nallow = 192.168.")
    assert re.search(r"line 3.*192\.168\.", home.cli("list", ok=False).err)


def test_a_taken_port_is_reported_and_the_links_carry_on(home, connect, own):
    port = own(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    assert connect(f"[panel]\nlisten = 127.0.0.1:{port}").ok("base64_encode", {"text": "hi"}) == "aGk="
    home.bridge.wait_output(f"cannot listen on port {port}")
    assert f"cannot listen on port {port}" in home.cli("status").out

    other = free_port()
    home.config.write_text(home.config.read_text().replace(f"127.0.0.1:{port}", f"127.0.0.1:{other}"))
    assert home.bridge.panel == f"http://127.0.0.1:{other}/"
    assert home.status()["problems"] == []


def test_the_panel_can_be_off(home, connect):
    connect("[panel]\nlisten = off")
    assert home.status()["panel"] is None
    assert "off" in home.cli("panel", ok=False).err
    assert not (home.path / ".env").exists()


def test_the_http_server_is_not_loaded_until_someone_comes(home):
    bridge = home.start(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert bridge.panel and "http.server" not in bridge.output
    bridge.http("/")
    bridge.wait_output(r"http\.server")
