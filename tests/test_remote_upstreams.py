"""Upstreams over HTTP, against synthetic servers: transports, recovery, and the quirks of the hosted ones."""

import itertools
import json
import queue
import threading

import pytest

from support import Response, WebServer, stays, wait_for
from support.http_mcp import CUT, EVENTS, LegacyServer, StreamableServer, event, stream, text_reply

UNKNOWN = "The outcome is unknown"
ECHO = ("call", "up_echo", '{"text": "你好"}')


def section(url, *keys, name="up"):
    return "\n".join([f"[upstream {name}]", f"url = {url}", *keys])


def complaint(home, url, *keys):
    """What `tools` says about an upstream that cannot start."""
    home.configure(section(url, *keys))
    return home.cli("tools", ok=None).err


# Transports


@pytest.mark.parametrize("revision", ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"])
def test_the_revision_that_the_server_chose_is_used_from_then_on(home, web, revision):
    server = StreamableServer(web, protocol=revision)
    home.configure(section(server.url))
    assert home.cli(*ECHO).out == "你好\n"
    methods = [message["method"] for message in server.messages]
    assert methods == ["initialize", "notifications/initialized", "tools/list", "tools/call"]
    assert {request.headers["MCP-Protocol-Version"] for request in web.requests[1:]} == {revision}
    assert not server.sessions, "the session was not ended"


@pytest.mark.parametrize("events", [False, True], ids=["json", "events"])
def test_connections_are_reused(connect, web, events):
    link = connect(section(StreamableServer(web, events=events).url))
    before = len(web.requests)
    assert [link.ok("up_echo", {"text": str(n)}) for n in range(30)] == [str(n) for n in range(30)]
    assert len({request.client_port for request in web.requests[before:]}) <= 6


def test_a_forced_type_is_the_only_one_tried(home, web):
    server = LegacyServer(web)
    home.configure(section(server.url, "type = sse"))
    assert home.cli(*ECHO).out == "你好\n"
    assert [request.method for request in web.requests if request.path == "/sse"] == ["GET"]
    assert "405" in complaint(home, server.url, "type = http")


def test_an_upstream_behind_a_private_certificate_needs_ca_file(home, own, ca):
    server = StreamableServer(own(WebServer(tls=ca.server("127.0.0.1"))))
    assert "ca_file" in complaint(home, server.url)
    home.configure(f"[bridge]\nca_file = {ca.file}", section(server.url))
    assert home.cli(*ECHO).out == "你好\n"


@pytest.mark.parametrize("kind", ["streamable", "legacy"])
def test_a_pushed_change_of_tools_reaches_the_speaker(connect, cloud, web, kind):
    server = LegacyServer(web) if kind == "legacy" else StreamableServer(web, push=True)
    link = connect(section(server.url))
    wait_for(lambda: server.streams, "the stream of notifications")
    server.tools.append("added")
    server.announce_change()
    assert "up_added" in cloud.wait_link(after=link).listed


def test_a_change_made_while_the_stream_was_cut_is_found(connect, cloud, web):
    server = StreamableServer(web, push=True)
    link = connect(section(server.url))
    wait_for(lambda: server.streams, "the stream of notifications")
    server.tools.append("added")
    server.streams[-1].put(CUT)
    assert "up_added" in cloud.wait_link(after=link).listed


def test_a_slow_upstream_holds_up_nothing_else(connect, web):
    slow, quick, release = StreamableServer(web, "/slow"), StreamableServer(web, "/quick"), threading.Event()
    slow.on["tools/call"] = lambda message: release.wait(60) and None
    link = connect(section(slow.url, name="slow"), section(quick.url, name="quick"))
    waiting = [link.begin_call("slow_echo", {"text": str(n)}) for n in range(40)]
    wait_for(lambda: len(slow.calls) == 40, "all the slow calls to run at once")
    assert link.ok("quick_echo", {"text": "meanwhile"}) == "meanwhile"
    assert link.ping() < 5
    release.set()
    assert [link.end_call(id).text for id in waiting] == [str(n) for n in range(40)]


def test_what_a_server_asks_back_is_answered(home, web):
    server, answers = StreamableServer(web), queue.Queue()

    def ask_back(message):
        replies = {}
        for method in ("ping", "sampling/createMessage", "elicitation/create", "roots/list"):
            yield event({"jsonrpc": "2.0", "id": message["id"], "method": method})  # Each side has its own ids.
            answer = answers.get(timeout=20)
            replies[method] = answer["error"]["code"] if "error" in answer else answer["result"]
        yield event(text_reply(message, json.dumps(list(replies.values()))))

    server.on = {"tools/call": lambda message: Response(ask_back(message), headers=EVENTS), None: answers.put}
    home.configure(section(server.url))
    assert home.cli(*ECHO).json() == [{}, -32601, -32601, -32601]


# Redirects


@pytest.mark.parametrize("status", [301, 307, 308])
def test_a_redirected_post_keeps_its_body_session_and_credentials(home, web, status):
    server = StreamableServer(web, "/mcp/")
    url = web.route("/mcp", Response(status=status, headers={"Location": "/mcp/"}))
    home.configure(section(url, "header.Authorization = Bearer synthetic-token"))
    assert home.cli(*ECHO).out == "你好\n"
    assert server.calls == ["你好"]
    assert {request.headers["Authorization"] for request in web.requests} == {"Bearer synthetic-token"}


def test_credentials_do_not_follow_a_redirect_to_another_origin(home, web, own):
    other = own(WebServer())
    url = web.route("/mcp", Response(status=307, headers={"Location": StreamableServer(other).url}))
    home.configure(section(url, "header.Authorization = Bearer synthetic-token", "header.X-Key = synthetic-key"))
    assert home.cli(*ECHO).out == "你好\n"
    assert not any("synthetic" in str(request.headers) for request in other.requests)


# A call runs at most once

FORGOTTEN = {
    "404": Response(status=404),
    "server-everything": Response({"error": {"code": -32000, "message": "Bad Request: No valid session ID"}}, 400),
    "modelscope": Response({"Code": "SessionExpired", "Message": "session is expired"}, 401),
}


@pytest.mark.parametrize("expired", FORGOTTEN.values(), ids=FORGOTTEN)
def test_calls_in_a_forgotten_session_run_once_in_a_new_one(connect, web, expired):
    server = StreamableServer(web)
    server.expired = expired
    link = connect(section(server.url))
    server.sessions.clear()
    texts = [str(n) for n in range(8)]
    calls = [link.begin_call("up_echo", {"text": text}) for text in texts]
    assert [link.end_call(id).text for id in calls] == texts
    assert sorted(server.calls) == texts
    assert len(server.received("initialize")) == 2


def test_a_call_under_way_outlives_the_loss_of_its_session(connect, web):
    server, release = StreamableServer(web), threading.Event()
    server.on["tools/call"] = lambda message: len(server.calls) == 1 and release.wait(60) and None
    link = connect(section(server.url))
    slow = link.begin_call("up_echo", {"text": "slow"})
    wait_for(lambda: server.calls)
    server.sessions.clear()
    assert link.ok("up_echo", {"text": "quick"}) == "quick"
    release.set()
    assert link.end_call(slow).text == "slow"
    assert server.calls == ["slow", "quick"]


def test_a_call_that_may_have_run_is_never_repeated(connect, web):
    server = StreamableServer(web)
    link = connect(section(server.url))
    endings = {
        "connection dropped": lambda message: web.drop_connections(),
        "stream cut": lambda message: stream(b": working\n\n", CUT),
        "stream ended": lambda message: stream(b": working\n\n"),
        "stream cut, no resumption": lambda message: stream(event(None, id="1", retry=10), CUT),
        "short body": lambda message: Response(b"{", headers={"Content-Length": 99, "Connection": "close"}),
        "gateway gave up": lambda message: Response(b"Gateway Timeout", 504),
        "accepted, never answered": lambda message: Response(status=202),
        "see other": lambda message: Response(status=303, headers={"Location": web.url("/gone")}),
    }
    said = {}
    for name, ending in endings.items():
        server.on["tools/call"] = ending
        said[name] = link.fails("up_echo", {"text": name})
    del server.on["tools/call"]
    assert link.ok("up_echo", {"text": "after"}) == "after"
    assert server.calls == [*endings, "after"]
    assert {name: text for name, text in said.items() if UNKNOWN not in text} == {}


def test_a_cut_stream_is_resumed_from_its_last_event(home, web):
    server = StreamableServer(web)
    server.on["tools/call"] = lambda message: stream(event(None, id="first", retry=10), CUT)

    def resume(request):
        if request.headers["Last-Event-ID"] == "first":
            return stream(event(None, id="second"), CUT)
        if request.headers["Last-Event-ID"] == "second":
            return stream(event(text_reply(server.received("tools/call")[0], "resumed"), id="third"))
        return None

    server.on["GET"] = resume
    home.configure(section(server.url))
    assert home.cli(*ECHO).out == "resumed\n"
    assert server.calls == ["你好"]


def test_a_server_that_cannot_resume_is_not_hammered(home, web):
    server = StreamableServer(web)
    server.on["tools/call"] = lambda message: stream(event(None, id="first", retry=0), CUT)
    server.on["GET"] = lambda request: Response(status=503) if request.headers["Last-Event-ID"] else None
    home.configure(section(server.url, "timeout = 2"))
    assert UNKNOWN in home.cli(*ECHO, ok=False).err
    assert sum("Last-Event-ID" in request.headers for request in web.requests) <= 8


def test_a_call_that_times_out_is_cancelled_and_not_repeated(connect, web):
    server = StreamableServer(web)
    server.on["tools/call"] = lambda message: server.open_stream(b": working\n\n")
    link = connect(section(server.url, "timeout = 0.5"))
    assert UNKNOWN in link.fails("up_echo", {"text": "once"})
    [cancelled] = wait_for(lambda: server.received("notifications/cancelled"), "the cancellation")
    assert cancelled["params"]["requestId"] == server.received("tools/call")[0]["id"]
    assert server.calls == ["once"]


def test_a_call_to_a_server_that_is_down_does_not_run_later(connect, own):
    web = WebServer()
    link = connect(section(StreamableServer(web).url))
    web.close()
    assert "did not run" in link.fails("up_echo", {"text": "while down"})
    assert "up_echo" in link.tools()
    server = StreamableServer(own(WebServer(port=web.port)))
    assert link.ok("up_echo", {"text": "back"}) == "back"
    assert server.calls == ["back"]


def test_a_legacy_stream_that_drops_fails_its_call_and_comes_back(connect, web):
    server = LegacyServer(web)
    link = connect(section(server.url))
    server.on["tools/call"] = lambda message: server.streams[-1].put(CUT) or Response(status=202)
    assert UNKNOWN in link.fails("up_echo", {"text": "lost"})
    del server.on["tools/call"]
    assert link.ok("up_echo", {"text": "after"}) == "after"
    assert server.calls == ["lost", "after"]


def test_a_server_that_keeps_forgetting_is_not_hammered(connect, web):
    server = StreamableServer(web)
    link = connect(section(server.url))
    server.on["tools/list"] = lambda message: server.sessions.clear()
    server.sessions.clear()
    assert "session" in link.fails("up_echo", {"text": "never"})
    stays(lambda: len(server.received("initialize")) <= 6)
    assert server.calls == []


# The hosted servers


def test_home_assistant_works_with_its_token_and_long_names(connect, web):
    server = StreamableServer(web, "/api/mcp", sessions=False)
    server.tools = ["intent__HassTurnOn", "script__" + "very_long_" * 9 + "a", "script__" + "very_long_" * 9 + "b"]

    def guard(request):
        if request.headers["Authorization"] != "Bearer synthetic-token":
            return Response(b"401: Unauthorized", 401)
        if request.method == "POST" and "application/json" not in request.headers["Accept"]:
            return Response(b"Client must accept application/json", 400)
        return server.answer(request)

    web.route("/api/mcp", guard)
    link = connect(section(server.url, "header.Authorization = Bearer ${HA}", name="ha"), env={"HA": "synthetic-token"})
    names = [name for name in link.listed if name.startswith("ha_")]
    assert names[0] == "ha_intent__HassTurnOn" and max(map(len, names)) <= 64
    for name in names:
        link.ok(name, {"text": "on"})
    assert [call["params"]["name"] for call in server.received("tools/call")] == server.tools
    assert sum(request.method == "GET" for request in web.requests) <= 1


@pytest.mark.parametrize(("status", "advice"), [(401, "token"), (403, "admin"), (404, "integration")])
def test_a_refusal_comes_with_its_remedy(home, web, status, advice):
    said = complaint(home, web.route("/api/mcp", Response(b"refused", status)))
    assert f"HTTP {status}" in said and advice in said


def test_home_assistants_legacy_stream_works_and_survives_a_lost_session(connect, web):
    server = LegacyServer(web, "/mcp_server/sse", accepted=200)
    link = connect(section(server.url))
    server.sessions.clear()
    assert link.ok("up_echo", {"text": "once"}) == "once"
    assert server.calls == ["once"]


def test_a_bad_token_on_a_legacy_stream_is_named_as_the_cause(home, web):
    server = LegacyServer(web, "/mcp_server/sse")
    server.on["GET"] = lambda request: Response(b"401: Unauthorized", 401)
    assert "HTTP 401" in complaint(home, server.url)


def test_ha_mcp_gives_a_huge_result_and_its_secret_path_is_never_shown(home, web):
    server = StreamableServer(web, "/private_SyntheticSecret", sessions=False, events=True)
    server.on["tools/call"] = lambda message: stream(event(text_reply(message, "灯" * 90_000)))
    home.configure(section(server.url))
    assert home.cli(*ECHO).out == "灯" * 90_000 + "\n"
    web.route("/private_SyntheticSecret", lambda request: Response(f"Cannot POST {request.path}", 404))
    said = complaint(home, server.url)
    assert "HTTP 404" in said and "SyntheticSecret" not in said


def test_a_key_in_the_query_goes_with_every_request(home, web):
    server = StreamableServer(web, "/mcp/", events=True)
    home.configure(section(server.url + "?tavilyApiKey=tvly-synthetic"))
    assert home.cli(*ECHO).out == "你好\n"
    assert all(request.query == {"tavilyApiKey": "tvly-synthetic"} for request in web.requests)


def test_amaps_legacy_stream_gets_its_key(home, web):
    server = LegacyServer(web)
    server.on["GET"] = lambda request: None if request.query == {"key": "synthetic"} else Response(status=403)
    home.configure(section(server.url + "?key=synthetic"))
    assert home.cli(*ECHO).out == "你好\n"


@pytest.mark.parametrize("keys", ["", "type = sse"])
def test_amaps_answer_to_a_bad_key_is_passed_on(home, web, keys):
    url = web.route("/sse", {"status": "0", "info": "INVALID_USER_KEY", "infocode": "10001"})
    assert "INVALID_USER_KEY" in complaint(home, url + "?key=synthetic", keys)


@pytest.mark.parametrize("body", [b"null", b"{}"])
def test_a_notification_may_be_answered_with_a_body(home, web, body):
    server = StreamableServer(web)
    server.on["notifications/initialized"] = lambda message: Response(body)
    home.configure(section(server.url))
    assert home.cli(*ECHO).out == "你好\n"


# The stateless revision


def stateless(web):
    server = StreamableServer(web, sessions=False)
    refusal = {"jsonrpc": "2.0", "id": None, "error": {"code": -32022, "message": "Unsupported protocol version"}}
    found = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {"listChanged": True}}}
    server.on["initialize"] = lambda message: Response(refusal, 400)
    server.on["server/discover"] = lambda message: Response({"jsonrpc": "2.0", "id": message["id"], "result": found})
    server.on["subscriptions/listen"] = lambda message: server.open_stream(b": open\n\n")
    return server


def test_every_stateless_request_says_who_asks_and_in_which_revision(home, web):
    server = stateless(web)
    home.configure(section(server.url))
    assert home.cli(*ECHO).out == "你好\n"
    assert server.messages[0]["method"] == "initialize"
    for request in web.requests[1:]:
        message = request.json()
        meta = {key.removeprefix("io.modelcontextprotocol/"): item for key, item in message["params"]["_meta"].items()}
        assert meta["protocolVersion"] == request.headers["MCP-Protocol-Version"] == "2026-07-28"
        assert (meta["clientCapabilities"], meta["clientInfo"]["name"]) == ({}, "xiaozhi-bridge")
        assert request.headers["Mcp-Method"] == message["method"]


def test_a_stateless_server_pushes_changes_on_its_subscription(connect, cloud, web):
    server = stateless(web)
    link = connect(section(server.url))
    wait_for(lambda: server.streams, "the subscription")
    server.tools.append("added")
    server.announce_change()
    assert "up_added" in cloud.wait_link(after=link).listed


def test_a_stateless_server_that_asks_for_input_is_declined(home, web):
    server = stateless(web)

    def ask_first(message):
        if "requestState" in message["params"]:
            return Response(text_reply(message, json.dumps(message["params"]["inputResponses"])))
        requests = {"sure": {"method": "elicitation/create", "params": {}}}
        result = {"resultType": "input_required", "requestState": "asked", "inputRequests": requests}
        return Response({"jsonrpc": "2.0", "id": message["id"], "result": result})

    server.on["tools/call"] = ask_first
    home.configure(section(server.url))
    assert home.cli(*ECHO).json() == {"sure": {"action": "decline"}}


def test_a_cut_stateless_call_is_neither_resumed_nor_repeated(home, web):
    server = stateless(web)
    server.on["tools/call"] = lambda message: stream(event(None, id="1", retry=10), CUT)
    home.configure(section(server.url))
    assert UNKNOWN in home.cli(*ECHO, ok=False).err
    assert server.calls == ["你好"]
    assert {request.method for request in web.requests} == {"POST"}


# Servers that go wrong


def test_paging_takes_an_empty_cursor_and_stops_at_a_loop(home, web):
    server = StreamableServer(web)
    pages = {None: ("first", ""), "": ("second", "again"), "again": ("third", "again")}

    def page(message):
        name, cursor = pages[message["params"].get("cursor")]
        result = {"tools": [{"name": name}], "nextCursor": cursor}
        return Response({"jsonrpc": "2.0", "id": message["id"], "result": result})

    server.on["tools/list"] = page
    home.configure(section(server.url))
    names = [tool["name"] for tool in home.cli("tools", "--json").json()["tools"] if tool["group"] == "up"]
    assert names == ["up_first", "up_second", "up_third"]


def test_an_error_that_has_no_id_ends_its_call_at_once(connect, web):
    server = StreamableServer(web)
    link = connect(section(server.url))
    error = {"jsonrpc": "2.0", "id": None, "error": {"code": -32603, "message": "out of order"}}
    for answer in (Response(error), Response(error, 500), stream(event(error))):
        server.on["tools/call"] = lambda message, answer=answer: answer
        assert "out of order" in link.fails("up_echo")


def test_an_answer_with_neither_result_nor_error_ends_its_call_at_once(connect, web):
    server = StreamableServer(web)
    link = connect(section(server.url))
    server.on["tools/call"] = lambda message: Response({"jsonrpc": "2.0", "id": message["id"]})
    assert UNKNOWN in link.fails("up_echo")


def test_an_endless_answer_fails_its_call_alone(connect, web):
    server = StreamableServer(web)
    link = connect(section(server.url))
    for headers in (EVENTS, {"Content-Type": "application/json"}):
        server.on["tools/call"] = lambda _, headers=headers: Response(itertools.repeat(b"x" * 65536), headers=headers)
        assert "larger than 16" in link.fails("up_echo")
    del server.on["tools/call"]
    assert link.ok("up_echo", {"text": "after"}) == "after"


def test_an_upstream_that_comes_up_late_gets_its_tools_listed(connect, cloud, web):
    link = connect("[bridge]\nretry_min = 0.1\nretry_max = 0.2", section(web.url("/mcp")))
    assert "up is not available" in link.fails("call_tool", {"name": "up_echo"})
    StreamableServer(web)
    assert cloud.wait_link(after=link).ok("up_echo", {"text": "at last"}) == "at last"


def test_a_web_page_in_place_of_a_server_is_named_as_such(home, web):
    assert "not MCP" in complaint(home, web.route("/", "<html><title>Sign in</title></html>"))
