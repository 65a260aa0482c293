"""Homes that earlier releases wrote open whole, and those releases then keep out."""

import json
import re
import shutil
import subprocess

import pytest

from support import ROOT, SCRIPT, need, wait_for
from support.family import phone
from support.post import (
    agents,
    ask,
    call_as,
    drain,
    endpoint,
    give,
    heard,
    inbox,
    restart,
    send,
    start_speakers,
    stored,
    texts,
    unread,
)

SAMPLE = ROOT / "tests/samples/format-1"
LAST_OF_FORMAT_1 = "f9bb113"


def journals(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.jsonl")}


def kept_journals(home):
    """The old files, by the names that they had."""
    kept = [(file.name.partition(".format-1-")[0], file.read_bytes()) for file in home.path.glob("data/*.format-1-*")]
    assert len(kept) == len(dict(kept)), "one is kept twice"
    return dict(kept)


@pytest.fixture
def old_home(home, cloud):
    """A home whose script is the last that wrote format 1."""
    shown = subprocess.run([need("git"), "show", f"{LAST_OF_FORMAT_1}:{SCRIPT.name}"], cwd=ROOT, capture_output=True)
    if shown.returncode:
        pytest.skip(f"needs the history back to commit {LAST_OF_FORMAT_1}")  # No tool that could be installed.
    home.write(SCRIPT.name, shown.stdout)
    cloud.greet = False  # It would drop the link over that release's tool names.
    return home


def upgrade(home):
    home.write(SCRIPT.name, SCRIPT.read_bytes())


def test_the_stored_sample_of_format_1_opens_whole_and_is_kept(home):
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
    assert "浇花" in call_as(home, "小智A", "read_messages")  # A reminder that fell due meanwhile.
    assert re.findall("买牛奶|call the plumber", call_as(home, "小智A", "list_notes")) == ["买牛奶", "call the plumber"]

    give(codex, "qoder", "one more")
    assert unread(qoder) == ["one more"]
    assert stored(home, "damaged/*") == []
    assert kept_journals(home) == journals(SAMPLE)


def test_the_upgrade_is_made_once_and_the_old_files_may_be_deleted(home):
    shutil.copytree(SAMPLE, home.path / "data")
    (codex,) = agents(home, "codex")
    assert unread(codex) == ["see the diff", "completed: a typo"]
    codex.close()
    for file in home.path.glob("data/*.format-1-*"):
        file.unlink()
    (codex,) = agents(home, "codex")
    assert ask(codex, "read_messages", action="get_position") == {"unread": 0, "total": 4}


DAMAGE = {
    "a torn end": lambda data: data[:-20],
    "zeros at the end": lambda data: data + bytes(4096),
    "a garbled header": lambda data: b"?" + data[1:],
    "a garbled line": lambda data: data.replace(b'"write the docs"', b'"write\xff\x00'),
    "other JSON": lambda data: data + b'{"a": 1}\n[1]\n[["put", "users", "x", 1]]\n[["put", "users", "y", {}]]\n',
    "BOM and CRLF": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_journal_gives_all_that_is_whole_in_it(home, kind):
    damaged = DAMAGE[kind]((SAMPLE / "post.jsonl").read_bytes())
    home.write("data/post.jsonl", damaged)
    assert unread(*agents(home, "codex")) == ["see the diff", "completed: a typo"]
    assert kept_journals(home) == {"post.jsonl": damaged}


def test_a_home_that_the_last_release_of_format_1_wrote_opens_whole(old_home, cloud):
    def seen_by(agent):
        boxes = [ask(agent, "read_messages", action=action) for action in ("list_inbox", "list_outbox", "get_position")]
        stored_keys = "task_id from to message status result created_at updated_at".split()
        tasks = [[task[key] for key in stored_keys] for task in ask(agent, "get_task")["tasks"]]
        return boxes, tasks, ask(agent, "agent_list")

    def reminders(agent):
        return [(it["message_id"], it["message"], it["due"]) for it in ask(agent, "remind", action="list")["reminders"]]

    home = old_home
    ann, bob = start_speakers(home, cloud, "ann", "bob", expect=["codex"])
    (codex,) = agents(home, "codex")
    send(ann, "bob", "already heard")
    heard(bob)
    send(ann, "all", "七点吃饭")
    bob.ok("add_note", {"content": "buy milk"})
    bob.ok("add_note", {"content": "call the plumber"})
    (qoder,) = agents(home, "qoder")
    ask(qoder, "agent_register", agent_id="qoder", agent_name="Qoder IDE")
    assert unread(codex) == ["七点吃饭"]
    send(qoder, "codex", "see the diff", conversation_id="review", metadata={"file": "main.c"})
    qoder.ok("send_message", {"action": "recall", "msg_id": send(qoder, "codex", "oops")})
    done, running, _ = (give(codex, "qoder", text) for text in ("fix the test", "write the docs", "tidy up"))
    ask(qoder, "reply_task", task_id=done, status="completed", message="a typo")
    ask(qoder, "reply_task", task_id=running, status="running")
    ask(codex, "remind", content="water the plants", in_seconds=3600, to="bob")
    before = [seen_by(codex), seen_by(qoder), reminders(codex)]
    codex.close()
    qoder.close()
    home.bridge.stop()
    written = journals(home.path / "data")
    assert sorted(written) == ["notes.jsonl", "post.jsonl"] and stored(home) == []

    upgrade(home)
    ann, bob = restart(home, cloud, ann, bob)
    codex, qoder = agents(home, "codex", "qoder")
    assert [seen_by(codex), seen_by(qoder), reminders(codex)] == before
    assert heard(bob) == [("ann", "七点吃饭")]
    assert "already heard" in bob.ok("read_messages", {"action": "list_inbox"})
    assert "water the plants" in bob.ok("remind", {"action": "list"})
    assert re.findall("buy milk|call the plumber", bob.ok("list_notes")) == ["buy milk", "call the plumber"]
    assert "buy milk" not in ann.ok("list_notes")
    ask(qoder, "reply_task", task_id=running, status="completed", message="written")
    assert unread(codex) == ["see the diff", "completed: a typo", "completed: written"]
    assert (kept_journals(home), stored(home, "damaged/*")) == (written, [])


def test_users_whom_the_old_release_renamed_or_removed_keep_their_own_mail(old_home, cloud):
    home = old_home
    home.configure(endpoint(cloud, "study"), endpoint(cloud, "attic"))
    call_as(home, "study", "send_message", to="attic", content="for the one who left")
    call_as(home, "attic", "send_message", to="study", content="for the one who stays")
    home.cli("user", "study", "Ann")
    home.cli("remove", "attic")
    upgrade(home)
    home.cli("add", "attic", cloud.url("newcomer"), "Bob")
    assert "who stays" in call_as(home, "Ann", "read_messages")
    assert "who left" not in call_as(home, "Bob", "read_messages", action="list_inbox")


def test_a_message_that_was_read_in_part_goes_on_where_it_stopped(old_home, cloud):
    home, long = old_home, "".join(f"{number}段" for number in range(400))
    ann, bob = start_speakers(home, cloud, "ann", "bob", config="max_result_bytes = 1024")
    send(ann, "bob", long)
    parts = heard(bob)
    home.bridge.stop()
    upgrade(home)
    ann, bob = restart(home, cloud, ann, bob)
    while batch := heard(bob):
        parts += batch
    assert "".join(text.removesuffix("…") for _, text in parts) == long


@pytest.mark.parametrize("has_notes", [True, False], ids=["with notes", "before any note"])
def test_an_old_agent_that_is_still_running_refuses_to_write(old_home, has_notes):
    home = old_home
    old = home.mcp("--as", "ann", "--tools", "system")
    send(old, "ann", "before")
    if has_notes:
        old.ok("add_note", {"content": "an old note"})
    upgrade(home)
    (new,) = agents(home, "ann")
    files = journals(home.path / "data"), kept_journals(home)
    for tool, arguments in [
        ("send_message", {"to": "ann", "content": "astray"}),
        ("create_task", {"to": "ann", "message": "astray"}),
        ("remind", {"content": "astray", "in_seconds": 0}),
        ("add_note", {"content": "astray"}),
        ("read_messages", {}),
    ]:
        assert "newer release" in old.fails(tool, arguments)
    old.close()
    assert (journals(home.path / "data"), kept_journals(home)) == files
    assert unread(new) == ["before"]


def test_all_that_an_old_agent_sent_during_the_upgrade_arrives(old_home):
    home = old_home
    home.configure("[bridge]\nmailbox_size = 100000", "[agent bob]")
    (old,) = agents(home, "ann")
    upgrade(home)
    new, sent = home.mcp("--as", "bob", handshake=False), []

    def is_refused():
        result = old.call("send_message", {"to": "bob", "content": str(len(sent))})
        sent.extend([] if result.is_error else [str(len(sent))])
        return result.is_error

    wait_for(is_refused, "the old agent to be kept out", interval=0)
    new.handshake()
    assert drain(new) == sent


def test_an_upgrade_that_is_killed_again_and_again_ends_whole(home):
    shutil.copytree(SAMPLE, home.path / "data")
    home.configure("[bridge]\nmailbox_size = 5000")
    sent, box = [f"letter {number}" for number in range(1000)], "57de4cf40144"  # It is codex's.
    with open(home.path / "data/post.jsonl", "a") as journal:
        for number, text in enumerate(sent, 100):
            row = {"id": f"msg_{number:012}", "type": "message", "from": box, "content": text, "time": 1798897503}
            print(json.dumps([["put", f"box/{box}", row["id"], {**row, "to": box, "seq": number}]]), file=journal)
    written = journals(home.path / "data")

    for count in (1, 100, 300):
        victim = home.mcp("--as", "codex", handshake=False).process
        wait_for(lambda count=count: len(stored(home)) >= count, "the upgrade to get on", interval=0.002)
        victim.kill()
        if count == 1:
            assert len(stored(home)) < len(sent), "the kill came too late to test anything"

    codex, qoder = agents(home, "codex", "qoder")
    assert drain(codex) == ["see the diff", "completed: a typo", *sent]
    assert inbox(qoder) == ["fix the test", "write the docs"]
    assert len(stored(home, "notes/*/*.json")) == len(ask(codex, "get_task")["tasks"]) == 2
    assert (kept_journals(home), stored(home, "damaged/*")) == (written, [])


def test_the_sample_of_format_1_opens_on_windows(windows_home):
    shutil.copytree(SAMPLE, windows_home.path / "data")
    assert unread(*agents(windows_home, "codex")) == ["see the diff", "completed: a typo"]
    assert kept_journals(windows_home) == journals(SAMPLE)


def test_the_stored_sample_of_format_2_opens_whole(family, web):
    """The sample is synthetic, and of Monday 2030-01-07 at 10:00. Never regenerate it."""
    home = family.home
    shutil.copytree(SAMPLE.with_name("format-2"), home.path / "data")
    worker = home.write("bin/claude", '#!/bin/sh\necho "{\\"type\\":\\"result\\",\\"result\\":\\"$*\\"}"\n')
    worker.chmod(0o700)
    config = f"{phone(web, '爸爸')[0]}[agent claude]\nworker = {worker}\naccept_from = 客厅\n"
    config += f"[agent qoder]\nwebhook = {web.route('/hook', {})}"
    hall, study = family.start("客厅", "书房", config=config, now="2030-01-07 10:30")

    assert study.mail(action="list_inbox") == ["七点吃饭", "(recalled)", "带伞"]
    assert study.mail() == ["带伞"]
    assert [text.split(":")[0] for text in hall.mail()] == ["Not delivered to 爸爸", "completed"]
    assert "403" in home.status()["problems"][0]
    wait_for(lambda: [request.json()["content"] for request in web.requests] == ["write the docs"], "the queued hook")
    task = give(hall.link, "claude", "commit that")
    wait_for(lambda: "--resume conversation-1" in hall.ok("get_task", task_id=task), "the conversation to go on")

    assert "call the plumber" in hall.ok("list_notes")
    assert "鸡蛋" in study.ok("clear_notes", list="购物", number=2)
    assert [study.ok("clear_notes", undo=True)[-2:] for _ in range(2)] == ["鸡蛋", "牛奶"]

    timer, call, pills, mooncakes = hall.waiting()
    assert "12:00" in timer and "22:00" in call and "lunar month 8, day 15" in mooncakes
    assert "every day at 08:00, but not on 01-09 08:00, and once on 01-09 09:00" in pills
    family.clock.advance_to("2030-01-07 22:00")
    wait_for((home.path / "workspace/timed.txt").exists, "the timed call")
    assert stored(home, "damaged/*") == []
