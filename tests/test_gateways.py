"""A remote server behind ordinary web plumbing: balancers, compression, redirects and rate limits."""

import json
import zlib

import pytest

from support import Response, WebServer, stays, wait_for
from support.http_mcp import LegacyServer, StreamableServer, event, stream, text_reply
from support.upstreams import PATIENT
from support.web import encode

SERVERS = {
    "json": StreamableServer,
    "events": lambda web: StreamableServer(web, events=True),
    "sse": LegacyServer,
}
each_transport = pytest.mark.parametrize("kind", SERVERS)


def behind(web, gateway):
    """Put gateway(request, pass_on) in front of every route."""
    for path, answer in list(web.routes.items()):
        web.route(path, lambda request, answer=answer: gateway(request, lambda: answer(request)))


def echoes(connect, url, *keys):
    link = connect(PATIENT, f"[upstream up]\nurl = {url}", *keys)
    assert [link.ok("up_echo", {"text": text}) for text in ("一", "二" * 2000, "三")] == ["一", "二" * 2000, "三"]
    return link


@each_transport
def test_a_balancers_cookies_are_sent_back_beside_the_owners(connect, web, kind):
    server, wrong = SERVERS[kind](web), []

    def balancer(request, pass_on):
        cookies, response = set(request.headers.get("Cookie", "").split("; ")), pass_on()
        if "backend=b" not in cookies:
            fresh = ["backend=b; Path=/; HttpOnly", "seen=1", "admin=1; Path=/admin", "gone=1", "gone=; Max-Age=0"]
            response.headers = response.headers | {"Set-Cookie": fresh}
        if len(web.requests) > 1 and cookies != {"own=1", "backend=b", "seen=1"}:
            wrong.append(cookies)
        return response

    behind(web, balancer)
    echoes(connect, server.url, "header.cookie = own=1", "type = sse" if kind == "sse" else "")
    assert not wrong


@each_transport
@pytest.mark.parametrize(("label", "bits"), [("gzip", 31), ("deflate", 15), ("deflate", -15)])
def test_replies_that_are_compressed_unasked_are_read(connect, web, kind, label, bits):
    server = SERVERS[kind](web)

    def packed(chunks):
        packer = zlib.compressobj(wbits=bits)
        for chunk in chunks:
            yield packer.compress(chunk) + packer.flush(zlib.Z_SYNC_FLUSH)
        yield packer.flush()

    def compressor(request, pass_on):
        response = pass_on()
        body, headers = encode(response.body)
        body = b"".join(packed([body])) if isinstance(body, bytes) else packed(body)
        return Response(body, response.status, headers | response.headers | {"Content-Encoding": label})

    behind(web, compressor)
    echoes(connect, server.url)


def test_a_small_reply_that_unpacks_to_a_huge_one_is_refused(connect, web):
    server = StreamableServer(web)
    bomb = Response(zlib.compress(b" " * 40_000_000), headers={"Content-Encoding": "deflate"})
    server.on["tools/call"] = lambda message: bomb
    assert "larger than 16" in connect(PATIENT, f"[upstream up]\nurl = {server.url}").fails("up_echo")


@each_transport
def test_interim_replies_odd_case_and_a_byte_order_mark_change_nothing(connect, web, kind):
    server = SERVERS[kind](web)

    def gateway(request, pass_on):
        response = pass_on()
        response.interim = b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\nHTTP/1.1 102 Processing\r\n\r\n"
        response.headers = {name: value.title() if "/" in value else value for name, value in response.headers.items()}
        if isinstance(response.body, dict):
            response.body = json.dumps(response.body).encode("utf-8-sig")
        return response

    behind(web, gateway)
    echoes(connect, server.url)


def test_the_token_follows_the_same_host_from_http_to_https(connect, web, own, ca):
    secure = own(WebServer(tls=ca.server()))
    server = StreamableServer(secure)
    url = web.route("/mcp", Response(status=308, headers={"Location": server.url}))
    echoes(connect, url, "header.Authorization = Bearer abc", f"[bridge]\nca_file = {ca.file}")
    assert {request.headers["Authorization"] for request in secure.requests} == {"Bearer abc"}


def test_a_redirect_that_the_token_does_not_follow_is_named(home, web, own):
    other = own(WebServer())
    url = web.route("/mcp", Response(status=307, headers={"Location": other.route("/", Response(status=401))}))
    home.configure(f"[upstream up]\nurl = {url}\nheader.Authorization = Bearer abc")
    assert f"sent us on to {other.url()}" in home.cli("tools").err


def test_an_event_stream_is_found_behind_a_302(connect, web):
    echoes(connect, web.route("/old", Response(status=302, headers={"Location": LegacyServer(web).url})))


def once(response):
    waiting = [response]
    return lambda _: waiting.pop() if waiting else None


def test_a_rate_limit_costs_neither_the_stream_nor_the_session(connect, web):
    server = StreamableServer(web, push=True)
    server.on["GET"] = once(Response(status=429))
    link = echoes(connect, server.url)
    wait_for(lambda: server.streams, "the stream to be opened again")
    server.on["tools/list"] = once(Response(status=503))
    server.announce_change()
    wait_for(lambda: len(server.received("tools/list")) == 2, "the listing")
    stays(lambda: len(server.received("initialize")) == 1, 0.5)
    assert link.ok("up_echo", {"text": "still"}) == "still"


def test_a_rate_limit_does_not_lose_an_answer_that_is_being_resumed(connect, web):
    server, limited = StreamableServer(web), once(Response(status=429))
    server.on["tools/call"] = lambda message: stream(event(None, id=1, retry=50))

    def resume(request):
        if request.headers["Last-Event-ID"]:
            return limited(request) or stream(event(text_reply(server.received("tools/call")[0], "kept")))

    server.on["GET"] = resume
    assert connect(PATIENT, f"[upstream up]\nurl = {server.url}").ok("up_echo") == "kept"
    assert len(server.calls) == 1


def test_of_a_gateways_error_page_only_the_title_is_told(connect, web):
    server = StreamableServer(web)
    server.on["tools/call"] = lambda _: Response("<html><title>502 Bad Gateway</title><body><hr>nginx", 502)
    text = connect(PATIENT, f"[upstream up]\nurl = {server.url}").fails("up_echo")
    assert "502 Bad Gateway" in text and "outcome is unknown" in text and "<" not in text
