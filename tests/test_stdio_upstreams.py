"""MCP servers as child processes: starting, routing, crashes, timeouts, and what they write."""

import json

import psutil
import pytest

from support import Command, RpcError, alive, fake_server, stays, wait_for

MB = 1 << 20


def upstream(name="fake", *switches):
    return f"[upstream {name}]\ncommand = {fake_server('--name', name, *switches)}"


@pytest.fixture
def serve(connect):
    """serve(config) is connect, with time for the upstreams. Keys before the first section belong to [bridge]."""
    return lambda *config, **options: connect("[bridge]\nlist_wait = 20", *config, **options)


def recorded(file, method):
    messages = map(json.loads, file.read_text().splitlines() if file.exists() else [])
    return [message for message in messages if message.get("method") == method]


def test_upstreams_start_side_by_side(home):
    home.configure(*(upstream(f"slow{number}", "--delay", 60) for number in range(3)), upstream("quick"))
    bridge = home.start()
    bridge.wait_state("quick", "ready")
    assert len(bridge.descendants()) == 4
    assert [entry["state"] for entry in home.status()["upstreams"]] == ["starting"] * 3 + ["ready"]


def test_paged_lists_are_followed_and_tools_are_prefixed_and_routed(serve):
    switches = ("--only", "none", "--page-size", 2, *(f"--tool=t{number}" for number in range(5)))
    link = serve(upstream("left", *switches), upstream("right", *switches))
    for server in ("left", "right"):
        for tool in ("t0", "t4"):
            assert f"{server}_{tool}" in link.listed
            answer = link.call(f"{server}_{tool}", {"text": "灯"}).json()
            assert answer == {"server": server, "tool": tool, "arguments": {"text": "灯"}}


def test_an_upstreams_errors_reach_the_caller(serve):
    link = serve(upstream())
    assert link.fails("fake_fail", {"text": "no such lamp"}) == "no such lamp"
    assert link.fails("fake_refuse", {"text": "bad request"}) == "fake: bad request"
    with pytest.raises(RpcError, match="Did you mean fake_echo"):
        link.call("fake_ecko")


def test_a_crash_fails_the_calls_in_flight_and_restarts_only_that_child(serve, home):
    record = home.cwd / "record"
    link = serve(upstream("fake", "--record", record), upstream("other"))
    first, other = link.ok("fake_pid"), link.ok("other_pid")
    waiting = link.begin_call("fake_sleep", {"seconds": 60})
    for result in (link.call("fake_crash", {"status": 7}), link.end_call(waiting)):
        assert result.is_error
        assert result.text == "fake: It exited with status 7. The outcome is unknown, and the call was not repeated."
    assert link.ok("fake_pid") != first
    assert link.ok("other_pid") == other
    assert [call["params"]["name"] for call in recorded(record, "tools/call")] == ["pid", "sleep", "crash", "pid"]
    assert link.live


def test_a_failed_start_is_explained_and_retried_until_it_works(serve, home, cloud):
    obstacle = home.write("obstacle", "")
    first = serve("retry_min = 0.05\nretry_max = 0.2", upstream("fake", "--fail-while", obstacle))
    assert (
        home.bridge.wait_state("fake", "failed")["error"] == "It exited with status 3. fake server: told not to start"
    )
    with pytest.raises(RpcError, match="told not to start"):
        first.call("fake_echo")
    home.bridge.wait_status(lambda status: status["upstreams"][0]["restarts"] > 8, "many starts")
    assert home.log.count("cannot start") == 1
    obstacle.unlink()
    assert "fake_echo" in cloud.wait_link(after=first).listed


def test_a_child_that_keeps_crashing_is_not_hammered(serve, home):
    link = serve("retry_min = 60\nstable_after = 600", upstream())
    for _ in range(4):
        link.fails("fake_crash")
    stays(lambda: home.bridge.descendants() == [], 1)
    assert link.ok("fake_echo", {"text": "a call cuts the wait short"}) == "a call cuts the wait short"


def test_each_way_of_not_starting_is_named_and_harms_no_other(serve, home):
    home.write("not-executable", "")
    link = serve(
        "[upstream absent]\ncommand = no-such-program-here",
        "[upstream forbidden]\ncommand = ./not-executable",
        upstream("lost") + "\ncwd = nowhere",
        upstream("stuck", "--delay", 600) + "\nstart_timeout = 0.5",
        upstream("fine"),
    )
    errors = {entry["name"]: entry["error"] for entry in home.status()["upstreams"]}
    assert "no-such-program-here was not found" in errors["absent"]
    assert "Permission denied" in errors["forbidden"]
    assert "nowhere does not exist" in errors["lost"]
    assert "0.5 s" in errors["stuck"]
    assert link.ok("fine_echo", {"text": "hi"}) == "hi"


def test_a_timeout_and_a_cancellation_both_cancel_upstream(serve, home):
    record = home.cwd / "record"
    link = serve(upstream("fake", "--record", record), "timeout = 2")
    child = link.ok("fake_pid")
    link.notify("notifications/cancelled", {"requestId": link.begin_call("fake_sleep", {"seconds": 60})})
    assert "Timed out after 2 s" in link.fails("fake_sleep", {"seconds": 60})
    assert link.ok("fake_pid") == child
    sleeps = [call["id"] for call in recorded(record, "tools/call") if call["params"]["name"] == "sleep"]
    assert [note["params"]["requestId"] for note in recorded(record, "notifications/cancelled")] == sleeps
    assert link.unread == []


def test_a_frozen_child_is_replaced(serve):
    link = serve(upstream(), "timeout = 1\nstart_timeout = 3")
    frozen = int(link.ok("fake_pid"))
    psutil.Process(frozen).suspend()
    assert "Timed out" in link.fails("fake_echo")
    wait_for(lambda: not alive(frozen), "the frozen child to be killed")
    wait_for(lambda: not link.call("fake_echo").is_error, "its successor")


@pytest.mark.parametrize("closing", ["<&-", ">&-"], ids=["stdin", "stdout"])
def test_a_child_that_closes_a_pipe_is_replaced(serve, closing):
    wrapper = Command("sh", "-c", f'"$@"; exec sleep 600 {closing}', "sh", *fake_server())
    link = serve(f"[upstream fake]\ncommand = {wrapper}")
    first = link.ok("fake_pid")
    psutil.Process(int(first)).kill()
    wait_for(lambda: link.begin_call("fake_echo") and link.unread, "an answer", interval=0.5)
    assert "None" not in str(link.take()["result"])
    assert link.ok("fake_pid") != first


def test_a_childs_own_requests_are_answered(serve):
    link = serve(upstream())
    assert link.call("fake_ask", {"method": "ping"}).json()["result"] == {}
    assert link.call("fake_ask", {"method": "sampling/createMessage"}).json()["error"]["code"] == -32601


def test_a_child_runs_in_the_home_folder_with_only_the_secrets_it_was_given(serve, home, cloud):
    home.write(".env", "GIVEN=for-this-child\nKEPT=for-no-one\n")
    outside = {"OTHER_API_KEY": "not-for-children", "XIAOZHI_URL": cloud.url(), "EDITOR": "vi"}
    link = serve(upstream(), "env.Mine = ${GIVEN}", env=outside)
    seen = link.call("fake_env").json()
    assert seen["cwd"] == str(home.path)
    assert (seen["env"]["Mine"], seen["env"]["EDITOR"]) == ("for-this-child", "vi")
    assert not {"GIVEN", "KEPT", "OTHER_API_KEY", "XIAOZHI_URL"} & set(seen["env"])


def test_a_child_that_writes_gbk_carries_on(serve, home):
    link = serve(upstream("fake", "--gbk", "--many", 1))
    child = link.ok("fake_pid")
    assert link.ok("fake_echo", {"text": "ok 你好"}).startswith("ok ")
    assert link.ok("fake_spew", {"stream": "stderr", "text": "出错了"}) == "done"
    assert link.ok("fake_pid") == child


def test_noise_on_stdout_is_logged_and_skipped(serve, home):
    link = serve(upstream("fake", "--noise"))
    assert link.ok("fake_spew", {"text": "[", "count": 100_000}) == "done"
    assert link.ok("fake_spew", {"text": '{"jsonrpc":"2.0","id":987654,"result":{}}'}) == "done"
    wait_for(lambda: "[[[[" in home.log, "the log")
    for noise in ("Fake server starting up!", "42", "[]"):
        assert home.log.count(f"upstream fake: skipped a line that is not JSON-RPC: {noise}\n") == 1


def test_a_long_line_works_and_an_endless_one_costs_bounded_memory(serve, home):
    link = serve(upstream())
    assert link.ok("fake_big", {"count": 5 * MB}).startswith("x" * 1000)
    assert "larger than 16.0 MB" in link.fails("fake_spew", {"count": -1})
    assert link.ok("fake_echo", {"text": "next"}) == "next"
    assert psutil.Process(home.bridge.pid).memory_info().rss < 150 * MB


def test_a_flood_on_stderr_blocks_nothing(serve, home):
    link = serve(upstream())
    assert link.ok("fake_spew", {"stream": "stderr", "count": 256 * 1024, "end": ""}) == "done"
    assert link.ok("fake_spew", {"stream": "stderr", "text": "again\n", "count": 20_000}) == "done"
    assert len(json.dumps(home.status())) + len(home.log) < 20_000
