"""Windows Python under Wine."""

import subprocess
from pathlib import Path

from .processes import clean_env
from .programs import TOOLS, need
from .waiting import wait_for


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def start_wine():
    """Bring Wine up, and return the command and the environment for Windows Python.

    Wine's own processes serve all tests at once, so they start here, outside any test's folder
    and pipes. They end by themselves half a minute after the last Windows program.
    """
    python = Path(need("windows-python"))
    env = {
        "WINEPREFIX": TOOLS / "wine",
        "WINEPATH": f"{windows_path(python.parent)};{windows_path(python.parent / 'Library/bin')}",
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",
    }
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    options = {"env": clean_env(TOOLS, env), "cwd": TOOLS, "start_new_session": True, **quiet}

    def is_up():  # A start can fail, as when the last server is just leaving.
        subprocess.run([need("wineserver"), "--persistent=30"], **options)  # Fails when one is running.
        return subprocess.run([need("wine"), "cmd", "/c", "exit"], **options).returncode == 0

    wait_for(is_up, "Wine to start", timeout=60, interval=1)
    return [need("wine"), python], env
