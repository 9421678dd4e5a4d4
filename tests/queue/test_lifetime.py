"""Nothing outlives the program, and nothing grows while it runs."""

import asyncio
import gc
import os
import signal
import subprocess
import threading
import time
import tracemalloc
import weakref
from contextlib import contextmanager

import psutil
import pytest
from support import is_gone, run_script, script_command, wait_until

import callq
from callq_backends.thread import ThreadBackend


@contextmanager
def program(folder, source, backend="subprocess"):
    """A script in a process group of its own, as at a terminal."""
    (folder / "t").mkdir()
    with subprocess.Popen(
        script_command(folder, source),
        cwd=folder,
        env=os.environ | {"CALLQ_BACKEND": backend, "TMPDIR": str(folder / "t")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_nothing_outlives_a_killed_caller(tmp_path, backend, monkeypatch):
    source = """
        import callq, ctypes, os, subprocess, sys, time
        def stuck():
            print(subprocess.Popen(["sleep", "600"]).pid)
            ctypes.PyDLL(None).sleep(600)  # in C, holding the GIL
        q = callq.TaskQueue(2)
        q.ready().result()
        shared = q.share(bytes(20_000_000))
        q.broadcast(len, shared)
        if os.fork() == 0:  # a child of the caller must not keep its workers alive
            sys.stdin.read()
            os._exit(0)
        print(*(worker.pid for worker in q.status().workers), flush=True)
        q.submit(stuck).result()
    """
    with program(tmp_path, source, backend) as caller:
        pids = [*caller.stdout.readline().split(), caller.stdout.readline().split()[-1]]
        caller.kill()
        assert len(pids) == 3
        wait_until(lambda: all(is_gone(int(pid)) for pid in pids))
        wait_until(lambda: not list((tmp_path / "t").iterdir()))


@pytest.mark.parametrize(
    "ending", ["with q:\n  futures[0].result()", "with q: pass", "futures[0].result()", "pass"]
)
def test_ctrl_c_drops_the_backlog(tmp_path, ending):
    source = (
        "import callq, time\n"
        "def task(n):\n  open(f'started{n}', 'w').close(); print(n); time.sleep(600)\n"
        "q = callq.TaskQueue(2)\n"
        f"futures = [q.submit(task, n) for n in range(100)]\n{ending}"
    )
    with program(tmp_path, source) as caller:
        caller.stdout.readline(), caller.stdout.readline()
        workers = psutil.Process(caller.pid).children()
        os.killpg(caller.pid, signal.SIGINT)
        assert caller.communicate(timeout=30)[1].count("Traceback") == 1
    assert len(list(tmp_path.glob("started*"))) == 2
    assert [is_gone(worker.pid) for worker in workers] == [True, True]


def test_a_caught_ctrl_c_harms_nothing_even_in_the_middle_of_submit(tmp_path):
    run_script(
        tmp_path,
        """
        import callq, os, random, signal, threading
        from callq.testing.tasks import load, model
        os.setsid()
        q = callq.TaskQueue(2)
        [future.result() for future in q.broadcast(load, "kept")]
        futures = []
        for _ in range(40):
            delay = random.uniform(0, 0.003)
            try:
                threading.Timer(delay, os.killpg, (0, signal.SIGINT)).start()
                while True:
                    futures.append(q.submit(model))
                    if len(futures) % 3:
                        futures[-1].result()
            except KeyboardInterrupt:
                pass
        assert {future.result() for future in futures + q.broadcast(model)} == {"kept"}
        assert q.status().crashes == 0
        """,
    )


@pytest.mark.slow
def test_a_caught_ctrl_c_harms_nothing_in_the_middle_of_a_wait(tmp_path):
    source = """
        import callq, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with callq.TaskQueue(2) as q:
            for n in range(8000):
                try:
                    # It repeats, since a finalizer may swallow the first.
                    signal.setitimer(signal.ITIMER_REAL, 0.0002 + n % 97 * 7e-6, 0.5)
                    while True:
                        q.submit(abs, 1).result(), list(q.map(abs, [1]))
                        list(q.stream(range, 10))
                except KeyboardInterrupt:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            print(q.submit(abs, -7).result(), signal.getsignal(signal.SIGINT).__name__)
    """
    assert run_script(tmp_path, source).stdout == "7 default_int_handler\n"


def test_a_normal_exit_finishes_pending_work(tmp_path, backend):
    source = f"""
        import atexit, callq, pathlib
        q = callq.TaskQueue(1, backend={backend!r}, max_tasks_per_child=2)
        for n in range(3):
            q.submit(pathlib.Path(f"done{{n}}").touch)
        q.submit(atexit.register, pathlib.Path("done at exit").touch)
    """
    assert not run_script(tmp_path, source, env={"PYTHONDEVMODE": "1"}).stderr
    assert len(list(tmp_path.glob("done*"))) == 4


def test_a_fork_gets_a_clear_error_or_its_own_queue(tmp_path, backend):
    source = f"""
        import callq, contextlib, os, sys, time
        q = callq.TaskQueue(1, backend={backend!r})
        pid = q.submit(os.getpid).result()
        session = q.session()
        unfinished = session.submit(time.sleep, 0.2)
        if (child := os.fork()) == 0:
            session.shutdown()
            with contextlib.suppress(callq.CallqError):
                unfinished.result()
            try:
                q.submit(abs, 1)
            except callq.CallqError as error:
                print(error, callq.TaskQueue(1).submit(abs, -7).result())
            q.shutdown()
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        assert q.submit(os.getpid).result() == pid
        q.restart()
        assert q.submit(os.getpid).result() != pid
    """
    assert "after a fork 7" in run_script(tmp_path, source).stdout


def test_forks_do_not_hold_up_a_launch(tmp_path, backend):
    source = f"""
        import callq, os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        reading, writing = os.pipe()
        with callq.TaskQueue(4, backend={backend!r}) as q:
            for _ in range(40):
                if os.fork() == 0:
                    os.close(writing)
                    os.read(reading, 1)
                    os._exit(0)
            q.ready().result(60)
            os.close(writing)
    """
    run_script(tmp_path, source)


def test_a_queue_survives_the_thread_that_made_it(make):
    made = []
    thread = threading.Thread(
        target=lambda: made.append((q := make(), q.submit(os.getpid).result()))
    )
    thread.start()
    thread.join()
    q, pid = made[0]
    assert q.submit(os.getpid).result() == pid


def test_a_dropped_queue_finishes_its_work_and_leaves():
    future = callq.TaskQueue(1).submit(os.getpid)
    wait_until(lambda: is_gone(future.result()))


@pytest.mark.slow
def test_many_queues_leave_nothing_behind(tmp_path, backend):
    run_script(
        tmp_path,
        f"""
        import callq, os, psutil, threading
        def cycle():
            with callq.TaskQueue(1, backend={backend!r}) as q:
                q.submit(os._exit, 1)
                q.submit(len, q.share(bytes(2_000_000))).result()
            me = psutil.Process()
            return me.num_fds(), threading.active_count(), len(me.children())
        first = cycle()
        assert first[1] == 1 and [cycle(), cycle()] == [first, first]
        """,
    )


def test_a_finished_task_is_forgotten(make):
    class Thing:
        pass

    q, argument = make(), Thing()
    future = q.submit(lambda thing: thing, argument)
    references = [weakref.ref(each) for each in (argument, future, future.result())]
    del argument, future
    wait_until(lambda: not any(reference() for reference in references))


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


class Model:
    """Something whose release a test can watch."""


def test_values_are_freed_without_the_garbage_collector(make, no_collector):
    def fail(_):
        error = ValueError()
        error.model = Model()
        raise error

    def unsendable():
        model = Model()
        kept.append(q.submit(abs, [model, threading.Lock()]))
        return weakref.ref(model)

    def popped():
        controller = callq.Controller(q)
        controller.push(Model)
        controller.wait()
        return weakref.ref(controller.pop().result)

    def raised_by_a_map():
        try:
            list(q.map(fail, [1]))
        except ValueError as error:
            return weakref.ref(error.model)

    async def awaited():
        try:
            await q.submit(fail, 1)
        except ValueError as error:
            return weakref.ref(error.model)

    q, kept = make(), []
    references = [unsendable(), popped(), raised_by_a_map(), asyncio.run(awaited())]
    wait_until(lambda: not any(reference() for reference in references))
    assert "lock" in str(kept[0].exception().__cause__)


def test_a_closed_queue_is_freed_without_the_garbage_collector(no_collector, gate):
    backend = ThreadBackend()
    with callq.TaskQueue(1, None, len, ("model",), backend=backend, max_pending=1) as q:
        q.ready().result()
        q.session().close()
        q.setup(abs, 1).result()
        with pytest.raises(callq.QueueFull):
            for _ in range(3):
                q.submit(gate.hold)
        gate.open()
    freed = weakref.ref(backend)
    del q, backend
    assert freed() is None


@pytest.mark.slow
def test_memory_stays_flat_over_many_tasks(make):
    def burst():
        timed = q.options(timeout=3600)
        futures = [view.submit(lambda n=n: [n]) for n in range(1500) for view in (q, timed)]
        for future in futures[::3]:
            future.cancel()
        q.options(priority=-1).submit(abs, 0).result()
        del futures
        gc.collect()
        return tracemalloc.get_traced_memory()[0], psutil.Process(pid).memory_info().rss

    q = make()
    pid = q.submit(os.getpid).result()
    tracemalloc.start()
    try:
        first, *_, last = [burst() for _ in range(11)]
    finally:
        tracemalloc.stop()
    # Under 17 bytes a task. The tables of unfinished tasks keep whatever size they last needed.
    assert last[0] - first[0] < 500_000
    assert last[1] - first[1] < 1_000_000


def test_an_idle_queue_never_wakes(tmp_path, backend):
    run_script(
        tmp_path,
        f"""
        import callq, pathlib, time
        def switches():
            me = str(threading.get_native_id())
            tasks = [t for pid in pids for t in pathlib.Path(f"/proc/{{pid}}/task").iterdir()]
            return [(t / "schedstat").read_text() for t in tasks if t.name != me]
        import os, threading
        with callq.TaskQueue(2, backend={backend!r}) as q:
            [future.result() for future in [q.submit(abs, n) for n in range(500)]]
            q.ready().result()
            pids = [os.getpid(), *(worker.pid for worker in q.status().workers)]
            for _ in range(20):
                before = switches()
                time.sleep(0.4)
                if switches() == before:
                    break
            else:
                raise AssertionError("some thread keeps waking")
        """,
    )


def test_inline_starts_nothing_and_imports_no_transport(tmp_path):
    run_script(
        tmp_path,
        """
        import _thread, sys, threading
        threading.Thread.start = _thread.start_new_thread = None
        import callq
        with callq.TaskQueue(0) as q:
            assert q.submit(abs, -1).result() == 1 and list(q.map(abs, [-2])) == [2]
            assert sum(q.stream(range, 100)) == 4950
        assert not {"loky", "zmq", "numpy"} & sys.modules.keys()
        """,
    )


def test_ctrl_c_in_an_inline_task_reaches_the_caller(make):
    q = make(0)
    with pytest.raises(KeyboardInterrupt):
        q.submit(signal.raise_signal, signal.SIGINT)
    assert q.submit(abs, -1).result() == 1


@pytest.mark.parametrize("owner", ["queue", "session"])
def test_an_unread_stream_does_not_hold_up_shutdown(make, owner):
    q = make(2)
    bystander = q.options(worker=1).stream(range, 100)
    with q if owner == "queue" else q.session() as executor:
        stream = executor.stream(range, 10**12)
        assert next(stream) == 0
    with pytest.raises(callq.TaskInterrupted):
        list(stream)
    assert owner == "queue" or list(bystander) == list(range(100))


def test_a_stream_outlasts_a_shutdown_that_nobody_waits_for(make):
    q = make(2)
    stream = q.stream(range, 100)
    assert next(stream) == 0
    last = q.submit(time.sleep, 1.2)  # longer than a shutdown waits for a reader
    q.shutdown(wait=False)
    last.result()
    assert list(stream) == list(range(1, 100))


def test_ctrl_c_in_a_loop_stops_the_stream_though_its_traceback_is_kept(make, gate):
    def work(caller):
        yield "reading"
        gate.wait_for("reading")
        time.sleep(0.1)  # for the reader to wait again
        os.kill(caller, signal.SIGINT)
        time.sleep(600)

    stream = make().stream(work, os.getpid())
    with pytest.raises(KeyboardInterrupt) as kept:
        list(map(gate.mark, stream))
    assert isinstance(stream.future.exception(30), callq.TaskInterrupted)
    assert kept.tb is not None


def test_a_stream_that_could_not_be_sent_leaves_the_queue_in_order(make):
    q = make()
    future = q.stream(iter, threading.Lock()).future  # the stream is dropped unread
    q.shutdown()
    assert isinstance(future.exception(), callq.SerializationError)


def test_a_used_up_map_does_not_keep_its_queue():
    q = callq.TaskQueue(1)
    results = [q.map(lambda _: os.getpid(), [1], buffersize=size) for size in (None, 5)]
    (pid,) = {*results[0], *results[1]}
    del q
    wait_until(lambda: is_gone(pid))


def test_the_last_queue_takes_its_finder_along(tmp_path):
    source = """
        import callq, sys
        before = list(sys.meta_path)
        with callq.TaskQueue(1) as q, callq.TaskQueue(0):
            q.submit(abs, 1)
        assert sys.meta_path == before
    """
    run_script(tmp_path, source)


def test_an_interrupt_while_a_task_makes_a_queue_leaks_no_worker(make, gate):
    def make_queues():
        gate.mark("task")
        while True:
            with callq.TaskQueue(2) as inner:
                inner.submit(abs, 1)

    q = make()
    worker = psutil.Process(q.submit(os.getpid).result())
    for n in range(12):
        future = q.submit(make_queues)
        wait_until(future.running)
        time.sleep(n * 0.0007)
        future.interrupt()
        future.exception()
        wait_until(lambda: not worker.children())
    wait_until(lambda: q.submit(threading.active_count).result() <= 2)
    assert q.submit(os.getpid).result() == worker.pid


def test_a_shutdown_keeps_a_result_that_waits_behind_a_progress_callback(gate):
    def task():
        gate.hold()
        callq.current().progress(1)
        return "kept"

    with callq.TaskQueue(1) as q:
        future = q.submit(task)
        future.add_progress_callback(lambda _: wait_until(lambda: q._client.callbacks._closed))
        gate.open()
    assert future.result(0) == "kept"
