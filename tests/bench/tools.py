"""Every built-in tool through the WebSocket: its time, the worst ping while it runs, and what it leaves resident."""

import time
from statistics import median

from . import web
from .cases import PURE, large_cases, make_files, small_cases
from .endpoint import TIMEOUT, Fault, failed, text_of
from .panel import READS
from .product import running
from .report import Check, Table, check, progress

PING_GAP = 0.002
COLUMNS = ("Tool", "Input", "First call, ms", "Median, ms", "Worst ping, ms", "Resident, MB", "Outcome")


def call_with_pings(link, tool, arguments):
    """Make one call, pinging until it ends; return its reply and the slowest ping in milliseconds."""
    call = link.send("tools/call", {"name": tool, "arguments": arguments})
    replies, worst, deadline = {}, 0, time.monotonic() + TIMEOUT
    while call not in replies:
        start, ping = time.perf_counter(), link.send("ping")
        while ping not in replies:
            if time.monotonic() > deadline:
                raise Fault(f"{tool} was never answered")
            replies.update((reply["id"], reply) for reply in link.receive())
        worst = max(worst, time.perf_counter() - start)
        if call not in replies:
            replies.update((reply["id"], reply) for reply in link.poll(PING_GAP))
    return replies[call], worst * 1000


def measure(link, case, repeats):
    """Alternate calls with pings and timed calls without; return the first time, the median, the worst ping, errors."""
    times, pings, errors = [], [], []
    for number in range(repeats):
        arguments = case.arguments(number)
        start = time.perf_counter()
        if number % 2:
            reply = link.attempt(case.tool, arguments)
        else:
            reply, ping = call_with_pings(link, case.tool, arguments)
            pings.append(ping)
        times.append((time.perf_counter() - start) * 1000)
        if failed(reply):
            errors.append(text_of(reply))
    return times[0], median(times[1::2]), max(pings), errors


def tabulate(title, bridge, link, cases, repeats):
    progress(title)
    table = Table(title, COLUMNS)
    for case in cases:
        first, typical, ping, errors = measure(link, case, repeats)
        checks = [Check("ping < 50", ping < 50)]
        # Refusing a large input is an answer, and the row shows it. Refusing a small one is a fault.
        if case.input == "small":
            checks.append(Check("no error", not errors))
            if case.tool in PURE:
                checks.append(Check("median < 1", typical < 1))
        outcome = f"error: {errors[0][:70]}" if errors else "ok"
        table.row(case.tool, case.input, first, typical, ping, bridge.resident_mb(), outcome, checks=checks)
    return table


def run(options):
    memory = Table("Memory as the tools are used")
    settings = {"users": ("alice", "bob"), "enable": "shell, lan"}
    with web.serving() as site, running(options, site=site, **settings) as (bridge, endpoint):
        links = endpoint.accept_users(2)
        alice, bob = links["alice"], links["bob"]
        memory.row("Resident with no tool used, MB", bridge.resident_mb())
        make_files(bridge.home / "workspace")
        small, large = small_cases(site, alice, bob), large_cases(site, alice, bob)

        def keep_alive(cases):
            """Bob is idle for long stretches, and the bridge drops a link that leaves its pings unanswered."""
            for case in cases:
                bob.request("ping")
                yield case

        yield tabulate("Built-in tools, small inputs", bridge, alice, keep_alive(small), 6 if options.quick else 40)
        memory.row("After every tool on a small input, MB", bridge.resident_mb())
        panel = bridge.panel()
        for path in ("/", *READS):
            panel.get(path)
        memory.row("After the panel was opened too, MB", bridge.resident_mb())
        yield tabulate("Built-in tools, large inputs", bridge, alice, keep_alive(large), 2 if options.quick else 6)
        memory.row("After the large inputs, MB", bridge.resident_mb())
        memory.row("Peak, MB", bridge.resident_mb("VmHWM"))

    listed = {name.removeprefix("bridge_") for name in alice.tools}
    unmeasured = ", ".join(sorted(listed - {case.tool for case in small + large})) or "none"
    memory.row("Listed tools that have no case", unmeasured, checks=[check(unmeasured, "=", "none")])
    yield memory
