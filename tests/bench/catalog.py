"""A catalog far too large to list: how fast it is listed and searched, and whether every tool can be called."""

import json
from statistics import median

from . import echo
from .endpoint import failed, text_of
from .load import milliseconds
from .product import running
from .report import Table
from .upstream import stdio_echo

TOOLS = 2000
# Each query is asked once, so that a cache of answers cannot stand in for the search.
QUERIES = {
    "English": "turn on the light in room {}",
    "Chinese": "打开{}号房间的灯",
    "no match": "zeppelin{}x",
}


def list_bytes(link):
    return len(json.dumps(link.request("tools/list"), ensure_ascii=False, separators=(",", ":")).encode())


def is_callable(link, name):
    reply = link.attempt("call_tool", {"name": name, "arguments": {"text": name}})
    return not failed(reply) and text_of(reply) == name


def run(options):
    repeats = 10 if options.quick else 60
    table = Table(f"Catalog of {TOOLS:,} tools")
    with running(options, upstream=stdio_echo(options.python, TOOLS)) as (bridge, endpoint):
        link = endpoint.accept("find_tools")
        listing = median(milliseconds(link.request, "tools/list") for _ in range(repeats))
        table.judge("Warm tools/list, ms", listing, "<", 20)
        table.judge("Its size, bytes", list_bytes(link), "<=", 32768, "max_message_bytes")
        table.row("The first find_tools, ms", milliseconds(link.call, "find_tools", query="fan"))
        for kind, query in QUERIES.items():
            times = [milliseconds(link.call, "find_tools", query=query.format(30 * n + 30)) for n in range(repeats)]
            table.judge(f"Warm find_tools, {kind}, ms", median(times), "<", 20)
        working = sum(is_callable(link, f"up_{tool['name']}") for tool in echo.catalog(TOOLS))
        table.judge("Tools that answer through call_tool", working, "=", TOOLS)
        table.row("Resident, MB", bridge.resident_mb())
    for language in ("en", "zh"):
        with running(options, language=language) as (_, endpoint):
            size = list_bytes(endpoint.accept())
        table.judge(f"The default list with no upstream, {language}, bytes", size, "<", 12 * 1024)
    yield table
