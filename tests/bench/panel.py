"""How fast the panel's API reads, and how much an open page slows calls."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from .load import EchoLoad, milliseconds
from .product import running
from .report import Table
from .upstream import stdio_echo

READS = ("/api/status", "/api/endpoints", "/api/log?after=0", "/api/calls", "/metrics")
POLL_SECONDS = 2


def poll(panel, closed):
    """Ask what the page asks, as often."""
    after = 0
    while True:
        panel.get("/api/status")
        log = json.loads(panel.get(f"/api/log?after={after}"))
        after = log["count"]
        panel.get("/api/calls")
        if closed.wait(POLL_SECONDS):
            return


@contextlib.contextmanager
def page_open(panel):
    closed = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        polling = pool.submit(poll, panel, closed)
        try:
            yield
        finally:
            closed.set()
        polling.result()


def run(options):
    repeats, pairs, seconds = (20, 2, POLL_SECONDS) if options.quick else (200, 9, 2 * POLL_SECONDS)
    table = Table("The panel")
    with running(options, upstream=stdio_echo(options.python)) as (bridge, endpoint):
        load = EchoLoad(endpoint.accept("up_echo"))
        load.run(1)  # Fills the log and the list of recent calls.
        panel, unopened = bridge.panel(), bridge.resident_mb()
        table.row("The first GET /, ms", milliseconds(panel.get, "/"))
        for path in READS:
            table.judge(f"GET {path}, ms", median(milliseconds(panel.get, path) for _ in range(repeats)), "<", 10)
        table.row("Resident added by opening it, MB", bridge.resident_mb() - unopened)

        closed, opened = [], []
        for _ in range(pairs):
            closed.append(load.run(seconds)[1])
            with page_open(panel):
                opened.append(load.run(seconds)[1])
    table.row("Calls/s with the page closed", median(closed))
    table.row("Calls/s with the page open", median(opened))
    slowdown = median(100 * (1 - with_page / without) for with_page, without in zip(opened, closed, strict=True))
    table.judge(f"Slowdown, median of {pairs} pairs, %", slowdown, "<", 10)
    yield table
