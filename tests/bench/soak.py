"""Endurance: many calls among dropped links and killed upstreams.

A test runs a short form with `table = soak(calls=2000, cycles=10)` and `assert not table.missed, table`.
"""

import os
import signal
import time
import uuid

from .endpoint import TIMEOUT, Fault
from .load import IN_FLIGHT, EchoLoad
from .options import Options
from .process import running_with
from .product import running
from .report import Table, check, progress
from .upstream import stdio_echo

DROPS = ("fin", "reset", "close")
# What "flat" allows after the warm-up. In a full run, a leak of 3 bytes a call or 3 KB a cycle exceeds it.
SLACK = {"Resident, MB": 2, "Descriptors": 0, "Threads": 0}


class Soak:
    def __init__(self, bridge, endpoint, label):
        self.bridge = bridge
        self.label = label
        self.endpoint = endpoint
        self.load = EchoLoad(endpoint.accept("up_echo"))
        self.answered = self.errors = 0

    def kill_upstream(self):
        """Kill it with calls in flight. Each still gets one answer, good or bad, and then calls work again."""
        found = running_with(self.label)
        if len(found) != 1:
            raise Fault(f"expected one upstream process, found {found}")
        (upstream,) = found
        # Frozen first, or it would have answered them all before the signal came.
        os.kill(upstream, signal.SIGSTOP)
        self.load.send(IN_FLIGHT)
        time.sleep(0.002)
        os.kill(upstream, signal.SIGKILL)
        self.errors += self.load.drain(errors_allowed=True)
        self.answered += IN_FLIGHT
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            self.load.send(1)
            self.answered += 1
            if not self.load.drain(errors_allowed=True):
                return
            self.errors += 1
            time.sleep(0.005)
        raise Fault("the upstream never came back")

    def drop_link(self, how):
        """Drop it with calls in flight. A reply to one of those on the next link is a fault."""
        self.load.send(IN_FLIGHT)
        self.load.link.drop(how)
        self.load = EchoLoad(self.endpoint.accept("up_echo"))

    def cycle(self, number, calls):
        self.answered += self.load.run(calls=calls // 2)[0]
        self.kill_upstream()
        self.answered += self.load.run(calls=calls - calls // 2)[0]
        self.drop_link(DROPS[number % len(DROPS)])

    def sample(self):
        """Memory, descriptors and threads, once the bridge has had a moment to clear up."""
        self.load.one_call()
        late = self.load.link.poll(0.5)
        if late:
            raise Fault(f"replies to no call in flight on this link: {late}")
        return self.bridge.resident_mb(), self.bridge.descriptors(), self.bridge.threads()


def soak(calls=1_000_000, cycles=1000, options=None):
    """Each cycle kills the upstream once and drops the link once. A lost, repeated or wrong reply raises an error."""
    options = options or Options()
    label = uuid.uuid4().hex
    upstream = stdio_echo(options.python, label=label)
    tenth = max(cycles // 10, 1)
    with running(options, upstream=upstream, retry_min=0.01, retry_max=0.05) as (bridge, endpoint):
        state = Soak(bridge, endpoint, label)
        samples = []
        for number in range(1, cycles + 1):
            state.cycle(number, -(-calls // cycles))
            if number % tenth == 0 or number == cycles:
                samples.append(state.sample())
                progress(f"soak: cycle {number} of {cycles}, {samples[-1][0]:.1f} MB")
        upstreams = len({*running_with(label), *bridge.children()})
        bridge.stop()
        orphans = len(running_with(label))

    title = f"Soak with {cycles:,} dropped links and {cycles:,} killed upstreams"
    table = Table(title, ("Figure", "After the first tenth", "At the end"))
    for (name, slack), first, last in zip(SLACK.items(), samples[0], samples[-1], strict=True):
        table.row(name, first, last, checks=[check(last, "<=", first + slack)])
    table.row("Calls answered exactly once", None, state.answered, checks=[check(state.answered, ">=", calls)])
    table.row("Of those, errors while the upstream was down", None, state.errors)
    table.row("Upstream processes, zombies included", None, upstreams, checks=[check(upstreams, "=", 1)])
    table.row("Left after the bridge stopped", None, orphans, checks=[check(orphans, "=", 0)])
    return table


def run(options):
    calls = options.calls or (20_000 if options.quick else 1_000_000)
    yield soak(calls, max(calls // 1000, 1), options)
