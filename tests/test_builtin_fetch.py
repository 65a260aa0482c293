"""fetch_page, http_request, port_check and dns_lookup, with lan enabled. All pages are synthetic."""

import gzip
import itertools
import random
import re
import socket
import time
import zlib

import pytest

from support import Response, WebServer
from support.builtin import MB, speaking

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    with speaking(tmp_path_factory.mktemp("fetch"), "enable = lan") as speaker:
        yield speaker


def html(body, charset="", **headers):
    kind = f"text/html; charset={charset}" if charset else "text/html"
    return Response(body, headers={"Content-Type": kind, **{k.replace("_", "-"): v for k, v in headers.items()}})


def redirect(url, status=302):
    return Response(status=status, headers={"Location": url})


def test_a_page_is_its_title_and_main_text(speaker, web):
    page = """<!doctype html><title>西湖 &amp; 断桥</title><style>p {}</style><script>let a = "<p>code";</script>
        <nav><a href=/>Home</a></nav><div>Cookie notice</div>
        <article><h1>断桥残雪</h1><p>第一段，<b>很</b>美。<p hidden>Hidden<p>Second
        paragraph<table><tr><td>1<td>2</table></article><footer>Copyright</footer>"""
    lines = speaker.ok("fetch_page", url=web.route("/", page)).splitlines()
    assert lines == ["西湖 & 断桥", "断桥残雪", "第一段，很美。", "Second paragraph", "1 2"]


def test_plain_text_is_left_as_it_is(speaker, web):
    url = web.route("/", Response(b"a <b> c\n  d", headers={"Content-Type": "text/plain"}))
    assert speaker.ok("fetch_page", url=url) == "a <b> c\n  d"


@pytest.mark.parametrize(
    ("header", "meta", "encoding", "text"),
    [
        ("GBK", "", "gbk", "你好，世界"),
        ("", '<meta charset="gbk">', "gbk", "你好，世界"),
        ("", '<meta http-equiv="Content-Type" content="text/html; charset=gb2312">', "gbk", "朱镕基"),
        ("big5", "", "big5", "臺灣"),
        ("utf-8", "<meta charset=gbk>", "utf-8", "the header 优先"),
        ("", "", "utf-8", "你好，世界"),
        ("utf8mb4", "", "utf-8", "你好，世界"),
        ("", "<meta charset=utf-16>", "utf-8", "你好，世界"),
        ("gbk", "", "utf-8-sig", "你好，世界"),
        ("utf-16", "", "utf-16", "你好，世界"),
        ("iso-8859-1", "", "cp1252", "“café”"),
    ],
)
def test_the_charset_is_found_as_a_browser_finds_it(speaker, web, header, meta, encoding, text):
    assert speaker.ok("fetch_page", url=web.route("/", html(f"{meta}<p>{text}".encode(encoding), header))) == text


def test_a_page_in_an_undeclared_charset_is_named_as_such(speaker, web):
    assert "charset" in speaker.fails("fetch_page", url=web.route("/", html("<p>你好，世界".encode("gbk"))))


def test_the_hints_lead_through_a_long_page(speaker, web):
    text = "".join(f"{n}号" for n in range(3000))
    url = web.route("/", f"<p>{text}")
    first, hint = speaker.ok("fetch_page", url=url).splitlines()
    assert "start=8000" in hint
    assert first + speaker.ok("fetch_page", url=url, start=8000, max_length=30000) == text


def test_failures_say_what_happened(speaker, web):
    image = Response(b"\x89PNG\0", headers={"Content-Type": "image/png"})
    assert "image/png" in speaker.fails("fetch_page", url=web.route("/image", image))
    assert "404" in speaker.fails("fetch_page", url=web.url("/missing"))
    assert "Too many redirects" in speaker.fails("fetch_page", url=web.route("/loop", redirect("/loop")))
    assert re.search("URL|redirect", speaker.fails("fetch_page", url=web.route("/bad", redirect("http://[broken"))))


def test_certificates_are_verified(speaker, own, ca):
    server = own(WebServer(tls=ca.server()))
    assert "ca_file" in speaker.fails("fetch_page", url=server.route("/", "private"))
    assert not server.requests


@pytest.mark.parametrize("tool", ["fetch_page", "http_request"])
def test_only_http_and_https_are_fetched(speaker, web, tool):
    for url in (speaker.home.config.as_uri(), f"ftp://127.0.0.1:{web.port}/", "data:text/plain,x"):
        assert "http://" in speaker.fails(tool, url=url)
        assert "http://" in speaker.fails(tool, url=web.route("/", redirect(url)))


def test_chinese_paths_and_relative_redirects_are_followed(speaker, web):
    web.route("/end", "<p>arrived")
    web.route("/%E8%A5%BF%20%E6%B9%96/a", redirect("../end", 301))
    assert speaker.ok("fetch_page", url=web.url("/西 湖/a")) == "arrived"


@pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compressed_pages_are_unpacked(speaker, web, encoding, pack):
    url = web.route("/", html(pack("<p>你好".encode()), Content_Encoding=encoding))
    assert speaker.ok("fetch_page", url=url) == "你好"


def test_a_page_that_was_cut_short_is_not_passed_off_as_whole(speaker, web):
    body = b"<p>" + random.Random(0).randbytes(500).hex().encode()
    for page in (
        html(body, Content_Length=5000, Connection="close"),
        html(gzip.compress(body)[:-100], Content_Encoding="gzip"),
    ):
        assert re.search("cut short|damaged", speaker.link.call("fetch_page", {"url": web.route("/", page)}).text)


@pytest.mark.parametrize("tool", ["fetch_page", "http_request"])
class TestBounds:
    def test_an_endless_page_is_cut(self, speaker, web, tool):
        url = web.route("/", html(itertools.repeat(b"<p>more and more" * 4000)))
        assert re.search(
            r"more and more[^[]*\[The (page goes on|rest was left out)", speaker.strain(tool, url=url).text
        )

    def test_a_compression_bomb_is_not_unpacked(self, speaker, web, tool):
        packer = zlib.compressobj(wbits=31)
        head = packer.compress(b"<p>") + packer.flush(zlib.Z_FULL_FLUSH)
        megabyte = packer.compress(b"a" * MB) + packer.flush(zlib.Z_FULL_FLUSH)
        result = speaker.strain(tool, url=web.route("/", html(head + megabyte * 2000, Content_Encoding="gzip")))
        assert "aaaa" in result.text and len(result.text) < 31_000

    def test_a_charset_that_is_no_web_charset_costs_no_time(self, speaker, web, tool):
        url = web.route("/", html(b"a" * 500_000 + b"-" + b"b" * 500_000, "punycode"))
        assert re.search("aaaa|charset", speaker.strain(tool, url=url).text)


@pytest.mark.parametrize(
    "tail", ["<div>" * 400_000, "<!--" * 500_000, "<a " * 100_000, "<![x " * 1000, "&#" + "1" * 5000 + ";"], ids=len
)
def test_broken_markup_does_not_lose_the_text_before_it(speaker, web, tail):
    result = speaker.strain("fetch_page", url=web.route("/", "<p>start</p>" + tail))
    assert result.text.startswith("start")


@pytest.mark.slow
def test_a_page_that_drips_for_ever_is_given_up(speaker, web):
    def drip():
        while True:
            yield b"."
            time.sleep(0.2)

    result = speaker.strain("fetch_page", url=web.route("/", html(drip())))
    assert result.is_error and "15 s" in result.text


class TestHttpRequest:
    def test_method_headers_and_body_arrive(self, speaker, web):
        url = web.route("/", Response({"ok": 1}, 201))
        text = speaker.ok("http_request", url=url, method="put", headers='{"x-count": 3}', body={"名": 1})
        assert text == 'HTTP 201 application/json\n{"ok": 1}'
        (request,) = web.requests
        assert (request.method, request.json(), request.headers["X-Count"]) == ("PUT", {"名": 1}, "3")
        assert request.headers["Content-Type"] == "application/json"

    def test_any_status_is_an_answer(self, speaker, web):
        url = web.route("/", Response("sorry", 503))
        assert re.fullmatch("HTTP 503 .*\nsorry", speaker.ok("http_request", url=url))
        assert re.fullmatch("HTTP 503 .*\n?", speaker.ok("http_request", url=url, method="HEAD"))

    def test_headers_do_not_follow_a_redirect_to_another_site(self, speaker, web, own):
        other = own(WebServer())
        url = web.route("/", redirect(other.route("/", "arrived")))
        assert "arrived" in speaker.ok("http_request", url=url, headers={"Authorization": "a", "X-Key": "b"})
        assert web.requests[0].headers["X-Key"] == "b"
        assert not {"Authorization", "X-Key"} & set(other.requests[0].headers)

    @pytest.mark.parametrize(("status", "then"), [(303, ("GET", b"")), (307, ("POST", b"data"))])
    def test_a_redirect_keeps_the_body_only_when_it_says_so(self, speaker, web, status, then):
        speaker.ok("http_request", url=web.route("/", redirect("/next", status)), method="POST", body="data")
        assert (web.requests[1].method, web.requests[1].body) == then

    @pytest.mark.parametrize(
        "headers", [{"X": "a\r\nY: b"}, {"a b": "c"}, {"host": "other"}, {"Content-Length": "1"}, {"X": "中文"}]
    )
    def test_headers_that_would_bend_the_request_are_refused(self, speaker, web, headers):
        assert "cannot be sent" in speaker.fails("http_request", url=web.url(), headers=headers)
        assert not web.requests

    def test_an_unusual_method_is_refused(self, speaker, web):
        assert "GET" in speaker.fails("http_request", url=web.url(), method="CONNECT")


def test_port_check_tells_open_from_closed(speaker, web):
    assert "is open" in speaker.ok("port_check", host="127.0.0.1", port=str(web.port), timeout=3000)
    assert "is open" in speaker.ok("port_check", host=web.url("/path"), port=web.port)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "is closed" in speaker.ok("port_check", host="127.0.0.1", port=deaf.getsockname()[1])


def test_dns_lookup_gives_the_addresses(speaker):
    assert "127.0.0.1" in speaker.ok("dns_lookup", domain="localhost")
