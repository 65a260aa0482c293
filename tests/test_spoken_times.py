"""Times as people say them. The phrases and their readings were written by a model."""

import datetime
import random

import pytest

import xiaozhi_bridge as xb
from support.post import ask

BEIJING = datetime.timezone(datetime.timedelta(hours=8))
MONDAY_EVENING = "2027-01-04 19:20"

# When it first comes, and then the ways of saying that, on Monday 2027-01-04 at 19:20.
ONCE = """
    01-04 19:20:30 = 30秒后 | 半分钟 | in thirty seconds
    01-04 19:21:30 = 一分半 | 90秒以后 | 1分30秒 | a minute and a half
    01-04 19:35 = 一刻钟后 | 过十五分钟 | 十五分鐘之後 | in a quarter of an hour | 15 min | +15m | PT15M
    01-04 19:50 = 半小时后 | 半个钟头以后 | 再过30分钟 | in half an hour | 七点五十 | 差十分八点 | ten to eight
    01-04 20:50 = 一个半小时后 | 1.5小时后 | 一点五个小时后 | 一小时三十分钟后 | 1h30m | in an hour and a half
    01-04 21:20 = 两个小时后 | 俩小时以后 | 一百二十分钟后 | two hours from now
    01-04 20:00 = 八点 | 今晚 | 今晚八点 | 今天8点整 | ２０：００ | 8:00 | at 8 | eight o'clock | tonight | 8 p.m.
    01-04 20:05 = 八点零五 | 八点过五分 | 晚上8点05分 | eight oh five | five past eight
    01-04 20:15 = 八点一刻 | 八点十五 | a quarter past eight
    01-04 20:45 = 八点三刻 | 九点差一刻 | 差一刻九点 | quarter to nine | eight forty-five
    01-05 00:00 = 今晚十二点 | 半夜12点 | 十二点 | 零点 | 今晚零点 | midnight | 24:00
    01-05 01:00 = 今晚一点 | 凌晨一点 | 明天凌晨1点 | 夜里一点 | tonight at 1 am
    01-05 07:30 = 明天早上七点半 | 明早7:30 | 明天七点半 | 明兒早上七點半 | 07:30 | tomorrow at half past seven
    01-05 09:00 = 明天 | 周二 | 5号 | 1月5日 | 2027-01-05 | tomorrow | Tuesday | Jan 5th | the fifth of January
    01-05 10:30 = 10:30 | 2027-01-05T02:30:00Z | 2027-01-04T21:30:00-05:00 | 北京时间明天上午十点半
    01-05 12:30 = 明天中午十二点半 | 明天十二点半 | tomorrow 12:30 pm
    01-05 15:00 = 明天三点 | 明天下午 | 明天下午三点左右 | tomorrow at 3 | 3pm tomorrow
    01-05 19:20 = 明天这个时候 | 一天后 | 24小时后 | this time tomorrow
    01-06 08:00 = 后天早上 | 周三八点 | 这个星期三早上8点 | 禮拜三八點 | the day after tomorrow at 8 am
    01-07 10:00 = 大后天十点 | 三天后早上十点 | 三日后十点 | in three days at 10 am
    01-09 09:00 = 周末 | 这周六 | this weekend
    01-11 08:00 = 下周一 08:00 | 周一八点 | 下個禮拜一早上八點 | next Monday at 8am | Monday next week 8 am
    01-17 09:00 = 下周日 | 下星期天 | 1月17日周日
    01-20 09:00 = 01-20 09:00 | 1/20 | 一月二十号 | 下下周三 | 两周后的周三 | 20 January 2027 | 二〇二七年一月二十日
    01-31 09:00 = 月底 | 这个月最后一天 | end of the month
    02-01 09:00 = 下个月1号 | 下月初 | 1号
    02-04 19:20 = 一个月后 | 下个月的今天 | in a month
    02-05 20:00 = 除夕夜八点 | 除夕八点 | 大年三十晚上 | 今年除夕晚上八点 | 腊月二十九晚上八点
    02-06 09:00 = 春节 | 大年初一 | 正月初一 | 农历一月一日 | 今年春节 | Chinese New Year
    02-03 09:00 = 春节前三天 | 3 days before Spring Festival
    02-09 09:00 = the second Tuesday of February
    02-06 10:00 = 正月初一十点
    04-05 09:00 = 清明节
    05-09 09:00 = 母亲节 | 五月第二个周日 | the second Sunday of May
    09-15 09:00 = 中秋节 | 八月十五 | 农历8月15日 | 陰曆八月十五 | Mid-Autumn Festival
    08-15 09:00 = 八月十五号 | 阳历八月十五
    10-01 09:00 = 国庆节 | 十一 | National Day
    12-22 09:00 = 冬至
    12-24 20:00 = 平安夜八点 | Christmas Eve at 8
    2028-01-01 09:00 = 元旦 | 明年1月1日 | New Year's Day
    2028-02-29 09:00 = 2月29日
    2028-06-23 09:00 = 闰五月初一
"""
# The first three times, and then the ways of saying that.
REPEATS = """
    01-05 08:00, 01-06 08:00, 01-07 08:00 = 每天八点 | 天天早上八点 | 每早8點 | every morning | daily at 8am
    01-04 22:00, 01-05 22:00, 01-06 22:00 = 每晚十点 | every night at ten
    01-11 08:00, 01-12 08:00, 01-13 08:00 = 从下周一开始每天八点 | every day at 8 starting next Monday
    01-06 16:00, 01-13 16:00, 01-20 16:00 = 每周三 16:00 | 每个星期三下午四点 | Wednesdays at 4pm
    01-06 10:00, 01-08 10:00, 01-11 10:00 = 每周一三五上午十点 | 周一、周三和周五十点 | every Mon, Wed and Fri at 10
    01-05 07:00, 01-06 07:00, 01-07 07:00 = 工作日七点 | 周一到周五每天7点 | weekdays at 7 | every Monday to Friday at 7
    01-09 09:00, 01-10 09:00, 01-16 09:00 = 每周末 | 每周六日九点 | on weekends
    01-09 01:00, 01-16 01:00, 01-23 01:00 = 每周五晚上一点
    01-31 09:00, 02-28 09:00, 03-31 09:00 = 每月31号 | 每个月月底 | on the 31st of every month
    01-29 09:00, 02-26 09:00, 03-26 09:00 = 每月最后一个周五
    01-08 09:00, 02-06 09:00, 03-08 09:00 = 每月初一 | 农历每月初一
    02-28 09:00, 2028-02-29 09:00, 2029-02-28 09:00 = 每年2月29日
    09-15 09:00, 2028-10-03 09:00, 2029-09-22 09:00 = 每年农历八月十五 | 每年中秋 | 每年八月十五
    02-05 09:00, 2028-01-25 09:00, 2029-02-12 09:00 = 每年除夕
"""
REFUSED = """
    昨天 | 今天早上八点 | 今天下午三点 | 今天 | 今天三点 | 1月4日早上八点 | 上周五 | 2020-01-01 | 十分钟前
    this morning at 9 | 闰三月初一 | 晚一点 | 明天早一点 | 每月初一十五
    2月30日 | 2027年2月29日 | 每年2月30日 | 13月1日 | 0号 | 25:00 | 八点七十分 | 早上十五点 | 中午五点 | 周八
    1月6日周四 | 明天周五 | 二十年后 | 下周 | 下个月 | 三月 | 明年 | 每周 | 每月 | 每年 | 农历 | 明天凌晨 | 明年春节
    一会儿 | 过几天 | 两三天后 | 十几分钟后 | 七八点 | 八点多 | 八点五 | 三点 | 明天五点 | 30 | soon | later | next week
    三点到五点 | 8:00-09:00 | 下午3-4 | 3 to 5 pm | 5 to 6pm | 八点和九点 | 每天早晚八点 | 周三和周五 | 每月1号和15号
    每两小时 | 每半小时 | 每隔一天 | 每两周 | 每小时 | every other week | every 2 days | 下周每天八点 | 除了周日每天八点
    八点前 | 八点以后 | 八点前十分钟 | 提前十分钟 | 十分钟内 | 吃完饭后 | 下个工作日 | 明天后天 | 这个时候 | 的
"""
# At another time: that time, the phrase, and when it comes.
OTHER_TIMES = """
    2027-01-04 00:30, 晚上一点, 2027-01-04 01:00
    2027-01-04 00:30, 今晚两点, 2027-01-04 02:00
    2027-01-04 00:30, 今晚八点, 2027-01-04 20:00
    2027-01-04 07:10, 八点, 2027-01-04 08:00
    2027-01-04 09:00, 三点, 2027-01-04 15:00
    2027-01-04 23:40, 五点半, 2027-01-05 05:30
    2027-01-10 13:00, 下周一, 2027-01-11 09:00
    2027-01-31 10:00, 一个月后, 2027-02-28 10:00
    2027-04-02 10:00, 31号, 2027-05-31 09:00
    2027-12-29 10:00, 下个月5号, 2028-01-05 09:00
    2027-12-29 10:00, 今年除夕, 2028-01-25 09:00
    2027-12-29 10:00, 明年春节, 2028-01-26 09:00
"""
# What is set, what is said to move it, and when it then comes.
MOVES = """
    周五下午三点, 四点, 01-08 16:00
    周五下午三点, 周六, 01-09 15:00
    周五下午三点, 推迟半小时, 01-08 15:30
    周五下午三点, 提前一天, 01-07 15:00
    周五下午三点, 十分钟后, 01-04 19:30
    今晚八点, 早上七点, 01-05 07:00
    每天八点, 改到九点, 01-05 09:00
    每天八点, 三点, 01-05 15:00
    每周三晚上八点, 九点, 01-06 21:00
    每周三晚上八点, 每周四, 01-07 20:00
"""


@pytest.fixture(autouse=True)
def in_beijing(monkeypatch):
    monkeypatch.setattr(xb.Family, "zone", BEIJING)


def moment(text):
    whole = text if text[4] == "-" else "2027-" + text
    return datetime.datetime.fromisoformat(whole).replace(tzinfo=BEIJING).timestamp()


def due(phrase, now=MONDAY_EVENING, earlier=None):
    return xb.TimePhrase(phrase, moment(now)).due(earlier)


def rows(table, separator):
    return [line.strip().split(separator) for line in table.strip().splitlines()]


def readings(table):
    return [(phrase, times) for times, phrases in rows(table, " = ") for phrase in phrases.split(" | ")]


@pytest.mark.parametrize(("phrase", "time"), readings(ONCE))
def test_a_phrase_is_read(phrase, time):
    assert due(phrase)[:2] == (moment(time), None)


@pytest.mark.parametrize(("phrase", "times"), readings(REPEATS))
def test_a_repeat_comes_on_its_days(phrase, times):
    first, repeat, _ = due(phrase)
    second = repeat.next_after(first)
    assert [first, second, repeat.next_after(second)] == list(map(moment, times.split(", ")))


def test_monday_to_friday_is_all_five_days_and_says_what_it_does_not_know():
    for phrase in ("工作日七点", "从周一至周五七点", "every Monday to Friday at 7", "Mon-Fri 7am"):
        repeat = due(phrase).repeat
        assert list(repeat.weekdays) == [0, 1, 2, 3, 4]
        assert "调休" in repeat.words().zh


@pytest.mark.parametrize("phrase", [phrase for row in rows(REFUSED, " | ") for phrase in row])
def test_what_is_past_impossible_or_unclear_is_refused_with_todays_date(phrase):
    with pytest.raises(xb.Fault, match="2027-01-04"):
        due(phrase)


@pytest.mark.parametrize(("now", "phrase", "time"), rows(OTHER_TIMES, ", "))
def test_a_phrase_is_read_from_when_it_is_said(now, phrase, time):
    assert due(phrase, now).moment == moment(time)


@pytest.mark.parametrize(("first", "change", "time"), rows(MOVES, ", "))
def test_a_move_keeps_what_it_does_not_say(first, change, time):
    earlier = due(first)
    moved = due(change, earlier=earlier)
    assert moved.moment == moment(time)
    assert bool(moved.repeat) == bool(earlier.repeat)


def chinese(number):
    tens, ones = divmod(number, 10)
    return ("", "十", "二十", "三十", "四十", "五十")[tens] + ("零一二三四五六七八九"[ones] if ones or not tens else "")


def test_any_date_and_time_is_read_back_in_digits_numerals_and_english():
    rng = random.Random(13)
    for _ in range(300):
        at = datetime.datetime(2027, 1, 5, tzinfo=BEIJING) + datetime.timedelta(minutes=rng.randrange(360 * 1440))
        part = ("凌晨", "上午", "下午", "晚上")[at.hour // 6]
        month, day, hour, minute = map(chinese, (at.month, at.day, at.hour % 12 or 12, at.minute))
        for phrase in (
            f"{at:%m-%d %H:%M}",
            f"{at.month}月{at.day}日{at.hour}时{at.minute}分" if at.hour > 12 else f"{at:%Y/%m/%d %H:%M}",
            f"{month}月{day}号{part}{hour}点{minute}分",
            f"{at:%A, %B} {at.day} at {at:%I:%M %p}",
        ):
            assert due(phrase).moment == at.timestamp(), phrase


def test_any_jumble_of_time_words_is_refused_or_in_the_future():
    rng = random.Random(7)
    phrases = [phrase for phrase, _ in readings(ONCE) + readings(REPEATS)] + REFUSED.split()
    phrases += ["0", "00", "99", "9999", "0001", "半", "零", "百", "闰", "第五个", "初", "推迟", "开始", "٣", "²", "\0"]
    earlier = [None, due("每周三八点"), due("十分钟后")]
    for _ in range(4000):
        pieces = [rng.choice(phrases) for _ in range(rng.randrange(1, 4))]
        text = "".join(piece[rng.randrange(2) :][: rng.randrange(2, 12)] for piece in pieces)
        try:
            found = due(text, earlier=rng.choice(earlier))
            assert found.moment > moment(MONDAY_EVENING) - 60, text
            assert not found.repeat or found.repeat.words().zh, text
        except xb.Fault:
            pass


@pytest.mark.parametrize(
    ("solar", "lunar"),
    [
        ("1900-01-31", (1900, 1, 1)),
        ("1990-05-01", (1990, 4, 7)),
        ("2023-03-22", (2023, -2, 1)),
        ("2027-02-05", (2026, 12, 29)),
        ("2033-12-22", (2033, -11, 1)),
        ("2099-01-21", (2099, 1, 1)),
    ],
)
def test_lunar_dates(solar, lunar):
    assert xb.lunar_date(datetime.date.fromisoformat(solar).toordinal()) == lunar


def test_a_phrase_sets_a_reminder_through_the_real_command(home):
    home.configure("[bridge]\ntimezone = +08:00")
    codex = home.mcp("--as", "codex")
    reminder = ask(codex, "remind", content="吃药", at="每週三下午四點半")
    at = datetime.datetime.fromisoformat(reminder["due"]).astimezone(BEIJING)
    assert (f"{at:%A %H:%M}", reminder["repeat"]) == ("Wednesday 16:30", "every Wednesday at 16:30")
