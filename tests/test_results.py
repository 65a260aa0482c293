"""Results at the Xiaozhi door: one text item, in pages when long, and later when slow."""

import json
import re
import time

import pytest

from support import fake_server

FOOTER = re.compile(r'\n\[[^\[\n]*get_result[^\n]*id="(r_[A-Za-z0-9]+)"[^\n]*\]\Z')
BASE64 = "QUJD" * 1000
IMAGE = {"type": "image", "data": BASE64, "mimeType": "image/png"}


@pytest.fixture
def speaker(connect):
    """speaker(settings, sections) connects to a bridge that has the upstream "up"."""
    return lambda settings="", *more: connect(
        f"[bridge]\nlist_wait = 30\n{settings}", f"[upstream up]\ncommand = {fake_server()}", *more
    )


def text(words):
    return {"type": "text", "text": words}


def spoken(link, **result):
    """The one text item that an upstream's result becomes."""
    [item] = link.call("up_verbatim", {"result": result})["content"]
    return item["text"]


def id_in(words):
    return re.search(r"r_[A-Za-z0-9]+", words[-100:]).group()


def read_on(link, page):
    """The whole text that starts with this page."""
    pages = []
    while footer := FOOTER.search(page):
        pages.append(page[: footer.start()])
        page = link.call("get_result", {"id": footer[1]}).text
    return "".join([*pages, page])


def outcome(link, id):
    while "Still running" in (result := link.call("get_result", {"id": id})).text:
        assert id_in(result.text) == id
    return result


def largest_reply(link):
    return max(len(message.encode()) for message in link.received if '"content":[' in message)


def test_one_text_item_carries_everything(speaker):
    link = speaker()
    assert spoken(link, content=[text("一"), text("二")]) == "一\n二"
    assert spoken(link, content=[], structuredContent={"温度": 21, "ok": True}) == '{"温度":21,"ok":true}'
    assert spoken(link, content=[text('{"a": 1}')], structuredContent={"a": 1}) == '{"a": 1}'
    assert spoken(link, content=[text("Found one")], structuredContent={"id": 7}) == 'Found one\n{"id":7}'
    assert spoken(link, content=[{"type": "resource", "resource": {"uri": "a:b", "text": "inside"}}]) == "inside"
    assert "file:///a.pdf" in spoken(link, content=[{"type": "resource_link", "uri": "file:///a.pdf", "name": "a"}])
    assert spoken(link, content=[]) == spoken(link) == "(The tool returned nothing.)"
    assert spoken(link, content=["bare", None, text("kept")]) == "bare\nnull\nkept"
    assert spoken(link, content="not in a list") == "not in a list"


def test_images_and_audio_are_described_and_never_sent(speaker):
    link = speaker()
    audio = {"type": "audio", "data": BASE64, "mimeType": "audio/wav"}
    blob = {"type": "resource", "resource": {"uri": "a:b", "blob": BASE64, "mimeType": "application/pdf"}}
    said = spoken(link, content=[IMAGE, audio, blob, text("caption")])
    assert re.fullmatch(r".*image/png, 2.9 KB.*\n.*audio/wav.*\n.*application/pdf.*\ncaption", said)
    said = spoken(link, content=[IMAGE], structuredContent={"width": 640, "picture": IMAGE})
    assert "640" in said
    assert not any("QUJDQUJD" in message for message in link.received)


def test_error_text_is_also_in_result_error(speaker):
    link = speaker()
    assert link.call("up_fail", {"text": "坏了"}) == {"content": [text("坏了")], "isError": True, "error": "坏了"}
    assert link.call("up_refuse", {"text": "no"})["error"] == "up: no"
    assert "error" not in link.call("up_echo", {"text": "fine"})


def test_a_top_level_action_is_not_taken_for_a_command(speaker):
    link = speaker()
    for command in ('{"action": "RESPONSE", "response": "hi"}', ' \n{"a": 1, "\\u0061ction": null}'):
        assert link.ok("up_echo", {"text": command}) == "Result: " + command
    assert spoken(link, structuredContent={"action": "on", "id": 1}) == 'Result: {"action":"on","id":1}'
    for harmless in ('{"data": {"action": "on"}}', '[{"action": "on"}]'):
        assert link.ok("up_echo", {"text": harmless}) == harmless


@pytest.mark.parametrize(("limit", "language"), [(1024, "zh"), (8192, "en")])
def test_a_long_result_comes_whole_in_pages_that_fit(speaker, limit, language):
    link = speaker(f"max_result_bytes = {limit}\nlanguage = {language}")
    chinese = "".join(chr(0x4E00 + n) for n in range(5000))
    whole = read_on(link, spoken(link, content=[text(chinese), IMAGE]))
    assert whole.startswith(chinese + "\n[image: image/png") and len(whole) < 5100
    escaped = "".join(f'{n}"\\\x01😀\n' for n in range(1500))
    assert read_on(link, link.ok("up_echo", {"text": escaped})) == escaped
    assert read_on(link, link.fails("up_fail", {"text": escaped})) == escaped
    for size in range(limit - 130, limit - 70):  # Around the longest text that needs no paging.
        assert read_on(link, link.ok("up_big", {"count": size})) == "x" * size
    assert limit - 2 <= largest_reply(link) <= limit


def test_a_page_can_be_read_again_and_the_end_is_told(speaker):
    link = speaker("max_result_bytes = 1024")
    first = link.ok("up_echo", {"text": (whole := " ".join(map(str, range(1000))))})
    id = id_in(first)
    assert read_on(link, first) == whole
    assert "That was all" in link.ok("get_result", {"id": id})
    assert link.ok("get_result", {"id": id, "page": 1}) == first
    assert read_on(link, first) == whole


def test_a_slow_call_goes_on_and_its_outcome_is_fetched(speaker):
    link = speaker("call_deadline = 0.5")
    call = link.begin_call("up_sleep", {"seconds": 3, "text": "好" * 5000})
    link.ping()
    answer = link.end_call(call)
    assert "Still running" in answer.text and not answer.is_error
    assert read_on(link, outcome(link, id_in(answer.text)).text) == "好" * 5000
    assert sum(json.loads(message).get("id") == call for message in link.received) == 1


def test_a_slow_call_that_fails_is_fetched_as_an_error(speaker):
    link = speaker("call_deadline = 0.2", f"[upstream brief]\ncommand = {fake_server()}\ntimeout = 1.5")
    running = link.ok("call_tool", {"name": "brief_sleep", "arguments": {"seconds": 60}})
    assert "Timed out" in outcome(link, id_in(running))["error"]


def test_a_held_result_belongs_to_its_caller_and_outlives_the_link(cloud, speaker):
    link = speaker("call_deadline = 0.2", f"[endpoint other]\nurl = {cloud.url('other')}")
    id = id_in(link.ok("up_sleep", {"seconds": 1.5, "text": "private"}))
    link.abort()
    assert "expired, or the id is wrong" in cloud.wait_link("other").fails("get_result", {"id": id})
    assert outcome(cloud.wait_link(after=link), id).text == "private"


def test_a_held_result_says_when_it_has_expired(speaker):
    link = speaker("result_seconds = 1")
    id = id_in(link.ok("up_big"))
    for _ in range(8):
        time.sleep(2.2)  # Asking renews it, so it cannot be polled any faster.
        if (result := link.call("get_result", {"id": id, "page": 1})).is_error:
            break
    assert "expired" in result["error"]


@pytest.mark.parametrize(("results", "size"), [(16, 2_000_000), (510, 2000)], ids=["bytes", "count"])
def test_held_results_are_bounded_and_the_oldest_go(speaker, results, size):
    link = speaker("max_result_bytes = 1024")
    ids = [id_in(link.ok("up_big", {"count": size})) for _ in range(results)]
    assert "expired" in link.fails("get_result", {"id": ids[0]})
    assert link.ok("get_result", {"id": ids[-2]}).startswith("xxx")


def test_a_reply_with_a_notice_of_mail_still_fits(home, speaker):
    link = speaker("max_result_bytes = 1024\nlanguage = zh")
    home.cli("call", "send_message", '{"to": "main", "content": "你好"}')
    assert "read_messages" in link.fails("up_fail", {"text": "长" * 2000})
    assert largest_reply(link) <= 1024


def test_lists_and_pages_fit_with_the_long_ids_of_the_relay(home, relay):
    home.configure(
        "[bridge]\nlist_wait = 30\nmax_message_bytes = 4096\nmax_result_bytes = 8192",
        f"[endpoint main]\nurl = {relay.url()}\n[upstream up]\ncommand = {fake_server('--many', 100)}",
    )
    home.start().wait_state("up", "ready")
    relay.max_size = 4096
    link = relay.wait_link()
    assert "get_result" in link.handshake()
    assert read_on(link, link.ok("up_big", {"text": "长", "count": 5000})) == "长" * 5000
