"""A tool that is run later: with its creator's permissions, at most once, and never silently failing."""

import json

import pytest

from support import fake_server, stays, wait_for
from support.clock import DAY, MINUTE
from support.family import id_in
from support.post import agents, ask, script, send, stored

LAMP = {
    "name": "lamp",
    "description": "Switch the lamp.",
    "inputSchema": {
        "type": "object",
        "properties": {"on": {"type": "boolean"}, "level": {"type": "integer"}},
        "required": ["on"],
    },
}
OFF = {"tool": "fake_lamp", "arguments": {"on": False}}


class Upstream:
    def __init__(self, home):
        self._record, self.broken = home.write("record", ""), home.path / "broken"
        tools = home.write("tools.json", json.dumps([LAMP]))
        command = fake_server("--record", self._record, "--tools-file", tools, "--fail-while", self.broken)
        self.section = f"[upstream fake]\ncommand = {command}\n"

    def calls(self):
        """The arguments of each call that has reached it."""
        messages = map(json.loads, self._record.read_text().split("\n")[:-1])
        return [each["params"].get("arguments", {}) for each in messages if each.get("method") == "tools/call"]


@pytest.fixture
def fake(home):
    return Upstream(home)


@pytest.fixture
def ann(family, fake):
    room, _ = family.start("ann", "bob", config=fake.section)
    wait_for(lambda: "fake_lamp" in room.link.tools())
    return room


def pass_time(family, room, seconds):
    """Let time pass until a call is due, and wait until the bridge has seen it through."""
    family.clock.advance(seconds)
    room.waiting()
    wait_for(lambda: not stored(family.home, "reminders/*running*"), "the call to end")


def test_an_upstreams_tool_runs_at_its_time_with_its_arguments_put_right(family, fake, ann):
    said = ann.remind("关灯", "半小时后", tool="fake_lamp", arguments='{"on": "false", "level": "30"}')
    assert said.startswith("Will run fake_lamp in 30 min") and "only if it fails" in said
    assert ann.waiting()[0].startswith("Run fake_lamp [")
    pass_time(family, ann, 29 * MINUTE)
    assert fake.calls() == []
    pass_time(family, ann, MINUTE)
    assert (fake.calls(), ann.waiting(), ann.mail()) == ([{"on": False, "level": 30}], [], [])


def test_it_runs_with_no_speaker_connected(family, cloud, fake, ann):
    ann.remind(in_seconds=60, **OFF)
    cloud.stop()
    family.clock.advance(MINUTE)
    wait_for(fake.calls)


def test_a_built_in_runs_as_whoever_set_it(family):
    ann, bob = family.start("ann", "bob")
    ann.remind(in_seconds=60, tool="add_note", arguments={"content": "mine", "list": ""})
    inner = {"name": "send_message", "arguments": {"to": "bob", "content": "time to go"}}
    assert "Will run send_message" in ann.remind(in_seconds=60, tool="call_tool", arguments=inner)
    pass_time(family, ann, MINUTE)
    assert "mine" in ann.ok("list_notes") and "mine" not in bob.ok("list_notes")
    assert bob.ok("read_messages").startswith("From ann")


def test_a_declared_tool_runs(family, home):
    command = script(home, "mark.py", "import sys\nopen(sys.argv[1], 'a').write(sys.argv[2])")
    marks = home.write("marks", "")
    (ann,) = family.start("ann", config=f"[tool mark]\ncommand = {command} {marks} {{level}}\narg.level = Level")
    ann.remind(at="19:00", tool="mark", arguments={"level": 30})
    pass_time(family, ann, 9 * 60 * MINUTE)
    assert (marks.read_text(), ann.mail()) == ("30", [])


def test_what_could_not_be_called_now_is_not_set(family, fake):
    (ann,) = family.start("ann", config=fake.section, keys={"ann": "tools = *, -fake_echo"})
    wait_for(lambda: "fake_lamp" in ann.link.tools())
    for arguments, reason in [
        ({"tool": "fake_echo"}, "no tool"),
        ({"tool": "call_tool", "arguments": {"name": "fake_echo"}}, "no tool"),
        ({"tool": "run_command", "arguments": {"command": "true"}}, "no tool"),
        ({"tool": "self.light.turn_off"}, "no tool"),
        ({"tool": "add_note"}, "content"),
        ({"tool": "fake_lamp", "arguments": {"level": 3}}, "on"),
        ({"tool": "read_messages"}, "cannot be run later"),
        ({"tool": "remind", "arguments": {"in_seconds": 1}}, "cannot be run later"),
        ({"arguments": {"on": False}}, "needs tool"),
        ({**OFF, "to": "admin"}, "`to`"),
    ]:
        assert reason in ann.fails("remind", in_seconds=60, **arguments)
    assert ann.waiting() == []


def test_an_agent_has_later_only_the_tools_that_it_has_now(family, fake, ann):
    codex, qoder = family.home.mcp("--as", "codex", "--tools", "fake_lamp"), family.home.mcp("--as", "qoder")
    wait_for(lambda: "fake_lamp" in codex.tools())
    qoder.fails("remind", {"in_seconds": 60, **OFF})
    assert ask(codex, "remind", in_seconds=60, **OFF)["tool"] == "fake_lamp"
    codex.close()
    pass_time(family, ann, MINUTE)
    assert fake.calls() == [{"on": False}]


@pytest.mark.parametrize("change", ["tools = *, -fake_lamp", "enabled = no"])
def test_what_was_taken_away_meanwhile_is_not_run(family, fake, change):
    ann, bob = family.start("ann", "bob", config=fake.section)
    wait_for(lambda: "fake_lamp" in ann.link.tools())
    ann.remind("lights", in_seconds=60, **OFF)
    family.configure(fake.section, keys={"ann": change})
    pass_time(family, bob, MINUTE)
    assert fake.calls() == []
    family.home.bridge.stop()
    family.configure(fake.section)
    assert "lights" in family.home.cli("call", "read_messages", "--as", "ann").out


def test_the_call_of_someone_who_was_removed_is_not_run(family, fake):
    ann, bob = family.start("ann", "bob", config=fake.section)
    wait_for(lambda: "fake_lamp" in ann.link.tools())
    ann.remind(at="每天10:01", **OFF)
    family.home.cli("remove", "ann")
    pass_time(family, bob, MINUTE)
    assert fake.calls() == []
    assert stored(family.home, "reminders/*.json") == [], "no one is left who could cancel it"


def test_a_call_that_a_kill_cut_short_is_not_made_again_and_its_outcome_is_unknown(family, fake, ann):
    ann.remind("slow job", in_seconds=60, tool="fake_sleep", arguments={"seconds": 600})
    family.clock.advance(MINUTE)
    wait_for(fake.calls)
    family.home.bridge.kill()
    family.restart()
    (told,) = ann.mail(wait_seconds=15)
    assert "slow job" in told and "may or may not have run" in told
    assert "failed" not in told
    ann.ok("fake_echo", text="up again")
    assert (fake.calls(), ann.waiting()) == ([{"seconds": 600}, {"text": "up again"}], [])


@pytest.mark.parametrize("late, is_run", [(4, True), (6, False)])
def test_over_five_minutes_late_it_is_not_run_and_that_comes_as_mail(family, fake, ann, late, is_run):
    ann.remind("lights", "10:30", **OFF)
    family.home.bridge.kill()
    family.clock.advance((30 + late) * MINUTE)
    family.restart()
    pass_time(family, ann, 0)
    assert len(fake.calls()) == is_run
    assert ["lights" in told and "not run" in told for told in ann.mail()] == [True] * (not is_run)


@pytest.mark.parametrize("tool, why", [("fake_fail", "it failed"), ("fake_refuse", "refused"), ("fake_crash", "fake")])
def test_a_failure_comes_as_mail_and_is_not_tried_again(family, fake, ann, tool, why):
    ann.remind("lights", in_seconds=60, tool=tool)
    pass_time(family, ann, MINUTE)
    (told,) = ann.mail()
    assert "lights" in told and why in told
    pass_time(family, ann, MINUTE)
    assert len(fake.calls()) == 1


def test_an_upstream_that_is_down_when_it_is_due_is_named(family, fake, ann):
    ann.remind("lights", in_seconds=60, **OFF)
    family.home.bridge.kill()
    fake.broken.touch()
    family.restart()
    pass_time(family, ann, MINUTE)
    assert "fake is not available" in ann.mail()[0]


def test_a_repeating_call_runs_each_day_also_after_a_miss(family, fake, ann):
    assert "every day at 22:00" in ann.remind("lights", "每天晚上十点", **OFF)
    for seconds, count in [(DAY / 2, 1), (DAY, 2), (DAY + 10 * MINUTE, 2), (DAY - 10 * MINUTE, 3)]:
        pass_time(family, ann, seconds)
        assert len(fake.calls()) == count
    (told,) = ann.mail()
    assert "01-09 22:00" in told and "not run" in told


def test_a_repeating_call_that_is_on_time_runs_although_an_earlier_one_was_missed(family, fake, ann):
    ann.remind("lights", "每天晚上十点", **OFF)
    family.home.bridge.kill()
    family.clock.advance_to("2030-01-10 22:01")
    family.restart()
    assert "not run" in ann.mail(wait_seconds=15)[0]
    pass_time(family, ann, 0)
    assert len(fake.calls()) == 1


def test_it_is_moved_and_cancelled_like_a_reminder(family, fake, ann):
    ann.remind("关灯", "十分钟后", **OFF)
    key = id_in(ann.remind("开灯", "十分钟后", tool="fake_lamp", arguments={"on": True}))
    assert "Will run fake_lamp in 20 min" in ann.remind("关灯", "二十分钟后", action="move")
    ann.remind(action="recall", msg_id=key)
    pass_time(family, ann, 10 * MINUTE)
    assert fake.calls() == []
    pass_time(family, ann, 10 * MINUTE)
    assert fake.calls() == [{"on": False}]


def test_a_move_may_say_again_what_it_runs(family, fake, ann):
    key = id_in(ann.remind("关灯", "十分钟后", **OFF))
    ann.remind("关灯", "二十分钟后", msg_id=key, **OFF)
    ann.fails("remind", at="半小时后", msg_id=key, tool="fake_lamp", arguments={"on": True})
    pass_time(family, ann, 20 * MINUTE)
    assert fake.calls() == [{"on": False}]


def test_only_the_running_bridge_makes_them(family, fake, ann):
    family.home.bridge.stop()
    arguments = json.dumps({"in_seconds": 60, "tool": "add_note", "arguments": {"content": "made"}})
    assert "not running" in family.home.cli("call", "remind", arguments, "--as", "ann").out
    family.clock.advance(MINUTE)
    codex, qoder = agents(family.home, "codex", "qoder")
    send(codex, "qoder", "the post office is open")
    stays(lambda: not stored(family.home, "notes/*/*.json"), 0.5)
    family.restart()
    pass_time(family, ann, 0)
    assert ann.ok("list_notes").count("made") == 1


def test_a_slow_call_holds_up_no_other(family, fake, ann):
    ann.remind(in_seconds=50, tool="fake_sleep", arguments={"seconds": 600})
    ann.remind(in_seconds=55, **OFF)
    ann.remind("tea", in_seconds=60)
    family.clock.advance(MINUTE)
    wait_for(lambda: len(fake.calls()) == 2)
    assert ann.mail() == ["tea"]


def test_a_call_uses_up_no_news_of_a_reminder(family, fake, ann):
    ann.remind("tea", in_seconds=50)
    ann.remind(in_seconds=60, **OFF)
    family.clock.advance(MINUTE)
    wait_for(lambda: fake.calls() and not stored(family.home, "reminders/*.json"))
    assert "tea]\n1+1" in ann.link.ok("calculate", {"expression": "1+1"})
