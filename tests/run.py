#!/usr/bin/env python3
"""Install the pinned test tools into .tools/, then lint, check types and run the tests.

Arguments not listed here go to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parent
TOOLS = ROOT / ".tools"
PYTHON = TOOLS / "venv/bin/python"
OLDEST_FOR_TOOLS = (3, 11)
OTHER_PYTHONS = ("python3.8", "python3.14")


def run(*command, **options):
    print("+", *command, flush=True)
    return subprocess.run([str(word) for word in command], **{"cwd": ROOT, **options}).returncode == 0


def install(folder, pins, installer):
    """Fill a folder of .tools/, unless it was filled from these same pins."""
    stamp = folder / "installed-from"
    if stamp.exists() and stamp.read_bytes() == pins.read_bytes():
        return
    if not installer(folder, pins):
        sys.exit(f"Could not install {pins.relative_to(ROOT)}; the cause is above.")
    shutil.copyfile(pins, stamp)


def pip_install(folder, pins):
    pip = (folder / "bin/python", "-m", "pip")
    return run(sys.executable, "-m", "venv", folder) and run(*pip, "install", "-q", "-r", pins)


def npm_install(folder, pins):
    folder.mkdir(exist_ok=True)
    shutil.copyfile(pins, folder / "package.json")
    return run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock", cwd=folder)


def set_up():
    os.environ["PATH"] = f"{TOOLS / 'node/bin'}{os.pathsep}{os.environ['PATH']}"
    install(TOOLS / "venv", TESTS / "requirements.txt", pip_install)
    install(TOOLS / "mcp1", TESTS / "requirements-mcp1.txt", pip_install)
    if shutil.which("npm"):
        install(TOOLS / "npm", TESTS / "package.json", npm_install)
    else:
        print("npm was not found, so the tests that need Node.js cannot run.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--setup", action="store_true", help="only install the tools")
    parser.add_argument("--no-lint", action="store_true", help="skip ruff and mypy")
    parser.add_argument("--all-pythons", action="store_true", help="repeat the end-to-end tests on 3.8 and 3.14")
    options, pytest_args = parser.parse_known_args()
    if sys.version_info < OLDEST_FOR_TOOLS:
        sys.exit("The test tools need Python 3.11 or newer. Set BRIDGE_PYTHON to test the bridge on an older one.")
    set_up()
    if options.setup:
        return

    passed = {}
    if not options.no_lint:
        for check in ("ruff check", "ruff format --check", "mypy --strict"):
            passed[check] = run(PYTHON, "-m", *check.split())
    # The tests mostly wait, so a whole run gains from more workers than cores.
    pytest = (PYTHON, "-m", "pytest", *(pytest_args or ["-n", min(8, (os.cpu_count() or 1) + 1)]))
    passed["pytest"] = run(*pytest)
    for name in OTHER_PYTHONS if options.all_pythons else ():
        passed[f"pytest on {name}"] = run(*pytest, "-m", "e2e and not slow", env={**os.environ, "BRIDGE_PYTHON": name})

    failed = [name for name in passed if not passed[name]]
    if failed:
        sys.exit("Failed: " + ", ".join(failed))


if __name__ == "__main__":
    main()
