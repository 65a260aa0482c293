"""Upstreams that other people wrote: the reference servers, and servers made with both Python SDKs."""

import base64
import json
import sys

import pytest

from support import Command, free_port, need, program, wait_port
from support.programs import SUPPORT

pytestmark = pytest.mark.slow

PATIENT = "[bridge]\nlist_wait = 50\n"
STATELESS = "2026-07-28"


def sdk_server(sdk, *args):
    return Command(need("mcp1-python") if sdk == "1.x" else sys.executable, SUPPORT / "sdk_server.py", *args)


def serve(home, command, port):
    server = home.spawn(command, env={"PORT": port})
    wait_port(port, 60)
    return server


def check_everything(link):
    assert link.listed["all_get-sum"]["inputSchema"]["required"] == ["a", "b"]
    assert "all_simulate-research-query" not in link.listed  # It runs only as an MCP task.
    assert link.ok("all_echo", {"message": "你好"}) == "Echo: 你好"
    picture = link.ok("all_get-tiny-image")
    assert "image/png" in picture and "iVBOR" not in picture
    weather = json.loads(link.ok("all_get-structured-content", {"location": "Chicago"}))
    assert set(weather) == {"temperature", "conditions", "humidity"}
    assert "completed" in link.ok("all_trigger-long-running-operation", {"duration": 0.2, "steps": 2})
    assert "expected number" in link.fails("all_get-sum", {"a": "one", "b": 2}).lower()


def check_sdk_server(link):
    assert link.ok("sdk_echo", {"text": "你好"}) == "你好"
    point = link.listed["sdk_mirror"]["inputSchema"]["properties"]["point"]
    assert list(point["properties"]) == ["x", "y"]
    assert json.loads(link.ok("sdk_mirror", {"point": {"x": 1, "y": 2}})) == {"x": 2, "y": 1}


def test_server_everything_works_on_stdio(connect):
    check_everything(connect(PATIENT, f"[upstream all]\ncommand = {program('server-everything', 'stdio')}"))


@pytest.mark.netns
@pytest.mark.parametrize(("transport", "path"), [("streamableHttp", "/mcp"), ("sse", "/sse")])
def test_server_everything_works_over_http_and_after_its_restart(home, connect, transport, path):
    port, command = free_port(), program("server-everything", transport)
    server = serve(home, command, port)
    link = connect(PATIENT, f"[upstream all]\nurl = http://127.0.0.1:{port}{path}")
    check_everything(link)
    server.kill()
    serve(home, command, port)
    assert link.ok("all_echo", {"message": "again"}) == "Echo: again"


def test_server_filesystem_reads_and_writes(connect, tmp_path):
    folder = tmp_path / "shared folder"
    folder.mkdir()
    (folder / "photo.png").write_bytes(bytes(3000))
    link = connect(PATIENT, f"[upstream fs]\ncommand = {program('server-filesystem', folder)}")
    assert sum(name.startswith("fs_") for name in link.listed) == 14
    link.ok("fs_write_file", {"path": str(folder / "诗.txt"), "content": "床前明月光"})
    assert link.ok("fs_read_text_file", {"path": str(folder / "诗.txt")}) == "床前明月光"
    photo = link.ok("fs_read_media_file", {"path": str(folder / "photo.png")})
    assert "image/png" in photo and "AAAA" not in photo
    assert "ENOENT" in link.fails("fs_read_text_file", {"path": str(folder / "absent.txt")})


@pytest.mark.parametrize("sdk", ["1.x", "2.x"])
def test_an_sdk_server_works_on_stdio_and_its_image_is_only_described(connect, sdk):
    link = connect(PATIENT, f"[upstream sdk]\ncommand = {sdk_server(sdk, 'stdio')}")
    check_sdk_server(link)
    photo = link.ok("sdk_photo")
    assert "image/png" in photo and base64.b64encode(bytes(30)).decode() not in photo


@pytest.mark.parametrize(
    ("sdk", "mode", "path"),
    [("1.x", "http", "/mcp/"), ("1.x", "sse", "/sse"), ("2.x", "json", "/mcp"), ("2.x", "sse", "/sse")],
)
def test_an_sdk_server_works_over_http_and_after_its_restart(home, connect, sdk, mode, path):
    port = free_port()
    server = serve(home, sdk_server(sdk, mode, port), port)
    link = connect(PATIENT, f"[upstream sdk]\nurl = http://127.0.0.1:{port}{path}")  # /mcp/ is answered with a 307.
    check_sdk_server(link)
    assert home.bridge.wait_state("sdk", "ready")["protocol"] == "2025-11-25"
    server.kill()
    serve(home, sdk_server(sdk, mode, port), port)
    assert link.ok("sdk_echo", {"text": "again"}) == "again"


def test_the_stateless_revision_is_spoken_on_stdio(home, connect):
    # The 2.x SDK keeps to the first era that it sees, so after this line it refuses initialize.
    meta = {"io.modelcontextprotocol/protocolVersion": STATELESS, "io.modelcontextprotocol/clientCapabilities": {}}
    first = {"jsonrpc": "2.0", "id": "first", "method": "server/discover", "params": {"_meta": meta}}
    home.write("first.json", json.dumps(first) + "\n")
    command = Command("sh", "-c", 'cat first.json - | "$@"', "sh", *sdk_server("2.x", "stdio"))
    check_sdk_server(connect(PATIENT, f"[upstream sdk]\ncommand = {command}"))
    assert home.bridge.wait_state("sdk", "ready")["protocol"] == STATELESS


def test_the_stateless_revision_is_spoken_over_http(home, connect):
    port = free_port()
    serve(home, sdk_server("2.x", "stateless", port), port)
    check_sdk_server(connect(PATIENT, f"[upstream sdk]\nurl = http://127.0.0.1:{port}/mcp"))
    assert home.bridge.wait_state("sdk", "ready")["protocol"] == STATELESS


def test_the_reference_servers_take_arguments_as_models_send_them(home, relay):
    folder = home.write("shared/poem.txt", "one\ntwo\nthree\n").parent
    home.configure(
        f"{PATIENT}[endpoint main]\nurl = {relay.url()}",
        f"[upstream fs]\ncommand = {program('server-filesystem', folder)}",
        f"[upstream memory]\ncommand = {program('server-memory')}\nenv.MEMORY_FILE_PATH = {folder / 'memory.jsonl'}",
    )
    home.start()
    link = relay.wait_link()
    link.handshake()
    assert link.ok("fs_read_text_file", {"path": str(folder / "poem.txt"), "head": "2", "tail": ""}) == "one\ntwo"
    link.ok("memory_create_entities", {"entities": '{"name": "奶奶", "entity_type": "人", "observations": 1952}'})
    assert link.call("memory_search_nodes", {"query": 1952}).json()["entities"][0]["name"] == "奶奶"
    assert link.fails("fs_read_text_file", {"path": str(folder / "absent")}).startswith("Failed: ENOENT")
