"""Mail that makes itself known: notices and waits."""

import time

from support import fake_server, stays, wait_for
from support.clock import Clock
from support.post import agents, ask, give, heard, send, start_speakers, texts, unread

SUM = ("calculate", {"expression": "1+1"})


def notice(count, sender):
    return f"[You have {count} unread message(s), the latest from {sender}. Call read_messages.]"


def begin_wait(client, tool, **arguments):
    """Start a long wait, and return its id once it is seen to be waiting."""
    key = client.begin_call(tool, {"wait_seconds": 60, **arguments})
    client.ping()
    stays(lambda: all(message.get("id") != key for message in client.unread), 0.3, "the wait")
    return key


# Notices


def test_a_result_ends_with_one_notice_for_each_arrival(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob", expect=["codex"])
    (codex,) = agents(home, "codex")
    plain = bob.ok(*SUM)
    send(ann, "bob", "one")
    assert ann.ok(*SUM) == plain
    assert bob.ok(*SUM) == f"{plain}\n{notice(1, 'ann')}"
    assert bob.ok(*SUM) == plain
    send(codex, "bob", "two")
    assert bob.fails("calculate", {"expression": "1/0"}).endswith("\n" + notice(2, "codex"))
    assert bob.ok(*SUM) == f"{plain}\n{notice(2, 'codex')}"  # A failure may never have reached the model.
    assert bob.ok(*SUM) == plain
    assert heard(bob) == [("ann", "one"), ("codex", "two")]


def test_a_notice_comes_again_after_a_minute_until_the_mail_is_read(home, cloud):
    clock = Clock(home)
    ann, bob = start_speakers(home, cloud, "ann", "bob", config="[bridge]\nping_interval = 3600\nping_timeout = 3600")
    send(ann, "bob", "one")
    for seconds, is_told in [(0, True), (20, False), (41, True), (29, False), (32, True)]:
        clock.advance(seconds)
        assert (notice(1, "ann") in bob.ok(*SUM)) == is_told
    assert heard(bob) == [("ann", "one")]
    bob.ping()
    clock.advance(180)
    assert bob.ok(*SUM) == "1+1 = 2"


def test_a_recall_without_an_id_heeds_whom_and_what_it_names(home, cloud):
    ann, bob, cy = start_speakers(home, cloud, "ann", "bob", "cy")
    for to, words in [
        ("bob", "buy milk"),
        ("bob", "dinner at six"),
        ("bob", "bring a coat"),
        ("cy", "dinner at seven"),
    ]:
        send(ann, to, words)
    ann.ok("send_message", {"action": "recall", "to": "bob", "content": "dinner"})
    assert "no message like that" in ann.fails("send_message", {"action": "recall", "content": "lunch"})
    assert heard(bob) == [("ann", "buy milk"), ("ann", "bring a coat")]
    assert heard(cy) == [("ann", "dinner at seven")]


def test_mail_that_was_read_or_recalled_brings_no_notice(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    plain = bob.ok(*SUM)
    send(ann, "bob", "read at once")
    assert bob.ok("read_messages").endswith("read at once")
    ann.ok("send_message", {"action": "recall", "msg_id": send(ann, "bob", "oops")})
    assert bob.ok(*SUM) == plain


def test_a_notice_fits_within_the_limit_of_a_result(home, cloud):
    sender = "很长的名字" * 10
    long, bob = start_speakers(home, cloud, sender, "bob", config="max_result_bytes = 1024")
    for size in (600, 690, 720, 3000):
        send(long, "bob", "x")
        text = bob.ok("base64_encode", {"text": "x" * size})
        assert text.endswith("Call read_messages.]")
        assert len(bob.received[-1].encode()) <= 1024


def test_an_agent_gets_the_notice_as_one_more_item(home):
    home.configure(f"[upstream fake]\ncommand = {fake_server('--tool', 'hello')}")
    codex, qoder = home.mcp("--as", "codex", "--tools", "fake_*"), home.mcp("--as", "qoder")
    wait_for(lambda: "fake_hello" in codex.tools())
    plain = codex.call("fake_hello")
    send(qoder, "codex", "news")
    item = {"type": "text", "text": notice(1, "qoder")}
    assert codex.call("fake_hello") == {**plain, "content": [*plain["content"], item]}
    assert codex.call("fake_hello") == plain


def test_a_speaker_without_the_message_tools_is_not_told_to_call_them(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob", config="tools = *, -messages")
    plain = bob.ok(*SUM)
    ann.call("send_message", {"to": "bob", "content": "x"})
    assert bob.ok(*SUM) == plain


# Waits


def test_a_wait_ends_when_another_process_sends(home, cloud):
    (hall,) = start_speakers(home, cloud, "hall", expect=["codex", "qoder"])
    codex, qoder = agents(home, "codex", "qoder")
    delays = []
    for name, reader, tool in [("hall", hall, "read_messages"), ("qoder", qoder, "get_messages")] * 3:
        key = begin_wait(reader, tool)
        send(codex, name, f"round {len(delays)}")
        sent = time.monotonic()
        assert f"round {len(delays)}" in reader.end_call(key).text
        delays.append(time.monotonic() - sent)
    # The best of three, since a busy machine may hold up any one of them.
    assert max(min(delays[0::2]), min(delays[1::2])) < 0.3
    assert max(delays) < 5


def test_a_wait_ignores_other_mail_and_returns_empty_at_its_end(home):
    codex, qoder, _ = agents(home, "codex", "qoder", "claude")
    began = time.monotonic()
    key = qoder.begin_call("get_messages", {"wait_seconds": 1, "conversation_id": "mine"})
    send(codex, "claude", "for another", conversation_id="mine")
    send(codex, "qoder", "on another subject")
    assert '"messages":[]' in qoder.end_call(key).text
    assert time.monotonic() - began >= 1
    assert unread(qoder, wait_seconds=300) == ["on another subject"]


def test_a_wait_on_a_task_ends_at_each_step(home):
    codex, qoder = agents(home, "codex", "qoder")
    task = give(codex, "qoder", "check")
    for status in ("running", "completed"):
        key = begin_wait(codex, "get_task", task_id=task)
        ask(qoder, "reply_task", task_id=task, status=status)
        assert f'"status":"{status}"' in codex.end_call(key, timeout=5).text
    assert ask(codex, "get_task", task_id=task, wait_seconds=300)["status"] == "completed"


def test_a_speakers_wait_ends_before_the_deadline_of_its_call(home, cloud):
    (hall,) = start_speakers(home, cloud, "hall", config="call_deadline = 3")
    assert hall.ok("read_messages", {"wait_seconds": 300}) == "No new messages."


def test_two_waits_share_out_one_message(home):
    codex, *copies = agents(home, "codex", "qoder", "qoder")
    keys = [copy.begin_call("read_messages", {"wait_seconds": 2}) for copy in copies]
    send(codex, "qoder", "once")
    assert sorted(texts(copy.end_call(key).json()) for copy, key in zip(copies, keys, strict=True)) == [[], ["once"]]


def test_a_cancelled_wait_takes_no_mail(home):
    codex, qoder = agents(home, "codex", "qoder")
    key = begin_wait(qoder, "get_messages")
    qoder.notify("notifications/cancelled", {"requestId": key})
    qoder.ping()
    send(codex, "qoder", "kept")
    stays(lambda: ask(qoder, "read_messages", action="get_position")["unread"] == 1, 0.5)
    assert unread(qoder) == ["kept"]


def test_a_wait_on_a_lost_link_takes_no_mail(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    begin_wait(bob, "read_messages")
    bob.abort()
    bob = cloud.wait_link("bob", after=bob)
    send(ann, "bob", "kept")
    stays(lambda: bob.ok("read_messages", {"action": "get_position"}).startswith("1 unread"), 0.5)
    assert heard(bob) == [("ann", "kept")]
