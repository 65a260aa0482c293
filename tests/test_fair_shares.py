"""No one caller, upstream or console can use up the loop, the call slots, the held results or the log."""

import contextlib
import json
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import alive, fake_server, wait_for
from support.http_mcp import StreamableServer
from support.post import script
from support.rpc import ToolResult

PATIENT = "[bridge]\nlist_wait = 20"
SOON = 10


def upstream(name, *switches):
    return f"[upstream {name}]\ncommand = {fake_server(*switches)}"


def id_in(text):
    return re.search(r"r_[A-Za-z0-9]+", text[-200:]).group()


# ---- Upstreams that hang


def test_a_frozen_upstream_is_restarted_although_callers_keep_trying(connect):
    link = connect(PATIENT, upstream("fake"), "timeout = 1\nstart_timeout = 2")
    frozen = link.ok("fake_pid")
    os.kill(int(frozen), signal.SIGSTOP)

    def try_again():
        """There is always a call that has not timed out yet."""
        link.begin_call("fake_pid")
        results = [ToolResult(message["result"]) for message in list(link.unread) if "result" in message]
        return any(result.text.isdigit() and result.text != frozen for result in results)

    wait_for(try_again, "an answer from a new process", 15, interval=0.25)
    wait_for(lambda: not alive(int(frozen)), "the frozen process to end")


def test_an_upstream_that_answers_is_not_restarted_for_calls_that_time_out(connect):
    link = connect(PATIENT, upstream("fake"), "timeout = 0.5\nstart_timeout = 2")
    child = link.ok("fake_pid")
    for _ in range(5):
        link.fails("fake_sleep", {"seconds": 600})
    assert link.ok("fake_pid") == child


def test_a_child_that_hangs_in_its_start_can_be_restarted(home):
    source = f"""
import os, time
if not os.path.exists("began"):
    open("began", "w").close()
    time.sleep(600)
os.execv({fake_server()[0]!r}, {list(fake_server())!r})
"""
    home.configure(f"[upstream slow]\ncommand = {script(home, 'slow.py', source)}")
    bridge = home.start()
    wait_for((home.path / "began").exists, "the first start")
    (hung,) = bridge.descendants()
    assert bridge.http("/api/upstreams/slow/restart", method="POST").status == 200
    bridge.wait_state("slow", "ready", SOON)
    assert not alive(hung)


@pytest.mark.parametrize("method", ["initialize", "tools/list"])
def test_a_remote_upstream_that_hangs_in_its_start_can_be_restarted(home, web, request, method):
    server, released = StreamableServer(web), threading.Event()
    request.addfinalizer(released.set)

    def hang_once(message):
        del server.on[method]
        released.wait()

    server.on[method] = hang_once
    home.configure(f"[upstream slow]\nurl = {server.url}")
    bridge = home.start()
    wait_for(lambda: method not in server.on, "the first start")
    assert bridge.http("/api/upstreams/slow/restart", method="POST").status == 200
    bridge.wait_state("slow", "ready", SOON)


# ---- The loop and the call slots


def tangled_tools(count):
    """Small schemas that double at each level when their references are written out."""
    levels = {
        f"d{level}": {"type": "object", "properties": dict.fromkeys("abcd", {"$ref": f"#/$defs/d{level + 1}"})}
        for level in range(7)
    }
    schema = {"type": "object", "properties": {"root": {"$ref": "#/$defs/d0"}}}
    schema["$defs"] = levels | {"d7": {"type": "string"}}
    return [
        {"name": f"tangle_{number}", "description": f"Tangle {number}.", "inputSchema": schema | {"title": str(number)}}
        for number in range(count)
    ]


def test_an_upstream_with_many_tangled_schemas_delays_no_other_endpoints_ping(connect, home, cloud):
    bystander = connect("tools = calculate", PATIENT, f"[endpoint busy]\nurl = {cloud.url('busy')}")
    first, tools = cloud.wait_link("busy"), home.write("tools.json", json.dumps(tangled_tools(500)))

    def list_and_search():
        home.add_config(upstream("big", "--only", "none", "--tools-file", tools))
        link = cloud.wait_link("busy", after=first, timeout=60)
        assert "big_tangle_499" in link.ok("find_tools", {"query": "big_tangle_499"})
        assert "big_tangle_499" in home.bridge.http("/api/tools?as=busy&brief=1").text

    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(list_and_search)
        while not work.done():
            assert bystander.ping(timeout=60) < 2
            time.sleep(0.02)
        work.result()


@pytest.mark.parametrize(
    ("settings", "calls"),
    [("", 64), ("", 200), ("max_calls = 4", 20), ("call_deadline = 0.2", 64)],
    ids=["as many as allowed", "more", "few slots", "past the deadline"],
)
def test_stalled_calls_to_one_upstream_get_nothing_else_refused(connect, settings, calls):
    link = connect(PATIENT, settings, upstream("stuck"), upstream("other"))
    stalled = [link.begin_call("stuck_sleep", {"seconds": 600}) for _ in range(calls)]
    if "deadline" in settings:
        for id in stalled:
            link.reply(id)
    assert "42" in link.ok("calculate", {"expression": "6*7"})
    assert "here" in link.ok("url_decode", {"text": "here"})
    assert link.ok("other_echo", {"text": "here"}) == "here"


def test_calls_that_wait_for_an_upstream_to_return_get_nothing_else_refused(connect, home):
    source = f"""
import os, time
time.sleep(600 if os.path.exists("began") else 0)
open("began", "w").close()
os.execv({fake_server()[0]!r}, {list(fake_server())!r})
"""
    link = connect(PATIENT, f"[upstream stuck]\ncommand = {script(home, 'once.py', source)}", upstream("other"))
    link.call("stuck_crash")
    for _ in range(64):
        link.begin_call("stuck_echo")
    assert "42" in link.ok("calculate", {"expression": "6*7"})
    assert link.ok("other_echo", {"text": "here"}) == "here"


def test_an_agents_stalled_calls_get_nothing_else_of_its_own_refused(home):
    home.configure(PATIENT, upstream("stuck"), upstream("other"), "[agent codex]\ntools = *")
    codex = home.mcp("--as", "codex")
    codex.tools()
    for _ in range(64):
        codex.begin_call("stuck_sleep", {"seconds": 600})
    codex.ok("read_messages")
    assert codex.ok("other_echo", {"text": "here"}) == "here"


# ---- Held results


@pytest.mark.parametrize(
    ("results", "size"), [(5, 2_000_000), (1, 10_000_000), (510, 2000)], ids=["bytes", "one huge", "count"]
)
def test_one_callers_results_evict_none_of_anothers(connect, cloud, results, size):
    quiet = connect(
        "call_deadline = 0.3",
        f"{PATIENT}\nmax_result_bytes = 1024",
        f"[endpoint greedy]\nurl = {cloud.url('greedy')}",
        upstream("up"),
    )
    greedy = cloud.wait_link("greedy")
    long = id_in(quiet.ok("up_big", {"text": "y", "count": 5000}))
    slow = id_in(quiet.ok("up_sleep", {"seconds": 0.5, "text": "worth the wait"}))
    greedy.ok("up_sleep", {"seconds": 0.5})  # By its end, the other one has ended too.
    ids = [id_in(greedy.ok("up_big", {"count": size})) for _ in range(results)]
    assert quiet.ok("get_result", {"id": slow}) == "worth the wait"
    assert quiet.ok("get_result", {"id": long}).startswith("yyy")
    assert greedy.ok("get_result", {"id": ids[-1]}).startswith("xxx")


# ---- The log


def chatter(first, count):
    """Lines that never repeat."""
    return "\n".join(f"12:00:00.{number:06} still here, {'and ' * 40}well" for number in range(first, first + count))


def settled_log(home, link):
    """The log, once all that came before this moment is in it."""
    marks = home.log.count("uuid_gen")
    link.ok("uuid_gen")
    wait_for(lambda: home.log.count("uuid_gen") > marks, "a call's line")
    return home.log


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_chatty_child_is_logged_at_a_bounded_rate(connect, home, stream):
    link = connect(PATIENT, "log_bytes = 100000000", upstream("chatty"))

    def logged_bytes():
        """Without the lines of this test's own calls."""
        return sum(len(line) for line in settled_log(home, link).splitlines() if not re.search("spew|uuid_gen", line))

    link.ok("chatty_spew", {"stream": stream, "text": chatter(0, 3000)})
    burst, began = logged_bytes(), time.monotonic()
    assert burst < 64_000
    for round in range(20):
        link.ok("chatty_spew", {"stream": stream, "text": chatter(3000 + 50 * round, 50)})
        time.sleep(0.1)
    assert logged_bytes() - burst < 1000 + 250 * (time.monotonic() - began)  # About 20 MB a day.


def test_a_chatty_child_crowds_no_other_source_out_of_the_log(connect, home):
    link = connect(PATIENT, "log_bytes = 200000", upstream("chatty"), upstream("quiet"))
    link.ok("quiet_spew", {"text": "a word before"})
    wait_for(lambda: "a word before" in home.log, "the first line")
    for round in range(3):
        link.ok("chatty_spew", {"text": chatter(2000 * round, 2000)})
    link.ok("quiet_spew", {"text": "a word after"})
    wait_for(lambda: "a word after" in home.log, "the second line", SOON)
    for log in (settled_log(home, link), home.bridge.http("/api/log").text):
        assert [words for words in ("a word before", "still here", "a word after") if words not in log] == []


@pytest.fixture
def full_pipe(tmp_path):
    """The path of a pipe that has a reader who never reads, and no room left."""
    os.mkfifo(path := tmp_path / "console")
    descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(descriptor, bytes(4096))
    yield path
    os.close(descriptor)


def start_unread(home, cloud, pipe, redirection):
    home.configure(f"[endpoint main]\nurl = {cloud.url()}")
    process = home.spawn(["sh", "-c", f'exec "$@" run {redirection}', pipe, *home.command])
    return process, cloud.wait_link(timeout=SOON)


UNREAD = pytest.mark.parametrize("redirection", ['2>"$0"', '>"$0" 2>&1'], ids=["stderr", "stdout too"])


@UNREAD
def test_the_file_log_goes_on_while_the_console_is_full(home, cloud, full_pipe, redirection):
    _, link = start_unread(home, cloud, full_pipe, redirection)
    for tool in ("url_encode", "url_decode", "base64_encode"):
        link.ok(tool, {"text": "a"})
        wait_for(lambda tool=tool: tool in home.log, f"{tool} in the log", SOON)


@UNREAD
def test_sigterm_ends_the_bridge_while_the_console_is_full(home, cloud, full_pipe, redirection):
    process, link = start_unread(home, cloud, full_pipe, redirection)
    link.ok("uuid_gen")
    assert process.stop(timeout=SOON) == 0
    link.wait_closed()
    assert "uuid_gen" in home.log
