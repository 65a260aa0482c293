"""What is cancelled, closed or held up halfway loses nothing, and runs nothing that it should not."""

import time

from support import PANEL_TOKEN, fake_server, fetch, free_port, stays, wait_for
from support.post import agents, ask, give, outcome, script, send, start_speakers, store_held, unread


def test_mail_that_arrives_while_the_socket_closes_stays_unread(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    bob.begin_call("read_messages", {"wait_seconds": 15})
    bob.ping()
    bob.go_silent()  # So that the closing handshake takes its time.
    home.bridge.http("/api/endpoints/bob/reconnect", {})
    send(ann, "bob", "dinner")
    assert "dinner" in cloud.wait_link("bob", after=bob).ok("read_messages")


def test_a_call_cancelled_while_its_upstream_starts_never_runs(home):
    record = home.path / "record"
    home.configure(f"[upstream fake]\ncommand = {fake_server('--delay', 1, '--record', record)}")
    agent = home.mcp("--as", "codex", "--tools", "fake")
    early = agent.begin_call("fake_echo", {"text": "cancelled"})
    agent.notify("notifications/cancelled", {"requestId": early})
    agent.tools()
    wait_for(lambda: "fake_echo" in agent.tools())
    assert agent.ok("fake_echo", {"text": "wanted"}) == "wanted"
    assert "cancelled" not in record.read_text()


def test_a_hook_fires_for_a_send_that_was_cancelled_too_late(home, cloud):
    (ann,) = start_speakers(home, cloud, "ann", config="[agent codex]\non_message = touch fired")
    send(ann, "admin", "makes the store")
    with store_held(home):
        sending = ann.begin_call("send_message", {"to": "codex", "content": "late"})
        ann.ping()
        ann.notify("notifications/cancelled", {"requestId": sending})
        ann.ping()
    wait_for((home.path / "fired").exists)
    assert unread(agents(home, "codex")[0]) == ["late"]


def test_a_config_change_does_not_wait_for_a_busy_store(home, cloud):
    ann, _ = start_speakers(home, cloud, "ann", "bob")
    send(ann, "bob", "makes the store")
    with store_held(home):
        began = time.monotonic()
        home.cli("disable", "files")
        assert time.monotonic() - began < 8  # The store's patience is 10 s.
    assert "read_file" not in cloud.wait_link("ann", after=ann).tools()


def test_a_workers_result_outlasts_a_store_that_cannot_be_written(home, cloud):
    source = "import os, time\nopen('started', 'w')\nwhile not os.path.exists('go'): time.sleep(0.02)\nprint('done')"
    config = f"[bridge]\nretry_min = 0.05\n[agent w]\nworker = {script(home, 'w.py', source)}\naccept_from = boss"
    start_speakers(home, cloud, "ann", config=config, expect=["boss"])
    (boss,) = agents(home, "boss")
    task = give(boss, "w", "work")
    wait_for((home.path / "started").exists)
    lock = home.path / "data/post/lock"
    lock.unlink()
    lock.mkdir()  # Now no one can open the store.
    home.write("go", "")
    home.bridge.wait_output(f"{task} completed")
    lock.rmdir()
    assert outcome(boss, task)["result"] == "done"
    assert ask(boss, "get_task", task_id=task)["status"] == "completed"


def test_a_lowered_deadline_holds_for_the_next_call(home, connect):
    link = connect(f"call_deadline = 3600\n[upstream fake]\ncommand = {fake_server()}")
    link.ok("fake_echo", {"text": "arms the long deadline"})
    home.write("bridge.ini", home.config.read_text().replace("3600", "0.2"))
    home.bridge.wait_output("config reloaded")
    assert "Still running" in link.ok("fake_sleep", {"seconds": 10})


def test_the_panel_moves_to_another_port(home):
    first, second = free_port(), free_port()
    home.configure(f"[panel]\nlisten = {first}\ntoken = {PANEL_TOKEN}")
    home.start()
    assert fetch(f"http://127.0.0.1:{first}/api/status").status == 200
    home.configure(f"[panel]\nlisten = {second}\ntoken = {PANEL_TOKEN}")
    home.bridge.wait_output(f"listening at .*:{second}/")
    assert fetch(f"http://127.0.0.1:{second}/api/status").json() == {"endpoints": 0, "connected": 0}


def test_data_from_a_newer_release_stops_only_the_mail(home):
    journal = home.write("data/post.jsonl", '{"format":99}\n')
    assert "= 2" in home.cli("call", "calculate", "expression=1+1").out
    assert "newer release" in home.cli("call", "read_messages", ok=False).err
    assert "FAULT mail" in home.cli("doctor", ok=False).out
    assert journal.read_text() == '{"format":99}\n'


def test_an_answer_that_is_not_json_ends_its_call_at_once(home, connect):
    source = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = {"tools/call": '{"text": "\\\\x"}', "tools/list": '{"tools": [{"name": "bad"}]}'}
        print('{"id":%d,"result":%s}' % (request["id"], result.get(request["method"], "{}")), flush=True)
"""
    link = connect(f"[upstream up]\ncommand = {script(home, 'up.py', source)}")
    assert "not valid JSON" in link.fails("up_bad")
    stays(lambda: link.live, 0.2)
