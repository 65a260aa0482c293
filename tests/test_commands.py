"""The verbs that manage endpoints and the running bridge, in both languages."""

import re
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import fake_server
from xiaozhi_bridge import __version__

URL = "ws://127.0.0.1:9/mcp/?token=first-token"  # Never dialled.
OTHER_URL = URL.replace("first", "second")
CHINESE = {"LANG": "zh_CN.UTF-8"}


def rows(outcome):
    return [line.split() for line in outcome.out.splitlines()]


def is_chinese(text):
    return bool(re.search("[\u4e00-\u9fff]", text))


def test_add_list_user_and_remove(home):
    home.config.unlink()
    assert home.cli("list").out == "There are no endpoints.\n"
    assert "xiaozhi_bridge.py run" in home.cli("add", "客厅", URL, "小智A").out
    home.cli("add", "study", OTHER_URL)
    home.cli("user", "客厅", "小智B")
    shown = "ws://127.0.0.1:9/…"
    assert rows(home.cli("list"))[1:] == [["客厅", "小智B", shown, "-"], ["study", "study", shown, "-"]]
    home.cli("remove", "客厅")
    assert rows(home.cli("list"))[1:] == [["study", "study", shown, "-"]]
    assert URL not in home.config.read_text()
    assert stat.S_IMODE(home.config.stat().st_mode) == 0o600
    assert stat.S_IMODE((home.path / "data").stat().st_mode) == 0o700


def test_a_refused_edit_names_its_cause_and_changes_nothing(home):
    home.configure(f"[endpoint a]\nurl = {URL}\nuser = Ann\n[endpoint b]\nurl = {URL}2\nuser = Bob")
    before = home.config.read_bytes()
    for args, cause in [
        (("add", "A", OTHER_URL, "new"), "already exists"),
        (("add", "new", OTHER_URL, "ann"), "[endpoint a] already has this user"),
        (("add", "new", f" '{URL}' "), "[endpoint a] already has this url"),
        (("add", "new", OTHER_URL, "admin"), "reserved"),
        (("add", "x]\n[bridge", OTHER_URL), "no brackets"),
        (("add", OTHER_URL, "new"), "A name needs"),
        (("user", "a", "Bob"), "already has this user"),
        (("user", "c", "Cy"), "There are: a, b"),
        (("remove", "c"), "There are: a, b"),
    ]:
        error = home.cli(*args, ok=False).err
        assert cause in error
        assert "-token" not in error
    assert home.config.read_bytes() == before


def test_a_repeated_user_is_refused_even_beside_an_older_mistake(home):
    home.configure(f"[endpoint a]\nurl = {URL}\nuser = Ann\n[endpoint b]\nurl = {URL}2\nuser = Ann")
    assert "already has this user" in home.cli("add", "c", OTHER_URL, "Ann", ok=False).err


@pytest.mark.parametrize(
    ("url", "hint"),
    [
        ("ws://127.0.0.1:8004/mcp_endpoint/call/?token=secret-token", "caller's URL"),
        ("http://127.0.0.1:8004/mcp_endpoint/health?key=secret-token", "health-check URL"),
        ("ws://127.0.0.1:8004/mcp_endpoint/mcp?token=secret-token", "needs a slash"),
        ("https://127.0.0.1/mcp/?token=secret-token", "must start with wss://"),
        ("ws://127.0.0.1:port/mcp/?token=secret-token", "must start with wss://"),
        ("ws://127.0.0.1/mcp/?token=secret-token more", "has a space"),
    ],
)
def test_a_look_alike_url_is_named(home, url, hint):
    error = home.cli("add", "main", url, ok=False).err
    assert hint in error
    assert "secret-token" not in error


def test_pasted_quotes_are_stripped_and_the_token_is_sent_untouched(home, relay):
    relay.tokens["raw"] = "a+b/c%2B%3d=="
    home.cli("add", "main", f" “{relay.url()}”\n")
    home.cli("add", "raw", f'"{relay.url("raw")}" ')
    home.start()
    for agent in ("main", "raw"):
        assert relay.wait_link(agent).socket.request.path == f"/mcp_endpoint/mcp/?token={relay.token(agent)}"


def test_edits_keep_comments_and_line_ends(home):
    original = (
        f"# 我的配置\r\n[bridge]\r\nlanguage = en\r\n\r\n; kitchen\r\n[endpoint a]\r\n# why\r\nurl={URL}\r\n# end\r\n"
    )
    home.write("bridge.ini", original)
    home.cli("add", "b", OTHER_URL)
    assert home.config.read_bytes().decode() == f"{original}\r\n[endpoint b]\r\nurl = {OTHER_URL}\r\nuser = b\r\n"
    home.cli("remove", "b")
    assert home.config.read_bytes().decode() == original
    home.cli("user", "a", "Ann")
    assert home.config.read_bytes().decode() == original.replace("# end", "user = Ann\r\n# end")


def test_simultaneous_edits_all_land(home):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: home.cli("add", name, URL + name), "abcde"))
    assert sorted(row[0] for row in rows(home.cli("list"))[1:]) == list("abcde")


def test_the_verbs_act_on_a_running_bridge(home, cloud):
    home.configure("[panel]\nlisten = off", f"[upstream fake]\ncommand = {fake_server('--only', 'pid')}")
    bridge = home.start()
    assert "Start the bridge" not in home.cli("add", "main", cloud.url(), "Ann").out
    child = bridge.wait_state("fake", "ready")["pid"]
    bridge.wait_state("main", "ready")
    assert rows(home.cli("status")) == [
        f"Running (pid {bridge.pid}), 1/1 connected.".split(),
        "endpoint main Connected, and the tools are listed.".split(),
        "upstream fake ready, 1 tools.".split(),
    ]
    assert home.cli("call", "fake_pid").out == f"{child}\n"
    home.cli("user", "main", "Bob")
    assert home.status()["links"][0]["user"] == "Bob"
    home.cli("remove", "main")
    cloud.links[-1].wait_closed()
    assert home.cli("stop").out == "Stopped.\n"
    assert bridge.wait() == 0
    assert home.cli("status", "--json", ok=False).json() == {"running": False}


def test_tools_and_call_need_no_running_bridge_and_dial_no_endpoint(home, cloud):
    home.configure(f"[endpoint main]\nurl = {cloud.url()}", f"[upstream fake]\ncommand = {fake_server()}")
    assert ["fake_echo", "fake", "Answer", "with", "the", "text."] in rows(home.cli("tools"))
    tools = {tool["name"]: tool for tool in home.cli("tools", "--json").json()["tools"]}
    assert tools["fake_echo"]["inputSchema"]["properties"] == {"text": {"type": "string"}}
    assert home.cli("call", "fake_echo", '{"text": "你好"}', "--as", "main").out == "你好\n"
    assert home.cli("call", "fake_fail", ok=False).err == "it failed\n"
    assert "column 9" in home.cli("call", "fake_echo", '{"text":}', ok=False).err
    assert "JSON object" in home.cli("call", "fake_echo", "[1]", ok=False).err
    assert "Did you mean fake_echo" in home.cli("call", "fake_ecko", ok=False).err
    assert cloud.attempts == []


def test_run_works_with_no_config_and_says_what_to_do_next(home):
    home.configure("[panel]\nlisten = off")
    home.start().wait_output("no endpoint yet.*add NAME URL")
    assert "already running" in home.cli("run", ok=False).err


def test_version_help_and_wrong_usage(home):
    assert home.cli("--version").out == f"xiaozhi-bridge {__version__}\n"
    verbs = {row[0] for row in rows(home.cli("--help")) if row}
    assert verbs >= {"run", "add", "list", "remove", "user", "status", "stop", "tools", "call", "work"}
    assert "Did you mean status?" in home.cli("staus", ok=False).err
    assert "add NAME URL [USER]" in home.cli("add", "only-a-name", ok=False).err
    assert "Bad option" in home.cli("list", "--nonsense", ok=False).err
    assert "xiaozhi_bridge.py run" in home.cli("status", ok=False).err


def test_work_says_what_it_lacks_before_it_dials(home):
    url, token = "http://127.0.0.1:9/mcp", {"XIAOZHI_AGENT_TOKEN": "secret-token"}
    assert "work URL [--worker COMMAND] [--cwd DIR]" in home.cli("work", ok=False).err
    assert "Set XIAOZHI_AGENT_TOKEN" in home.cli("work", url, ok=False).err
    assert is_chinese(home.cli("work", url, ok=False, env=CHINESE).err)
    for wrong in (URL, "127.0.0.1:9", "http://127.0.0.1:port/mcp"):
        error = home.cli("work", wrong, ok=False, env=token).err
        assert "must start with http" in error
        assert "-token" not in error


def test_every_verb_speaks_chinese_in_a_chinese_locale(home, cloud):
    for args in (["--help"], ["list"], ["status"], ["stop"], ["remove", "x"], ["call", "x"], ["add", "x", "y"], ["x"]):
        assert is_chinese(home.cli(*args, ok=None, env=CHINESE).text), args
    assert "已添加" in home.cli("add", "main", cloud.url(), env=CHINESE).out

    # `add` has recorded the language, so it now holds in a service's bare locale too.
    home.env = {"LANG": "C"}
    bridge = home.start()
    assert bridge.wait_state("main", "ready")["reason"] == "已连接，工具列表已送达。"
    for args in (["list"], ["status"], ["tools"], ["user", "main", "Ann"], ["run"], ["remove", "main"], ["stop"]):
        assert is_chinese(home.cli(*args, ok=None).text.splitlines()[0]), args
    assert not is_chinese(home.log)
