"""Start a program, read what it costs from /proc, and end it."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path


def environment(folder, extra=None):
    """A bare environment, so that no proxy or endpoint of the user's can lead a contestant off loopback."""
    return {"PATH": os.environ["PATH"], "HOME": str(folder), "LANG": "C.UTF-8", **(extra or {})}


def cpu_seconds(pid):
    """User and system time of all threads, from the clock_getcpuclockid(3) clock: /proc counts only in 10 ms."""
    return time.clock_gettime((~pid << 3) | 2)


def counter(pid, file, name):
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name + ":"))


def read_all(file):
    """The content of /proc/PID/`file` for each process, by pid."""
    found = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            found[int(name)] = Path("/proc", name, file).read_bytes()
    return found


def running_with(word):
    """The live processes that have `word` among their arguments."""
    return [pid for pid, line in read_all("cmdline").items() if os.fsencode(word) in line.split(b"\0")]


class Process:
    """A program whose output goes to a file. Leaving the `with` block ends it, and shows that output on a failure."""

    def __init__(self, command, folder, env=None):
        self.output = folder / "output.txt"
        with self.output.open("wb") as output:
            self.started = time.perf_counter()
            self.child = subprocess.Popen(
                [str(word) for word in command],
                cwd=folder,
                env=environment(folder, env),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.pid = self.child.pid

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        self.stop()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        if isinstance(error, Exception):
            tail = self.output.read_bytes()[-2000:].decode(errors="replace")
            raise RuntimeError(f"{error!r}\nThe output of {' '.join(self.child.args)} ends:\n{tail}") from error

    def stop(self):
        """End this process alone; its children are its own to end."""
        self.child.terminate()
        try:
            self.child.wait(10)
        except subprocess.TimeoutExpired:
            self.child.kill()
            self.child.wait(10)

    def children(self):
        """Direct children, zombies included."""
        stats = read_all("stat")
        return [pid for pid, stat in stats.items() if int(stat.rpartition(b")")[2].split()[1]) == self.pid]

    def cpu_seconds(self):
        return cpu_seconds(self.pid)

    def resident_mb(self, field="VmRSS"):
        return counter(self.pid, "status", field) / 1024

    def threads(self):
        return counter(self.pid, "status", "Threads")

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def bytes_written(self):
        """Bytes passed to write(2): files and pipes, but not what is sent on sockets."""
        return counter(self.pid, "io", "wchar")

    def bytes_to_disk(self):
        """Bytes of the pages that this process made dirty."""
        return counter(self.pid, "io", "write_bytes")
