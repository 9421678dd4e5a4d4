import subprocess
import sys

import pytest
from pipeline.workspace import Workspace
from support import unavailable

import callq


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    workspace = Workspace(tmp_path)
    yield workspace
    workspace.forget()


@pytest.fixture
def pipe(tmp_path):
    return callq.Pipeline(tmp_path / "store")


@pytest.fixture(scope="module")
def queue():
    """Long-lived workers, as a notebook would keep."""
    with callq.TaskQueue(2, env={"PYTHONDONTWRITEBYTECODE": "1"}) as queue:
        yield queue


@pytest.fixture(scope="session")
def tracing():
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    start = "from callq.pipeline.observed.tracer import Tracer; Tracer()"
    if subprocess.run([sys.executable, "-c", start]).returncode:
        unavailable("this system does not allow tracing")
