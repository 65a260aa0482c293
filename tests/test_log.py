"""The log: one line for each call, a capped size, and no secrets."""

import json
import re

from support import fake_server, free_port, wait_for

FAKE = f"[upstream fake]\ncommand = {fake_server()}"
PATIENT = "[bridge]\nlist_wait = 20"
CALL = re.compile(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d call (\S+) (.+) (\w+) ([\d.]+) ms$", re.MULTILINE)


def test_each_call_has_one_line_on_the_console_and_in_the_file(connect, home):
    link = connect("user = 小智A", PATIENT, FAKE)
    link.ok("fake_sleep", {"seconds": 0.3, "text": "private words"})
    link.fails("fake_fail")
    link.reply(link.begin_call("forged\n2030-01-01 line"))
    home.bridge.stop()
    calls = CALL.findall(home.log)
    assert [call[:3] for call in calls] == [
        ("小智A", "fake_sleep", "ok"),
        ("小智A", "fake_fail", "error"),
        ("小智A", "forged 2030-01-01 line", "unknown"),
    ]
    assert 300 <= float(calls[0][3]) < 20_000
    assert CALL.findall(home.bridge.output) == calls
    assert "private words" not in home.log


def test_the_file_rotates_at_its_cap_and_keeps_whole_lines(connect, home):
    link = connect("[bridge]\nlog_bytes = 4096")
    for _ in range(3):
        for id in [link.begin_call("x" * 70) for _ in range(200)]:
            link.reply(id)
    home.bridge.stop()
    files = sorted((home.path / "data").glob("bridge.log*"))
    assert [file.name for file in files] == ["bridge.log", "bridge.log.1"]
    for file in files:
        assert 0 < file.stat().st_size <= 4096
        assert all(re.match(r"\d{4}-\d\d-\d\d ", line) for line in file.read_text().splitlines())
    assert home.log.endswith(" stopping\n")
    assert len(CALL.findall(home.bridge.output)) == 600


def test_no_secret_reaches_the_log_the_status_or_a_result(connect, home, cloud):
    closed = f"127.0.0.1:{free_port()}"
    home.write(".env", "SERVICE_KEY=secret-from-dotenv\n")
    link = connect(
        PATIENT,
        FAKE,
        "env.KEY = ${SERVICE_KEY}\nenv.API_TOKEN = secret-inline",
        f"[upstream remote]\nurl = http://me:secret-password@{closed}/private_secret-path/mcp?key=secret-query",
        f"[endpoint down]\nurl = ws://{closed}/secret-in-path-0123/",
        f"[endpoint wrong]\nurl = https://{closed}/mcp/?token=secret-of-a-bad-url",
    )
    leak = f"leaked secret-from-dotenv secret-inline private_secret-path secret-in-path-0123 {cloud.token()}"
    link.ok("fake_spew", {"text": leak})
    link.ok("fake_spew", {"text": leak + " too", "stream": "stderr"})
    assert link.ok("fake_echo", {"text": leak}) == "leaked *** *** *** *** ***"
    link.close(4004, "secret-inline")
    wait_for(lambda: "4004 ***" in home.log, "the close to be logged")

    shown = [json.dumps(home.status()), home.cli("status").text, home.cli("list", ok=False).text]
    for text in (home.log, home.bridge.output, *shown):
        assert "secret-" not in text
        assert cloud.token() not in text
    assert "leaked ***" in home.log


def test_a_console_that_no_one_reads_holds_up_no_call(home, cloud):
    home.configure(f"[endpoint main]\nurl = {cloud.url()}")
    home.spawn(["sh", "-c", '"$@" run 2>&1 | sleep 600', "sh", *home.command])
    link = cloud.wait_link()
    for _ in range(10):
        for id in [link.begin_call("x" * 70) for _ in range(200)]:
            link.reply(id)
    assert link.ok("calculate", {"expression": "6*7"}).endswith("42")
    assert home.cli("stop").out == "Stopped.\n"
