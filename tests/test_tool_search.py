"""find_tools and call_tool: the way to the tools that are not listed."""

import re

from support.upstreams import PATIENT, found, offering, tool, upstream


def test_find_tools_ranks_both_languages_and_gives_schemas(home, connect):
    name = {"properties": {"name": {"type": "string"}}, "required": ["name"]}
    tools = [
        tool("HassTurnOn", "Turns on/opens a device or entity", **name),
        tool("HassTurnOff", "Turns off/closes a device or entity", **name),
        tool("HassLightSet", "Sets the brightness or color of a light", **name),
        tool("route", "规划两地之间的驾车路线"),
        tool("快递", "查询包裹的物流进度"),
    ]
    link = connect(PATIENT, upstream("filler", "--many", 300), offering(home, "ha", tools))
    best = {
        "turn on": "ha_HassTurnOn",
        "turn off the fan": "ha_HassTurnOff",
        "HassLightSet": "ha_HassLightSet",
        "light brightness": "ha_HassLightSet",
        "驾车路线": "ha_route",
        "我的包裹到哪了": next(name for name in link.listed if re.fullmatch("ha_[0-9a-f]{6}", name)),
        "generate a password": "password_gen",
        "生成二维码": "qrcode_gen",
        "filler_tool_299": "filler_tool_299",
    }
    assert {query: found(link, query)[0]["name"] for query in best} == best
    assert found(link, "turn on")[0]["inputSchema"] == tools[0]["inputSchema"]
    for query in ("zzzqqq", ""):
        overview = link.ok("find_tools", {"query": query})
        assert "filler (300)" in overview and "ha (5): ha_HassTurnOn" in overview


def test_a_chinese_query_finds_a_tool_described_in_english(home, connect):
    tools = [tool("light", "Sets the brightness of a light"), tool("vacuum", "Starts a vacuum"), tool("tv", "Plays")]
    link = connect("tools = ha", PATIENT, offering(home, "ha", tools))
    assert [found(link, query)[0]["name"] for query in ("调高亮度", "开始扫地")] == ["ha_light", "ha_vacuum"]


def test_call_tool_takes_what_models_send(connect):
    link = connect(PATIENT, upstream("up", "--tool", "lamp"))
    for arguments in ({"text": "on"}, '{"text": "on"}'):
        assert link.call("call_tool", {"name": "up_lamp", "arguments": arguments}).json()["arguments"] == {"text": "on"}
    assert link.call("call_tool", {"name": "up_lamp", "text": "on"}).json()["arguments"] == {"text": "on"}
    assert "Did you mean up_lamp?" in link.fails("call_tool", {"name": "up_lamb"})
    assert "name is required" in link.fails("call_tool")
    assert "JSON object" in link.fails("call_tool", {"name": "up_lamp", "arguments": "on"})


CHARTS = [
    tool(f"generate_{kind}_chart", f"Generate a {kind} chart to show {what}.")
    for kind, what in (("line", "trends"), ("pie", "the proportion of parts"), ("radar", "several dimensions"))
]
HOUSE = [
    tool("get_directions", "Get directions between two points"),
    tool("send_email", "Sends a new email"),
    tool("skipToNext", "Skip to the next track in the playback queue"),
    tool("create-event", "Create a new calendar event"),
    tool("lookup", "Looks something up", properties={"isbn": {"description": "The number of a book"}}),
]


def test_whole_sentences_of_everyday_chinese_reach_english_tools(home, connect):
    link = connect(PATIENT, offering(home, "chart", CHARTS), offering(home, "house", HOUSE))
    rambling = "嗯，是这样的，孩子他爸昨晚跟我念叨了好半天，" * 20
    best = {
        "画饼图": "chart_generate_pie_chart",
        "幫我畫一張折線圖": "chart_generate_line_chart",
        "从家到机场怎么走": "house_get_directions",
        "这首歌不好听，切歌": "house_skipToNext",
        "在日历上加一个周五的安排": "house_create-event",
        rambling + "给老师发一封邮件": "house_send_email",
        "well, as my aunt was saying over dinner yesterday, " * 15 + "emails": "house_send_email",
        "which book has this ISBN": "house_lookup",
        "查天气": "bridge_get_weather",
    }
    assert {query: found(link, query)[0]["name"] for query in best} == best
    assert "qrcode_gen" not in link.ok("find_tools", {"query": "画饼图"})
    assert "2000 characters" in link.fails("find_tools", {"query": "长" * 2001})


def test_one_shared_character_is_no_match_and_a_weak_result_names_the_servers(home, connect):
    link = connect(PATIENT, offering(home, "chart", CHARTS), offering(home, "zoo", [tool("feed", "给长颈鹿喂食")]))
    assert link.ok("find_tools", {"query": "梅花鹿"}).startswith("No tool matches")
    weak = link.ok("find_tools", {"query": "把去年的奖金弄成曲线"}).splitlines()
    assert "chart, zoo" in weak[0] and "generate_line_chart" in weak[1]
    assert "zoo" not in link.ok("find_tools", {"query": "pie chart"})
