"""Loopback ports, and namespaces for programs that would listen on every interface or call home."""

import os
import re
import socket
import subprocess
import sys

import pytest

from .programs import ROOT, Command, missing, need
from .waiting import PATIENCE, wait_for

INSIDE = "BRIDGE_TESTS_IN_NETNS"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_port(port, timeout=PATIENCE):
    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(listening, f"port {port} to open", timeout)


def isolated(*command):
    """The command, run in a new network namespace that has only loopback."""
    unshare = [need("unshare"), "--net", *(["--map-root-user"] if os.geteuid() else [])]
    prefix = [*unshare, "sh", "-c", '"$0" link set lo up && exec "$@"', need("ip")]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        missing("the right to make network namespaces")
    return Command(*prefix, *command)


def isolate_test(item):
    """Make a test run, fixtures and all, in a pytest of its own inside a namespace."""

    def run():
        command = isolated(sys.executable, "-m", "pytest", "-qra", "-p", "no:cacheprovider", item.nodeid)
        done = subprocess.run(command, cwd=ROOT, env={**os.environ, INSIDE: "1"}, capture_output=True, text=True)
        if done.returncode:
            pytest.fail(done.stdout + done.stderr, pytrace=False)
        if skipped := re.search(r"^SKIPPED \[1\] (.*)", done.stdout, re.MULTILINE):
            pytest.skip(skipped[1])

    if INSIDE not in os.environ:
        item.setup, item.runtest = lambda: None, run
        # The inner pytest keeps the time limit, so that it can clean up after a test that hangs.
        item.add_marker(pytest.mark.timeout(0), append=False)
