"""Timed calls on a link. Every reply to an echo call is checked for its id and its text."""

import time

from .endpoint import TIMEOUT, Fault, failed, frame, ids

IN_FLIGHT = 16
CALL = b'{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":"%s","arguments":{"text":"%s"}}}'


def milliseconds(action, *arguments, **keywords):
    """How long one action takes."""
    start = time.perf_counter()
    action(*arguments, **keywords)
    return (time.perf_counter() - start) * 1000


class EchoLoad:
    def __init__(self, link, tool="up_echo"):
        self.link = link
        self.tool = tool.encode()
        self.pending = {}

    def send(self, count):
        frames = []
        for _ in range(count):
            number = next(ids)
            text = self.pending[number] = f"打开客厅的灯 {number}"
            frames.append(frame(CALL % (number, self.tool, text.encode())))
        self.link.socket.sendall(b"".join(frames))

    def collect(self, errors_allowed=False):
        """Wait for some replies, check them, and return how many were errors."""
        errors, replies, deadline = 0, self.link.receive(), time.monotonic() + TIMEOUT
        while not replies:
            if time.monotonic() > deadline:
                raise Fault(f"calls {list(self.pending)} were never answered")
            replies = self.link.receive()
        for reply in replies:
            text = self.pending.pop(reply["id"], None)
            if text is None:
                raise Fault(f"a reply to no call in flight on this link: {reply}")
            if failed(reply):
                errors += 1
                if not errors_allowed:
                    raise Fault(f"an echo call failed: {reply}")
            elif reply["result"]["content"][0]["text"] != text:
                raise Fault(f"expected {text!r}, got {reply}")
        return errors

    def drain(self, errors_allowed=False):
        errors = 0
        while self.pending:
            errors += self.collect(errors_allowed)
        return errors

    def run(self, seconds=TIMEOUT, calls=10**9):
        """Keep IN_FLIGHT calls in flight until either limit is reached; return the calls made and their rate."""
        sent, start = 0, time.perf_counter()
        while sent < calls and time.perf_counter() - start < seconds:
            count = min(IN_FLIGHT - len(self.pending), calls - sent)
            self.send(count)
            sent += count
            self.collect()
        self.drain()
        return sent, sent / (time.perf_counter() - start)

    def one_call(self):
        self.send(1)
        self.drain()
