"""No child outlives the bridge, and no stranger is ever signalled."""

import json
import signal

import psutil
import pytest

from support import Command, alive, fake_server, need, stays, wait_for

PATIENT = "[bridge]\nlist_wait = 20"


def family(*switches):
    """A shell, the server, and two sleepers, one of which leaves the process group."""
    script = f'sleep 600 & {need("setsid")} sleep 600 & "$@"; true'
    return f"[upstream fake]\ncommand = {Command('sh', '-c', script, 'sh', *fake_server(*switches))}"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, "stop"])
def test_stopping_ends_the_whole_tree_even_of_a_stubborn_child(connect, home, how):
    link = connect(PATIENT, family("--stubborn"))
    link.ok("fake_grandchild")
    link.begin_call("fake_sleep", {"seconds": 600})
    assert len(home.bridge.descendants()) == 5
    home.cli("stop") if how == "stop" else home.bridge.stop(how)
    assert home.bridge.wait() == 0
    wait_for(lambda: home.processes() == [], "every process to end", timeout=5)
    assert link.close_code == 1000


def test_stopping_ends_a_child_that_is_still_starting(home):
    home.configure(family("--stubborn", "--delay", 600))
    bridge = home.start()
    wait_for(lambda: len(bridge.descendants()) == 4, "the children")
    assert bridge.stop() == 0
    wait_for(lambda: home.processes() == [], "every process to end", timeout=5)


def test_twenty_restarts_leave_no_process_memory_or_descriptor_behind(connect, home):
    link = connect(PATIENT, "stable_after = 0", family())
    bridge = psutil.Process(home.bridge.pid)

    def crash(times):
        for _ in range(times):
            link.ok("fake_grandchild")
            link.fails("fake_crash")
        link.ok("fake_echo")
        wait_for(lambda: len(home.processes()) == 5, "only the bridge and one family to be left")
        return bridge.memory_info().rss, bridge.num_fds()

    memory, descriptors = crash(3)
    later_memory, later_descriptors = crash(20)
    assert later_memory < memory + (4 << 20)
    assert later_descriptors <= descriptors + 2


def test_the_start_after_a_kill_ends_the_orphans_and_no_one_else(connect, home, make_home):
    neighbour = make_home()
    neighbour.configure(family("--stubborn"))
    neighbour.start().wait_state("fake", "ready")
    connect(PATIENT, family("--stubborn")).ok("fake_grandchild")
    orphans = home.bridge.descendants()
    home.bridge.kill()
    assert all(map(alive, orphans))

    # As after a reboot, when the recorded pid belongs to someone else. It even runs the same command.
    stranger = home.spawn(fake_server("--delay", 600))
    record = json.loads((home.path / "data/run.json").read_text())
    home.write("data/run.json", json.dumps(record | {"pid": stranger.pid}))
    strangers = [stranger.pid, *neighbour.bridge.descendants()]
    assert "not running" in home.cli("stop", ok=False).err

    home.start()
    wait_for(lambda: not any(map(alive, orphans)), "the orphans to end")
    stays(lambda: all(map(alive, strangers)), 0.5)


def test_an_orphan_with_a_cleaned_environment_ends_with_its_group(connect, home):
    script = 'env -i HOME="$HOME" sleep 600 & sleep 600 & exec "$@"'
    link = connect(PATIENT, f"[upstream fake]\ncommand = {Command('sh', '-c', script, 'sh', *fake_server())}")
    leader, orphans = int(link.ok("fake_pid")), home.bridge.descendants()
    home.bridge.kill()
    wait_for(lambda: not alive(leader), "the server to see the end of its input")
    home.start()
    wait_for(lambda: not any(map(alive, orphans)), "the orphans to end")


def test_a_refused_second_run_and_other_verbs_leave_the_children_alone(connect, home):
    link = connect(PATIENT, family())
    children = home.bridge.descendants()
    assert "already running" in home.cli("run", ok=False).err
    home.cli("tools")
    assert home.bridge.descendants() == children
    assert int(link.ok("fake_pid")) in children


def test_verbs_that_start_upstreams_themselves_leave_nothing_behind(home):
    home.configure(family("--stubborn"))
    assert home.cli("call", "fake_grandchild").out.strip().isdigit()
    wait_for(lambda: home.processes() == [], "every process to end", timeout=5)
