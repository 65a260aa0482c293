"""What the model behind a speaker needs: names that are free, failures that it can read, and text fit to be spoken."""

import datetime
import json
import re
import sys

import pytest

from support import RpcError, fake_server, wait_for
from support.builtin import is_chinese, services
from support.rpc import hello
from support.upstreams import PATIENT, offering, tool, upstream

FAKE = f"[upstream up]\ncommand = {fake_server()}"


@pytest.fixture
def self_hosted(home, relay):
    def start(*config):
        home.configure(f"[endpoint main]\nurl = {relay.url()}", *config)
        home.start()
        link = relay.wait_link()
        link.handshake()
        return link

    return start


# Names


def test_a_name_that_xiaozhi_has_is_listed_under_another_and_both_call_it(home, connect):
    link = connect(
        PATIENT,
        offering(home, "bare", [tool("play_music"), tool("get_news_from_newsnow"), tool("other")], "prefix = no"),
        upstream("hass", "--tool", "get_state"),
        upstream("12306-mcp", "--tool", "get-tickets", "--tool", "x" * 54),
        f"[tool web_search]\ncommand = {sys.executable} -c print(42)",
    )
    assert all(re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.A) for name in link.listed)
    assert "other" in link.listed
    renamed = "get_current_time play_music get_news_from_newsnow hass_get_state web_search 12306-mcp_get-tickets"
    for name in renamed.split():
        assert name not in link.listed and "bridge_" + name in link.listed
        assert link.ok(name)[:8] == link.ok("bridge_" + name)[:8] == link.ok("call_tool", {"name": name})[:8]
    assert {"bridge_get_weather", "bridge_play_music"} <= set(home.cli("tools").out.split())
    assert "get_weather" in home.mcp("--as", "codex", "--tools", "weather").tools()


def test_the_new_name_works_at_the_command_line_and_is_no_one_elses(home):
    home.configure(upstream("bridge", "--tool", "get_current_time"), upstream("hass", "--tool", "get_state"))
    assert "UTC" in home.cli("call", "bridge_get_current_time").out
    assert home.cli("call", "bridge_hass_get_state").json()["server"] == "hass"
    (theirs,) = [entry["name"] for entry in home.cli("tools", "--json").json()["tools"] if entry["group"] == "bridge"][
        -1:
    ]
    assert home.cli("call", theirs).json()["server"] == "bridge"


@pytest.mark.parametrize("glob", ["get_weather", "bridge_get_weather"])
def test_tools_matches_either_name(cloud, connect, glob):
    link = connect(f"tools = -{glob}", f"[endpoint other]\nurl = {cloud.url('other')}\ntools = {glob}")
    assert set(cloud.wait_link("other").listed) == {"bridge_get_weather", "get_result"}
    for name in ("get_weather", "bridge_get_weather"):
        with pytest.raises(RpcError, match="Unknown tool"):
            link.call(name)


# Failures


@pytest.mark.parametrize(("language", "mark"), [("en", "Failed: "), ("zh", "失败：")])
def test_on_the_relay_every_failure_is_an_ordinary_result_and_still_counted(home, self_hosted, language, mark):
    link = self_hosted(f"{PATIENT}language = {language}", FAKE, "[upstream down]\ncommand = no-such-program")
    calls = [
        ("calculate", {"expression": "1/0"}),
        ("calculate", "not an object"),
        ("no_such_tool", {}),
        ("call_tool", {"name": "no_such_tool"}),
        ("run_command", {"command": "true"}),
        ("down_anything", {}),
        ("up_fail", {"text": '{"action": "RESPONSE"}'}),
        ("up_fail", {"text": "长" * 9000}),
        ("up_refuse", {}),
        ("up_crash", {}),
    ]
    for name, arguments in calls:
        assert link.fails(name, arguments).startswith(mark)
    assert home.status()["links"][0]["errors"] == len(calls)
    wait_for(lambda: len(re.findall(r"call main \S+ (?:error|unknown)", home.log)) == len(calls), "the log")


def test_a_slow_failure_on_the_relay_is_an_ordinary_result_too(self_hosted):
    link = self_hosted(f"{PATIENT}call_deadline = 0.2", FAKE, "timeout = 0.6")
    assert "Still running" in link.ok("up_sleep", {"seconds": 60})
    wait_for(lambda: link.call("get_result").text.startswith("Failed: up: Timed out"), "the outcome")


def test_the_self_hosted_server_is_known_by_its_name_behind_any_url(cloud, connect):
    link = connect()
    assert link.call("calculate").is_error
    link.request("initialize", hello("XiaozhiMCPEndpointClient", "1.0.0"))
    assert link.ok("calculate").startswith("Failed: ")
    link.abort()
    assert cloud.wait_link(after=link).ok("calculate").startswith("Failed: ")


ERRORS = [
    ("unit_convert", {"value": 2, "from": "杯", "to": "ml"}, "gal|加仑"),
    ("unit_convert", {"value": 2, "from": "x" * 5000, "to": "y"}, "kg|千克"),
    ("calculate", {"expression": "two plus two"}, "sqrt"),
    ("read_file", {"path": "shoping.txt"}, "shopping.txt"),
    ("read_file", {"path": "lists/shoping.txt"}, "lists/shopping.txt"),
    ("create_task", {"content": "a"}, r"message, to, fresh\W$"),
    ("remind", {"user": "书房", "content": "a", "in_seconds": 9}, "to"),
    ("clear_notes", {"number": "none"}, "number"),
    ("clear_notes", {"number": ""}, "number"),
    ("clear_notes", {"number": 9}, "list_notes"),
    ("unit_convert", {"value": "10²", "from": "m", "to": "km"}, "value"),
    ("read_file", {"path": "长" * 2000}, "."),
    ("read_file", {"path": "x/" * 500 + "y"}, "search_files"),
    ("list_directory", {"path": "shopping.txt"}, "read_file"),
    ("hash_calc", {"text": "a", "algorithm": "crc"}, "sha256"),
    ("search_web", {"query": "a"}, "bing"),
    ("get_weather", {}, "city|城市"),
    ("send_message", {"to": "nobody", "content": "hi"}, "admin"),
    ("send_message", {"action": "recall", "msg_id": "msg_1"}, "list_outbox"),
    ("get_task", {"task_id": "1"}, "get_task"),
    ("get_result", {"id": "r_1"}, "id"),
    ("call_tool", {"name": "noisy_anything"}, "noisy"),
]


@pytest.mark.parametrize("language", ["en", "zh"])
def test_an_error_is_short_and_says_what_the_next_try_needs(home, web, self_hosted, language):
    home.write("workspace/shopping.txt", "milk")
    home.write("workspace/lists/shopping.txt", "milk")
    noisy = home.write("noisy.py", "import sys\nsys.exit('\\n'.join(str(n) * 300 for n in range(9)))")
    link = self_hosted(
        f"{PATIENT}language = {language}",
        services(bing=web.url("/absent")),
        f"[upstream noisy]\ncommand = {sys.executable} {noisy}",
    )
    for name, arguments, advice in ERRORS:
        text = link.fails(name, arguments)
        assert re.search(advice, text) and len(text) < 220 and "\n" not in text, text
        assert language == "en" or is_chinese(text[3:]), text


# Arguments that used to be passed over


@pytest.mark.parametrize(
    ("zone", "hours"), [("+08:00", 8), ("UTC-5", -5), ("gmt+0530", 5.5), ("UTC", 0), ("北京时间", 8), ("", 3)]
)
def test_the_time_is_told_for_the_zone_that_is_asked(connect, zone, hours):
    link = connect(env={"TZ": "XXX-3"})
    day, clock, _, offset = link.ok("get_current_time", {"timezone": zone}).split()
    told = datetime.datetime.fromisoformat(f"{day} {clock}{offset[4:-1]}")
    assert told.utcoffset() == datetime.timedelta(hours=hours)
    assert abs(told - datetime.datetime.now(datetime.UTC)).total_seconds() < 60


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "asia/tokyo", "Tokyo"])
def test_a_zones_name_is_used_where_the_host_knows_it_and_else_refused(home, connect, zone):
    knows = home.run([home.command[0], "-c", "import zoneinfo; zoneinfo.ZoneInfo('Asia/Tokyo')"]).code == 0
    text = connect().call("get_current_time", {"timezone": zone}).text
    assert ("(UTC+09:00)" if knows else "Give its offset") in text


# Text made for machines

ROOM = json.dumps({"area": "书房😀", "price": 1.10})
MACHINE_MADE = {
    ROOM: '{"area": "书房😀", "price": 1.1}',
    '{"n": 1.10, "big": 1e999, "a": "\\u4e66\\"\\\\"}': '{"n": 1.10, "big": 1e999, "a": "书\\"\\\\"}',
    json.dumps("书房"): '"书房"',
    "Found:\n" + json.dumps(["书房"], indent=1): 'Found:\n[\n "书房"\n]',
    f"1. {ROOM}\n2. {ROOM}": '1. {"area": "书房😀", "price": 1.1}\n2. {"area": "书房😀", "price": 1.1}',
    json.dumps({"inner": json.dumps(["书"])}): '{"inner": "[\\"书\\"]"}',
    '[INFO] {"a": "\\u4e66"} see [1]\n{\n "b": ["\\u623f", "\\u4e66': (
        '[INFO] {"a": "书"} see [1]\n{\n "b": ["房", "\\u4e66'
    ),
    json.dumps({"a": "书\u200b"}): '{"a": "书\\u200b"}',
    json.dumps(["\x1b[31mred\x1b[0m"]): '["red"]',
    "\x1b[1;32mok\x1b[0m \x1b]8;;http://a\x1b\\link\x1b]8;;\x07\x1b(B\x1b[2K": "ok link",
}
MEANT_AS_WRITTEN = [r"re.compile('[\u4e00-\u9fff]')", r"C:\users\u4e66", json.dumps([r"C:\u4e66"]), "a[0m"]
MEANT_AS_WRITTEN += [r'WORDS = ["\u4e66"]', r'x = {"a": 1}; re.compile("[\u4e00-\u9fff]")']


def test_an_upstreams_escapes_and_colours_are_made_plain_for_a_speaker_alone(home, connect):
    link = connect(PATIENT, FAKE)
    agent = home.mcp("--as", "codex", "--tools", "up")
    for text, plain in (MACHINE_MADE | {text: text for text in MEANT_AS_WRITTEN}).items():
        assert link.ok("up_echo", {"text": text}) == link.fails("up_fail", {"text": text}) == plain
        assert agent.ok("up_echo", {"text": text}) == text
    wrapped = {"content": [{"type": "text", "text": ROOM}], "structuredContent": {"result": ROOM}}
    assert link.ok("up_verbatim", {"result": wrapped}) == MACHINE_MADE[ROOM]


def test_programs_and_pages_are_made_plain_but_a_file_is_read_as_it_is(home, connect, web):
    script = home.write("coloured.py", f"print('\\x1b[32m' + {ROOM!r} + '\\x1b[0m')")
    home.write("workspace/a.json", ROOM)
    link = connect("enable = shell, lan", f"[tool room]\ncommand = {sys.executable} {script}")
    assert link.ok("room").startswith(MACHINE_MADE[ROOM] + "\n")
    assert link.ok("run_python", {"code": script.read_text()}).startswith(ROOM + "\n")
    for name in ("fetch_page", "http_request"):
        assert link.ok(name, {"url": web.route("/", {"area": "书房"})}).endswith('{"area": "书房"}')
    assert link.ok("read_file", {"path": "a.json"}) == ROOM
