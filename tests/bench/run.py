#!/usr/bin/env python3
"""Measure the bridge and print each figure beside its target, as Markdown. Linux only: it reads /proc."""

import argparse
import importlib
import os
import platform
import subprocess
import sys
import traceback
from pathlib import Path

PARTS = ("peers", "catalog", "mail", "tools", "panel", "scale", "soak")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--mini", type=Path, metavar="DIR", help="a folder in which xiaozhi-mini is ready to run")
    parser.add_argument("--quick", action="store_true", help="short runs: checks the benchmark, not the targets")
    parser.add_argument("--python", default=sys.executable, metavar="EXE", help="runs the bridge and the Python peers")
    parser.add_argument("--script", type=Path, metavar="FILE", help="measure this copy of xiaozhi_bridge.py")
    parser.add_argument("--calls", type=int, metavar="N", help="calls in the soak; default: a million")
    arguments = parser.parse_args()
    for part in arguments.parts:
        if part not in PARTS:
            parser.error(f"no part is called {part}; choose from {', '.join(PARTS)}")
    if arguments.mini and not all((arguments.mini / name).exists() for name in ("index.mjs", "node_modules")):
        parser.error(f"{arguments.mini} must hold index.mjs and node_modules")
    if sys.platform != "linux" or sys.hexversion < 0x030B0000:
        parser.error("the benchmark needs Linux and Python 3.11 or later; --python runs the bridge on another Python")
    return arguments


def describe_host():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{model}, {len(os.sched_getaffinity(0))} cores, Linux {platform.release()}"


def main():
    """Exit with 0 when every target is met, 1 when one is missed, and 2 when a part could not finish."""
    arguments = parse_arguments()
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from bench.options import SCRIPT, Options

    # The real executable, so that the start-up time of a version manager's shim is not counted.
    probe = "import platform, sys; print(sys.executable); print(platform.python_version())"
    python, version = subprocess.check_output([arguments.python, "-c", probe], text=True, timeout=30).splitlines()
    options = Options(python, arguments.script or SCRIPT, arguments.mini, arguments.quick, arguments.calls)
    print(f"Python {version}; {describe_host()}{'; quick run' if options.quick else ''}.\n", flush=True)

    status = 0
    for part in arguments.parts or PARTS:
        try:
            for table in importlib.import_module(f"bench.{part}").run(options):
                print(table, flush=True)
                status = max(status, int(table.missed))
        except Exception:
            traceback.print_exc()
            print(f"**{part} did not finish.**\n", flush=True)
            status = 2
    return status


if __name__ == "__main__":
    sys.exit(main())
