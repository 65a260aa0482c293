"""The files under data/post/: kills, damage, locks, and what they cost in memory and writes."""

import contextlib
import json
import random
import re
import stat
import threading
import time

import psutil
import pytest

from support import Closed, stays, wait_for
from support.post import (
    agents,
    ask,
    call_as,
    drain,
    endpoint,
    give,
    heard,
    inbox,
    send,
    start_speakers,
    store_held,
    stored,
    unread,
)


def set_aside(home):
    return stored(home, "damaged/*")


def holding(home, text):
    """The files anywhere under data/ that have this text in them."""
    return [file for file in (home.path / "data").rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


def one_of_each(agent, word):
    """Store a message, a task, a reminder and a note for oneself, each with the word and its kind as its text."""
    send(agent, "ann", f"{word} mail")
    give(agent, "ann", f"{word} tasks")
    agent.ok("remind", {"content": f"{word} reminders", "in_seconds": 3600})
    agent.ok("add_note", {"content": f"{word} notes"})


@pytest.fixture
def ann(home):
    """An agent that has the note tools too."""
    return home.mcp("--as", "ann", "--tools", "system")


# Several processes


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
    assert set_aside(home) == stored(home, "tmp/*") == []


def test_a_message_to_all_reaches_everyone_or_no_one_when_its_sender_is_killed(home):
    names = ["ann", "bob", "cat"]
    home.configure("[bridge]\nmailbox_size = 100000", *(f"[agent {name}]" for name in names))
    acknowledged = []
    for round in range(5):
        (sender,) = agents(home, "sender")
        sent = [f"{round} {number}" for number in range(40)]
        keys = {sender.begin_call("send_message", {"to": "all", "content": text}): text for text in sent}
        wait_for(lambda sender=sender, round=round: len(sender.unread) > round, "some answers", interval=0.001)
        sender.process.kill()
        sender.wait_closed()
        replies = [reply for reply in sender.unread if isinstance(reply, dict) and "result" in reply]
        acknowledged += [keys[reply["id"]] for reply in replies if not reply["result"].get("isError")]
    first, *others = map(drain, agents(home, *names))
    assert others == [first, first]
    assert len(first) == len(set(first))
    assert set() < set(acknowledged) <= set(first)


def test_waiting_for_the_lock_stalls_no_ping_and_no_other_tool(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    send(ann, "bob", "first")
    with store_held(home):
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
    with store_held(home):
        codex = home.mcp("--as", "codex")
        codex.ping()
    assert ask(codex, "agent_list")["you"] == "codex"


def test_windows_processes_share_the_store(windows_home):
    windows_home.configure("[bridge]\nmailbox_size = 1000")
    reader, *senders = agents(windows_home, "reader", "ann", "bob", "cat")
    sent = [f"{number} 字" for number in range(90)]
    calls = [(senders[n % 3], {"to": "reader", "content": text}) for n, text in enumerate(sent)]
    keys = [(sender, sender.begin_call("send_message", arguments)) for sender, arguments in calls]
    assert not any(sender.end_call(key).is_error for sender, key in keys)
    assert sorted(drain(reader)) == sorted(sent)
    assert set_aside(windows_home) == []


# Damage

DAMAGE = {
    "noise": lambda data: random.Random(1).randbytes(5000),
    "empty": lambda data: b"",
    "truncated": lambda data: data[:-20],
    "zeros": lambda data: bytes(len(data)),
    "not UTF-8": lambda data: data.replace(b'"two"', b'"tw\xff"'),
    "a garbled key": lambda data: data.replace(b'"content"', b'"cOntent"'),
    "a wrong type": lambda data: data.replace(b'"two"', b"2"),
    "other JSON": lambda data: b"[1]",
    "nested without end": lambda data: b"[" * 100_000,
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_message_is_set_aside_and_costs_no_other(home, ann, kind):
    for text in ("one", "two", "three"):
        send(ann, "ann", text)
    file = stored(home)[1]
    damaged = DAMAGE[kind](file.read_bytes())
    file.write_bytes(damaged)

    send(ann, "ann", "after")
    assert unread(ann) == ["one", "three", "after"]
    assert ask(ann, "read_messages", action="get_position") == {"unread": 0, "total": 3}
    (copy,) = set_aside(home)
    assert copy.read_bytes() == damaged
    ann.process.wait_output(copy.name)


@pytest.mark.parametrize(
    ("kind", "tool", "arguments"),
    [("tasks", "get_task", {}), ("reminders", "remind", {"action": "list"}), ("notes", "list_notes", {})],
)
def test_a_damaged_task_reminder_or_note_costs_no_other(home, ann, kind, tool, arguments):
    one_of_each(ann, "spoilt")
    one_of_each(ann, "sound")
    stored(home, f"{kind}/**/*.json")[0].write_bytes(b"")
    listing = ann.ok(tool, arguments)
    assert f"sound {kind}" in listing and "spoilt" not in listing
    assert len(set_aside(home)) == 1


@pytest.mark.parametrize("is_spare", [False, True], ids=["record", "spare"])
@pytest.mark.parametrize("renamed", [False, True], ids=["as added", "renamed"])
def test_a_damaged_user_file_costs_no_mail(home, cloud, renamed, is_spare):
    home.configure(endpoint(cloud, "study"), "user = ann")
    call_as(home, "admin", "send_message", to="ann", content="dinner")
    if renamed:
        home.configure("[endpoint den]", f"url = {cloud.url('study')}", "user = ann")
        assert "dinner" in call_as(home, "ann", "read_messages", action="list_inbox")
    (file,) = (file for file in stored(home, "users/*.json") if (".spare" in file.name) == is_spare)
    file.write_bytes(b"")
    assert "dinner" in call_as(home, "ann", "read_messages")


@pytest.mark.parametrize("running", [True, False], ids=["running", "stopped"])
def test_doctor_finds_and_names_each_damaged_file(home, ann, running):
    one_of_each(ann, "spoilt")
    ann.close()
    if running:
        home.start()
    files = [stored(home, f"{kind}/**/*.json")[0] for kind in ("mail", "tasks", "reminders", "notes", "users")]
    for file in files:
        file.write_text("not JSON")
    report = home.cli("doctor", ok=None).text
    assert len(set_aside(home)) == len(files)
    assert [copy.name for copy in set_aside(home) if copy.name not in report] == []


def test_files_that_notepad_has_saved_still_open(home, ann):
    one_of_each(ann, "牛奶")
    ann.close()
    for file in stored(home, "**/*.json"):
        text = json.dumps(json.loads(file.read_bytes()), indent=2, ensure_ascii=False) + "\n"
        file.write_text(text, "utf-8-sig", newline="\r\n")
    ann = home.mcp("--as", "ann", "--tools", "system")
    assert unread(ann) == ["牛奶 mail", "牛奶 tasks"]
    assert "牛奶 tasks" in ann.ok("get_task")
    assert "牛奶 reminders" in ann.ok("remind", {"action": "list"})
    assert "牛奶 notes" in ann.ok("list_notes")
    assert set_aside(home) == []


def test_files_that_other_programs_leave_are_passed_over(home, ann):
    one_of_each(ann, "sound")
    folders = [path for path in stored(home, "**") if path.name != "tmp"]
    strays = [folder / name for folder in folders for name in (".DS_Store", "Thumbs.db", "._copy.json")]
    for stray in strays:
        stray.write_bytes(b"\0\1")
    home.cli("doctor", ok=None)
    (later,) = agents(home, "ann")
    assert unread(later) == ["sound mail", "sound tasks"]
    assert ask(later, "read_messages", action="list_outbox")["messages"]
    assert all(stray.exists() for stray in strays)


@pytest.mark.parametrize("content", [None, b"", b"\xff" * 40, b"1"], ids=["deleted", "empty", "noise", "behind"])
def test_losing_the_counter_loses_neither_mail_nor_its_order(home, ann, content):
    for text in "123":
        send(ann, "ann", text)
    ann.close()
    (lock,) = stored(home, "lock")
    lock.unlink() if content is None else lock.write_bytes(content)
    (ann,) = agents(home, "ann")
    send(ann, "ann", "4")
    assert unread(ann) == ["1", "2", "3", "4"]


def test_mail_works_on_after_its_folder_is_deleted(home):
    home.configure("[agent ann]\n[agent bob]")
    ann, bob = agents(home, "ann", "bob")
    send(ann, "bob", "gone")
    assert inbox(bob) == ["gone"]
    (home.path / "data").rename(home.cwd / "bin")  # In one step, since the agents may be making it anew.
    send(ann, "bob", "new")
    assert unread(bob) == ["new"]


def test_a_store_from_a_newer_release_is_left_alone(home, cloud):
    newer = '{"format": 99}\n{"something": "else"}\n'
    marker = home.write("data/post.jsonl", newer)
    ann, _ = start_speakers(home, cloud, "ann", "bob")
    assert "newer release" in ann.fails("send_message", {"content": "x"})
    assert "42" in ann.ok("calculate", {"expression": "6*7"})
    assert (marker.read_text(), stored(home, "**/*.json"), set_aside(home)) == (newer, [], [])


def test_a_message_from_a_newer_release_is_left_alone(home, ann):
    send(ann, "ann", "one")
    (file,) = stored(home)
    newer = '{"format": 99, "something": "else"}'
    file.write_text(newer)
    assert "newer release" in ann.fails("read_messages")
    assert "newer release" in home.cli("doctor", ok=False).text
    assert (file.read_text(), set_aside(home)) == (newer, [])


# What is on the disk


def test_a_message_is_one_json_file_that_a_person_can_read(home, ann):
    key = send(ann, "ann", "七点吃饭")
    (file,) = stored(home)
    assert json.loads(file.read_bytes()).items() >= {"format": 2, "id": key, "content": "七点吃饭"}.items()
    assert holding(home, "七点吃饭") == [file]


def test_recalled_text_is_gone_from_the_disk(home, cloud):
    bob, _ = start_speakers(home, cloud, "bob", "cat", expect=["ann"])
    (ann,) = agents(home, "ann")
    key = send(ann, "all", "regretted words", metadata={"also": "regretted data"})
    heard(bob)
    assert len(holding(home, "regretted")) == 2
    ann.ok("send_message", {"action": "recall", "msg_id": key})
    home.bridge.stop()
    assert holding(home, "regretted") == []


@pytest.mark.parametrize("seconds", [3600, 0], ids=["waiting", "due"])
def test_a_recalled_reminder_is_gone_from_the_disk(home, ann, seconds):
    key = ask(ann, "remind", content="regretted words", in_seconds=seconds)["message_id"]
    assert inbox(ann) == ([] if seconds else ["regretted words"])
    ann.ok("remind", {"action": "recall", "msg_id": key})
    assert holding(home, "regretted") == []


def test_no_name_becomes_a_path(home, tmp_path):
    names = ["../../escape", "/escape", "..\\..\\escape", "..", "CON", "a/b", "a_b", "%2e", "小智", "小爱"]
    before = set(tmp_path.rglob("*"))
    (ann,) = agents(home, "ann")
    clients = agents(home, *names)
    for name in names:
        send(ann, name, "for " + name, conversation_id=name)
    assert [unread(client) for client in clients] == [["for " + name] for name in names]
    made = {path.relative_to(home.path).as_posix() for path in set(tmp_path.rglob("*")) - before}
    ours = r"data(/(bridge\.log|(post|notes)\.jsonl(\.lock)?|post(/\w[\w.-]*)*))?"
    assert [path for path in made if not re.fullmatch(ours, path, re.ASCII) or re.search("escape|CON|a_b", path)] == []


def test_only_the_owner_can_read_what_is_stored(home):
    home.command = ["sh", "-c", 'umask 0 && exec "$@"', "sh", *home.command]
    ann = home.mcp("--as", "ann", "--tools", "system")
    one_of_each(ann, "private")
    unread(ann)
    ann.close()
    paths = [home.path / "data", *(home.path / "data").rglob("*")]
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) != (0o700 if path.is_dir() else 0o600)] == []


# What it costs


def test_a_mailbox_keeps_no_more_files_than_its_size(home):
    home.configure("[bridge]\nmailbox_size = 3")
    ann, bob = agents(home, "ann", "bob")
    for number in range(30):
        send(ann, "bob", f"text {number}")
        assert unread(bob) == [f"text {number}"]
    assert len(holding(home, "text ")) == 3


def test_a_mailbox_is_bounded_in_bytes_and_drops_only_read_mail(home):
    home.configure("[bridge]\nmailbox_bytes = 200000")
    ann, bob = agents(home, "ann", "bob")
    sent = [f"{number}" + "字" * 20_000 for number in range(4)]  # 60,000 bytes each.
    for text in sent[:3]:
        send(ann, "bob", text)
    assert "full" in ann.fails("send_message", {"to": "bob", "content": sent[3]})
    assert unread(bob, limit=1) == sent[:1]
    assert ask(bob, "read_messages", action="get_position") == {"unread": 2, "total": 3}
    send(ann, "bob", sent[3])
    assert inbox(bob) == sent[1:]
    assert sum(file.stat().st_size for file in stored(home)) <= 200_000


def test_bodies_stay_out_of_every_process_memory(home, cloud):
    def resident(process):
        return psutil.Process(process.pid).memory_info().rss

    (bob,) = start_speakers(home, cloud, "bob", config="[bridge]\nmailbox_bytes = 50000000", expect=["ann", "cat"])
    ann, cat = agents(home, "ann", "cat")

    def fill(count):
        for _ in range(count):
            send(ann, "all", "x" * 100_000)
        bob.ok("read_messages", {"action": "get_position"})
        ask(cat, "read_messages", action="get_position")
        return [resident(each) for each in (home.bridge, ann.process, cat.process)]

    before, after = fill(5), fill(250)  # 25 MB in each of two mailboxes.
    (later,) = agents(home, "cat")
    assert ask(later, "read_messages", action="get_position")["unread"] == 255
    growth = [now - then for then, now in zip([*before, before[2]], [*after, resident(later.process)], strict=True)]
    assert max(growth) < 10_000_000


def test_looking_waiting_and_idling_write_nothing(home, cloud):
    def stamps():
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in stored(home, "**/*")}

    ann, bob = start_speakers(home, cloud, "ann", "bob", expect=["codex"])
    (codex,) = agents(home, "codex")
    send(ann, "codex", "stays unread")
    ann.ok("remind", {"content": "much later", "in_seconds": 3600})
    send(ann, "bob", "one")
    heard(bob)
    heard(bob)  # This waits until the first answer is settled.
    before = stamps()
    for action in ("read", "list_inbox", "list_outbox", "get_position"):
        bob.ok("read_messages", {"action": action, "wait_seconds": 0.5})
    assert inbox(codex) == ["stays unread"]
    home.status()
    stays(lambda: stamps() == before, 2, "an untouched store")
