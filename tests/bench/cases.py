"""A small and a large input for each built-in tool."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from .endpoint import Fault

# These do no I/O, so on a small input they must answer in under a millisecond.
PURE = {
    "base64_decode",
    "base64_encode",
    "calculate",
    "get_current_time",
    "hash_calc",
    "json_format",
    "password_gen",
    "timestamp_convert",
    "unit_convert",
    "url_decode",
    "url_encode",
    "uuid_gen",
}
LINE = "The quick brown fox jumps over the lazy dog. 敏捷的狐狸跳过了懒狗。\n"
FILE_LINES = 50_000_000 // len(LINE.encode())
TEXT = LINE * (200_000 // len(LINE.encode()))
C_PROGRAM = '#include <stdio.h>\nint main(void) { for (int i = 0; i < %d; i++) puts("123456789"); return 0; }\n'


class Case(NamedTuple):
    tool: str
    input: str
    # Takes the number of the repeat and returns the arguments. What it does to get them is not timed.
    arguments: Callable


def fixed(tool, label="small", **arguments):
    return Case(tool, label, lambda _: arguments)


def make_files(root):
    (root / "small").mkdir(parents=True)
    (root / "small" / "note.txt").write_text(LINE * 10 + "needle\n", encoding="utf-8")
    (root / "large").mkdir()
    (root / "large" / "big.txt").write_text(LINE * FILE_LINES + "needle\n", encoding="utf-8")
    # Half of the tree is one flat folder, which is the hard case for a listing.
    for folder, count in [("flat", 10_000), *((f"part{n // 10}/{n}", 100) for n in range(100))]:
        (root / "tree" / folder).mkdir(parents=True)
        for number in range(count):
            (root / "tree" / folder / f"file{number}.txt").write_text(LINE, encoding="utf-8")


def find_id(pattern, text):
    found = re.search(pattern, text)
    if not found:
        raise Fault(f"no id like {pattern} in {text[-300:]!r}")
    return found[0]


def new_task(sender, to, message="Fix the failing test"):
    return find_id(r"task-[A-Za-z0-9_-]+", sender.call("create_task", to=to, message=message))


def edit(label, path):
    def arguments(number):
        old, new = ("thread", "needle") if number % 2 else ("needle", "thread")
        return {"path": path, "old_text": old, "new_text": new}

    return Case("edit_file", label, arguments)


def move(label, path):
    def arguments(number):
        source, destination = (f"{path}.moved", path) if number % 2 else (path, f"{path}.moved")
        return {"source": source, "destination": destination}

    return Case("move_file", label, arguments)


def small_cases(site, alice, bob):
    """Each case is repeated an even number of times, so that an edit or a move ends where it began."""

    def inbox_of_one(_):
        bob.call("send_message", to="alice", content="好的")
        return {}

    def note_of_one(_):
        alice.call("add_note", content="买牛奶")
        return {}

    return [
        fixed("read_file", path="small/note.txt"),
        fixed("write_file", path="written.txt", content=LINE, overwrite=True),
        edit("small", "small/note.txt"),
        fixed("list_directory", path="small"),
        fixed("search_files", pattern="*.txt", content="needle", path="small"),
        move("small", "small/note.txt"),
        fixed("file_info", path="small/note.txt"),
        Case("search_web", "small", lambda n: {"query": f"west lake {n}"}),
        Case("fetch_page", "small", lambda n: {"url": f"{site}/small?n={n}"}),
        fixed("search_status"),
        fixed("get_weather", city="杭州"),
        fixed("get_system_status"),
        fixed("get_current_time"),
        fixed("add_note", content="买牛奶"),
        fixed("list_notes"),
        Case("clear_notes", "small", note_of_one),
        fixed("password_gen"),
        fixed("qrcode_gen", text="WIFI:T:WPA;S:home;P:12345678;;"),
        fixed("unit_convert", **{"value": 3, "from": "斤", "to": "kg"}),
        fixed("calculate", expression="(1 + 2) * 3.5"),
        fixed("self_test"),
        fixed("json_format", input='{"a": [1, 2]}'),
        fixed("base64_encode", text=LINE),
        fixed("base64_decode", text="aGVsbG8="),
        fixed("url_encode", text=LINE),
        fixed("url_decode", text="%E4%BD%A0%E5%A5%BD"),
        fixed("timestamp_convert", input="1800000000"),
        fixed("uuid_gen"),
        fixed("hash_calc", text=LINE, algorithm="sha256"),
        fixed("regex_test", pattern=r"\w+ox", text=LINE),
        fixed("dns_lookup", domain="localhost"),
        fixed("http_request", url=f"{site}/small"),
        fixed("port_check", host="127.0.0.1", port=int(site.rpartition(":")[2])),
        fixed("run_command", command="echo hello"),
        fixed("run_python", code="print('hello')"),
        fixed("run_c", code=C_PROGRAM % 1),
        fixed("run_bash", command="echo hello"),
        fixed("get_code_env"),
        fixed("send_message", to="bob", content="晚饭七点开始"),
        Case("read_messages", "small", inbox_of_one),
        fixed("remind", content="关火", in_seconds=86400),
        fixed("create_task", to="bob", message="Fix the failing test"),
        Case("get_task", "small", lambda _: {"task_id": new_task(alice, "bob")}),
        Case("reply_task", "small", lambda _: {"task_id": new_task(bob, "alice"), "status": "completed"}),
    ]


def large_cases(site, alice, bob):
    """A tool that is missing here takes no input that can be large."""

    def long_result(_):
        return {"id": find_id(r"\br_[A-Za-z0-9]+", alice.call("fetch_page", url=f"{site}/large", max_length=30000))}

    def full_inbox(_):
        for _ in range(50):
            bob.call("send_message", to="alice", content=LINE)
        return {}

    def long_reply(_):
        return {"task_id": new_task(bob, "alice"), "status": "completed", "message": LINE * 25}

    def many_notes(number):
        for _ in range(0 if number else 200):
            alice.attempt("add_note", {"content": LINE})
        return {}

    return [
        fixed("read_file", "start of 50 MB", path="large/big.txt"),
        fixed("read_file", "end of 50 MB", path="large/big.txt", start_line=FILE_LINES - 10, lines=10),
        fixed("write_file", "200 KB", path="written.txt", content=TEXT, overwrite=True),
        edit("50 MB", "large/big.txt"),
        fixed("list_directory", "10,000 files", path="tree/flat"),
        fixed("search_files", "name, 20,000 files", pattern="*.absent", path="tree"),
        fixed("search_files", "content, 20,000 files", pattern="*", content="needle", path="tree"),
        fixed("search_files", "content, 50 MB", pattern="*", content="needle", path="large"),
        move("20,000 files", "tree"),
        fixed("file_info", "50 MB", path="large/big.txt"),
        Case("search_web", "500 KB pages", lambda n: {"query": f"large lake {n}"}),
        Case("fetch_page", "2 MB", lambda n: {"url": f"{site}/large?n={n}"}),
        fixed("http_request", "2 MB", url=f"{site}/large"),
        Case("get_result", "second page", long_result),
        fixed("add_note", "2 KB", content=LINE * 25),
        Case("list_notes", "200 notes", many_notes),
        Case("clear_notes", "200 notes", lambda _: many_notes(0)),
        fixed("password_gen", "10 of 64", length=64, count=10),
        Case("qrcode_gen", "1,000 bytes", lambda n: {"text": f"{n:010}" + "abcdefghij" * 99}),
        fixed("calculate", "9**9**9", expression="9**9**9"),
        fixed("json_format", "200 KB", input=json.dumps([{"id": n, "on": True} for n in range(8000)])),
        fixed("base64_encode", "200 KB", text=TEXT),
        fixed("base64_decode", "200 KB", text="aGVsbG8h" * 25_000),
        fixed("url_encode", "200 KB", text=TEXT),
        fixed("url_decode", "200 KB", text="%E4%BD%A0a" * 20_000),
        fixed("uuid_gen", "20", count=20),
        fixed("hash_calc", "200 KB", text=TEXT, algorithm="sha256"),
        fixed("regex_test", "200 KB", pattern=r"\w+ox", text=TEXT),
        fixed("regex_test", "catastrophic", pattern="(a+)+$", text="a" * 32 + "b"),
        fixed("run_command", "50 MB out", command="yes | head -c 50000000"),
        fixed("run_python", "50 MB out", code="for _ in range(50000): print('x' * 999)"),
        fixed("run_c", "50 MB out", code=C_PROGRAM % 5_000_000),
        fixed("run_bash", "50 MB out", command="yes | head -c 50000000"),
        fixed("send_message", "2 KB", to="bob", content=LINE * 25),
        Case("read_messages", "50 unread", full_inbox),
        fixed("remind", "2 KB", content=LINE * 25, in_seconds=86400),
        fixed("create_task", "2 KB", to="bob", message=LINE * 25),
        Case("get_task", "2 KB", lambda _: {"task_id": new_task(alice, "bob", LINE * 25)}),
        Case("reply_task", "2 KB", long_reply),
    ]
