"""search_web and search_status. Every page here is synthetic, written after the engines' known markup."""

import base64
import contextlib
import itertools
import re
from urllib.parse import parse_qsl, quote

import pytest

from support import Response, WebServer
from support.builtin import is_chinese, speaking

pytestmark = pytest.mark.e2e
QUERY = "杭州 西湖"


def bing(*urls, title="杭州西湖", kind="b_algo"):
    return "".join(
        f"""<li class="{kind}"><a class=tilk href="https://badge.example/">badge</a>
        <h2><a target=_blank target=_blank href="{url}"><strong>{title}</strong>攻略</a></h2>
        <div class="b_caption"><p><span class="algoSlug_icon">网页</span>来自&nbsp;Bing</p></div></li>"""
        for url in urls
    )


def so360(*urls):
    return "".join(
        f"""<li class="res-list"><h3 class="res-title"><a href="https://so.example/link?m=1" data-mdurl="{url}">
        <em>西湖</em>门票</a></h3><p class="res-desc">来自 360</p></li>"""
        for url in urls
    )


def duckduckgo(*urls, kind=""):
    return "".join(
        f"""<div class="result web-result {kind}"><h2><a href="//duckduckgo.com/l/?uddg={quote(url, "")}&amp;rut=1">
        West Lake</a></h2><a class="result__snippet">From <b>DuckDuckGo</b></a></div>"""
        for url in urls
    )


def searxng(*urls):
    return {"results": [{"title": "西湖", "url": url, "content": "From SearXNG"} for url in urls]}


def links(text):
    return re.findall(r"(?m)^https?://\S+$", text)


def site(name):
    return f"https://{name}.example/"


@pytest.fixture
def start(tmp_path, web):
    """start(bing=answer, ...) runs a bridge that has those engines alone."""
    with contextlib.ExitStack() as stack:

        def start(language="en", **answers):
            urls = {name: web.route(f"/{name}/search", answer) for name, answer in answers.items()}
            if "searxng" in urls:
                urls["searxng"] = web.url("/searxng")
            return stack.enter_context(speaking(tmp_path, urls=urls, language=language))

        yield start


def asked(web):
    return [request.path.split("/")[1] for request in web.requests]


def test_results_are_merged_in_order_without_repeats(start, web):
    speaker = start(
        searxng=searxng(site("a")),
        bing=bing("http://www.a.example", site("b")),
        so360=so360(site("b") + "#top", site("c")),
        duckduckgo=duckduckgo(site("c"), site("d") + "?x=1&y=2"),
    )
    assert speaker.ok("search_web", query=QUERY).splitlines() == [
        *("1. 西湖", "From SearXNG", site("a")),
        *("2. 杭州西湖攻略", "来自 Bing", site("b")),
        *("3. 西湖门票", "来自 360", site("c")),
        *("4. West Lake", "From DuckDuckGo", site("d") + "?x=1&y=2"),
    ]
    assert asked(web) == ["searxng", "bing", "so360", "duckduckgo"]


def test_each_engine_is_asked_in_its_own_way(start, web):
    cookie = Response(so360(site("c")), headers={"Set-Cookie": "id=7; Path=/"})
    speaker = start(searxng=searxng(), bing="<html>", so360=cookie, duckduckgo="<html>")
    speaker.ok("search_web", query="C++ & 西湖 !w")
    speaker.ok("search_web", query=QUERY, engine=360)
    to_searxng, to_bing, to_360, to_duckduckgo, again = web.requests
    assert to_searxng.query == {"q": "C++ & 西湖 !w", "format": "json"}
    assert to_bing.query["q"] == to_360.query["q"] == "C++ & 西湖 !w"
    assert to_bing.headers["User-Agent"].startswith("Mozilla/5.0")
    assert to_duckduckgo.method == "POST"
    assert dict(parse_qsl(to_duckduckgo.text))["q"].split() == ["C++", "&", "西湖", "w"]
    assert again.headers["Cookie"] == "id=7"


def test_360_gets_its_cookie_back_when_it_redirects_to_set_it(start):
    def answer(request):
        if request.headers["Cookie"] == "id=7":
            return so360(site("a"))
        return Response(status=302, headers={"Set-Cookie": "id=7; Path=/", "Location": "/so360/search?q=x"})

    assert links(start(so360=answer).ok("search_web", query=QUERY)) == [site("a")]


def test_later_engines_are_spared_once_there_is_enough(start, web):
    speaker = start(bing=bing(*map(site, range(25))), so360=so360(site("z")))
    assert len(links(speaker.ok("search_web", query=QUERY))) == 8
    assert links(speaker.ok("search_web", query=QUERY, count="2")) == [site(0), site(1)]
    assert asked(web) == ["bing", "bing"]
    assert speaker.ok("search_status") == "bing: working\n360: not used yet"
    assert links(speaker.ok("search_web", query=QUERY, engine="360")) == [site("z")]
    assert "set up" in speaker.fails("search_web", query=QUERY, engine="duckduckgo")
    assert "1 to 499" in speaker.fails("search_web", query=" ")


def test_ads_and_filler_go_and_wrapped_links_are_unwrapped(start):
    def wrapped(url):
        return "https://www.bing.com/ck/a?p=1&amp;u=a1" + base64.urlsafe_b64encode(url.encode()).decode().rstrip("=")

    page = bing(site("ad"), kind="b_algo b_ad") + f"<li class=b_ad><ul>{bing(site('nested-ad'))}</ul></li>"
    page += bing("https://www.bing.com/aclick?ld=1", wrapped("javascript:void(0)"), wrapped(site("a") + "??>>"))
    page += bing(site("one-word"), title="杭州银行") + bing(site("unrelated"), title="Best laptops")
    page += bing("https://learn.microsoft.com/x", title="杭州西湖广告法")
    others = duckduckgo(site("ad"), kind="result--ad") + duckduckgo("https://duckduckgo.com/y.js?ad=1", site("b"))
    found = links(start(bing=page, duckduckgo=others).ok("search_web", query=QUERY))
    assert found == [site("a") + "??>>", "https://learn.microsoft.com/x", site("b")]


@pytest.mark.parametrize(
    ("engine", "answer"),
    [
        ("bing", '<html><div id="b_captcha"></div>'),
        ("so360", "<html><title>访问异常页面</title>"),
        ("so360", ""),
        ("duckduckgo", '<form id="challenge-form"></form>'),
        ("duckduckgo", Response("<html>", 202)),
        ("searxng", Response("Forbidden", 403)),
    ],
)
def test_a_blocked_engine_is_named_and_rested(start, web, engine, answer):
    speaker = start(**{engine: answer})
    for _ in range(2):
        assert "blocked" in speaker.fails("search_web", query=QUERY)
    assert asked(web) == [engine]
    status = speaker.ok("search_status")
    assert re.search(r"blocked, resting for \d+ s", status)
    assert ("search.formats" in status) == (engine == "searxng")


def test_nothing_found_is_no_failure_and_no_reason_to_rest(start, web):
    speaker = start(bing="<title>x - Search</title><li class=b_no>No results</li>")
    assert speaker.ok("search_web", query=QUERY).startswith("Nothing found.")
    assert speaker.ok("search_status") == "bing: found nothing"
    web.route("/bing/search", "<title>验证码 - 搜索</title>" + bing(site("a"), title="验证码"))
    assert links(speaker.ok("search_web", query="验证码")) == [site("a")]


def test_a_search_for_the_word_captcha_that_finds_nothing_is_no_block(start):
    speaker = start(bing="<title>zzqx captcha - Search</title><ol id=b_results><li class=b_no>No results</li></ol>")
    assert speaker.ok("search_web", query="zzqx captcha").startswith("Nothing found.")


def test_a_searxng_that_answers_no_json_has_not_found_nothing(start):
    speaker = start(searxng="<html><title>Router login</title>")
    assert "found nothing" not in speaker.fails("search_web", query=QUERY)


def test_status_gives_each_engines_own_state_in_chinese(start):
    answers = {"searxng": Response(status=500), "bing": bing(site("x"), title="无关"), "so360": ""}
    speaker = start("zh", duckduckgo=duckduckgo(site("a")), **answers)
    assert links(speaker.ok("search_web", query=QUERY)) == [site("a")]
    lines = speaker.ok("search_status").splitlines()
    assert all(map(is_chinese, lines))
    for line, word in zip(lines, ("500", "无关", "拦截", "正常"), strict=True):
        assert word in line


def test_an_engine_that_was_down_is_tried_again_when_there_is_no_other(start, web):
    speaker = start(bing=Response(status=503))
    assert "HTTP 503" in speaker.fails("search_web", query=QUERY)
    web.route("/bing/search", bing(site("a")))
    assert links(speaker.ok("search_web", query=QUERY)) == [site("a")]


def test_broken_engines_do_not_cost_the_results_of_a_good_one(start):
    speaker = start(
        searxng={"results": [None, 7, {"title": ["x"], "url": {"a": 1}}]},
        bing=Response(status=302, headers={"Location": "http://[broken"}),
        so360=lambda request: Response(itertools.repeat(b"<p>" + b"x" * 60_000)),
        duckduckgo=duckduckgo(site("a")),
    )
    assert links(speaker.strain("search_web", query=QUERY).text) == [site("a")]


def test_an_engine_cannot_redirect_into_the_private_network(start, own):
    private = own(WebServer())
    speaker = start(bing=Response(status=302, headers={"Location": private.url()}))
    assert "not a public address" in speaker.fails("search_web", query=QUERY)
    assert not private.requests


def test_with_every_engine_off_both_tools_say_so(start):
    speaker = start()
    assert "auto" not in speaker.fails("search_web", query=QUERY)
    assert "engine" in speaker.link.call("search_status").text
