"""Seeing inside a queue: status, stacks, events, metrics, traces and logs."""

import asyncio
import concurrent.futures
import contextvars
import ctypes
import importlib.metadata
import logging
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from support import run_script, wait_until

import callq
from callq.testing.tasks import PATIENCE, Model, throw


@pytest.fixture(params=[None, "observed"], ids=["own", "named"])
def name(request, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return request.param


def stuck_in_native_code(gate):
    """It keeps the GIL, and no signal ends it."""
    mutex, libc = ctypes.create_string_buffer(128), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex)
    gate.mark("task")
    libc.pthread_mutex_lock(mutex)


def test_status_and_futures_say_which_task_is_where(make, gate, name):
    q = make(2, name=name)
    q.ready().result(PATIENCE)
    pinned, before = q.options(worker=1), time.monotonic()
    running, waiting = pinned.submit(gate.hold), pinned.submit(abs, -1)
    submitted = time.monotonic()
    gate.wait_for()
    idle, busy = q.status().workers
    assert (idle.task, idle.since, busy.task) == (None, None, "Gate.hold")
    assert 0 <= busy.since <= time.monotonic() - before
    assert 1e6 < busy.rss < 1e9 or sys.platform != "linux"
    assert (running.worker, waiting.worker, waiting.waited) == (1, None, None)
    assert 0 <= running.waited <= time.monotonic() - before
    assert repr(q).endswith("of 2 workers on SubprocessBackend: open, 1 running, 1 pending>")
    assert repr(pinned) == "<callq.View worker=1: open, 2 unfinished>"
    held = time.monotonic() - submitted
    gate.open()
    assert (waiting.result(PATIENCE), waiting.worker) == (1, 1)
    assert held <= waiting.waited <= time.monotonic() - before
    assert repr(q.session()) == "<callq.Session worker=0: open, 0 unfinished>"
    q.shutdown()
    assert repr(q).endswith(": closed>")


def test_status_shows_a_worker_that_cannot_start(make):
    q = make(2, initializer=lambda: 1 / callq.current().worker)
    assert isinstance(q.ready().exception(PATIENCE), callq.WorkerStartError)
    failed = q.status().workers[0]
    assert (failed.state, failed.error) == ("failed", "ZeroDivisionError: division by zero")
    assert failed.pid is failed.rss is None


def test_a_stack_shows_the_line_and_leaves_the_task_running(make, gate, backend):
    q = make(backend=backend)
    future = q.submit(gate.hold)
    gate.wait_for()
    line = 'eventually((self.folder / "open").exists)'
    wait_until(lambda: line in q.stack(0).result(PATIENCE))  # it may still be making its mark
    assert "loop.py" not in q.stack(0).result(PATIENCE)
    gate.open()
    assert future.result(PATIENCE) == "task"
    with pytest.raises(ValueError, match="no worker 1"):
        q.stack(1)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_native_code_that_holds_the_gil_shows_its_stack_live_and_in_its_timeout(make, gate, name):
    q = make(2, grace=0.1, name=name)
    q.options(worker=0).submit(stuck_in_native_code, gate)
    gate.wait_for()
    wait_until(lambda: q.stack(0).result(PATIENCE).endswith("libc.pthread_mutex_lock(mutex)"))
    error = q.options(worker=1, timeout=1).submit(stuck_in_native_code, gate).exception(PATIENCE)
    assert type(error) is callq.TaskTimeout
    assert str(error).endswith("in stuck_in_native_code\n    libc.pthread_mutex_lock(mutex)")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("how", [{"backend": "loky"}, {"backend": "zmq"}, {"preload": ["json"]}])
def test_it_does_so_however_the_worker_was_started(make, gate, how):
    q = make(grace=0.1, **how)
    q.submit(stuck_in_native_code, gate)
    gate.wait_for()
    wait_until(lambda: q.stack(0).result(PATIENCE).endswith("libc.pthread_mutex_lock(mutex)"))
    q.kill_workers()


def test_deaths_retries_and_replacements_are_logged_with_their_cause(make, caplog, name):
    caplog.set_level(logging.INFO, "callq")
    q = make(max_tasks_per_child=3, name=name)
    first = q.submit(os.getpid).result(PATIENCE)
    os.kill(first, signal.SIGKILL)
    wait_until(lambda: q.status().crashes)
    q.options(retries=1).submit(throw, KeyError()).exception(PATIENCE)
    second = q.submit(os.getpid).result(PATIENCE)
    q.submit(abs, 1).result(PATIENCE)
    q.shutdown()
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("WARNING", f"worker 0 (pid {first}) was killed by SIGKILL"),
        ("WARNING", "throw failed with KeyError on worker 0 (attempt 1); retrying now"),
        ("INFO", f"worker 0 (pid {second}) left: it had run max_tasks_per_child tasks"),
    ]


def test_a_blocked_observer_delays_nothing_and_gets_every_event_in_order(make, gate):
    q, events, release = make(initializer=gate.hold), [], threading.Event()
    q.add_observer(lambda event: release.wait() and events.append(event))
    q.submit(abs, 1).cancel()
    gate.open()
    q.submit(time.sleep, 0.01).result(PATIENCE)
    q.options(retries=2).submit(throw, KeyError()).exception(PATIENCE)
    q.options(timeout=0.01).submit(time.sleep, 60).exception(PATIENCE)
    q.submit(abs, threading.Lock())
    q.setup(dict).result(PATIENCE)
    results = q.map(int, ["1", "x"])
    assert next(results) == 1
    with pytest.raises(ValueError):
        next(results)
    q.submit(os._exit, 3).exception(PATIENCE)
    q.ready().result(PATIENCE)
    release.set()
    q.shutdown()
    tasks = [event for event in events if isinstance(event, callq.TaskEvent)]
    assert [(each.name, each.status, each.worker, each.attempt) for each in tasks] == [
        ("abs", "cancel", None, 1),
        ("sleep", "success", 0, 1),
        ("throw", "error", 0, 3),
        ("sleep", "timeout", 0, 1),
        ("abs", "error", None, 1),
        ("int", "success", 0, 1),
        ("int", "error", 0, 1),
        ("_exit", "crash", 0, 1),
    ]
    assert tasks[1].seconds >= 0.01 and tasks[1].waited > 0
    workers = [(e.kind, e.crashed, e.exitcode) for e in events if isinstance(e, callq.WorkerEvent)]
    started = "started", False, None
    assert workers == [started, ("left", True, 3), started, ("left", False, 0)]


def test_an_inline_queue_has_observers_too(make):
    q, events = make(0), []
    q.add_observer(events.append)
    q.submit(abs, 1)
    assert [(event.name, event.status) for event in events] == [("abs", "success")]


def test_prometheus_gets_counts_histograms_and_gauges(make, gate, name):
    prometheus = pytest.importorskip("prometheus_client")
    q, registry = make(name=name), prometheus.CollectorRegistry()
    registry.register(callq.prometheus.Collector(q))
    embed = q.batched(q.resource(Model, "small").embed, max_size=4)
    q.submit(os._exit, 1).exception(PATIENCE)
    q.submit(gate.hold)
    gate.wait_for()
    items = [embed.submit(text) for text in "abcdef"]
    value = registry.get_sample_value
    gauges = ["callq_pending_tasks", "callq_running_tasks", "callq_worker_crashes_total"]
    assert [*map(value, gauges), value("callq_workers", {"state": "busy"})] == [6, 1, 1, 1]
    assert value("callq_worker_memory_bytes", {"worker": "0"}) > 1e6
    gate.open()
    items[-1].result(PATIENCE)
    q.shutdown()
    labels = {"function": "Model.embed"} | ({"client": str(os.getpid())} if name else {})
    assert value("callq_tasks_total", labels | {"status": "success"}) == 6
    assert value("callq_tasks_total", labels | {"function": "_exit", "status": "crash"}) == 1
    counts = "task_wait_seconds_count", "task_run_seconds_count", "batch_size_count"
    assert [value(f"callq_{each}", labels) for each in (*counts, "batch_size_sum")] == [6, 6, 2, 6]


def test_prometheus_shows_each_series_once_over_several_processes(tmp_path):
    pytest.importorskip("prometheus_client")
    source = """
        import callq, subprocess, sys
        from prometheus_client import CollectorRegistry, generate_latest, multiprocess
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)
        with callq.TaskQueue(1, name="pool") as q:
            registry.register(callq.prometheus.Collector(q))
            q.submit(abs, -1).result()
            if not sys.argv[1:]:
                subprocess.run([sys.executable, __file__, "second"], stdout=subprocess.DEVNULL)
        print(generate_latest(registry).decode())
    """
    env = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path), "TMPDIR": str(tmp_path)}
    lines = run_script(tmp_path, source, env=env).stdout.strip().splitlines()
    assert len(set(lines)) == len(lines)
    assert 'callq_tasks_total{function="abs",status="success"} 2.0' in lines
    assert "callq_pending_tasks 0.0" in lines


def test_cancel_all_stops_what_waits_and_what_runs_and_keeps_the_queue(make, gate, name):
    q = make(name=name)
    running, setup, view = q.submit(gate.hold), q.setup(dict), q.options(priority=1)
    waiting, items, own = q.submit(abs, 1), q.map(abs, range(5)), view.submit(abs, 1)
    gate.wait_for()
    assert (view.cancel_all(), own.cancelled(), waiting.cancelled()) == (1, True, False)
    assert q.cancel_all() == 7
    assert waiting.cancelled() and type(running.exception(PATIENCE)) is callq.TaskInterrupted
    with pytest.raises(concurrent.futures.CancelledError):
        list(items)
    assert (setup.result(PATIENCE), q.submit(abs, -1).result(PATIENCE)) == (None, 1)


def test_a_record_is_handled_in_its_submitters_context_with_its_exception(make):
    request, seen = contextvars.ContextVar("request"), []

    def task():
        try:
            throw(KeyError("lost"))
        except KeyError:
            logging.getLogger("traced").exception("failed")

    def submit(id):
        request.set(id)
        return q.submit(task)

    q, handler = make(), logging.Handler()
    handler.emit = lambda record: seen.append((request.get(), record.exc_info))
    logging.getLogger("traced").addHandler(handler)
    try:
        for future in [contextvars.copy_context().run(submit, id) for id in "ab"]:
            future.result(PATIENCE)
    finally:
        logging.getLogger("traced").removeHandler(handler)
    assert [(id, repr(info[1])) for id, info in seen] == [(id, "KeyError('lost')") for id in "ab"]
    assert seen[0][1][2].tb_next.tb_frame.f_globals["__name__"] == "callq.testing.tasks"


@pytest.mark.slow
def test_sentry_gets_the_requests_scope_the_exception_and_each_frames_module(tmp_path):
    pytest.importorskip("sentry_sdk")
    (tmp_path / "jobs.py").write_text(
        "import logging\n"
        "def fail(): raise KeyError('lost')\n"
        "def log():\n"
        "    try: fail()\n"
        "    except KeyError: logging.getLogger('jobs').exception('failed')\n"
    )
    source = """
        import callq, jobs, sentry_sdk
        from sentry_sdk.integrations.logging import LoggingIntegration
        events = []
        class Memory(sentry_sdk.transport.Transport):
            def capture_envelope(self, envelope):
                events.extend(filter(None, [envelope.get_event()]))
        logs = LoggingIntegration(event_level=40)
        sentry_sdk.init("http://key@127.0.0.1/1", transport=Memory, integrations=[logs])
        with callq.TaskQueue(1) as q:
            futures = []
            for id in "ab":
                with sentry_sdk.isolation_scope() as scope:
                    scope.set_tag("request", id)
                    futures.append(q.submit(jobs.log))
            futures[-1].result()
            sentry_sdk.capture_exception(q.submit(jobs.fail).exception())
        for event in events:
            (error,) = event["exception"]["values"]
            frame = error["stacktrace"]["frames"][-1]
            request = event.get("tags", {}).get("request")
            print(request, error["type"], frame["module"], frame["function"])
    """
    lines = run_script(tmp_path, source).stdout.splitlines()
    assert lines == [f"{id} KeyError jobs fail" for id in ("a", "b", None)]


@pytest.mark.slow
@pytest.mark.parametrize(("where", "scope"), [("both", "a"), ("worker", None)])
def test_sentry_in_a_module_that_workers_import_gets_each_event_once(tmp_path, where, scope):
    pytest.importorskip("sentry_sdk")
    (tmp_path / "web.py").write_text(
        "import logging, os, sentry_sdk\n"
        "from sentry_sdk.integrations.logging import LoggingIntegration\n"
        "class Printing(sentry_sdk.transport.Transport):\n"
        "    def capture_envelope(self, envelope):\n"
        "        if event := envelope.get_event():\n"
        "            print(event.get('tags', {}).get('request'))\n"
        f"if {where == 'both'} or os.getppid() != {os.getpid()}:\n"
        "    logs = LoggingIntegration(event_level=40)\n"
        "    sentry_sdk.init('http://key@127.0.0.1/1', transport=Printing, integrations=[logs])\n"
        "def task(): logging.getLogger('web').error('failed')\n"
    )
    source = """
        import callq, sentry_sdk, web
        sentry_sdk.set_tag("request", "a")
        with callq.TaskQueue(1) as q:
            q.submit(web.task).result()
    """
    lines = run_script(tmp_path, source).stdout.splitlines()
    assert [line.split()[-1] for line in lines] == [str(scope)]


def test_waited_and_since_leave_out_retries_and_follow_coroutines(make, gate):
    async def hold():
        await asyncio.to_thread(gate.hold)

    q = make(concurrency=2)
    q.ready().result(PATIENCE)
    before = time.monotonic()
    held = q.submit(hold)
    gate.wait_for()
    started = time.monotonic()
    retried = q.options(retries=callq.Retry(1, backoff=0.2)).submit(throw, KeyError())
    retried.exception(PATIENCE)
    ended = time.monotonic()
    (worker,) = q.status().workers
    assert worker.task == "hold" and ended - started <= worker.since <= time.monotonic() - before
    assert 0 <= retried.waited <= ended - started - 0.1
    assert (held.worker, 0 <= held.waited <= started - before) == (0, True)
    assert "await asyncio.to_thread(gate.hold)" in q.stack(0).result(PATIENCE)


@pytest.mark.slow
def test_each_task_is_a_span_that_is_current_in_its_worker(tmp_path):
    pytest.importorskip("opentelemetry.sdk")
    source = """
        import sys, callq
        q = callq.TaskQueue(1)
        loaded = lambda: any(name.startswith("opentelemetry") for name in sys.modules)
        assert not q.submit(loaded).result() and not loaded()

        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        def current(*_):
            return trace.get_current_span().get_span_context().span_id
        async def coroutine():
            return current()
        def stream():
            yield current()
        assert q.submit(current).result() == 0
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(export.SimpleSpanProcessor(spans := InMemorySpanExporter()))
        with trace.get_tracer("app").start_as_current_span("request") as request:
            inside = [q.submit(current).result(), q.submit(coroutine).result()]
            inside += [*q.stream(stream), *q.map(current, [1])]
            q.submit(int, "x").exception()
        assert q.setup(lambda: 1 / (current() == 0)).result() is None
        q.shutdown()
        ours = [span for span in spans.get_finished_spans() if span.parent]
        ours.sort(key=lambda span: span.start_time)
        assert [span.name for span in ours] == ["current", "coroutine", "stream", "current", "int"]
        assert {span.parent.span_id for span in ours} == {request.context.span_id}
        assert [span.context.span_id for span in ours[:4]] == inside
        assert [span.status.is_ok for span in ours] == [True] * 4 + [False]
        assert ours[0].attributes["callq.worker"] == 0
    """
    run_script(tmp_path, source)


def test_the_command_has_a_version_and_groups_its_help():
    def run(option):
        return subprocess.check_output([sys.executable, "-m", "callq", option], text=True)

    assert run("--version") == f"callq {importlib.metadata.version('callq')}\n"
    groups = {part.split(",")[0]: part for part in run("--help").split("\n\n")}
    assert "\n  work " in groups["For a JobQueue"] and "worker " not in groups["For a JobQueue"]
