"""Lists that all speakers share, and notes that are private."""

import random
import re

import pytest

from support.post import call_as

SHOPPING = "购物清单"


@pytest.fixture
def rooms(family):
    return family.start("ann", "bob")


def add(room, *things, list=SHOPPING):
    return room.ok("add_note", content="、".join(things), list=list)


def read(room, list=SHOPPING):
    """Its items by their numbers."""
    lines = re.findall(r"^(\d+)\. (?:\[.*?\] )?(.*)$", room.ok("list_notes", list=list), re.M)
    return {int(number): thing for number, thing in lines}


def things(room, list=SHOPPING):
    return [*read(room, list).values()]


def strike(room, list=SHOPPING, **arguments):
    """Delete, and return what is said to have gone."""
    return re.search(r": (.*)\. That can be undone", room.ok("clear_notes", list=list, **arguments))[1].split("; ")


def undo(room, list=""):
    return room.ok("clear_notes", list=list, undo="true").partition(": ")[2].split("; ")


def test_a_list_is_shared_and_survives_a_kill(family):
    kitchen, study = family.start("厨房", "书房", language="zh")
    assert add(kitchen, "牛奶", "鸡蛋") == "已加到购物清单：牛奶；鸡蛋。现在共 2 项。"
    add(study, "电池")
    family.home.bridge.kill()
    family.restart()
    assert read(study) == read(kitchen) == {1: "牛奶", 2: "鸡蛋", 3: "电池"}
    assert study.ok("clear_notes", list=SHOPPING, content="牛奶").startswith("已删除 1 条：牛奶。")
    assert things(kitchen) == ["鸡蛋", "电池"]


def test_a_list_answers_to_its_name_as_it_is_spoken(rooms):
    ann, bob = rooms
    add(ann, "牛奶")
    add(ann, "milk", list="shopping")
    for name in ("购物", "购物单", "我的购物清单", "我们的购物列表", "購物清單", " 购物 清单 ", "“购物清单”"):
        assert things(bob, name) == ["牛奶"]
    for name in ("Shopping", "the shopping list", "my Shopping List", "shopping-list", "shopping_list"):
        assert things(bob, name) == ["milk"]
    said = bob.fails("list_notes", list="待办")
    assert SHOPPING in said and "shopping" in said


def test_private_notes_stay_private_and_name_the_lists(rooms):
    ann, bob = rooms
    ann.ok("add_note", content="a present for bob")
    add(ann, "milk")
    for name in ("ann", "notes", "../ann"):
        assert "present" not in bob.fails("list_notes", list=name)
    assert "present" not in bob.fails("clear_notes", content="a")
    assert things(bob, "") == [] and SHOPPING in bob.ok("list_notes")
    assert strike(ann, "", content="all") == ["a present for bob"]
    bob.fails("clear_notes", undo=True)
    assert things(bob) == ["milk"]


@pytest.mark.parametrize("blank", [None, " ", "null"])
def test_a_blank_for_the_list_makes_no_private_note_public(rooms, blank):
    ann, bob = rooms
    ann.ok("add_note", content="a present for bob", list=blank)
    assert things(ann, blank) == things(ann, "") == ["a present for bob"]
    assert bob.ok("list_notes") == "There are no notes."


def test_things_are_struck_off_by_their_words(rooms):
    ann, _ = rooms
    add(ann, "牛奶", "酸牛奶", "两斤鸡蛋", "白糖", "红糖", "Green apples", "salt and pepper", "面包", "电池", "tea")
    assert "白糖; 红糖" in ann.fails("clear_notes", list=SHOPPING, content="糖")
    assert "nothing was deleted" in ann.fails("clear_notes", list=SHOPPING, content="面包和西瓜")
    assert "nothing was deleted" in ann.fails("clear_notes", list=SHOPPING, content="pea")
    assert SHOPPING in ann.fails("clear_notes", content="牛奶")
    for words, gone in {
        "牛奶": ["牛奶"],
        "雞蛋": ["两斤鸡蛋"],
        "apple": ["Green apples"],
        "salt and pepper": ["salt and pepper"],
        "面包和电池": ["面包", "电池"],
    }.items():
        assert strike(ann, content=words) == gone
    assert things(ann) == ["酸牛奶", "白糖", "红糖", "tea"]


@pytest.mark.parametrize("content", ["牛奶，鸡蛋，面包", "牛奶, 鸡蛋, 面包", "牛奶和鸡蛋、面包"], ids=range(3))
def test_striking_off_one_thing_takes_none_that_was_added_with_it(rooms, content):
    ann, _ = rooms
    add(ann, content)
    ann.link.call("clear_notes", {"list": SHOPPING, "content": "牛奶"})
    assert "鸡蛋" in ann.ok("list_notes", list=SHOPPING)


def test_a_number_and_words_that_disagree_delete_nothing(rooms):
    ann, _ = rooms
    add(ann, "milk", "eggs")
    assert "eggs is not there" not in ann.fails("clear_notes", list=SHOPPING, number=1, content="eggs")
    assert things(ann) == ["milk", "eggs"]


def test_numbers_hold_still_for_each_reader_until_they_read_again(family, rooms):
    ann, bob = rooms
    add(ann, *"abcde")
    assert read(ann) == read(bob)
    assert strike(ann, number="1") + strike(ann, number="2") == ["a", "b"]
    assert read(ann) == {1: "c", 2: "d", 3: "e"}
    bob.fails("clear_notes", list=SHOPPING, number=2)
    assert strike(bob, number=3) == ["c"]
    family.home.bridge.kill()
    assert ": d." in call_as(family.home, "ann", "clear_notes", list=SHOPPING, number=2)
    assert ": e." in call_as(family.home, "bob", "clear_notes", list=SHOPPING, number=5)


def test_numbers_hold_still_however_many_are_struck_off(rooms):
    ann, _ = rooms
    add(ann, *(f"thing {number}" for number in range(1, 31)))
    for number, thing in read(ann).items():
        assert strike(ann, number=number) == [thing]


def test_numbers_hold_still_when_a_deletion_is_undone(rooms):
    ann, bob = rooms
    add(ann, *"abc")
    strike(bob, content="a")
    assert read(ann) == {1: "b", 2: "c"}
    undo(bob)
    assert strike(ann, number=1) == ["b"]


@pytest.mark.parametrize("list", ["", SHOPPING], ids=["private", "shared"])
def test_a_blank_never_deletes_everything(rooms, list):
    ann, _ = rooms
    add(ann, "milk", list=list)
    which = {"list": list} if list else {}
    for blank in ("", " ", None, "null", 0, "0", [], False):
        for names in (["number"], ["content"], ["number", "content"], ["number", "content", "undo"]):
            ann.link.fails("clear_notes", which | dict.fromkeys(names, blank))
    for arguments in ({"item": "eggs"}, {"id": ""}, {"number": -1}, {"number": 1.5}, {"content": "。"}, {"undo": ""}):
        ann.link.fails("clear_notes", which | arguments)
    ann.link.fails("clear_notes", {"list": ""})
    assert things(ann, list) == ["milk"]
    assert "milk" in ann.link.ok("clear_notes", which)


def test_deletions_are_undone_last_first_and_each_thing_is_back(family, rooms):
    ann, bob = rooms
    add(ann, *"abc")
    ann.ok("add_note", content="mine")
    strike(ann, content="b")
    strike(ann, "", number=1)
    assert strike(bob, content="全部") == ["a", "c"]
    assert bob.ok("list_notes", list=SHOPPING) == "购物清单 is empty."
    family.home.bridge.kill()
    family.restart()
    assert (undo(ann), undo(ann, SHOPPING), undo(ann)) == (["mine"], ["a", "c"], ["b"])
    assert "no deletion" in ann.fails("clear_notes", undo=True)
    assert (sorted(things(bob)), things(ann, "")) == ([*"abc"], ["mine"])


def test_what_is_over_a_limit_is_refused_whole(rooms):
    ann, _ = rooms
    for content in ("", " ", "、、", "x" * 10_001, "、".join("x" * 1001)):
        ann.fails("add_note", content=content, list=SHOPPING)
    ann.fails("add_note", content="x", list="长" * 500)
    assert ann.ok("list_notes") == "There are no notes."
    assert "1000 item" in add(ann, *"x" * 1000)
    assert "1000" in ann.fails("add_note", content="x", list=SHOPPING)
    for number in range(99):
        ann.link.ok("add_note", {"content": "x", "list": f"box {number}"})
    assert "100 lists" in ann.fails("add_note", content="x", list="one more")
    assert len(ann.fails("list_notes", list="one more")) < 400
    strike(ann, "box 0", number=1)
    add(ann, "x", list="one more")


@pytest.mark.parametrize("seed", range(3))
def test_any_history_of_a_list_agrees_with_a_plain_model(rooms, seed):
    rng, kept, deletions = random.Random(seed), {"first"}, []
    add(rooms[0], "first")
    heard = {room: read(room) for room in rooms}
    for step in range(200):
        room, kind = rng.choice(rooms), rng.choice("add add add read number number words undo".split())
        if kind == "add":
            add(room, f"thing {step}")
            kept.add(f"thing {step}")
        elif kind == "read":
            heard[room] = read(room)
            assert sorted(heard[room].values()) == sorted(kept)
        elif kind == "undo" and deletions:
            assert undo(room, SHOPPING) == deletions[-1:]
            kept.add(deletions.pop())
        elif kind != "undo" and len(kept) > 1:
            number, thing = rng.choice([*heard[room].items()])
            which = {"number": str(number)} if kind == "number" else {"content": thing}
            if thing in kept:
                assert strike(room, **which) == [thing]
                kept.remove(thing)
                deletions = [*deletions[-19:], thing]
            else:
                room.fails("clear_notes", list=SHOPPING, **which)


def test_several_things_are_several_items_and_a_longer_word_is_another_thing(rooms):
    ann, _ = rooms
    for content in (["盐", "糖"], "苹果 香蕉", "鸡蛋糕", "牛奶两盒"):
        ann.ok("add_note", content=content, list=SHOPPING)
    assert "鸡蛋糕" in ann.fails("clear_notes", content="鸡蛋", list=SHOPPING)
    assert strike(ann, content="糖、香蕉、牛奶") == ["糖", "香蕉", "牛奶两盒"]
    assert things(ann) == ["盐", "苹果", "鸡蛋糕"]
    assert SHOPPING in add(ann, "milk", list="shopping")  # So that one list does not become two unnoticed.
