"""The real Codex CLI and Claude Code, against a scripted model."""

import json

import pytest

from support import fake_server
from support.model import Edit, Fail, Mcp, Shell, Write, set_up_claude, set_up_codex

pytestmark = [pytest.mark.netns, pytest.mark.slow]

STEPS = Write("note.txt", "one\n"), Edit("note.txt", "one", "two"), Shell("cat note.txt")
ECHO = Mcp("fake", "echo", {"text": "through MCP"})


def events(home, cli, *args, code=0):
    """Run a CLI in its project with a prompt on stdin, and return its JSON lines."""
    command = ["env", "-C", cli.project, cli.name, *args]
    outcome = home.run(command, input="写一张便条", env=cli.env)
    assert outcome.code == code, outcome.text
    return [json.loads(line) for line in outcome.out.splitlines()]


def check_the_work(model, cli):
    assert (cli.project / "note.txt").read_text() == "two\n"
    assert "写一张便条" in model.conversation
    assert "two" in model.results[-2]
    assert "through MCP" in model.results[-1]


def test_codex_follows_the_script(home, model):
    command, *args = fake_server()
    server = f"""
        [mcp_servers.fake]
        command = {json.dumps(command)}
        args = {json.dumps(args)}
        default_tools_approval_mode = "approve"
        required = true
    """
    codex = set_up_codex(home, model, server)
    flags = "exec", "--json", "--skip-git-repo-check", "-s", "workspace-write", "-"

    model.script(*STEPS, ECHO, "写好了")
    assert events(home, codex, *flags)[-2]["item"]["text"] == "写好了"
    check_the_work(model, codex)

    model.script(Fail(401, "no such key"))
    assert "no such key" in events(home, codex, *flags, code=1)[-1]["error"]["message"]


def test_claude_code_follows_the_script(home, model):
    command, *args = fake_server()
    servers = json.dumps({"mcpServers": {"fake": {"command": command, "args": args}}})
    claude = set_up_claude(home, model, {"permissions": {"allow": ["mcp__fake"]}})
    flags = "-p", "--output-format", "stream-json", "--verbose", "--permission-mode", "acceptEdits"

    model.script(*STEPS, ECHO, "写好了")
    assert events(home, claude, *flags, "--mcp-config", servers)[-1]["result"] == "写好了"
    check_the_work(model, claude)

    model.script(Fail(401, "no such key"))
    assert "no such key" in events(home, claude, *flags, code=1)[-1]["result"]
