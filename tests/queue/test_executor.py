"""TaskQueue as a drop-in for the standard executors."""

import asyncio
import concurrent.futures
import multiprocessing
import os
import sys
import threading
import time
import traceback
import warnings

import pytest
from support import run_script

import callq
from callq.testing.tasks import throw


def test_the_public_names():
    assert all(getattr(callq, name) for name in callq.__all__)
    errors = [value for name in callq.__all__ if isinstance(value := getattr(callq, name), type)]
    assert all(issubclass(e, callq.CallqError) for e in errors if issubclass(e, Exception))
    assert issubclass(callq.TaskTimeout, TimeoutError)
    assert issubclass(callq.TaskQueue, concurrent.futures.Executor)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_workers": -1}, ValueError, "must be greater than 0"),
        ({"max_workers": "2"}, TypeError, "max_workers must be an integer"),
        ({"max_workers": 10**9}, ValueError, "at most"),
        ({"mp_context": "threads"}, ValueError, "a multiprocessing context"),
        ({"initializer": 1}, TypeError, "callable"),
        ({"backend": "zeromq"}, ValueError, "inline, loky, subprocess, thread, zmq"),
        ({"backend": "zeromq", "max_workers": 0}, ValueError, "unknown backend"),
        ({"output": "loud"}, ValueError, "output must be"),
        ({"env": {"A": None}}, TypeError, "env needs text"),
        ({"env": {"A": "1"}, "backend": "thread"}, callq.Unsupported, "env"),
        ({"max_workers": 1, "min_workers": 2}, ValueError, "min_workers"),
        ({"max_tasks_per_child": 0}, ValueError, "max_tasks_per_child"),
        ({"grace": float("nan")}, ValueError, "grace"),
        ({"seed": -1}, ValueError, "seed"),
    ],
)
def test_bad_arguments_name_their_cause(options, error, message):
    with pytest.raises(error, match=message):
        callq.TaskQueue(**options)


def test_bad_options_name_their_cause(make):
    q = make()
    for name, value in [("worker", 1), ("timeout", 0), ("retries", -1), ("priority", "high")]:
        with pytest.raises((TypeError, ValueError), match=name):
            q.options(**{name: value})
    with pytest.raises(ValueError, match="twice"):
        q.options(retries=1).stream(range, 3)
    with pytest.raises(callq.CallqError, match="inside a task"):
        callq.current()


def test_the_backend_can_come_from_the_environment_as_typed(make, monkeypatch):
    monkeypatch.setenv("CALLQ_BACKEND", " Thread\r\n")
    assert make().submit(os.getpid).result() == os.getpid()


def test_wait_and_as_completed(make, gate):
    q = make(2)
    held, failed = q.submit(gate.hold), q.submit(divmod, 1, 0)
    done, _ = concurrent.futures.wait([held, failed], return_when="FIRST_EXCEPTION")
    assert done == {failed}
    for timeout in (0, -1, 0.01):
        with pytest.raises(TimeoutError):
            held.result(timeout)
    gate.open()
    assert set(concurrent.futures.as_completed([held, failed])) == {held, failed}


def test_cancelling_a_new_queue_runs_its_first_task_as_the_standard_pool_does(make):
    q = make()
    futures = [q.submit(time.sleep, 0.1) for _ in range(50)]
    q.shutdown(cancel_futures=True)
    assert (futures[0].result(0), futures[-1].cancelled()) == (None, True)


def test_awkward_exceptions(make):
    class Falsy(Exception):
        def __bool__(self):
            return False

    def grouped():
        try:
            raise ValueError(threading.Lock())
        except ValueError:
            raise ExceptionGroup("many", [FileNotFoundError(2, "gone", "file")]) from None

    q = make()
    with pytest.raises(Falsy):
        q.submit(lambda: throw(Falsy())).result()
    group = q.submit(grouped).exception()
    assert (group.exceptions[0].filename, group.__suppress_context__) == ("file", True)
    assert isinstance(group.__context__, callq.SerializationError)
    assert "raise ExceptionGroup(" in "".join(traceback.format_exception(group))
    assert q.submit(b"\xff".decode).exception().reason == "invalid start byte"


def test_asyncio(gate):
    async def main():
        loop = asyncio.get_running_loop()
        async with callq.TaskQueue(1) as q:
            assert await loop.run_in_executor(q.options(timeout=60), pow, 2, 3) == 8
            assert await asyncio.gather(q.submit(abs, -1), q.submit(abs, -2)) == [1, 2]
            for wrap in (asyncio.wrap_future, lambda future: future):
                with pytest.raises(RuntimeError, match="StopIteration"):
                    await wrap(q.submit(next, iter([])))
                with pytest.raises(RuntimeError, match="SystemExit"):
                    await asyncio.gather(wrap(q.submit(sys.exit)))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(q.submit(time.sleep, 600), 0.05)
            last = q.submit(gate.hold)
            loop.call_later(0.05, gate.open)  # which a blocked loop would never do
        assert last.result(0) == "task"

    asyncio.run(main())


def test_slow_user_code_in_the_caller_delays_nothing_else(make, gate):
    class SlowToLoad:
        def __reduce__(self):
            return gate.hold, ("loading",)

    q = make()
    blocked = q.submit(gate.wait_for, "go")
    blocked.add_done_callback(lambda _: gate.hold("callback"))
    gate.mark("go")
    slow = q.submit(lambda: SlowToLoad())
    gate.wait_for("callback"), gate.wait_for("loading")
    assert isinstance(
        q.options(timeout=0.01).submit(time.sleep, 600).exception(), callq.TaskTimeout
    )
    assert q.submit(range, 3).result() == range(3)
    assert not slow.done()


def test_a_callback_may_submit_wait_and_shut_down(make):
    for q in (make(), make(0)):
        seen = concurrent.futures.Future()

        def callback(_, q=q, seen=seen):
            value = q.submit(range, 2).result()
            q.shutdown()
            seen.set_result(value)

        q.submit(time.sleep, 0.01).add_done_callback(callback)
        assert seen.result() == range(2)


def test_many_threads_submit_and_cancel(make):
    def hammer(base):
        futures = {n: q.submit(abs, -n) for n in range(base, base + 400)}
        cancelled = {n for n in list(futures)[::7] if futures[n].cancel()}
        assert all(f.cancelled() if n in cancelled else f.result() == n for n, f in futures.items())
        return 400 - len(cancelled)

    q = make(2)
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        ran = sum(threads.map(hammer, range(0, 6000, 1000)))
    assert sum(worker.finished for worker in q.status().workers) == ran


def test_shutting_down_a_view_leaves_the_queue(make):
    q = make()
    with q.options(priority=1) as view:
        future = view.submit(abs, -1)
    assert future.done()
    with pytest.raises(RuntimeError, match="after shutdown"):
        view.submit(abs, 1)
    assert q.submit(abs, -2).result() == 2


def test_manager_proxies_work(make, backend):
    with multiprocessing.get_context("spawn").Manager() as manager:
        q, shared = make(backend=backend), manager.dict()
        q.submit(lambda target, source: target.update(source), shared, manager.dict(a=1)).result()
        assert dict(shared) == {"a": 1}


def test_output_can_be_inherited_or_discarded(make, backend, capfd):
    def from_c():
        import ctypes

        ctypes.CDLL(None).printf(b"from C\n")

    for output in ("prefix", "inherit", "discard"):
        make(backend=backend, output=output).submit(from_c).result()
    assert capfd.readouterr().out == "[callq worker 0] from C\nfrom C\n"


def test_the_callers_warning_filters_decide(make):
    def warn():
        warnings.warn("old", DeprecationWarning, stacklevel=1)
        return "value"

    q = make()
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        futures = [q.submit(warn) for _ in range(3)]
        assert [[str(w) for w in f.result() and f.warnings] for f in futures] == [["old"]] * 3
    assert [each.message.worker for each in shown] == [0]
    with pytest.raises(DeprecationWarning, match="old"):
        q.submit(warn).result()


def test_an_empty_limit_on_cpus_is_none_and_a_bad_one_is_named(make, monkeypatch):
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT", raising=False)
    unlimited = make(None).max_workers
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "")
    assert make(None).max_workers == unlimited
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "two")
    with pytest.raises(ValueError, match="LOKY_MAX_CPU_COUNT must be a whole number, not 'two'"):
        make(None)


def test_thread_caps_are_each_workers_share_unless_the_user_chose(make, monkeypatch):
    def blas_threads():
        import numpy  # noqa: F401
        import threadpoolctl

        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "2")
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    capped = make(None)
    assert capped.max_workers == min(2, os.cpu_count())
    assert capped.submit(blas_threads).result() == {1}
    chosen = make(2, env={"OMP_NUM_THREADS": "2"})
    assert chosen.submit(blas_threads).result() == {capped.max_workers}


def test_an_initializer_that_crashes_is_launched_a_bounded_number_of_times(make, tmp_path):
    def crash():
        (tmp_path / str(os.getpid())).touch()
        os._exit(9)

    q = make(initializer=crash)
    error = q.submit(abs, 1).exception()
    assert (type(error), error.__cause__.exitcode) == (callq.WorkerStartError, 9)
    (failed,) = q.status().workers
    assert (failed.state, "exited with code 9" in failed.error) == ("failed", True)
    assert len(list(tmp_path.iterdir())) == 5


def test_an_unpicklable_initializer_fails_what_waits(make):
    error = make(initializer=id, initargs=(threading.Lock(),)).ready().exception()
    assert (type(error), type(error.__cause__)) == (
        callq.WorkerStartError,
        callq.SerializationError,
    )


def test_one_worker_that_cannot_start_leaves_the_others_working(make):
    q = make(2, initializer=lambda: 1 / callq.current().worker)
    assert isinstance(q.ready().exception().__cause__, ZeroDivisionError)
    assert q.submit(lambda: callq.current().worker).result() == 1
    assert isinstance(q.options(worker=0).submit(abs, 1).exception(), callq.WorkerStartError)


@pytest.mark.slow
def test_a_future_that_said_it_was_running_is_never_cancelled(make, backend):
    q = make(backend=backend)
    for _ in range(100):
        future = q.submit(time.sleep, 600)
        while not future.running():
            pass
        assert not future.cancel() and future.interrupt()
        assert isinstance(future.exception(), callq.TaskInterrupted)


def test_making_a_queue_imports_next_to_nothing(tmp_path):
    source = """
        import sys, threading
        import callq
        loaded = []
        def note(event, args):
            if event == "import" and threading.current_thread() is threading.main_thread():
                loaded.append(args[0].partition(".")[0])
        sys.addaudithook(note)
        for backend in ("subprocess", "zmq"):
            callq.TaskQueue(backend=backend)
        assert not {"cloudpickle", "loky", "pluggy", "zmq"} & set(loaded), loaded
    """
    run_script(tmp_path, source)


def test_every_public_class_and_method_has_a_docstring():
    classes = [callq.TaskQueue, callq.View, callq.Session, callq.Future, callq.Stream, callq.Retry]
    for cls in (*classes, callq.Controller, callq.Shared, callq.Status, callq.WorkerStatus):
        assert vars(cls).get("__doc__"), cls
        for name, member in vars(cls).items():
            if not name.startswith("_") and (callable(member) or isinstance(member, property)):
                assert member.__doc__ or isinstance(member, type), (cls, name)


@pytest.mark.parametrize("has_loop", [False, True])
def test_the_pickler_loads_with_the_first_task_unless_that_could_block_a_loop(tmp_path, has_loop):
    source = f"""
        import sys
        {"import asyncio" if has_loop else ""}
        import callq
        with callq.TaskQueue(1) as q:
            assert ("cloudpickle" in sys.modules) is {has_loop}
            assert q.submit(lambda: [1]).result() == [1]
    """
    run_script(tmp_path, source)


@pytest.mark.slow
def test_a_long_backlog_keeps_its_order_and_every_task_of_it_can_be_seen(make, gate):
    q = make()
    q.submit(gate.hold)
    gate.wait_for()
    last = [q.options(priority=-1).submit(time.perf_counter) for _ in range(1000)]
    plain = [q.submit(time.perf_counter) for _ in range(5000)]
    first = q.options(priority=1).submit(time.perf_counter)
    plain += [q.submit(time.perf_counter) for _ in range(5000)]
    assert plain.pop().cancel() and q.status().pending + q.status().running == 11_001
    plain += [q.submit(time.perf_counter) for _ in range(5000)]
    gate.open()
    times = [future.result() for future in (first, *plain, *last)]
    assert times == sorted(times)


def test_the_first_tasks_import_nothing_where_a_ctrl_c_could_cut_that_short(tmp_path):
    source = """
        import sys, threading, callq
        main = threading.get_ident()
        def note(event, args):
            if event == "import" and threading.get_ident() == main:
                print(args[0])
        with callq.TaskQueue(1) as q:
            sys.addaudithook(note)
            q.submit(abs, 1).result(), list(q.map(abs, [1])), list(q.stream(range, 2))
    """
    assert run_script(tmp_path, source).stdout == ""
