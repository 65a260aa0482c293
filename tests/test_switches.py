"""Groups, upstreams and tools are told apart whatever their names, and a switch changes exactly one thing."""

import contextlib
import sys
from urllib.parse import quote

import pytest

from support import Cloud, Command, Home, RpcError, fake_server

pytestmark = pytest.mark.e2e

FAKE = fake_server("--only", "echo,pid")
LAMP = Command(sys.executable, "-Sc", "print('lit')")
NEVER_DIALLED = "url = ws://127.0.0.1:9/mcp/?token="
FILES = set("read_file write_file edit_file list_directory search_files move_file file_info".split())
MESSAGES = set("send_message read_messages remind create_task get_task reply_task".split())
# Three are named as groups are. The others are easily taken for each other by a prefix or a wildcard.
SERVERS = {"files": "files_", "custom": "custom_", "messages": "messages_", "home": "home_", "home_net": "home_net_"}
SERVERS |= {"my nas": "my_nas_", "my-nas": "my-nas_"}


def served(*servers):
    return {SERVERS[server] + tool for server in servers for tool in ("echo", "pid")}


# What each `tools =` offers of SAMPLE.
SAMPLE = {"read_file", "send_message", "lamp", "calculate"} | served("files", "custom", "messages")
SELECTIONS = {
    "upstream:files": served("files"),
    "group:files": {"read_file"},
    "files": {"read_file"} | served("files"),
    "upstream:custom": served("custom"),
    "group:custom": {"lamp"},
    "custom": {"lamp"} | served("custom"),
    "upstream:messages": served("messages"),
    "group:messages": {"send_message"},
    "*, -upstream:files": SAMPLE - served("files"),
    "*, -group:files": SAMPLE - {"read_file"},
    "*, -files": SAMPLE - {"read_file"} - served("files"),
    "*, - files": SAMPLE - {"read_file"} - served("files"),
    "*, －files": SAMPLE - {"read_file"} - served("files"),
    "-upstream:custom, -group:messages": SAMPLE - served("custom") - {"send_message"},
    "*, -files, upstream:files": SAMPLE - {"read_file"},
    "upstream:system, group:home, lamp": {"lamp"},
}
# Where the switches start from.
STARTS = [
    "*",
    "-calculate",
    "-files",
    "calculate",
    "calculate, files",
    "files_pid",
    "home_*, read_file",
    "*, -files_pid, -write_file",
    "*, -*_pid",
    "*, -home, home_echo",
    "upstream:files, group:system",
]
# A switch's arguments, and the tools that it is about.
SWITCHES = {
    **{f"upstream {server}": ({"upstream": server}, served(server)) for server in SERVERS},
    **{f"tool named {server}": ({"tool": server}, served(server)) for server in SERVERS},
    "a built-in": ({"tool": "calculate"}, {"calculate"}),
    "an upstream's tool": ({"tool": "files_pid"}, {"files_pid"}),
    "a declared tool": ({"tool": "lamp"}, {"lamp"}),
    "a declared tool named as a group": ({"tool": "web"}, {"web"}),
}
WALKS = [(start, kind) for start in STARTS for kind in ("upstream", "tool")]
SPARE = ["groups", "restored", "opt-in", "unknown", "speaker", *SWITCHES]


def user(case):
    """Each case has an endpoint of its own."""
    return f"room{[*SELECTIONS, *WALKS, *SPARE].index(case)}"


@pytest.fixture(scope="module")
def bridge(tmp_path_factory):
    with contextlib.closing(Cloud()) as cloud, contextlib.closing(Home(tmp_path_factory.mktemp("shared"))) as home:
        globs = {case: case for case in SELECTIONS} | {walk: walk[0] for walk in WALKS} | dict.fromkeys(SPARE, "*")
        globs["speaker"] = "files, home"  # Few enough that all are listed, so that a switch changes the list.
        home.configure(
            "[bridge]\nlist_wait = 20",
            *(f"[endpoint {user(case)}]\nurl = {cloud.url(user(case))}\ntools = {globs[case]}" for case in globs),
            *(f"[upstream {server}]\ncommand = {FAKE}" for server in SERVERS),
            *(f"[tool {name}]\ncommand = {LAMP}" for name in ("lamp", "web")),
            "[agent plain]\n[agent picky]\ntools = upstream:files, -upstream:messages",
        )
        bridge = home.start()
        bridge.cloud = cloud
        bridge.wait_status(lambda status: all(upstream["state"] == "ready" for upstream in status["upstreams"]))
        yield bridge


def offered(bridge, name):
    tools = bridge.http(f"/api/tools?brief=1&as={quote(name)}").json()["tools"]
    return {tool["name"] for tool in tools if tool["on"]}


def switch(bridge, name, on, **what):
    """Switch something for one endpoint, and give the tools that it then has."""
    __tracebackhide__ = True
    reply = bridge.http("/api/switch", {"endpoint": name, "on": on, **what})
    assert reply.status == 200, reply.text
    return offered(bridge, name)


@pytest.mark.parametrize("globs", SELECTIONS)
def test_a_qualified_name_picks_one_and_a_bare_name_both(bridge, globs):
    assert offered(bridge, user(globs)) & SAMPLE == SELECTIONS[globs]


def test_an_agent_gets_the_message_tools_and_not_an_upstream_of_that_name(bridge):
    assert offered(bridge, "plain") & SAMPLE == {"send_message"}
    assert offered(bridge, "picky") & SAMPLE == {"send_message"} | served("files")


@pytest.mark.parametrize("case", SWITCHES)
def test_a_switch_takes_only_its_own_tools_and_gives_them_back(bridge, case):
    (what, its_tools), name = SWITCHES[case], user(case)
    before = offered(bridge, name)
    assert its_tools <= before
    assert before ^ switch(bridge, name, False, **what) == its_tools
    assert switch(bridge, name, True, **what) == before


def test_a_group_switch_leaves_the_upstream_of_that_name(bridge):
    name = user("groups")
    before = offered(bridge, name)
    for group, its_tools in (("files", FILES), ("messages", MESSAGES)):
        gone = before - switch(bridge, name, False, group=group)
        assert its_tools <= gone and not gone & served(*SERVERS)
        assert switch(bridge, name, True, group=group) == before


@pytest.mark.parametrize(("start", "kind"), WALKS)
def test_from_any_list_a_switch_changes_one_thing_and_its_reverse_undoes_it(bridge, start, kind):
    name = user((start, kind))
    before = offered(bridge, name)
    if kind == "tool":
        targets = {tool: {tool} for tool in ("calculate", "files_pid", "home_echo", "read_file")}
    else:
        targets = {server: served(server) for server in ("files", "home")}
    for target, its_tools in targets.items():
        is_on = bool(before & its_tools)
        expected = before - its_tools if is_on else before | its_tools
        for _ in range(2):  # The second time it is so already.
            assert switch(bridge, name, not is_on, **{kind: target}) == expected, target
        assert switch(bridge, name, is_on, **{kind: target}) == before, target


def test_a_tool_that_was_switched_off_stays_off_when_its_server_or_group_returns(bridge):
    name = user("restored")
    switch(bridge, name, False, tool="home_pid")
    before = switch(bridge, name, False, tool="write_file")
    for what in ({"tool": "home"}, {"upstream": "home"}, {"group": "files"}):
        switch(bridge, name, False, **what)
        assert switch(bridge, name, True, **what) == before, what


def test_switching_on_one_tool_of_a_group_that_is_off_gives_that_tool_or_says_why_not(bridge):
    name = user("opt-in")
    before = offered(bridge, name)
    reply = bridge.http("/api/switch", {"endpoint": name, "on": True, "tool": "get_code_env"})
    gained = offered(bridge, name) ^ before
    assert gained == {"get_code_env"} or (not gained and "shell" in reply.text)


def test_a_switch_for_an_upstream_that_is_not_there_is_refused_even_if_a_group_has_that_name(bridge):
    before = bridge.home.config.read_bytes()
    for server in ("nothing", "dev"):
        reply = bridge.http("/api/switch", {"endpoint": user("unknown"), "on": False, "upstream": server})
        assert 400 <= reply.status < 500 and server in reply.json()["error"]
    assert bridge.home.config.read_bytes() == before


def test_the_speaker_gets_what_the_switch_left(bridge):
    name = user("speaker")
    first = bridge.cloud.wait_link(name)
    switch(bridge, name, False, tool="files")
    link = bridge.cloud.wait_link(name, after=first)
    link.ok("list_directory")
    assert link.ok("home_echo", {"text": "here"}) == "here"
    with pytest.raises(RpcError):
        link.call("files_echo")


@pytest.mark.parametrize(
    ("verb", "group", "for_all", "its_own"),
    [
        ("enable", "messages", "disable = messages", "disable = messages"),
        ("enable", "web", "", "disable = web, files"),
        ("enable", "shell", "", "enable = lan"),
        ("enable", "shell", "", "disable = shell"),
        ("enable", "files", "disable = files", "tools = *, -files"),
        ("disable", "shell", "enable = shell", "enable = shell"),
        ("disable", "web", "", "disable = files"),
    ],
)
def test_a_switch_for_all_names_the_sections_where_it_did_not_take_effect(home, verb, group, for_all, its_own):
    home.configure(
        f"[bridge]\n{for_all}",
        f"[endpoint attic]\n{NEVER_DIALLED}1\n{its_own}",
        f"[endpoint cellar]\n{NEVER_DIALLED}2",
        f"[agent codex]\n{its_own}" + ("" if its_own.startswith("tools") else "\ntools = *"),
    )
    said = home.cli(verb, group, ok=None).text
    assert [name for name in ("attic", "cellar", "codex") if name in said] == ["attic", "codex"]
    assert home.cli("tools", "--json", "--as", "cellar").json()["groups"][group] == (verb == "enable")


def test_disabling_a_group_that_is_disabled_already_grants_it_to_no_one(home):
    home.configure("[bridge]\ndisable = shell", f"[endpoint attic]\n{NEVER_DIALLED}1\nenable = shell")
    home.cli("disable", "shell")
    assert "disable = shell" in home.config.read_text()
    home.cli("call", "run_command", "command=true", "--as", "attic", ok=False)


def test_enabling_a_group_for_an_endpoint_that_disables_it_takes_effect(home):
    home.configure(f"[endpoint attic]\n{NEVER_DIALLED}1\ndisable = shell, web")
    home.cli("enable", "shell", "--endpoint", "attic")
    groups = home.cli("tools", "--json", "--as", "attic").json()["groups"]
    assert (groups["shell"], groups["web"]) == (True, False)
