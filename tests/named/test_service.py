"""`callq pool` and `callq.connect`, over a Unix socket and over TCP."""

import os
import signal
import socket
import subprocess
import sys
import time

import numpy
import psutil
import pytest
from remote.rig import Proxy, running
from support import is_gone, require, unavailable, wait_until

import callq
from callq.named.messages import encode

POOL = 'q = callq.TaskQueue(1)\nmodel = q.resource(lib.Model, "small")\n'
MODEL = 'model = q.resource(lib.Model, "small")\n'
VERSION = "q.submit(model.version).result()"
CALLQ = [sys.executable, "-m", "callq"]


def swap(version):
    return f"q.swap(model, lib.Model, {version!r}).result()"


def refusal(address, **options):
    with pytest.raises(callq.CallqError) as caught:
        callq.connect(address, **options)
    return str(caught.value)


@pytest.fixture
def unix(project):
    return project.way("unix")


@pytest.fixture
def tcp(project):
    return project.way("tcp")


class TestSharing:
    def test_clients_have_the_files_resource_and_see_each_others_swaps(self, project, way):
        project.serve(way, POOL)
        first, second = (project.client(way.source() + MODEL) for _ in range(2))
        assert (first(VERSION), second(VERSION)) == ("small", "small")
        assert first(f"{swap('large')}; q.shutdown(); {VERSION}").startswith("RuntimeError")
        assert (second(VERSION), project.notes()) == ("large", ["built small", "built large"])

    def test_a_client_has_the_parameters_of_the_files_queue(self, project, unix, gate):
        made = "callq.TaskQueue(1, name='search', seed=7, max_pending=1, env=lambda i: {'GPU': i})"
        project.serve(unix, f"q = {made}")
        with unix.connect() as q:
            assert (isinstance(q, callq.TaskQueue), q.name, q.seed) == (True, "search", 7)
            q.submit(gate.hold)
            gate.wait_for()
            waiting = q.submit(abs, 1)
            with pytest.raises(callq.QueueFull):
                q.submit(abs, 1)
            gate.open()
            waiting.result()
            q.resize(2)
            assert q.options(worker=1).submit(os.getenv, "GPU").result() == "1"
            assert all(worker.rss for worker in q.status().workers)

    @pytest.mark.slow
    def test_models_stay_loaded_between_apps_until_a_new_one_is_made(self, project, unix):
        project.serve(unix, 'q = callq.TaskQueue(1)\nq.resource(lib.Model, "files")')
        both = f'{MODEL}files = q.resource(lib.Model, "files")\n'
        app = project.client(unix.source() + both)
        app(f"{VERSION}; del model; 0")
        app.end()
        time.sleep(6.5)  # a named pool would have freed them
        app = project.client(unix.source() + both)
        assert (app(VERSION), project.notes()) == ("small", ["built files", "built small"])
        app.end()
        app = project.client(unix.source() + 'model = q.resource(lib.Model, "next")')
        wait_until(lambda: app("len(q.status().resources)") == 2)
        assert app('q.submit(q.resource(lib.Model, "files").version).result()') == "files"
        assert project.notes()[2:] == ["built next"]

    def test_what_a_brief_client_asks_is_not_lost_at_its_exit(self, project, way):
        project.serve(way, POOL)
        project.client(f"{way.source()}q.resize(2); sys.exit()").process.wait()
        with way.connect() as q:
            assert q.max_workers == 2

    def test_keys_span_clients_and_futures_are_arguments(self, project, way):
        project.serve(way, "q = callq.TaskQueue(2)")
        source = way.source() + "def state(): return vars(callq.current().session)\n"
        first, second = project.client(source), project.client(source)
        where = "(f := q.options(affinity='a').submit(abs, q.submit(abs, -1))).result(), f.worker"
        assert first(where) == second(where)
        first("q.session('chat').submit(lambda: state().update(n=1)).result()")
        first.end()
        assert second("q.session('chat').submit(state).result()") == {"n": 1}

    def test_workers_map_one_copy_of_a_shared_object(self, project, way):
        def is_mapped(_):
            with open("/proc/self/maps") as maps:
                return "callq-shared" in maps.read()

        project.serve(way, "q = callq.TaskQueue(1)")
        with way.connect() as q:
            assert q.submit(is_mapped, q.share(numpy.zeros(1 << 18))).result()

    def test_a_fork_goes_on_with_its_parents_objects(self, project, way):
        project.serve(way, POOL)
        source = """
def in_fork():
    if not (pid := os.fork()):
        seen = q.submit(model.version).result(), q.submit(len, shared).result()
        q.shutdown()
        os._exit(seen != ("small", 1 << 20))
    return os.waitpid(pid, 0)[1]
shared = q.share(bytes(1 << 20))
"""
        client = project.client(way.source() + MODEL + source)
        assert client(f"{VERSION}, in_fork(), in_fork(), {VERSION}") == ["small", 0, 0, "small"]

    def test_the_pool_and_its_workers_may_import_an_app_that_connects(self, project, way):
        project.write("web.py", f"import callq, lib\n{way.source()}{MODEL}def task(): return 1")
        project.serve(way, f"import web\n{POOL}")
        assert project.client("import web")("web.q.submit(web.task).result()") == 1
        top = [*CALLQ, "top", way.address, *way.options]
        assert "\n  1 client, " in subprocess.check_output(top, text=True)

    def test_top_shows_it(self, project, way):
        service = project.serve(way, POOL)
        client = project.client(way.source())
        client("held = q.submit(lib.hold); 0")
        wait_until(lambda: project.has("task"))
        top = [*CALLQ, "top", way.address, *way.options]
        head, counts, _, row = subprocess.check_output(top, text=True).splitlines()
        assert head == f"q  pid {service.process.pid}  {project.path}"
        assert counts.startswith("  1 client, 1 running") and " MB " in row and "hold" in row

    def test_a_client_leaves_no_thread_or_descriptor(self, project, way):
        project.serve(way, POOL)
        source = f"""
import gc, threading
def use():
    {way.source()}    q.submit(abs, 1).result()
    q.shutdown()
    gc.collect()
    return threading.active_count(), len(os.listdir("/proc/self/fd"))
"""
        first, second = project.client(source)("use(), use()")
        assert first == second and first[0] == 1


class TestWhatTasksSee:
    def test_the_pools_folder_environment_and_modules(self, project, way):
        project.env["COLOUR"] = "the pool's"
        project.serve(way, POOL)
        source = """
os.environ["COLOUR"] = "the client's"
lib.CODE, FACTOR = "changed", 3
def look():
    return os.getcwd(), os.environ["COLOUR"], lib.code()[0], FACTOR
"""
        client = project.client(way.source() + source)
        seen = client('os.chdir("/"); q.submit(look).result()')
        assert seen == [str(project.path), "the pool's", "old", 3]
        pids = client.pids()
        client("import importlib; importlib.reload(lib); q.submit(lib.code).result()")
        assert client.pids() == pids
        assert "differs" not in client.output

    def test_a_client_logs_once_if_its_copy_of_a_module_differs(self, project, way):
        project.serve(way, POOL)
        old = project.client(way.source())
        assert old("q.submit(lib.code).result()") == ["old", "old"]
        project.write("lib.py", (project.path / "lib.py").read_text().replace('"old"', '"new"'))
        new = project.client(way.source())
        for client in (old, new, old, new):
            assert client("q.submit(lib.code).result()") == ["old", "old"]
        assert "differs" not in old.output
        assert new.output.count("copy of the module lib") == 1 == len(new.output.splitlines())

    def test_an_edited_script_gets_its_own_class(self, project, unix):
        project.serve(unix, POOL)
        source = "class Own:\n    def __init__(self): self.n = {}\nown = q.resource(Own)"
        for number in (1, 2):
            client = project.client(unix.source() + source.format(number))
            assert client('q.submit(getattr, own, "n").result()') == number

    def test_the_file_may_define_tasks_for_remote_workers(self, project, unix):
        """They import it, and so make its backend again, on the machine that has the port."""
        workers = project.way("tcp")
        source = f"""
        from callq_backends.zmq import ZmqBackend
        backend = ZmqBackend({workers.address!r}, key_file={workers.key_file!r})
        q = callq.TaskQueue(1, backend=backend)
        def load():
            return lib.Model("own")
        model = q.resource(load)
        """
        project.serve(unix, source)
        argv = [*CALLQ, "worker", workers.address, *workers.options]
        with running(argv, cwd=project.path), unix.connect() as q:
            wait_until(lambda: q.status().ready or any(r.error for r in q.status().resources))
            assert q.status().resources == [callq.ResourceStatus("load", 1)]

    def test_deadlines_and_waits_hold_when_the_clocks_differ(self, project, way):
        def ahead(seconds):
            return [require("unshare"), "--time", f"--monotonic={seconds}"]

        if subprocess.run([*ahead(1), "true"]).returncode:
            unavailable("cannot make a time namespace")
        project.prefix = ahead(100_000)
        project.serve(way, POOL)
        for seconds in (0, 200_000):
            project.prefix = ahead(seconds)
            client = project.client(way.source() + "seen = []; q.add_observer(seen.append)")
            assert client("q.options(deadline=60).submit(abs, -1).result()") == 1
            assert client("q.options(deadline=60).setup(abs, -1).result()") is None
            late = client("q.options(deadline=0.3).submit(time.sleep, 600).result()")
            assert late.startswith("TaskTimeout") and "did not answer" not in late
            waits = client("q.shutdown(); [x.waited for x in seen if hasattr(x, 'waited')]")
            assert waits and max(waits) < 60


class TestStopping:
    @pytest.mark.slow
    def test_sigterm_drains_on_the_loaded_workers(self, project, way):
        service = project.serve(way, POOL)
        client = project.client(way.source() + MODEL)
        client("held = q.submit(lib.hold); rest = [q.submit(model.version) for _ in range(9)]; 0")
        client("large = q.submit(bytes, 30 << 20); 0")
        wait_until(lambda: project.has("task"))
        for process in (service.process, *psutil.Process(service.process.pid).children()):
            process.terminate()  # as systemd does
        wait_until(lambda: "finishing" in service.output)
        assert "it is stopping" in refusal(way.address, key_file=way.key_file, timeout=1)
        assert "takes no new task" in client(VERSION)
        (project.path / "open").touch()
        results = client("held.result(), [f.result() for f in rest], len(large.result())")
        assert results == [None, ["small"] * 9, 30 << 20]
        assert (service.outcome()[0], project.notes()) == (0, ["built small"])
        assert not os.path.exists(way.address)

    def test_a_stream_that_nobody_reads_holds_it_only_for_grace(self, project, unix):
        service = project.serve(unix, "q = callq.TaskQueue(1, grace=0.2)")
        client = project.client(unix.source())
        assert client("stream = q.stream(range, 10**9); next(stream)") == 0
        service.stop()
        assert client("list(stream)").startswith("TaskInterrupted")

    @pytest.mark.slow
    def test_it_waits_for_a_task_however_long_but_not_for_absent_workers(self, project, unix):
        service = project.serve(unix, "q = callq.TaskQueue(1, grace=0.2)")
        with unix.connect() as q:
            long = q.submit(time.sleep, 12)
            service.stop()
            assert long.result() is None
        remote = "from callq_backends.zmq import ZmqBackend\nb = ZmqBackend('tcp://127.0.0.1:0')\n"
        service = project.serve(unix, f"{remote}q = callq.TaskQueue(1, backend=b, grace=0.2)")
        with unix.connect() as q:
            waiting = q.submit(abs, 1)
            service.stop()
        assert waiting.cancelled()

    @pytest.mark.parametrize("signals", [[signal.SIGINT], [signal.SIGTERM] * 2])
    def test_ctrl_c_or_a_second_sigterm_ends_it_now(self, project, unix, signals):
        service = project.serve(unix, POOL)
        client = project.client(unix.source())
        pid, _ = client("q.submit(os.getpid).result(), (held := q.submit(lib.hold))")
        for number in signals:
            service.process.send_signal(number)
            wait_until(lambda: "finishing" in service.output or service.process.poll())
        assert service.outcome()[0] in (130, -signal.SIGTERM)
        assert client("held.done() or held.exception()") and wait_until(lambda: is_gone(pid))

    @pytest.mark.slow
    def test_after_a_restart_clients_restore_the_last_swap(self, project, way):
        service = project.serve(way, POOL)
        first, second, admin = (project.client(way.source() + MODEL) for _ in range(3))
        first(f"{swap('second')}; shared = q.share([1, 2]); q.setup(lib.keep, 'set', 1).result()")
        second(VERSION)
        admin("q.swap(model, lambda parts: lib.Model(*parts), q.share(['third'])).result()")
        admin.end()
        first("session = q.session(); held = q.submit(lib.hold); 0")
        wait_until(lambda: project.has("task"))
        service.kill()
        lost = first("held.result()")
        assert lost.startswith("WorkerCrashed") and way.address in lost
        first.send(VERSION)  # it waits for the pool
        service = project.serve(way)
        assert (first.receive(), second(VERSION)) == ("third", "third")
        kept = "q.submit(len, shared).result(), q.submit(lib.kept, 'set').result()"
        assert first(kept) == [2, 1]
        assert first("session.submit(abs, 1).result()").startswith("StateLost")

        # One that was away for a later swap cannot undo it, and idle ones restore it unasked.
        service.stop()
        first.process.send_signal(signal.SIGSTOP)
        service = project.serve(way)
        second(swap("fourth"))
        service.stop()
        project.serve(way)
        newcomer = project.client(way.source() + MODEL)
        wait_until(lambda: newcomer(VERSION) == "fourth")
        first.process.send_signal(signal.SIGCONT)
        assert (first(VERSION), newcomer(VERSION)) == ("fourth", "fourth")

    @pytest.mark.slow
    @pytest.mark.parametrize("when", ["before", "after"])
    def test_a_client_with_no_handle_restores_a_swap_and_what_it_took(self, project, unix, when):
        service = project.serve(unix, POOL)
        admin = project.client(unix.source() + MODEL, script="admin.py")
        app = project.client(unix.source()) if when == "before" else None
        assert app is None or app.pids()
        admin("words = q.resource(lambda base: base, q.resource(lib.Model, 'words')); 0")
        admin("q.swap(model, lambda given: lib.Model(f'with {given.name}'), words).result()")
        admin.end()
        app = app or project.client(unix.source())
        app.pids()
        service.stop()
        project.serve(unix)
        assert app(f"{MODEL.strip()}; {VERSION}") == "with words"

    @pytest.mark.slow
    def test_what_a_new_file_built_on_a_swapped_resource_is_built_again(self, project, unix):
        service, app = project.serve(unix, POOL), project.client(unix.source() + MODEL)
        app(swap("large"))
        service.stop()
        project.write("more.py", "import lib\ndef index(model): return lib.Model([model.name])")
        project.serve(unix, f"import more\n{POOL}index = q.resource(more.index, model)")
        app("import more; index = q.resource(more.index, model); 0")
        assert app("q.submit(index.version).result()") == ["large"]
        assert app("q.restart(); q.ready().result(); q.submit(index.version).result()") == ["large"]

    @pytest.mark.slow
    def test_a_swap_that_a_new_files_setup_rules_out_is_logged(self, project, unix):
        service, app = project.serve(unix, POOL), project.client(unix.source() + MODEL)
        app(swap("large"))
        service.stop()
        service = project.serve(unix, f"{POOL}q.setup(lib.keep, 'model', model)")
        assert app(VERSION) == "small"
        logged = "the last swap of Model is not restored"
        wait_until(lambda: logged in app.output and logged in service.output)

    @pytest.mark.slow
    def test_an_idle_fork_does_not_bring_back_a_setup_that_was_replaced(self, project, unix):
        source = """
q.setup(lib.keep, "set", "old").result()
reading, writing = os.pipe()
if not (pid := os.fork()):
    os.read(reading, 1)
    q.submit(abs, 1).result()
    q.shutdown()
    os._exit(0)
q.setup(lib.keep, "set", "new", replace=True).result()
"""
        service, app = project.serve(unix, POOL), project.client(unix.source() + source)
        kept = "q.submit(lib.kept, 'set').result()"
        assert app(kept) == "new"
        service.stop()
        project.serve(unix)
        assert app(kept) == "new"
        assert app(f"os.write(writing, b'.'); os.waitpid(pid, 0)[1], {kept}") == [0, "new"]

    @pytest.mark.slow
    def test_while_it_is_away_tasks_fail_in_time_and_none_is_started(self, project, way):
        service = project.serve(way, POOL)
        impatient = project.client(way.source(", timeout=1"))
        patient = project.client(way.source(", timeout=600"), script="patient.py")
        assert impatient.pids() == patient.pids()
        service.stop()
        error = impatient("q.submit(abs, 1).result()")
        assert error.startswith("WorkerStartError") and way.address in error
        assert patient("q.options(deadline=0.1).submit(abs, 1).result()").startswith("TaskTimeout")
        assert patient("q.status().ready") is False
        patient.end()
        assert project.processes() == [psutil.Process(impatient.process.pid)]


class TestBadClients:
    def test_one_that_dies_has_its_tasks_stopped(self, project, way):
        project.serve(way, POOL)
        doomed, other = project.client(way.source()), project.client(way.source())
        pids = other.pids()
        doomed("held = [q.submit(lib.hold) for _ in range(5)]; 0")
        wait_until(lambda: project.has("task"))
        doomed.process.kill()
        assert other("q.submit(os.getpid).result()") == pids[0]

    @pytest.mark.slow
    def test_one_that_stops_reading_holds_up_nobody(self, project, way):
        project.serve(way, POOL, "--liveness", "600")
        stopped, other = project.client(way.source()), project.client(way.source())
        stopped("q.submit(lib.hold); large = [q.submit(bytes, 8 << 20) for _ in range(8)]; 0")
        stopped("q.status().pending")
        stopped.process.send_signal(signal.SIGSTOP)
        (project.path / "open").touch()
        wait_until(lambda: other("q.status().finished") == 9)
        assert other("len(q.submit(bytes, 1 << 20).result())") == 1 << 20
        stopped.process.send_signal(signal.SIGCONT)
        assert stopped("sum(len(each.result()) for each in large)") == 64 << 20

    @pytest.mark.slow
    def test_streams_of_one_that_is_stopped_end_once_another_waits(self, project, way):
        quick = "import callq.named.peer as p\np._TICK_SECONDS, p.STUCK_SECONDS = 0.1, 0.5\n"
        project.serve(way, quick + "q = callq.TaskQueue(1)", "--liveness", "2")
        stopped, other = project.client(way.source()), project.client(way.source())
        assert stopped("stream = q.stream(range, 10**9); next(stream)") == 0
        other("waiting = q.submit(abs, -1); 0")
        assert other("waiting.result(3)").startswith("TimeoutError")  # a live client is waited for
        stopped.process.send_signal(signal.SIGSTOP)
        assert other("waiting.result(30)") == 1
        stopped.process.send_signal(signal.SIGCONT)
        assert stopped("list(stream)").startswith(("TaskInterrupted", "WorkerCrashed"))
        assert stopped("q.submit(abs, -2).result()") == 2

    def test_another_version_is_refused_before_any_pickle(self, project, way):
        service = project.serve(way, POOL)
        error = project.client("callq.wire.messages.PROTOCOL = -1")(way.source()[4:])
        assert "runs callq protocol -1" in error and way.address in error
        wait_until(lambda: "runs callq protocol -1" in service.output)

    def test_a_pickle_in_place_of_the_greeting_is_not_loaded(self, project, unix):
        class Trap:
            def __reduce__(self):
                return os.mkdir, (str(project.path / "loaded"),)

        project.serve(unix, POOL)
        for data in (b"".join(encode([Trap()])), b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"):
            with socket.socket(socket.AF_UNIX) as end:
                end.connect(unix.address)
                end.sendall(data)
                assert b'["end"' in end.recv(4096)
        assert not project.has("loaded")

    def test_a_socket_is_for_its_user_alone(self, project, unix):
        if os.geteuid():
            unavailable("only root can be another user")
        project.serve(unix, POOL)
        assert os.stat(unix.address).st_mode & 0o777 == 0o600
        with socket.socket(socket.AF_UNIX) as end:
            os.chmod(unix.address, 0o666)
            folder = os.open(project.path, os.O_RDONLY)
            os.seteuid(65534)
            try:
                end.connect(f"/proc/self/fd/{folder}/pool.sock")
            finally:
                os.seteuid(0)
                os.close(folder)
            assert end.recv(1) == b""

    def test_tcp_is_encrypted(self, project, tcp):
        project.serve(tcp, POOL)
        proxy = Proxy(int(tcp.address.rpartition(":")[2]))
        try:
            with callq.connect(proxy.address, key_file=tcp.key_file) as q:
                assert q.submit(str.upper, "a secret").result() == "A SECRET"
        finally:
            proxy.close()
        assert len(proxy.carried) > 1000 and b"secret" not in proxy.carried.lower()

    def test_a_worker_that_dials_the_clients_port_is_told(self, project, tcp):
        project.serve(tcp, POOL)
        argv = [*CALLQ, "worker", tcp.address, *tcp.options]
        ended = subprocess.run(argv, capture_output=True, text=True)
        assert ended.returncode == 1 and "is for the pool's clients" in ended.stderr


class TestConnecting:
    def test_with_no_pool_it_raises_within_its_timeout(self, way):
        error = refusal(way.address, key_file=way.key_file, timeout=0.3)
        assert way.address in error and ("refused" if way.key_file else "No such file") in error

    def test_a_pool_that_is_frozen_is_given_up_on(self, project, way):
        project.serve(way, POOL).process.send_signal(signal.SIGSTOP)
        assert "not answered in 0.3 s" in refusal(way.address, key_file=way.key_file, timeout=0.3)

    def test_it_waits_for_a_pool_that_is_starting(self, project, way):
        client = project.client("")
        client.send(f"{way.source(', timeout=60').strip()}; q.submit(abs, -1).result()")
        project.serve(way, POOL)
        assert client.receive() == 1

    def test_keys(self, project, tcp):
        project.serve(tcp, POOL)
        key, other = project.path / "copy.key", project.way("tcp").key_file
        for key_file, cause in [(None, "needs a key"), (key, "No such file"), (other, "wrong key")]:
            error = refusal(tcp.address, key_file=key_file, timeout=600)
            assert tcp.address in error and cause in error
        key.touch(0o600)
        assert "does not hold a callq key" in refusal(tcp.address, key_file=key)
        with open(tcp.key_file) as original:
            key.write_text(f"{original.read().strip().upper()}\r\n\r\n")
        with callq.connect(f" {tcp.address.upper()}\n", key_file=key) as q:
            assert q.submit(abs, -1).result() == 1

    @pytest.mark.parametrize("address", ["", "localhost:5600", "http://host:1", "tcp://host"])
    def test_what_is_no_address(self, address):
        with pytest.raises(ValueError, match="tcp://HOST:PORT"):
            callq.connect(address)

    @pytest.mark.parametrize("address", ["tcp://*:5600", "tcp://127.0.0.1:0", "tcp://127.0.0.1:*"])
    def test_an_address_that_is_only_for_listening(self, tcp, address, monkeypatch):
        monkeypatch.delattr("callq_backends.zeromq.tunnel.dial")  # nothing may be dialled
        assert "needs the pool's host and port" in refusal(address, key_file=tcp.key_file)


class TestTheCommand:
    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("file", "source", "message"),
        [
            ("absent.py", None, "there is no file absent.py"),
            ("service.py", "q = 1", "service.py defines no callq.TaskQueue"),
            ("service.py:other", POOL, "defines no callq.TaskQueue other"),
            ("service.py", f"{POOL}b = callq.TaskQueue(1)", "service.py:q or service.py:b"),
            ("service.py", "q = callq.TaskQueue(1, initializer=lib.hold)\n1 / 0", "ZeroDivision"),
            ("service.py", "q = callq.TaskQueue(1, backend='thread')", "needs worker processes"),
            ("service.py", "with callq.TaskQueue(1) as q: pass", "was shut down"),
        ],
    )
    def test_a_file_that_cannot_be_served(self, project, unix, file, source, message):
        code, output = project.serve(unix, source, file=file).outcome()
        assert code == 1 and message in output and "callq/" not in output
        assert not os.path.exists(unix.address)

    @pytest.mark.slow
    def test_a_variable_chooses_and_the_file_may_use_its_queue(self, project, unix):
        source = f"other = callq.TaskQueue(2)\n{POOL}print({VERSION}, flush=True)"
        service = project.serve(unix, source, file="my-pool.py:q")
        client = project.client(unix.source() + MODEL)
        assert client(f"q.max_workers, {VERSION}") == [1, "small"]
        assert service.output.startswith("small\n") and project.notes() == ["built small"]
        service.stop()

    def test_tcp_needs_a_key_file(self, project, tcp):
        for tcp.key_file, message in [(None, "callq keygen"), ("absent", "cannot read the key")]:
            code, output = project.serve(tcp, POOL).outcome()
            assert code == 1 and message in output

    def test_a_second_pool_cannot_take_the_address(self, project, way):
        project.serve(way, POOL)
        code, output = project.serve(way).outcome()
        assert code == 1 and f"cannot listen on {way.address}: Address already in use" in output
        assert project.client(way.source() + MODEL)(VERSION) == "small"
        assert project.notes() == ["built small"]

    def test_it_never_deletes_what_is_not_a_socket(self, project, unix):
        project.write("pool.sock", "notes")
        assert "other than a socket" in project.serve(unix, POOL).outcome()[1]
        assert (project.path / "pool.sock").read_text() == "notes"

    def test_it_puts_back_a_socket_that_was_deleted(self, project, unix):
        project.serve(unix, POOL)
        os.unlink(unix.address)
        with unix.connect() as q:
            assert q.submit(abs, -1).result() == 1
