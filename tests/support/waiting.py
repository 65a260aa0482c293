"""Waiting on conditions, so that no test guesses how long something takes."""

import time

# Long enough for a busy machine; a passing test never waits it out.
PATIENCE = 20


def wait_for(condition, what="the condition", timeout=PATIENCE, interval=0.02):
    """Poll until condition() is true, and return its value."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what}")
        time.sleep(interval)
    return value


def stays(condition, seconds=1, what="the condition"):
    """Assert that condition() is true all through the next seconds."""
    __tracebackhide__ = True
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition(), f"{what} did not hold for {seconds} s"
        time.sleep(0.02)
