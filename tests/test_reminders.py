"""Reminders and timers: setting, repeating, moving and cancelling them, and how they arrive."""

import datetime
import re
import time

import pytest

from support import wait_for
from support.clock import DAY, HOUR, MINUTE, moment
from support.family import id_in, knows_zones, phone
from support.post import agents, ask, heard, restart, start_speakers, unread

SUM = ("calculate", {"expression": "1+1"})
IN_1970 = "1970-01-01 00:05Z"


def times(room):
    """The date and time of each waiting reminder."""
    return [re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d", line)[0] for line in room.waiting()]


def words(room):
    return [line.partition("]: ")[2] for line in room.waiting()]


# Setting


def test_a_reminder_comes_at_its_time_to_oneself_or_another(home, cloud):
    ann, bob = start_speakers(home, cloud, "ann", "bob")
    began = time.monotonic()
    ann.ok("remind", {"content": "tea", "in_seconds": 1})
    ann.ok("remind", {"content": "bins", "in_seconds": 1, "to": "BOB"})
    assert heard(ann, wait_seconds=15) == [("ann", "tea")]
    assert time.monotonic() - began >= 1
    assert heard(bob, wait_seconds=15) == [("ann", "bins")]
    assert ann.ok("remind", {"action": "list"}) == "No reminders."


def test_a_reminder_survives_a_kill_and_comes_once(home, cloud):
    (ann,) = start_speakers(home, cloud, "ann")
    ann.ok("remind", {"content": "next week", "in_seconds": 7 * 86400})
    ann.ok("remind", {"content": "tea", "in_seconds": 1})
    home.bridge.kill()
    agents(home, "codex", "qoder")  # Any of the three may deliver it.
    (ann,) = restart(home, cloud, ann)
    assert heard(ann, wait_seconds=15) == [("ann", "tea")]
    assert heard(ann, action="list_inbox") == [("ann", "tea")]
    assert ann.ok("remind", {"action": "list"}).endswith("]: next week")


def test_reminders_are_listed_by_time_and_recalled_by_their_maker(home):
    codex, qoder, claude = agents(home, "codex", "qoder", "claude")
    late = ask(codex, "remind", content="late", in_seconds=7200)["message_id"]
    soon = ask(codex, "remind", content="soon", in_seconds=3600, to="qoder")["message_id"]

    def waiting(client):
        return [reminder["message_id"] for reminder in ask(client, "remind", action="list")["reminders"]]

    assert (waiting(codex), waiting(qoder), waiting(claude)) == ([soon, late], [soon], [])
    assert unread(qoder) == []
    claude.fails("remind", {"action": "recall", "msg_id": soon})
    codex.fails("remind", {"action": "recall"})
    ask(codex, "remind", action="recall", msg_id=soon)
    ask(codex, "send_message", action="recall", msg_id=late)
    assert waiting(codex) == waiting(qoder) == []


def test_a_reminders_time_is_local_and_a_bare_clock_time_is_the_next_one(home):
    codex = home.mcp("--as", "codex", env={"TZ": "CST-8"})
    now = datetime.datetime.now(datetime.timezone(datetime.timedelta(hours=8))).replace(second=0, microsecond=0)
    hour, day = datetime.timedelta(hours=1), datetime.timedelta(days=1)
    cases = {
        f"{now + hour:%H:%M}": now + hour,
        f"{now - hour:%H:%M}": now - hour + day,
        f"{now + 30 * day:%Y-%m-%d %H:%M}": now + 30 * day,
        f"{now + day:%Y-%m-%dT%H:%M}Z": now + day + 8 * hour,
    }
    for at, due in cases.items():
        assert datetime.datetime.fromisoformat(ask(codex, "remind", content="x", at=at)["due"]) == due


def test_a_reminder_without_a_usable_time_or_recipient_is_refused(home):
    (codex,) = agents(home, "codex")
    for arguments, reason in [
        ({}, "either"),
        ({"at": "19:30", "in_seconds": 5}, "either"),
        ({"at": "teatime"}, "19:30"),
        ({"at": "25:61"}, "no such"),
        ({"at": "2001-01-01 10:00"}, "past"),
        ({"in_seconds": 1e18}, "ten years"),
        ({"in_seconds": 5, "to": "grandma"}, "no user"),
    ]:
        assert reason in codex.fails("remind", {"content": "x", **arguments})
    assert ask(codex, "remind", action="list")["reminders"] == []


def test_a_time_is_set_as_it_was_spoken_and_said_back(family):
    (hall,) = family.start("客厅", language="zh", now="2030-01-07 19:20")
    for at, said in {
        "明天早上七点半": "明天1月8日星期二 07:30",
        "下周一 08:00": "1月14日星期一 08:00",
        "01-20 09:00": "1月20日星期日 09:00",
        "2030-01-20": "1月20日星期日 09:00",
        "八点": "今天1月7日星期一 20:00",
        "半小时后": "30分钟后（今天1月7日星期一 19:50）",
    }.items():
        assert hall.remind("吃药", at).startswith(f"将在{said}提醒你：吃药")
    assert "现在是 2030-01-07 19:20，星期一" in hall.fails("remind", content="吃药", at="改天")


def test_whatever_stands_for_an_unused_argument_is_passed_over(family):
    (ann,) = family.start("ann")
    for blank in ("", " ", None, "null"):
        unused = dict.fromkeys(("to", "msg_id", "tool", "arguments"), blank)
        assert "remind you today, Monday 2030-01-07 19:00" in ann.remind("tea", "19:00", in_seconds=blank, **unused)
        assert "remind you in 10 min" in ann.remind("tea", blank, in_seconds="600", **unused)
    assert "19:00" in ann.remind("tea", "19:00", in_seconds=0)


def test_the_confirmation_says_how_it_will_arrive(family, web):
    dad, _ = phone(web, "dad", "follows = bob")
    ann, _ = family.start("ann", "bob", config=dad + "[agent codex]")
    for to, expected in {
        "": ["cannot ring"],
        "bob": ["cannot ring", "pushed to dad"],
        "dad": ["pushed to dad"],
        "codex": ["wait in the mailbox"],
    }.items():
        said = ann.remind("pills", "19:00", to=to)
        assert [way for way in ("cannot ring", "pushed to dad", "wait in the mailbox") if way in said] == expected
        assert "not running" not in said
    family.home.bridge.stop()
    assert "not running" in family.home.cli("call", "remind", '{"content":"x","at":"19:00","to":"dad"}').out


def test_there_is_room_for_a_hundred_and_then_for_one_when_one_goes(family):
    (ann,) = family.start("ann")
    keys = [id_in(ann.link.ok("remind", {"at": "19:00"})) for _ in range(100)]
    assert "100 waiting" in ann.fails("remind", at="19:00")
    ann.remind(at="20:00", msg_id=keys[0])
    ann.remind(action="recall", msg_id=keys[1])
    ann.remind(at="19:00")


# Repeats

REPEATS = {
    "每天八点": ("every day at 08:00", "2030-01-08 08:00", "2030-01-09 08:00", "2030-01-10 08:00"),
    "每周三 16:00": ("every Wednesday at 16:00", "2030-01-09 16:00", "2030-01-16 16:00", "2030-01-23 16:00"),
    "每周二和周四晚上七点": ("Tuesday, Thursday at 19:00", "2030-01-08 19:00", "2030-01-10 19:00", "2030-01-15 19:00"),
    "工作日早上七点": ("workdays are not known", *(f"2030-01-{day:02} 07:00" for day in (8, 9, 10, 11, 14))),
    "每月31号": ("its last day", "2030-01-31 09:00", "2030-02-28 09:00", "2030-03-31 09:00"),
    "每年3月8日": ("every year", "2030-03-08 09:00", "2031-03-08 09:00", "2032-03-08 09:00"),
    "每年农历八月十五": ("lunar month 8, day 15", "2030-09-12 09:00", "2031-10-01 09:00", "2032-09-19 09:00"),
}


@pytest.mark.parametrize("at", REPEATS, ids="daily weekly two-days workdays monthly yearly lunar".split())
def test_a_repeat_comes_each_time_and_never_early(family, at):
    (ann,), (how_often, *dues) = family.start("ann"), REPEATS[at]
    assert how_often in ann.remind("pills", at)
    for due in dues:
        family.clock.advance(moment(due) - family.clock.now() - MINUTE)
        assert (times(ann), ann.mail()) == ([due], [])
        family.clock.advance(MINUTE)
        assert ann.mail() == ["pills"]
    assert how_often in ann.waiting()[0]


def test_an_agent_is_told_of_a_repeat_only_where_there_is_one(family):
    family.start("ann", config="[agent codex]")
    (codex,) = agents(family.home, "codex")
    assert "repeat" not in ask(codex, "remind", content="x", at="tomorrow 8:00")
    daily = ask(codex, "remind", content="x", at="every day at 8:00")
    assert (daily["due"], daily["repeat"]) == ("2030-01-08T00:00:00Z", "every day at 08:00")


@pytest.mark.parametrize("is_the_machines", [False, True])
@pytest.mark.parametrize(
    "at, dues",
    [
        ("8:00 am", ["2030-03-09 08:00-05:00", "2030-03-10 08:00-04:00", "2030-03-11 08:00-04:00"]),
        ("2:30 am", ["2030-03-09 02:30-05:00", "2030-03-10 03:30-04:00", "2030-03-11 02:30-04:00"]),
        ("1:30 am", ["2030-11-02 01:30-04:00", "2030-11-03 01:30-04:00", "2030-11-04 01:30-05:00"]),
    ],
    ids=["ordinary hour", "skipped hour", "doubled hour"],
)
def test_a_repeat_keeps_its_wall_time_when_the_clocks_change(family, at, dues, is_the_machines):
    if is_the_machines:
        family.home.env["TZ"] = "EST5EDT,M3.2.0,M11.1.0"
    elif not knows_zones(family.home):
        pytest.skip("this Python knows no zone by name")
    settings = "" if is_the_machines else "timezone = America/New_York"
    (ann,) = family.start("ann", settings=settings, now=dues[0][:11] + "00:10" + dues[0][16:])
    ann.remind("pills", f"every day at {at}")
    for due in dues:
        family.clock.advance(moment(due) - family.clock.now() - MINUTE)
        assert ann.mail() == []
        family.clock.advance(MINUTE)
        assert ann.mail() == ["pills"]


def test_a_repeat_comes_once_after_downtime_and_goes_on(family):
    (ann,) = family.start("ann")
    ann.remind("pills", "每天八点")
    family.home.bridge.kill()
    family.clock.advance(10 * DAY)
    family.restart()
    assert (ann.mail(), times(ann)) == (["pills"], ["2030-01-18 08:00"])


def test_a_repeat_does_not_come_again_when_the_clock_steps_back(family):
    (ann,) = family.start("ann")
    ann.remind("pills", "每天八点")
    family.clock.advance_to("2030-01-08 08:00")
    assert ann.mail() == ["pills"]
    family.clock.step(-HOUR)
    ann.waiting()
    family.clock.advance(2 * HOUR)
    assert ann.mail() == []


def test_only_the_last_three_of_a_repeat_stay_unread(family):
    ann, bob = family.start("ann", "bob")
    ann.ok("send_message", to="bob", content="hello")
    ann.remind("pills", "每天八点", to="bob")
    for _ in range(6):
        family.clock.advance(DAY)
        ann.waiting()
    assert re.findall(r"\[(01-\d\d) ", bob.ok("read_messages")) == ["01-07", "01-11", "01-12", "01-13"]


def test_the_outbox_does_not_call_a_repeat_read_that_no_one_heard(family):
    ann, _ = family.start("ann", "grandma")
    ann.remind("pills", "每天八点", to="grandma")
    for _ in range(5):
        family.clock.advance(DAY)
        ann.waiting()
    assert " read]" not in ann.ok("read_messages", action="list_outbox")


# Timers


def test_a_timer_needs_no_words_and_the_list_says_what_is_left(family):
    (ann,) = family.start("ann")
    assert "in 10 min" in ann.remind(in_seconds="600")
    family.clock.advance(4 * MINUTE)
    assert re.search(r"in (6 min|5 min \d+ s) ", ann.waiting()[0])
    assert ann.mail() == []
    family.clock.advance(6 * MINUTE)
    assert ann.mail() == ["Time is up (10 min)"]


@pytest.mark.parametrize("step", [3 * HOUR, -3 * HOUR])
def test_a_clock_step_moves_no_timer_and_no_time_of_day(family, step):
    (ann,) = family.start("ann")
    ann.remind("eggs", "十分钟后")
    ann.remind("dinner", "19:00")
    family.clock.step(step)
    assert ann.mail() == []
    family.clock.advance(9 * MINUTE)
    assert ann.mail() == []
    family.clock.advance(MINUTE)
    assert (ann.mail(), times(ann)) == (["eggs"], ["2030-01-07 19:00"])


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_timer_that_was_set_in_1970_keeps_its_length(family, is_restarted):
    (ann,) = family.start("ann", now=IN_1970)
    assert "1970" not in ann.remind("oven", in_seconds=7200)
    if is_restarted:
        family.home.bridge.kill()
    family.clock.advance(HOUR)
    family.clock.step_to("2030-01-07 10:00")
    if is_restarted:
        family.restart()
    assert ann.mail() == []
    family.clock.advance(59 * MINUTE)
    assert ann.mail() == []
    family.clock.advance(MINUTE)
    assert "[01-07 1" in ann.ok("read_messages")


def test_a_time_of_day_is_refused_until_the_clock_is_set(family):
    (ann,) = family.start("ann", now=IN_1970)
    for at in ("19:30", "明天早上七点", "每天八点", "2030-01-31 19:30"):
        assert "clock is not set" in ann.fails("remind", content="x", at=at)
    assert "clock is not set" in ann.fails("get_current_time")
    assert "1970" not in ann.fails("remind", content="x", at="teatime")
    family.clock.step_to("2030-01-07 10:00")
    assert "2030-01-07 19:30" in ann.remind("x", "19:30")


# Moving


@pytest.mark.parametrize(
    "at, to, due, repeat",
    [
        ("周五下午三点", "四点", "2030-01-11 16:00", ""),
        ("周五下午三点", "周六", "2030-01-12 15:00", ""),
        ("周五下午三点", "推迟半小时", "2030-01-11 15:30", ""),
        ("周五下午三点", "明天上午九点", "2030-01-08 09:00", ""),
        ("每天晚上八点", "九点", "2030-01-07 21:00", "every day at 21:00"),
        ("每周三 16:00", "每周四", "2030-01-10 16:00", "every Thursday at 16:00"),
        ("明天早上七点", "每天", "2030-01-08 07:00", "every day at 07:00"),
    ],
    ids="hour day shift both repeat-hour repeat-day becomes-repeat".split(),
)
def test_a_move_keeps_what_it_does_not_say(family, at, to, due, repeat):
    (ann,) = family.start("ann")
    ann.remind("给妈妈打电话", at)
    ann.remind("交电费", "2031-01-01")
    said = ann.remind("打电话的提醒", to, action="move")
    assert said.startswith("Changed.") and due in said and repeat in said and ("repeats" in said) == bool(repeat)
    assert (times(ann), words(ann)) == ([due, "2031-01-01 09:00"], ["给妈妈打电话", "交电费"])


@pytest.mark.parametrize("to", ["明天早上七点", "明天早上九点"], ids=["earlier", "later"])
def test_a_repeat_that_is_moved_for_one_day_comes_once_that_day(family, to):
    (ann,) = family.start("ann")
    ann.remind("pills", "每天早上八点")
    ann.remind("pills", to, action="move")
    came = []
    for hour in (7, 8, 9):
        family.clock.advance_to(f"2030-01-08 0{hour}:00")
        came += ann.mail()
    assert (came, times(ann)) == (["pills"], ["2030-01-09 08:00"])


def test_setting_with_an_id_changes_that_reminder(family):
    ann, bob = family.start("ann", "bob")
    key = id_in(ann.remind("tea", "tomorrow 16:00"))
    assert id_in(ann.remind("tea", "tomorrow 17:00", action="set", msg_id=key)) == key
    ann.remind("coffee", msg_id=key)
    ann.remind(to="bob", msg_id=key)
    assert ann.waiting() == ["To bob [tomorrow, Tuesday 2030-01-08 17:00]: coffee"]
    assert "No such reminder" in ann.fails("remind", content="x", at="19:00", msg_id="msg_000000000000")
    family.clock.advance_to("2030-01-08 17:00")
    assert (ann.mail(), bob.mail()) == ([], ["coffee"])


def test_a_move_by_id_with_a_few_of_its_words_keeps_all_of_them(family):
    (ann,) = family.start("ann")
    key = id_in(ann.remind("饭后吃两片降压药", "19:00"))
    ann.remind("降压药", "20:00", action="move", msg_id=key)
    assert words(ann) == ["饭后吃两片降压药"]


def test_a_move_that_is_refused_changes_nothing(family):
    (ann,) = family.start("ann")
    ann.remind("tea", "19:00")
    for at in ("", "teatime", "yesterday 8:00"):
        ann.fails("remind", action="move", content="tea", at=at)
    assert times(ann) == ["2030-01-07 19:00"]


# Cancelling


def test_several_that_fit_are_named_and_none_is_touched(family):
    (ann,) = family.start("ann")
    keys = [id_in(ann.remind(content, at)) for content, at in [("吃降压药", "12:00"), ("吃感冒药", "19:00")]]
    ann.remind("交电费", "20:00")
    for arguments in ({"action": "recall"}, {"action": "move", "at": "21:00"}):
        said = ann.fails("remind", content="吃药", **arguments)
        assert all(each in said for each in ("吃降压药", "吃感冒药", *keys)) and "电费" not in said
    assert "交电费" in ann.fails("remind", action="recall", content="浇花")
    ann.fails("remind", action="recall")
    assert "吃感冒药" in ann.remind("吃药", "晚上七点", action="recall")
    assert words(ann) == ["吃降压药", "交电费"]


def test_a_timer_and_an_alarm_are_cancelled_by_those_names(family):
    (hall,) = family.start("客厅", language="zh")
    hall.remind("交电费", "20:00")
    for name, at in [("倒计时", "十分钟后"), ("闹钟", "明天早上七点")]:
        hall.remind(at=at)
        assert hall.remind(name, action="recall").startswith("已取消")
        assert words(hall) == ["交电费"]


def test_a_reminder_is_cancelled_by_the_time_that_it_was_set_with(family):
    (ann,) = family.start("ann")
    ann.remind("bins", "20:00")
    for at in ("明天早上七点半", "每周三 16:00"):
        ann.remind("pills", at)
        ann.remind("pills", at, action="recall")
        assert words(ann) == ["bins"]


def test_all_are_cancelled_at_once_but_not_those_of_others(family):
    ann, bob = family.start("ann", "bob")
    ann.remind("tea", "19:00")
    ann.remind("pills", "每天八点", to="bob")
    bob.remind("bins", "20:00")
    said = ann.remind(action="recall", msg_id="all")
    assert "tea" in said and "pills" in said
    assert (words(ann), words(bob)) == ([], ["bins"])
    assert ann.remind(action="recall", msg_id="all") == "No reminders."


@pytest.mark.parametrize("by", ["content", "msg_id", "all"])
def test_a_receiver_cancels_only_for_themselves(family, by):
    ann, bob, cy = family.start("ann", "bob", "cy")
    key = id_in(ann.remind("dinner", "19:00", to="bob and cy"))
    bob.fails("remind", action="move", content="dinner", at="20:00")
    bob.fails("remind", action="recall", content="dinner", to="cy")
    which = {"content": {"content": "dinner"}, "msg_id": {"msg_id": key}, "all": {"msg_id": "all"}}[by]
    assert "To bob [" in bob.remind(action="recall", **which)
    family.clock.advance_to("2030-01-07 19:00")
    assert (ann.mail(), bob.mail(), cy.mail()) == ([], [], ["dinner"])


def test_no_one_else_sees_moves_or_cancels_a_reminder(family):
    ann, bob = family.start("ann", "bob")
    key = id_in(ann.remind("buy bob's present", "19:00"))
    for arguments in ({"action": "recall"}, {"action": "move", "at": "20:00"}):
        for which in ({"msg_id": key}, {"content": "buy"}, {"to": "ann"}):
            assert "present" not in bob.fails("remind", **arguments, **which)
    assert (bob.waiting(), times(ann)) == ([], ["2030-01-07 19:00"])


# Arriving


@pytest.mark.parametrize("to", ["所有人", "全家", "all"], ids=["everyone", "family", "all"])
def test_a_reminder_for_everyone_reaches_each_speaker_and_contact_and_no_agent(family, web, to):
    dad, pushes = phone(web, "dad", "follows = ann")
    ann, bob = family.start("ann", "bob", config=dad + "[agent codex]")
    assert "codex" not in ann.remind("dinner", "19:00", to=to)
    family.clock.advance_to("2030-01-07 19:00")
    assert ann.mail() == bob.mail() == ["dinner"]
    ann.ok("send_message", to="dad", content="after it")
    wait_for(lambda: "after it" in str(pushes))
    assert len(pushes) == 2 and "dinner" in str(pushes[0])
    assert unread(*agents(family.home, "codex")) == []


def test_the_words_of_a_due_reminder_lead_one_result_and_it_stays_unread(family):
    (ann,) = family.start("ann")
    ann.remind("take the pills", "10:30")
    family.clock.advance(HOUR)
    assert not ann.link.fails("calculate", {"expression": "1/0"}).startswith("[")
    assert ann.link.ok(*SUM).startswith("[Reminder, due 01-07 10:30 take the pills]\n1+1 = 2")
    assert ann.link.ok(*SUM) == "1+1 = 2"
    family.clock.advance(2 * MINUTE)
    assert ann.link.ok(*SUM).startswith("1+1 = 2\n[You have 1 unread")
    assert ann.mail() == ["take the pills"]


def test_an_agents_json_is_not_led_by_a_reminder(family):
    family.start("ann", config="[agent codex]")
    (codex,) = agents(family.home, "codex")
    ask(codex, "remind", content="stand up", in_seconds=600)
    family.clock.advance(HOUR)
    first, second = codex.call("remind", {"action": "list"})["content"]
    assert first["text"] == '{"reminders":[]}' and "stand up" in second["text"]


def test_the_words_of_reminders_fit_within_the_limit_of_a_result(family):
    (ann,) = family.start("ann", keys={"ann": "max_result_bytes = 1024"})
    for size in (1, 400, 500, 600, 700, 3000):
        for _ in range(3):
            ann.remind('记得"吃药"\\' * 100, in_seconds=60)
        family.clock.advance(2 * MINUTE)
        text = ann.link.ok("base64_encode", {"text": "x" * size})
        assert text.startswith("[Reminder, due") and "记得" in text and text.endswith("Call read_messages.]")
        assert len(ann.link.received[-1].encode()) <= 1024


# One time of a repeat. It is Monday 2030-01-07 at 10:00.


def arrivals(family, room, count):
    """When the next reminders come."""
    seen = []
    for _ in range(count):
        seen.append(times(room)[0])
        family.clock.advance_to(seen[-1])
        assert len(room.mail()) == 1
    return [when[5:] for when in seen]


@pytest.mark.parametrize(
    ("repeat", "change", "coming"),
    [
        ("每天早上八点", "后天九点", ["01-08 08:00", "01-09 09:00", "01-10 08:00"]),
        ("每天晚上九点", "明天晚上八点", ["01-07 21:00", "01-08 20:00", "01-09 21:00"]),
        ("每周六下午四点", "这周五", ["01-11 16:00", "01-19 16:00"]),
        ("每周六下午四点", "下周五", ["01-12 16:00", "01-18 16:00", "01-26 16:00"]),
        ("每天中午", "晚半小时", ["01-07 12:30", "01-08 12:00"]),
        ("每周三九点", "周四", ["01-10 09:00", "01-17 09:00"]),
        ("每月9号", "10号", ["01-10 09:00", "02-10 09:00"]),
        ("每年3月8日", "3月9日", ["03-09 09:00", "03-09 09:00"]),
    ],
)
def test_a_repeat_is_moved_once_or_for_good_and_no_time_is_lost_or_doubled(family, repeat, change, coming):
    (ann,) = family.start("ann")
    ann.remind("pills", repeat)
    ann.remind("pills", change, action="move")
    assert arrivals(family, ann, len(coming)) == coming


def test_cancelling_a_day_of_a_repeat_skips_only_that_day(family):
    (ann,) = family.start("ann")
    ann.remind("pills", "每天八点")
    assert "not on 01-09 08:00" in ann.remind("pills", "后天", action="recall")
    assert arrivals(family, ann, 2) == ["01-08 08:00", "01-10 08:00"]


def test_putting_off_a_repeat_that_has_just_come_means_that_time(family):
    (ann,) = family.start("ann")
    ann.remind("pills", "每天晚上八点")
    arrivals(family, ann, 1)
    ann.remind("pills", "推迟十分钟", action="move")
    assert arrivals(family, ann, 2) == ["01-07 20:10", "01-08 20:00"]


def test_a_list_for_a_day_has_its_repeats_and_one_that_finds_nothing_shows_all(family):
    (ann,) = family.start("ann")
    for content, at in (("get up", "明天七点"), ("pills", "每天八点"), ("bins", "今晚")):
        ann.remind(content, at)
    found = {
        at: [line.partition("]: ")[2] for line in ann.waiting(at=at)] for at in ("今天", "明天早上", "周四", "本周")
    }
    assert list(found.values()) == [["bins"], ["get up", "pills"], ["pills"], ["bins", "get up", "pills"]]
    assert len(ann.waiting(content="还剩多久")) == 3


def test_a_second_reminder_with_the_same_words_names_the_first(family):
    (ann,) = family.start("ann")
    ann.remind("fetch the children", "16:00")
    assert re.search("Another.*16:00", ann.remind("fetch the children", "in 7 hours", in_seconds=7 * HOUR))
