"""The Dask backend on real clusters."""

import asyncio
import operator
import os
import pickle
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from remote.rig import LIVENESS, PATIENCE, hold_the_gil, running
from support import is_gone, require, script_command, unavailable, wait_until

import callq
from callq.testing import BackendContract
from callq_backends.dask import DaskBackend

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def distributed():
    try:
        import distributed
    except ImportError:
        unavailable("distributed is not installed")
    return distributed


def local_cluster(distributed, workers, **options):
    address = {"host": "127.0.0.1", "dashboard_address": None}
    # Even without a dashboard, the scheduler would serve HTTP on port 8787.
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    return distributed.LocalCluster(n_workers=workers, threads_per_worker=1, **address, **options)


@pytest.fixture(scope="module")
def cluster(distributed):
    with local_cluster(distributed, 2) as cluster:
        yield cluster


@pytest.fixture
def client(distributed, cluster, resources):
    client = resources.enter_context(distributed.Client(cluster))
    client.wait_for_workers(2, PATIENCE)
    return client


def dask_pids(client):
    return set(client.run(os.getpid).values())


def hosts_of(q):
    """The Dask worker above each worker's supervisor."""
    return [psutil.Process(each.pid).parent().ppid() for each in q.status().workers]


@slow
class TestContract(BackendContract):
    @pytest.fixture
    def new_backend(self, client):
        return lambda: DaskBackend(client)


def test_workers_spread_over_the_current_cluster_and_open_no_port(client):
    def listening(process):
        return {each.laddr for each in process.net_connections() if each.status == "LISTEN"}

    before, threads = listening(psutil.Process()), set(threading.enumerate())
    with callq.TaskQueue(2, backend="dask") as q:
        q.ready().result(PATIENCE)
        assert set(hosts_of(q)) == dask_pids(client)
        supervisors = [psutil.Process(each.pid).parent() for each in q.status().workers]
        assert listening(psutil.Process()) == before
        assert not any(map(listening, supervisors))
        assert list(q.map(abs, range(-3, 0))) == [3, 2, 1]
    wait_until(lambda: not any(each.is_running() for each in supervisors))
    assert not [t for t in set(threading.enumerate()) - threads if t.name.startswith("callq")]


def test_a_crash_harms_no_dask_worker_and_runs_once(client, queue_on, tmp_path):
    def crash():
        with open(tmp_path / "runs", "a") as runs:
            runs.write("x")
        os.kill(os.getpid(), signal.SIGSEGV)

    before, q = dask_pids(client), queue_on(DaskBackend(client))
    assert q.submit(crash).exception(PATIENCE).signal == signal.SIGSEGV
    assert q.submit(abs, -1).result(PATIENCE) == 1
    assert (dask_pids(client), (tmp_path / "runs").read_text()) == (before, "x")


@slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_dask_worker_is_an_ordinary_loss(client, queue_on, gate, ending):
    q = queue_on(DaskBackend(client, liveness=2 * LIVENESS))
    held, waiting = q.submit(gate.hold), q.submit(lambda: callq.current().attempt)
    gate.wait_for()
    (host,), pid = hosts_of(q), q.status().workers[0].pid
    os.kill(host, ending)
    try:
        assert isinstance(held.exception(PATIENCE), callq.WorkerCrashed)
        assert waiting.result(PATIENCE) == 1
    finally:
        if ending == signal.SIGSTOP:
            os.kill(host, signal.SIGCONT)
    wait_until(lambda: is_gone(pid))
    assert q.status().crashes == 1


@slow
def test_holding_the_gil_is_no_sign_of_death_on_either_side(client, queue_on):
    q = queue_on(DaskBackend(client, liveness=LIVENESS))
    assert q.submit(hold_the_gil(2 * LIVENESS)).result(PATIENCE) == 0
    hold_the_gil(2 * LIVENESS)()
    assert (q.submit(abs, -1).result(PATIENCE), q.status().crashes) == (1, 0)


def test_workers_import_what_dask_tasks_can(client, queue_on, tmp_path):
    (tmp_path / "uploaded_to_dask.py").write_text("VALUE = 7")
    client.upload_file(str(tmp_path / "uploaded_to_dask.py"), load=False)
    q = queue_on(DaskBackend(client))
    assert q.submit(lambda: __import__("uploaded_to_dask").VALUE).result(PATIENCE) == 7


@slow
def test_workers_exit_when_the_caller_is_killed(cluster, resources, tmp_path):
    script = f"""
        import ctypes, os, callq, distributed

        def stuck():
            print(os.getpid(), os.getppid())
            ctypes.PyDLL(None).sleep(600)

        client = distributed.Client({cluster.scheduler_address!r})
        callq.TaskQueue(1, backend="dask").submit(stuck).result()
    """
    host = resources.enter_context(
        running(script_command(tmp_path, script), stdout=subprocess.PIPE)
    )
    worker, supervisor = map(int, host.stdout.readline().split()[-2:])
    host.kill()
    wait_until(lambda: is_gone(worker) and is_gone(supervisor))


@slow
def test_an_empty_cluster_is_waited_for_and_a_closed_one_is_not(distributed, queue_on, gate):
    with local_cluster(distributed, 0) as empty, distributed.Client(empty) as client:
        q = queue_on(DaskBackend(client))
        held, waiting = q.submit(gate.hold), q.submit(abs, 1)
        empty.scale(1)
        gate.wait_for()
    assert isinstance(held.exception(PATIENCE), callq.WorkerCrashed)
    assert "the Dask client is closed" in str(waiting.exception(PATIENCE))
    with pytest.raises(callq.CallqError, match="client is closed"):
        queue_on(DaskBackend(client))


def test_a_crash_among_tasks_that_were_sent_ahead_fails_only_its_own(client, queue_on, tmp_path):
    def run(n):
        with open(tmp_path / "runs", "a") as runs:
            print(n, file=runs)
        return os._exit(1) if n == 300 else n

    q = queue_on(DaskBackend(client))
    futures = [q.submit(run, n) for n in range(600)]
    assert [n for n, future in enumerate(futures) if future.exception(PATIENCE)] == [300]
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == list(range(600))


@slow
@pytest.mark.parametrize("sees_cluster", [True, False])
def test_an_adaptive_cluster_follows_the_backlog(
    distributed, resources, queue_on, gate, sees_cluster
):
    cluster = resources.enter_context(local_cluster(distributed, 0))
    adaptive = cluster.adapt(minimum=0, maximum=3, interval="50 ms", wait_count=1)
    client = distributed.Client(cluster if sees_cluster else cluster.scheduler_address)
    q = queue_on(DaskBackend(resources.enter_context(client)), 3, idle_timeout=0.2)
    short, long = q.submit(gate.wait_for, "long"), q.submit(gate.hold, "long")
    short.result(PATIENCE)
    # One Dask worker goes, and it is not the one under the long task.
    wait_until(lambda: len(q.status().workers) == len(cluster.workers) == 1, PATIENCE)
    assert max(step.get("n", 0) for _, step in adaptive.log) == 2
    assert set(hosts_of(q)) == dask_pids(client)
    gate.open()
    assert (long.result(PATIENCE), q.status().crashes) == ("long", 0)
    wait_until(lambda: not cluster.workers, PATIENCE)
    assert q.submit(abs, -1).result(PATIENCE) == 1


def test_dask_workers_that_would_be_retired_together_are_kept_together(client, queue_on):
    def to_close(key):
        key = pickle.dumps(operator.attrgetter(key))
        return client.sync(client.scheduler.workers_to_close, target=0, key=key)

    queue_on(DaskBackend(client)).ready().result(PATIENCE)
    wait_until(lambda: len(to_close("name")) == 1)  # an earlier test's may still be leaving
    assert not to_close("host")


@slow
@pytest.mark.parametrize("sees_cluster", [True, False])
def test_workers_share_the_threads_of_a_cluster_that_can_grow_no_more(
    distributed, queue_on, monkeypatch, sees_cluster
):
    monkeypatch.setattr("callq_backends.remote.dask_demand.GROWING_SECONDS", 2)
    with (
        local_cluster(distributed, 0) as cluster,
        distributed.Client(cluster if sees_cluster else cluster.scheduler_address) as client,
    ):
        cluster.adapt(minimum=0, maximum=2, interval="50 ms")
        with queue_on(DaskBackend(client), 4) as q:
            q.ready().result(PATIENCE)
            hosts, pids = hosts_of(q), dask_pids(client)
            assert sorted(hosts) == sorted([*pids] * 2) if sees_cluster else set(hosts) <= pids


@slow
def test_an_asynchronous_client_on_a_cluster_in_this_process(distributed, monkeypatch, caplog):
    async def main():
        here = f"inproc://127.0.0.1/{os.getpid()}"
        quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        async with (
            distributed.Scheduler(host=f"{here}/scheduler", **quiet) as scheduler,
            distributed.Worker(scheduler.address, host=f"{here}/worker", **quiet),
            distributed.Client(scheduler.address, asynchronous=True) as client,
        ):
            q = callq.TaskQueue(1, backend=DaskBackend(client))
            supervisor = await q.submit(os.getppid)
            await asyncio.to_thread(q.shutdown)
            await asyncio.to_thread(wait_until, lambda: not psutil.pid_exists(supervisor))
            assert [r for r in caplog.records if r.levelname == "ERROR"] == []

    # Or Dask would look for this machine's outward address.
    monkeypatch.setattr("distributed.comm.inproc.global_manager._ip", "127.0.0.1")
    asyncio.run(main())


@slow
def test_a_cluster_that_demands_tls(distributed, tmp_path):
    key, cert = str(tmp_path / "key"), str(tmp_path / "cert")
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    subprocess.run([require("openssl"), *request, "-keyout", key, "-out", cert], check=True)
    files = {"tls_ca_file": cert}
    for role in ("client", "scheduler", "worker"):
        files |= {f"tls_{role}_key": key, f"tls_{role}_cert": cert}
    security = distributed.Security(require_encryption=True, **files)
    with (
        local_cluster(distributed, 1, security=security, protocol="tls://") as cluster,
        distributed.Client(cluster, security=security),
        callq.TaskQueue(1, backend="dask") as q,
    ):
        assert q.submit(abs, -1).result(PATIENCE) == 1


def test_payloads_larger_than_the_window_cross_in_both_directions(client, queue_on):
    q, blob = queue_on(DaskBackend(client)), os.urandom(20_000_000)
    assert q.submit(lambda data: data[::-1], blob).result(PATIENCE) == blob[::-1]


def test_a_supervisor_that_fails_reports_its_stderr(client, queue_on, resources, tmp_path):
    def use(python):
        client.run(lambda: setattr(sys, "executable", python))

    (broken := tmp_path / "python").write_text("#!/bin/sh\necho no room >&2; exit 7\n")
    broken.chmod(0o700)
    use(str(broken))
    resources.callback(use, sys.executable)
    with pytest.raises(callq.WorkerStartError, match="exited with code 7:\nno room"):
        queue_on(DaskBackend(client)).ready().result(PATIENCE)


def test_a_missing_client_or_package_is_named(distributed, monkeypatch):
    with pytest.raises(callq.CallqError, match="no Dask client is open"):
        callq.TaskQueue(1, backend="dask")
    with pytest.raises(TypeError, match=r"must be a distributed\.Client"):
        DaskBackend("tcp://127.0.0.1:8786")
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(callq.MissingExtra, match=r"callq\[dask\]"):
        callq.TaskQueue(1, backend="dask")
