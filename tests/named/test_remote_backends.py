"""A named pool's process opens any process backend."""

import os
import socket
import subprocess
import sys
import threading

import pytest
from support import wait_until

import callq
from callq_backends.subprocess import SubprocessBackend

pytestmark = pytest.mark.slow

IMPORTS = """
from callq_backends.launchers import Launcher, Process
from callq_backends.zmq import ZmqBackend

class Here(Launcher):
    def start(self, command):
        return Process(command.argv(), command.key)
"""
MODEL = 'model = q.resource(lib.Model, "small")\n'
VERSION = "q.submit(model.version).result()"


def source(backend, imports=IMPORTS):
    made = 'q = callq.TaskQueue(1, name="pool", backend=backend)'
    return f"{imports}\nbackend = {backend}\n{made}\n{MODEL}"


def check_that_they_share(project, text):
    first, second = project.client(text), project.client(text)
    assert first('q.swap(model, lib.Model, "large").result()') is None
    assert (second(VERSION), second.pids()) == ("large", first.pids())
    assert len(project.pools()) == 1
    return first, second


def work_for(project, *arguments):
    argv = [sys.executable, "-m", "callq", "worker", *arguments]
    return subprocess.Popen(argv, cwd=project.path, env=project.env, stderr=subprocess.DEVNULL)


@pytest.mark.parametrize("backend", ["ZmqBackend()", "ZmqBackend(launcher=Here())"])
def test_clients_that_make_equal_backends_share_one_pool(project, backend):
    first, second = check_that_they_share(project, source(backend))
    project.pools()[0].kill()
    wait_until(lambda: "was killed" in second.output)
    assert second(VERSION) == "large"
    first.end()
    second.end()
    wait_until(lambda: not project.processes())


def test_backends_that_differ_are_two_pools(project):
    text = source("ZmqBackend(launcher=Here(), liveness=float(sys.argv[1]))")
    assert project.client(text, "20").pids() != project.client(text, "30").pids()


@pytest.mark.parametrize("launcher", ["SSH(['127.0.0.1'])", "Slurm(time='1:00')"])
def test_the_launchers_travel_and_are_equal_in_each_client(project, launcher):
    text = f"""
    from callq_backends.launchers import SSH, Slurm
    from callq_backends.zmq import ZmqBackend
    backend = ZmqBackend("tcp://127.0.0.1:0", launcher={launcher})
    q = callq.TaskQueue(1, name="pool", backend=backend, idle_timeout=60)  # it launches nothing
    """
    addresses = {project.client(text)("backend.address") for _ in range(2)}
    assert len(addresses) == 1 and addresses.pop().startswith("tcp://127.0.0.1:")


def test_a_client_learns_where_workers_are_to_dial(project):
    client = project.client(source('ZmqBackend("tcp://127.0.0.1:0")'))
    address, key_file = client("backend.address, backend.key_file")
    assert f"callq worker {address} --key-file {key_file}" in wait_until(lambda: client.output)
    with work_for(project, address, "--key-file", key_file) as worker:
        try:
            assert client(VERSION) == "small"
        finally:
            worker.kill()


def test_an_app_that_is_restarted_waits_for_its_old_pools_port(project):
    way = project.way("tcp")
    text = source(f"ZmqBackend({way.address!r}, key_file={way.key_file!r})")
    with work_for(project, way.address, *way.options, "--reconnect") as worker:
        try:
            for run in ("first", "second"):
                client = project.client(text, run)
                assert client(VERSION) == "small"
                client.end()
        finally:
            worker.kill()
    assert project.notes() == ["built small"] * 2


def test_a_port_that_stays_taken_is_named_with_no_traceback(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        client = project.client(source(f"ZmqBackend({address!r})"))
        message = client("str(q.submit(abs, -1).exception())")
    assert f"cannot listen on {address}: Address already in use" in message
    assert "Traceback" not in message


@pytest.mark.parametrize("backend", ["'dask'", "DaskBackend(client)"])
def test_dask(project, backend, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.chdir(project.path)
    monkeypatch.syspath_prepend(project.path)
    options = {"host": "127.0.0.1", "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        imports = (
            "import distributed\nfrom callq_backends.dask import DaskBackend\n"
            f"client = distributed.Client({cluster.scheduler_address!r})"
        )
        for client in check_that_they_share(project, source(backend, imports)):
            client.end()
        wait_until(lambda: not project.pools())


def test_a_backend_that_cannot_be_pickled_is_refused():
    backend = SubprocessBackend()
    backend.lock = threading.Lock()
    with pytest.raises(callq.Unsupported, match="SubprocessBackend cannot be pickled"):
        callq.TaskQueue(1, name=f"pool {os.getpid()}", backend=backend)
