"""What workers report waits for a slow caller, and costs in proportion to its amount."""

import logging
import os
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest
from support import run_script, wait_until

import callq

PIECE = 100_000


class Blocked(logging.Handler):
    """Stands for stdout, a log handler and `showwarning`, all behind a full pipe."""

    def __init__(self):
        super().__init__()
        self.opened, self.size = threading.Event(), 0

    def write(self, text, *_):
        self.opened.wait(100)
        self.size += str(text).count("x")

    def emit(self, record):
        self.write(record.getMessage())


def chatter(how, counter, pieces):
    try:
        for n in range(1, pieces + 1):
            text = f"{n} " + "x" * PIECE
            if how == "print":
                print(text)
            elif how == "log":
                logging.getLogger("chatter").warning(text)
            else:
                warnings.warn(text, stacklevel=1)
            with open(counter, "a") as file:
                file.write(".")
    finally:
        print("tidied up")


@pytest.fixture
def blocked(monkeypatch):
    blocked = Blocked()
    monkeypatch.setattr(logging.getLogger("chatter"), "handlers", [blocked])
    monkeypatch.setattr(logging.getLogger("chatter"), "propagate", False)
    yield blocked
    blocked.opened.set()


@pytest.mark.parametrize("how", ["print", "log", "warn"])
def test_a_task_waits_for_a_blocked_caller_and_can_still_be_stopped(
    make, backend, blocked, monkeypatch, tmp_path, how
):
    monkeypatch.setattr(sys, "stdout", blocked)
    monkeypatch.setattr(warnings, "showwarning", blocked.write)
    warnings.simplefilter("always")
    q, counter = make(backend=backend, grace=60), Path(tmp_path, "pieces")
    pid = q.submit(os.getpid).result()
    error = q.options(timeout=2).submit(chatter, how, counter, 10**6).exception(30)
    assert isinstance(error, callq.TaskTimeout)
    assert counter.stat().st_size * PIECE < 30_000_000
    rest = q.submit(chatter, how, counter, 100)
    blocked.opened.set()
    rest.result(60)
    assert blocked.size >= counter.stat().st_size * PIECE  # nothing was dropped
    assert q.status().workers[0].pid == pid


def test_a_task_that_has_used_up_its_leeway_can_still_tidy_up(make, blocked, monkeypatch):
    def task():
        try:
            time.sleep(600)
        finally:
            for _ in range(30):  # half as much again as a stopped task is first allowed
                print("x" * 50_000)

    monkeypatch.setattr(sys, "stdout", blocked)
    q = make(2, grace=60)
    q.options(worker=0).submit(lambda: [print("x" * 50_000) for _ in range(200)])
    future = q.options(worker=1, timeout=1).submit(task)
    assert isinstance(future.exception(30), callq.TaskTimeout)


@pytest.mark.slow
def test_many_short_tasks_wait_for_a_blocked_caller_too(make, blocked, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdout", blocked)
    q, text = make(2), "x" * 20_000
    futures = [q.options(worker=0).submit(print, text) for _ in range(3000)]
    wait_until(lambda: q.status().pending < 2900)
    assert q.options(worker=1).submit(time.sleep, 1).result(30) is None
    assert q.status().pending > 2000
    blocked.opened.set()
    futures[-1].result(60)
    wait_until(lambda: blocked.size == 3000 * len(text))


def test_each_distinct_warning_is_kept_on_the_future(make):
    def rows():
        for n in range(3000):
            warnings.warn(f"row {n}", stacklevel=1)

    warnings.simplefilter("ignore")
    future = make().submit(rows)
    future.result()
    assert [str(warning) for warning in future.warnings] == [f"row {n}" for n in range(3000)]


@pytest.mark.parametrize("workers", [0, 1])
def test_catch_warnings_holds_where_filters_belong_to_the_context(tmp_path, workers):
    source = f"""
        import callq, warnings
        with callq.TaskQueue({workers}) as q:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                assert type(q.submit(warnings.warn, "old").exception()) is UserWarning
            with warnings.catch_warnings(record=True) as seen:
                warnings.simplefilter("always")
                q.submit(warnings.warn, "seen").result()
            assert [str(each.message) for each in seen] == ["seen"]
    """
    # From 3.14; free-threaded builds have it by default.
    run_script(tmp_path, source, env={"PYTHON_CONTEXT_AWARE_WARNINGS": "1"})
