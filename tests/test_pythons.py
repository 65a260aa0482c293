"""Interpreters that lack something: one that is too old, and OpenWrt's, whose standard library comes in packages."""

import json
import shutil
from pathlib import Path

import pytest

from support import Cloud, fake_server, need
from support.tour import take_tour, tour_config

pytestmark = pytest.mark.slow

# What OpenWrt takes out of python3-light, after lang/python/python3 in openwrt/packages.
NEEDED = {
    "python3-asyncio": "asyncio",
    "python3-codecs": "unicodedata _multibytecodec _codecs_cn _codecs_hk _codecs_jp _codecs_kr _codecs_tw",
    "python3-email": "email",
    "python3-logging": "logging",
    "python3-openssl": "_ssl _hashlib",
    "python3-urllib": "urllib",
}
NEVER_INSTALLED = """
    cgi cgitb ctypes _ctypes curses _curses _curses_panel dbm _dbm _gdbm decimal _decimal _pydecimal distutils doctest
    ensurepip idlelib lib2to3 lzma _lzma multiprocessing _multiprocessing pdb pydoc pydoc_data readline site-packages
    sqlite3 _sqlite3 test tkinter _tkinter turtle unittest uuid _uuid venv webbrowser xml xmlrpc pyexpat _elementtree
"""


def openwrt_python(folder, name, without=None):
    """A copy of an interpreter that finds only OpenWrt's part of its standard library, whatever its options."""
    executable = Path(need(name)).resolve()
    libraries, left_out = executable.parents[1] / "lib", {*NEVER_INSTALLED.split(), *NEEDED.get(without, "").split()}

    def link_entries(source, target, wanted):
        target.mkdir(parents=True)
        for entry in filter(wanted, source.iterdir()):
            (target / entry.name).symlink_to(entry)

    def is_installed(entry):
        return entry.name != "lib-dynload" and entry.name.split(".")[0] not in left_out

    link_entries(libraries, folder / "lib", lambda entry: ".so" in entry.name)
    for part in (name, f"{name}/lib-dynload"):
        link_entries(libraries / part, folder / "lib" / part, is_installed)
    (folder / "bin").mkdir()
    return shutil.copy(executable, folder / "bin/python3")


@pytest.mark.parametrize("name", ["python3.6", "python3.7"])
@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_a_python_that_is_too_old_gets_one_sentence(make_home, name, locale):
    home = make_home(python=[need(name)], env={"LC_ALL": locale})
    for arguments in (["run"], ["--help"]):
        (line,) = home.cli(*arguments, ok=False).text.splitlines()
        assert "needs Python 3.8 or newer" in line
        assert "需要 Python 3.8" in line or locale == "C"
    assert not (home.path / "data").exists()


@pytest.mark.parametrize("name", ["python3.8", "python3.14"])
def test_everything_works_with_the_named_openwrt_packages(make_home, tmp_path, own, ca, web, name):
    python = openwrt_python(tmp_path / "usr", name)
    home, cloud = make_home(python=[python]), own(Cloud(tls=ca.server()))
    assert "No module named 'decimal'" in home.run([python, "-IS", "-c", "import decimal"]).err

    home.configure(tour_config(web), "[agent codex]\ntoken = the-token-of-codex")
    home.config.write_text(home.config.read_text().replace("[bridge]", f"[bridge]\nca_file = {ca.file}"))
    home.cli("add", "main", cloud.url(host="localhost"))
    home.cli("add", "peer", cloud.url("peer"))
    assert "No fault found" in home.cli("doctor").out
    for kind in ("procd", "systemd", "launchd", "windows"):
        assert str(home.script) in home.cli("service", kind).out

    bridge = home.start()
    link = cloud.wait_link()
    take_tour(link, web, cloud.wait_link("peer"))

    assert "<html" in bridge.http("/").text
    assert bridge.http("/api/status").json()["connected"] == 2
    assert "xiaozhi_calls_total" in bridge.http("/metrics").text
    assert "Did you mean status" in home.cli("statsu", ok=False).err

    link.ok("send_message", {"to": "codex", "content": "你好"})
    assert "你好" in home.mcp("--as", "codex").ok("read_messages")

    server = fake_server()
    servers = {"local": {"command": server[0], "args": server[1:]}}
    servers["remote"] = {
        "url": bridge.panel.rstrip("/") + "/mcp",
        "headers": {"Authorization": "Bearer the-token-of-codex"},
    }
    home.cli("import", "-", input=json.dumps({"mcpServers": servers}))
    for upstream in servers:
        bridge.wait_state(upstream, "ready")
    assert home.cli("call", "local_echo", '{"text": "茶"}').out == "茶\n"
    assert "codex" in home.cli("call", "remote_agent_list").out
    home.cli("stop")
    assert "lacks the module" not in bridge.output


@pytest.mark.parametrize("name", ["python3.8", "python3.14"])
@pytest.mark.parametrize("package", NEEDED)
def test_a_missing_openwrt_package_is_named(make_home, tmp_path, cloud, name, package):
    home = make_home(python=[openwrt_python(tmp_path / "usr", name, without=package)])
    home.configure(f"[endpoint main]\nurl = {cloud.url()}")
    assert f"opkg install {package} " in home.cli("doctor", ok=False).text
    home.start(wait=False).wait_output(f"opkg install {package} ")
