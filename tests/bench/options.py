"""What a run was asked for, and where it keeps its files."""

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
SCRIPT = HERE.parents[1] / "xiaozhi_bridge.py"
WORK = HERE.parents[1] / ".tools" / "bench"


class Options(NamedTuple):
    python: str = sys.executable
    script: Path = SCRIPT
    mini: Path | None = None
    quick: bool = False
    calls: int | None = None


@contextlib.contextmanager
def scratch():
    """A folder for one measurement. It is in the checkout because /tmp is often memory, where fsync is free."""
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=WORK) as folder:
        yield Path(folder)
