"""Helpers that several test folders share."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent


def unavailable(reason):
    """Skip the test, except in CI, where everything must be installed."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def slow(*values, **options):
    """A test's parameter that `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def require(program):
    search = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])
    return shutil.which(program, path=search) or unavailable(f"{program} is not installed")


def require_package(name):
    """As `pytest.importorskip`, for a package that only the test's other processes import."""
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"could not import {name!r}")


def wait_until(predicate, timeout=30):
    """For conditions that no event announces. Returns the predicate's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {predicate}"
        time.sleep(0.01)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def script_command(folder, source):
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    return [sys.executable, str(script)]


def run_script(folder, source, *, check=True, env=None):
    """Run `source` as a script of its own in `folder`, and return the finished process."""
    finished = subprocess.run(
        script_command(folder, source),
        cwd=folder,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert not check or finished.returncode == 0, finished.stdout + finished.stderr
    return finished
