"""Hosts unlike a desktop's CPython: threads with the small stacks of musl, and PyPy."""

import json
import subprocess

import pytest

from support import Response, fake_server, need
from support.http_mcp import EVENTS, StreamableServer
from support.programs import bridge_python

# Changes glibc's default for new threads to musl's. As there, the main thread keeps its 8 MB, a program may ask for
# more, and the default outlasts an exec. `ulimit -s` would shrink the main thread too.
SMALL_STACKS = """
#define _GNU_SOURCE
#include <pthread.h>

__attribute__((constructor)) static void shrink(void) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 128 * 1024);
    pthread_setattr_default_np(&attributes);
}
"""
MEASURE_STACK = """
import ctypes, threading

def measure():
    libc, attributes, size = ctypes.CDLL(None), ctypes.create_string_buffer(256), ctypes.c_size_t()
    libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes)
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    print(size.value)

threading.Thread(target=measure).start()
"""
AGENT_TOKEN = "codex-token-for-the-tests"
# The first is within the interpreter's limit on recursion, so it may also be taken. The others must be refused.
DEPTHS = (900, 5000, 100_000)  # From 3.14, Python takes as much as fits the stack. The last fits none.


def nested(depth):
    return ["[" * depth + "]" * depth, '{"a":' * depth + "1" + "}" * depth]


@pytest.fixture(scope="module")
def small_stacks(tmp_path_factory):
    """The environment that gives a process small thread stacks."""
    library = tmp_path_factory.mktemp("stacks") / "small_stacks.so"
    compiler = [need("gcc"), "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=SMALL_STACKS, text=True, check=True)
    env = {"LD_PRELOAD": str(library)}
    assert int(subprocess.check_output([bridge_python(), "-c", MEASURE_STACK], env=env)) == 128 * 1024
    return env


@pytest.fixture
def speaker(connect, home, small_stacks):
    """speaker(config) connects to a bridge with small stacks."""
    home.env |= small_stacks
    return lambda *config: connect("[bridge]\nlist_wait = 20\nenable = lan", *config)


def test_deep_json_given_to_json_format_is_refused(speaker):
    link = speaker()
    for depth in DEPTHS:
        link.fails("json_format", {"input": "[" * depth})
        for text in nested(depth):
            assert link.call("json_format", {"input": text}).is_error or depth < DEPTHS[-1]
    assert link.ok("json_format", {"input": "[[1]]"}).split() == ["[", "[", "1", "]", "]"]


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("calculate", {"expression": "(" * 190 + "1" + ")" * 190}),
        ("calculate", {"expression": "-" * 900 + "1"}),
        ("regex_test", {"pattern": "(" * 490 + "a" + ")" * 490, "text": "a"}),
    ],
    ids=["brackets", "signs", "groups"],
)
def test_other_deep_input_to_a_tool_gets_an_answer(speaker, tool, arguments):
    link = speaker()
    link.call(tool, arguments)
    link.ping()


def test_a_deeply_nested_page_gets_an_answer(speaker, web):
    link = speaker()
    link.call("fetch_page", {"url": web.route("/", "<div>" * 50_000 + "text" + "</div>" * 50_000)})
    link.ping()


@pytest.mark.parametrize("form", ["json", "events", "error"])
def test_deep_json_from_an_http_upstream_fails_that_call_alone(speaker, web, form):
    server = StreamableServer(web)
    link = speaker(f"[upstream remote]\nurl = {server.url}\ntimeout = 2")

    def answer_with(value):
        def answer(message):
            reply = {"jsonrpc": "2.0", "id": message["id"], "result": {"content": [], "structuredContent": {"a": "?"}}}
            body = json.dumps(reply).replace('"?"', value)
            if form == "events":
                return Response(f"data: {body}\n\n".encode(), headers=EVENTS)
            return Response(body.encode(), 400 if form == "error" else 200, {"Content-Type": "application/json"})

        return answer

    for depth in DEPTHS:
        for value in nested(depth):
            server.on["tools/call"] = answer_with(value)
            assert link.call("remote_echo").is_error or depth < DEPTHS[-1]
    del server.on["tools/call"]
    assert link.ok("remote_echo", {"text": "still here"}) == "still here"


@pytest.mark.parametrize("route", ["/api/call", "/api/import", "/mcp"])
def test_deep_json_at_the_panels_port_is_refused(speaker, home, route):
    link = speaker(f"[agent codex]\ntoken = {AGENT_TOKEN}")
    login = {"token": AGENT_TOKEN} if route == "/mcp" else {}
    for depth in DEPTHS:
        for text in ["[" * depth, *nested(depth)]:
            body = json.dumps({"text": text}) if route == "/api/import" else text
            reply = home.bridge.http(route, body.encode(), headers={"Content-Type": "application/json"}, **login)
            assert reply.status < 500
            assert depth < DEPTHS[-1] or "error" in reply.json()
    link.ping()


def test_the_bridge_runs_on_pypy(make_home, cloud):
    home = make_home(python=[need("pypy3")])
    home.configure("[bridge]\nlist_wait = 20", f"[upstream fake]\ncommand = {fake_server('--only', 'echo')}")
    home.cli("add", "main", cloud.url())
    bridge = home.start()
    link = cloud.wait_link()
    assert {"calculate", "fake_echo"} <= set(link.listed)
    assert "42" in link.ok("calculate", {"expression": "6*7"})
    assert link.ok("fake_echo", {"text": '你好 "😀"'}) == '你好 "😀"'
    assert "get_result" in link.ok("fake_echo", {"text": "x" * 20_000})
    assert bridge.http("/api/status").json()["connected"] == 1
    link.ok("send_message", {"to": "admin", "content": "你好"})
    assert "你好" in home.cli("call", "read_messages").out
    assert "read_messages" in home.mcp("--as", "codex").tools()
    assert bridge.stop() == 0
