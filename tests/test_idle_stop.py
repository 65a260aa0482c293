"""A stdio upstream that sleeps while no one calls it."""

from support import alive, fake_server, wait_for


def sleepy(*switches):
    return f"[bridge]\nlist_wait = 30\n[upstream up]\ncommand = {fake_server(*switches)}\nidle_stop = 0.5"


def test_an_idle_server_stops_stays_listed_and_wakes_for_calls(home, cloud, connect):
    link = connect(sleepy())
    first = int(link.ok("up_pid"))
    home.bridge.wait_state("up", "sleeping")
    wait_for(lambda: not alive(first), "the server to stop")
    assert link.tools() == link.listed and "up_pid" in link.listed
    assert home.bridge.descendants() == []
    calls = [link.begin_call("up_pid") for _ in range(5)]
    [second] = {int(link.end_call(id).text) for id in calls}
    assert second != first
    assert cloud.links == [link]
    assert home.bridge.wait_state("up", "sleeping")["restarts"] == 0


def test_a_server_is_not_idle_while_a_call_runs(connect):
    assert connect(sleepy()).ok("up_sleep", {"seconds": 1.5}) == "awake"


def test_a_call_made_while_the_server_is_stopping_runs_once(home, connect):
    record = home.path / "record"
    link = connect(sleepy("--stubborn", "--record", record))
    home.bridge.wait_output("idle, so stopped")
    assert link.ok("up_echo", {"text": "once"}) == "once"
    assert record.read_text().count("tools/call") == 1


def test_a_server_that_cannot_wake_says_so_and_recovers(home, connect):
    link = connect(sleepy("--fail-while", home.path / "broken"))
    home.bridge.wait_state("up", "sleeping")
    broken = home.write("broken", "")
    said = link.fails("up_echo")
    assert "did not run" in said and "told not to start" in said
    broken.unlink()
    wait_for(lambda: link.call("up_echo", {"text": "back"}).text == "back", "the server to answer")
