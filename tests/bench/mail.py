"""What a durable send costs, and how that grows with the mailbox."""

import contextlib
import itertools
import os
import re
import time
from statistics import mean, median

from .endpoint import Fault
from .load import milliseconds
from .product import running
from .report import Table, check, progress

SIZES = (50, 5000)
BATCH = 25
NAMES = itertools.count()
RECORD = b"x" * 199 + b"\n"


class Mailbox:
    """Bob's mailbox in one bridge. He reads each batch, so that at the cap every send also drops an old message."""

    def __init__(self, bridge, endpoint):
        self.bridge = bridge
        links = endpoint.accept_users(2, "send_message")
        self.alice, self.bob = links["alice"], links["bob"]
        self.sent = 0
        self.forget()

    def forget(self):
        self.times, self.written, self.to_disk = [], 0, 0

    def send(self):
        self.sent += 1
        self.alice.call("send_message", to="bob", content=f"晚饭七点开始 note{self.sent:06}")

    def send_batch(self):
        written, to_disk = self.bridge.bytes_written(), self.bridge.bytes_to_disk()
        self.times += [milliseconds(self.send) for _ in range(BATCH)]
        self.written += self.bridge.bytes_written() - written
        self.to_disk += self.bridge.bytes_to_disk() - to_disk

        unread = set(range(self.sent - BATCH + 1, self.sent + 1))
        for _ in range(BATCH):
            unread -= set(map(int, re.findall(r"note(\d{6})", self.bob.call("read_messages"))))
            if not unread:
                return
        raise Fault(f"messages {sorted(unread)} were acknowledged but never read")

    def wake_up(self):
        """Milliseconds from the start of a send until a waiting reader has it."""
        waiting = self.bob.send("tools/call", {"name": "read_messages", "arguments": {"wait_seconds": 10}})
        time.sleep(0.1)
        took = milliseconds(self.send)
        start = time.perf_counter()
        if f"note{self.sent:06}" not in str(self.bob.reply_to(waiting)):
            raise Fault("a waiting reader did not get the message")
        return took + (time.perf_counter() - start) * 1000


def write_durably(folder):
    """The least that one new file costs: write, fsync, rename, and fsync of its folder."""
    with open(folder / "draft", "xb", buffering=0) as file:
        file.write(RECORD)
        os.fsync(file.fileno())
    os.rename(folder / "draft", folder / str(next(NAMES)))
    descriptor = os.open(folder, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def memory_of_full_mailboxes(options, count, text):
    """Megabytes that a bridge gains from filling a mailbox and reading it, once a few messages have warmed it up."""
    with running(options, users=("alice", "bob"), mailbox_size=count, mailbox_bytes=1 << 30) as (bridge, endpoint):
        links = endpoint.accept_users(2, "send_message")

        def fill(messages):
            for _ in range(messages):
                links["alice"].call("send_message", to="bob", content=text)
            links["bob"].call("read_messages")
            return bridge.resident_mb()

        before = fill(5)
        return fill(count - 5) - before


def run(options):
    batches = (500 if options.quick else 6000) // BATCH
    with contextlib.ExitStack() as stack:
        boxes = []
        for size in reversed(SIZES):  # The slow one first, so that no link waits long with its pings unanswered.
            progress(f"filling a mailbox of {size:,}")
            box = Mailbox(*stack.enter_context(running(options, users=("alice", "bob"), mailbox_size=size)))
            for _ in range(size // BATCH):
                box.send_batch()
            box.forget()
            boxes.insert(0, box)
        small, large = boxes
        bare = small.bridge.home / "bare"
        bare.mkdir()
        syncs, empties = [], []
        for _ in range(batches):
            syncs += [milliseconds(write_durably, bare) for _ in range(BATCH)]
            empties += [milliseconds(small.alice.call, "url_encode", text="a") for _ in range(BATCH)]
            small.send_batch()
            large.send_batch()
        wake_up = max(small.wake_up() for _ in range(5))

    table = Table("A durable send")
    table.row("Bare write, fsync, rename and folder fsync, ms", median(syncs))
    table.row("Empty call, ms", median(empties))
    for size, box in zip(SIZES, boxes, strict=True):
        limit = 2 * (median(syncs) + median(empties))
        table.judge(f"send_message, mailbox of {size:,}, ms", median(box.times), "<=", limit, "2x their sum")
    table.judge("From a send to a waiting reader, worst of 5, ms", wake_up, "<", 300)
    for count, length in ((5000, 20), (500, 100_000)):
        gained = memory_of_full_mailboxes(options, count, "x" * length)
        table.judge(f"Resident gained by {count:,} messages of {length:,} characters, MB", gained, "<", 2)
    yield table

    table = Table("Growth with the mailbox", ["For each send", *(f"Mailbox of {size:,}" for size in SIZES), "Ratio"])
    for label, figure in (
        ("Median time, ms", lambda box: median(box.times)),
        ("Mean time, ms", lambda box: mean(box.times)),
        ("Bytes written, log included", lambda box: box.written / len(box.times)),
        ("Bytes of pages sent to disk", lambda box: box.to_disk / len(box.times)),
    ):
        ratio = figure(large) / figure(small) if figure(small) else None
        table.row(label, figure(small), figure(large), ratio, checks=[check(ratio, "<=", 1.5)] if ratio else ())
    yield table
