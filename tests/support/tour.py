"""One call of every built-in, for hosts on which any of them might lack something. The web pages are synthetic."""

import hashlib
import re

from .web import Response

RESULTS = """<ol id="b_results"><li class="b_algo"><h2><a href="https://example.com/tea">Green tea guide</a></h2>
<div class="b_caption"><p>How to brew green tea.</p></div></li></ol>"""
PLACES = {"results": [{"name": "杭州", "latitude": 30.29, "longitude": 120.16, "country_code": "CN"}]}
FORECAST = {"current": {"temperature_2m": 17, "weather_code": 0}, "current_units": {"temperature_2m": "°C"}}
GBK_PAGE = Response("<p>龙井茶</p>".encode("gbk"), headers={"Content-Type": "text/html; charset=gbk"})

NEED_A_TOOLCHAIN = {"run_bash", "run_c"}


def tour_config(web):
    """Every group on, and every service pointed at the web server."""
    return f"""
        [bridge]
        enable = shell, lan
        [services]
        bing = {web.route("/bing", RESULTS)}
        so360 = off
        duckduckgo = off
        geocoding = {web.route("/places", PLACES)}
        forecast = {web.route("/forecast", FORECAST)}
    """


def take_tour(link, web, peer, skip=()):
    """Check the answer of each built-in that `link` lists. `peer` is the link of a second endpoint, named peer."""
    seen = set(skip)

    def check(tool, pattern, arguments=None, on=link):
        if tool in skip:
            return None
        seen.add(tool)
        text = on.ok(tool, arguments)
        match = re.search(pattern, text)
        assert match, f"{tool} answered: {text}"
        return match

    check("write_file", "茶/a.txt", {"path": "茶/a.txt", "content": "绿茶 one"})
    check("edit_file", "Replaced 1", {"path": "茶/a.txt", "old_text": "one", "new_text": "two"})
    check("move_file", "b.txt", {"source": "茶/a.txt", "destination": "茶/b.txt"})
    check("read_file", "绿茶 two", {"path": "茶/b.txt"})
    check("list_directory", "b.txt", {"path": "茶"})
    check("search_files", "茶/b.txt", {"content": "绿茶"})
    check("file_info", "10 B", {"path": "茶/b.txt"})

    check("fetch_page", "龙井茶", {"url": web.route("/gbk", GBK_PAGE)})
    check("search_web", "https://example.com/tea", {"query": "green tea"})
    check("search_status", "bing: working")
    check("bridge_get_weather", "17°C", {"city": "杭州"})

    check("get_system_status", r"(?s)CPU: \d+% busy.*Memory: .* free of [\d.]+ [MGT]B.*Disk ")
    check("bridge_get_current_time", r"20\d\d-\d\d-\d\d")
    check("add_note", ".", {"content": "买茶叶"})
    check("list_notes", "买茶叶")
    check("clear_notes", "1")
    check("password_gen", r"\S{24}", {"length": 24})
    check("qrcode_gen", ".", {"text": "tea"})
    check("unit_convert", "2000", {"value": 2, "from": "km", "to": "m"})
    check("calculate", r"\b42\b", {"expression": "sqrt(36) * 7"})
    check("self_test", ".")

    check("json_format", '"a": 1', {"input": '{"a":1}'})
    check("base64_encode", "6Iy2", {"text": "茶"})
    check("base64_decode", "茶", {"text": "6Iy2"})
    check("url_encode", "%E8%8C%B6", {"text": "茶"})
    check("url_decode", "茶", {"text": "%E8%8C%B6"})
    check("timestamp_convert", "2023-11-1[45]", {"input": "1700000000"})
    check("uuid_gen", r"[0-9a-f]{8}-[0-9a-f]{4}-4")
    check("hash_calc", hashlib.sha256(b"tea").hexdigest(), {"text": "tea", "algorithm": "sha256"})
    check("regex_test", "ababab", {"pattern": "(ab)+", "text": "xabababx"})  # A repeated group runs in a child.
    check("dns_lookup", r"127\.0\.0\.1", {"domain": "localhost"})
    check("http_request", "brewed", {"url": web.route("/api", {"tea": "brewed"})})
    check("port_check", "open", {"host": "127.0.0.1", "port": web.port})

    check("run_command", "^steep", {"command": "echo steep"})
    check("run_python", "^茶42", {"code": "print('茶' + str(6 * 7))"})
    check("run_bash", "^42", {"command": "echo $((6 * 7))"})
    check("run_c", "^42", {"code": '#include <stdio.h>\nint main(void) { printf("%d", 6 * 7); return 0; }'})
    check("get_code_env", r"Python: 3\.")

    check("send_message", "msg_", {"to": "peer", "content": "喝茶吗"})
    check("read_messages", "喝茶吗", on=peer)
    check("remind", "msg_", {"content": "tea", "at": "23:59"})
    task = check("create_task", r"task-\w+", {"to": "peer", "message": "brew"})[0]
    check("reply_task", "completed", {"task_id": task, "status": "completed", "message": "泡好了"}, on=peer)
    check("get_task", "泡好了", {"task_id": task})

    held = check("run_python", r"\br_[A-Za-z0-9]+", {"code": "print('x' * 12000 + 'end')"})[0]
    check("get_result", "xend", {"id": held})
    assert set(link.tools()) <= seen
