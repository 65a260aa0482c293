"""The bridges that are compared, each set up as its own manual says and otherwise left at its defaults."""

import hashlib
import json
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

from .options import HERE, WORK
from .process import Process
from .product import Bridge, start_once
from .report import progress


def install(python, package):
    """Return the bin folder of a venv with the pinned `package`, making it when the pins or the Python are new."""
    pins = HERE / f"requirements-{package}.txt"
    venv = WORK / f"{package}-{hashlib.sha256(python.encode() + pins.read_bytes()).hexdigest()[:12]}"
    if not (venv / "ready").exists():
        progress(f"installing {package}, which needs Python 3.10 or later")
        pip = [venv / "bin" / "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-r", pins]
        for command in ([python, "-m", "venv", "--clear", venv], pip):
            subprocess.run(command, check=True, stdout=sys.stderr, timeout=900)
        (venv / "ready").touch()
    return venv / "bin"


class Ours:
    tool = "up_echo"

    def __init__(self, options, as_module=False):
        self.name = "ours, python -m" if as_module else "ours"
        self.options = options
        self.as_module = as_module

    def start(self, folder, endpoint, upstream):
        start_once(self.options, folder, self.as_module)
        return Bridge(self.options, folder, endpoint, upstream, as_module=self.as_module)


class PythonPeer:
    """xiaozhi-mcp and mcp2xiaozhi read the same mcp_config.json and the same variables."""

    tool = "echo"

    def __init__(self, python, package, *arguments):
        self.name = package
        self.command = [install(python, package) / "python", "-m", package.replace("-", "_"), *arguments]

    def start(self, folder, endpoint, upstream):
        if upstream.url:
            server = {"type": "streamablehttp", "url": upstream.url}
        else:
            server = {"type": "stdio", "command": upstream.command[0], "args": upstream.command[1:]}
        (folder / "mcp_config.json").write_text(json.dumps({"mcpServers": {"up": server}}))
        # Both look for a .env in every folder above their venv, where the checkout's own may lie.
        env = {"MCP_ENDPOINT": endpoint.url(), "PYTHON_DOTENV_DISABLED": "1"}
        if endpoint.certificate:
            # SSL_CERT_FILE replaces the system's roots. The other contestants load those too, so keep them in it.
            system = Path(ssl.get_default_verify_paths().openssl_cafile)
            roots = system.read_bytes() if system.exists() else b""
            (folder / "roots.pem").write_bytes(roots + b"\n" + endpoint.certificate.read_bytes())
            env["SSL_CERT_FILE"] = str(folder / "roots.pem")
        return Process(self.command, folder, env)


class Mini:
    name = "xiaozhi-mini"
    tool = "up_echo"

    def __init__(self, source):
        self.source = source.resolve()

    def start(self, folder, endpoint, upstream):
        # It reads the config.yaml and .env beside its script, and the ones it comes with name real services.
        shutil.copy(self.source / "index.mjs", folder)
        (folder / "node_modules").symlink_to(self.source / "node_modules")
        if upstream.url:
            server = {"type": "streamable-http", "url": upstream.url}
        else:
            server = {"type": "stdio", "command": upstream.command[0], "args": upstream.command[1:]}
        config = {"xiaozhi": {"url": endpoint.url()}, "upstreams": {"up": server}}
        (folder / "config.yaml").write_text(json.dumps(config))
        env = {"NODE_EXTRA_CA_CERTS": str(endpoint.certificate)} if endpoint.certificate else {}
        return Process(["node", "index.mjs"], folder, env)


def contestants(options):
    found = [PythonPeer(options.python, "xiaozhi-mcp"), PythonPeer(options.python, "mcp2xiaozhi", "run")]
    if options.mini:
        found.append(Mini(options.mini))
    # From a venv, like the Python peers, so that no one pays for what the system's site-packages load at start.
    options = options._replace(python=str(install(options.python, "xiaozhi-mcp") / "python"))
    return [*found, Ours(options), Ours(options, as_module=True)]
