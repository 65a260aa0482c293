"""A small tmpfs, in a mount namespace of the test's own."""

import contextlib
import os
import shutil
from pathlib import Path

from .programs import missing, need


class Disk:
    """Becomes the home folder of all that `home` runs. `path` is the way to it from outside the namespace."""

    def __init__(self, home, size="256k"):
        self._home, self._point = home, home.cwd / "disk"
        self._point.mkdir()
        as_user = bool(os.geteuid())
        unshare = [need("unshare"), "--mount", *["--map-root-user"] * as_user]
        if home.run([*unshare, "true"]).code:
            missing("the right to make mount namespaces")
        script = f'mount -t tmpfs -o size={size} tmpfs "$0" && echo mounted && exec sleep 600'
        holder = home.spawn([*unshare, "sh", "-c", script, self._point])
        holder.wait_output("mounted")
        self._enter = [need("nsenter"), "-t", holder.pid, "--mount", *["--user", "--preserve-credentials"] * as_user]
        self.path = Path(f"/proc/{holder.pid}/root{self._point}")
        home.command = [*self._enter, *home.command, "--home", self._point]

    @property
    def room(self):
        return shutil.disk_usage(self.path).free

    def fill(self, leave=0):
        with contextlib.suppress(OSError), open(self.path / "filler", "wb", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
        os.truncate(self.path / "filler", (self.path / "filler").stat().st_size - leave)

    def free(self):
        (self.path / "filler").unlink()

    def make_read_only(self):
        done = self._home.run([*self._enter, "mount", "-o", "remount,bind,ro", self._point])
        assert done.code == 0, done.text
