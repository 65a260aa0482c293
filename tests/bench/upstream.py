"""The echo server as an upstream: a command for a bridge to start, or a URL that is already served."""

import contextlib
import subprocess
from typing import NamedTuple

from .options import HERE


class Upstream(NamedTuple):
    command: list | None = None
    url: str | None = None
    pid: int | None = None


def echo_command(python, *arguments):
    return [python, "-I", "-S", str(HERE / "echo.py"), *map(str, arguments)]


def stdio_echo(python, tools=1, label="benchmark"):
    return Upstream(command=echo_command(python, "stdio", tools, label))


@contextlib.contextmanager
def http_echo(python):
    with subprocess.Popen(echo_command(python, "http"), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            yield Upstream(url=f"http://127.0.0.1:{int(server.stdout.readline())}/mcp", pid=server.pid)
        finally:
            server.kill()
