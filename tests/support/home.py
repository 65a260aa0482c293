"""The product as a user has it: a folder with the script alone, its verbs, and a running bridge."""

import json
import re
import shutil
import subprocess
import textwrap
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urljoin

from .processes import Process, clean_env, kill_all, started_in
from .programs import SCRIPT, bridge_python
from .rpc import StdioClient
from .waiting import PATIENCE, wait_for
from .web import fetch

PANEL_TOKEN = "panel-token-for-the-tests"
PANEL = f"[panel]\nlisten = 127.0.0.1:0\ntoken = {PANEL_TOKEN}\n"
# The bridge catches what it did not expect, and logs it or answers with it instead of printing a traceback.
CRASH = re.compile(r"Traceback \(most recent call last\)|[Ii]nternal error: .*|内部错误：.*")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    def json(self):
        return json.loads(self.out)


class Home:
    """Commands run in an empty folder beside the home, which is also their HOME."""

    def __init__(self, folder, *, python=None, env=None):
        self.path, self.cwd = folder / "home", folder / "elsewhere"
        self.path.mkdir(parents=True)
        self.cwd.mkdir()
        self.script = self.path / SCRIPT.name
        shutil.copyfile(SCRIPT, self.script)
        self.command = [*(python or [bridge_python()]), self.script]
        self.env = dict(env or {})  # Added to the environment of every command.
        self.config = self.path / "bridge.ini"
        self.bridge = None  # The one started last.
        self._processes, self._own = [], []
        self.configure("")

    def write(self, name, content):
        """Replace a file in one step, so that a running bridge never sees half of it. Returns its path."""
        path, draft = self.path / name, self.cwd / "draft"
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(0o600)
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        return draft.replace(path)

    def configure(self, *parts):
        """Write bridge.ini from dedented parts. Unless they hold a [panel], one on a free port goes last."""
        text = "".join(textwrap.dedent(part).strip("\n") + "\n" for part in parts if part)
        self.write(self.config.name, text if "[panel]" in text else text + PANEL)

    def add_config(self, text):
        self.configure(self.config.read_text("utf-8"), text)

    @property
    def log(self):
        file = self.path / "data/bridge.log"
        return file.read_text("utf-8", "replace") if file.is_file() else ""

    def environment(self, changes=None):
        return clean_env(self.cwd, self.env | (changes or {}))

    def run(self, command, *, input="", env=None, timeout=3 * PATIENCE):
        """Run any command to its end."""
        done = subprocess.run(
            [str(word) for word in command],
            input=input.encode() if isinstance(input, str) else input,
            env=self.environment(env),
            cwd=self.cwd,
            capture_output=True,
            timeout=timeout,
        )
        return Outcome(done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace"))

    def spawn(self, command, *, env=None, talk=False, kind=Process):
        """Start any command. It ends with the test."""
        self._processes.append(kind(command, env=self.environment(env), cwd=self.cwd, talk=talk))
        return self._processes[-1]

    def cli(self, *args, ok=True, **options):
        """Run a verb. It must succeed (ok=True) or fail (False), or may do either (None)."""
        __tracebackhide__ = True
        outcome = self.run([*self.command, *args], **options)
        assert not CRASH.search(outcome.text), outcome.text
        assert ok in (None, outcome.code == 0), f"{args} exited with {outcome.code}:\n{outcome.text}"
        return outcome

    def status(self):
        return self.cli("status", "--json", ok=None).json()

    def start(self, *args, env=None, wait=True):
        """Start `run` and, unless wait=False, wait until `status` sees it."""
        self.bridge = self.spawn([*self.command, "run", *args], env=env, kind=Bridge)
        self.bridge.home = self
        self._own.append(self.bridge)
        if wait:
            self.bridge.wait_status(lambda status: True, "the bridge to start")
        return self.bridge

    def mcp(self, *args, env=None, handshake=True):
        """Start the `mcp` verb, and return a client on it."""
        client = StdioClient(self.spawn([*self.command, "mcp", *args], env=env, talk=True))
        self._own.append(client.process)
        if handshake:
            client.handshake()
        return client

    def processes(self):
        """Every live process that came from this home, orphans too, as psutil objects."""
        return started_in(self.cwd)

    def close(self):
        for process in reversed(self._processes):
            process.close()
            print(f"--- {' '.join(process.popen.args)}\n{process.output[-20_000:]}")
        kill_all(self.processes())
        crashes = CRASH.findall("\n".join([self.log, *(process.output for process in self._own)]))
        assert not crashes, f"the bridge met an error that it did not expect: {crashes[:3]}"


class Bridge(Process):
    """A running `run`."""

    home = None

    def wait_status(self, matches, what="a status", timeout=PATIENCE):
        """Poll `status --json` until matches(status) is true, and return that status."""
        __tracebackhide__ = True
        status = None

        def matched():
            nonlocal status
            assert self.running, f"the bridge exited with {self.wait()}:\n{self.output}"
            status = self.home.status()
            return status["running"] and matches(status)

        try:
            wait_for(matched, what, timeout, interval=0.1)
        except AssertionError as error:
            raise AssertionError(f"{error}\nlast status: {status}") from None
        return status

    def wait_state(self, name, state, timeout=PATIENCE):
        """Wait until the link or upstream of that name is in a state, and return its entry."""

        def entry(status):
            entries = status["links"] + status["upstreams"]
            return next((entry for entry in entries if (entry["name"], entry["state"]) == (name, state)), None)

        return entry(self.wait_status(entry, f"{name} to be {state}", timeout))

    @cached_property
    def panel(self):
        return self.wait_status(lambda status: status.get("panel"), "the panel")["panel"]

    def http(self, path, body=None, *, token=PANEL_TOKEN, headers=None, **options):
        """A request to the panel's port, with a bearer token unless token=None."""
        login = {"Authorization": f"Bearer {token}"} if token else {}
        return fetch(urljoin(self.panel, path), body, headers=login | (headers or {}), **options)
