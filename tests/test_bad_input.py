"""Whatever an endpoint sends, it gets an error or a log line, and the bridge carries on."""

import json
import random
import struct

from support import fake_server, wait_for

FAKE = f"[upstream fake]\ncommand = {fake_server()}"
PATIENT = "[bridge]\nlist_wait = 20"


def strict_json(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON: {text!r}")

    return json.loads(text, parse_constant=refuse)


def raw_call(tool, arguments):
    return f'{{"jsonrpc":"2.0","id":"raw","method":"tools/call","params":{{"name":"{tool}","arguments":{arguments}}}}}'


def test_what_is_no_request_gets_the_right_error(connect, home):
    link = connect()
    for junk, id, code in [
        ("hello", None, -32700),
        ("", None, -32700),
        (b"\xff\x00", None, -32700),
        ('{"id":1,"method":"ping"', None, -32700),
        ("[" * 1_000_000, None, -32700),
        ("42", None, -32600),
        ("null", None, -32600),
        ("[]", None, -32600),
        ('[{"jsonrpc":"2.0","id":1,"method":"ping"}]', None, -32600),
        ('{"id":{},"method":"ping"}', None, -32600),
        ('{"id":1}', 1, -32600),
        ('{"id":1,"method":5}', 1, -32600),
        ('{"id":1,"method":"tools/call"}', 1, -32602),
        ('{"id":1,"method":"tools/call","params":[]}', 1, -32602),
        ('{"id":1,"method":"tools/call","params":{"name":["x"]}}', 1, -32602),
        ('{"id":1,"method":"tools/call","params":{"name":"calculate","arguments":[1]}}', 1, -32602),
    ]:
        link.send_raw(junk)
        assert link.reply(id)["error"]["code"] == code, junk[:80]
    link.send({"type": "connection_established", "message": "an old relay's greeting"})
    link.ping()
    assert link.unread == []
    wait_for(lambda: "not JSON" in home.log, "the log")


def test_lone_surrogates_break_nothing(connect, home):
    link = connect(PATIENT, FAKE)
    assert link.ok("fake_echo", {"text": "a\ud800b😀"}) == "a?b😀"
    assert link.reply(link.begin_call("\udc00"))["error"]["code"] == -32602
    assert link.reply(link.begin("\udc00"))["error"]["code"] == -32601
    link.fails("calculate", {"expression": "\ud800"})
    wait_for(lambda: "calculate error" in home.log, "the log")


def test_a_number_beyond_floats_never_comes_out_as_infinity(connect, home):
    record = home.cwd / "record"
    link = connect(PATIENT, f"{FAKE} --record {record}")
    link.send_raw('{"jsonrpc":"2.0","id":1e999,"method":"ping"}')
    link.send_raw(raw_call("fake_echo", '{"text":"x","a":1e999,"b":NaN}'))
    link.reply("raw")
    assert all(map(strict_json, [*link.received, *record.read_text().splitlines()]))


def test_arguments_of_any_depth_are_answered(connect, home):
    link = connect(PATIENT, FAKE)
    for depth in [*range(900, 1010, 3), 1490, 5000, 20_000, 200_000]:
        link.send_raw(raw_call("fake_echo", f'{{"deep":{"[" * depth}{"]" * depth}}}'))
        reply = link.take()
        assert "error" in reply or reply["result"]["isError"], depth
    assert link.ok("fake_echo", {"text": "still here"}) == "still here"
    assert "internal error" not in home.log


def test_requests_of_random_shapes_each_get_one_reply(connect, home):
    link, rng = connect(PATIENT, FAKE), random.Random(1)
    keys = ["name", "arguments", "_meta", "cursor", "protocolVersion", "requestId", "text", "id", "query"]
    keys.append("io.modelcontextprotocol/protocolVersion")
    atoms = [None, True, 0, -1.5, 2**80, "", "\ud800", "{}", "fake_echo", "call_tool", "get_result", "find_tools"]

    def value(depth):
        kind = rng.choice(["atom", "atom", "list", "dict"]) if depth else "atom"
        return rng.choice(atoms) if kind == "atom" else [value(depth - 1)] if kind == "list" else mapping(depth - 1)

    def mapping(depth):
        return {key: value(depth) for key in rng.sample(keys, 5)}

    for _ in range(600):
        link.notify("notifications/cancelled", value(2))
        params = mapping(2) | {"name": rng.choice(atoms[-5:])}
        reply = link.reply(link.begin(rng.choice(["initialize", "ping", "tools/list", *["tools/call"] * 5]), params))
        assert reply.get("error", {}).get("code") != -32603, params
    assert link.unread == []
    assert "internal error" not in home.log


def test_a_junk_frame_ends_the_link_with_the_right_code_and_it_comes_back(connect, cloud, home):
    link = connect("[bridge]\nstable_after = 0")
    for frame, code in [
        (b"HTTP/1.1 502 Bad Gateway\r\n\r\n", 1002),
        (b"\x81\x81mask!", 1002),
        (b"\x80\x01x", 1002),
        (b"\x81\x03\xed\xa0\x80", 1007),
        (struct.pack("!BBQ", 0x81, 127, 1 << 40), 1009),
    ]:
        link.send_bytes(frame)
        link.wait_closed()
        assert link.close_code == code
        link = cloud.wait_link(after=link)
    wait_for(lambda: home.log.count("bad frame from the server") == 5, "a log line for each")
    assert "now keeping to" not in home.log


def test_a_request_of_many_megabytes_is_served(connect):
    link = connect(PATIENT, FAKE)
    assert link.ok("fake_echo", {"text": "智" * 2_000_000}).startswith("智智智")
