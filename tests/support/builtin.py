"""A connected bridge for the tests of the built-in tools. It knows no service but those that a test gives it."""

import contextlib
import re
import time
from dataclasses import dataclass

import psutil

from .home import Home
from .rpc import ToolResult
from .xiaozhi import Cloud, CloudLink

SERVICES = ("searxng", "bing", "so360", "duckduckgo", "geocoding", "forecast")
# Results come whole, so that these tests need not turn pages.
ROOMY = "max_message_bytes = 8000000\nmax_result_bytes = 4000000"
MB = 1 << 20


def services(**urls):
    return "[services]\n" + "".join(f"{name} = {urls.get(name, 'off')}\n" for name in SERVICES)


def is_chinese(text):
    return bool(re.search(r"[\u4e00-\u9fff]", text))


@dataclass
class Speaker:
    home: Home
    cloud: Cloud
    link: CloudLink

    @property
    def workspace(self):
        path = self.home.path / "workspace"
        path.mkdir(exist_ok=True)
        return path

    def ok(self, tool, /, **arguments):
        return self.link.ok(tool, arguments)

    def fails(self, tool, /, **arguments):
        return self.link.fails(tool, arguments)

    def strain(self, tool, /, **arguments):
        """The result of a heavy call. All through it, pings must be answered and memory must stay bounded."""
        process = psutil.Process(self.home.bridge.pid)

        def memory():
            total = process.memory_info().rss
            for child in process.children():
                with contextlib.suppress(psutil.Error):
                    total += child.memory_info().rss
            return total

        before, give_up = memory(), time.monotonic() + 40
        call = self.link.begin_call(tool, arguments)
        while True:
            assert self.link.ping() < 1, "the call held up a ping"
            assert memory() - before < 300 * MB, "the call took too much memory"
            if any(message.get("id") == call for message in list(self.link.unread)):
                return ToolResult(self.link.result(call))
            assert time.monotonic() < give_up, "the call did not end"
            time.sleep(0.02)


@contextlib.contextmanager
def speaking(folder, settings="", *sections, language="en", urls=None, env=None, python=None, dotenv=""):
    """Run a bridge with `settings` under [bridge] and the endpoint "main", and give its Speaker."""
    with contextlib.closing(Cloud()) as cloud, contextlib.closing(Home(folder, python=python, env=env)) as home:
        cloud.max_size = cloud.max_reply = None
        home.write(".env", dotenv)
        home.configure(
            f"[bridge]\nlanguage = {language}\n{ROOMY}\n{settings}",
            services(**(urls or {})),
            f"[endpoint main]\nurl = {cloud.url()}",
            *sections,
        )
        home.start(wait=False)
        yield Speaker(home, cloud, cloud.wait_link())
