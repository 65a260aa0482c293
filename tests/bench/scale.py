"""Memory for each endpoint, and the cost of doing nothing."""

import contextlib
import selectors
import time

from .endpoint import make_certificate
from .load import EchoLoad
from .options import scratch
from .product import running
from .report import Table, check, progress
from .upstream import stdio_echo

ENDPOINTS = 200


class Fleet:
    """A bridge with `count` endpoints, each of which has been listed and has made a call."""

    def __init__(self, stack, options, count, certificate):
        users = [f"room{number}" for number in range(count)]
        upstream = stdio_echo(options.python)
        self.bridge, endpoint = stack.enter_context(running(options, certificate, upstream=upstream, users=users))
        self.links = list(endpoint.accept_users(count, "up_echo").values())
        for link in self.links:
            EchoLoad(link).one_call()
        self.resident = self.bridge.resident_mb()

    def files(self):
        """The size and time of everything in the home, which includes the bridge's console output."""
        return {(path, path.stat().st_size, path.stat().st_mtime_ns) for path in self.bridge.home.rglob("*")}


def idle(links, seconds):
    """Do what an idle cloud does: answer WebSocket pings, and ping over JSON-RPC once a minute."""
    with selectors.DefaultSelector() as selector:
        for link in links:
            selector.register(link.socket, selectors.EVENT_READ, link)
            if seconds >= 60:
                link.request("ping")
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for key, _ in selector.select(deadline - time.monotonic()):
                key.data.receive()


def run(options):
    seconds = 5 if options.quick else 60
    with contextlib.ExitStack() as stack:
        schemes = {"ws://": None, "wss://": make_certificate(stack.enter_context(scratch()))}
        fleets = {
            (scheme, count): Fleet(stack, options, count, certificate)
            for scheme, certificate in schemes.items()
            for count in (1, ENDPOINTS)
        }
        table = Table("Many endpoints", ("Link", "With 1, MB", f"With {ENDPOINTS}, MB", "For each, KB"))
        for scheme in schemes:
            one, many = fleets[scheme, 1].resident, fleets[scheme, ENDPOINTS].resident
            each = (many - one) * 1024 / (ENDPOINTS - 1)
            table.row(scheme, one, many, each, checks=[check(each, "<", 100)])
        yield table

        progress(f"idling for {seconds} s")
        links = [link for fleet in fleets.values() for link in fleet.links]
        idle(links, 3)  # Lets the lines about starting reach the log.
        before = {key: (fleet.files(), fleet.bridge.cpu_seconds()) for key, fleet in fleets.items()}
        idle(links, seconds)
        table = Table(f"Idle for {seconds} s")
        for (scheme, count), fleet in fleets.items():
            files, cpu = before[scheme, count]
            share = (fleet.bridge.cpu_seconds() - cpu) / seconds * 100
            changed = ", ".join(sorted({entry[0].name for entry in files ^ fleet.files()})) or "none"
            table.judge(f"CPU with {count} on {scheme}, % of a core", share, "<", 0.1)
            table.judge(f"Files written with {count} on {scheme}", changed, "=", "none")
        yield table
