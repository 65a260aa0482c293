"""Child processes: a clean environment, captured output, and nothing left behind."""

import contextlib
import os
import re
import signal
import subprocess
import threading
from pathlib import Path

import psutil

from .programs import PATH
from .waiting import PATIENCE, wait_for


def clean_env(user_folder, changes=None):
    """An environment with none of the developer's proxies, tokens or language. A change to None unsets."""
    env = {"PATH": PATH, "HOME": user_folder, "LANG": "C.UTF-8", **(changes or {})}
    return {name: str(value) for name, value in env.items() if value is not None}


def alive(pid):
    """A zombie counts as dead: in a container there may be no one to reap it."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def started_in(folder):
    """The live processes whose HOME is in a test's own folder, which finds orphans too."""
    return [
        process
        for process in psutil.process_iter(["environ"])
        if Path((process.info["environ"] or {}).get("HOME", "/")).is_relative_to(folder) and alive(process.pid)
    ]


def kill_all(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class Process:
    """A running command. `output` is what it has printed so far, stderr and stdout together.

    With talk=True, stdin and stdout are left as pipes on `popen`, and `output` is stderr alone.
    """

    def __init__(self, command, *, env, cwd, talk=False):
        self.popen = subprocess.Popen(
            [str(word) for word in command],
            env=env,
            cwd=cwd,
            stdin=subprocess.PIPE if talk else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if talk else subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = self.popen.pid
        self._printed = bytearray()
        self._reader = threading.Thread(target=self._drain, args=[self.popen.stderr or self.popen.stdout], daemon=True)
        self._reader.start()

    def _drain(self, pipe):
        with pipe:
            while chunk := os.read(pipe.fileno(), 65536):
                self._printed += chunk

    @property
    def output(self):
        return bytes(self._printed).decode(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    def wait_output(self, pattern, timeout=PATIENCE):
        """Wait for a regular expression in the output, and return the match."""
        return wait_for(lambda: re.search(pattern, self.output), f"{pattern!r} in the output", timeout)

    def descendants(self):
        """The pids of its live children, their children and so on."""
        return [child.pid for child in psutil.Process(self.pid).children(recursive=True) if alive(child.pid)]

    def wait(self, timeout=PATIENCE):
        """Wait for it to end, and return its exit status."""
        code = self.popen.wait(timeout)
        self._reader.join(1)  # An orphan may hold the pipe open.
        return code

    def stop(self, how=signal.SIGTERM, timeout=PATIENCE):
        """Signal this process alone, and return its exit status."""
        self.popen.send_signal(how)
        return self.wait(timeout)

    def kill(self):
        return self.stop(signal.SIGKILL)

    def close(self):
        """End it and all that it started, politely first."""
        if not self.running:
            return
        family = psutil.Process(self.pid).children(recursive=True)
        try:
            self.stop(timeout=5)
        except subprocess.TimeoutExpired:
            self.kill()
        kill_all(family)
