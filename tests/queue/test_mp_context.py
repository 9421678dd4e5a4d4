"""`mp_context`: workers that import the script, and workers that are copies of the caller."""

import multiprocessing
import sys
import textwrap

import pytest
from support import is_gone, run_script, wait_until

import callq

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

WAYS = [
    ("fork", "subprocess"),
    ("fork", "zmq"),
    ("spawn", "subprocess"),
    ("forkserver", "zmq"),
    ("spawn", "loky"),
]
everywhere = pytest.mark.parametrize(("method", "backend"), WAYS)
both = pytest.mark.parametrize("method", ["fork", "spawn"])
# From Python 3.12, forking warns if there are other threads, as there are under pytest.
in_this_process = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")

HEAD = """
import concurrent.futures, functools, multiprocessing, os, sys
import callq

CONTEXT = multiprocessing.get_context(os.environ["METHOD"])

def run(q, *fns):
    return [q.submit(fn).result(60) for fn in fns]
"""


@pytest.fixture
def script(tmp_path):
    """Runs a script from its top level and its guarded block, and returns the process."""

    def script(method, top, guarded, backend="subprocess"):
        block = textwrap.indent(textwrap.dedent(guarded), "    ")
        source = f"{HEAD}{textwrap.dedent(top)}\nif __name__ == '__main__':{block}"
        return run_script(tmp_path, source, env={"METHOD": method, "CALLQ_BACKEND": backend})

    return script


@everywhere
def test_tasks_give_what_the_standard_pool_gives(script, method, backend):
    top = """
        import argparse, builtins, contextvars, csv, dataclasses, enum, mimetypes, sqlite3

        mimetypes.add_type("text/x-thing", ".thing")
        csv.register_dialect("bars", delimiter="|")
        builtins.shout = str.upper
        LEVEL = contextvars.ContextVar("level", default=3)
        DB = sqlite3.connect(":memory:")
        options = argparse.Namespace(scale=4, out=open(os.devnull, "w"))
        UNSET = object()

        class Colour(enum.Enum):
            RED = 1

        @dataclasses.dataclass
        class Point:
            x: int
            store = DB

            class Inner(Exception): ...

        class Tally:
            count = 0
            def __call__(self, cursor, row):
                self.count += 1
                return row

        DB.row_factory = tally = Tally()

        def step_one(value=UNSET): return value is UNSET
        def registered(): return mimetypes.guess_type("a.thing")[0], shout("a")
        def dialect(): return next(csv.reader(["a|b"], "bars"))
        def names(): return [name for name in globals() if name.startswith("step_")]
        def by_name(): return UNSET is not None and globals()["step_" + "one"]()
        def unpicklable(): return LEVEL.get(), options.scale
        def held(): return DB.execute("select 2").fetchone(), tally.count
        def attribute(): return Point.store is DB, Point(1), Colour.RED
        def unsent(): return getattr(sys.modules[__name__], "Po" + "int").Inner
    """
    guarded = """
        q = callq.TaskQueue(1, CONTEXT)
        standard = concurrent.futures.ProcessPoolExecutor(1, CONTEXT)
        for fn in registered, dialect, names, by_name, unpicklable, held, unsent, attribute:
            assert run(q, fn) == run(standard, fn), (fn, run(q, fn))
        assert q.submit(lambda p: type(p) is globals()["Po" + "int"], Point(1)).result()
        assert run(q, lambda: UNSET) == [UNSET]
    """
    script(method, top, guarded, backend)


@both
def test_the_callers_changes_still_follow(script, method):
    top = """
        RATE, SIZES, MODEL, CALLS = 1, {"small": 1}, None, []

        class Options:
            debug = False
            def name(self): return "old"

        def load():
            global MODEL
            MODEL = "loaded"
            CALLS.append("load")

        def look(): return RATE, SIZES, Options.debug, MODEL, CALLS
        def fail(): raise Flaky if callq.current().attempt == 1 else KeyError
        class Flaky(Exception): ...
    """
    guarded = """
        RATE = 2
        with callq.TaskQueue(1, CONTEXT, load) as q:
            SIZES["large"] = 9
            assert run(q, look) == [(2, SIZES, False, "loaded", ["load"])]
            RATE, SIZES["small"], Options.debug = 3, 0, True
            assert run(q, look) == [(3, SIZES, True, "loaded", ["load"])]

            class Options: ...
            assert run(q, lambda: hasattr(Options, "name")) == [False]
            retried = q.options(retries=callq.Retry(1, on=Flaky, backoff=0)).submit(fail)
            assert type(retried.exception()) is KeyError

            RATE, LATE = open(os.devnull, "w"), open(os.devnull, "w")
            for name, fn in ("RATE", look), ("LATE", lambda: LATE):
                error = q.submit(fn).exception()
                assert isinstance(error, callq.SerializationError) and name in str(error), error
    """
    script(method, top, guarded)


@both
def test_settings_that_a_worker_started_with_are_not_its_own(script, tmp_path, method):
    (tmp_path / "config.py").write_text("RATE = 1\ndef rate(): return RATE")
    top = """
        import config, numpy as np
        config.RATE = 2
        np.seterr(divide="raise")

        def look(): return config.rate(), np.geterr()["divide"]
    """
    guarded = """
        with callq.TaskQueue(1, CONTEXT) as q:
            assert run(q, look) == [(2, "raise")]
            config.RATE = 3
            np.seterr(divide="warn")
            assert run(q, look) == [(3, "warn")]
            config.RATE = 1
            assert run(q, look) == [(1, "warn")]
    """
    script(method, top, guarded)


@pytest.mark.slow
@everywhere
def test_locks_values_queues_and_pipes_work_in_initargs(script, method, backend):
    top = """
        def start(*given):
            global LOCK, TOTAL, CELLS, NEWS, PIPE
            LOCK, TOTAL, CELLS, NEWS, PIPE = given

        def add(n):
            with LOCK:
                TOTAL.value += n
                PIPE.send(n)
            CELLS[n] = n
            NEWS.put(n)
    """
    guarded = """
        ours, theirs = CONTEXT.Pipe()
        total, cells, news = CONTEXT.Value("i"), CONTEXT.RawArray("d", 6), CONTEXT.Queue()
        given = CONTEXT.Lock(), total, cells, news, theirs
        with callq.TaskQueue(2, CONTEXT, start, given, max_tasks_per_child=2) as q:
            theirs.close()
            list(q.map(add, range(6)))
        assert total.value == 15 and list(cells) == list(range(6))
        assert sorted(news.get(timeout=30) for _ in range(6)) == list(range(6))
        assert sorted(ours.recv() for _ in range(6)) == list(range(6))
        try:
            ours.recv()
        except EOFError:
            print("closed")
    """
    assert script(method, top, guarded, backend).stdout == "closed\n"


@both
def test_arrays_in_shared_memory_stay_shared(script, method):
    top = """
        import numpy as np
        grid = np.memmap("grid", "u1", "r+" if os.path.exists("grid") else "w+", shape=4)
        cells = np.frombuffer(CONTEXT.RawArray("d", 4))[1:]

        def fill(n):
            grid[n] = cells[n] = n + 1
    """
    guarded = """
        with callq.TaskQueue(2, CONTEXT) as q:
            for n in range(3):
                q.submit(fill, n).result()
        assert grid.tolist() == [1, 2, 3, 0]
        assert cells.tolist() == ([1, 2, 3] if os.environ["METHOD"] == "fork" else [0, 0, 0])
    """
    script(method, top, guarded)


@pytest.mark.slow
@both
def test_workers_draw_their_own_numbers_and_seeds_give_the_usual_ones(script, tmp_path, method):
    (tmp_path / "dice.py").write_text("import random\nRNG = random.Random(5)")
    top = """
        import random, dice, numpy as np
        np.random.seed(1)
        random.seed(1)
        rng = np.random.default_rng(1)

        def draw(): return random.random(), np.random.rand(), rng.random(), dice.RNG.random()
        def hidden(): return (globals()["r" + "ng"].random(),)
    """
    guarded = """
        with callq.TaskQueue(2, CONTEXT) as q:
            q.ready().result()
            numbers = [x for fn in (hidden, draw) for f in q.broadcast(fn) for x in f.result()]
        assert len(set(numbers)) == 10, numbers
        seeded = [callq.TaskQueue(2, context, seed=3) for context in (CONTEXT, None)]
        assert run(seeded[0], draw, draw) == run(seeded[1], draw, draw)
    """
    script(method, top, guarded)


@both
def test_output_records_variables_and_exits_are_as_on_any_queue(script, method):
    top = """
        import atexit, logging, tempfile, time
        logging.basicConfig(format="%(processName)s %(name)s %(message)s", stream=sys.stdout)

        def work():
            print("from", os.environ["PLACE"])  # first, since only that order is promised
            logging.getLogger("app").warning("record")
            atexit.register(lambda: open("left", "w").close())

        def where(): return os.path.isdir(FOLDER.name)
    """
    guarded = """
        print("before")
        atexit.register(print, "at exit")
        FOLDER = tempfile.TemporaryDirectory()
        name = FOLDER.name
        with callq.TaskQueue(2, CONTEXT, env=lambda n: {"PLACE": f"gpu{n}"}) as q:
            q.options(worker=1).submit(work).result()
            assert run(q, where) == [True]
            pid = q.options(worker=0).submit(os.getpid).result()
            stopped = q.options(worker=0, timeout=0.05).submit(time.sleep, 60)
            assert isinstance(stopped.exception(), callq.TaskTimeout)
            assert q.options(worker=0).submit(os.getpid).result() == pid
            assert "script.py" not in q.stack(0).result()
        assert os.path.isdir(name) and os.path.exists("left")
    """
    finished = script(method, top, guarded)
    shown = ["before", "[callq worker 1] from gpu1", "CallqProcess-2 app record", "at exit"]
    assert (finished.stdout.splitlines(), finished.stderr) == (shown, "")


@pytest.mark.slow
@both
def test_classes_that_a_library_builds_are_the_workers_own(script, method):
    pytest.importorskip("sqlalchemy")
    top = """
        import pydantic, sqlalchemy as sa, sqlalchemy.orm as orm

        class Base(orm.DeclarativeBase): ...

        class Row(Base):
            __tablename__ = "rows"
            id: orm.Mapped[int] = orm.mapped_column(primary_key=True)

        class Form(pydantic.BaseModel):
            age: int
            def scaled(self): return self.age * RATE

        RATE, engine = 1, sa.create_engine("sqlite://")
        Base.metadata.create_all(engine)

        def store(form):
            with orm.Session(engine) as session:
                session.add(Row(id=form.scaled()))
                return session.scalars(sa.select(Row.id)).all(), Form(age="5")
    """
    guarded = """
        with callq.TaskQueue(1, CONTEXT) as q:
            RATE = 3
            assert q.submit(store, Form(age=2)).result() == ([6], Form(age=5))
    """
    script(method, top, guarded)


@both
def test_preload_and_a_queue_inside_a_task(script, tmp_path, method):
    (tmp_path / "heavy.py").write_text("import os\nIMPORTER = os.getpid()")
    top = """
        PID = [os.getpid(), open(os.devnull, "w")]

        def importers(): return sys.modules["heavy"].IMPORTER, PID[0] == os.getpid()
        def inner(): return print("inner") or os.environ["LATE"]

        def outer():
            with callq.TaskQueue(1, "fork") as q:
                os.environ["LATE"] = "follows"
                return run(q, inner)
    """
    guarded = """
        with callq.TaskQueue(2, CONTEXT, preload=["heavy"]) as q:
            q.ready().result()
            ((importer, imports_script),) = {f.result() for f in q.broadcast(importers)}
            assert importer != os.getpid() and imports_script == (os.environ["METHOD"] == "spawn")
            assert q.options(worker=1).submit(outer).result() == ["follows"]
    """
    assert script(method, top, guarded).stdout == "[callq worker 1] [callq worker 0] inner\n"


def test_an_unguarded_script_is_told_what_it_lacks(tmp_path):
    source = """
        import callq
        with callq.TaskQueue(1, "spawn") as q:
            q.submit(abs, -1).result()
    """
    last = run_script(tmp_path, source, check=False).stderr.splitlines()[-1]
    assert "WorkerStartError" in last and 'if __name__ == "__main__":' in last


def test_a_script_that_was_started_as_a_module_is_imported_as_one(tmp_path):
    (package := tmp_path / "tools").mkdir()
    (package / "words.py").write_text("WORD = 'found'")
    (package / "main.py").write_text(
        "import builtins, callq\nfrom . import words\nbuiltins.word = words.WORD\n"
        "if __name__ == '__main__':\n"
        "    print(callq.TaskQueue(1, 'spawn').submit(lambda: word).result())"
    )
    source = "import runpy; runpy.run_module('tools.main', run_name='__main__', alter_sys=True)"
    assert run_script(tmp_path, source).stdout == "found\n"


@pytest.mark.parametrize("backend", ["subprocess", "zmq"])
def test_every_fork_is_of_the_caller_as_the_queue_was_made(script, backend):
    top = """
        import builtins, psutil, signal
        def look(): return os.getppid(), builtins.moment
    """
    guarded = """
        builtins.moment, before = "then", psutil.Process().num_fds()
        with callq.TaskQueue(1, CONTEXT, idle_timeout=60) as q:
            builtins.moment = "later"
            [first] = run(q, look)
            assert first[0] != os.getpid() and first[1] == "then"
            assert q.submit(os._exit, 3).exception().exitcode == 3
            q.restart(), q.resize(2), q.ready().result()
            assert [f.result() for f in q.broadcast(look)] == [first, first]
        assert not psutil.Process().children(recursive=True)
        del q
        assert psutil.Process().num_fds() <= before + 2  # a waker closes when it is collected

        with callq.TaskQueue(1, CONTEXT, idle_timeout=60) as q:
            (template,) = [x for x in psutil.Process().children() if x.name() != "sh"]
            template.kill()
            assert "copy of the caller" in str(q.ready().exception())
    """
    script("fork", top, guarded, backend)


def test_the_template_and_its_forks_end_with_a_caller_that_is_killed(tmp_path):
    source = """
        import os, psutil, callq
        q = callq.TaskQueue(2, "fork")
        q.ready().result()
        print(*[child.pid for child in psutil.Process().children(recursive=True)], flush=True)
        os.kill(os.getpid(), 9)
    """
    pids = [*map(int, run_script(tmp_path, source, check=False).stdout.split())]
    assert len(pids) == 3
    wait_until(lambda: all(map(is_gone, pids)))


def test_a_fork_has_the_callers_mocks(script, tmp_path):
    (tmp_path / "shop.py").write_text(
        "import subprocess\ndef charge(): return 'real'\ndef work(): return charge()\n"
        "def shell(): return subprocess.getoutput('echo real')\n"
        "def closure(): return lambda: charge()"
    )
    top = """
        from unittest import mock
        import shop
        def fetch(): return "real"
    """
    guarded = """
        for target, fn in [
            ("shop.charge", shop.work),
            ("shop.charge", shop.closure()),
            ("subprocess.getoutput", shop.shell),
            ("__main__.fetch", lambda: fetch()),
        ]:
            for autospec in None, True:
                with mock.patch(target, autospec=autospec, return_value="fake"):
                    with callq.TaskQueue(1, CONTEXT) as q:
                        assert run(q, fn) == ["fake"], (target, autospec)
    """
    script("fork", top, guarded)


def test_a_fork_takes_tqdms_lock(script):
    guarded = """
        from tqdm.contrib.concurrent import process_map

        forking = functools.partial(callq.TaskQueue, mp_context=CONTEXT)
        concurrent.futures.ProcessPoolExecutor = forking
        assert process_map(abs, [-1, -2], max_workers=1, disable=True) == [1, 2]
    """
    script("fork", "", guarded)


def test_a_fork_sees_modules_that_were_unfinished_or_are_reloaded(script, tmp_path):
    (tmp_path / "app.py").write_text(
        "import callq\nq = callq.TaskQueue(1, 'fork')\ndef work(): return 'defined later'"
    )
    (tmp_path / "rules.py").write_text("def version(): return 1")
    guarded = """
        import importlib, pathlib, time, rules, app

        *found, pid = run(app.q, app.work, rules.version, os.getpid)
        assert found == ["defined later", 1]
        app.q.options(timeout=0.05).submit(time.sleep, 60).exception()
        assert run(app.q, os.getpid) == [pid]
        pathlib.Path("rules.py").write_text("def version(): return 'second'")
        importlib.reload(rules)
        assert run(app.q, rules.version) == ["second"]
    """
    script("fork", "", guarded)


def test_a_queue_forks_from_a_thread_or_a_running_loop(script):
    top = """
        import asyncio, signal, time

        async def double(n):
            await asyncio.sleep(0)
            return 2 * n

        async def main():
            heard = []
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, heard.append, 1)
            with callq.TaskQueue(1, CONTEXT) as first:
                with await asyncio.to_thread(callq.TaskQueue, 1, CONTEXT) as second:
                    for q in first, second:
                        pid = await q.submit(os.getpid)
                        await asyncio.gather(
                            q.options(timeout=0.05).submit(time.sleep, 60), return_exceptions=True
                        )
                        assert await q.submit(double, 2) == 4 and await q.submit(os.getpid) == pid
            assert not heard
    """
    script("fork", top, "\nasyncio.run(main())")


@in_this_process
def test_a_fork_forgets_the_error_that_the_caller_was_handling(make):
    try:
        raise KeyError("the caller's")
    except KeyError:
        q = make(mp_context="fork")
    assert q.submit(int, "x").exception().__context__ is None


STATE = {"made": "by this module"}


@in_this_process
def test_a_fork_has_the_globals_of_a_test_module(make, monkeypatch):
    monkeypatch.setitem(STATE, "lock", multiprocessing.get_context("fork").Lock())
    assert make(mp_context=" Fork ").submit(lambda: sorted(STATE)).result() == ["lock", "made"]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"mp_context": "fork", "backend": "loky"}, "cannot fork"),
        ({"mp_context": "spawn", "backend": "thread"}, "starts no processes"),
        ({"mp_context": "fork", "workers": 0}, "starts no processes"),
        ({"mp_context": "spawn", "name": "shared"}, "named queue"),
    ],
)
def test_a_queue_that_cannot_says_so(make, options, why):
    with pytest.raises(callq.Unsupported, match=why):
        make(**options)


def test_a_remote_backend_says_so(make):
    from callq_backends.zmq import ZmqBackend

    with pytest.raises(callq.Unsupported, match="on this machine"):
        make(mp_context="spawn", backend=ZmqBackend("tcp://127.0.0.1:0"))
