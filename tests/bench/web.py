"""Synthetic search engines, weather service and pages on loopback, in a process apart from the one that times pings."""

import contextlib
import html
import json
import multiprocessing
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LARGE_PAGE = 2_000_000
LARGE_RESULTS = 500_000
PARAGRAPH = '<div class="row"><p>杭州今天多云。The lake is <a href="/lake">calm</a> &amp; the tea is ready.</p></div>\n'
# The markup around the results, and that of one result.
ENGINES = {
    "/bing": (
        '<ol id="b_results">{}</ol>',
        '<li class="b_algo"><h2><a href="{url}">{title}</a></h2><div class="b_caption"><p>{text}</p></div></li>',
    ),
    "/so360": (
        '<ul class="result">{}</ul>',
        '<li class="res-list"><h3 class="res-title"><a href="{url}" data-mdurl="{url}">{title}</a></h3>'
        '<p class="res-desc">{text}</p></li>',
    ),
    "/duckduckgo": (
        '<div id="links">{}</div>',
        '<div class="result web-result"><h2><a class="result__a" href="{url}">{title}</a></h2>'
        '<a class="result__snippet" href="{url}">{text}</a></div>',
    ),
}
PLACE = {
    "id": 1,
    "name": "杭州",
    "latitude": 30.29,
    "longitude": 120.16,
    "feature_code": "PPLA",
    "timezone": "Asia/Shanghai",
    "population": 9000000,
    "country_code": "CN",
    "country": "中国",
    "admin1": "浙江",
}


def page(size, main=""):
    filler = PARAGRAPH * (size // len(PARAGRAPH.encode()))
    head = '<head><meta charset="utf-8"><title>西湖</title></head>'
    return f"<!doctype html><html>{head}<body>{filler}{main}</body></html>"


def results(path, query):
    outer, item = ENGINES[path]
    words = html.escape(query)
    items = [
        item.format(url=f"http://127.0.0.1{path}/{n}", title=f"{words} {n}", text=f"On {words}.") for n in range(10)
    ]
    return page(LARGE_RESULTS if "large" in query else 2000, outer.format("".join(items)))


def forecast(query):
    """A value of 3, which is also a weather code, for each variable that was asked for."""
    days = range(1, int(query.get("forecast_days", 7)) + 1)
    return {
        "timezone": "Asia/Shanghai",
        "utc_offset_seconds": 28800,
        "current": {**dict.fromkeys(query.get("current", "").split(","), 3), "time": "2027-01-01T12:00"},
        "daily": {
            **{name: [3] * len(days) for name in query.get("daily", "").split(",")},
            "time": [f"2027-01-{day:02}" for day in days],
        },
    }


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        path, _, search = self.path.partition("?")
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        query = dict(urllib.parse.parse_qsl(f"{search}&{form}"))
        if path == "/geocoding":
            kind, text = "application/json", json.dumps({"results": [PLACE]})
        elif path == "/forecast":
            kind, text = "application/json", json.dumps(forecast(query))
        elif path in ENGINES:
            kind, text = "text/html", results(path, query.get("q", ""))
        else:
            kind, text = "text/html", page(LARGE_PAGE if path == "/large" else 2000)
        body = text.encode()
        self.send_response(200)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # A client may stop reading when it has enough.
            self.wfile.write(body)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving():
    """Yield the site's URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            process.kill()
            process.join(10)
