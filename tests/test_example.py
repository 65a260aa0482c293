"""bridge.ini.example is the reference of the settings, so it must be whole and true."""

import dataclasses
import re

import pytest

import xiaozhi_bridge as xb
from support import ROOT

EXAMPLE = (ROOT / "bridge.ini.example").read_text("utf-8")
UNCOMMENTED = re.sub(r"(?m)^#(?=\S)", "", EXAMPLE)
VARIABLES = """
XIAOZHI_URL=ws://127.0.0.1:9/mcp/?token=synthetic
PANEL_TOKEN=synthetic-panel
HA_TOKEN=synthetic-ha
CONTEXT_TOKEN=synthetic-context
DAD_ROBOT=synthetic-robot
DAD_SECRET=synthetic-secret
CODEX_TOKEN=synthetic-codex
CODEX_API_KEY=synthetic-key
"""
SHAPES = xb.SINGLE_SECTIONS | xb.NAMED_SECTIONS


def settings():
    """(kind of section, key, value, the comment right above it) for each setting in the example."""
    kind, comment = "", ""
    for line in UNCOMMENTED.splitlines():
        if line.startswith("#"):
            comment += line[1:]
            continue
        if line.startswith("["):
            kind = line.strip("[]").split()[0]
        elif line:
            key, _, value = line.partition("=")
            yield kind, key.strip(), value.strip(), comment
        comment = ""


def test_as_it_stands_it_loads_and_sets_nothing(home):
    home.write("bridge.ini", EXAMPLE)
    assert home.cli("list").text == "There are no endpoints.\n"


def test_uncommented_it_loads_without_a_complaint(home):
    home.write("bridge.ini", UNCOMMENTED)
    home.write(".env", VARIABLES)
    listing = home.cli("list")  # It reads every section, and starts or dials nothing.
    assert listing.err == ""
    assert re.search("客厅 +小智A", listing.out)


@pytest.mark.parametrize("kind", SHAPES)
def test_it_names_every_setting(kind):
    named = {key.partition(".")[0] for section, key, _, _ in settings() if section == kind}
    if kind == "agent":
        named |= {field.name for field in dataclasses.fields(xb.Access)}  # It refers to the endpoint for these.
    assert named == {field.name for field in dataclasses.fields(SHAPES[kind])} - {"section", "name"}


@pytest.mark.parametrize("kind", xb.SINGLE_SECTIONS)
def test_a_value_is_the_default_unless_its_comment_says_otherwise(kind, tmp_path):
    shown = [(key, value, comment) for section, key, value, comment in settings() if section == kind]
    lines = [f"{key} = {value}" for key, value, comment in shown if not re.search("Example:|Default:", comment)]
    config = xb.read_config(str(tmp_path), ini=xb.Ini("\n".join([f"[{kind}]", *lines])))
    assert lines and not config.faults
    assert config.sections[kind] == SHAPES[kind]()


def test_the_defaults_that_its_comments_give_are_true():
    found = re.search(r"For one call \(default (\d+)\), and for starting \(default (\d+)\)", EXAMPLE)
    assert (xb.Server().timeout, xb.Server().start_timeout) == tuple(map(int, found.groups()))
    values = {(kind, key): value for kind, key, value, _ in settings()}
    assert float(values["tool", "timeout"]) == xb.Declared().timeout
    assert float(values["agent", "timeout"]) == xb.Agent().timeout
    assert (xb.Endpoint().tools, xb.Agent().accept_from, xb.Server().idle_stop) == (("*",), (), 0)
