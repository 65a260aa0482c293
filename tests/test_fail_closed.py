"""A mistake in the config keeps no permission alive, blocks no removal and drops no link."""

import contextlib
import resource
import subprocess
import sys

import pytest

from support import PANEL_TOKEN, Closed, Command, RpcError, fake_server, fetch, need, stays, wait_for
from support.builtin import services
from support.post import agents, endpoint, give, outcome, script

pytestmark = pytest.mark.e2e

SOON = 6  # A change is due within two seconds. The rest is for a busy machine.
FAKE = fake_server("--only", "echo,pid")
PANEL = "[panel]\nlisten = 127.0.0.1:0"
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
# A harmless call for each thing that can be permitted.
TRIALS = {
    "shell": ("run_command", {"command": "true"}),
    "web": ("search_status", {}),
    "files": ("list_directory", {}),
    "dev": ("uuid_gen", {}),
    "calculate": ("calculate", {"expression": "6*7"}),
    "wide root": ("read_file", {"path": "private.txt"}),
}


def printing(text):
    return Command(sys.executable, "-Sc", f"print('{text}')")


def answer(cloud, agent, tool, arguments=None):
    """The text of a speaker's call, or None if it is refused. A change of tools may have the link redialled."""
    while True:
        try:
            result = cloud.wait_link(agent, timeout=SOON).call(tool, arguments)
        except Closed:
            continue
        except RpcError:
            return None
        return None if result.is_error else result.text


def can(cloud, trial, agent="main"):
    return answer(cloud, agent, *TRIALS[trial]) is not None


def is_linked(cloud, agent):
    return any(link.live for link in cloud.links_of(agent))


def admits(bridge, token):
    return bridge.http("/mcp", PING, token=token).status == 200


def problems(bridge):
    return bridge.http("/api/status").json()["problems"]


def edit(home, old, new):
    text = home.config.read_text()
    assert old in text
    home.write("bridge.ini", text.replace(old, new, 1))


def wait_all_gone(checks):
    """Wait until none of the named checks holds, and name those that still do."""
    __tracebackhide__ = True
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not any(check() for check in checks.values()), timeout=SOON, interval=0.1)
    assert [name for name, check in checks.items() if check()] == []


def in_every_section(lines):
    """A way to spoil a file: lines(kind) goes at the end of each section."""
    return lambda sections: "".join(
        f"{section}\n{lines(section[1:].split(']')[0].split()[0])}\n" for section in sections
    ).encode()


BAD_VALUES = {"bridge": "retry_max = soon", "endpoint": "call_deadline = soon", "panel": "hosts = ${NOWHERE}"}
MISTAKES = {
    "unknown key": in_every_section(lambda kind: "colour = red"),
    "bad value": in_every_section(lambda kind: BAD_VALUES.get(kind, "timeout = soon")),
    "stray line": in_every_section(lambda kind: "remember the milk"),
    "repeated key": lambda sections: "\n".join([*sections, "[bridge]\ncity = a\ncity = b\n"]).encode(),
    "unknown section": lambda sections: "\n".join([*sections, "[notes]\nmilk = 2\n"]).encode(),
    "gbk": lambda sections: "\n".join(["# 我的配置", *sections, ""]).encode("gbk"),
}


# ---- A mistake beside the permission


@pytest.mark.parametrize("mistake", MISTAKES)
def test_what_a_hand_edit_takes_away_is_gone_whatever_else_is_wrong(home, cloud, web, mistake):
    def endpoint(name, keys=""):
        return f"[endpoint {name}]\nurl = {cloud.url(name)}\n{keys}"

    page = web.route("/", "<p>on the local network</p>")
    home.write("wide/private.txt", "private")
    home.write("narrow/public.txt", "public")
    home.configure(
        "[bridge]\nlist_wait = 20\nenable = shell\nfiles_root = wide",
        endpoint("main"),
        endpoint("trusted", "enable = lan"),
        *map(endpoint, ["limited", "picky", "paused", "removed"]),
        *(f"[upstream {name}]\ncommand = {FAKE}" for name in ("paused", "removed")),
        *(f"[tool {name}]\ncommand = {printing('old')}" for name in ("lamp", "fan", "door")),
        *(f"[agent {name}]\ntoken = old-token-of-{name}" for name in ("renewed", "barred", "deleted")),
    )
    bridge = home.start()
    checks = {
        "[bridge] enable": lambda: can(cloud, "shell"),
        "[bridge] disable": lambda: can(cloud, "dev"),
        "files_root": lambda: can(cloud, "wide root"),
        "an endpoint's enable": lambda: answer(cloud, "trusted", "fetch_page", {"url": page}),
        "an endpoint's disable": lambda: can(cloud, "web", "limited"),
        "an endpoint's tools": lambda: can(cloud, "calculate", "picky"),
        "an endpoint's enabled": lambda: is_linked(cloud, "paused"),
        "a removed endpoint": lambda: is_linked(cloud, "removed"),
        "an upstream's enabled": lambda: answer(cloud, "main", "paused_pid"),
        "a removed upstream": lambda: answer(cloud, "main", "removed_pid"),
        "a tool's enabled": lambda: answer(cloud, "main", "lamp"),
        "a tool's old command": lambda: "old" in (answer(cloud, "main", "fan") or ""),
        "a removed tool": lambda: answer(cloud, "main", "door"),
        "an agent's old token": lambda: admits(bridge, "old-token-of-renewed"),
        "an agent's removed token": lambda: admits(bridge, "old-token-of-barred"),
        "a removed agent": lambda: admits(bridge, "old-token-of-deleted"),
        "the panel's old token": lambda: bridge.http("/api/endpoints").status == 200,
    }
    wait_for(lambda: all(check() for check in checks.values()), "everything to be allowed at first")

    sections = [
        "[bridge]\nlist_wait = 20\ndisable = dev\nfiles_root = narrow",
        endpoint("main"),
        endpoint("trusted"),
        endpoint("limited", "disable = web"),
        endpoint("picky", "tools = *, -calculate"),
        endpoint("paused", "enabled = no"),
        f"[upstream paused]\ncommand = {FAKE}\nenabled = no",
        f"[tool lamp]\ncommand = {printing('old')}\nenabled = no",
        f"[tool fan]\ncommand = {printing('new')}",
        "[agent renewed]\ntoken = new-token-of-renewed",
        "[agent barred]",
        f"{PANEL}\ntoken = new-token-of-the-panel",
    ]
    home.write("bridge.ini", MISTAKES[mistake](sections))
    wait_all_gone(checks)
    wait_for(lambda: not bridge.descendants(), "the upstreams to end")
    assert can(cloud, "calculate")
    assert answer(cloud, "main", "read_file", {"path": "public.txt"})
    assert home.status()["problems"]


def test_a_worker_is_no_longer_woken_for_a_user_taken_out_of_a_faulty_section(home, cloud):
    worker = script(home, "worker.py", "import sys\nopen('ran', 'a').write(sys.stdin.read())")
    home.configure(f"[agent codex]\nworker = {worker}\naccept_from = boss", "[agent boss]")
    bridge = home.start()
    (boss,) = agents(home, "boss")
    assert outcome(boss, give(boss, "codex", "first"))["status"] == "completed"

    edit(home, "accept_from = boss", "accept_from = admin\ncolour = red")
    wait_for(lambda: problems(bridge), "the mistake to be seen")
    boss.call("create_task", {"to": "codex", "message": "second"})
    stays(lambda: "second" not in (home.path / "ran").read_text(), 1.5, "the worker's rest")


@pytest.mark.netns
@pytest.mark.parametrize("now", ["colour = red", "allow = 192.168.2."], ids=["beside a typo", "itself faulty"])
def test_a_network_taken_out_of_a_faulty_panel_section_is_refused(home, now):
    """The address is put on the loopback interface of this test's own namespace."""
    subprocess.run([need("ip"), "address", "add", "192.168.1.7", "dev", "lo"], check=True)
    home.configure(f"[panel]\nlisten = 0.0.0.0:37246\ntoken = {PANEL_TOKEN}\nallow = 192.168.1.0/24")
    home.start()

    def status(address):
        return fetch(f"http://{address}:37246/api/endpoints?token={PANEL_TOKEN}").status

    assert status("192.168.1.7") == 200
    edit(home, "allow = 192.168.1.0/24", now)
    wait_for(lambda: status("192.168.1.7") == 403, "the network to be refused", SOON)
    assert status("127.0.0.1") == 200


@pytest.mark.parametrize(
    "now",
    [b"", b'CODEX="new-token-of-codex\n', "# 令牌\nCODEX=new-token-of-codex\n".encode("gbk")],
    ids=["deleted", "open quote", "gbk"],
)
def test_a_token_that_has_left_dotenv_is_refused(home, now):
    home.write(".env", "CODEX=old-token-of-codex\n")
    home.configure("[agent codex]\ntoken = ${CODEX}")
    bridge = home.start()
    assert admits(bridge, "old-token-of-codex")
    home.write(".env", now)
    wait_for(lambda: not admits(bridge, "old-token-of-codex"), "the token to be refused", SOON)


def test_an_unreadable_dotenv_keeps_no_permission_alive(connect, home, cloud):
    home.write(".env", "CODEX=old-token-of-codex\n")
    connect("[bridge]\nenable = shell", "[agent codex]\ntoken = ${CODEX}")
    checks = {"shell": lambda: can(cloud, "shell"), "the token": lambda: admits(home.bridge, "old-token-of-codex")}
    assert all(check() for check in checks.values())
    (home.path / ".env").unlink()
    (home.path / ".env").mkdir()  # Unlike a mode, this stops root too.
    edit(home, "enable = shell", "")
    wait_all_gone(checks)
    assert can(cloud, "calculate")
    assert ".env" in str(problems(home.bridge))


def test_an_agent_on_stdio_loses_a_permission_despite_a_typo(home):
    home.configure("[agent codex]\ntools = *\nenable = shell")
    (codex,) = agents(home, "codex")
    assert "run_command" in codex.tools()
    edit(home, "enable = shell", "colour = red")
    wait_for(lambda: "run_command" not in codex.tools(), "the tool to go", SOON)
    with pytest.raises(RpcError):
        codex.call(*TRIALS["shell"])


# ---- Commands and the API


@pytest.mark.parametrize("mistake", ["unknown key", "bad value", "unknown section"])
def test_commands_and_the_api_work_despite_a_mistake_and_are_in_force_when_they_answer(home, cloud, mistake):
    sections = [
        "[bridge]\nlist_wait = 20\nenable = shell",
        *(f"[endpoint {name}]\nurl = {cloud.url(name)}" for name in ("main", "attic", "cellar")),
        f"[upstream fake]\ncommand = {FAKE}",
        f"{PANEL}\ntoken = {PANEL_TOKEN}",
    ]
    home.configure(*sections)
    bridge = home.start()
    assert cloud.wait_link("attic") and cloud.wait_link("cellar")
    assert can(cloud, "shell") and answer(cloud, "main", "fake_pid")
    home.write("bridge.ini", MISTAKES[mistake](sections))

    def names(route):
        return [entry["name"] for entry in bridge.http(route).json()]

    home.cli("remove", "attic")
    assert "attic" not in names("/api/endpoints")
    home.cli("disable", "shell")
    assert not can(cloud, "shell")
    home.cli("disable", "web", "--endpoint", "main")
    assert not can(cloud, "web")
    assert bridge.http("/api/switch", {"endpoint": "main", "tool": "calculate", "on": False}).status == 200
    assert not can(cloud, "calculate")
    assert bridge.http("/api/upstreams/fake", method="DELETE").status == 200
    assert answer(cloud, "main", "fake_pid") is None
    assert bridge.http("/api/endpoints/cellar", method="DELETE").status == 200
    assert names("/api/endpoints") == ["main"]
    wait_for(lambda: not is_linked(cloud, "attic") and not is_linked(cloud, "cellar"), "their links to close")
    assert can(cloud, "files")


@pytest.mark.parametrize(
    "now",
    [
        "enable = shell\nremember the milk",
        "enable = shell\nenable = shell",
        "enable = shell\n# 配置",
        "enable = shell, lna",
    ],
    ids=["stray line", "repeated key", "gbk", "faulty list"],
)
def test_a_command_that_says_off_has_switched_it_off(connect, home, cloud, now):
    connect("[bridge]\nenable = shell")
    home.write("bridge.ini", spoilt := home.config.read_text().replace("enable = shell", now).encode("gbk"))
    if home.cli("disable", "shell", ok=None).code:
        assert home.config.read_bytes() == spoilt
    else:
        assert not can(cloud, "shell")
        assert "shell" not in home.config.read_text("gbk"), "it would be back once the mistake is mended"


def test_an_edit_to_a_faulty_section_keeps_what_that_section_had_taken_away(connect, home, cloud):
    connect("disable = files\ntools = *, -calculate")
    edit(home, "disable = files", "disable = files\ncolour = red")
    home.cli("disable", "web", "--endpoint", "main")
    assert home.bridge.http("/api/switch", {"endpoint": "main", "tool": "uuid_gen", "on": False}).status == 200
    edit(home, "colour = red\n", "")
    wait_for(lambda: not problems(home.bridge), "the mended file to be taken")
    assert [trial for trial in ("files", "calculate", "web", "dev") if can(cloud, trial)] == []


# ---- A typo in a running endpoint


def test_a_typo_costs_a_running_endpoint_neither_its_socket_nor_a_tool(home, cloud):
    typos = {
        "unknown key": "[endpoint {name}]\nurl = {url}\ncolour = red",
        "bad value": "[endpoint {name}]\nurl = {url}\ncall_deadline = soon",
        "stray line": "[endpoint {name}]\nurl = {url}\nremember the milk",
        "repeated key": "[endpoint {name}]\nurl = {url}\ncall_deadline = 9\ncall_deadline = 8",
        "enable for enabled": "[endpoint {name}]\nurl = {url}\nenable = yes",
        "spoiled url": "[endpoint {name}]\nurl = x{url}",
        "misspelt url": "[endpoint {name}]\nulr = {url}",
        "misspelt header": "[endpiont {name}]\nurl = {url}",
    }

    def sections(form=None):
        return [(form or typo).format(name=name, url=cloud.url(name)) for name, typo in typos.items()]

    home.configure(*sections("[endpoint {name}]\nurl = {url}"))
    bridge = home.start()
    wait_for(lambda: bridge.http("/api/status").json()["connected"] == len(typos), "every link")
    links = {name: cloud.wait_link(name) for name in typos}
    tools = {name: set(link.tools()) for name, link in links.items()}

    home.configure(*sections())
    wait_for(lambda: problems(bridge), "the mistakes to be seen")
    stays(lambda: all(link.live for link in links.values()), 1.5, "every socket")
    assert {name: set(link.tools()) for name, link in links.items()} == tools
    assert all("42" in link.ok(*TRIALS["calculate"]) for link in links.values())


def test_an_endpoint_kept_through_a_typo_still_follows_the_file(home, cloud):
    names = ["url", "header", "removed"]
    home.configure("[bridge]\nenable = shell", *(f"[endpoint {name}]\nurl = {cloud.url(name)}" for name in names))
    home.start()
    assert all(can(cloud, "shell", name) for name in names)
    home.configure(
        f"[endpoint url]\nurl = x{cloud.url('url')}\ndisable = web",
        f"[endpiont header]\nurl = {cloud.url('header')}\ndisable = web",
    )
    checks = {
        f"{trial} after a typo in the {name}": lambda trial=trial, name=name: can(cloud, trial, name)
        for trial in ("shell", "web")
        for name in ("url", "header")
    }
    wait_all_gone(checks | {"the removed endpoint": lambda: is_linked(cloud, "removed")})
    assert can(cloud, "calculate", "url") and can(cloud, "calculate", "header")


# ---- A section that is lost

# What stands above, and the section whose header is then spoilt.
NEIGHBOURS = {
    "under an endpoint": ("", "[endpoint study]\nurl = {url}\nenable = shell"),
    "with the grant first": ("", "[endpoint study]\nenable = shell\nurl = {url}"),
    "under the bridge": ("[bridge]", "[endpoint study]\nurl = {url}\nenable = shell"),
    "an agent": ("", "[agent codex]\ntoken = the-token-of-codex\nenable = shell"),
}


@pytest.mark.parametrize("start", ["", "#["], ids=["no bracket", "commented out"])
@pytest.mark.parametrize("case", NEIGHBOURS)
def test_a_section_that_loses_its_header_gives_nothing_to_the_one_above(connect, home, cloud, case, start):
    above, section = NEIGHBOURS[case]
    section = section.format(url=cloud.url("study"))
    connect(above, section)
    assert not can(cloud, "shell")
    edit(home, section, start + section[1:])
    wait_for(lambda: problems(home.bridge), "the mistake to be seen")
    assert not can(cloud, "shell")


def test_deleting_the_only_endpoint_drops_its_link_though_its_variable_remains(home, cloud):
    home.write(".env", f"XIAOZHI_URL={cloud.url()}\n")
    home.configure("[endpoint kids]\nurl = ${XIAOZHI_URL}\ntools = calculate")
    bridge = home.start()
    assert can(cloud, "calculate")
    home.configure("")
    wait_for(lambda: not is_linked(cloud, "main"), "the link to close", SOON)
    home.cli("disable", "web")  # One more reload, which must not bring it back.
    assert bridge.http("/api/endpoints").json() == []


def test_a_variable_that_an_unknown_section_names_implies_no_endpoint(home, cloud):
    home.write(".env", f"XIAOZHI_URL={cloud.url()}\n")
    home.configure("[speaker kids]\nurl = ${XIAOZHI_URL}\ntools = calculate")
    bridge = home.start()
    assert problems(bridge)
    assert bridge.http("/api/endpoints").json() == []
    assert not cloud.attempts


# ---- A mistake in the permission itself

# What an endpoint's section had, what it has now, and what must then be refused.
FAULTY = {
    "misspelt group": ("", "disable = web, fils", ["web"]),
    "misspelt disable": ("", "disabel = web", ["web"]),
    "no equals sign": ("", "disable web", ["web"]),
    "trailing comment": ("", "disable = web # for the children", ["web"]),
    "unset variable": ("", "disable = web, ${NOWHERE}", ["web"]),
    "disable twice": ("", "disable = web\ndisable = files", ["web", "files"]),
    "comment after tools": ("", "tools = *, -files  # no files", ["files"]),
    "comment after a short list": ("", "tools = calculate ; no files", ["files"]),
    "misspelt tools": ("", "tols = *, -calculate", ["calculate"]),
    "tools twice": ("", "tools = *, -calculate\ntools = *, -dev", ["calculate", "dev"]),
    "misspelt grant": ("enable = shell", "enable = shel", ["shell"]),
    "misspelt enable": ("enable = shell", "enabel = shell", ["shell"]),
}


def test_a_faulty_permission_of_an_endpoint_fails_closed_and_touches_no_other_endpoint(home, cloud):
    def configure(stage):
        sections = (f"[endpoint {case}]\nurl = {cloud.url(case)}\n{keys[stage]}" for case, keys in FAULTY.items())
        home.configure(*sections, f"[endpoint main]\nurl = {cloud.url()}\nenable = shell")

    checks = {
        f"{trial} after {case}": lambda trial=trial, case=case: can(cloud, trial, case)
        for case, (_, _, refused) in FAULTY.items()
        for trial in refused
    }
    configure(0)
    home.start(wait=False)
    cloud.wait_link()
    assert all(check() for check in checks.values())
    configure(1)
    wait_all_gone(checks)
    assert all(can(cloud, trial) for trial in ("web", "files", "calculate", "dev", "shell"))


# The same for the whole bridge. What is added at the end of a file lands in its last section, here [panel].
FAULTY_FOR_ALL = {
    "misspelt group": ("", "[bridge]\ndisable = web, fils", "web"),
    "misspelt disable": ("", "[bridge]\ndisabel = web", "web"),
    "misspelt header": ("", "[brdige]\ndisable = web", "web"),
    "open header": ("", "[bridge\ndisable = web", "web"),
    "wrong section": ("", "disable = web", "web"),
    "an endpoint's key": ("", "[bridge]\ntools = *, -files", "files"),
    "misspelt grant": ("[bridge]\nenable = shell", "[bridge]\nenable = shel", "shell"),
    "unset root": ("[bridge]\nfiles_root = wide", "[bridge]\nfiles_root = ${NOWHERE}", "wide root"),
    "misspelt root": ("[bridge]\nfiles_root = wide", "[bridge]\nfile_root = narrow", "wide root"),
}


@pytest.mark.parametrize("case", FAULTY_FOR_ALL)
def test_a_faulty_permission_of_the_bridge_fails_closed_now_and_after_a_restart(connect, home, cloud, case):
    before, now, refused = FAULTY_FOR_ALL[case]
    panel, (tool, arguments) = f"{PANEL}\ntoken = {PANEL_TOKEN}", TRIALS[refused]
    home.write("wide/private.txt", "private")
    connect(services(), panel, before)
    assert can(cloud, refused)
    home.configure(f"[endpoint main]\nurl = {cloud.url()}", services(), panel, now)
    wait_all_gone({refused: lambda: can(cloud, refused)})
    home.bridge.stop()
    home.cli("call", tool, *(f"{name}={value}" for name, value in arguments.items()), "--as", "main", ok=False)


@pytest.mark.parametrize("case", ["misspelt group", "misspelt disable", "misspelt header", "wrong section"])
def test_a_faulty_permission_fails_closed_from_the_start(home, case):
    home.configure(f"{PANEL}\ntoken = {PANEL_TOKEN}", FAULTY_FOR_ALL[case][1])
    assert "42" in home.cli("call", "calculate", "expression=6*7").out
    home.cli("call", "search_status", ok=False)


@pytest.mark.parametrize("text", ["[brdige]\nenable = shell", "[bridge]\nenabel = shell", "[bridge]\nenable = shel"])
def test_a_misspelt_grant_is_not_guessed_at(home, text):
    home.configure(text)
    home.cli("call", "run_command", "command=true", ok=False)


def test_tools_under_bridge_closes_only_the_endpoints_with_no_list_of_their_own(home, cloud):
    home.configure(
        "[bridge]\ntools = *, -files", endpoint(cloud, "plain"), endpoint(cloud, "picky", "tools = calculate")
    )
    home.cli("call", "list_directory", "--as", "plain", ok=False)
    assert "42" in home.cli("call", "calculate", "expression=6*7", "--as", "picky").out
    assert "under an [endpoint]" in home.cli("list", ok=False).err


@pytest.mark.parametrize(
    "line",
    [
        "enabled = nope",
        "enabeld = no",
        "enabled = no\nenabled = yes",
        "enable = no",
        "disable = yes",
        "disabled = yes",
    ],
)
def test_a_faulty_enabled_is_off(home, cloud, line):
    sections = [
        f"[endpoint attic]\nurl = {cloud.url('attic')}",
        f"[upstream fake]\ncommand = {FAKE}",
        f"[tool lamp]\ncommand = {printing('lit')}",
    ]
    others = ["[bridge]\nlist_wait = 20", f"[endpoint main]\nurl = {cloud.url()}"]
    home.configure(*others, *sections)
    home.start(wait=False)
    checks = {
        "endpoint": lambda: is_linked(cloud, "attic"),
        "upstream": lambda: answer(cloud, "main", "fake_pid"),
        "tool": lambda: answer(cloud, "main", "lamp"),
    }
    wait_for(lambda: all(check() for check in checks.values()), "everything to be on at first")
    home.configure(*others, *(f"{section}\n{line}" for section in sections))
    wait_all_gone(checks)
    stays(lambda: not is_linked(cloud, "attic"), 0.5, "the endpoint's absence")


# ---- A reload that fails


@pytest.mark.parametrize("verb", ["run", "mcp"])
def test_a_reload_that_fails_for_want_of_descriptors_is_made_when_it_can_be(connect, home, cloud, verb):
    config = "[bridge]\nenable = shell\n[agent codex]\ntools = *"
    if verb == "run":
        client, pid = connect(config), home.bridge.pid
    else:
        home.configure(config)
        (client,) = agents(home, "codex")
        pid = client.process.pid

    def has_shell():
        return can(cloud, "shell") if verb == "run" else "run_command" in client.tools()

    assert has_shell()
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    edit(home, "enable = shell", "")
    stays(lambda: client.closed or client.ping(), 2.5, "the bridge")  # The time in which a change is taken.
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    wait_for(lambda: not has_shell(), "the change to be taken", 2 * SOON, interval=0.1)
