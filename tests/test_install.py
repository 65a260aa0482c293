"""The ways to get the bridge onto a host: copy its folder, install a wheel, or install from git."""

import plistlib
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support import ROOT, SCRIPT, fake_server, need
from support.home import PANEL

pytestmark = pytest.mark.slow


def test_a_copied_folder_keeps_everything_on_another_path_and_python(make_home, cloud):
    old, new = make_home(python=[need("python3.14")]), make_home(python=[need("python3.8")])
    old.write(".env", f"BEDROOM_URL={cloud.url('bedroom')}\n")
    old.write("tools/server.py", Path(fake_server()[-1]).read_bytes())
    old.configure(f"[upstream up]\ncommand = {sys.executable} server.py\ncwd = tools")
    old.cli("add", "客厅", cloud.url(), "小智A")
    old.cli("add", "卧室", "${BEDROOM_URL}", "小智B")
    old.start()
    living, bedroom = cloud.wait_link(), cloud.wait_link("bedroom")
    living.ok("send_message", {"to": "小智B", "content": "already read"})
    assert "already read" in bedroom.ok("read_messages")
    living.ok("send_message", {"to": "小智B", "content": "晚饭好了"})
    living.ok("create_task", {"to": "小智B", "message": "关灯"})
    living.ok("remind", {"content": "浇花", "in_seconds": 3600})
    living.ok("add_note", {"content": "买牛奶"})
    living.ok("write_file", {"path": "list.txt", "content": "鸡蛋"})

    # Copied while it runs, as people do, so the lock and the record of the run come along. So do loose modes.
    shutil.copytree(old.path, new.path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    assert new.status() == {"running": False}
    old.cli("stop")
    shutil.rmtree(old.path)

    new.start()
    living, bedroom = cloud.wait_link(after=living), cloud.wait_link("bedroom", after=bedroom)
    unread = bedroom.ok("read_messages")
    assert "晚饭好了" in unread and "already read" not in unread
    assert "关灯" in living.ok("get_task")
    assert "浇花" in living.ok("remind", {"action": "list"})
    assert "买牛奶" in living.ok("list_notes")
    assert "鸡蛋" in living.ok("read_file", {"path": "list.txt"})
    assert living.call("up_env").json()["cwd"] == str(new.path / "tools")
    assert "No fault found" in new.cli("doctor").out
    assert not old.path.exists()


@pytest.fixture
def source(tmp_path):
    """The top level of the checkout, where a build may leave what it likes."""
    folder = tmp_path / "source"
    (folder / "tests").mkdir(parents=True)
    for file in [*ROOT.iterdir(), ROOT / "tests/conftest.py"]:
        if file.is_file() and not file.name.startswith(".") and file.name != "bridge.ini":
            shutil.copyfile(file, folder / file.relative_to(ROOT))
    return folder


def succeed(home, *command, **options):
    outcome = home.run(command, **options)
    assert outcome.code == 0, outcome.text


def assert_installs_and_works(home, cloud, what):
    """Install into a new virtual environment, with the build tools of this one and no index."""
    venv = home.cwd / "venv"
    succeed(home, sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-index"]
    succeed(home, *pip, "--no-build-isolation", what, env={"PYTHONPATH": sysconfig.get_path("purelib")})
    shutil.rmtree(home.path)
    home.command, home.path = [venv / "bin/xiaozhi-bridge"], home.cwd / ".xiaozhi-bridge"

    assert "xiaozhi-bridge run" in home.cli("add", "main", cloud.url()).out
    with (home.path / "bridge.ini").open("a") as config:
        config.write(f"{PANEL}[upstream up]\ncommand = {fake_server()}\n")
    bridge = home.start()
    link = cloud.wait_link()
    assert link.ok("up_echo", {"text": "你好"}) == "你好"
    assert "<html" in bridge.http("/").text
    home.mcp("--as", "codex").ok("send_message", {"to": "main", "content": "installed"})
    assert "installed" in link.ok("read_messages")
    home.cli("stop")

    home.spawn(plistlib.loads(home.cli("service", "launchd").out.encode())["ProgramArguments"])
    assert cloud.wait_link(after=link).ok("up_echo", {"text": "as a service"}) == "as a service"
    assert not [*venv.rglob("bridge.ini"), *venv.rglob("workspace"), *venv.rglob("run.lock")]


def test_a_built_wheel_runs_outside_the_checkout(home, cloud, source):
    succeed(home, sys.executable, "-m", "build", "--no-isolation", source)  # The wheel is built from the sdist.
    (wheel,) = source.glob("dist/xiaozhi_bridge-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if ".dist-info/" not in name] == [SCRIPT.name]
    assert home.cli("--version").out.split()[1] == wheel.name.split("-")[1]
    assert_installs_and_works(home, cloud, wheel)


def test_an_install_from_git_runs_outside_the_checkout(home, cloud, source):
    git = [need("git"), "-C", source, "-c", "user.name=Tests", "-c", "user.email=tests@example.com"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Add the project"]):
        succeed(home, *git, *step)
    assert_installs_and_works(home, cloud, f"git+{source.as_uri()}")
