"""The family's time zone, and what day it is."""

import os
import re
import time

import pytest

from support import wait_for
from support.clock import Clock, moment
from support.family import knows_zones
from support.post import call_as


def now_at(home, *settings, machine="UTC0", **arguments):
    home.configure("[bridge]", *settings)
    home.env["TZ"] = machine
    return call_as(home, "admin", "get_current_time", **arguments)


@pytest.mark.parametrize(
    "settings, machine, shown",
    [
        ("language = zh", "UTC0", "2030-01-07 10:00"),
        ("language = en", "UTC0", "2030-01-07 02:00"),
        ("language = zh", "EST5", "2030-01-06 21:00"),
        ("language = zh", "GMT0BST,M3.5.0/1,M10.5.0", "2030-01-07 02:00"),
        ("language = zh\ntimezone = UTC", "UTC0", "2030-01-07 02:00"),
        ("timezone = Asia/Shanghai", "EST5", "2030-01-07 10:00"),
        ("timezone = +05:30", "EST5", "2030-01-07 07:30"),
        ("timezone = UTC-8", "UTC0", "2030-01-06 18:00"),
    ],
)
def test_the_zone_is_the_setting_or_the_machines_but_beijings_for_chinese_on_utc(home, settings, machine, shown):
    Clock(home)
    assert now_at(home, settings, machine=machine).startswith(shown)


def test_a_zone_by_name_works_where_the_host_knows_it_and_is_a_fault_elsewhere(home):
    Clock(home)
    home.configure("[bridge]\ntimezone = America/New_York")
    said = home.cli("call", "get_current_time")
    assert said.out.startswith("2030-01-06 21:00") if knows_zones(home) else "-05:00" in said.err


def test_eight_in_a_container_on_utc_is_eight_in_beijing(family):
    (hall,) = family.start("客厅", language="zh", settings="")
    hall.remind("吃药", "08:00")
    family.clock.advance_to("2030-01-08 07:59")
    assert hall.mail() == []
    family.clock.advance_to("2030-01-08 08:00")
    assert hall.mail() == ["吃药"]


def test_every_time_that_is_shown_is_in_the_zone(family):
    (ann,) = family.start("ann", settings="timezone = +05:00", now="2030-01-07 13:00+05:00")
    ann.ok("add_note", content="x")
    ann.ok("send_message", to="me", content="x")
    ann.ok("create_task", to="admin", message="x")
    ann.ok("write_file", path="x", content="x")
    at_one = str(int(moment("2030-01-07 13:00+05:00")))
    os.utime(family.home.path / "workspace/x", (0, int(at_one)))
    for said in [
        ann.ok("file_info", path="x"),
        ann.ok("get_current_time"),
        ann.ok("list_notes"),
        ann.ok("read_messages", action="list_outbox"),
        ann.ok("read_messages"),
        ann.ok("timestamp_convert", input=at_one),
        ann.remind(in_seconds=10),
    ]:
        assert "01-07 13:00" in said
    assert at_one in ann.ok("timestamp_convert", input="2030-01-07 13:00")


def test_the_log_is_in_the_zone(home, connect):
    connect("[bridge]\ntimezone = +05:00").ok("get_current_time")
    wait_for(lambda: "get_current_time" in home.log)
    for stamp in re.findall(r"^\S+ \S+", home.log, re.M):
        assert abs(moment(stamp + "+05:00") - time.time()) < 600


def test_a_repeat_follows_a_zone_that_is_put_right(family):
    (ann,) = family.start("ann", settings="")
    ann.remind("pills", "every day at 8:00")
    family.home.bridge.stop()
    family.configure()
    family.restart()
    assert "2030-01-08 08:00; every day at 08:00" in ann.waiting()[0]


@pytest.mark.parametrize("value", ["Mars/Olympus", "+25:00", "8", "../../etc/passwd", "Asia"])
def test_a_faulty_zone_is_named_and_stops_nothing(home, value):
    Clock(home)
    home.configure(f"[bridge]\nlanguage = zh\ntimezone = {value}")
    said = home.cli("call", "get_current_time")
    assert said.out.startswith("2030-01-07 10:00") and "line 3" in said.err.replace("第 3 行", "line 3")


def test_a_day_is_told_with_its_weekday_lunar_date_and_distance(family):
    (hall,) = family.start("客厅", language="zh")
    for date, said in {
        "今天": "今天1月7日星期一，农历腊月初四。",
        "春节": "2月3日星期日，农历正月初一，还有 27 天。",
        "下周五": "1月18日星期五，农历腊月十五，还有 11 天。",
        "昨天": "1月6日星期日，农历腊月初三，已过去 1 天。",
        "2029-10-01": "2029年10月1日星期一，农历八月廿四，已过去 98 天。",
    }.items():
        assert hall.ok("get_current_time", date=date).startswith(said + "现在是 2030-01-07 10:00")
    for date in ("改天", "2月30日", "每天", "0000-00-00", "9999-12-31", "一万年后"):
        assert "2030-01-07" in hall.fails("get_current_time", date=date)
    for blank in ("", " ", None, "null", "now", "现在"):
        assert "2030-01-07 10:00" in hall.ok("get_current_time", date=blank)


def test_the_time_and_the_day_elsewhere(family):
    (ann,) = family.start("ann")
    assert re.fullmatch(r"2030-01-06 21:00:\d\d Sunday \(UTC-05:00\)", ann.ok("get_current_time", timezone="-05:00"))
    assert ann.ok("get_current_time", timezone="-05:00", date="tomorrow").startswith("tomorrow, Monday 2030-01-07")
    assert "10:00" in ann.ok("get_current_time", timezone="local")
    assert ":00" in ann.fails("get_current_time", timezone="Atlantis")
