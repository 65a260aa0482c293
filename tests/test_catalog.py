"""The catalog: names, schemas, selection, and fitting the list."""

import json
import re

import jsonschema
import pytest

from support import RpcError
from support.upstreams import PATIENT, found, offering, tool, upstream

MESSAGE_TOOLS = {"send_message", "read_messages", "remind", "create_task", "get_task", "reply_task"}
OWN_TOOLS = {"find_tools", "call_tool", "get_result"}


def routes(link):
    """Where each upstream tool in the list leads: {name: (server, tool)}."""
    names = [name for name in link.listed if name not in OWN_TOOLS]
    answers = {name: link.call(name).json() for name in names}
    return {name: (answer["server"], answer["tool"]) for name, answer in answers.items()}


def list_bytes(link):
    assert "nextCursor" not in link.request("tools/list", {}, 30)
    return max(len(message.encode()) for message in link.received)


# Names

ONLY_UPSTREAMS = "tools = *, -files, -web, -weather, -system, -dev, -messages"


def test_names_that_clash_once_ascii_stay_apart_and_stable(home, cloud, connect):
    lights = ("--tool", "开灯", "--tool", "关灯")
    link = connect(ONLY_UPSTREAMS, PATIENT, upstream("客厅", *lights), upstream("卧室", *lights))
    first = routes(link)
    assert sorted(first.values()) == sorted((room, action) for room in ("客厅", "卧室") for action in ("开灯", "关灯"))
    for name, (room, action) in first.items():
        assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)
        assert f"{room} {action}" in link.listed[name]["description"]
    home.bridge.stop()
    link.wait_closed()
    assert routes(connect(ONLY_UPSTREAMS, PATIENT, upstream("卧室", *lights), upstream("客厅", *lights))) == first


def test_awkward_names_are_all_listed_and_rightly_routed(home, connect):
    names = ["a.b", "a_b", "a b", "x" * 100, "x" * 100 + "y", "file", "b_c", "🙂"]
    link = connect(
        ONLY_UPSTREAMS,
        PATIENT,
        offering(home, "read", [tool(name) for name in names]),
        upstream("read_b", "--tool", "c"),
        upstream("bare", "--tool", "plain", "--tool", "get_result", keys="prefix = no"),
    )
    led = routes(link)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in led)
    others = [("read_b", "c"), ("bare", "plain"), ("bare", "get_result")]
    assert sorted(led.values()) == sorted([("read", name) for name in names] + others)
    assert (led["read_a_b"], led["plain"]) == (("read", "a_b"), ("bare", "plain"))
    assert "read_file" not in led  # That is a built-in's name, even while the built-in is off.


def test_a_name_does_not_depend_on_the_order_of_the_servers_list(home):
    def names(*originals):
        home.configure(offering(home, "up", [tool(name, name) for name in originals]))
        tools = home.cli("tools", "--json").json()["tools"]
        return {entry["description"]: entry["name"] for entry in tools if entry["group"] == "up"}

    assert names("light.on", "light on") == names("light on", "light.on")


def test_a_name_does_not_pass_to_another_server_while_its_own_is_down(home):
    def owners():
        tools = home.cli("tools", "--json", ok=None).json()["tools"]
        return {entry["name"]: entry["group"] for entry in tools if entry["group"] in ("attic", "cellar")}

    rooms = [(room, "--tool", "unlock", "--fail-while", home.path / room) for room in ("attic", "cellar")]
    home.configure(*(upstream(*room, keys="prefix = no") for room in rooms))
    before = owners()
    home.write("attic", "")
    assert owners() == {name: room for name, room in before.items() if room == "cellar"}


def test_describe_overrides_a_description(home, connect):
    keys = "describe.HassTurnOn = 打开设备\ndescribe.ha_HassTurnOff = 关闭设备"
    link = connect(PATIENT, offering(home, "ha", [tool("HassTurnOn"), tool("HassTurnOff"), tool("Other")], keys))
    descriptions = [link.listed[f"ha_{name}"]["description"] for name in ("HassTurnOn", "HassTurnOff", "Other")]
    assert descriptions == ["打开设备", "关闭设备", "A tool."]


# Schemas


def test_references_are_inlined_and_cycles_cut(home, connect):
    colour = {"type": "string", "enum": ["red", "blue"]}
    node = {"type": "object", "properties": {"next": {"$ref": "#/definitions/node"}}}
    doubling = {f"n{n}": {"properties": dict.fromkeys("abcd", {"$ref": f"#/$defs/n{n + 1}"})} for n in range(40)}
    tools = [
        tool("refs", properties={"c": {"$ref": "#/$defs/c", "description": "Hue"}}, **{"$defs": {"c": colour}}),
        tool("root", **{"$ref": "#/$defs/all", "$defs": {"all": {"properties": {"c": colour}, "required": ["c"]}}}),
        tool("cycle", properties={"head": {"$ref": "#/definitions/node"}}, definitions={"node": node}),
        tool("dangling", properties={"a": {"$ref": "#/$defs/absent"}, "b": {"$ref": "urn:elsewhere"}}),
        tool("doubling", properties={"a": {"$ref": "#/$defs/n0"}}, **{"$defs": doubling}),
        tool("keywords", properties={"description": colour, "title": colour, "definitions": colour}),
    ]
    link = connect(PATIENT, offering(home, "up", tools))
    schemas = {name[3:]: entry["inputSchema"] for name, entry in link.listed.items() if name.startswith("up_")}
    assert "$ref" not in json.dumps(schemas) and "$defs" not in json.dumps(schemas)
    assert schemas["refs"]["properties"] == {"c": colour | {"description": "Hue"}}
    assert schemas["root"] == {"type": "object", "properties": {"c": colour}, "required": ["c"]}
    assert schemas["cycle"]["properties"]["head"]["properties"] == {"next": {"type": "object"}}
    assert list(schemas["dangling"]["properties"]) == ["a", "b"]
    assert schemas["keywords"]["properties"] == tools[-1]["inputSchema"]["properties"]
    assert link.call("up_doubling").json()["tool"] == "doubling"


def test_a_bad_definition_harms_no_other_tool(home, connect):
    """A model's API refuses the whole list for one schema that is not JSON Schema."""
    deep = {}
    for _ in range(200):
        deep = {"properties": {"a": deep}}
    mendable = [
        {"name": "no_schema"},
        {"name": "text_schema", "inputSchema": "none", "description": 5},
        tool("no_properties"),
        tool("list_properties", properties=["a"], required="a"),
        tool("odd_properties", properties={"a": None, "b": True, "c": {"type": "string", "required": True}}),
        tool("odd_types", properties={"a": {"type": "str"}, "b": {"type": None}, "c": {"enum": "x", "items": None}}),
        tool("good", properties={"text": {"type": "string"}}),
    ]
    link = connect(PATIENT, offering(home, "up", [None, 5, {}, {"name": 7}, tool("deep", **deep), *mendable]))
    home.bridge.wait_output("left out the tool deep: it is nested too deeply")
    for entry in mendable:
        assert link.call("up_" + entry["name"]).json()["tool"] == entry["name"]
        schema = link.listed["up_" + entry["name"]]["inputSchema"]
        assert schema["type"] == "object" and isinstance(schema["properties"], dict)
        jsonschema.Draft202012Validator.check_schema(schema)


# Selection


def test_tools_picks_what_is_listed_found_and_callable(home, connect):
    record = home.path / "record"
    server = upstream("ha", "--tool", "turn_on", "--tool", "delete_all", "--record", record)
    link = connect("tools = *, -files, -ha_delete_*", PATIENT, server)
    assert "ha_turn_on" in link.listed
    for name in ("ha_delete_all", "read_file"):
        assert name not in link.listed
        assert name not in link.ok("find_tools", {"query": name})
        assert "Unknown tool" in link.fails("call_tool", {"name": name})
        assert "Unknown tool" in link.fails("call_tool", {"name": "call_tool", "arguments": {"name": name}})
        with pytest.raises(RpcError, match="Unknown tool"):
            link.call(name)
    assert "tools/call" not in record.read_text()


def test_an_upstream_named_messages_is_not_given_to_every_agent(home):
    home.configure(upstream("messages", "--tool", "send_sms"), "[agent codex]")
    assert "messages_send_sms" not in home.cli("tools", "--json", "--as", "codex").out


def test_each_endpoint_has_its_own_tools_and_always_get_result(cloud, connect):
    link = connect("tools = weather", f"[endpoint other]\nurl = {cloud.url('other')}\ntools = calculate")
    assert set(link.listed) == {"bridge_get_weather", "get_result"}
    assert set(cloud.wait_link("other").listed) == {"calculate", "get_result"}


# Fitting

BY_BYTES = PATIENT + "max_tools = 128\n"


def test_prose_is_shortened_before_any_tool_is_hidden(home, connect):
    mode = {"type": "string", "enum": ["cool", "heat"], "default": "cool"}
    properties = {"mode": mode | {"description": "模式。" + "很长的说明。" * 100}}
    tools = [
        tool(f"t{n}", "设置空调。" + "很长的说明。" * 200, properties=properties, required=["mode"]) for n in range(20)
    ]
    link = connect(BY_BYTES, offering(home, "up", tools))
    assert list_bytes(link) <= 32768
    assert "find_tools" not in link.listed
    for n in range(20):
        entry = link.listed[f"up_t{n}"]
        assert entry["description"].startswith("设置空调。") and entry["inputSchema"]["required"] == ["mode"]
        assert entry["inputSchema"]["properties"]["mode"].items() >= mode.items()


@pytest.mark.parametrize("language", ["en", "zh"])
def test_the_list_fits_every_budget_and_keeps_the_message_tools(home, cloud, language):
    budgets = [4096, 5000, 8191, 8192, 10000, 20000, 32768]
    endpoints = [
        f"[endpoint e{n}]\nurl = {cloud.url(str(n))}\nmax_message_bytes = {n}\nuser = {n}{'房' * 45}" for n in budgets
    ]
    upstreams = [upstream(f"楼上第{n}间房里的全部智能设备", "--many", 40) for n in range(6)]
    home.configure(f"{BY_BYTES}language = {language}", *endpoints, *upstreams)
    home.start()
    for budget in budgets:
        link = cloud.wait_link(str(budget))
        assert set(link.listed) >= MESSAGE_TOOLS | OWN_TOOLS
        assert budget * 0.8 < list_bytes(link) <= budget


def test_rare_built_ins_go_first_and_upstreams_get_fair_shares(connect):
    link = connect(
        PATIENT, upstream("big", "--many", 500), upstream("mid", "--many", 100), upstream("few", "--many", 3)
    )
    big, mid, few = (sum(name.startswith(prefix) for name in link.listed) for prefix in ("big_", "mid_", "few_"))
    assert few == 3 and big > 10 and abs(big - mid) <= 1
    assert {"bridge_get_weather", "bridge_get_current_time", "calculate"} <= set(link.listed)
    assert "base64_encode" not in link.listed
    assert "aGk=" in link.ok("call_tool", {"name": "base64_encode", "arguments": {"text": "hi"}})


@pytest.mark.parametrize("most", [3, 9, 20, 50, None])
def test_max_tools_caps_the_count_and_the_rest_can_still_be_called(home, connect, most):
    tiny = offering(home, "up", [tool(f"t{n}") for n in range(180)])
    link = connect(f"max_tools = {most or ''}", PATIENT, tiny)
    assert len(link.listed) == (most or 50) and set(link.listed) >= OWN_TOOLS
    assert most == 3 or set(link.listed) >= MESSAGE_TOOLS
    assert "base64_encode" not in link.listed
    assert link.call("call_tool", {"name": found(link, "t179")[0]["name"]}).json()["tool"] == "t179"


def test_with_a_few_tools_too_many_only_rare_built_ins_give_way_and_no_prose(home, connect):
    tools = [tool(f"t{n}", "Long. " * 100) for n in range(20)]
    link = connect(PATIENT, offering(home, "up", tools))
    assert len(link.listed) == 50
    assert all(link.listed[f"up_t{n}"]["description"] == tools[n]["description"] for n in range(20))
    assert set(link.listed) >= {"read_file", "search_web", "calculate", "bridge_get_weather", "add_note"}


def test_after_a_1009_the_list_shrinks_until_the_link_holds(home, cloud, connect):
    cloud.max_size = 13_000
    link = connect(PATIENT, upstream("up", "--many", 200))
    assert cloud.links[0].closed and len(cloud.links) <= 6
    assert 6000 < list_bytes(link) <= 13_000
    for n in range(200):
        assert link.call("call_tool", {"name": f"up_tool_{n}"}).json()["tool"] == f"tool_{n}"
    shown = home.cli("tools", "--json", "--as", "main").json()
    assert {entry["name"] for entry in shown["tools"] if entry["listed"]} == set(link.listed)
    assert shown["bytes"] <= min(shown["budget"], 13_000) and shown["budget"] < 32768


def test_tools_shows_what_is_listed_what_is_hidden_and_the_bytes(home):
    home.configure(BY_BYTES, upstream("up", "--many", 200))
    listed, hidden = home.cli("tools").out.split("Behind find_tools:")
    assert "up_tool_0 " in listed and "up_tool_199 " in hidden
    counts = re.search(r"(\d+) listed, (\d+) behind the search; (\d+) / 32768 bytes", hidden)
    assert [int(counts[1]), int(counts[2])] == [part.count("\n  ") for part in (listed, hidden)]
    assert 30_000 < int(counts[3]) <= 32768


def test_two_thousand_tools_are_all_callable(connect):
    link = connect(PATIENT, upstream("up", "--many", 2000, "--page-size", 300))
    assert list_bytes(link) <= 32768
    for start in range(0, 2000, 50):
        calls = {n: link.begin_call("call_tool", {"name": f"up_tool_{n}"}) for n in range(start, start + 50)}
        assert all(link.end_call(id).json()["tool"] == f"tool_{n}" for n, id in calls.items())
    assert found(link, "第1234号设备")[0]["name"] == "up_tool_1234"
