"""The client scenarios of the official conformance suite, played through the bridge's commands."""

import re
import shlex
import sys

import pytest

from support import isolated, program
from support.programs import SUPPORT

pytestmark = pytest.mark.slow

LEGACY = ["initialize", "tools_call", "sse-retry"]
# request-metadata does not fit: it fails any client that tries `initialize` first.
STATELESS = [
    "tools_call",
    "http-standard-headers",
    "http-custom-headers",
    "http-invalid-tool-headers",
    "sep-2322-client-request-state",
    "json-schema-ref-no-deref",
    "json-schema-2020-12-preservation",
]


def play(home, suite, scenario, *options):
    driver = shlex.join(map(str, [sys.executable, SUPPORT / "conformance_client.py", *home.command]))
    command = program(suite, "client", "--command", driver, "--scenario", scenario, "--timeout", 50_000, *options)
    outcome = home.run(isolated(*command))  # The suite's servers listen on every interface.
    assert outcome.code == 0, outcome.text
    assert re.search(r"Passed: ([1-9]\d*)/\1, 0 failed", outcome.text), outcome.text


@pytest.mark.parametrize("suite", ["conformance", "conformance-alpha"])
@pytest.mark.parametrize("scenario", LEGACY)
def test_passes_with_a_handshake(home, suite, scenario):
    play(home, suite, scenario)


@pytest.mark.parametrize("scenario", STATELESS)
def test_passes_in_the_stateless_revision(home, scenario):
    play(home, "conformance-alpha", scenario, "--spec-version", "2026-07-28")
