"""What all built-in tools share: the list, the schemas, the checking of arguments, and both languages."""

import json

import jsonschema
import pytest

from support.builtin import is_chinese, services, speaking

pytestmark = pytest.mark.e2e
# Each tool with the arguments that the earlier bridges took; * marks those that are required.
DEFAULT_TOOLS = """read_file path*, write_file path* content*, edit_file path* old_text* new_text*, list_directory path,
    search_files, move_file source* destination*, file_info path*, search_web query* count engine,
    fetch_page url* max_length, search_status, bridge_get_weather city, get_system_status, bridge_get_current_time,
    add_note content*, list_notes, clear_notes, password_gen length numbers symbols uppercase count,
    qrcode_gen text* size, unit_convert value* from* to*, calculate expression*, self_test, json_format input*,
    timestamp_convert input*,
    base64_encode text*, base64_decode text*, url_encode text*, url_decode text*, uuid_gen count,
    hash_calc text* algorithm, regex_test pattern* text*, dns_lookup domain*, http_request url* method headers body,
    port_check host* port* timeout"""
SHELL_TOOLS = """run_command command* timeout, run_python code* timeout, run_c code* timeout, run_bash command* timeout,
    get_code_env"""
LIMITS = """search_web count 8 20, fetch_page max_length 8000 30000, password_gen length 16 64, password_gen count 1 10,
    uuid_gen count 1 20, run_command timeout 30 120, run_python timeout 15 60, run_c timeout 20 60,
    run_bash timeout 15 120"""


def rows(table):
    return [row.split() for row in table.split(",")]


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    with speaking(tmp_path_factory.mktemp("en"), "enable = shell") as speaker:
        yield speaker


@pytest.fixture(scope="module")
def chinese(tmp_path_factory):
    with speaking(tmp_path_factory.mktemp("zh"), "enable = shell", language="zh") as speaker:
        yield speaker


@pytest.mark.parametrize("language", ["en", "zh"])
def test_the_default_list_is_whole_and_under_12_kb(connect, cloud, language):
    link = connect(f"[bridge]\nlanguage = {language}", services(), f"[endpoint other]\nurl = {cloud.url('other')}")
    assert set(link.listed) >= {name for name, *_ in rows(DEFAULT_TOOLS)} | {"send_message"}
    assert max(len(message.encode()) for message in link.received) < 12_000
    assert {is_chinese(tool["description"]) for tool in link.listed.values()} == {language == "zh"}


def test_the_schemas_are_valid_and_have_the_familiar_arguments(english):
    for name, *arguments in rows(DEFAULT_TOOLS) + rows(SHELL_TOOLS):
        schema = english.link.listed[name]["inputSchema"]
        jsonschema.Draft202012Validator.check_schema(schema)
        assert set(schema["properties"]) >= {word.rstrip("*") for word in arguments}, name
        assert schema.get("required", []) == [word[:-1] for word in arguments if word.endswith("*")], name
    for name, argument, default, maximum in rows(LIMITS):
        schema = english.link.listed[name]["inputSchema"]["properties"][argument]
        assert (schema["default"], schema["maximum"]) == (int(default), int(maximum)), name


@pytest.mark.parametrize(("count", "lines"), [("3", 3), (3.0, 3), (" 3 ", 3), ("３", 3), (None, 1), ("", 1)])
def test_numbers_are_taken_as_models_send_them(english, count, lines):
    assert len(english.ok("uuid_gen", count=count).splitlines()) == lines


@pytest.mark.parametrize("no", [False, "false", "False", 0, "no"])
def test_truth_is_taken_as_models_send_it(english, no):
    assert english.ok("password_gen", numbers=no, symbols=no, uppercase=no, length=64).isalpha()


def test_a_number_will_do_for_text_and_a_dummy_for_no_arguments(english):
    assert english.ok("base64_encode", text=123) == "MTIz"
    assert "UTC" in english.ok("get_current_time", random_string="dummy")
    assert "UTC" in json.dumps(english.link.request("tools/call", {"name": "get_current_time", "arguments": None}))


MISTAKES = [
    *[("uuid_gen", {"count": bad}, "count must be a whole number from 1 to 20") for bad in (0, 21, 1.5, "many", True)],
    *[("uuid_gen", {"count": bad}, "count must be a whole number") for bad in ([1], "nan", "inf", 10**400)],
    ("password_gen", {"numbers": "perhaps"}, "numbers must be true or false"),
    ("search_web", {"query": "a", "engine": "google"}, "one of auto, bing, 360"),
    ("http_request", {"url": "", "headers": "A: b"}, "headers must be a JSON object"),
    ("hash_calc", {"text": "x" * 1_000_001}, "at most 1000000 characters"),
    ("hash_calc", {"text": "a", "algo": "md5"}, "no argument algo. Use: text, algorithm"),
    ("get_system_status", {"host": "nas"}, "no argument host. Call it with none"),
    ("get_current_time", {"timezone": "Mars/Olympus"}, ":00."),
    ("get_current_time", {"city": "Paris"}, "no argument city. Use: timezone"),
    ("send_message", {"content": "a", "message": "b"}, "either content or message"),
    ("hash_calc", {}, "text is required"),
    ("hash_calc", {"text": None}, "text is required"),
]


@pytest.mark.parametrize(("tool", "arguments", "advice"), MISTAKES)
def test_a_wrong_argument_is_answered_with_what_to_change(english, chinese, tool, arguments, advice):
    assert advice in english.fails(tool, **arguments)
    assert is_chinese(chinese.fails(tool, **arguments))


def test_no_odd_value_causes_an_internal_error(english):
    """Tools that would dial or run what they are given are left out."""
    usual = {"string": "a", "integer": 1, "number": 1}
    odd = ["", " ", "\0", "\ud800", "-1", "%", "[", "\\", "x" * 5000, -1, 0, 1e300, 10**30, True, [], {"a": None}]
    faults = []
    dialling = {"fetch_page", "http_request", "dns_lookup", "port_check"}
    for name in sorted({name for name, *_ in rows(DEFAULT_TOOLS)} - dialling):
        (english.workspace / "a").write_text("a\n")
        schema = english.link.listed[name]["inputSchema"]
        base = {key: usual[schema["properties"][key]["type"]] for key in schema.get("required", [])}
        for arguments in (base | {key: value} for key in schema["properties"] for value in odd):
            if "Internal error" in (text := english.link.call(name, arguments).text):
                faults.append(f"{name} {ascii(arguments)[:80]}: {text[:100]}")
    assert not faults, "\n".join(faults)


def test_the_tools_answer_in_chinese(chinese):
    for tool, arguments, word in [
        ("write_file", {"path": "a", "content": "x"}, "已写入"),
        ("write_file", {"path": "a", "content": "x"}, "已存在"),
        ("edit_file", {"path": "a", "old_text": "x", "new_text": "y"}, "已替换"),
        ("move_file", {"source": "a", "destination": "b"}, "已移动"),
        ("file_info", {"path": "b"}, "修改于"),
        ("read_file", {"path": "../b"}, "工作区之外"),
        ("list_directory", {"path": "b"}, "不是文件夹"),
        ("search_files", {"content": "z"}, "没有找到"),
        ("search_web", {"query": "a"}, "搜索引擎"),
        ("get_weather", {}, "城市"),
        ("get_system_status", {}, "内存"),
        ("get_current_time", {}, "星期"),
        ("add_note", {"content": "x"}, "已记下"),
        ("clear_notes", {}, "已删除 1"),
        ("list_notes", {}, "没有笔记"),
        ("qrcode_gen", {"text": "x"}, "已保存"),
        ("unit_convert", {"value": 1, "from": "x", "to": "kg"}, "克"),
        ("calculate", {"expression": "1/0"}, "除以零"),
        ("self_test", {}, "一切正常"),
        ("json_format", {"input": "{"}, "不是有效"),
        ("base64_decode", {"text": "!"}, "不是有效"),
        ("timestamp_convert", {"input": 0}, "星期四"),
        ("regex_test", {"pattern": "a", "text": "a"}, "1 处匹配"),
        ("fetch_page", {"url": "data:,"}, "网址必须"),
        ("run_command", {"command": "exit 2"}, "退出码 2"),
    ]:
        assert word in chinese.link.call(tool, arguments).text
