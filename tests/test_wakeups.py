"""What `run` starts when mail arrives: on_message and webhook."""

import json
import queue
import re
import signal
import threading

import pytest

from support import Response, stays, wait_for
from support.clock import Clock
from support.post import agents, ask, give, heard, restart, script, send, start_speakers
from support.push import Ntfy, WeCom

QUICK_RETRIES = "[bridge]\nretry_min = 0.01"

RECORDER = """
import os, sys
with open("calls", "ab") as file:
    file.write(sys.stdin.buffer.read())
sys.exit(os.path.exists("refuse"))
"""

SLOW_HOOK = """
import os, sys, time
with open("calls", "ab") as file:
    file.write(sys.stdin.buffer.read())
while not os.path.exists("go"):
    time.sleep(0.02)
print("yes", file=open("finished", "a"), flush=True)
"""


def lines(home, name):
    file = home.path / name
    return file.read_text("utf-8").split("\n")[:-1] if file.exists() else []


def recorded(home):
    return [json.loads(line) for line in lines(home, "calls")]


def posted(web):
    return [request.json()["content"] for request in list(web.requests)]


def test_both_hooks_get_each_arrival_once_and_in_order(home, cloud, web):
    hooks = f"on_message = {script(home, 'hook.py', RECORDER)}\nwebhook = {web.route('/push', {})}"
    ann, bob = start_speakers(home, cloud, "ann", "bob", config=hooks, expect=["codex"])
    (codex,) = agents(home, "codex")
    send(bob, "ann", "not for bob")
    key = send(ann, "bob", "七点 $(touch pwned)")
    send(codex, "all", "from another process")
    give(codex, "bob", "a task")
    ann.ok("remind", {"to": "bob", "content": "a reminder", "in_seconds": 0.2})
    wait_for(lambda: len(recorded(home)) == len(web.requests) == 4, "four of each")
    stays(lambda: len(recorded(home)) == len(web.requests) == 4, 0.5)

    assert recorded(home) == [request.json() for request in web.requests]
    assert [(call["type"], call["from"], call["to"], call["content"]) for call in recorded(home)] == [
        ("message", "ann", "bob", "七点 $(touch pwned)"),
        ("message", "codex", "bob", "from another process"),
        ("task", "codex", "bob", "a task"),
        ("reminder", "ann", "bob", "a reminder"),
    ]
    assert recorded(home)[0]["message_id"] == key
    assert (web.requests[0].method, web.requests[0].headers["Content-Type"]) == ("POST", "application/json")
    assert len(heard(bob)) == 4


def test_a_failing_webhook_is_retried_until_it_works(home, cloud, web):
    statuses = iter([500, 429])
    url = web.route("/push", lambda request: Response(status=next(statuses, 204)))
    ann, _ = start_speakers(home, cloud, "ann", "bob", config=f"webhook = {url}\n{QUICK_RETRIES}")
    send(ann, "bob", "one")
    send(ann, "bob", "two")
    wait_for(lambda: "two" in posted(web))
    assert posted(web) == ["one", "one", "one", "two"]


def test_a_webhook_that_refuses_is_not_asked_again_and_the_mail_stays(home, cloud, web):
    config = f"webhook = {web.url('/secret-topic-123')}\n{QUICK_RETRIES}"
    ann, bob = start_speakers(home, cloud, "ann", "bob", config=config)
    for text in ("one", "two"):
        send(ann, "bob", text)
        ((_, notice),) = heard(ann, wait_seconds=15)
        assert notice.startswith(f'"{text}" is in the mailbox of bob, but its webhook failed.')
    assert posted(web) == ["one", "two"]
    wait_for(lambda: "given up" in home.log)
    for shown in (notice, home.log, home.cli("status", ok=None).text, home.cli("doctor", ok=False).text):
        assert "HTTP 404" in shown
        assert "secret-topic-123" not in shown
    assert heard(bob) == [("ann", "one"), ("ann", "two")]


def test_a_chat_robot_given_as_a_webhook_is_seen_to_refuse_under_http_200(home, cloud, own):
    ann, _ = start_speakers(home, cloud, "ann", "bob", config=f"webhook = {own(WeCom()).url()}")
    send(ann, "bob", "one")
    assert "40008" in str(heard(ann, wait_seconds=10))


def test_hooks_are_retried_until_the_message_is_a_day_old(home, cloud, web):
    clock = Clock(home, None)
    home.write("refuse", "")
    hooks = f"on_message = {script(home, 'hook.py', RECORDER)}\nwebhook = {web.route('/push', Response(status=503))}"
    ann, bob = start_speakers(home, cloud, "ann", "bob", config=f"{hooks}\n{QUICK_RETRIES}\nretry_max = 0.05")
    send(ann, "bob", "one")
    wait_for(lambda: min(len(recorded(home)), len(web.requests)) > 6, "more than five tries of each")
    assert heard(ann) == []
    clock.step(86400)
    notices = []
    wait_for(lambda: notices.extend(heard(ann)) or len(notices) == 2, "both to give up")
    assert sorted(re.search(r"its (\w+) failed", text)[1] for _, text in notices) == ["on_message", "webhook"]
    assert heard(bob) == [("ann", "one")]


@pytest.mark.parametrize(("status", "paths"), [(200, []), (302, []), (301, ["/page"])])
def test_a_webhook_may_answer_with_a_page_and_one_that_has_moved_is_followed(home, cloud, web, status, paths):
    answers = iter([Response("<html></html>", status, {"Location": web.route("/page", "<html></html>")})])
    url = web.route("/push", lambda request: next(answers, {}))
    ann, _ = start_speakers(home, cloud, "ann", "bob", config=f"webhook = {url}\n{QUICK_RETRIES}")
    send(ann, "bob", "one")
    send(ann, "bob", "two")
    wait_for(lambda: "two" in posted(web))
    assert [request.path for request in web.requests] == ["/push", *paths, "/push"]
    assert heard(ann) == []


def test_a_webhook_for_ntfy_is_cut_to_fit_and_any_other_is_whole(home, cloud, own, web):
    ntfy, text = own(Ntfy()), '该出门了😀 "带伞"\n' * 900 + "end"
    config = f"webhook = {ntfy.url()}?tpl=yes&t={{{{.from}}}}&m={{{{.content}}}}\n"
    start_speakers(home, cloud, "hall", config=config + f"[agent qoder]\nwebhook = {web.route('/push', {})}")
    (codex,) = agents(home, "codex")
    send(codex, "all", text, metadata={"notes": "x" * 5000})
    (shown,) = ntfy.wait()
    assert (shown[-1], len(shown) > 500, text.startswith(shown[:-1])) == ("…", True, True)
    assert wait_for(lambda: posted(web)) == [text]


def test_a_stop_lets_on_message_finish_and_it_runs_once(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob", config=f"on_message = {script(home, 'hook.py', SLOW_HOOK)}")
    send(ann, "bob", "one")
    send(ann, "bob", "two")
    wait_for(lambda: recorded(home))
    home.bridge.popen.send_signal(signal.SIGTERM)
    stays(lambda: home.bridge.running, 1)
    home.write("go", "")
    assert home.bridge.wait() == 0
    assert lines(home, "finished") == ["yes"]
    ann, _ = restart(home, cloud, ann, bob)
    wait_for(lambda: len(lines(home, "finished")) == 2)
    assert ([call["content"] for call in recorded(home)], heard(ann)) == (["one", "two"], [])


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["outlasts a stop", "killed"])
def test_an_on_message_that_was_cut_off_is_not_run_again_and_the_sender_is_told(home, cloud, how):
    ann, bob = start_speakers(home, cloud, "ann", "bob", config=f"on_message = {script(home, 'hook.py', SLOW_HOOK)}")
    send(ann, "bob", "one")
    send(ann, "bob", "two")
    wait_for(lambda: recorded(home))
    home.bridge.stop(how, timeout=10)
    ann, _ = restart(home, cloud, ann, bob)
    wait_for(lambda: len(recorded(home)) == 2)
    home.write("go", "")
    assert [call["content"] for call in recorded(home)] == ["one", "two"]
    ((_, notice),) = heard(ann)
    assert '"one"' in notice
    assert "may have worked" in notice


def test_a_hanging_hook_holds_up_neither_the_sender_nor_other_hooks(home, cloud, web):
    config = f"on_message = sleep 600\nwebhook = {web.route('/push', {})}\n[agent codex]\nwebhook = {web.url('/push')}"
    ann, _ = start_speakers(home, cloud, "ann", "bob", config=config)
    send(ann, "all", "one")
    send(ann, "all", "two")
    wait_for(lambda: sorted(posted(web)) == ["one", "one", "two", "two"])


def test_hooks_catch_up_on_mail_that_came_while_the_bridge_was_down(home, web):
    home.configure(f"[agent qoder]\nwebhook = {web.route('/push', {})}")
    (codex,) = agents(home, "codex")
    ask(codex, "send_message", action="recall", msg_id=send(codex, "qoder", "recalled"))
    send(codex, "qoder", "one")
    assert web.requests == []
    home.start(wait=False)
    send(codex, "qoder", "two")
    wait_for(lambda: "two" in posted(web))
    assert posted(web) == ["one", "two"]


def test_a_recalled_message_is_not_pushed_again(home, cloud, web):
    recalled = threading.Event()
    url = web.route(
        "/push", lambda request: recalled.wait(20) and Response(status=500 if "oops" in request.text else 200)
    )
    ann, _ = start_speakers(home, cloud, "ann", "bob", config=f"webhook = {url}\n{QUICK_RETRIES}")
    key = send(ann, "bob", "oops")
    wait_for(lambda: web.requests)
    ann.ok("send_message", {"action": "recall", "msg_id": key})
    recalled.set()
    send(ann, "bob", "next")
    wait_for(lambda: "next" in posted(web))
    assert posted(web) == ["oops", "next"]


def test_a_hook_fires_although_the_sender_lacks_its_variable(home, cloud, web):
    pushes = queue.Queue()
    env = {"PUSH": web.route("/push", lambda request: pushes.put(request.json()) or {})}
    start_speakers(home, cloud, "hall", config="webhook = ${PUSH}", env=env, expect=["codex"])
    (codex,) = agents(home, "codex")
    send(codex, "hall", "done")
    assert pushes.get(timeout=20)["content"] == "done"
