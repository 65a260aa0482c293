"""The files under data/: crashes, full disks, damage, locks, and the format that releases share."""

import contextlib
import fcntl
import json
import os
import random
import shutil
import stat
import subprocess
import threading
import time
from pathlib import Path

import pytest

from support import ROOT, Closed, StdioClient, need, stays, wait_for
from support.post import agents, ask, give, heard, inbox, send, start_speakers, texts, unread
from support.programs import missing

SAMPLE = ROOT / "tests/samples/format-1"


def journal(home):
    return home.path / "data/post.jsonl"


def set_aside(home):
    return sorted(home.path.glob("data/*.corrupt-*"))


def drain(agent):
    found = []
    while batch := unread(agent):
        found += batch
    return found


def test_eight_senders_lose_and_repeat_nothing_while_some_are_killed(home):
    home.configure("[bridge]\nmailbox_size = 100000")
    (reader,) = agents(home, "reader")
    senders = agents(home, *(f"sender{number}" for number in range(8)))
    acknowledged, failures, done = [[] for _ in senders], [], threading.Event()

    def keep_sending(number):
        with contextlib.suppress(Closed, BrokenPipeError):
            while not done.is_set():
                text = f"{number} {len(acknowledged[number])}"
                # The bulk makes a write span pages.
                arguments = {"to": "reader", "content": text, "metadata": {"bulk": "x" * 5000}}
                result = senders[number].call("send_message", arguments)
                if result.is_error:
                    failures.append(result.text)
                    return
                acknowledged[number].append(text)

    threads = [threading.Thread(target=keep_sending, args=[number]) for number in range(8)]
    got = []
    for thread in threads:
        thread.start()
    try:
        for victim in range(5):
            wait_for(lambda n=victim: failures or len(acknowledged[n]) >= 15 * (n + 1), "more messages", timeout=60)
            senders[victim].process.kill()
            got += unread(reader)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    got += drain(reader)

    assert failures == []
    for number, sent in enumerate(acknowledged):
        arrived = [text for text in got if text.startswith(f"{number} ")]
        in_flight = [f"{number} {len(sent)}"] if number < 5 else []
        assert arrived in (sent, sent + in_flight)
    (later,) = agents(home, "reader")
    assert ask(later, "read_messages", action="get_position") == {"unread": 0, "total": len(got)}


def test_processes_follow_each_other_through_rewrites_and_the_file_stays_small(home):
    home.configure("[bridge]\nmailbox_size = 3")
    ann, bob = agents(home, "ann", "bob")
    for number in range(100):
        text = f"{number} " + "x" * 20_000
        send(ann, "bob", text)
        assert unread(bob) == [text]
    assert journal(home).stat().st_size < 700_000
    assert sorted(file.name for file in home.path.glob("data/post*")) == ["post.jsonl", "post.jsonl.lock"]


def test_a_full_disk_gives_an_error_and_no_damage(home):
    data = home.path / "data"
    data.mkdir()
    unshare = [need("unshare"), "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    mounted = [*unshare, "sh", "-c", 'mount -t tmpfs -o size=256k tmpfs "$0" && exec "$@"', data]
    if subprocess.run([*mounted, "true"], capture_output=True).returncode:
        missing("the right to make mount namespaces")
    ann = StdioClient(home.spawn([*mounted, *home.command, "mcp", "--as", "ann", "--tools", "system"], talk=True))
    send(ann, "ann", "before")
    disk = Path(f"/proc/{ann.process.pid}/root{data}")
    with pytest.raises(OSError, match="No space"):
        (disk / "ballast").write_bytes(bytes(300_000))

    before = (disk / "post.jsonl").read_bytes()
    for tool, arguments in [
        ("send_message", {"to": "ann", "content": "x" * 9000}),
        ("create_task", {"to": "ann", "message": "x" * 9000}),
        ("remind", {"content": "x" * 9000, "in_seconds": 0}),
        ("add_note", {"content": "a first note"}),
    ]:
        refusal = ann.fails(tool, arguments).lower()
        assert "space" in refusal or "full" in refusal
    assert (disk / "post.jsonl").read_bytes() == before
    assert inbox(ann) == ["before"]

    (disk / "ballast").unlink()
    send(ann, "ann", "after")
    assert not [file.name for file in disk.iterdir() if ".tmp-" in file.name or ".corrupt-" in file.name]
    shutil.copy(disk / "post.jsonl", data)
    assert unread(*agents(home, "ann")) == ["before", "after"]
    assert set_aside(home) == []


DAMAGE = {
    "a garbled line": (lambda data: data.replace(b'"two"', b'"tw\xff\x00'), ["one", "three"]),
    "a garbled key": (lambda data: data.replace(b'"content":"two"', b'"cOntent":"two"'), ["one", "three"]),
    "a torn end": (lambda data: data[:-20], ["one", "two"]),
    "zeros at the end": (lambda data: data + bytes(4096), ["one", "two", "three"]),
    "a garbled header": (lambda data: b"?" + data[1:], ["one", "two", "three"]),
    "other JSON": (lambda data: data + b'{"a": 1}\n[1]\n[["put", "users", "x", 1]]\n', ["one", "two", "three"]),
    "noise": (lambda data: random.Random(1).randbytes(5000), []),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_corrupt_file_is_kept_and_reported_and_the_rest_is_used(home, kind):
    damage, survivors = DAMAGE[kind]
    (ann,) = agents(home, "ann")
    for text in ("one", "two", "three"):
        send(ann, "ann", text)
    ann.close()
    damaged = damage(journal(home).read_bytes())
    journal(home).write_bytes(damaged)

    (ann,) = agents(home, "ann")
    send(ann, "ann", "after")
    assert unread(ann) == [*survivors, "after"]
    (copy,) = set_aside(home)
    assert copy.read_bytes() == damaged
    ann.process.wait_output(copy.name)


def test_the_owner_is_told_of_a_corrupt_file(home):
    home.write("data/post.jsonl", "not JSON\n")
    home.write("data/notes.jsonl", "not JSON\n")
    home.start()
    home.cli("call", "add_note", '{"content": "milk"}')
    wait_for(lambda: len(set_aside(home)) == 2, "both copies")
    report = home.cli("doctor", ok=None).text
    for copy in set_aside(home):
        assert copy.name in home.log
        assert copy.name in report


def test_losing_the_counter_loses_no_mail(home):
    (ann,) = agents(home, "ann")
    send(ann, "ann", "one")
    ann.close()
    journal(home).write_bytes(journal(home).read_bytes().replace(b'"counters"', b'"cOunters"'))
    (ann,) = agents(home, "ann")
    send(ann, "ann", "two")
    assert unread(ann) == ["one", "two"]


def test_a_file_from_a_newer_release_is_left_alone(home, cloud):
    newer = '{"format": 99}\n{"something": "else"}\n'
    home.write("data/post.jsonl", newer)
    ann, _ = start_speakers(home, cloud, "ann", "bob")
    assert "newer release" in ann.fails("send_message", {"content": "x"})
    assert ann.ok("calculate", {"expression": "6*7"}).endswith("42")
    assert (journal(home).read_text(), set_aside(home)) == (newer, [])


def test_mail_works_on_after_its_folder_is_deleted(home):
    home.configure("[agent ann]\n[agent bob]")
    ann, bob = agents(home, "ann", "bob")
    send(ann, "bob", "gone")
    assert inbox(bob) == ["gone"]
    shutil.rmtree(home.path / "data")
    send(ann, "bob", "new")
    assert unread(bob) == ["new"]


def test_no_name_becomes_a_path(home, tmp_path):
    names = ["../../escape", "/escape", "..\\..\\escape", "..", "CON", "a/b", "a_b", "%2e", "小智", "小爱"]
    before = set(tmp_path.rglob("*"))
    (ann,) = agents(home, "ann")
    clients = agents(home, *names)
    for name in names:
        send(ann, name, "for " + name, conversation_id=name)
    assert [unread(client) for client in clients] == [["for " + name] for name in names]
    made = {str(path.relative_to(home.path)) for path in set(tmp_path.rglob("*")) - before}
    assert made - {"data/bridge.log"} == {"data", "data/post.jsonl", "data/post.jsonl.lock"}


def test_only_the_owner_can_read_the_mail(home):
    send(*agents(home, "ann"), "ann", "private")
    assert stat.S_IMODE(journal(home).parent.stat().st_mode) == 0o700
    assert stat.S_IMODE(journal(home).stat().st_mode) == 0o600


def test_looking_and_waiting_write_nothing(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    send(ann, "bob", "one")
    heard(bob)
    before = journal(home).stat()
    for action in ("read", "list_inbox", "list_outbox", "get_position"):
        bob.ok("read_messages", {"action": action, "wait_seconds": 1.2})
    assert journal(home).stat().st_mtime_ns == before.st_mtime_ns


def test_waiting_for_the_lock_stalls_no_ping_and_no_other_tool(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    send(ann, "bob", "first")
    with open(f"{journal(home)}.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        keys = [ann.begin_call("send_message", {"content": str(number)}) for number in range(40)]
        began = time.monotonic()
        ann.ping()
        bob.ping()
        assert "42" in bob.ok("calculate", {"expression": "6*7"})
        assert time.monotonic() - began < 4
        stays(lambda: not ann.unread, 0.3, "the senders' wait")
    assert not any(ann.end_call(key).is_error for key in keys)
    assert sorted(text for _, text in heard(bob)) == sorted(["first", *map(str, range(40))])


def test_waiting_for_the_lock_does_not_delay_an_agents_handshake(home):
    agents(home, "qoder")
    with open(f"{journal(home)}.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        codex = home.mcp("--as", "codex")
        codex.ping()
    assert ask(codex, "agent_list")["you"] == "codex"


def test_the_stored_sample_of_format_1_opens(home):
    """The sample is synthetic. Never regenerate it: a new format gets a sample of its own."""
    shutil.copytree(SAMPLE, home.path / "data")
    home.configure("[endpoint 客厅]\nurl = ws://127.0.0.1:9/mcp/?token=unused-in-this-test\nuser = 小智A")
    codex, qoder = agents(home, "codex", "qoder")
    assert {"agent_id": "codex", "agent_name": "Codex CLI", "kind": "agent"} in ask(qoder, "agent_list")["agents"]

    mail = ask(codex, "read_messages", action="list_inbox")["messages"]
    assert [(message["from"], message["status"], message["message"]) for message in mail] == [
        ("小智A", "read", "七点吃饭"),
        ("qoder", "recalled", ""),
        ("qoder", "unread", "see the diff"),
        ("qoder", "unread", "completed: a typo"),
    ]
    assert (mail[2]["conversation_id"], mail[2]["metadata"]) == ("review", {"file": "main.c"})
    tasks = ask(codex, "get_task")["tasks"]
    assert [(task["message"], task["status"], task["result"]) for task in tasks] == [
        ("fix the test", "completed", "a typo"),
        ("write the docs", "pending", None),
    ]
    assert texts(ask(qoder, "get_messages", unread_only=True)) == ["write the docs"]
    assert "浇花" in home.cli("call", "read_messages", "--as", "小智A").out  # A reminder that fell due meanwhile.
    notes = home.cli("call", "list_notes", "--as", "小智A").out
    assert [line.partition("] ")[2] for line in notes.splitlines()] == ["买牛奶", "call the plumber"]

    give(codex, "qoder", "one more")
    assert unread(qoder) == ["one more"]
    assert set_aside(home) == []
    assert all(json.loads(line) for line in journal(home).read_bytes().splitlines())


@pytest.mark.slow
def test_windows_processes_share_the_file(windows_home):
    windows_home.configure("[bridge]\nmailbox_size = 1000")
    reader, *senders = agents(windows_home, "reader", "ann", "bob", "cat")
    sent = [f"{number} 字" for number in range(90)]
    calls = [(senders[n % 3], {"to": "reader", "content": text}) for n, text in enumerate(sent)]
    keys = [(sender, sender.begin_call("send_message", arguments)) for sender, arguments in calls]
    assert not any(sender.end_call(key).is_error for sender, key in keys)
    assert sorted(drain(reader)) == sorted(sent)
