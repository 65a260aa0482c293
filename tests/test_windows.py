"""Windows Python under Wine."""

import contextlib
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import Cloud, fake_server, need, wait_for, windows_path
from support.tour import NEED_A_TOOLCHAIN, take_tour, tour_config

FAKE = fake_server()[-1]


@pytest.fixture
def home(windows_home):
    return windows_home


@pytest.fixture
def python():
    return windows_path(need("windows-python"))


@pytest.fixture
def nodejs(home, python):
    """A folder on PATH, with spaces in its name, that has npx as Node.js installs it: a .cmd and a shell script."""
    folder = home.cwd / "Program Files (x86)/node js"
    folder.mkdir(parents=True)
    shutil.copyfile(FAKE, folder / "server.py")
    (folder / "npx.cmd").write_bytes(f'@echo off\r\n"{python}" -S "%~dp0server.py" %*\r\n'.encode())
    (folder / "npx").write_text("#!/bin/sh\nexit 1\n")
    home.env["WINEPATH"] += ";" + windows_path(folder)
    return folder


def running(home, *words):
    """The home's processes with any of the words in their command line. Windows pids mean nothing to Linux."""
    lines = []
    for process in home.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            lines.append(" ".join(process.cmdline()))
    return [line for line in lines if any(word in line for word in words)]


def test_add_run_status_doctor_and_stop(home, cloud):
    home.cli("add", "客厅", cloud.url(), "小智A")
    assert re.search(r"客厅 +小智A", home.cli("list").out)
    assert "endpoint 客厅" in home.cli("doctor").out

    bridge = home.start()
    assert "42" in cloud.wait_link().ok("calculate", {"expression": "6*7"})
    assert "already running" in home.cli("run", ok=False).err
    assert "No fault found" in home.cli("doctor").out

    home.cli("add", "卧室", cloud.url("bedroom"))
    links = [cloud.wait_link("bedroom"), cloud.wait_link()]
    assert "2/2 connected" in home.cli("status").out

    home.cli("stop")
    assert bridge.wait() == 0
    assert [link.close_code for link in links] == [1000, 1000]
    assert home.status() == {"running": False}
    assert "客厅" in home.log
    assert "Event loop is closed" not in bridge.output


def test_a_new_config_has_windows_line_ends(home, cloud):
    home.config.unlink()
    home.cli("add", "客厅", cloud.url())
    written = home.config.read_bytes()
    assert written.count(b"\r\n") == written.count(b"\n") == written.count(b"\r") > 0
    assert "[endpoint 客厅]".encode() in written


def test_every_builtin_answers(connect, cloud, web):
    link = connect(f"[endpoint peer]\nurl = {cloud.url('peer')}", tour_config(web))
    take_tour(link, web, cloud.wait_link("peer"), skip=NEED_A_TOOLCHAIN)
    assert "Disk C:\\" in link.ok("get_system_status")
    assert "shell: cmd" in link.ok("get_code_env")


def test_an_endpoint_is_reached_over_tls(home, own, ca):
    cloud = own(Cloud(tls=ca.server()))
    home.configure(f"[bridge]\nca_file = {windows_path(ca.file)}\n[endpoint main]\nurl = {cloud.url()}")
    home.start(wait=False)
    link = cloud.wait_link()
    link.abort()
    assert "42" in cloud.wait_link(after=link).ok("calculate", {"expression": "6*7"})


def test_the_panel_serves_its_page_and_api(home, cloud):
    home.configure("[agent codex]\ntoken = the-token-of-codex")
    bridge = home.start()
    assert "<html" in bridge.http("/").text
    assert bridge.http("/api/endpoints", token=None).status == 401
    assert bridge.http("/api/endpoints", {"name": "书房", "url": cloud.url()}).status == 200
    assert "calculate" in cloud.wait_link().listed
    assert "42" in bridge.http("/api/call", {"tool": "calculate", "arguments": {"expression": "6*7"}}).json()["text"]
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    assert bridge.http("/mcp", ping, token="the-token-of-codex").json()["result"] == {}


def test_npx_is_found_as_a_cmd_file_in_a_folder_with_spaces(home, nodejs, connect):
    home.configure("")
    link = connect("[bridge]\nlist_wait = 30\n[upstream plain]\ncommand = npx --name plain")
    assert link.ok("plain_echo", {"text": "你好\r\n世界"}) == "你好\r\n世界"
    assert link.call("plain_env").json()["argv"] == ["--name", "plain"]
    assert "exited" in link.fails("plain_crash")
    wait_for(lambda: not link.call("plain_echo").is_error, "the upstream to come back")


@pytest.mark.parametrize(
    "argument",
    [r"C:\My Documents\笔记", "http://127.0.0.1/mcp?a=1&b=2", "server@^1.2"],
    ids=["spaces", "ampersand", "caret"],
)
def test_a_cmd_upstream_gets_its_argument_unchanged(home, nodejs, argument):
    home.configure(f'[upstream up]\ncommand = npx --name "{argument}"')
    assert json.loads(home.cli("call", "up_env").out)["argv"] == ["--name", argument]


def test_a_command_may_be_a_windows_path(home, nodejs, python):
    home.configure(f"""
        [upstream exe]
        command = {python} -S "{windows_path(nodejs)}\\server.py" --only env
        cwd = {windows_path(nodejs)}
        env.Greeting = 你好
        [upstream cmd]
        command = "{windows_path(nodejs)}\\npx" --only echo
        [upstream relative]
        command = ".\\node js\\npx.cmd" --only echo
        cwd = {windows_path(nodejs.parent)}
    """)
    names = {tool["name"] for tool in home.cli("tools", "--json").json()["tools"]}
    assert {"exe_env", "cmd_echo", "relative_echo"} <= names
    seen = json.loads(home.cli("call", "exe_env").out)
    assert (seen["cwd"], seen["env"]["GREETING"]) == (windows_path(nodejs), "你好")


def test_a_missing_program_is_named(home):
    home.configure("[upstream up]\ncommand = npx -y something")
    assert "The program npx was not found" in home.cli("doctor", ok=False).out


def test_a_declared_cmd_tool_refuses_what_cmd_would_reparse(home, connect):
    home.write("greet.cmd", "@echo hello %1\r\n")
    link = connect("[tool greet]\ncommand = .\\greet.cmd {name}\narg.name = Who")
    assert link.ok("greet", {"name": "tea"}).startswith("hello tea\n")
    for name in ("a&echo b>made", "%PATH%", 'a"b', "a|b"):
        assert "special characters" in link.fails("greet", {"name": name})
    assert not (home.path / "made").exists()


@pytest.mark.parametrize("ending", ["stop", "kill", "removal"])
def test_the_whole_tree_of_an_upstream_ends(home, nodejs, connect, ending):
    link = connect("[bridge]\nlist_wait = 30\n[upstream up]\ncommand = npx --stubborn")
    link.ok("up_grandchild")
    tree = ("npx.cmd", "server.py", "time.sleep(600)")
    wait_for(lambda: len(running(home, *tree)) == 3, "cmd, the server and its child")
    if ending == "stop":
        home.cli("stop")
    elif ending == "kill":
        home.bridge.kill()
    else:
        home.configure("")
    wait_for(lambda: not running(home, *tree), "the tree to end")
    if ending == "kill":
        home.start()  # Its lock died with it.


def test_run_command_goes_through_cmd_and_a_timeout_ends_its_tree(home, connect, python):
    link = connect("enable = shell")
    assert link.ok("run_command", {"command": "echo %OS%&& cd"}).splitlines()[:2] == [
        "Windows_NT",
        windows_path(home.path / "workspace"),
    ]
    assert "Exit status 3" in link.fails("run_command", {"command": "exit 3"})
    home.write("workspace/sleeper.py", "import time\nprint('asleep', flush=True)\ntime.sleep(600)\n")
    text = link.fails("run_command", {"command": f"{python} -S sleeper.py", "timeout": 5})
    assert "asleep" in text and "Timed out" in text
    wait_for(lambda: not running(home, "sleeper.py"), "the command's child to end")


def test_files_stay_inside_the_workspace(home, connect):
    home.write("private.txt", "not for the model")
    home.write("workspace/Docs/note.txt", "for the model")
    home.write("workspace-old/private.txt", "not for the model")
    link = connect()
    inside = windows_path(home.path / "workspace/Docs/note.txt")
    for path in (r"Docs\note.txt", "docs/NOTE.TXT", r".\Docs\..\Docs\note.txt", inside, inside.lower()):
        assert "for the model" in link.ok("read_file", {"path": path})

    private = windows_path(home.path / "private.txt")
    outside = [r"..\private.txt", r"Docs\..\..\private.txt", r"..\workspace-old\private.txt", r"Z:..\private.txt"]
    outside += [private, private[2:], "\\\\?\\" + private, r".. \private.txt"]
    odd = [r"Docs\note.txt:stream", r"Docs\note.txt.", "NUL", "nul.txt", "nul .txt", r"Docs\con"]
    for path in outside + odd:
        for tool, more in (("read_file", {}), ("write_file", {"content": "changed", "overwrite": True})):
            assert re.search("outside the workspace|not a usable", link.fails(tool, {"path": path, **more})), path
    assert (home.path / "private.txt").read_text() == "not for the model"


def test_the_bridges_own_files_are_out_of_reach_in_any_spelling(home, connect):
    link = connect("[bridge]\nfiles_root = .")
    for path in ("bridge.ini", "BRIDGE.INI", "bridge.ini.", "bridge.ini::$DATA", r"DATA\run.json", "XIAOZHI_BRIDGE.PY"):
        assert re.search("belongs to the bridge|not a usable", link.fails("read_file", {"path": path})), path


def test_mcp_talks_utf8_lines_and_ends_with_its_stdin(home, connect):
    link = connect("[agent codex]")
    agent = home.mcp("--as", "codex")
    waiting = agent.begin_call("read_messages", {"wait_seconds": 60})
    link.ok("send_message", {"to": "codex", "content": "修一下\n这个"})
    assert [message["message"] for message in agent.end_call(waiting).json()["messages"]] == ["修一下\n这个"]
    assert agent.close() == 0
    assert "Event loop is closed" not in agent.process.output


def test_processes_that_write_one_mailbox_at_once_lose_nothing(home, connect):
    link = connect("[agent inbox]\n[agent one]\n[agent two]")
    senders = [link, *(home.mcp("--as", name) for name in ("one", "two"))]
    readers = [home.mcp("--as", "inbox") for _ in range(2)]
    expected = [f"{sender}-{number}" for sender in range(len(senders)) for number in range(40)]
    taken = []

    def send(sender):
        for number in range(40):
            senders[sender].ok("send_message", {"to": "inbox", "content": f"{sender}-{number}"})

    def read(reader):
        def got_all():
            first, *_ = reader.call("read_messages", {"limit": 5})["content"]  # A notice of more mail may follow.
            taken.extend(message["message"] for message in json.loads(first["text"])["messages"])
            return len(taken) >= len(expected)

        wait_for(got_all, "all the mail", timeout=60)

    with ThreadPoolExecutor(5) as pool:
        for job in [*(pool.submit(send, n) for n in range(len(senders))), *(pool.submit(read, r) for r in readers)]:
            job.result()
    assert sorted(taken) == sorted(expected)


def test_the_scheduled_task_runs_the_bridge_without_a_console(home, cloud, python):
    folder = home.cwd / "Li's bridge"
    folder.mkdir()
    (folder / "bridge.ini").write_text(f"[endpoint main]\nurl = {cloud.url()}\n[panel]\nlisten = off\n")
    task = home.cli("--home", windows_path(folder), "service").out
    quoted = re.search(r"-Execute '((?:[^']|'')*)' -Argument '((?:[^']|'')*)'", task).groups()
    program, arguments = (text.replace("''", "'") for text in quoted)
    assert program == python.replace("python.exe", "pythonw.exe")

    starter = home.write("start.py", f"import subprocess\nsubprocess.call({f'{program} {arguments}'!r})\n")
    started = home.spawn([*home.command[:-1], starter])
    assert "42" in cloud.wait_link().ok("calculate", {"expression": "6*7"})
    home.cli("--home", windows_path(folder), "stop")
    assert started.wait() == 0
