"""The config, the log and the bridge itself on a full or read-only disk."""

import pytest

from support import fake_server, wait_for
from support.disk import Disk


@pytest.fixture
def disk(home, cloud):
    disk = Disk(home)
    (disk.path / "bridge.ini").write_text(
        f"[bridge]\nlanguage = en\nlist_wait = 20\n[panel]\nlisten = 127.0.0.1:0\n"
        f"[endpoint main]\nurl = {cloud.url()}\n[upstream fake]\ncommand = {fake_server()}\n"
    )
    return disk


@pytest.mark.parametrize(("spoil", "cause"), [(Disk.fill, "No space left"), (Disk.make_read_only, "Read-only")])
def test_an_edit_fails_clearly_and_leaves_the_file_whole(home, cloud, disk, spoil, cause):
    before = (disk.path / "bridge.ini").read_bytes()
    spoil(disk)
    assert cause in home.cli("add", "second", cloud.url("second"), ok=False).err
    assert (disk.path / "bridge.ini").read_bytes() == before
    assert list(disk.path.glob("*.tmp*")) == []
    assert "main" in home.cli("list").out


@pytest.mark.parametrize(("spoil", "cause"), [(Disk.fill, "No space left"), (Disk.make_read_only, "Read-only")])
def test_the_bridge_starts_and_serves_all_the_same(home, cloud, disk, spoil, cause):
    spoil(disk)
    bridge = home.start(wait=False)
    link = cloud.wait_link()
    assert link.ok("fake_echo", {"text": "hi"}) == "hi"
    assert cause in link.fails("add_note", {"content": "cannot be kept"})
    bridge.wait_output("fake_echo ok")
    bridge.wait_output("cannot write the log file")
    assert bridge.stop() == 0
    assert bridge.output.count("cannot write the log file") == 1


def test_a_second_run_is_refused_on_a_read_only_disk(home, cloud, disk):
    disk.make_read_only()
    home.start(wait=False)
    cloud.wait_link()
    second = home.start(wait=False)
    second.wait_output("already running")
    assert second.wait() == 1
    assert len(cloud.attempts) == 1


def test_a_disk_that_fills_up_and_is_freed_is_used_again(home, cloud, disk):
    bridge = home.start()
    link = cloud.wait_link()
    disk.fill()
    for _ in range(150):
        link.ok("fake_echo")
    bridge.wait_output("cannot write the log file")
    assert "No space left" in home.cli("add", "second", cloud.url("second"), ok=False).err
    disk.free()
    link.ok("fake_pid")
    wait_for(lambda: b"fake_pid ok" in (disk.path / "data/bridge.log").read_bytes(), "the log file to resume")
    home.cli("add", "second", cloud.url("second"))
    cloud.wait_link("second")


def test_a_bridge_that_started_on_a_full_disk_takes_commands_once_there_is_room(home, cloud, disk):
    disk.fill()
    bridge = home.start(wait=False)
    cloud.wait_link()
    disk.free()
    wait_for(lambda: home.cli("status", ok=None).code == 0, "status to find the bridge")
    home.cli("stop")
    assert bridge.wait() == 0
