"""The default backend, where the system or the interpreter is not the usual one."""

import errno
import os
import sys

import pytest
from support import run_script

import callq
from callq.children import Child
from callq.testing.tasks import PATIENCE

LIMIT = 1 << 20


def fail_large(monkeypatch, name, code):
    real = getattr(os, name)

    def limited(descriptor, pieces):
        if sum(map(len, pieces)) > LIMIT:
            raise OSError(code, os.strerror(code))
        return real(descriptor, pieces)

    monkeypatch.setattr(os, name, limited)


def test_a_message_too_large_for_one_system_call_still_travels(make, monkeypatch):
    for name in ("writev", "readv"):  # as macOS does at 2 GiB
        fail_large(monkeypatch, name, errno.EINVAL)
    data = os.urandom(4 * LIMIT)
    assert make(backend="subprocess").submit(lambda x: x, data).result(PATIENCE) == data


@pytest.mark.parametrize("name", ["writev", "readv"])
def test_an_error_on_the_socket_fails_the_task_by_name(make, monkeypatch, name):
    fail_large(monkeypatch, name, errno.ENOBUFS)
    q = make(backend="subprocess")
    with pytest.raises(callq.WorkerCrashed, match=os.strerror(errno.ENOBUFS)):
        q.submit(lambda x: x, bytes(4 * LIMIT)).result(PATIENCE)
    assert q.submit(pow, 2, 8).result(PATIENCE) == 256


def test_an_error_in_a_callers_own_write_ends_the_future(make, monkeypatch):
    real, failed = os.write, []

    def write(descriptor, data):
        if b"unlucky" in data:
            failed.append(data)
            raise OSError(errno.ENOBUFS, "no buffer space")
        return real(descriptor, data)

    monkeypatch.setattr(os, "write", write)
    q = make(backend="subprocess")
    while not failed:  # until a task finds the worker on loan
        future = q.submit(len, "unlucky")
        assert isinstance(future.exception(PATIENCE), callq.WorkerCrashed) or future.result() == 7


@pytest.mark.parametrize("backend", ["subprocess", "zmq"])
def test_a_frozen_app_is_refused_at_once(monkeypatch, backend):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(callq.Unsupported, match="frozen app"):
        callq.TaskQueue(1, backend=backend)
    with pytest.raises(callq.Unsupported, match="frozen app"):
        Child([sys.executable, "-c", ""])


@pytest.mark.slow
@pytest.mark.parametrize(
    "patch", ["gevent.monkey.patch_all", "eventlet.monkey_patch"], ids=["gevent", "eventlet"]
)
# The first is missing from conda's builds of Python, and both on macOS before Python 3.13.
@pytest.mark.parametrize("missing", ["", "pidfd_open waitid"])
def test_it_works_among_green_threads(tmp_path, patch, missing):
    source = f"""
        import {patch.rpartition(".")[0]}
        {patch}()
        import os, time, callq
        [delattr(os, name) for name in {missing!r}.split() if hasattr(os, name)]
        def crash():
            if not os.fork():  # it keeps the socket open
                time.sleep(600)
            os._exit(3)
        for preload in ([], ["json"]):
            with callq.TaskQueue(2, backend="subprocess", preload=preload) as q:
                assert list(q.map(abs, range(-99, 0))) == list(range(99, 0, -1))
                assert q.submit(lambda x: x, bytes(9 << 20)).result() == bytes(9 << 20)
                assert q.submit(crash).exception().exitcode == 3
                slow = q.options(timeout=0.05).submit(time.sleep, 600)
                assert type(slow.exception()) is callq.TaskTimeout
                q.submit(print, "hello").result()
        try:
            callq.TaskQueue(1, mp_context="fork")
        except callq.Unsupported as error:
            print(error)
    """
    printed = run_script(tmp_path, source).stdout
    assert printed.count("hello") == 2 and "a worker needs real threads" in printed
