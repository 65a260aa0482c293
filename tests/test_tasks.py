"""Tasks: who may move them where, and who hears of it."""

import pytest

from support.post import agents, ask, give, heard, start_speakers, texts, unread


@pytest.fixture
def pair(home):
    return agents(home, "codex", "qoder")


def test_a_task_goes_from_pending_through_running_to_its_creator(pair):
    codex, qoder = pair
    extra = {"conversation_id": "c1", "reply_to": "msg_0", "metadata": {"repo": "fw"}}
    task = ask(codex, "create_task", **{"from": "qoder"}, to="qoder", message="check", expects_response=True, **extra)
    key = task["task_id"]
    assert key.startswith("task-")
    assert task.items() >= {"from": "codex", "to": "qoder", "status": "pending", "result": None, **extra}.items()
    (letter,) = ask(qoder, "get_messages")["messages"]
    assert letter.items() >= {"type": "task", "task_id": key, "message": "check", "status": "pending", **extra}.items()

    ask(qoder, "reply_task", task_id=key, status="running", message="halfway")
    task = ask(codex, "get_task", task_id=key)
    assert (task["status"], task["result"]) == ("running", "halfway")
    assert unread(codex) == []

    ask(qoder, "reply_task", task_id=key, status="completed", message="fixed", metadata={"commit": "abc"})
    task = ask(codex, "get_task", task_id=key)
    assert (task["status"], task["result"], task["result_metadata"]) == ("completed", "fixed", {"commit": "abc"})
    (told,) = ask(codex, "get_messages", conversation_id="c1")["messages"]
    expected = {"from": "qoder", "task_id": key, "message": "completed: fixed", "reply_to": letter["message_id"]}
    assert told.items() >= expected.items()


def test_a_task_may_end_from_pending_and_then_stays_ended(pair):
    codex, qoder = pair
    for ending in ("completed", "failed", "cancelled"):
        key = give(codex, "qoder", "quick")
        ask(qoder, "reply_task", task_id=key, status=ending, message="first word")
        for status in ("running", "completed", "failed", "cancelled"):
            assert f"already ended as {ending}" in qoder.fails("reply_task", {"task_id": key, "status": status})
        codex.fails("reply_task", {"task_id": key, "status": "cancelled"})
        task = ask(codex, "get_task", task_id=key)
        assert (task["status"], task["result"]) == (ending, "first word")
        assert unread(codex) == [f"{ending}: first word"]


def test_only_the_assignee_reports_and_only_the_creator_may_also_cancel(home):
    codex, qoder, claude = agents(home, "codex", "qoder", "claude")
    key = give(codex, "qoder", "check")
    for status in ("running", "completed", "failed"):
        assert "Only qoder" in codex.fails("reply_task", {"task_id": key, "status": status, "from": "qoder"})
    for status in ("completed", "cancelled"):
        claude.fails("reply_task", {"task_id": key, "status": status})
    claude.fails("get_task", {"task_id": key})
    assert ask(claude, "get_task")["tasks"] == []

    ask(qoder, "reply_task", task_id=key, status="running")
    qoder.fails("reply_task", {"task_id": key, "status": "pending"})
    assert ask(codex, "reply_task", task_id=key, status="cancelled", message="never mind")["status"] == "cancelled"
    assert unread(qoder) == ["cancelled: never mind"]


def test_racing_reports_end_a_task_once(home):
    codex, *copies = agents(home, "codex", "qoder", "qoder", "qoder")
    for _ in range(5):
        key = give(codex, "qoder", "race")
        calls = [
            copy.begin_call("reply_task", {"task_id": key, "status": "completed", "message": str(number)})
            for number, copy in enumerate(copies)
        ]
        (winner,) = [n for n, copy in enumerate(copies) if not copy.end_call(calls[n]).is_error]
        assert unread(codex) == [f"completed: {winner}"]


def test_a_task_needs_one_real_assignee_and_a_real_id(home):
    codex, _, _ = agents(home, "codex", "qoder", "claude")
    assert "one user" in codex.fails("create_task", {"to": "all", "message": "x"})
    assert "qoder" in codex.fails("create_task", {"to": "gemini", "message": "x"})
    assert "empty" in codex.fails("create_task", {"to": "qoder", "message": " "})
    assert "no task" in codex.fails("get_task", {"task_id": "task-0"})
    assert "no task" in codex.fails("reply_task", {"task_id": "task-0", "status": "completed"})
    assert ask(codex, "get_task")["tasks"] == []


def test_a_creator_that_expects_no_response_gets_no_message(pair):
    codex, qoder = pair
    key = give(codex, "qoder", "fire and forget", expects_response=False)
    ask(qoder, "reply_task", task_id=key, status="completed")
    assert unread(codex) == []
    assert ask(codex, "get_task", task_id=key)["status"] == "completed"


def test_an_outcome_reaches_a_full_mailbox(home):
    home.configure("[bridge]\nmailbox_size = 1")
    codex, qoder = agents(home, "codex", "qoder")
    key = give(codex, "qoder", "check")
    ask(qoder, "send_message", to="codex", message="fills it")
    ask(qoder, "reply_task", task_id=key, status="completed", message="done")
    assert unread(codex) == ["fills it", "completed: done"]


def test_speakers_give_follow_and_do_tasks(home, cloud):
    (hall,) = start_speakers(home, cloud, "hall", expect=["codex"])
    (codex,) = agents(home, "codex")
    key = give(hall, "Codex", "fix the failing test")
    assert hall.ok("get_task").startswith(f"{key} pending (hall → codex): fix the failing test\ncodex is not woken")
    ask(codex, "reply_task", task_id=key, status="completed", message="a typo")
    assert heard(hall) == [("codex", "completed: a typo")]
    assert hall.ok("get_task", {"task_id": key}).endswith(
        "completed (hall → codex): fix the failing test\nResult: a typo"
    )

    key = give(codex, "hall", "ask whether to deploy")
    assert f"task {key}]: ask whether to deploy" in hall.ok("read_messages")
    hall.ok("reply_task", {"task_id": key, "status": "completed", "message": "yes"})
    assert texts(ask(codex, "get_messages", unread_only=True)) == ["completed: yes"]


def test_the_oldest_ended_tasks_are_pruned_and_open_ones_never(pair):
    codex, qoder = pair
    still_open, ends_last = give(codex, "qoder", "open"), give(codex, "qoder", "slow")
    keys = []
    for number in range(205):
        keys.append(give(codex, "qoder", str(number), expects_response=False))
        ask(qoder, "reply_task", task_id=keys[-1], status="completed")
    ask(qoder, "reply_task", task_id=ends_last, status="failed")
    assert [key for key in keys if codex.call("get_task", {"task_id": key}).is_error] == keys[:6]
    assert ask(codex, "get_task", task_id=still_open)["status"] == "pending"
    assert ask(codex, "get_task", task_id=ends_last)["status"] == "failed"


def test_one_creator_may_have_a_hundred_open_tasks(pair):
    codex, _ = pair
    keys = [give(codex, "qoder", "x") for _ in range(100)]
    assert "100" in codex.fails("create_task", {"to": "qoder", "message": "x"})
    ask(codex, "reply_task", task_id=keys[0], status="cancelled")
    assert give(codex, "qoder", "x") not in keys
