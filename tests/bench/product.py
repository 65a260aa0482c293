"""Run xiaozhi_bridge.py as a user would: a copy of the script in a home folder, with a bridge.ini."""

import contextlib
import http.client
import json
import shlex
import shutil
import subprocess
import urllib.parse

from .endpoint import TIMEOUT, Endpoint, Fault
from .options import scratch
from .process import Process, environment

TOKEN = "benchmark-panel-token-0123456789"
SERVICES = ("bing", "so360", "duckduckgo", "geocoding", "forecast")


class Bridge(Process):
    """A running bridge with one link for each of `users`. `settings` go under [bridge]; `site` is the web mock."""

    def __init__(
        self, options, home, endpoint, upstream=None, users=("alice",), site=None, as_module=False, **settings
    ):
        if endpoint.certificate:
            settings["ca_file"] = endpoint.certificate
        # Without a mock, the services point at a path on the endpoint's own port, so that nothing can leave loopback.
        site = site or f"http://127.0.0.1:{endpoint.listener.getsockname()[1]}"
        sections = {
            "bridge": settings,
            "panel": {"listen": "127.0.0.1:0", "token": TOKEN},
            "services": {name: f"{site}/{name}" for name in SERVICES},
            **{f"endpoint {user}": {"url": endpoint.url(user), "user": user} for user in users},
        }
        if upstream:
            sections["upstream up"] = (
                {"url": upstream.url} if upstream.url else {"command": shlex.join(upstream.command)}
            )
        lines = []
        for name, keys in sections.items():
            lines += [f"[{name}]", *(f"{key} = {value}" for key, value in keys.items()), ""]
        (home / "bridge.ini").write_text("\n".join(lines), encoding="utf-8")
        (home / "bridge.ini").chmod(0o600)

        script = home / "xiaozhi_bridge.py"
        if not script.exists():
            shutil.copy2(options.script, script)
        self.home = home
        self.command = [options.python, *(["-m", script.stem] if as_module else [str(script)]), "--home", str(home)]
        super().__init__([*self.command, "run"], home)

    def panel(self):
        command = [*self.command, "status", "--json"]
        status = json.loads(subprocess.check_output(command, env=environment(self.home), timeout=TIMEOUT))
        return Panel(status["panel"])


class Panel:
    def __init__(self, url):
        self.address = urllib.parse.urlsplit(url).netloc

    def get(self, path):
        """Read one route, on a new connection."""
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=TIMEOUT)) as connection:
            connection.request("GET", path, headers={"Authorization": f"Bearer {TOKEN}"})
            response = connection.getresponse()
            body = response.read()
        if response.status != 200:
            raise Fault(f"GET {path} gave {response.status}: {body[:200]!r}")
        return body


def start_once(options, home, as_module=False):
    """Get the very first start out of the way: it makes the data folder and, under `python -m`, the bytecode."""
    with Endpoint() as endpoint, Bridge(options, home, endpoint, as_module=as_module):
        endpoint.accept()


@contextlib.contextmanager
def running(options, certificate=None, **keywords):
    """A bridge on its second start in a new home, and the endpoint that it is dialling."""
    with scratch() as home:
        start_once(options, home)
        with Endpoint(certificate) as endpoint, Bridge(options, home, endpoint, **keywords) as bridge:
            yield bridge, endpoint
