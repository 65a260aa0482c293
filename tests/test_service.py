"""`service`, and the unit in the repository. Each printed command line is really run."""

import getpass
import os
import plistlib
import re
import shlex
import sys

import pytest

from support import ROOT, need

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
    quoted = re.search(r"(?m)-Execute '((?:[^']|'')*)' -Argument '((?:[^']|'')*)'$", task).groups()
    program, arguments = (text.replace("''", "'") for text in quoted)
    assert_runs_the_bridge(home, cloud, [program, *shlex.split(arguments)])


def test_linux_gets_systemd_by_default(home):
    assert home.cli("service").out == home.cli("service", "systemd").out


def test_an_unknown_kind_is_told_the_kinds(home):
    assert "systemd, procd, launchd, windows" in home.cli("service", "upstart", ok=False).err
