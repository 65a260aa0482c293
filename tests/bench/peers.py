"""Our bridge beside the others: the same driver and the same upstream, in interleaved rounds."""

import time
from statistics import median

from .contestants import Ours, contestants
from .endpoint import Endpoint, make_certificate
from .load import IN_FLIGHT, EchoLoad, milliseconds
from .options import scratch
from .process import counter, cpu_seconds
from .report import Table, check, progress
from .upstream import http_echo, stdio_echo

PIPE = "xiaozhi-mcp"
LABELS = {
    "rate": f"Calls/s, {IN_FLIGHT} in flight",
    "cpu": "CPU for a call, µs",
    "trip": "Round trip, µs",
    "memory": "Resident after load, MB",
    "start": "Start to tools listed, ms",
    "back": "Back after a drop, ms",
    "harness": "Driver and upstream CPU for a call, µs",
}


def measure(contestant, upstream, certificate, seconds):
    """One round for one contestant, in a process of its own."""
    with scratch() as folder, Endpoint(certificate) as endpoint, contestant.start(folder, endpoint, upstream) as bridge:
        link = endpoint.accept(contestant.tool)
        figures = {"start": (time.perf_counter() - bridge.started) * 1000}
        # A bridge's child is the stdio upstream, or else a helper of its own: the pipe reaches HTTP through one.
        own = [bridge.pid, *bridge.children()] if upstream.url else [bridge.pid]
        echo = [upstream.pid] if upstream.url else bridge.children()

        def clocks():
            return sum(map(cpu_seconds, own)), sum(map(cpu_seconds, echo)) + time.process_time()

        load = EchoLoad(link, contestant.tool)
        load.run(seconds / 2)
        before = clocks()
        calls, figures["rate"] = load.run(seconds)
        figures["cpu"], figures["harness"] = (
            (now - then) / calls * 1e6 for now, then in zip(clocks(), before, strict=True)
        )
        figures["memory"] = sum(counter(pid, "status", "VmRSS") for pid in own) / 1024
        figures["trip"] = median(milliseconds(load.one_call) for _ in range(int(300 * seconds))) * 1000
        if not upstream.url:
            link.drop()
            dropped = time.perf_counter()
            link = endpoint.accept(contestant.tool)
            figures["back"] = (time.perf_counter() - dropped) * 1000
            EchoLoad(link, contestant.tool).one_call()
        link.drop("close")
        return figures


def checks(figure, ours, peers):
    """The targets for one figure. The pipe has no catalog to load, so it sets no target for starting."""
    best = min(peers.values())
    best_aggregator = min(value for name, value in peers.items() if name != PIPE)
    targets = {
        "rate": [(">=", 2 * max(peers.values()), "2x the best")],
        "cpu": [("<=", best / 2, "half the best")],
        "trip": [("<=", best * 0.75, "0.75x the best")],
        "memory": [("<=", peers[PIPE], "the pipe"), ("<=", best_aggregator / 2, "half the best other")],
        "start": [("<=", best_aggregator * 0.75, "0.75x the best but the pipe")],
        "back": [("<=", best / 4, "a quarter of the best")],
    }
    return [check(ours, *target) for target in targets.get(figure, ())]


def compare(title, field, upstream, certificate, options):
    rounds, seconds = (1, 1) if options.quick else (5, 3)
    results = {contestant.name: [] for contestant in field}
    for number in range(rounds):
        progress(f"{title}: round {number + 1} of {rounds}")
        turn = number % len(field)
        for contestant in field[turn:] + field[:turn]:
            results[contestant.name].append(measure(contestant, upstream, certificate, seconds))

    table = Table(title, [f"Median of {rounds}", *results])
    for figure, label in LABELS.items():
        if figure not in results["ours"][0]:
            continue
        medians = {name: median(each[figure] for each in runs) for name, runs in results.items()}
        peers = {each.name: medians[each.name] for each in field if not isinstance(each, Ours)}
        binding = figure == "rate" or not upstream.url
        table.row(label, *medians.values(), checks=checks(figure, medians["ours"], peers) if binding else ())
    rates = [[each["rate"] for each in runs] for runs in results.values()]
    table.row("Calls/s, worst to best round", *(f"{min(each):,.0f} to {max(each):,.0f}" for each in rates))
    return table


def run(options):
    field = contestants(options)
    yield compare("stdio upstream over ws://", field, stdio_echo(options.python), None, options)
    with scratch() as folder:
        yield compare(
            "stdio upstream over wss://", field, stdio_echo(options.python), make_certificate(folder), options
        )
    with http_echo(options.python) as upstream:
        yield compare("Streamable HTTP upstream over ws://", field, upstream, None, options)
