"""What goes over a link that is up: the handshake, ids, concurrency, and changes to the tool list."""

import time

import pytest

from support import RpcError, fake_server, stays, wait_for
from support.rpc import hello

FAKE = f"[upstream fake]\ncommand = {fake_server()}"
PATIENT = "[bridge]\nlist_wait = 20"  # So that a slow machine still lists the upstream at the first dial.


def test_the_cloud_gets_its_handshake_and_an_upstreams_tools_on_the_first_dial(connect, cloud):
    link = connect(PATIENT, f"[upstream fake]\ncommand = {fake_server('--delay', 1)}")
    assert link.initialized["protocolVersion"] == "2024-11-05"
    assert link.initialized["capabilities"] == {"tools": {"listChanged": True}}
    assert link.initialized["serverInfo"]["name"] == "xiaozhi-bridge"
    assert "fake_echo" in link.listed
    assert link.ok("fake_echo", {"text": "你好"}) == "你好"
    stays(lambda: link.live and len(cloud.attempts) == 1, 1.5)


def test_initialize_and_ping_do_not_wait_for_a_slow_upstream(connect, cloud):
    cloud.greet = False
    link = connect("[bridge]\nlist_wait = 60", f"[upstream slow]\ncommand = {fake_server('--delay', 60)}")
    link.begin("tools/list", id="waiting")
    assert link.reply(link.begin("initialize", hello("xz-mcp-broker", "0.0.1"), id=0), timeout=5)["result"]
    assert link.ping() < 5
    assert link.unread == []


def test_tools_of_a_late_upstream_arrive_by_a_second_dial(connect, cloud):
    first = connect("[bridge]\nlist_wait = 0.1", f"[upstream slow]\ncommand = {fake_server('--delay', 3)}")
    assert "slow_echo" not in first.listed
    assert "slow_echo" in cloud.wait_link(after=first).listed


def test_no_order_of_requests_is_required(connect, cloud):
    cloud.greet = False
    link = connect()
    assert "calculate" in link.tools()
    for params in (hello("again", "1"), None, {"protocolVersion": "2024-11-05", "unknown": 1}):
        assert link.request("initialize", params)["protocolVersion"] == "2024-11-05"
    link.send({"jsonrpc": "2.0", "id": "null params", "method": "tools/list", "params": None})
    assert link.result("null params")["tools"]


def test_ids_are_echoed_untouched(connect):
    link = connect(PATIENT, FAKE)
    for id in (0, -1, 2**70, 1.5, "0", "", "3f2a_n_1", '引"号\n', "\ud800"):
        assert link.result(link.begin("ping", id=id)) == {}
        assert link.end_call(link.begin_call("fake_echo", {"text": "hi"}, id=id)).text == "hi"


def test_a_repeated_id_gets_a_reply_each_time(connect):
    link = connect(PATIENT, FAKE)
    link.begin_call("fake_sleep", {"seconds": 0.5, "text": "slow"}, id=7)
    link.begin_call("fake_echo", {"text": "quick"}, id=7)
    assert {link.end_call(7).text, link.end_call(7).text} == {"quick", "slow"}


def test_unknown_methods_are_refused_and_notifications_are_never_answered(connect):
    link = connect()
    for method in ("notifications/initialized", "notifications/unheard_of", "ping", "tools/list"):
        link.notify(method)
    link.send({"jsonrpc": "2.0", "id": 99, "result": {}})
    for method in ("resources/list", "prompts/list", "没有"):
        with pytest.raises(RpcError) as refused:
            link.request(method, timeout=5)
        assert refused.value.code == -32601
    assert link.unread == []


def test_calls_run_side_by_side_up_to_the_bound(connect):
    link = connect(PATIENT, "max_calls = 8", FAKE)
    began = time.monotonic()
    ids = [link.begin_call("fake_sleep", {"seconds": 2, "text": str(number)}) for number in range(8)]
    assert "Too many calls" in link.fails("fake_echo")
    link.ping()
    assert link.unread == []
    assert [link.end_call(id).text for id in ids] == list("01234567")
    assert time.monotonic() - began < 10
    assert link.ok("fake_echo", {"text": "room again"}) == "room again"


def test_a_reply_never_goes_out_on_a_later_connection(connect, cloud, home):
    first = connect(PATIENT, FAKE)
    first.begin_call("fake_sleep", {"seconds": 1, "text": "for the old link"}, id=50)
    first.ping()
    first.abort()
    second = cloud.wait_link(after=first)
    wait_for(lambda: "fake_sleep ok" in home.log, "the call to end")
    second.ping()
    assert second.unread == []


def test_a_changed_list_is_announced_and_the_reconnect_waits_for_calls(connect, cloud):
    first = connect(PATIENT, FAKE)
    slow = first.begin_call("fake_sleep", {"seconds": 3})
    first.ok("fake_add_tool", {"name": "fresh"})
    first.notification("notifications/tools/list_changed")
    assert first.end_call(slow).text == "awake"
    second = cloud.wait_link(after=first)
    assert first.close_code == 1000
    assert second.call("fake_fresh").json()["tool"] == "fresh"
    assert "fake_fresh" in second.listed


def test_a_peer_that_heeds_list_changed_keeps_its_link(connect):
    link = connect(PATIENT, FAKE)
    slow = link.begin_call("fake_sleep", {"seconds": 2})
    link.ok("fake_add_tool", {"name": "fresh"})
    link.notification("notifications/tools/list_changed")
    assert "fake_fresh" in link.tools()
    link.end_call(slow)
    stays(lambda: link.live, 1)


def test_many_endpoints_share_one_child_and_get_their_own_answers(home, cloud):
    agents = [f"speaker{number}" for number in range(20)]
    home.configure(PATIENT, FAKE, *(f"[endpoint {agent}]\nurl = {cloud.url(agent)}" for agent in agents))
    bridge = home.start()
    links = [cloud.wait_link(agent) for agent in agents]
    for link in links:
        link.begin_call("fake_sleep", {"seconds": 0.2, "text": link.agent}, id=5)
    assert [link.end_call(5).text for link in links] == agents
    assert [int(pid) for pid in {link.ok("fake_pid") for link in links}] == bridge.descendants()
    assert len(cloud.attempts) == len(agents)


def test_the_same_url_twice_makes_one_link(connect, cloud, home):
    link = connect(f'[endpoint twin]\nurl = "{cloud.url()}"')
    assert home.status()["problems"] == ["bridge.ini line 4 [endpoint twin]: [endpoint main] already has this url."]
    assert link.live
    assert len(cloud.attempts) == 1


def test_the_relay_is_served_device_after_device(home, relay):
    home.configure(PATIENT, FAKE, f"[endpoint main]\nurl = {relay.url()}")
    bridge = home.start()
    link = relay.wait_link()
    assert "%3D" in relay.attempts[0].path
    assert "not yet asked for the tools" in bridge.wait_state("main", "connected")["reason"]
    assert link.received == []
    for _ in range(2):
        assert "fake_echo" in link.handshake()
        assert link.ok("fake_echo", {"text": "hi"}) == "hi"
    assert link.fails("fake_fail", {"text": "no luck"}) == "Failed: no luck"
    assert bridge.wait_state("main", "ready")["dials"] == 1
    assert all(isinstance(message, str) for message in link.received)


def test_fragments_and_the_servers_pings_are_taken(connect, cloud):
    link = connect()
    link.send_raw(['{"jsonrpc":"2.0",', '"id":"片', '段","method":"ping"}', "\n"])
    assert link.result("片段") == {}

    async def ping():
        return await (await link.socket.ping(b"\xff\x00\xfe\x01"))

    assert cloud.run(ping()) < 5
