"""A clock that the test moves, for every command of one home."""

import datetime
import time

BEIJING = datetime.timezone(datetime.timedelta(hours=8))
MONDAY = "2030-01-07 10:00"
MINUTE, HOUR, DAY = 60, 3600, 86400

LAUNCHER = """
import os, sys, threading, time

FILE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "clock")
real_time, real_monotonic, last = time.time, time.monotonic, threading.local()


def shifts():
    with open(FILE) as file:
        return [float(word) for word in file.read().split()]


def calling_line():
    frame = sys._getframe(2)
    return id(frame), frame.f_lineno


def wall():
    last.reading = calling_line(), shifts()
    return real_time() + last.reading[1][0]


def monotonic():
    # A line that compares the two clocks must not see time pass between its readings: that would be a step.
    line, reading = vars(last).pop("reading", (None, None))
    return real_monotonic() + (reading if line == calling_line() else shifts())[1]


time.time, time.monotonic = wall, monotonic
import xiaozhi_bridge

sys.exit(xiaozhi_bridge.main())
"""


def moment(when):
    """The Unix time of an ISO date and time. Without an offset, it is Beijing's."""
    wall = datetime.datetime.fromisoformat(when)
    return wall.replace(tzinfo=wall.tzinfo or BEIJING).timestamp()


class Clock:
    """Runs on by itself from `start`, or with None from now. Make it before the home's first command."""

    def __init__(self, home, start=MONDAY):
        self._home, self._wall, self._monotonic = home, 0, 0
        home.command[-1] = home.write("launch.py", LAUNCHER)
        self.step(moment(start) - time.time() if start else 0)

    def now(self):
        return time.time() + self._wall

    def step(self, seconds):
        """The clock is put right, as by NTP. No time passes."""
        self._wall += seconds
        self._home.write("clock", f"{self._wall} {self._monotonic}")

    def advance(self, seconds):
        """Time passes, also for pings and deadlines."""
        assert seconds >= 0
        self._monotonic += seconds
        self.step(seconds)

    def hurry(self, seconds):
        """Time passes for pauses and deadlines, and not on the wall."""
        self._monotonic += seconds
        self.step(0)

    def step_to(self, when):
        self.step(moment(when) - self.now())

    def advance_to(self, when):
        self.advance(moment(when) - self.now())
