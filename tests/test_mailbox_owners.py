"""A mailbox stays with its owner, and with no one else, through hand edits, damage and a failing disk."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from support import Home, need, wait_for
from support.post import agents, ask, endpoint, heard, send, start_speakers, unread
from support.programs import missing

NOBODY = 65534


def room(cloud, name, user):
    return f"[endpoint {name}]\nurl = {cloud.url(user)}\nuser = {user}"


def call(home, user, tool, *arguments):
    return home.cli("call", tool, *arguments, "--as", user).out


# ---- Newcomers


@pytest.mark.parametrize("user", ["user = {}", ""], ids=["named", "named after the room"])
def test_a_newcomer_gets_no_notes_of_one_who_left_while_the_file_had_a_typo(home, cloud, user):
    def move_in(name):
        home.configure(typo, f"[endpoint study]\nurl = {cloud.url(name)}\n{user.format(name)}")

    typo = "[bridge]\nctiy = Hangzhou"
    move_in("Alice")
    bridge = home.start()
    cloud.wait_link("Alice").ok("add_note", {"content": "my diary"})
    home.configure(typo)
    bridge.wait_status(lambda status: not status["links"] and len(status["users"]) <= 1, "Alice to leave")
    move_in("Bob")
    assert "diary" not in cloud.wait_link("Bob").ok("list_notes")


@pytest.mark.parametrize("device", ["Alice", "spare"], ids=["with her URL", "with a new URL"])
def test_notes_follow_a_user_whose_section_goes_to_a_newcomer_in_the_same_save(home, cloud, device):
    home.configure(room(cloud, "study", "Alice"))
    call(home, "Alice", "add_note", "content=my diary")
    home.configure(room(cloud, "study", "Bob"), f"[endpoint den]\nurl = {cloud.url(device)}\nuser = Alice")
    assert "diary" not in call(home, "Bob", "list_notes")
    assert "diary" in call(home, "Alice", "list_notes")


@pytest.mark.parametrize("users", [["Alice", "Bob"], []], ids=["named", "named after the room"])
def test_a_newcomer_gets_no_held_result_of_the_one_who_was_removed(home, cloud, users):
    home.cli("add", "study", cloud.url("Alice"), *users[:1])
    home.start()
    alice = cloud.wait_link("Alice")
    for _ in range(2):
        alice.ok("add_note", {"content": "my diary " + "x" * 5000})
    key = re.search(r'id="(r_\w+)"', alice.ok("list_notes"))[1]
    assert "diary" in alice.ok("get_result", {"page": 1})

    home.cli("remove", "study")
    home.cli("add", "study", cloud.url("Bob"), *users[1:])
    bob = cloud.wait_link("Bob")
    assert "diary" not in bob.ok("list_notes")
    for arguments in ({"page": 1}, {"id": key, "page": 1}):
        assert "diary" not in bob.call("get_result", arguments).text


def test_a_connection_that_registers_a_removed_agents_name_gets_no_old_mail(home):
    (codex,) = agents(home, "codex")
    send(codex, "codex", "private")
    codex.close()
    home.cli("remove", "codex")
    stranger = home.mcp()
    assert ask(stranger, "agent_register", agent_id="codex")["agent_id"] == "codex"
    send(stranger, "codex", "new")
    assert unread(stranger) == ["new"]


# ---- Owners


def test_an_agent_with_settings_keeps_its_mail_when_its_header_is_renamed_by_hand(home):
    home.configure("[agent codex]\ntools = calculate")
    call(home, "admin", "send_message", "to=codex", "content=hello")
    home.configure("[agent coder]\ntools = calculate")
    assert unread(*agents(home, "coder")) == ["hello"]


def test_an_emptied_record_of_a_user_loses_no_mail(home, cloud):
    home.configure(room(cloud, "study", "Alice"))
    call(home, "admin", "send_message", "to=Alice", "content=hello")
    home.cli("user", "study", "Alicia")  # Now nothing in the config leads to her mailbox.
    home.configure(home.config.read_text().replace("study", "den"))
    (record,) = (file for file in home.path.glob("data/post/users/*.json") if ".spare" not in file.name)
    record.write_bytes(b"")
    assert "hello" in call(home, "Alicia", "read_messages")


def test_a_message_larger_than_a_whole_mailbox_is_refused_as_such(home):
    home.configure("[bridge]\nmailbox_bytes = 4096", "[agent codex]")
    refusal = home.cli("call", "send_message", "to=codex", "content=" + "字" * 1500, ok=False).text
    assert "larger than" in refusal and "unread" not in refusal


def test_a_command_under_sudo_leaves_mail_and_notes_working_for_the_homes_owner(cloud):
    if os.geteuid():
        missing("root")
    folder = Path(tempfile.mkdtemp())  # Only root can reach tmp_path.
    try:
        home = Home(folder)
        home.configure(endpoint(cloud, "ann"), endpoint(cloud, "bob"))
        for path in (folder, *folder.rglob("*")):
            os.chown(path, NOBODY, NOBODY)
        as_nobody = [need("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        pythons = [home.command[0], "/usr/bin/python3"]  # The first may lie in root's own folder.
        usable = [python for python in pythons if home.run([*as_nobody, "env", python, "-c", "import ssl"]).code == 0]
        if not usable:
            missing("a Python that every user can run")

        call(home, "ann", "add_note", "content=by root")
        call(home, "ann", "send_message", "to=bob", "content=from root")
        home.cli("disable", "web")
        assert [path for path in home.path.rglob("*") if path.lstat().st_uid != NOBODY] == []

        home.command = [*as_nobody, usable[0], home.script]
        call(home, "ann", "add_note", "content=by the owner")
        call(home, "ann", "send_message", "to=bob", "content=from the owner")
        notes, mail = call(home, "ann", "list_notes"), call(home, "bob", "read_messages")
        assert "by root" in notes and "by the owner" in notes
        assert "from root" in mail and "from the owner" in mail
    finally:
        shutil.rmtree(folder)


# ---- A failing disk

FAILING = """
import errno, os, re, runpy, sys

function, pattern, error, tries = sys.argv[1:5]
real = getattr(os, function)

def failing(*args, **options):
    if os.path.exists(tries) and re.search(pattern, str(args)):
        with open(tries, "a") as file:
            file.write("x")
        raise OSError(getattr(errno, error), os.strerror(getattr(errno, error)))
    return real(*args, **options)

setattr(os, function, failing)
del sys.argv[:5]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def failing(home, function, pattern, error):
    """Gives a file. While that exists, the function of `os` fails for matching paths, and adds a byte to it."""
    tries = home.cwd / "tries"
    home.command[-1:-1] = [home.write("failing.py", FAILING), function, pattern, error, tries]
    return tries


def test_no_room_for_a_new_mailbox_fails_a_send_to_all_and_blocks_no_reading(home, cloud):
    tries = failing(home, "mkdir", "post/mail/", "ENOSPC")
    ann, bob, cat = start_speakers(home, cloud, "ann", "bob", "cat")
    send(ann, "bob", "before")
    bob.ok("add_note", {"content": "milk"})
    tries.touch()
    assert "No space left" in ann.fails("send_message", {"to": "all", "content": "lost"})
    assert heard(bob) == [("ann", "before")]
    assert "milk" in bob.ok("list_notes")

    tries.unlink()
    send(ann, "all", "after")
    assert heard(bob) == heard(cat) == [("ann", "after")]


def test_a_waiting_reader_does_not_spin_while_renames_fail(home, cloud):
    tries = failing(home, "replace", r"\.read\.", "EIO")
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    send(ann, "bob", "hello")
    tries.touch()
    assert heard(bob) == [("ann", "hello")]
    before = wait_for(lambda: tries.stat().st_size, "the message to be marked as read")
    bob.ok("read_messages", {"wait_seconds": 2})
    assert tries.stat().st_size - before < 20
