"""The panel's JSON API and /metrics."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from support import PANEL_TOKEN, fake_server, wait_for
from support.push import DingTalk, Telegram
from support.shared import shared_bridge

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def bridge(tmp_path_factory):
    config = f"""
        [endpoint 客厅]
        url = {{url}}
        user = 小智A
        [endpoint spare]
        url = ws://127.0.0.1:9/mcp/?token=never-dialled
        enabled = no
        [upstream fake]
        command = {fake_server()}
        env.API_KEY = upstream-secret-value
        """
    with shared_bridge(tmp_path_factory, config) as bridge:
        yield bridge


def api(bridge, route, body=None, status=200, **options):
    __tracebackhide__ = True
    method, path = route.split(" ", 1)
    reply = bridge.http(quote(path, safe="/?=&%"), body, method=method, **options)
    assert reply.status == status, reply.text
    return reply.json()


def test_status_and_endpoints_give_the_counts_the_states_and_the_expiry(bridge):
    status = api(bridge, "GET /api/status")
    assert (status["endpoints"], status["connected"], status["pid"]) == (2, 1, bridge.pid)
    live, spare = api(bridge, "GET /api/endpoints")
    assert (live["name"], live["user"], live["state"], live["connected"]) == ("客厅", "小智A", "ready", True)
    assert live["expires"] == pytest.approx(time.time() + 365.25 * 86400, abs=3600)
    assert (spare["state"], spare["connected"], spare["expires"]) == ("off", False, None)
    assert status["links"] == bridge.home.status()["links"]


def test_a_call_gives_what_the_command_line_gives(bridge):
    reply = api(bridge, "POST /api/call", {"tool": "fake_echo", "arguments": {"text": "你好"}})
    assert reply == {"isError": False, "content": [{"type": "text", "text": "你好"}], "text": "你好"}
    assert reply == bridge.home.cli("call", "fake_echo", '{"text": "你好"}', "--json").json()
    failed = api(bridge, "POST /api/call", {"tool": "fake_fail"})
    assert (failed["isError"], failed["text"]) == (True, "it failed")


def test_the_tools_are_those_that_the_speaker_got(bridge):
    found = api(bridge, "GET /api/tools?as=小智A")
    assert {tool["name"] for tool in found["tools"] if tool["listed"]} == set(bridge.cloud.wait_link().listed)
    assert 0 < found["bytes"] <= found["budget"] == 32768
    assert found == bridge.home.cli("tools", "--json", "--as", "小智A").json()
    assert api(bridge, "GET /api/tools/fake_echo")["inputSchema"]["properties"] == {"text": {"type": "string"}}


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("GET /api/nothing", None, 404, "no such route"),
        ("PUT /api/endpoints", {}, 404, "no such route"),
        ("POST /api/stop", {}, 404, "no such route"),
        ("GET /api/tools/nothing", None, 404, "nothing"),
        ("DELETE /api/endpoints/nothing", None, 404, "客厅"),
        ("POST /api/endpoints/nothing/test", None, 404, "nothing"),
        ("POST /api/upstreams/nothing/restart", None, 404, "nothing"),
        ("DELETE /api/upstreams/nothing", None, 404, "nothing"),
        ("POST /api/contacts/nothing/test", None, 404, "nothing"),
        ("DELETE /api/contacts/nothing", None, 404, "nothing"),
        ("POST /api/call", b"{", 400, "JSON object"),
        ("POST /api/call", b"\xff\xfe", 400, "JSON object"),
        ("POST /api/call", [], 400, "JSON object"),
        pytest.param("POST /api/call", b"[" * 100_000, 400, "JSON object", id="deep"),
        ("POST /api/call", {}, 400, "tool"),
        ("POST /api/call", {"tool": "fake_ecko"}, 400, "fake_echo"),
        ("POST /api/call", {"tool": "fake_echo", "arguments": 5}, 400, "arguments"),
        ("POST /api/call", {"tool": "run_command", "arguments": {"command": "true"}}, 400, "enable shell"),
        ("POST /api/call", {"tool": "fake_echo", "as": "nobody"}, 400, "nobody"),
        ("POST /api/endpoints", {"url": "http://127.0.0.1:9/"}, 400, "wss://"),
        ("POST /api/endpoints", {"url": "ws://127.0.0.1:9/?token=x", "name": "a]\n[tool b"}, 400, "brackets"),
        ("POST /api/endpoints", {"url": "ws://127.0.0.1:9/?token=x", "user": "Admin"}, 400, "reserved"),
        ("POST /api/endpoints", {"url": "ws://127.0.0.1:9/?token=x", "name": "客厅"}, 400, "already exists"),
        ("PATCH /api/endpoints/spare", {"user": "小智A"}, 400, "already has this user"),
        ("POST /api/import", {"text": "{}"}, 400, "mcpServers"),
        ("POST /api/switch", {"on": True, "group": "nothing"}, 400, "shell"),
        ("POST /api/mail", {"to": "nobody", "content": "x"}, 400, "小智A"),
        ("GET /api/mail?user=nobody", None, 400, "nobody"),
        ("GET /api/log?after=soon", None, 400, "after"),
    ],
)
def test_a_bad_request_is_told_why_and_changes_nothing(bridge, route, body, status, words):
    before = bridge.home.config.read_bytes()
    assert words in api(bridge, route, body, status)["error"]
    assert bridge.home.config.read_bytes() == before


def test_words_come_in_the_language_asked_for(bridge):
    chinese = {"headers": {"X-Language": "zh"}}
    assert api(bridge, "GET /api/endpoints", **chinese)[0]["reason"] == "已连接，工具列表已送达。"
    assert api(bridge, "GET /api/nothing", status=404, **chinese)["error"] == "没有这个路径。"


def test_no_route_shows_a_secret(bridge):
    secrets = [bridge.cloud.token(), PANEL_TOKEN, "upstream-secret-value"]
    said = " ".join(secrets)
    api(bridge, "POST /api/call", {"tool": "fake_spew", "arguments": {"stream": "stderr", "text": "leak " + said}})
    wait_for(lambda: "leak" in bridge.http("/api/upstreams").text, "the line on stderr")
    texts = [bridge.http("/api/call", {"tool": "fake_echo", "arguments": {"text": said}}).text]
    paths = "status endpoints upstreams tools mail tasks log calls".split()
    texts += [bridge.http(path).text for path in ("/", "/metrics", *(f"/api/{path}" for path in paths))]
    assert [secret for secret in secrets for text in texts if secret in text] == []


def test_the_log_continues_from_a_count_and_calls_carry_their_times(bridge):
    count = api(bridge, "GET /api/log")["count"]
    bridge.cloud.wait_link().ok("fake_sleep", {"seconds": 0.2})
    wait_for(lambda: "call 小智A fake_sleep ok" in "".join(api(bridge, f"GET /api/log?after={count}")["lines"]))
    fresh = api(bridge, f"GET /api/log?after={count}")
    assert len(fresh["lines"]) == fresh["count"] - count
    assert api(bridge, f"GET /api/log?after={fresh['count']}")["lines"] == []
    call = api(bridge, "GET /api/calls")[-1]
    assert (call["user"], call["tool"], call["outcome"]) == ("小智A", "fake_sleep", "ok")
    assert call["seconds"] >= 0.2


def test_metrics_are_prometheus_text_and_count_calls(bridge):
    def scrape():
        reply, typed, samples = bridge.http("/metrics"), set(), {}
        assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
        assert reply.text.endswith("\n")
        for line in reply.text.splitlines():
            if kind := re.fullmatch(r"# TYPE (\w+) (counter|gauge)", line):
                typed.add(kind[1])
            elif not line.startswith("# HELP "):
                series, name, value = re.fullmatch(r'((\w+)(?:\{\w+="[^"\\]*"\})?) (\S+)', line).groups()
                assert name in typed and series not in samples
                samples[series] = float(value)
        return samples

    before, link = scrape(), bridge.cloud.wait_link()
    link.ok("fake_echo")
    link.fails("fake_fail")
    after = scrape()
    for name, rise in (("calls_total", 2), ("call_errors_total", 1)):
        series = f'xiaozhi_{name}{{caller="endpoint 客厅"}}'
        assert after[series] - before[series] == rise
    assert after['xiaozhi_endpoint_connected{endpoint="客厅"}'] == 1
    assert after['xiaozhi_endpoint_connected{endpoint="spare"}'] == 0
    assert after['xiaozhi_upstream_up{upstream="fake"}'] == 1


def test_admin_can_be_answered_but_is_no_peer_and_looking_marks_nothing(home, connect):
    link = connect()
    bridge = home.bridge
    assert api(bridge, "POST /api/mail", {"to": "main", "content": "hello"})["message_id"].startswith("msg_")
    link.fails("send_message", {"to": "all", "content": "to no one"})
    for _ in range(2):
        [message] = api(bridge, "GET /api/mail?user=main")["messages"]
        assert (message["from"], message["message"], message["status"]) == ("admin", "hello", "unread")
    assert "hello" in link.ok("read_messages")
    link.ok("send_message", {"to": "admin", "content": "hi"})
    assert [message["message"] for message in api(bridge, "GET /api/mail")["messages"]] == ["hi"]
    assert api(bridge, "GET /api/mail?outbox=1")["messages"][0]["status"] == "read"


def test_an_endpoint_is_added_renamed_on_its_socket_and_removed(home, cloud):
    home.configure("# Keep this comment.")
    bridge = home.start()
    assert api(bridge, "POST /api/endpoints", {"name": "study", "url": cloud.url()}) == {"name": "study"}
    link = cloud.wait_link()
    link.ok("get_current_time")
    for old, new in (("study", "书房/1"), ("书房%2F1", "den"), ("den", "Den")):
        api(bridge, f"PATCH /api/endpoints/{old}", {"new_name": new})
        [entry] = api(bridge, "GET /api/endpoints")
        assert (entry["name"], entry["user"], entry["calls"]) == (new, "study", 1)
    assert link.live and len(cloud.attempts) == 1
    api(bridge, "PATCH /api/endpoints/Den", {"url": cloud.url("other")})
    link.wait_closed()
    link = cloud.wait_link("other")
    api(bridge, "DELETE /api/endpoints/Den")
    link.wait_closed()
    assert api(bridge, "GET /api/endpoints") == []
    assert "# Keep this comment." in home.config.read_text()


def test_nothing_opens_a_second_socket_on_a_token_in_use(home, relay):
    home.configure(f"[endpoint main]\nurl = {relay.url()}")
    bridge = home.start()
    link = relay.wait_link()
    link.handshake()
    assert api(bridge, "POST /api/endpoints/main/test")["ok"]
    assert "main" in api(bridge, "POST /api/endpoints", {"url": relay.url() + "&x=1"}, 400)["error"]
    assert api(bridge, "POST /api/import", {"text": json.dumps({"mcpEndpoint": relay.url()})})["taken"] == []
    assert len(relay.attempts) == 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda verb: api(bridge, f"POST /api/endpoints/main/{verb}"), ["reconnect", "test"] * 4))
    relay.wait_link(after=link)
    assert not any(each.deaf for each in relay.links)


def test_testing_a_refused_endpoint_dials_at_once_and_tells_the_outcome(home, cloud):
    cloud.refuse()
    home.configure(f"[endpoint main]\nurl = {cloud.url()}")
    bridge = home.start()
    bridge.wait_state("main", "refused")
    tested = api(bridge, "POST /api/endpoints/main/test")
    assert not tested["ok"] and "refused" in tested["reason"]
    cloud.accept()
    assert api(bridge, "POST /api/endpoints/main/test")["ok"]
    assert len(cloud.attempts) == 3


def test_testing_a_link_that_is_reconnecting_waits_for_the_new_socket(home, connect):
    connect().go_silent()  # So that its closing handshake takes a while.
    api(home.bridge, "POST /api/endpoints/main/reconnect")
    assert api(home.bridge, "POST /api/endpoints/main/test")["ok"]


def test_testing_a_silent_link_says_so(home, connect):
    connect("[bridge]\nping_timeout = 1").go_silent()
    tested = api(home.bridge, "POST /api/endpoints/main/test")
    assert not tested["ok"] and re.search("ping|ended", tested["reason"])


def test_edits_made_at_the_same_time_are_all_kept(home, cloud):
    bridge, names = home.start(), [f"speaker{number}" for number in range(8)]
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(lambda name: api(bridge, "POST /api/endpoints", {"name": name, "url": cloud.url(name)}), names))
    assert sorted(entry["name"] for entry in api(bridge, "GET /api/endpoints")) == names


def test_an_upstream_is_imported_restarted_and_removed(home):
    bridge, (command, *args) = home.start(), fake_server()
    text = json.dumps({"mcpServers": {"fake": {"command": command, "args": args}}})
    assert api(bridge, "POST /api/import", {"text": text})["taken"] == ["upstream fake"]
    first = bridge.wait_state("fake", "ready")["pid"]
    api(bridge, "POST /api/upstreams/fake/restart")
    wait_for(lambda: api(bridge, "GET /api/upstreams")[0]["pid"] not in (None, first), "a new process")
    assert api(bridge, "POST /api/call", {"tool": "fake_pid"})["text"] != str(first)
    api(bridge, "DELETE /api/upstreams/fake")
    assert api(bridge, "GET /api/upstreams") == []
    wait_for(lambda: not bridge.descendants(), "its process to end")


def test_switching_a_tool_off_and_on_again_leaves_the_endpoint_as_it_was(home, connect):
    connect(f"[upstream fake]\ncommand = {fake_server('--only', 'echo,pid')}")

    def switch(tool, on):
        api(home.bridge, "POST /api/switch", {"endpoint": "main", "tool": tool, "on": on})
        tools = api(home.bridge, "GET /api/tools?as=main&brief=1")["tools"]
        return {tool["name"] for tool in tools if tool["on"] and tool["group"] == "fake"}

    assert switch("fake_echo", False) == {"fake_pid"}
    assert switch("fake", False) == set()
    assert switch("fake_echo", True) == {"fake_echo"}
    assert switch("fake", True) == {"fake_echo", "fake_pid"}


def test_a_contact_is_added_tested_written_to_and_removed(home, own):
    bridge, service = home.start(), own(Telegram())
    contact = {"name": "爸爸", "url": f" {service.url()} ", "type": "telegram", "fields": "chat_id ＝ -1001234567890\n"}
    assert api(bridge, "POST /api/contacts", contact) == {"name": "爸爸"}
    where = service.url("/…")
    assert api(bridge, "GET /api/contacts") == [
        {"name": "爸爸", "type": "telegram", "where": where, "follows": [], "error": None}
    ]
    assert api(bridge, "POST /api/contacts/爸爸/test")["ok"]
    assert api(bridge, "POST /api/mail", {"to": "爸爸", "content": "hello"})["queued"] == ["爸爸"]
    assert service.wait(2)[1].endswith("hello")
    assert (
        "爸爸" in api(bridge, "POST /api/endpoints", {"url": "ws://127.0.0.1:9/?token=x", "user": "爸爸"}, 400)["error"]
    )
    api(bridge, "DELETE /api/contacts/爸爸")
    assert api(bridge, "GET /api/contacts") == []
    assert service.key not in home.config.read_text()


def test_a_contacts_test_gives_the_services_answer_and_one_that_works_clears_a_failure(home, own):
    robot = own(DingTalk())
    home.configure(robot.section())
    bridge = home.start()
    robot.script = [robot.no(310000, f"sign not match {robot.key} {robot.secret}")] * 2
    api(bridge, "POST /api/mail", {"to": "dad", "content": "hello"})
    bridge.wait_status(lambda status: status["problems"])
    reply = api(bridge, "POST /api/contacts/dad/test")
    assert (reply["ok"], "310000 sign not match" in reply["reason"]) == (False, True)
    assert robot.key[:20] not in reply["reason"]
    assert robot.secret[:20] not in reply["reason"]
    assert [api(bridge, "POST /api/contacts/dad/test")["ok"] for _ in range(2)] == [True, True]
    assert len(robot.shown) == 2
    assert api(bridge, "GET /api/status")["problems"] == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"type": ""}, "type"),
        ({"type": "wechat"}, "wecom"),
        ({"type": "telegram"}, "chat_id"),
        ({"url": ""}, "url"),
        ({"url": "my phone"}, "http"),
        ({"name": "小智A"}, "already has this user"),
        ({"name": "admin"}, "reserved"),
        ({"name": "a]\n[tool b"}, "brackets"),
        ({"fields": "chat_id 5"}, "name = value"),
        ({"secret": "a\n[tool b]"}, ""),
    ],
)
def test_a_contact_with_a_mistake_is_refused_and_nothing_is_written(bridge, change, words):
    before = bridge.home.config.read_text()
    contact = {"name": "dad", "url": "http://127.0.0.1:9/message", "type": "gotify", **change}
    assert words in api(bridge, "POST /api/contacts", contact, 400)["error"]
    assert bridge.home.config.read_text() == before
