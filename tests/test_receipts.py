"""Mail counts as read only once its reader has the answer."""

import http.client
import json
import signal
from urllib.parse import urlsplit

import psutil
import pytest

from support import wait_for
from support.post import agents, ask, drain, heard, restart, send, start_speakers, store_held, stored, unread

TOKEN = "codex-token-for-the-tests"
LONG = "字" * 50_000  # More than a pipe holds.


def reading(**arguments):
    params = {"name": "read_messages", "arguments": arguments}
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}


def wait_taken(home):
    wait_for(lambda: stored(home, "mail/*/*.taken*"), "the answer to be on its way", interval=0.005)


def read_unheard(home, link):
    """Ask for the mail, and take in neither the answer nor the ping after it."""
    link.go_silent()
    link.begin_call("read_messages")
    wait_taken(home)


def deaf_agent(home, name):
    """An `mcp` process that has asked for its mail, and whose stdout no one reads."""
    process = home.spawn([*home.command, "mcp", "--as", name], talk=True)
    process.popen.stdin.write(json.dumps(reading(wait_seconds=15)).encode() + b"\n")
    process.popen.stdin.flush()
    return process


# Speakers


def test_mail_that_was_heard_stays_read_when_the_link_then_dies(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    send(ann, "bob", "dinner")
    assert heard(bob) == [("ann", "dinner")]
    assert heard(bob) == []
    bob.abort()
    assert heard(cloud.wait_link("bob", after=bob)) == []


def test_mail_stays_unread_when_the_link_dies_under_the_answer(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    send(ann, "bob", "dinner")
    read_unheard(home, bob)
    send(ann, "bob", "is ready")
    bob.abort()
    bob = cloud.wait_link("bob", after=bob)
    assert heard(bob) == [("ann", "dinner"), ("ann", "is ready")]
    assert heard(bob) == []


def test_mail_stays_unread_when_the_ping_after_the_answer_is_never_answered(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob", config="[bridge]\nping_timeout = 2")
    bob.begin_call("read_messages", {"wait_seconds": 15})
    bob.ping()
    bob.go_silent()
    send(ann, "bob", "dinner")
    wait_taken(home)
    assert heard(cloud.wait_link("bob", after=bob)) == [("ann", "dinner")]


def test_a_pong_that_answers_no_ping_is_no_receipt(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    send(ann, "bob", "dinner")
    read_unheard(home, bob)
    bob.send_bytes(b"\x8a\x04beat")  # RFC 6455 allows it as a heartbeat.
    bob.begin_call("send_message", {"to": "ann", "content": "after the pong"})
    assert heard(ann, wait_seconds=15) == [("bob", "after the pong")]
    bob.abort()
    assert heard(cloud.wait_link("bob", after=bob)) == [("ann", "dinner")]


def test_a_speaker_is_told_again_of_mail_that_it_did_not_get(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    send(ann, "bob", "dinner")
    read_unheard(home, bob)
    bob.abort()
    bob = cloud.wait_link("bob", after=bob)
    wait_for(lambda: "read_messages" in bob.ok("calculate", {"expression": "6*7"}), "a notice")


def test_only_the_part_of_a_long_message_that_was_lost_comes_again(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob", config="max_result_bytes = 1024")
    long = "".join(f"{number}段" for number in range(600))
    send(ann, "bob", long)
    parts = heard(bob)
    wait_for(lambda: stored(home, "mail/*/*.unread-*"), "the first part to count as read")
    read_unheard(home, bob)
    bob.abort()
    bob = cloud.wait_link("bob", after=bob)
    while batch := heard(bob):
        parts += batch
    assert "".join(text.removesuffix("…") for _, text in parts) == long


def test_mail_that_is_recalled_on_its_way_does_not_come_back(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    key = send(ann, "bob", "regretted")
    read_unheard(home, bob)
    ann.ok("send_message", {"action": "recall", "msg_id": key})
    bob.abort()
    assert heard(cloud.wait_link("bob", after=bob)) == []


def test_mail_on_its_way_is_not_dropped_to_make_room(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob", config="[bridge]\nmailbox_size = 1")
    send(ann, "bob", "dinner")
    read_unheard(home, bob)
    ann.call("send_message", {"to": "bob", "content": "taken or refused"})
    bob.abort()
    assert heard(cloud.wait_link("bob", after=bob))[0] == ("ann", "dinner")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
def test_mail_stays_unread_when_the_bridge_ends_under_the_answer(home, cloud, how):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    send(ann, "bob", "dinner")
    read_unheard(home, bob)
    home.bridge.stop(how)
    ann, bob = restart(home, cloud, ann, bob)
    assert heard(bob) == [("ann", "dinner")]


# Agents


def test_mail_stays_read_when_an_agent_leaves_right_after_the_answer(home):
    (codex,) = agents(home, "codex")
    send(codex, "codex", "dinner")
    key = codex.begin_call("read_messages")
    codex.close()
    assert "dinner" in codex.end_call(key).text
    assert unread(*agents(home, "codex")) == []


def test_mail_stays_unread_when_an_agents_stdout_is_closed(home):
    (codex,) = agents(home, "codex")
    reader = deaf_agent(home, "codex")
    reader.popen.stdout.close()
    send(codex, "codex", "dinner")
    reader.wait()
    assert unread(codex) == ["dinner"]


@pytest.mark.parametrize("end", ["closed", "killed"])
def test_mail_stays_unread_when_an_agent_ends_halfway_through_the_answer(home, end):
    (codex,) = agents(home, "codex")
    send(codex, "codex", LONG)
    reader = deaf_agent(home, "codex")
    assert reader.popen.stdout.read(1)
    if end == "killed":
        reader.kill()
    reader.popen.stdout.close()
    reader.wait()
    assert ask(codex, "read_messages", action="get_position") == {"unread": 1, "total": 1}
    assert "".join(drain(codex)) == LONG


def test_a_waiting_agent_gets_the_mail_that_a_killed_one_had_taken(home):
    (codex,) = agents(home, "codex")
    send(codex, "codex", LONG)
    reader = deaf_agent(home, "codex")
    with reader.popen.stdout as answer:
        assert answer.read(1)
        key = codex.begin_call("read_messages", {"wait_seconds": 15})
        ask(codex, "agent_list")
        assert ask(codex, "read_messages", action="get_position")["unread"] == 0
        reader.kill()
    assert "字" in codex.end_call(key, timeout=8).text


def test_mail_stays_unread_when_an_http_agent_hangs_up_before_the_answer(home):
    def connected():
        return any(it.raddr[1:] == (port,) for it in psutil.Process(bridge.pid).net_connections())

    def read():
        return bridge.http("/mcp", reading(), token=TOKEN).text

    home.configure(f"[agent codex]\ntoken = {TOKEN}")
    bridge = home.start()
    bridge.http("/api/mail", {"to": "codex", "content": "dinner"})
    with store_held(home):
        client = http.client.HTTPConnection(urlsplit(bridge.panel).netloc)
        client.request("POST", f"/mcp?token={TOKEN}", json.dumps(reading()))
        port = client.sock.getsockname()[1]
        wait_for(connected, "the bridge to take the request")
        client.close()
        wait_for(lambda: not connected(), "the bridge to notice")
    assert "dinner" in read()
    assert "dinner" not in read()
