"""Recipients as people say them."""

import re

import pytest

from support import wait_for
from support.family import id_in, phone
from support.post import agents, ask, send

ROOMS = ("客厅", "书房", "儿童房")
ALIASES = {"书房": "aliases = 爸爸, the study, 孩子", "儿童房": "aliases = 小明, 宝宝, 孩子"}


@pytest.fixture
def rooms(family):
    return family.start(*ROOMS, keys=ALIASES, language="zh", config="[agent codex]\naliases = 程序员")


def tell(room, to=""):
    """Send a message, and return whom it is said to have reached."""
    return re.match(r"已发给(.*?)（", room.ok("send_message", to=to, content="吃饭了"))[1].split(", ")


def test_a_name_is_understood_as_it_is_spoken(rooms):
    hall, study, nursery = rooms
    ways = ("书房", "書房", "书房的小智", "书房小智", "书房里的音箱", "书房那边", "爸爸", "书房的爸爸", "The Study")
    for to in ways:
        assert tell(hall, to) == ["书房"], to
    assert tell(hall, "程序员") == ["codex"]
    assert (len(study.mail()), nursery.mail()) == (len(ways), [])
    assert "儿童房/小明/宝宝" in hall.link.tools()["send_message"]["description"]


def test_several_are_reached_at_once_and_each_once(rooms):
    hall, study, nursery = rooms
    ways = (
        "书房和儿童房",
        "书房、儿童房",
        "书房，儿童房",
        "爸爸跟宝宝",
        "书房的小智和儿童房的小智",
        "爸爸, 小明 and 宝宝",
    )
    ways += (["书房", "儿童房"], "全家")
    for to in ways:
        assert tell(hall, to) == ["书房", "儿童房"], to
    assert len(study.mail()) == len(nursery.mail()) == len(ways)


def test_a_name_that_fits_several_or_no_one_reaches_no_one(rooms):
    hall, study, nursery = rooms
    for to in ("孩子", "孩子和客厅", "书房和奶奶", "书房的小明", "书", "小智", "和", ""):
        for tool, more in (("send_message", {}), ("remind", {"in_seconds": 60}))[: 2 if to else 1]:
            assert "书房, 儿童房" in hall.fails(tool, to=to, content="吃饭了", **more), to
    assert study.mail() == nursery.mail() == hall.waiting() == []


def test_a_name_with_a_joining_word_in_it_is_not_split(family):
    hall, *_ = family.start("客厅", "和平", "andy", "sandy", language="zh")
    assert tell(hall, "和平") == ["和平"]
    assert tell(hall, "Sandy and Andy") == ["sandy", "andy"]
    assert tell(hall, "andy和和平") == ["andy", "和平"]


def test_a_name_counts_for_more_than_anothers_alias(family):
    hall, _, _ = family.start(*ROOMS, keys={"书房": "aliases = 儿童房"}, language="zh")
    assert tell(hall, "儿童房") == ["儿童房"]


def test_reminders_and_tasks_take_the_same_names(rooms):
    hall, *_ = rooms
    assert "提醒书房, 儿童房：" in hall.remind("吃饭", "19:00", to="爸爸和宝宝")
    assert "提醒你：" in hall.remind("做饭", "18:00", to="我")
    assert "codex" in hall.ok("create_task", to="程序员", message="修一下")
    hall.remind(action="recall", to="小明")
    assert [line.partition(" ")[0] for line in hall.waiting()] == ["提醒客厅", "提醒书房"]


def test_a_contact_has_aliases_too(family, web):
    section, _ = phone(web, "dad", "aliases = 爸爸, 老王")
    (hall,) = family.start("客厅", config=section, language="zh")
    assert hall.ok("send_message", to="老王", content="该出门了").startswith("正在推送给dad")


def test_a_reply_goes_to_the_last_sender_that_was_heard(rooms):
    hall, study, nursery = rooms
    tell(study, "客厅")
    hall.mail()
    tell(nursery, "客厅")
    assert tell(hall) == tell(hall, "他") == ["书房"]
    hall.remind("喝水", in_seconds=0.001)
    hall.mail()
    assert tell(hall) == ["儿童房"]


def test_a_reply_to_someone_who_is_gone_goes_to_no_one_else(family):
    hall, study, nursery = family.start(*ROOMS, language="zh")
    tell(study, "客厅")
    hall.mail()
    family.home.cli("remove", "书房")
    family.home.bridge.stop()
    refusal = family.home.cli("call", "send_message", '{"content":"好的"}', "--as", "客厅", ok=False)
    assert "书房" in refusal.text


def test_an_agents_reply_goes_to_whoever_sent_that_message(home):
    codex, qoder, claude = agents(home, "codex", "qoder", "claude")
    first = send(qoder, "codex", "one")
    send(claude, "codex", "two")
    assert ask(codex, "send_message", content="yes", reply_to=first)["to"] == "qoder"


def test_the_outbox_says_who_has_read_what(rooms):
    hall, study, _ = rooms
    tell(hall, "书房和儿童房")
    study.mail()
    hall.ok("send_message", action="recall", msg_id=id_in(hall.ok("send_message", to="书房", content="发错了")))
    lines = re.findall(r"发给(\S+) \[.*msg_\w+ ?(.*)\]: (.*)", hall.ok("read_messages", action="list_outbox"))
    assert sorted(lines) == [("书房", "", "（已撤回）"), ("书房", "已读", "吃饭了"), ("儿童房", "未读", "吃饭了")]


def test_parents_are_reached_as_children_name_them(family):
    hall, *_ = family.start("客厅", "爸爸", "妈妈", language="zh")
    for to in ("我爸", "爸", "爸爸的手机"):
        assert tell(hall, to) == ["爸爸"], to
    assert tell(hall, "爸爸妈妈") == tell(hall, "爸妈") == ["爸爸", "妈妈"]
    assert "不填 to" in hall.fails("remind", to="奶奶", content="吃药", at="每天八点")
    assert "没有用户 爷爷" in hall.fails("remind", at="八点", tool="send_message", arguments={"to": "爷爷"})


def test_a_push_that_has_gone_is_not_said_to_be_recalled(family, web):
    contact, pushes = phone(web, "爸爸")
    (hall,) = family.start("客厅", config=contact, language="zh")
    hall.ok("send_message", to="爸爸", content="该出门了")
    wait_for(lambda: "已送达" in hall.ok("read_messages", action="list_outbox"))
    assert hall.ok("send_message", action="recall") == "已经推送给爸爸，那边撤不回来了。"
    assert "没有发过" in hall.fails("send_message", action="recall")
    assert len(pushes) == 1
