"""`service`, and the unit in the repository. Each printed command line is really run."""

import getpass
import os
import plistlib
import re
import shlex
import sys

import pytest

from support import ROOT, need
from support.post import give, heard, start_speakers

AWKWARD = "Li's 小智 100% $HOME & <co>"

# Stands in for /etc/rc.common and procd: it keeps the parameters, then runs the command.
PROCD = """
procd_open_instance() { :; }
procd_close_instance() { :; }
procd_set_param() {
    name=$1; shift
    printf '%s %s\n' "$name" "$*"
    [ "$name" != command ] || printf '%s\n' "$@" > command
}
. "$1"
start_service
echo "START=$START USE_PROCD=$USE_PROCD"
"""


@pytest.fixture
def home(make_home, cloud):
    """The interpreter, the script and the home folder each have a path that needs quoting."""
    home = make_home()
    python = home.cwd / "my python/python3"
    python.parent.mkdir()
    python.symlink_to(os.path.realpath(home.command[0]))
    home.path = home.path.rename(home.path.with_name(AWKWARD))
    home.script, home.config = home.path / home.script.name, home.path / home.config.name
    home.command = [python, home.script]
    home.configure(f"[endpoint main]\nurl = {cloud.url()}")
    return home


def assert_runs_the_bridge(home, cloud, words):
    assert words == [*map(str, home.command), "--home", str(home.path), "run"]
    service = home.spawn(words, env={"LANG": None})
    assert "42" in cloud.wait_link().ok("calculate", {"expression": "6*7"})
    assert home.status()["pid"] == service.pid  # It stays in the foreground.
    assert service.stop() == 0


def settings_of(unit):
    return dict(re.findall(r"(?m)^(\w+)=(.*)", unit))


def assert_verifies(home, unit):
    file = home.cwd / "xiaozhi-bridge.service"
    file.write_text(unit)
    verdict = home.run([need("systemd-analyze"), "verify", file])
    assert verdict.code == 0 and file.name not in verdict.text, verdict.text


def test_the_systemd_unit_verifies_and_runs(home, cloud):
    unit = home.cli("service", "systemd").out
    assert_verifies(home, unit)
    settings = settings_of(unit)
    assert (settings["User"], settings["Restart"]) == (getpass.getuser(), "always")
    assert settings["StartLimitIntervalSec"] == "0"
    assert shlex.split(settings["Environment"]) == ["PATH=" + home.environment()["PATH"]]
    assert not re.search("[%$]", re.sub(r"%%|\$\$", "", settings["ExecStart"]))  # systemd would expand it.
    assert_runs_the_bridge(home, cloud, shlex.split(re.sub(r"([%$])\1", r"\1", settings["ExecStart"])))


def test_under_sudo_the_unit_is_for_the_user_who_asked(home):
    assert settings_of(home.cli("service", "systemd", env={"SUDO_USER": "pi"}).out)["User"] == "pi"


def test_the_shipped_unit_verifies_and_runs_as_a_normal_user(make_home, cloud):
    home, unit = make_home(), (ROOT / "xiaozhi-bridge.service").read_text()
    assert_verifies(home, unit)
    settings = settings_of(unit)
    assert (settings["User"], settings["Restart"], settings["StartLimitIntervalSec"]) == ("xiaozhi", "always", "0")
    home.configure(f"[endpoint main]\nurl = {cloud.url()}")
    words = shlex.split(settings["ExecStart"].replace("/opt/xiaozhi-bridge", str(home.path)))
    home.spawn(words, env={"PATH": os.path.dirname(sys.executable)})
    assert "calculate" in cloud.wait_link().listed


def test_the_procd_script_is_valid_shell_and_runs(home, cloud):
    script = home.write("init", home.cli("service", "procd").out)
    assert script.read_text().startswith("#!/bin/sh /etc/rc.common\n")
    assert home.run(["sh", "-n", script]).code == 0
    parameters = home.run(["sh", "-ec", PROCD, "rc.common", script]).out.splitlines()
    assert {"respawn 3600 5 0", "stdout 1", "stderr 1", f"env HOME={home.cwd}", "START=99 USE_PROCD=1"} <= {*parameters}
    assert_runs_the_bridge(home, cloud, (home.cwd / "command").read_text().splitlines())


def test_the_launchd_plist_parses_and_runs(home, cloud):
    plist = plistlib.loads(home.cli("service", "launchd").out.encode())
    assert (plist["Label"], plist["RunAtLoad"], plist["KeepAlive"]) == ("xiaozhi-bridge", True, True)
    assert plist["EnvironmentVariables"]["PATH"] == home.environment()["PATH"]
    assert_runs_the_bridge(home, cloud, plist["ProgramArguments"])


def test_the_windows_task_quotes_its_command_and_has_no_time_limit(home, cloud):
    task = home.cli("service", "windows").out
    assert "-ExecutionTimeLimit (New-TimeSpan)" in task
    assert_runs_the_bridge(home, cloud, command_in(home, "windows", task))


def test_linux_gets_systemd_by_default(home):
    assert home.cli("service").out == home.cli("service", "systemd").out


def test_an_unknown_kind_is_told_the_kinds(home):
    assert "systemd, procd, launchd, windows" in home.cli("service", "upstart", ok=False).err


# The unit of `work`

TOKEN = "codex-token-for-the-tests"


@pytest.fixture
def bridge(make_home, home, cloud):
    """A bridge elsewhere: its speaker, and its /mcp. `home` is the laptop, and has the token."""
    router = make_home()
    (hall,) = start_speakers(router, cloud, "hall", config=f"[agent codex]\ntoken = {TOKEN}\naccept_from = hall")
    home.write(".env", f"XIAOZHI_AGENT_TOKEN={TOKEN}\n")
    return hall, router.bridge.panel.partition("?")[0].rstrip("/") + "/mcp"


def command_in(home, kind, unit):
    """The words that a unit runs, once it is seen to be valid."""
    if kind == "systemd":
        assert_verifies(home, unit)
        return shlex.split(re.sub(r"([%$])\1", r"\1", settings_of(unit)["ExecStart"]))
    if kind == "procd":
        script = home.write("init", unit)
        assert home.run(["sh", "-n", script]).code == home.run(["sh", "-ec", PROCD, "rc.common", script]).code == 0
        return (home.cwd / "command").read_text().splitlines()
    if kind == "launchd":
        return plistlib.loads(unit.encode())["ProgramArguments"]
    quoted = re.search(r"(?m)-Execute '((?:[^']|'')*)' -Argument '((?:[^']|'')*)'$", unit).groups()
    program, arguments = (text.replace("''", "'") for text in quoted)
    return [program, *shlex.split(arguments)]


def result_under(home, hall, words):
    """Run the words from the root folder, as a service manager does, and give them a task."""
    service = home.spawn(["env", "-C", "/", *words], env={"LANG": None})
    assert "runs" in service.wait_output(r".+\n")[0]
    give(hall, "codex", "anything")
    ((_, result),) = heard(hall, wait_seconds=15)
    assert service.stop() == 0
    return result


@pytest.mark.parametrize("kind", ["systemd", "procd", "launchd", "windows"])
def test_a_workers_unit_is_valid_runs_and_holds_no_token(home, bridge, kind):
    (hall, url), project = bridge, home.cwd / AWKWARD
    project.mkdir()
    options = "--worker", """sh -c 'echo "$0" in "$PWD"' --100%""", "--cwd", AWKWARD
    unit = home.cli("service", kind, "work", url, *options, env={"XIAOZHI_AGENT_TOKEN": TOKEN}).out
    assert TOKEN not in unit and "XIAOZHI_AGENT_TOKEN" in unit
    assert "xiaozhi-work" in unit and "xiaozhi-bridge" not in unit  # It can be installed beside the bridge's.
    assert result_under(home, hall, command_in(home, kind, unit)) == f"completed: --100% in {project}"


def test_a_workers_unit_finds_a_program_that_was_given_by_a_relative_path(home, bridge):
    (hall, url), program = bridge, home.cwd / "my agent.sh"
    program.write_text('#!/bin/sh\necho "$1" in "$PWD"\n')
    program.chmod(0o700)
    unit = home.cli("service", "launchd", "work", url, "--worker", "'./my agent.sh' 'a b'").out
    assert result_under(home, hall, command_in(home, "launchd", unit)) == f"completed: a b in {home.cwd}"


def test_a_workers_unit_keeps_to_the_folder_in_the_homes_own_section(home, bridge):
    (hall, url), project = bridge, home.path / "project"
    project.mkdir()
    home.configure("[agent codex]\nworker = pwd\ncwd = project")
    unit = home.cli("service", "launchd", "work", url).out
    assert result_under(home, hall, command_in(home, "launchd", unit)) == f"completed: {project}"


def test_a_token_in_the_url_stays_out_of_a_workers_unit(home):
    assert TOKEN not in home.cli("service", "work", f"http://127.0.0.1:9/mcp?token={TOKEN}", ok=None).text


def test_a_workers_unit_needs_one_url_and_is_systemds_on_linux(home):
    url = "http://127.0.0.1:9/mcp"  # Never dialled.
    assert home.cli("service", "work", url).out == home.cli("service", "systemd", "work", url).out
    for words in (["work"], ["--worker", "codex"], ["work", url, url + "2"], ["work", "127.0.0.1:9"]):
        assert "service work URL" in home.cli("service", *words, ok=False).err
