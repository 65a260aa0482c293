"""Workers: any command, and stand-ins for the two coding programs. test_real_workers.py runs the real ones."""

import json
import os
import random
import re
import signal
import sys

import pytest

from support import alive, stays, wait_for
from support.clock import HOUR, MINUTE, Clock
from support.post import (
    agents,
    ask,
    give,
    heard,
    outcome,
    restart,
    script,
    send,
    start_speakers,
    store_held,
    stored,
    unread,
)
from support.programs import PATH

# Runs the task's text as Python, after noting that it has started.
WORKER = """
import os, subprocess, sys, time
with open(os.path.join(os.path.dirname(__file__), "started"), "a") as file:
    print(os.getpid(), file=file)
exec(sys.stdin.read())
"""
HANG = (
    "child = subprocess.Popen(['sleep', '600']); print(child.pid, file=open('started', 'a'), flush=True); child.wait()"
)

# Runs the task's text as Python too. Unless that exits, it then answers with all the conversation's texts.
STAND_IN = r"""
import json, os, sys, time, uuid

def emit(**event):
    print(json.dumps(event), flush=True)

def say(text):
    if is_codex:
        emit(type="item.completed", item={"type": "agent_message", "text": text})
    else:
        emit(type="assistant", message={"content": [{"type": "text", "text": text}]})

def end(text):
    say(text)
    emit(type="turn.completed") if is_codex else emit(type="result", result=text)
    sys.exit()

def until(name):
    while not os.path.exists(name):
        time.sleep(0.02)

is_codex, text = sys.argv[0].endswith("codex"), sys.stdin.read()
resume = "resume" if is_codex else "--resume"
thread = sys.argv[sys.argv.index(resume) + 1] if resume in sys.argv else str(uuid.uuid4())
name, _, code = text.partition(": ")
for file in ("turns", thread):
    print(name, file=open(file, "a"), flush=True)
emit(type="thread.started", thread_id=thread) if is_codex else emit(type="system", session_id=thread)
exec(code)
end(" ".join(open(thread).read().split()))
"""


def lines(home, name):
    file = home.path / name
    return file.read_text("utf-8").splitlines() if file.exists() else []


# Any command


@pytest.fixture
def hire(home, cloud):
    """hire(keys) runs a bridge whose agent codex has a worker, and returns the speaker hall."""

    def hire(keys="accept_from = hall, boss", **options):
        config = f"[agent codex]\nworker = {script(home, 'worker.py', WORKER)}\n{keys}"
        return start_speakers(home, cloud, "hall", config=config, expect=["boss", "stranger"], **options)[0]

    return hire


def pids(home, count):
    wait_for(lambda: len(lines(home, "started")) >= count, "the worker")
    return [int(pid) for pid in lines(home, "started")]


def test_a_worker_gets_the_text_on_stdin_and_its_output_is_the_result(home, hire):
    (home.path / "project").mkdir()
    hall = hire("accept_from = HALL\ncwd = project\nenv.COLOUR = red", env={"OTHER_TOKEN": "not-for-the-worker"})
    text = "print('好', os.path.basename(os.getcwd()), os.getenv('COLOUR'), os.getenv('OTHER_TOKEN'), sys.argv[1:])"
    give(hall, "codex", text + "; print('noise', file=sys.stderr)")
    assert heard(hall, wait_seconds=15) == [("codex", "completed: 好 project red None []")]


def test_whatever_a_worker_does_its_task_ends(home, hire):
    hire()
    (boss,) = agents(home, "boss")
    keys = [
        give(boss, "codex", text)
        for text in (
            "print('so far'); sys.exit('it broke')",
            "os.kill(os.getpid(), 9)",
            "print(' ')",
            "print('\\u3000\\x1c')",
            "os.write(1, b'caf\\xff\\x00')",
            "print('start' + 'x' * 5_000_000 + 'end')",
        )
    ]
    failed, killed, silent, blank, binary, flood = (outcome(boss, key) for key in keys)
    assert (failed["status"], killed["status"]) == ("failed", "failed")
    assert "so far" in failed["result"]
    assert "it broke" in failed["result"]
    assert [task["status"] for task in (silent, blank, binary, flood)] == ["completed"] * 4
    assert binary["result"].startswith("caf")
    assert (flood["result"][:5], flood["result"][-3:]) == ("start", "end")
    assert len(flood["result"]) < 70_000
    assert len(unread(boss)) == len(keys)


def test_a_worker_that_cannot_start_fails_its_task(home, cloud):
    (hall,) = start_speakers(home, cloud, "hall", config="[agent codex]\nworker = no-such-program\naccept_from = *")
    give(hall, "codex", "anything")
    ((_, text),) = heard(hall, wait_seconds=15)
    assert text.startswith("failed: ")
    assert "no-such-program" in text


def test_by_default_a_worker_is_woken_for_no_one(home, hire):
    hall = hire("")
    assert "accept_from" in hall.ok("create_task", {"to": "codex", "message": "pass"})
    stays(lambda: not lines(home, "started") and " pending " in hall.ok("get_task"))


def test_a_worker_is_woken_only_by_tasks_and_only_from_accept_from(home, hire):
    hall = hire()
    boss, stranger = agents(home, "boss", "stranger")
    waiting = give(stranger, "codex", "pass", **{"from": "hall"})
    send(hall, "codex", "pass")
    assert outcome(boss, give(boss, "codex", "pass"))["status"] == "completed"
    assert len(lines(home, "started")) == 1
    assert ask(stranger, "get_task", task_id=waiting)["status"] == "pending"


def test_tasks_run_one_at_a_time_in_order(home, hire):
    hire()
    (boss,) = agents(home, "boss")
    text = "os.mkdir('busy'); time.sleep(0.2); os.rmdir('busy'); print({})"
    keys = [give(boss, "codex", text.format(number)) for number in range(3)]
    outcome(boss, keys[-1])
    assert unread(boss) == ["completed: 0", "completed: 1", "completed: 2"]


def test_a_worker_that_passes_its_timeout_is_killed_with_its_children(home, hire):
    hall = hire("accept_from = hall\ntimeout = 2")
    give(hall, "codex", HANG)
    family = pids(home, 2)
    assert heard(hall, wait_seconds=15)[0][1].startswith("failed: ")
    wait_for(lambda: not any(map(alive, family)), "the worker's end")


def test_cancelling_kills_the_worker_and_a_cancelled_task_never_starts(home, hire):
    hire()
    (boss,) = agents(home, "boss")
    running, skipped, last = (give(boss, "codex", text) for text in (HANG, HANG, "print('next')"))
    family = pids(home, 2)
    assert ask(boss, "get_task", task_id=running)["status"] == "running"
    for key in (skipped, running):
        ask(boss, "reply_task", task_id=key, status="cancelled")
    assert outcome(boss, last)["result"] == "next"
    wait_for(lambda: not any(map(alive, family)), "the worker's end")
    assert len(lines(home, "started")) == 3
    assert outcome(boss, running)["status"] == "cancelled"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_task_cut_off_by_a_restart_fails_and_the_next_one_runs(home, cloud, hire, how):
    hall = hire()
    (boss,) = agents(home, "boss")
    cut, queued = give(boss, "codex", HANG), give(boss, "codex", "print('next')")
    family = pids(home, 2)
    home.bridge.stop(how)
    restart(home, cloud, hall)
    assert outcome(boss, queued)["result"] == "next"
    task = ask(boss, "get_task", task_id=cut)
    assert (task["status"], "not run again" in task["result"]) == ("failed", True)
    assert len(lines(home, "started")) == 3
    wait_for(lambda: not any(map(alive, family)), "the first worker's end", timeout=10)


def test_a_restart_leaves_alone_a_task_that_an_agent_is_doing_itself(home, cloud, hire):
    hall = hire("accept_from = hall")
    boss, codex = agents(home, "boss", "codex")
    key = give(boss, "codex", "by hand")
    ask(codex, "reply_task", task_id=key, status="running")
    home.bridge.stop()
    (hall,) = restart(home, cloud, hall)
    give(hall, "codex", "pass")
    assert heard(hall, wait_seconds=15) == [("codex", "completed")]
    assert ask(boss, "get_task", task_id=key)["status"] == "running"


def test_a_renamed_speaker_still_wakes_its_worker(home, hire):
    hire()
    home.cli("user", "hall", "客厅")
    home.cli("call", "create_task", '{"to": "codex", "message": "print(42)"}', "--as", "客厅")
    assert "completed: 42" in home.cli("call", "read_messages", '{"wait_seconds": 15}', "--as", "客厅").out


# Conversations


@pytest.fixture
def team(home, family):
    """team(name) runs a bridge with a stand-in of that name. Hall and study may use it, and nursery may not."""

    def team(name="codex", **options):
        home.write(f"bin/{name}", f"#!{sys.executable} -S\n{STAND_IN}").chmod(0o700)
        home.env["PATH"] = f"{home.path / 'bin'}{os.pathsep}{PATH}"
        config = f"[agent {name}]\nworker = {name}\naccept_from = hall, study, boss\ntimeout = 86400\n[agent boss]"
        return family.start("hall", "study", "nursery", config=config, **options)

    return team


def task(room, text, to="codex", **more):
    return re.search(r"task-\w+", room.ok("create_task", to=to, message=text, **more))[0]


def results(room, count=1):
    found = []
    wait_for(lambda: found.extend(room.mail(wait_seconds=1)) or len(found) >= count, f"{count} outcomes")
    return [text.removeprefix("completed: ") for text in found]


def do(room, text, to="codex", **more):
    task(room, text, to, **more)
    (result,) = results(room)
    return result


def busy(room, name, to="codex"):
    """Give a task that runs until the file `go` exists."""
    key = task(room, f"{name}: say('thinking'); until('go')", to)
    wait_for(lambda: room.ok("get_task", task_id=key).endswith("thinking"), "the first step")
    return key


@pytest.mark.parametrize("name", ["codex", "claude"])
def test_each_creator_has_a_conversation_until_it_is_quiet_for_an_hour(team, family, name):
    hall, study, _ = team(name)
    assert [do(hall, "a", name), do(study, "x", name)] == ["a", "x"]
    family.clock.advance(59 * MINUTE)
    assert do(hall, "b", name) == "a b"
    family.clock.advance(2 * MINUTE)
    assert [do(study, "y", name), do(hall, "c", name)] == ["y", "a b c"]
    assert [do(hall, "d", name, fresh=True), do(hall, "e", name), do(study, "z", name)] == ["d", "d e", "y z"]


@pytest.mark.parametrize("ending", ["completed", "cancelled", "killed"])
def test_the_quiet_hour_begins_with_the_latest_turn_however_that_ended(home, team, family, ending):
    hall, _, _ = team()
    do(hall, "a")
    family.clock.advance(55 * MINUTE)
    busy(hall, "b")
    family.clock.advance(10 * MINUTE)
    if ending == "cancelled":
        hall.ok("reply_task", status="cancelled")
    else:
        if ending == "killed":
            home.bridge.stop(signal.SIGKILL)
            family.restart()
        home.write("go", "")
        results(hall)
    assert do(hall, "c") == "a b c"


def test_a_message_to_a_busy_worker_from_its_creator_is_the_next_turn(home, team):
    hall, study, nursery = team()
    assert hall.ok("send_message", to="codex", content="idle").startswith("Sent to codex")
    busy(hall, "a")
    for room in study, nursery:
        assert room.ok("send_message", to="codex", content="other").startswith("Sent to codex")
    assert hall.ok("send_message", to="study", content="aside").startswith("Sent to study")
    task(study, "x")
    for text in "bc":
        assert "This becomes its next turn" in hall.ok("send_message", to="codex", content=text)
    home.write("go", "")
    assert results(hall, 3) == ["a", "a b", "a b c"]
    assert results(study, 2) == ["aside", "x"]
    assert lines(home, "turns") == list("abcx")
    assert unread(*agents(home, "codex")) == ["idle", "other", "other"]


def test_a_follow_up_never_runs_before_the_task_that_it_follows(home, team):
    hall, study, _ = team()
    busy(study, "x")
    task(hall, "a")
    assert "next turn" in hall.ok("send_message", to="codex", content="b")
    home.write("go", "")
    assert results(hall, 2) == ["a", "a b"]


def test_cancelling_needs_no_id_and_takes_the_follow_ups_with_it(home, team):
    hall, study, _ = team()
    assert "no open task" in hall.fails("reply_task", status="cancelled")
    key = busy(hall, "a")
    for text in "bc":
        hall.ok("send_message", to="codex", content=text)
    task(study, "x")
    assert hall.ok("get_task").startswith(f"{key} running")
    assert hall.ok("reply_task", status="cancelled", task_id="").startswith(f"{key} cancelled")
    assert results(study) == ["x"]
    assert (hall.mail(), do(hall, "d"), lines(home, "turns")) == ([], "a d", list("axd"))


def test_with_two_open_tasks_no_id_lists_both_and_cancels_neither(team):
    hall, _, _ = team()
    first, second = busy(hall, "a"), task(hall, "b")
    assert re.findall(r"task-\w+", hall.fails("reply_task", status="cancelled")) == [first, second]
    assert re.findall(r"^(task-\w+) (\w+)", hall.ok("get_task"), re.M) == [(first, "running"), (second, "pending")]


# Progress


def test_whoever_may_use_a_worker_sees_its_progress_and_only_the_creator_cancels(home, team, family):
    hall, study, nursery = team()
    key = busy(hall, "a")
    family.clock.advance(3 * MINUTE)
    for room in hall, study:
        assert re.search(r"\nRunning for 3 min.*\. Latest step: thinking$", room.ok("get_task"))
    (boss,) = agents(home, "boss")
    seen = ask(boss, "get_task")
    assert (seen["task_id"], seen["step"], seen["seconds"] // MINUTE) == (key, "thinking", 3)
    assert not {"thread", "worker"} & set(seen)

    for given in ("", key):
        assert study.fails("reply_task", status="cancelled", task_id=given).startswith("Only hall")
        nursery.fails("reply_task", status="cancelled", task_id=given)
    study.fails("reply_task", status="completed", task_id=key)
    assert nursery.ok("get_task") == "No tasks."
    assert "no task" in nursery.fails("get_task", task_id=key)

    home.write("go", "")
    assert results(hall) == ["a"]
    assert (study.ok("get_task").endswith("Result: a"), study.mail()) == (True, [])


def test_steps_are_not_written_to_disk(home, team):
    def files():
        with store_held(home):
            return {file: (file.stat().st_mtime_ns, file.read_text()) for file in stored(home, "**/*.json")}

    hall, _, _ = team()
    task(hall, "a: say('ready'); until('go'); [(say(f'step {n}'), time.sleep(0.002)) for n in range(200)]; until('no')")
    wait_for(lambda: any('"thread":{"id"' in text for _, text in files().values()), "the conversation's id to be kept")
    before = files()
    home.write("go", "")
    wait_for(lambda: hall.ok("get_task").endswith("step 199"), interval=0.2)
    assert files() == before


def test_a_task_that_no_one_will_wake_says_so(home, team):
    hall, _, nursery = team()
    assert re.fullmatch(r"Gave task-\w+ to codex\.", hall.ok("create_task", to="codex", message="a"))
    results(hall)
    for room, to, reason in (hall, "boss", "boss is not woken"), (nursery, "codex", "not in its accept_from"):
        assert reason in room.ok("create_task", to=to, message="b")
        assert reason in room.ok("get_task")
    assert nursery.ok("send_message", to="codex", content="c").startswith("Sent to codex")

    home.bridge.stop()
    (boss,) = agents(home, "boss")
    assert "until the bridge is running" in ask(boss, "create_task", to="codex", message="d")["note"]
    assert "until the bridge is running" in ask(boss, "send_message", to="codex", message="e")["note"]


def test_it_is_all_said_in_chinese_too(home, team, family):
    hall, study, nursery = team(language="zh")
    key = busy(hall, "改")
    family.clock.advance(HOUR + 5 * MINUTE)
    assert re.search(r"\n已进行 ?1 ?小时 ?5 ?分.*。最新一步：thinking$", study.ok("get_task"))
    assert "下一轮" in hall.ok("send_message", to="codex", content="提交")
    assert study.fails("reply_task", status="cancelled") == "这是hall派的任务，只有hall能取消。"
    assert "不会被自动唤醒" in nursery.ok("create_task", to="codex", message="玩")
    assert hall.ok("reply_task", status="cancelled").startswith(f"{key} 已取消")
    assert do(hall, "坏: sys.exit()").endswith("：它没有给出回答就结束了。")


@pytest.mark.parametrize("tool", ["read_messages", "get_messages", "get_task"])
def test_a_wait_at_the_agent_door_ends_before_clients_give_up(home, tool):
    clock = Clock(home)
    boss, _ = agents(home, "boss", "codex")
    give(boss, "codex", "anything")
    waiting = boss.begin_call(tool, {"wait_seconds": 300})
    for seconds in (0, 40):
        clock.advance(seconds)
        boss.ping()
        with pytest.raises(AssertionError):
            boss.end_call(waiting, timeout=0.4)
    clock.advance(10)
    boss.ping()
    assert not boss.end_call(waiting, timeout=5).is_error


# Odd output


@pytest.mark.parametrize("name", ["codex", "claude"])
def test_a_coding_program_may_print_anything_around_its_answer(home, team, name):
    hall, _, _ = team(name)
    (boss,) = agents(home, "boss")

    def run(code):
        ended = outcome(boss, task(hall, f"t: {code}", name))
        return ended["status"], ended["result"]

    for noise in (
        r"os.write(1, b'\xff\x00{\n[1]\nnull\n\x1b[31mred\n')",
        "print('[' * 200_000); print('9' * 200_000)",
        "print('x' * 40_000_000)",
        "[say('step') for _ in range(20_000)]",
        "print('warning', file=sys.stderr)",
    ):
        assert run(noise + r"; end('\x1b[1;32m好\x1b[0m')") == ("completed", "好"), noise
    status, result = run(r"end('start\ud800' + 'x' * 1_000_000)")
    assert (status, result[:5], len(result) <= 100_001) == ("completed", "start", True)
    assert run("sys.exit()") == ("failed", "It ended without an answer.")
    assert run(r"sys.exit('noise\n\x1b[31merror: no such flag\x1b[0m\nusage')") == (
        "failed",
        "Exit status 1. error: no such flag",
    )
    assert run("say('half'); os.kill(os.getpid(), 9)")[0] == "failed"


KINDS = "thread.started turn.completed turn.failed error item.started item.completed assistant result system".split()
ITEMS = "agent_message file_change command_execution mcp_tool_call tool_use text".split()
WORDS = ["", "failed", "declined", "api_retry", "--yolo", "{", '{"error": [1]}', "\ud800", "\x1b[31m", "\0", "x" * 5000]
FIELDS = """thread_id session_id error message text changes path status command exit_code aggregated_output tool content
name input file_path subtype error_status attempt result permission_denials tool_name tool_input is_error errors"""


def odd_value(chance, depth):
    choices = [lambda: chance.choice(WORDS), lambda: chance.choice([None, True, 0, 3, 401, -1.5, 10**30, [], {}])]
    if depth:
        choices += [
            lambda: [odd_value(chance, depth - 1) for _ in range(2)],
            lambda: odd_object(chance, ITEMS, depth - 1),
        ]
    return chance.choice(choices)()


def odd_object(chance, kinds, depth):
    fields = {name: odd_value(chance, depth) for name in chance.sample(FIELDS.split(), 4 + 6 * depth)}
    return {"type": chance.choice([*kinds, None, []]), **fields}


@pytest.mark.parametrize("name", ["codex", "claude"])
def test_odd_events_never_keep_a_task_from_ending(home, team, name):
    hall, _, _ = team(name)
    (boss,) = agents(home, "boss")
    for seed in range(15):
        chance = random.Random(seed)
        events = [odd_object(chance, KINDS, 2) | {"item": odd_object(chance, ITEMS, 2)} for _ in range(20)]
        home.write("events", "\n".join(map(json.dumps, events)))
        ended = outcome(boss, task(hall, "t: print(open('events').read(), end=''); sys.exit()", name))
        assert "\x1b" not in (ended["result"] or ""), seed
    assert outcome(boss, task(hall, "t: end('still here')", name))["result"] == "still here"
