"""The fixtures. Whatever one starts ends with the test."""

import contextlib
import itertools

import pytest

from support import Authority, Cloud, Home, Proxy, Relay, WebServer, need
from support.family import Family
from support.model import Model
from support.network import isolate_test
from support.wine import start_wine


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if "make_home" in item.fixturenames:
            item.add_marker("e2e")
        if "windows_home" in item.fixturenames:
            item.add_marker("slow")
        if item.get_closest_marker("netns"):
            isolate_test(item)


@pytest.fixture
def own(tmp_path):
    """own(thing) returns the thing, and closes it after the test, before its folder is removed."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def make_home(own, tmp_path):
    numbers = itertools.count(1)
    return lambda **options: own(Home(tmp_path / f"user{next(numbers)}", **options))


@pytest.fixture
def home(make_home):
    return make_home()


@pytest.fixture
def windows_home(make_home):
    """A home whose commands run on Windows Python 3.8, under Wine."""
    python, env = start_wine()
    return make_home(python=python, env=env)


@pytest.fixture
def cloud(own):
    return own(Cloud())


@pytest.fixture
def relay(own):
    return own(Relay())


@pytest.fixture
def connect(home, cloud):
    """connect(config) runs the bridge with the endpoint "main" and returns its link.

    Keys before the first section of the config belong to that endpoint.
    """

    def connect(*config, env=None):
        home.configure(f"[endpoint main]\nurl = {cloud.url()}", *config)
        bridge = home.start(env=env, wait=False)
        try:
            return cloud.wait_link()
        except AssertionError as error:
            pytest.fail(f"{error}\n{bridge.output}")

    return connect


@pytest.fixture
def family(home, cloud):
    """family.start(names) runs the bridge with these speakers, on `family.clock`: a Monday at 10:00 in Beijing."""
    return Family(home, cloud)


@pytest.fixture
def ca(tmp_path):
    return Authority(tmp_path / "ca.pem")


@pytest.fixture
def web(own):
    return own(WebServer())


@pytest.fixture
def model(own):
    return own(Model())


@pytest.fixture
def proxy(own):
    return own(Proxy())


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium under Playwright. It can resolve no name but localhost."""
    from playwright.sync_api import sync_playwright

    chromium = need("chromium")
    flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def page(browser, own):
    return own(browser.new_context(locale="en-US")).new_page()
