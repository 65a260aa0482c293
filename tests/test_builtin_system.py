"""The system tools, except qrcode_gen."""

import datetime
import json
import re
import shutil
import string
import time

import psutil
import pytest

from support import fake_server, wait_for
from support.builtin import services, speaking

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    with speaking(tmp_path_factory.mktemp("system"), env={"TZ": "CST-8"}) as speaker:
        yield speaker


def check_status(text):
    """Compare the memory with psutil's, and return the disks' sizes."""

    def size(words):
        number, unit = words.split()
        return float(number) * 1024 ** "BKMGT".index(unit[0])

    assert 0 <= int(re.search(r"CPU: (\d+)% busy", text)[1]) <= 100
    free, total = map(size, re.search(r"Memory: (.+) free of (.+B)", text).groups())
    assert 0 < free <= total == pytest.approx(psutil.virtual_memory().total, rel=0.06)
    return {path: size(total) for path, total in re.findall(r"Disk (.+): .+ free of (.+B)", text)}


def test_status_agrees_with_psutil(speaker):
    text = speaker.ok("get_system_status")
    assert check_status(text)["/"] == pytest.approx(shutil.disk_usage("/").total, rel=0.06)
    days, hours, minutes = map(int, re.search(r"Uptime: (\d+) d (\d+) h (\d+) min", text).groups())
    assert (days * 24 + hours) * 60 + minutes == pytest.approx((time.time() - psutil.boot_time()) / 60, abs=2)


def test_status_on_windows(windows_home):
    windows_home.configure("[bridge]\nlanguage = en", services())
    assert "C:\\" in check_status(windows_home.cli("call", "get_system_status").out)


def test_the_time_is_local_with_its_weekday_and_offset(speaker):
    date, clock, weekday, zone = speaker.ok("get_current_time").split()
    moment = datetime.datetime.fromisoformat(f"{date}T{clock}+08:00")
    assert moment.timestamp() == pytest.approx(time.time(), abs=20)
    assert (weekday, zone) == (f"{moment:%A}", "(UTC+08:00)")


def notes(link):
    return re.findall(r"(?m)^\d+\. \[.+?\] (.*)", link.ok("list_notes"))


def test_notes_belong_to_their_user_and_survive_a_kill(home, cloud):
    endpoints = [f"[endpoint {name}]\nurl = {cloud.url(name)}" for name in "ab"]
    home.configure(services(), *endpoints)
    home.start(wait=False)
    a, b = cloud.wait_link("a"), cloud.wait_link("b")
    for content in ("买牛奶", "second", "third"):
        a.ok("add_note", {"content": content})
    b.ok("add_note", {"content": "mine"})
    assert a.ok("clear_notes", {"number": 2}).startswith("Deleted 1 note(s): second.")
    home.bridge.kill()
    home.cli("user", "a", "renamed")
    home.start(wait=False)
    a, b = cloud.wait_link("a", after=a), cloud.wait_link("b", after=b)
    assert notes(a) == ["买牛奶", "third"]
    a.ok("clear_notes")
    assert (notes(a), notes(b)) == ([], ["mine"])


def test_notes_written_at_once_by_two_processes_are_all_kept(home):
    home.configure(services())
    agents = [home.mcp("--as", "writer", "--tools", "system") for _ in range(2)]
    calls = [(agent, agent.begin_call("add_note", {"content": n})) for n, agent in enumerate(agents * 10)]
    assert not any(agent.end_call(call).is_error for agent, call in calls)
    assert sorted(map(int, notes(agents[0]))) == list(range(20))


@pytest.mark.parametrize("content", [" ", "x" * 10_001], ids=len)
def test_a_note_is_neither_blank_nor_huge(speaker, content):
    assert "1 to 10000" in speaker.fails("add_note", content=content)


def test_passwords_have_each_kind_that_was_asked_for(speaker):
    assert len(speaker.ok("password_gen")) == 16
    for word in speaker.ok("password_gen", length=4, count=10).splitlines():
        kinds = (string.ascii_lowercase, string.ascii_uppercase, string.digits, string.punctuation)
        assert [len(set(word) & set(kind)) for kind in kinds] == [1, 1, 1, 1]
    plain = speaker.ok("password_gen", length=64, count=10, numbers=False, symbols=False, uppercase=False).split()
    assert len(set(plain)) == 10 and all(re.fullmatch("[a-z]{64}", word) for word in plain)


CONVERSIONS = """1 斤 g 500, 3 两 克 150, 1 公斤 市斤 2, 1 里 m 500, 1 公里 里 2, 15 亩 公顷 1, 3 亩 ㎡ 2000, 3 尺 米 1,
    1 mile km 1.609344, 1 ft inch 12, 1 yd cm 91.44, 1 inches mm 25.4, 1 lb oz 16, 1 t kg 1000, 1 g mg 1000,
    2 Pounds kilograms 0.90718474, 100 C F 212, -40 ℉ ℃ -40, 32 F C 0, 0 K C -273.15, 37 摄氏度 华氏度 98.6,
    36 km/h m/s 10, 1 gal ml 3785.411784, 2 小时 分钟 120"""


@pytest.mark.parametrize(("value", "source", "target", "result"), [row.split() for row in CONVERSIONS.split(",")])
def test_units(speaker, value, source, target, result):
    text = speaker.ok("unit_convert", value=value, to=target, **{"from": source})
    assert text == f"{value} {source} = {result} {target}"


@pytest.mark.parametrize(
    ("value", "source", "target", "word"),
    [(1, "kg", "m", "mass"), (1, "cubit", "m", "km"), (1e308, "km", "mm", "too large"), (-500, "C", "K", "zero")],
)
def test_impossible_conversions_are_explained(speaker, value, source, target, word):
    assert word in speaker.fails("unit_convert", value=value, to=target, **{"from": source})


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("(1+2)*3^2", "27"),
        ("0.1+0.2", "0.3"),
        ("-2**2", "-4"),
        ("2**64", "18446744073709551616"),
        ("（１＋２）×４÷８＝", "1.5"),
        ("3²", "9"),
        ("10%3", "1"),
        ("200*15%", "30"),
        ("50%+1", "1.5"),
        ("sqrt(2)", "1.41421356237"),
        ("round(π, 2)", "3.14"),
        ("round(2.5)", "3"),
        ("round(-2.5)", "-3"),
        ("round(1234, -2)", "1200"),
        ("sin(pi)", "0"),
        ("1e-20*3", "3e-20"),
        ("max(factorial(5), 7//2)", "120"),
    ],
)
def test_arithmetic(speaker, expression, result):
    assert speaker.ok("calculate", expression=expression).split(" = ")[1] == result


@pytest.mark.parametrize(
    ("expression", "word"),
    [
        *[(text, "too large") for text in ("9**9**9", "pow(9, 9**9)", "factorial(10**9)", "1e308*10", "2.0**9999")],
        *[(text, "Use only") for text in ("__import__('os')", "(1).__class__", "'a'*10**9", "[0]*10**9", "1<<10**9")],
        *[(text, "Use only") for text in ("", "sqrt", "(lambda: 1)()", "True+1")],
        *[(text, "no real value") for text in ("sqrt(-1)", "(-8)**0.5", "log(0)")],
        ("1/0", "zero"),
        pytest.param("1+" * 1000 + "1", "500", id="long"),
    ],
)
def test_what_is_not_bounded_arithmetic_is_refused(speaker, expression, word):
    result = speaker.strain("calculate", expression=expression)
    assert result.is_error and word in result.text


def test_rounding_to_a_huge_number_of_digits_ends(speaker):
    assert speaker.strain("calculate", expression="round(5, -10**9)").text.endswith("= 0")


def test_self_test_passes_and_leaves_nothing(speaker):
    assert speaker.ok("self_test").endswith("All is well.")
    assert not list(speaker.home.path.rglob(".probe*"))


def test_self_test_names_what_is_broken(tmp_path):
    upstreams = f"[upstream good]\ncommand = {fake_server()}", "[upstream bad]\ncommand = ./absent"
    with speaking(tmp_path, "files_root = bridge.ini/inside", *upstreams) as speaker:
        text = wait_for(lambda: "bad: failed" in (text := speaker.link.call("self_test").text) and text, "a failure")
        assert "workspace: Not a directory" in text and "good: " in text
        assert text.endswith("Something needs attention.")


def test_self_test_does_not_create_a_workspace_on_a_disk_that_is_not_mounted(tmp_path, tmp_path_factory):
    absent = tmp_path_factory.mktemp("mount") / "disk"
    with speaking(tmp_path, f"files_root = {absent}") as speaker:
        text = speaker.link.call("self_test").text
    assert "workspace: The folder that files_root names does not exist." in text
    assert text.endswith("Something needs attention.")
    assert not absent.exists()


def test_call_runs_a_tool_with_no_bridge_running(home):
    home.configure(services())
    assert home.cli("call", "calculate", json.dumps({"expression": "6*7"})).out.strip() == "6*7 = 42"
    assert "zero" in home.cli("call", "calculate", json.dumps({"expression": "1/0"}), ok=False).text
