"""Mail and notes on a disk that is small, full or read-only, or that gives errors."""

import json

import pytest

from support import ROOT, stays, wait_for
from support.disk import Disk
from support.post import agents, ask, drain, endpoint, give, heard, inbox, send, stored, unread

KB = 1024
spoilt = pytest.mark.parametrize(
    ("spoil", "cause"), [(Disk.fill, "No space left"), (Disk.make_read_only, "Read-only")], ids=["full", "read-only"]
)


@pytest.fixture
def disk(home):
    disk = Disk(home, "1m")
    configure(disk)
    return disk


def configure(disk, *sections):
    (disk.path / "bridge.ini").write_text("\n".join([*sections, "[panel]\nlisten = 127.0.0.1:0\n"]))


def speakers(home, cloud, disk, *users, config=""):
    configure(disk, *(endpoint(cloud, user) for user in users), config)
    home.start()
    return [cloud.wait_link(user) for user in users]


def problems(home):
    return " ".join(home.status()["problems"])


# History


def test_read_mail_never_fills_the_disk(home, disk):
    ann, bob = agents(home, "ann", "bob")
    for number in range(600):  # Over twice what the disk holds.
        text = f"{number} " + "x" * 1000
        send(ann, "bob", text)
        assert unread(bob) == [text]
    assert disk.room > 64 * KB
    assert len(inbox(bob)) > 100  # History goes only as room is needed.


def test_ended_tasks_never_fill_the_disk(home, disk):
    ann, bob = agents(home, "ann", "bob")
    for _ in range(100):
        task = give(ann, "bob", "x" * 10_000)
        ask(bob, "reply_task", task_id=task, status="completed", message="y" * 10_000)
        assert len(unread(ann)) == 1
    assert disk.room > 32 * KB


def test_history_gives_way_to_a_long_message(home, disk):
    ann, bob = agents(home, "ann", "bob")
    for _ in range(60):
        send(ann, "bob", "x" * 20_000)
        unread(bob)
    send(ann, "bob", "字" * 80_000)
    assert "".join(drain(bob)) == "字" * 80_000


def test_history_gives_way_when_another_program_fills_the_disk(home, disk):
    ann, bob = agents(home, "ann", "bob")
    for _ in range(10):
        send(ann, "bob", "x" * 20_000)
        unread(bob)
    disk.fill()
    send(ann, "bob", "dinner")
    assert unread(bob) == ["dinner"]


def test_unread_mail_is_never_dropped_for_room_and_reading_it_makes_room(home, disk):
    ann, bob = agents(home, "ann", "bob")
    sent = []
    for text in (f"{number} " + "x" * 20_000 for number in range(60)):
        if ann.call("send_message", {"to": "bob", "content": text}).is_error:
            break
        sent.append(text)
    assert 20 < len(sent) < 60
    assert "".join(drain(bob)) == "".join(sent)
    send(ann, "bob", text)
    assert unread(bob) == [text]


# Failures


@spoilt
def test_what_cannot_be_saved_gives_an_error_and_no_damage(home, disk, spoil, cause):
    def files():
        return {file: file.read_bytes() for file in disk.path.glob("data/post/*/**/*") if file.is_file()}

    ann = home.mcp("--as", "ann", "--tools", "system")
    send(ann, "ann", "before")
    ann.ok("add_note", {"content": "an earlier note"})
    ann.close()
    before = files()
    spoil(disk)
    ann = home.mcp("--as", "ann", "--tools", "system")
    for tool, arguments in [
        ("send_message", {"to": "ann", "content": "x" * 9000}),
        ("create_task", {"to": "ann", "message": "x" * 9000}),
        ("remind", {"content": "x" * 9000, "in_seconds": 0}),
        ("add_note", {"content": "a later note"}),
    ]:
        assert cause in ann.fails(tool, arguments)
    assert files() == before


def test_a_message_to_all_that_does_not_fit_goes_to_no_one(home, disk):
    ann, bob, cat = agents(home, "ann", "bob", "cat")
    disk.fill(leave=32 * KB)
    assert "No space left" in ann.fails("send_message", {"to": "all", "content": "x" * 20_000})
    send(ann, "all", "shorter")
    assert unread(bob) == unread(cat) == ["shorter"]


def test_a_failure_shows_in_status_and_doctor_until_it_is_over(home, cloud, disk):
    ann, bob = speakers(home, cloud, disk, "ann", "bob")
    send(ann, "bob", "before")
    disk.fill()
    assert "No space left" in ann.fails("send_message", {"to": "bob", "content": "refused"})
    assert "No space left" in problems(home)
    assert "No space left" in home.cli("status", ok=None).text
    assert "No space left" in home.cli("doctor", ok=False).out
    disk.free()
    send(ann, "bob", "after")
    assert problems(home) == ""
    assert "No space left" not in home.cli("doctor", ok=None).out
    assert heard(bob) == [("ann", "before"), ("ann", "after")]


@spoilt
def test_doctor_finds_the_trouble_while_no_bridge_runs(home, disk, spoil, cause):
    (ann,) = agents(home, "ann")
    ann.close()
    spoil(disk)
    assert cause in home.cli("doctor", ok=False).out


def test_a_reminder_that_does_not_fit_is_shown_as_a_failure_and_comes_once_there_is_room(home, cloud, disk):
    ann, bob, cat = speakers(home, cloud, disk, "ann", "bob", "cat", config="[bridge]\nretry_max = 1")
    ann.ok("remind", {"content": "dinner", "to": "all", "in_seconds": 2})
    disk.fill()
    wait_for(lambda: "No space left" in problems(home), "the failure to show")
    disk.free()
    for link in (bob, cat):
        assert link.ok("read_messages", {"wait_seconds": 15}).count("dinner") == 1
        assert "dinner" not in link.ok("read_messages")
    assert problems(home) == ""


def write_torn_journal(disk):
    """Format 1 with 300 KB more mail for codex and a torn last line, and no room for a second copy."""
    box, sent = "57de4cf40144", [f"{number} " + "x" * 20_000 for number in range(15)]
    lines = [(ROOT / "tests/samples/format-1/post.jsonl").read_text()]
    for number, text in enumerate(sent, 100):
        row = {"id": f"msg_{number:012}", "type": "message", "from": box, "content": text, "time": 1, "seq": number}
        lines.append(json.dumps([["put", f"box/{box}", row["id"], row]]) + "\n")
    (disk.path / "data").mkdir(0o700)
    (disk.path / "data/post.jsonl").write_text("".join(lines) + '[["put","box/')
    disk.fill(leave=200 * KB)
    return ["see the diff", "completed: a typo", *sent]


def test_an_upgrade_that_does_not_fit_is_shown_and_is_not_hammered(home, cloud, disk):
    write_torn_journal(disk)
    (ann,) = speakers(home, cloud, disk, "ann")
    tries = set()

    def is_rarely_tried():
        assert "No space left" in ann.fails("read_messages")
        tries.add((disk.path / "data/post/lock").stat().st_mtime_ns)  # It changes with every write.
        return len(tries) <= 8

    stays(is_rarely_tried, 2.5, "the pause between tries")
    assert "42" in ann.ok("calculate", {"expression": "6*7"})
    assert "No space left" in problems(home)
    assert "No space left" in home.cli("doctor", ok=False).out


def test_an_upgrade_that_did_not_fit_is_finished_once_there_is_room(home, cloud, disk):
    sent = write_torn_journal(disk)
    speakers(home, cloud, disk, "ann", config="[bridge]\nretry_max = 1")
    wait_for(lambda: "No space left" in problems(home), "the failure to show")
    disk.free()
    wait_for(lambda: problems(home) == "", "the failure to end")
    assert "".join(drain(*agents(home, "codex"))) == "".join(sent)


@pytest.mark.parametrize("pattern", ["notes", "notes/*", "notes/*/*.json", "users", "users/*.json"])
def test_an_error_of_the_disk_is_not_taken_for_absence(home, pattern):
    """A link to itself fails with ELOOP wherever a bad sector would with EIO, and for root too."""
    ann = home.mcp("--as", "ann", "--tools", "system")
    ann.ok("add_note", {"content": "an earlier note"})
    ann.close()
    (path,) = (path for path in stored(home, pattern) if ".spare" not in path.name)
    real = path.rename(home.cwd / "real")
    path.symlink_to(path.name)
    ann = home.mcp("--as", "ann", "--tools", "system")
    assert "symbolic links" in ann.fails("list_notes")
    was_added = not ann.call("add_note", {"content": "a later note"}).is_error
    assert "symbolic links" in home.cli("doctor", ok=False).out
    path.unlink()
    real.rename(path)
    wait_for(lambda: "an earlier note" in ann.call("list_notes").text, "the notes to be back")
    assert ("a later note" in ann.ok("list_notes")) == was_added
    assert stored(home, "damaged/*") == []


# Reading needs no room


@spoilt
def test_everything_can_be_read_by_a_bridge_that_starts_on_such_a_disk(home, cloud, disk, spoil, cause):
    ann, bob = speakers(home, cloud, disk, "ann", "bob")
    send(ann, "bob", "dinner")
    give(bob, "ann", "lay the table")
    bob.ok("add_note", {"content": "buy milk"})
    bob.ok("remind", {"content": "water the plants", "in_seconds": 3600})
    home.bridge.stop()
    spoil(disk)
    home.start(wait=False)
    bob = cloud.wait_link("bob", after=bob)
    assert heard(bob) == [("ann", "dinner")]
    assert heard(bob) == []
    assert "dinner" in bob.ok("read_messages", {"action": "list_inbox"})
    assert "lay the table" in bob.ok("get_task")
    assert "buy milk" in bob.ok("list_notes")
    assert "water the plants" in bob.ok("remind", {"action": "list"})
    assert cause in bob.fails("send_message", {"to": "ann", "content": "x" * 20_000})


def test_mail_that_was_read_on_a_full_disk_stays_read(home, disk):
    (ann,) = agents(home, "ann")
    send(ann, "ann", "one")
    send(ann, "ann", "two")
    disk.fill()
    assert unread(ann, limit=1) == ["one"]
    ann.close()
    assert unread(*agents(home, "ann")) == ["two"]


def test_a_reminder_for_oneself_comes_on_a_full_disk(home, disk):
    (ann,) = agents(home, "ann")
    ask(ann, "remind", content="water the plants", in_seconds=1)
    disk.fill()
    assert unread(ann, wait_seconds=15) == ["water the plants"]


@pytest.mark.parametrize("tool", ["write_file", "edit_file"])
def test_file_tools_leave_room_for_mail_and_the_config(home, cloud, disk, tool):
    def grow(number, size):
        arguments = {
            "write_file": {"path": f"{size}-{number}.txt", "content": "x" * size},
            "edit_file": {"path": f"{number % 8}.txt", "old_text": "end", "new_text": "x" * size + "end"},
        }
        return ann.call(tool, arguments[tool])

    ann, bob = speakers(home, cloud, disk, "ann", "bob")
    for number in range(8):
        ann.ok("write_file", {"path": f"{number}.txt", "content": "end"})
    for size in (30_000, 2000):
        refusal = next(result for number in range(200) if (result := grow(number, size)).is_error)
        assert "full" in refusal.text
    assert disk.room > 128 * KB
    send(ann, "bob", "dinner")
    assert heard(bob) == [("ann", "dinner")]
    bob.ok("add_note", {"content": "buy milk"})
    ann.ok("write_file", {"path": "0.txt", "content": "", "overwrite": True})  # A file may always shrink.
    home.cli("add", "cat", cloud.url("cat"))
