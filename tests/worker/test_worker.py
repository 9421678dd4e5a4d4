"""Tasks that bring their own log handlers, or lean on the worker's event loop."""

import asyncio
import os
import textwrap

from support import run_script

import callq


def test_each_record_is_shown_once_whoever_adds_handlers(tmp_path):
    library = """
        import logging
        log = logging.getLogger("library")
        log.addHandler(logging.StreamHandler())
        log.addHandler(logging.FileHandler("library.log"))
        log.propagate = False
        def work():
            log.warning("from both sides")
    """
    (tmp_path / "library.py").write_text(textwrap.dedent(library))
    finished = run_script(
        tmp_path,
        """
        import callq, library, logging, sys
        def quiet():
            logging.getLogger("quiet").addHandler(logging.NullHandler())
            logging.getLogger("quiet").warning("for nobody")
        def configure():
            logging.basicConfig(level="INFO", format="worker: %(message)s", force=True)
            logging.info("before the caller has settings")
        def apart():
            log = logging.getLogger("apart")
            log.addHandler(logging.FileHandler("apart.log"))
            log.propagate = False
            log.warning("for the file alone")
        with callq.TaskQueue(1) as q:
            q.submit(library.work).result()
            q.submit(quiet).result()
            q.submit(configure).result()
            logging.basicConfig(format="caller %(worker)s: %(message)s", stream=sys.stdout)
            q.submit(logging.warning, "after").result()
            q.submit(apart).result()
        """,
    )
    assert finished.stdout == "caller 0: after\n"
    assert finished.stderr.splitlines() == [
        "from both sides",
        "[callq worker 0] worker: before the caller has settings",
    ]
    assert (tmp_path / "library.log").read_text() == "from both sides\n"
    assert (tmp_path / "apart.log").read_text() == "for the file alone\n"


def test_an_interrupt_reaches_the_busy_children_of_an_async_task(make, gate):
    async def spin():
        gate.mark("task")
        while True:
            pass

    async def parent():
        await asyncio.gather(spin(), spin())

    q = make(grace=30)
    pid, future = q.submit(os.getpid).result(), q.submit(parent)
    gate.wait_for()
    future.interrupt()
    assert isinstance(future.exception(), callq.TaskInterrupted)
    assert q.submit(os.getpid).result() == pid


def test_a_task_that_closes_the_event_loop_harms_no_other(make):
    q = make()
    q.submit(asyncio.sleep, 0).result()
    q.submit(lambda: asyncio.get_event_loop().close()).result()
    assert q.submit(asyncio.sleep, 0, "awake").result() == "awake"


def test_each_task_starts_from_the_context_that_the_setups_left(tmp_path, backend):
    library = """
        import contextvars
        visitor, imported = contextvars.ContextVar("visitor"), contextvars.ContextVar("imported")
        imported.set("at import")
        def swap(name):
            seen = visitor.get("nobody")
            visitor.set(name)
            return seen, imported.get()
        async def swap_later(name):
            return swap(name)
        def stream(name):
            yield from (swap(name), swap(name))
        async def stream_later(name):
            yield swap(name)
            yield swap(name)
    """
    (tmp_path / "library.py").write_text(textwrap.dedent(library))
    source = f"""
        import callq
        from library import *
        with callq.TaskQueue(1, backend={backend!r}) as q:
            for setup, base in [(None, "nobody"), (swap, "plain"), (swap_later, "async")]:
                if setup:
                    q.setup(setup, base)
                clean = base, "at import"
                for fn in (swap, swap_later):
                    assert [q.submit(fn, name).result() for name in "ab"] == [clean] * 2
                    assert list(q.map(fn, "abc", chunksize=3)) == [clean] * 3
                for fn in (stream, stream_later) * 2:
                    assert list(q.stream(fn, "own")) == [clean, ("own", "at import")]
    """
    run_script(tmp_path, source)


def test_a_worker_starts_without_the_pools_messages(make):
    loaded = make().submit(eval, "list(__import__('sys').modules)", {}).result(60)
    assert "callq.worker.loop" in loaded
    assert not {"callq.wire.notices", "callq.wire.requests"} & set(loaded)
