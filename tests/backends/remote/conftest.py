import subprocess
from contextlib import ExitStack

import pytest
from remote.rig import CALLQ, running
from support import free_port

import callq
from callq.cli import main
from callq_backends.zmq import ZmqBackend


@pytest.fixture
def resources():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def key(tmp_path):
    assert main(["keygen", str(tmp_path / "callq.key")]) == 0
    return tmp_path / "callq.key"


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def address(port):
    return f"tcp://127.0.0.1:{port}"


@pytest.fixture
def queue_on(resources):
    """Makes a queue that is ended with the test."""

    def make(backend, workers=1, **options):
        queue = callq.TaskQueue(workers, backend=backend, **options)
        resources.callback(queue.shutdown)
        resources.callback(queue.kill_workers)
        return queue

    return make


@pytest.fixture
def listen(queue_on, address, key):
    """Makes a queue that waits for workers at `address`."""

    def make(workers=1, liveness=20, **options):
        backend = ZmqBackend(listen=address, key_file=key, liveness=liveness)
        return queue_on(backend, workers, **options)

    return make


@pytest.fixture
def worker(resources, address, key, tmp_path):
    """Runs `callq worker`, and gives the process of its supervisor."""

    def start(*arguments, address=address, key=key, callq=CALLQ, cwd=tmp_path):
        argv = [*callq, "worker", address, "--key-file", key, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return resources.enter_context(running(argv, cwd=cwd, **pipes))

    return start
