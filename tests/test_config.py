"""bridge.ini, .env and the home folder: how they are read, and how a running bridge follows them."""

import json
import stat

import pytest

from support import fake_server, stays, wait_for

URL = "ws://127.0.0.1:9/mcp/?token=a-token"  # Never dialled.
FAKE = f"[upstream fake]\ncommand = {fake_server()}"
PATIENT = "[bridge]\nlist_wait = 20"


def names(outcome):
    return [line.split()[0] for line in outcome.out.splitlines()[1:]]


def replace_in_config(home, old, new):
    home.configure(home.config.read_text().replace(old, new))


def test_the_home_is_the_option_then_the_variable_then_the_scripts_folder(home, tmp_path):
    (home.cwd / "bridge.ini").write_text(f"[endpoint decoy]\nurl = {URL}")
    variable = {"XIAOZHI_BRIDGE_HOME": tmp_path / "by variable"}
    home.cli("add", "beside", URL)
    home.cli("add", "variable", URL, env=variable)
    home.cli("--home", tmp_path / "by option", "add", "option", URL, env=variable)
    assert names(home.cli("list")) == ["beside"]
    assert names(home.cli("list", env=variable)) == ["variable"]
    assert names(home.cli("list", "--home", tmp_path / "by option")) == ["option"]


def test_run_keeps_its_files_private_and_writes_nothing_while_idle(home, cloud):
    home.configure(f"[endpoint main]\nurl = {cloud.url()}", "[bridge]\nping_interval = 0.1", "[panel]\nlisten = 0")
    home.config.chmod(0o644)
    home.start().wait_state("main", "ready")
    wait_for(lambda: "connected to" in home.log, "the log")
    modes = {name: stat.S_IMODE((home.path / name).stat().st_mode) for name in ("bridge.ini", ".env", "data")}
    assert modes == {"bridge.ini": 0o600, ".env": 0o600, "data": 0o700}

    def stamps():
        return {path: path.stat().st_mtime_ns for path in home.path.rglob("*")}

    before = stamps()
    stays(lambda: stamps() == before, 2.5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_notepad_load(home, encoding):
    home.write("bridge.ini", "[endpoint 客厅]\r\nurl = ${LINK}\r\n".encode(encoding))
    home.write(".env", f"LINK={URL}\r\n".encode(encoding))
    assert names(home.cli("list")) == ["客厅"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[bridge]\ncity = x\nthis is no setting\n", "bridge.ini line 3: expected"),
        (b"[bridge]\n[endpoint a\nurl = x\n", "bridge.ini line 2: expected"),
        (b"[bridge]\ncity = a\ncity = b\n", "bridge.ini line 3: city repeats line 2"),
        ("[bridge]\ncity = 杭州\n".encode("gbk"), "bridge.ini line 2: not UTF-8"),
    ],
    ids=["stray line", "open header", "repeated key", "gbk"],
)
def test_a_broken_file_is_reported_with_its_line_and_left_intact(home, content, message):
    home.write("bridge.ini", content)
    for args in (["add", "main", URL], ["run"]):
        assert message in home.cli(*args, ok=False).err
    assert home.config.read_bytes() == content


def test_each_mistake_gets_its_line_and_stops_only_its_own_section(home):
    home.configure(f"""
        [bridge]
        retry_max = soon
        [endpoint typo]
        ulr = {URL}1
        [endpoint unset]
        url = ${{NOWHERE}}
        [upstraem x]
        [endpoint good]
        url = {URL}
    """)
    outcome = home.cli("list", ok=False)
    assert names(outcome) == ["good"]
    assert outcome.err.splitlines() == [
        "bridge.ini line 2 [bridge]: retry_max: must be a number from 0.01 to 86400.",
        "bridge.ini line 4 [endpoint typo]: ulr: unknown key. Did you mean url?",
        "bridge.ini line 6 [endpoint unset]: url: NOWHERE is not set. Put NOWHERE=... in .env.",
        "bridge.ini line 7 [upstraem x]: unknown section. Did you mean upstream x?",
    ]


def test_values_arrive_as_written_and_the_environment_beats_dotenv(home):
    home.write(".env", '# comment\nexport ONE="a b" # comment\nTWO=from-file\n')
    home.configure(
        rf"""{FAKE} --tool C:\new\tools\a.exe --tool "D:\My Files\b" --tool ${{ONE}}""",
        "env.PLAIN = 100% #1; $HOME %(x)s\nenv.BOTH = ${TWO}",
    )
    seen = json.loads(home.cli("call", "fake_env", env={"TWO": "from-env"}).out)
    assert seen["argv"][1::2] == [r"C:\new\tools\a.exe", r"D:\My Files\b", "a b"]
    assert (seen["env"]["PLAIN"], seen["env"]["BOTH"]) == ("100% #1; $HOME %(x)s", "from-env")


def test_variables_supply_the_endpoints_when_no_section_does(home, cloud):
    home.write(".env", f"XIAOZHI_URL_1={cloud.url('one')}\nXIAOZHI_URL_2={cloud.url('two')}\n")
    home.env = {"MCP_ENDPOINT": cloud.url()}
    home.start()
    links = [cloud.wait_link(agent) for agent in ("main", "one", "two")]
    home.cli("add", "more", cloud.url("more"))
    cloud.wait_link("more")
    assert names(home.cli("list")) == ["xiaozhi", "xiaozhi-1", "xiaozhi-2", "more"]
    assert not any(cloud.token(link.agent) in home.config.read_text() for link in links)


def test_a_change_touches_only_what_changed(connect, home, cloud):
    other = f"[upstream other]\ncommand = {fake_server()}\nenv.MODE = old"
    link = connect("tools = fake, other", PATIENT, FAKE, other)
    kept, replaced = link.ok("fake_pid"), link.ok("other_pid")

    home.add_config(f"[endpoint second]\nurl = {cloud.url('second')}")
    second = cloud.wait_link("second", timeout=6)
    replace_in_config(home, "MODE = old", "MODE = new")
    wait_for(lambda: link.call("other_pid").text != replaced, "the new child", timeout=10)
    assert link.call("other_env").json()["env"]["MODE"] == "new"
    replace_in_config(home, "[endpoint second]", "[endpoint second]\nenabled = no")
    second.wait_closed(timeout=6)

    assert link.ok("fake_pid") == kept
    assert cloud.links_of("main") == [link]
    assert len(home.bridge.descendants()) == 2


def test_removing_an_upstream_ends_its_child_its_calls_and_its_tools(connect, home, cloud):
    first = connect(PATIENT, FAKE)
    waiting = first.begin_call("fake_sleep", {"seconds": 600})
    replace_in_config(home, FAKE, "")
    assert "It was stopped" in first.end_call(waiting).text
    assert "fake_echo" not in cloud.wait_link(after=first).listed
    assert home.bridge.descendants() == []


def test_a_new_token_in_dotenv_replaces_a_refused_one_at_once(home, cloud):
    cloud.refuse("old")
    home.write(".env", f"LINK={cloud.url('old')}\n")
    home.configure("[endpoint main]\nurl = ${LINK}")
    home.start().wait_state("main", "refused")
    home.write(".env", f"LINK={cloud.url()}\n")
    assert "calculate" in cloud.wait_link(timeout=6).listed


def test_a_broken_edit_is_reported_and_the_last_good_config_stays(connect, home, cloud):
    link = connect(PATIENT, FAKE)
    child, good = link.ok("fake_pid"), home.config.read_text()
    for old, new, problem in [
        ("list_wait = 20", "list_wait", "bridge.ini line 4: expected"),
        ("url = ws:", "url = http:", "bridge.ini line 2 [endpoint main]: url:"),
        ("command =", "comand =", "bridge.ini line 6 [upstream fake]: comand:"),
        ("[endpoint main]", "[endpiont main]", "bridge.ini line 1 [endpiont main]: unknown section"),
    ]:
        home.write("bridge.ini", good.replace(old, new))
        wait_for(lambda problem=problem: problem in home.log, problem)
        assert problem in home.status()["problems"][0]
        assert link.ok("fake_pid") == child
    home.write("bridge.ini", good)
    home.bridge.wait_status(lambda status: status["problems"] == [], "the problems to go")
    assert cloud.links == [link]
