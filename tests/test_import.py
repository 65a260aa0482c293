"""Moving in from other programs. All the files here are synthetic."""

import configparser
import json

import pytest

from support import fake_server
from support.http_mcp import LegacyServer, StreamableServer

URL = "http://127.0.0.1:9/mcp"  # Never dialled: `import` starts nothing.
MEMORY = '{"command": "npx", "args": ["-y", "server-memory"]}'


def take(home, data, **options):
    return home.cli("import", "-", input=data if isinstance(data, str | bytes) else json.dumps(data), **options)


def sections(home, kind="upstream"):
    parser = configparser.RawConfigParser(delimiters="=")
    parser.optionxform = str
    parser.read(home.config, "utf-8")
    return {name.partition(" ")[2]: dict(parser[name]) for name in parser.sections() if name.startswith(kind)}


SHAPES = {
    "mcpServers": '{"mcpServers": {"memory": %s}}',
    "servers": '{"inputs": [], "servers": {"memory": %s}}',
    "settings.json": '{"editor.fontSize": 12, "mcp": {"servers": {"memory": %s}}}',
    "no wrapper": '{"memory": %s}',
    "fragment": '"memory": %s,',
    "no outer braces": '"mcpServers": {"memory": %s}',
    "comments and commas": '// mine\n{"mcpServers": {/* one */ "memory": %s,},}',
    "code fence": '```json\n{"mcpServers": {"memory": %s}}\n```',
}
PASTED = {name: shape % MEMORY for name, shape in SHAPES.items()}
PASTED["curly quotes"] = "{“mcpServers”: {“memory”: {“command”: “npx”, “args”: [“-y”, “server-memory”]}}}"
PASTED["Chinese punctuation"] = PASTED["curly quotes"].replace(":", "：").replace(",", "，")
PASTED["list"] = '{"servers": [{"name": "memory", "command": "npx -y server-memory"}]}'
PASTED["UTF-8 with a BOM"] = PASTED["mcpServers"].encode("utf-8-sig")
PASTED["UTF-16"] = PASTED["mcpServers"].encode("utf-16")


@pytest.mark.parametrize("pasted", PASTED.values(), ids=PASTED)
def test_every_shape_of_file_is_read(home, pasted):
    assert take(home, pasted).out == "Added upstream memory\n"
    assert sections(home) == {"memory": {"command": "npx -y server-memory"}}


def test_every_spelling_of_a_remote_server_works(home, web):
    streamable, legacy = StreamableServer(web).url, LegacyServer(web).url
    entries = [{"url": streamable}, {"serverUrl": streamable}, {"transport": {"type": "http", "url": streamable}}]
    for key in ("type", "transport", "transportType"):
        kinds = ("http", "streamable-http", "streamable_http", "streamableHttp")
        entries += [{key: kind, "url": streamable} for kind in kinds]
    servers = {f"s{n}": entry for n, entry in enumerate(entries)} | {"old": {"type": "sse", "url": legacy}}
    take(home, {"mcpServers": servers})
    names = {tool["name"] for tool in home.cli("tools", "--json").json()["tools"]}
    assert {f"{name}_echo" for name in servers} <= names


def test_switches_and_headers_are_kept(home):
    servers = {
        "a": {"url": URL, "disabled": True},
        "b": {"url": URL, "enabled": False},
        "c": {"url": URL, "disabled": False, "enabled": True, "headers": {"Authorization": "Bearer a#b;c%d"}},
        "d": {"url": URL, "transportType": "SSE"},
    }
    take(home, {"mcpServers": servers})
    assert sections(home) == {
        "a": {"url": URL, "enabled": "no"},
        "b": {"url": URL, "enabled": "no"},
        "c": {"url": URL, "header.Authorization": "Bearer a#b;c%d"},
        "d": {"url": URL, "type": "sse"},
    }


def test_arguments_and_variables_reach_the_server_unchanged(home):
    words = [
        "two words",
        "C:\\Program Files\\x",
        "it's",
        '{"a": "it\'s"}',
        "",
        "#;%$",
        "“引号”",
        "全角　空格",
        "// /* */",
    ]
    env = {"SPACED": " x ", "QUOTED": '"x"', "lower": "a=b", "EMPTY": "", "NUMBER": 5}
    command, *args = fake_server(*(part for word in words for part in ("--tool", word)))
    take(home, {"mcpServers": {"up": {"command": command, "args": args, "env": env, "cwd": str(home.cwd)}}})
    seen = home.cli("call", "up_env").json()
    assert (seen["argv"][1::2], seen["cwd"]) == (words, str(home.cwd))
    assert {name: seen["env"][name] for name in env} == env | {"NUMBER": "5"}


def test_it_says_what_it_took_and_what_it_skipped(home):
    servers = {
        "good": {"url": URL},
        "empty": {},
        "socket": {"url": "ws://127.0.0.1:9/?token=synthetic-token"},
        "keyed": {"url": URL, "headers": {"Authorization": "Bearer ${input:api-key}"}},
        "broken": {"command": "x", "env": {"A": "one\n[bridge]\nenable = shell"}},
    }
    said = take(home, {"servers": servers}, ok=None).text
    assert list(sections(home)) == ["good", "keyed"]
    for remark in ("Added upstream good", "Skipped upstream empty", "Skipped upstream socket", "needs api_key="):
        assert remark in said
    assert "synthetic-token" not in said and "shell" not in home.config.read_text()


def test_a_second_run_changes_nothing_and_comments_stay(home, cloud):
    home.configure("# 我的设置\n[bridge]\ncity = 杭州")
    before = home.config.read_text()
    data = {"mcpEndpoint": [cloud.url("a"), cloud.url("b")], "mcpServers": {"地图": {"url": URL}}}
    file = home.write("xiaozhi.config.json", json.dumps(data))
    assert home.cli("import", file).out.count("Added") == 3
    after = home.config.read_text()
    assert [line for line in after.splitlines() if line in before.splitlines() and line] == before.splitlines()
    again = home.cli("import", file).out
    assert again.count("Skipped") == 3 and "Added" not in again
    assert home.config.read_text() == after


BAD = {
    "syntax": ('{\n  "mcpServers": {\n    "a": {"url" "x"}}}', "line 3, column 17"),
    "truncated": ('{"mcpServers": {"a": {"command": "x"}', "line 1"),
    "empty": ("", "is empty"),
    "other JSON": ('{"name": "package", "version": "1"}', "Expected mcpServers"),
    "a number": ("5", "Expected mcpServers"),
    "deep": ("[" * 100_000, "Not JSON"),
    "GBK": ('{"mcpServers": {"地图": {}}}'.encode("gbk"), "not UTF-8"),
    "nothing usable": ('{"mcpServers": {"a": {"args": []}}}', "needs either command or url"),
}


@pytest.mark.parametrize(("pasted", "cause"), BAD.values(), ids=BAD)
def test_bad_input_is_explained_and_changes_nothing(home, pasted, cause):
    before = home.config.read_bytes()
    assert cause in take(home, pasted, ok=False).text
    assert home.config.read_bytes() == before


def test_a_missing_file_is_named(home):
    assert "absent.json" in home.cli("import", "absent.json", ok=False).err


def test_a_running_bridge_takes_up_an_imported_xiaozhi_config(home, cloud):
    home.start()
    command, *args = fake_server()
    servers = {"up": {"command": command, "args": args}}
    take(home, {"mcpEndpoint": cloud.url(), "mcpServers": servers, "connection": {"heartbeatInterval": 30000}})
    home.bridge.wait_state("up", "ready")
    home.bridge.wait_state("xiaozhi-1", "ready")
    assert cloud.wait_link().ok("up_echo", {"text": "moved in"}) == "moved in"


def test_a_placeholder_for_the_endpoint_is_skipped(home):
    said = take(home, {"mcpEndpoint": "<请填写你的接入点地址>", "mcpServers": {"a": {"url": URL}}}, ok=None).text
    assert "Skipped endpoint" in said
    assert (list(sections(home)), sections(home, "endpoint")) == (["a"], {})


def test_endpoints_json_keeps_names_and_users(home, cloud):
    endpoints = [
        {"id": "ep_a", "name": "客厅", "wss": cloud.url("a"), "userName": "小智A", "createdAt": 1},
        {"id": "ep_b", "name": "卧室", "wss": cloud.url("b")},
        {"id": "ep_c", "wss": cloud.url("c")},
    ]
    take(home, endpoints)
    assert sections(home, "endpoint") == {
        "客厅": {"url": cloud.url("a"), "user": "小智A"},
        "卧室": {"url": cloud.url("b"), "user": "卧室"},
        "ep_c": {"url": cloud.url("c"), "user": "ep_c"},
    }


def test_xiaozhi_minis_env_file_works_as_it_is(home, cloud, web):
    lines = [
        "# ── 小智 MCP 连接 ──",
        f"XIAOZHI_URL={cloud.url('a')}",
        f"XIAOZHI_URL_1={cloud.url('b')}",
        "# XIAOZHI_URL_2=wss://example.invalid/mcp/?token=your_second_token",
        f"HA_MCP_URL={StreamableServer(web, '/private_synthetic').url}",
    ]
    home.write(".env", "\r\n".join(lines))
    home.configure("[bridge]\nlist_wait = 30")
    home.start()
    for agent in "ab":
        assert cloud.wait_link(agent).ok("ha_echo", {"text": "开灯"}) == "开灯"
