"""A bridge that is left alone, and one that is given no rest."""

import psutil
import pytest

from bench.options import Options
from bench.soak import soak
from support import fake_server, stays, wait_for
from support.programs import bridge_python


def test_an_idle_bridge_writes_nothing(home, cloud, connect):
    cloud.ping_every = 3
    link = connect(f"[bridge]\nping_interval = 0.2\n[upstream up]\ncommand = {fake_server()}")
    link.ok("remind", {"content": "later", "in_seconds": 3600})
    link.ok("up_echo")
    assert home.bridge.http("/api/status").status == 200
    wait_for(lambda: "up_echo" in home.log, "the log to catch up")

    def traces():
        """Every file and folder, and the bytes written to anywhere at all."""
        files = {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [home.path, *home.path.rglob("*")]}
        return files, home.bridge.output, psutil.Process(home.bridge.pid).io_counters().write_bytes

    wait_for(lambda: "up_echo" in home.bridge.output, "the console to catch up")
    before = traces()
    for path in ("/", "/api/status", "/api/log", "/api/mail", "/api/tasks", "/metrics"):  # A panel left open.
        assert home.bridge.http(path).status == 200
    stays(lambda: traces() == before, 6, "writing nothing")
    assert link.live


def test_a_bridge_that_cannot_connect_stops_writing_too(home, cloud):
    home.write("broken", "")
    home.configure(f"""
        [bridge]
        retry_min = 0.05
        retry_max = 0.05
        [endpoint main]
        url = {cloud.url()}
        [upstream up]
        command = {fake_server("--fail-while", "broken")}
    """)
    cloud.refuse(status=503)
    bridge = home.start()

    def wait_for_tries(count):
        return bridge.wait_status(lambda status: status["upstreams"][0]["restarts"] >= count, "more tries")

    restarts = wait_for_tries(5)["upstreams"][0]["restarts"]
    before, dials = home.log, len(cloud.attempts)
    wait_for_tries(restarts + 5)
    wait_for(lambda: len(cloud.attempts) >= dials + 5, "more dials")
    assert home.log == before


@pytest.mark.e2e
def test_a_short_soak_answers_every_call_once_and_leaks_nothing():
    table = soak(calls=6000, cycles=30, options=Options(python=bridge_python()))
    assert not table.missed, table
