"""Where the programs that the tests drive are, and what happens when one is missing."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SUPPORT = Path(__file__).resolve().parent
ROOT = SUPPORT.parent.parent
SCRIPT = ROOT / "xiaozhi_bridge.py"
TOOLS = ROOT / ".tools"
NODE_MODULES = TOOLS / "npm/node_modules"
PATH = os.pathsep.join([str(TOOLS / "node/bin"), os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
NPM_CPU = "arm64" if platform.machine() == "aarch64" else "x64"

INSTALLED = {
    "python3.6": TOOLS / "python3.6/bin/python",
    "python3.7": TOOLS / "python3.7/bin/python",
    "python3.8": TOOLS / "python3.8/bin/python",
    "python3.14": TOOLS / "python3.14/bin/python",
    "python2.7": TOOLS / "python2.7/bin/python",
    "wstest": TOOLS / "python2.7/bin/wstest",
    "windows-python": TOOLS / "windows/python.exe",
    "mcp1-python": TOOLS / "mcp1/bin/python",
    "mcp-server-time": TOOLS / "venv/bin/mcp-server-time",
    "node_modules": NODE_MODULES,
    "server-memory": NODE_MODULES / "@modelcontextprotocol/server-memory/dist/index.js",
    "server-everything": NODE_MODULES / "@modelcontextprotocol/server-everything/dist/index.js",
    "server-filesystem": NODE_MODULES / "@modelcontextprotocol/server-filesystem/dist/index.js",
    "conformance": NODE_MODULES / "@modelcontextprotocol/conformance/dist/index.js",
    "conformance-alpha": NODE_MODULES / "conformance-alpha/dist/index.js",
    "codex": NODE_MODULES / "@openai/codex/bin/codex.js",
    # The binary that the package's install script, which is not run, would link to.
    "claude": NODE_MODULES / f"@anthropic-ai/claude-code-linux-{NPM_CPU}/claude",
}


class Command(list):
    """An argument list whose str() is a command line for bridge.ini."""

    def __init__(self, *words):
        super().__init__(str(word) for word in words)

    def __str__(self):
        return " ".join(quote(word) for word in self)


def quote(word):
    if re.fullmatch(r"[^\s'\"]+", word):
        return word
    return f"'{word}'" if '"' in word else f'"{word}"'


def missing(what):
    """Skip the test, but fail it in CI, where a skip would hide that nothing was checked."""
    __tracebackhide__ = True
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI needs {what}")
    pytest.skip(f"needs {what} (see .ci/run)")


def need(name):
    """The path of a tool: a key of INSTALLED, or else anything on PATH."""
    __tracebackhide__ = True
    if name in INSTALLED:  # Never from PATH, where python3.8 may be a version manager's shim that cannot run.
        return str(INSTALLED[name]) if INSTALLED[name].exists() else missing(name)
    return shutil.which(name, path=PATH) or missing(name)


def program(name, *args):
    """The command that runs a tool, with its interpreter in front when it has one."""
    path = need(name)
    if name == "wstest":
        return Command(Path(path).with_name("python"), SUPPORT / "wstest_loopback.py", *args)
    if name.startswith("conformance"):
        version = subprocess.check_output([need("node"), "--version"], text=True)
        if int(version[1:].split(".")[0]) < 22:
            missing("Node.js 22")
    return Command(need("node"), path, *args) if path.endswith(".js") else Command(path, *args)


def bridge_python():
    """The interpreter under test: BRIDGE_PYTHON (a path, or a name for need), or else this one."""
    return need(os.environ.get("BRIDGE_PYTHON") or sys.executable)


def fake_server(*switches, python=sys.executable):
    """The command for fake_mcp.py, whose --help lists the switches."""
    return Command(python, "-S", SUPPORT / "fake_mcp.py", *switches)
