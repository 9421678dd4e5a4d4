"""A supervisor forks its workers from a template, for the queue's modules and for its own."""

import importlib
import os
import signal
import sys

import pytest
from remote.rig import LIVENESS, PATIENCE

import callq


def origin(name):
    """Whether the module was imported by the worker's parent, and its version."""
    return lambda: (os.getppid() == sys.modules[name].IMPORTER, sys.modules[name].VERSION)


def write(file, version, more=""):
    file.write_text(f"import os\nIMPORTER, VERSION = os.getpid(), {version!r}\n{more}")


def test_both_kinds_are_preloaded_and_renewed(listen, worker, tmp_path, monkeypatch):
    (callers := tmp_path / "caller").mkdir()
    write(callers / "sent_along.py", "shipped")
    write(tmp_path / "on_site.py", "old")
    monkeypatch.syspath_prepend(callers)
    monkeypatch.setitem(sys.modules, "sent_along", importlib.import_module("sent_along"))
    q = listen(2, liveness=LIVENESS, ship=["sent_along"], preload=["sent_along"])
    worker("--workers", "2", "--preload", "json,on_site")
    assert q.submit(origin("sent_along")).result(PATIENCE) == (True, "shipped")
    write(tmp_path / "on_site.py", "newer")
    q.restart()
    q.ready().result(PATIENCE)
    assert [f.result() for f in q.broadcast(origin("on_site"))] == [(True, "newer")] * 2
    with pytest.raises(callq.WorkerCrashed, match="was frozen"):
        q.submit(lambda: os.kill(os.getpid(), signal.SIGSTOP)).result(PATIENCE)


def test_workers_import_the_supervisors_modules_where_they_cannot_be_forked(
    listen, worker, tmp_path
):
    write(tmp_path / "on_site.py", 1, "PIPE = os.pipe()")
    q = listen()
    worker("--preload", "on_site")
    assert q.submit(origin("on_site")).result(PATIENCE) == (False, 1)


def test_a_mistyped_module_is_named(listen, worker):
    q = listen()
    worker("--preload", "no_such_module")
    with pytest.raises(callq.WorkerStartError, match="no_such_module"):
        q.submit(int).result(PATIENCE)
