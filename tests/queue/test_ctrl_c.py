"""A Ctrl-C at any instruction harms nothing, and callq never touches a signal handler for that."""

import concurrent.futures
import itertools
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import pytest
from support import run_script, wait_until

import callq
import callq_backends
from callq.testing.tasks import load, model

OURS = tuple(os.path.dirname(package.__file__) for package in (callq, callq_backends))


@pytest.fixture(autouse=True)
def forget_unraisable(monkeypatch):
    """Python reports an exception in a finalizer and goes on. pytest would keep its frames."""
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)


def interrupt_at(position, action):
    """Raise KeyboardInterrupt at that instruction of ours. Returns whether it was reached."""
    left = position

    def trace(frame, event, _):
        nonlocal left
        if not frame.f_code.co_filename.startswith(OURS):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and (left := left - 1) == -1:
            signal.default_int_handler(signal.SIGINT, frame)
        return trace

    sys._getframe().f_trace_opcodes = True  # Python 3.12 needs one frame to ask first
    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            action()
    finally:
        sys.settrace(None)
    return left < 0


def in_another_thread(action):
    results = []
    thread = threading.Thread(target=lambda: results.append(action()), daemon=True)
    thread.start()
    thread.join(30)
    return results


def cancel(q):
    futures = [q.submit(time.sleep, 0.001), q.submit(abs, -1)]
    return futures, futures[1].cancel


def read_map(q):
    def action():
        with suppress(KeyboardInterrupt):
            got.extend(results)
        with suppress(callq.TaskInterrupted):  # which is how it says that it was cut short
            got.extend(results)
            assert got == [0, 1, 2]

    results, got = q.map(abs, range(3), buffersize=2), []
    return [], action


def leave_loop(q):
    def action():
        for item in streams.pop():
            if item == 9:
                break

    streams = [q.stream(itertools.count)]
    return [streams[0].future], lambda: action() if streams else None


def result(q):
    future = q.submit(time.sleep, 0.0005)
    return [future], future.result


def known_closure(q):
    def action():
        seeded.submit(lambda: OURS).result()

    seeded = vars(q).setdefault("seeded", q.options(seed=1))
    assert in_another_thread(action) == [None]  # so the last interrupt left no lock held
    return [], action


def with_an_input(q):
    session, slow = q.session("chat"), q.submit(time.sleep, 0.002)
    return [slow], lambda: session.submit(str, slow)


def cancel_before_its_input(q):
    task = q.submit(str, q.submit(time.sleep, 0.002))
    return [task], task.cancel


# Each gives the futures that must end whatever happens, and what to interrupt.
ACTIONS = {
    "submit": lambda q: ([], lambda: q.submit(abs, -1)),
    "submit to a busy queue": lambda q: ([q.submit(time.sleep, 0.001)], lambda: q.submit(abs, -1)),
    "submit a closure to a view": lambda q: ([], lambda: q.submit(lambda: OURS)),
    "submit a known closure with a seed": known_closure,
    "result": result,
    "cancel": cancel,
    "submit with an input": with_an_input,
    "cancel before its input": cancel_before_its_input,
    "map": lambda q: ([], lambda: q.map(abs, [1, 2])),
    "read a map": read_map,
    "start and drop a stream": lambda q: ([], lambda: q.stream(itertools.count)),
    "leave a stream's loop": leave_loop,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ACTIONS)
@pytest.mark.parametrize("backend", ["subprocess", "inline"])
@pytest.mark.timeout(600)
def test_an_interrupt_at_each_instruction(make, backend, name):
    q = make(backend=backend)
    q.submit(load, "kept").result()
    # An inline queue runs its tasks and its pool inside these calls, which is a far longer way.
    for position in itertools.count(0, 1 if backend == "subprocess" else 7):
        view = q.options(priority=1) if "view" in name else q
        futures, action = ACTIONS[name](view)
        if not interrupt_at(position, action):
            break
        del action
        if backend == "inline":  # it has no thread to notice a drop whose finalizer was cut short
            q.status()
        assert not concurrent.futures.wait(futures, 30).not_done, position
        assert {future.status for future in futures} <= {"success", "cancel"}, position
        if view is not q:
            view.shutdown()
        assert q.submit(model).result(30) == "kept", position
        if backend == "subprocess":
            assert in_another_thread(lambda: q.submit(lambda: OURS).result(30)) == [OURS], position
    assert position > 10
    wait_until(lambda: not q.status().pending)
    assert q.status().crashes == 0


@pytest.mark.parametrize(
    "wait",
    [
        "q.submit(task).result()",
        "list(q.map(task, [0]))",
        "list(q.stream(lambda: [task()]))",
        "callq.Controller(q).map(task, [0])",
    ],
)
def test_it_ends_a_wait_though_a_library_has_asked_for_waits_to_be_resumed(tmp_path, wait):
    source = f"""
        import callq, os, signal, time
        signal.siginterrupt(signal.SIGINT, False)  # as importing polars does
        def task(*_, caller=os.getpid()):
            time.sleep(0.3)  # for the caller to be waiting
            os.kill(caller, signal.SIGINT)
            time.sleep(600)
        with callq.TaskQueue(1) as q:
            {wait}
    """
    assert "KeyboardInterrupt" in run_script(tmp_path, source, check=False).stderr


def test_native_signal_handlers_are_never_touched(tmp_path):
    source = """
        import _signal, ctypes, faulthandler, signal
        def refuse(*_):
            raise AssertionError("a signal handler was set")
        def handlers():
            found = [ctypes.create_string_buffer(256) for _ in numbers]
            for number, action in zip(numbers, found):
                ctypes.CDLL(None).sigaction(number, None, action)
            return [action.raw[:8] for action in found]
        numbers = signal.SIGINT, signal.SIGTERM, signal.SIGALRM
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
            faulthandler.register(number, chain=True)  # a handler in C, which Python cannot see
        before, _signal.signal = handlers(), refuse
        import callq
        for workers in (0, 1):
            with callq.TaskQueue(workers) as q:
                assert [q.submit(abs, -1).result() for _ in range(50)] == [1] * 50
                assert list(q.map(abs, [1])) == list(q.stream(range, 1, 2))
        assert handlers() == before
    """
    run_script(tmp_path, source)
