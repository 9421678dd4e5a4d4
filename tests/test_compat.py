"""Each private name that callq relies on still does what `_compat.py` says."""

import abc
import asyncio
import concurrent.futures
import logging
import pickle
import signal
import socket
import sys
import threading
import warnings

import cloudpickle
import pytest
from support import run_script

from callq import _compat


def test_a_futures_states_are_the_standard_ones():
    future = concurrent.futures.Future()
    states = [future._state]
    future.set_running_or_notify_cancel()
    states.append(future._state)
    future.set_result(None)
    (cancelled := concurrent.futures.Future()).cancel()
    cancelled.set_running_or_notify_cancel()
    states += [future._state, cancelled._state]
    assert states == [_compat.PENDING, _compat.RUNNING, _compat.FINISHED, _compat.CANCELLED]


def test_exit_hooks_and_flags(tmp_path):
    source = """
        import atexit
        from callq import _compat
        _compat.before_threads_are_joined(lambda: print(_compat.interpreter_flags()))
        atexit.register(print, "atexit")
    """
    shown = run_script(tmp_path, source, env={"PYTHONOPTIMIZE": "1"}).stdout.splitlines()
    assert "'-O'" in shown[0] and shown[1] == "atexit"


def test_a_lock_is_free_after_a_reset():
    lock = threading.RLock()
    holder = threading.Thread(target=lock.acquire)
    holder.start()
    holder.join()
    _compat.reset_after_fork(lock)
    assert lock.acquire(False)


def test_a_change_of_level_empties_the_cache():
    _compat.emptied_when_levels_change()[mark := object()] = True
    logging.getLogger("compat.levels").setLevel(logging.INFO)
    assert mark not in _compat.emptied_when_levels_change()


def test_an_import_shows_on_the_stack(tmp_path, monkeypatch):
    (tmp_path / "compat_probe.py").write_text("import sys; frame = sys._getframe(1)")
    monkeypatch.syspath_prepend(tmp_path)
    assert _compat.is_import(__import__("compat_probe").frame)
    assert not _compat.is_import(sys._getframe())


def test_a_raise_statement_is_told_from_a_signal():
    with pytest.raises(KeyboardInterrupt) as raised:
        raise KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt) as signalled:
        signal.raise_signal(signal.SIGINT)
    assert _compat.came_from_raise_statement(raised.value)
    assert not _compat.came_from_raise_statement(signalled.value)


def test_asyncio_is_recognised_and_its_loop_can_be_stepped_out_of():
    class Asked(concurrent.futures.Future):
        def exception(self, timeout=None):
            askers.append(_compat.called_by_asyncio())

    async def main():
        (future := Asked()).set_result(1)
        future.exception()
        await asyncio.wrap_future(future)
        task = asyncio.current_task()
        with _compat.outside_any_loop():
            inner = asyncio.new_event_loop()
            assert inner.run_until_complete(asyncio.sleep(0, "inner")) == "inner"
            inner.close()
        assert asyncio.current_task() is task

    askers = []
    asyncio.run(main())
    assert askers == [False, True]


def test_virtual_subclasses_are_listed():
    base = abc.ABCMeta("Base", (), {})
    base.register(dict)
    assert _compat.virtual_subclasses(base) == (dict,)


def test_a_redis_connection_shows_its_socket():
    redis = pytest.importorskip("redis")
    with socket.create_server(("127.0.0.1", 0)) as server:
        host, port = server.getsockname()
        # With no greeting to send, it needs no answer.
        connection = redis.Connection(host=host, port=port, redis_connect_func=lambda _: None)
        assert _compat.redis_socket(connection) is None
        connection.connect()
        assert _compat.redis_socket(connection).getpeername() == (host, port)
        connection.disconnect()
        assert _compat.redis_socket(connection) is None


def test_classes_keep_cloudpickles_names():
    local, other = type("Local", (), {}), type("Other", (), {})
    name = _compat.tracking_name(local)
    assert name.encode() in cloudpickle.dumps(local)
    assert _compat.tracked_class(name) is _compat.track_class(name, other) is local
    assert pickle.loads(cloudpickle.dumps(local)) is local


def test_trackers_that_are_disowned_go_on_serving(tmp_path):
    source = """
        import callq, multiprocessing.resource_tracker as tracker
        with callq.TaskQueue(1, backend="loky") as q:
            q.ready().result()
            assert tracker._resource_tracker._pid
            callq._compat.disown_trackers()
            q.restart()
            q.ready().result()
            assert tracker._resource_tracker._pid is None and q.submit(abs, -1).result() == 1
    """
    run_script(tmp_path, source)


def test_warnings_are_ignored_for_a_while_in_whichever_order_threads_leave():
    if getattr(sys.flags, "context_aware_warnings", False):
        pytest.skip("each thread has its own filters")
    with warnings.catch_warnings(action="error"):
        before = list(warnings.filters)
        first, second = _compat.ignoring_warnings(), _compat.ignoring_warnings()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        warnings.warn("ignored", stacklevel=1)
        second.__exit__(None, None, None)
        assert warnings.filters == before
