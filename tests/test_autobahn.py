"""The WebSocket client against the Autobahn test suite."""

import json

import pytest

from support import ROOT, free_port, program, wait_port
from support.programs import SUPPORT, bridge_python

CASES_WITHOUT_COMPRESSION = 301
PASSES = {"OK", "INFORMATIONAL"}
# These put the invalid UTF-8 in the middle of a frame that is sent slowly. Failing at the frame's end is allowed.
MAY_BE_NON_STRICT = {"6.4.3", "6.4.4"}


@pytest.mark.slow
@pytest.mark.netns
@pytest.mark.timeout(600)
def test_every_case_outside_the_compression_groups_passes(home):
    port, reports = free_port(), home.cwd / "reports"
    url = f"ws://127.0.0.1:{port}"
    spec = {"url": url, "outdir": str(reports), "cases": ["*"], "exclude-cases": ["12.*", "13.*"]}
    home.spawn(program("wstest", "-m", "fuzzingserver", "-s", home.write("spec.json", json.dumps(spec))))
    wait_port(port, timeout=60)

    client = home.run([bridge_python(), "-B", SUPPORT / "echo_client.py", url], env={"PYTHONPATH": ROOT}, timeout=500)

    assert (client.code, client.err) == (0, "")
    cases = json.loads((reports / "index.json").read_text())["bridge"]
    assert len(cases) == CASES_WITHOUT_COMPRESSION
    failed = {
        name: (case["behavior"], case["behaviorClose"])
        for name, case in cases.items()
        if case["behaviorClose"] not in PASSES
        or not (case["behavior"] in PASSES or (case["behavior"] == "NON-STRICT" and name in MAY_BE_NON_STRICT))
    }
    assert failed == {}
