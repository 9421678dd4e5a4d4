"""Workers that dial in, come and go."""

import os
import pickle
import signal
import socket
import sys
import threading
from contextlib import closing

import psutil
import pytest
from remote.rig import PATIENCE, Here, Proxy, outcome
from support import is_gone, run_script, wait_until

import callq
from callq.testing import BackendContract
from callq.testing.tasks import load, model
from callq_backends.launchers import Manual
from callq_backends.zmq import ZmqBackend


@pytest.mark.slow
class TestContract(BackendContract):
    @pytest.fixture
    def new_backend(self):
        return lambda: ZmqBackend(launcher=Here())


def indices(q):
    return [each.index for each in q.status().workers if each.state == "idle"]


def test_a_worker_may_dial_before_the_queue_starts(worker, address, key):
    early = worker("--workers", "2")
    assert address in early.stderr.readline()
    backend = ZmqBackend(listen=address, key_file=key, launcher=Manual())
    with callq.TaskQueue(2, backend=backend, initializer=load, initargs=("m",)) as q:
        q.ready().result(PATIENCE)
        assert [f.result() for f in q.broadcast(os.getppid)] == [early.pid] * 2
        assert list(q.map(lambda n: model() * n, range(3))) == ["", "m", "mm"]
    assert outcome(early) == (0, "callq: connected\n")


def test_a_tunnel_with_no_queue_behind_it_yet_is_waited_for(worker, listen, port, resources):
    tunnel = resources.enter_context(closing(Proxy(port)))
    supervisor = worker(address=tunnel.address)
    wait_until(lambda: tunnel.accepted > 4)
    with listen() as q:
        assert q.submit(abs, -1).result(PATIENCE) == 1
    assert outcome(supervisor)[1].count("what answers there is not a callq queue") == 1


def test_late_workers_take_the_lowest_index_and_replay_the_setups(listen, worker):
    q = listen(8)
    assert q.broadcast(os.getpid) == []
    setup, waiting = q.setup(load, "m"), q.submit(model)
    worker()
    assert (setup.result(PATIENCE), waiting.result(), indices(q)) == (None, "m", [0])
    assert isinstance(q.submit(os._exit, 1).exception(), callq.WorkerCrashed)
    assert q.submit(lambda: callq.current().worker).result() == 0
    worker("--workers", "2")
    wait_until(lambda: indices(q) == [0, 1, 2])
    assert [future.result() for future in q.broadcast(model)] == ["m"] * 3


def test_sigterm_lets_the_task_finish_and_a_spare_takes_over(listen, worker, gate):
    q, first = listen(), worker()
    running, waiting = q.submit(gate.hold), q.submit(os.getppid)
    gate.wait_for()
    spare = worker()
    first.terminate()
    assert "connected" in spare.stderr.readline() + spare.stderr.readline()
    wait_until(lambda: q.status().workers[0].state == "stopping")
    gate.open()
    assert (running.result(), waiting.result(PATIENCE)) == ("task", spare.pid)
    assert (outcome(first)[0], q.status().crashes) == (0, 0)


def test_sigterm_ends_a_worker_that_is_still_dialling(worker):
    lonely = worker()
    lonely.stderr.readline()
    lonely.terminate()
    assert outcome(lonely) == (0, "")


def test_ctrl_c_ends_a_worker_at_once(listen, worker, gate):
    q, supervisor = listen(), worker()
    running = q.submit(gate.hold)
    gate.wait_for()
    pid = q.status().workers[0].pid
    supervisor.send_signal(signal.SIGINT)
    assert isinstance(running.exception(PATIENCE), callq.WorkerCrashed)
    assert (outcome(supervisor)[0], is_gone(pid)) == (130, True)


def test_a_failing_initializer_fails_what_waits_though_seats_are_empty(listen, worker):
    q = listen(3, initializer=int, initargs=("no number",))
    worker()
    assert isinstance(q.submit(abs, 1).exception(PATIENCE), callq.WorkerStartError)


def test_a_shared_object_crosses_the_network_once(listen, worker, port, resources):
    proxy = resources.enter_context(closing(Proxy(port)))
    q, size = listen(), 3_000_000
    worker(address=proxy.address)
    handle = q.share(pickle.PickleBuffer(bytearray(size)))
    assert [q.submit(len, handle).result(PATIENCE) for _ in range(3)] == [size] * 3
    assert size < len(proxy.carried) < 1.5 * size


def test_large_and_empty_frames_arrive_whole_and_writable(listen, worker):
    def change(*buffers):
        memoryview(buffers[-1])[0] ^= 1
        return [pickle.PickleBuffer(buffer) for buffer in buffers]

    q, blob = listen(), os.urandom(20_000_001)
    worker()
    buffers = [pickle.PickleBuffer(bytearray(data)) for data in (b"", blob)]
    empty, back = q.submit(change, *buffers).result(PATIENCE)
    memoryview(back)[0] ^= 1
    assert (bytes(empty), bytes(back) == blob) == (b"", True)


def test_threads_are_capped_for_the_workers_machine(listen, worker, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    q = listen(env={"MKL_NUM_THREADS": "7"})
    worker("--workers", str(os.cpu_count()))
    caps = q.map(os.getenv, ["OMP_NUM_THREADS", "MKL_NUM_THREADS"], timeout=PATIENCE)
    assert list(caps) == ["1", "7"]


def test_inherited_output_goes_to_the_workers_terminal(listen, worker):
    q, supervisor = listen(output="inherit"), worker()
    q.submit(print, "héllo").result(PATIENCE)
    assert supervisor.stdout.readline() == "héllo\n"


def test_a_worker_has_the_callers_settings_and_its_own_environment(tmp_path, key):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "config.py").write_text("RATE, SIZES = 1, {}\ndef look(): return RATE, SIZES")
    script = """
        import calendar, callq, config, decimal, os, subprocess, sys
        from callq_backends.zmq import ZmqBackend

        def look():
            return config.look(), calendar.firstweekday(), decimal.getcontext().prec

        backend = ZmqBackend("tcp://127.0.0.1:0", key_file="callq.key")
        with callq.TaskQueue(1, backend=backend, ship=[config]) as q:
            command = ["worker", backend.address, "--key-file", sys.path[0] + "/callq.key"]
            worker = subprocess.Popen([sys.executable, "-Pm", "callq", *command], cwd="elsewhere")
            for n in (2, 3):
                config.RATE = config.SIZES[n] = decimal.getcontext().prec = n
                calendar.setfirstweekday(n)
                assert q.submit(look).result() == look()
            os.environ["ONLY_HERE"] = "1"
            assert q.submit(os.getenv, "ONLY_HERE").result() is None
        assert worker.wait() == 0
    """
    run_script(tmp_path, script)


@pytest.mark.slow
def test_a_missing_module_is_named_and_can_be_shipped_or_found(tmp_path, key):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "project").mkdir()
    (tmp_path / "project/__init__.py").touch()
    (tmp_path / "project/maths.py").write_text("def double(x):\n    return 2 * x\n")
    script = """
        import subprocess, sys, callq, project.maths
        from callq_backends.zmq import ZmqBackend

        for folder, ship in (("elsewhere", []), ("elsewhere", [project]), (".", [])):
            backend = ZmqBackend("tcp://127.0.0.1:0", key_file="callq.key")
            with callq.TaskQueue(1, backend=backend, ship=ship) as q:
                command = ["worker", backend.address, "--key-file", sys.path[0] + "/callq.key"]
                worker = subprocess.Popen([sys.executable, "-Pm", "callq", *command], cwd=folder)
                future = q.submit(project.maths.double, 21)
                print(future.exception() or future.result())
            assert worker.wait() == 0
    """
    missing, shipped, found = run_script(tmp_path, script).stdout.splitlines()
    assert "No module named 'project'" in missing
    assert "TaskQueue(ship=[project])" in missing
    assert (shipped, found) == ("42", "42")


@pytest.mark.slow
def test_an_uncaught_error_ends_a_program_that_no_worker_joined(tmp_path, address, key):
    script = f"""
        import atexit, callq
        from callq_backends.zmq import ZmqBackend

        q = callq.TaskQueue(2, backend=ZmqBackend(listen={address!r}, key_file="callq.key"))
        futures = [q.submit(abs, n) for n in range(5)]
        atexit.register(lambda: print([future.cancelled() for future in futures]))
        raise KeyError("uncaught")
    """
    finished = run_script(tmp_path, script, check=False)
    assert (finished.returncode, finished.stdout) == (1, f"{[True] * 5}\n")
    assert finished.stderr.count("Traceback") == 1


def test_plain_zmq_is_local_and_imports_nothing_remote(tmp_path):
    script = """
        import sys, callq, psutil
        from callq_backends.zmq import ZmqBackend

        for backend in ("zmq", ZmqBackend()):
            with callq.TaskQueue(1, backend=backend) as q:
                assert q.submit(abs, -1).result() == 1
                assert psutil.Process().net_connections("inet") == []
        print([name for name in sys.modules if "backends.remote" in name or "launchers" in name])
    """
    assert run_script(tmp_path, script).stdout == "[]\n"


def test_a_queue_leaves_nothing_behind():
    def holdings():
        me = psutil.Process()
        return me.num_fds(), set(threading.enumerate()), set(me.children(recursive=True))

    before = holdings()
    with callq.TaskQueue(2, backend=ZmqBackend(launcher=Here())) as q:
        q.ready().result(PATIENCE)
    descriptors, threads, children = holdings()
    assert descriptors <= before[0]
    assert threads <= before[1]
    assert children <= before[2]


@pytest.mark.parametrize(
    ("given", "host"),
    [
        (" TCP://LocalHost:0/\n", "127.0.0.1"),
        ("tcp://127.0.0.1:*", "127.0.0.1"),
        ("tcp://lo:0" if sys.platform == "linux" else "tcp://lo0:0", "127.0.0.1"),
    ],
)
def test_addresses_as_people_type_them(given, host, key, queue_on):
    backend = ZmqBackend(listen=given, key_file=key)
    queue_on(backend)
    assert isinstance(backend, ZmqBackend)
    socket.create_connection((host, int(backend.address.removeprefix(f"tcp://{host}:")))).close()


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"listen": "127.0.0.1:5555"}, ValueError, "tcp://HOST:PORT"),
        ({"listen": "ipc:///tmp/queue"}, ValueError, "tcp://HOST:PORT"),
        ({"listen": "tcp://127.0.0.1:70000"}, ValueError, "70000"),
        ({"listen": 5555}, ValueError, "tcp://HOST:PORT"),
        ({"key_file": "callq.key"}, ValueError, "give listen or launcher"),
        ({"launcher": Manual}, TypeError, "such as Manual"),
        ({"launcher": Manual(), "liveness": 0}, ValueError, "liveness"),
        ({"launcher": Manual(), "liveness": float("inf")}, ValueError, "liveness"),
        ({"launcher": Manual(), "key_file": "absent"}, callq.CallqError, "absent: No such file"),
    ],
)
def test_bad_settings_are_named(options, error, cause):
    with pytest.raises(error, match=cause):
        ZmqBackend(**options)


def test_a_taken_port_is_named(listen, address):
    listen()
    with pytest.raises(callq.CallqError, match=f"cannot listen on {address}: .*in use"):
        listen()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["127.0.0.1:1"], "tcp://HOST:PORT"),
        (["tcp://a..b:1"], "tcp://HOST:PORT"),
        (["tcp://*:1"], "host and port"),
        (["tcp://127.0.0.1:1", "--workers", "0"], "above 0"),
    ],
)
def test_bad_commands_are_named(arguments, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        callq.cli.main(["worker", "--key-file", "unread", *arguments])
    assert cause in capsys.readouterr().err
