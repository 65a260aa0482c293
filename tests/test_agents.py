"""The `mcp` verb: the stdio door for coding agents."""

import json
import re
import sys

import pytest

from support import ROOT, RpcError, fake_server, need, stays, wait_for
from support.post import agents, ask, endpoint, heard, send, start_speakers, texts, unread

SEVEN = {"agent_register", "agent_list", "send_message", "get_messages", "create_task", "get_task", "reply_task"}
TOOLS = SEVEN | {"read_messages", "remind"}
MODERN = "2026-07-28"
META = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}


def test_the_tools_take_the_argument_names_of_agentbridge(home):
    codex, qoder = agents(home, "codex", "qoder")
    assert set(codex.tools()) == TOOLS
    assert ask(codex, "agent_register", agent_id="codex", agent_name="Codex CLI")["agent_name"] == "Codex CLI"
    listed = {agent["agent_id"]: agent["agent_name"] for agent in ask(qoder, "agent_list")["agents"]}
    assert listed == {"codex": "Codex CLI", "qoder": "qoder"}

    extra = {"conversation_id": "c1", "reply_to": "msg_0", "metadata": {"files": ["a.c"], "line": 0, "ok": None}}
    sent = ask(codex, "send_message", **{"from": "codex"}, to="qoder", message="看一下", **extra)
    (got,) = ask(qoder, "get_messages", agent_id="qoder", limit=5, unread_only=True)["messages"]
    expected = {"message_id": sent["message_id"], "from": "codex", "to": "qoder", "type": "message", **extra}
    assert got.items() >= {**expected, "message": "看一下"}.items()
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", got["created_at"])


def test_get_messages_filters_and_marks_only_what_it_returns(home):
    codex, qoder = agents(home, "codex", "qoder")
    for text, conversation in ("1a", "2b", "3a", "4b"):
        send(codex, "qoder", text, conversation_id=conversation)
    assert texts(ask(codex, "get_messages", agent_id="qoder")) == []
    assert texts(ask(qoder, "get_messages", conversation_id="b")) == ["2", "4"]
    first = ask(qoder, "get_messages", limit=1)
    assert (texts(first), first["more"]) == (["1"], 1)
    assert texts(ask(qoder, "get_messages", unread_only=True)) == ["3"]
    assert texts(ask(qoder, "get_messages", unread_only=True)) == []
    assert texts(ask(qoder, "get_messages", limit=3)) == ["2", "3", "4"]


def test_reading_can_be_limited_to_one_sender(home):
    ann, bob, cat = agents(home, "ann", "bob", "cat")
    send(ann, "cat", "from ann")
    send(bob, "cat", "from bob")
    assert unread(cat, **{"from": "bob"}) == ["from bob"]
    assert unread(cat) == ["from ann"]


def test_awkward_text_survives_the_trip(home):
    codex, qoder = agents(home, "codex", "qoder")
    text = 'line\r\nbreak\u2028\x00\x1b "quote" \\u0041 {"action": 1}'
    send(codex, "qoder", text, metadata={"half a pair": "\ud83c"})
    send(codex, "qoder", "half \ud83c")
    first, second = unread(qoder)
    assert first == text
    assert re.fullmatch("half .", second)


def test_an_unnamed_connection_must_register_and_then_keeps_its_name(home):
    (qoder,) = agents(home, "qoder")
    client = home.mcp()
    assert set(client.tools()) == TOOLS
    assert "agent_register" in client.fails("send_message", {"from": "qoder", "to": "qoder", "message": "x"})
    assert "agent_register" in client.fails("get_messages", {"agent_id": "qoder"})
    assert ask(client, "agent_register", agent_id="codex", agent_name="Codex")["agent_id"] == "codex"
    assert client.tools()["send_message"]["description"].startswith("You are codex. You can reach: qoder.")
    assert ask(client, "agent_register", agent_id="qoder")["agent_id"] == "codex"
    send(client, "qoder", "hello")
    assert ask(qoder, "get_messages")["messages"][0]["from"] == "codex"

    send(qoder, "codex", "while away")
    assert client.close() == 0
    later = home.mcp()
    ask(later, "agent_register", agent_id="CODEX")
    assert unread(later) == ["while away"]


def test_no_one_can_register_as_a_speaker_a_configured_agent_or_the_owner(home, cloud):
    home.configure(endpoint(cloud, "小智A"), "[agent codex]")
    client = home.mcp()
    for name in ("小智A", "小智 ａ", '"小智A"', "codex", "CODEX", "admin", '"admin"', "all", "“all”", ""):
        client.fails("agent_register", {"agent_id": name, "agent_name": "x"})
    assert ask(client, "agent_list")["you"] is None
    assert "belongs to [endpoint 小智A]" in home.cli("mcp", "--as", "小智A", ok=False).err
    assert "reserved" in home.cli("mcp", "--as", "admin", ok=False).err
    assert ask(home.mcp("--as", "Codex"), "agent_list")["you"] == "codex"


@pytest.mark.parametrize("section", ["[endpoint hall]\nurl = ${XIAOZHI_URL}", ""], ids=["section", "no section"])
def test_an_agent_reaches_a_speaker_whose_url_only_the_bridge_was_given(home, cloud, section):
    """Coding agents start their servers with a bare environment, unlike a service manager or a shell."""
    home.configure(section, "[agent codex]")
    home.start(env={"XIAOZHI_URL": cloud.url()}, wait=False)
    speaker = cloud.wait_link()
    name = re.match(r"You are (.+?)\. ", speaker.listed["send_message"]["description"])[1]
    home.mcp().fails("agent_register", {"agent_id": name})
    (codex,) = agents(home, "codex")
    send(speaker, "codex", "question")
    assert unread(codex) == ["question"]
    send(codex, name, "answer")
    assert heard(speaker) == [("codex", "answer")]


def test_speakers_and_agents_share_one_post_office(home, cloud):
    (hall,) = start_speakers(home, cloud, "hall", expect=["codex"])
    (codex,) = agents(home, "codex")
    kinds = {agent["agent_id"]: agent["kind"] for agent in ask(codex, "agent_list")["agents"]}
    assert kinds == {"hall": "speaker", "codex": "agent"}
    send(codex, "hall", "the build is green")
    assert heard(hall) == [("codex", "the build is green")]


def test_it_dials_no_endpoint_and_starts_no_upstream_that_it_does_not_offer(home, cloud):
    home.configure(endpoint(cloud, "hall"), f"[upstream fake]\ncommand = {fake_server()}")
    (codex,) = agents(home, "codex")
    assert set(codex.tools()) == TOOLS
    with pytest.raises(RpcError, match="Unknown tool"):
        codex.call("calculate", {"expression": "1+1"})
    stays(lambda: not cloud.attempts and not codex.process.descendants(), 0.5)


def test_more_tools_can_be_added_and_their_results_pass_whole(home):
    home.configure(
        f"[bridge]\nmax_result_bytes = 1024\n[upstream all]\ncommand = {need('node')} {need('server-everything')}"
    )
    codex = home.mcp("--as", "codex", "--tools", "calculate,all_*")
    listed = wait_for(lambda: (tools := codex.tools()) and "all_echo" in tools and tools)
    assert {name for name in listed if not name.startswith("all_")} == TOOLS | {"calculate"}
    by_ending = {name[4:].replace("-", "_"): name for name in listed}
    assert codex.ok("all_echo", {"message": "字" * 50_000}) == "Echo: " + "字" * 50_000
    assert "image" in [item["type"] for item in codex.call(by_ending["get_tiny_image"])["content"]]
    weather = by_ending["get_structured_content"]
    result = codex.call(weather, {"location": "Chicago"})
    assert result["structuredContent"] == result.json()
    assert set(listed[weather]["outputSchema"]["properties"]) == set(result["structuredContent"])


def test_every_initialize_revision_is_echoed(home):
    client = home.mcp("--as", "codex", handshake=False)
    for revision in ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"):
        assert client.handshake(revision)["protocolVersion"] == revision
    assert client.handshake("1999-01-01")["protocolVersion"] == "2025-11-25"


def test_the_modern_revision_needs_no_handshake(home):
    client = home.mcp("--as", "codex", handshake=False)
    assert MODERN in client.request("server/discover", {"_meta": META})["supportedVersions"]
    listing = client.request("tools/list", {"_meta": META})
    assert ({tool["name"] for tool in listing["tools"]}, listing["resultType"]) == (TOOLS, "complete")
    result = client.request("tools/call", {"name": "agent_list", "_meta": META})
    assert (json.loads(result["content"][0]["text"])["you"], result["resultType"]) == ("codex", "complete")
    future = {**META, "io.modelcontextprotocol/protocolVersion": "2099-01-01"}
    assert client.reply(client.begin("tools/list", {"_meta": future}))["error"]["code"] == -32022


def test_a_modern_client_is_told_of_changes_only_after_it_subscribes(home):
    client = home.mcp("--as", "codex", handshake=False)
    client.request("tools/list", {"_meta": META})
    agents(home, "qoder")
    client.request("tools/call", {"name": "agent_list", "_meta": META})
    assert "qoder" in str(client.request("tools/list", {"_meta": META}))
    assert client.unread == []

    key = client.begin("subscriptions/listen", {"notifications": {"toolsListChanged": True}, "_meta": META})
    client.notification("notifications/subscriptions/acknowledged")
    agents(home, "claude")
    change = client.notification("notifications/tools/list_changed")
    assert change["params"]["_meta"] == {"io.modelcontextprotocol/subscriptionId": key}


def test_piped_requests_are_answered_before_it_exits(home):
    calls = [("send_message", {"to": "admin", "message": "hi"}), ("get_messages", {"wait_seconds": 300})]
    requests = [
        json.dumps(
            {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": {"name": name, "arguments": args}}
        )
        for number, (name, args) in enumerate(calls)
    ]
    lines = home.cli("mcp", "--as", "codex", input="\n".join(["not json", *requests])).out.splitlines()
    replies = {reply["id"]: reply for reply in map(json.loads, lines)}
    assert replies[None]["error"]["code"] == -32700
    assert json.loads(replies[0]["result"]["content"][0]["text"])["status"] == "sent"
    assert texts(json.loads(replies[1]["result"]["content"][0]["text"])) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sdk", "mode", "revision"),
    [
        ("python", "1.x", "2025-11-25"),
        ("python", "legacy", "2025-11-25"),
        ("python", "auto", MODERN),
        ("typescript", "1.x", "2025-11-25"),
        ("typescript", "legacy", "2025-11-25"),
        ("typescript", "auto", MODERN),
    ],
)
def test_official_clients_complete_a_task_between_two_agents(home, sdk, mode, revision):
    if sdk == "python":
        driver = [need("mcp1-python") if mode == "1.x" else sys.executable, ROOT / "tests/support/sdk_loop.py"]
    else:
        (home.cwd / "node_modules").symlink_to(need("node_modules"))
        copy = home.cwd / "sdk_loop.mjs"  # Node looks for packages beside the file.
        copy.write_bytes((ROOT / "tests/support/sdk_loop.mjs").read_bytes())
        driver = [need("node"), copy]
    done = home.run([*driver, mode, *home.command, "mcp", "--as"])
    assert done.code == 0, done.text
    seen = done.json()
    assert (seen["revision"], set(seen["tools"])) == (revision, TOOLS)
    assert texts(seen["given"]) == ["检查 LVGL 初始化"]
    assert (seen["task"]["status"], seen["task"]["result"]) == ("completed", "found it")
    assert texts(seen["told"]) == ["completed: found it"]
    assert "already ended" in seen["refusal"]
