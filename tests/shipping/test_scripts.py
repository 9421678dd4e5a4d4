"""A script's functions, classes and globals behave as a module's do."""

import subprocess
import sys
import textwrap

import pytest
from support import run_script


@pytest.fixture(params=["subprocess", "inline"])
def script(request, tmp_path):
    """Runs source with no main guard, and with a one-worker queue behind `run`."""

    def script(source):
        start = "import callq\nq = callq.TaskQueue(1)\nrun = lambda *a: q.submit(*a).result()\n"
        source = start + textwrap.dedent(source)
        assert not run_script(tmp_path, source, env={"CALLQ_BACKEND": request.param}).stderr

    return script


def test_what_a_worker_assigns_is_its_own(script):
    script("""
        MODEL, RESETS, LIMIT = None, 0, 1
        def load(name):
            global MODEL
            MODEL = name
        def reset():
            global RESETS
            RESETS = 0
        def maybe_set(really):
            global LIMIT
            if really:
                LIMIT = 99
        q.setup(load, "loaded")
        run(reset), run(maybe_set, False)
        MODEL, RESETS, LIMIT = "caller's", 5, 2
        assert run(lambda: (MODEL, RESETS, LIMIT)) == ("loaded", 0, 2)
        q.restart()
        assert run(lambda: MODEL) == "loaded"
    """)


def test_caches_stay_filled_until_the_caller_changes_them(script):
    script("""
        import functools
        CACHE, LOADS = {}, []
        @functools.lru_cache
        def loader(name):
            LOADS.append(name)
            return name
        def remember(key, seen=[]):
            CACHE[key] = loader("model")
            seen.append(key)
            return sorted(CACHE), len(LOADS), len(seen)
        run(remember, "a")
        assert run(remember, "b") == (["a", "b"], 1, 2)
        CACHE = {}
        assert run(remember, "c") == (["c"], 1, 3)
        CACHE["z"] = 1
        assert run(remember, "d") == (["d", "z"], 1, 4)
    """)


def test_nothing_stale_is_served(script):
    script("""
        import numpy
        K, ARRAY, NESTED = 1, numpy.zeros(100_000), ([0],)
        def helper(extra=0):
            return K + extra
        def task():
            return helper() + ARRAY[-1] + NESTED[0][0]
        assert run(task) == 1
        K = 2
        assert run(task) == 2
        ARRAY[-1] = 10
        assert run(task) == 12
        NESTED[0][0] = 100
        assert run(task) == 112
        helper.__defaults__ = (1000,)
        assert run(task) == 1112
        def helper():
            return -K
        assert run(task) == 108
        del K
        assert isinstance(q.submit(task).exception(), NameError)

        def closures():
            for n in (1, 1.0, True, "a", [1]):
                yield q.submit(lambda: n)
            n.append(2)
            yield q.submit(lambda: n)
        assert repr([f.result() for f in closures()]) == "[1, 1.0, True, 'a', [1], [1, 2]]"
        futures = []
        for i in range(50):
            futures.append(q.submit(lambda: i))
        assert [f.result() for f in futures] == list(range(50))
    """)


def test_a_pickle_that_varies_is_not_a_change(script):
    script("""
        import os
        class Noisy:
            def __init__(self):
                self.hits, self.name = 0, "first"
            def __getstate__(self):
                return {**vars(self), "stamp": os.urandom(4)}
        NOISY, WORDS = Noisy(), ["word " * 2] * 2
        def hit():
            NOISY.hits += 1
            WORDS.append("more")
            return NOISY.hits, NOISY.name, len(WORDS)
        run(hit)
        WORDS[1] = "".join(["word ", "word "])
        assert run(hit) == (2, "first", 4)
        NOISY.name = "second"
        assert run(hit) == (1, "second", 5)
    """)


def test_classes_come_home_unaltered(script):
    script("""
        import abc, collections, dataclasses, enum, typing
        SCALE = 2
        class Shape(abc.ABC):
            @abc.abstractmethod
            def area(self): ...
        @dataclasses.dataclass(frozen=True)
        class Square(Shape):
            side: int
            made = 0
            cache = {}
            def area(self):
                return self.side * SCALE
        class Colour(enum.Enum):
            RED = 1
        Pair = collections.namedtuple("Pair", "a b")
        class Box(typing.Generic[typing.TypeVar("T")]):
            __slots__ = ("item",)
        class Oops(Exception): ...
        def build(colour, box):
            Square.made += 1
            Square.cache[Square.made] = True
            return Pair(Square(Square.made), (colour, box.item, len(Square.cache)))
        def fail():
            raise Oops(1)
        area, box = Square.area, Box()
        box.item = 7
        run(build, Colour.RED, box)
        Square.area = bigger = lambda self: self.side * 100
        pair = run(build, Colour.RED, box)
        assert type(pair) is Pair and pair == (Square(2), (Colour.RED, 7, 2))
        assert (Square.made, Square.cache, Square.area) == (0, {}, bigger)
        assert run(lambda s: (s.area(), isinstance(s, Shape)), pair.a) == (200, True)
        assert type(q.submit(fail).exception()) is Oops
    """)


def test_identity_and_submodules_survive(script):
    script("""
        import xml.dom.minidom
        MISSING = object()
        class Node: ...
        START = Node()
        GRAPH = {START: "found"}
        def look(value=MISSING):
            return value is MISSING, GRAPH[START], MISSING
        assert run(look) == run(look, MISSING) == (True, "found", MISSING)
        assert run(lambda: xml.dom.minidom.parseString("<a/>").firstChild.tagName) == "a"
    """)


def test_closures_share_their_cells_and_may_recurse(script):
    script("""
        def make():
            total = 0
            def add(n):
                nonlocal total
                total += n
                return add(n - 1) if n else None
            return add, lambda: total
        add, get = make()
        assert run(lambda: add(3) or get()) == 6
        assert run(lambda pair: pair[0](2) or pair[1](), make()) == 3
    """)


def test_an_unpicklable_global_is_named(script):
    script("""
        import threading
        NUMBERS, DONE = (n for n in "ab"), threading.Event()
        def helper():
            return next(NUMBERS)
        error = q.submit(lambda: helper()).exception()
        assert isinstance(error, callq.SerializationError) and "'NUMBERS'" in str(error), error
        error = str(q.submit(lambda: DONE.wait()).exception())
        assert "'DONE'" in error and "Manager" in error, error
    """)


def test_an_unpicklable_global_is_not_missed_by_a_worker_that_has_its_own(script):
    script("""
        import sqlite3
        def connect():
            global DB
            DB = sqlite3.connect(":memory:")
            DB.execute("create table t as select 7")
        def query():
            return DB.execute("select * from t").fetchone()
        connect()
        run(connect)
        assert run(query) == (7,)
        q.restart()
        error = q.submit(query).exception()
        assert isinstance(error, callq.SerializationError) and "'DB'" in str(error), error
    """)


@pytest.mark.slow
def test_reading_a_table_is_not_a_change(make):
    pandas = pytest.importorskip("pandas")
    columns = {"n": [0], "day": pandas.to_datetime(["2020"]), "gaps": pandas.array([1])}
    table = pandas.DataFrame(columns)
    table["later"] = 1
    script, q = {"__name__": "script", "TABLE": table}, make(0)
    exec("def count(): TABLE.iloc[0, 0] += 1; return TABLE.iloc[0, 0], TABLE.day[0].year", script)
    q.submit(script["count"])
    table.to_numpy(), table.to_csv(), table._consolidate_inplace()
    assert q.submit(script["count"]).result() == (2, 2020)
    table.iloc[0, 1] = pandas.Timestamp("1999")
    assert q.submit(script["count"]).result() == (1, 1999)


@pytest.mark.slow
def test_an_edit_of_one_table_spares_the_workers_copy_of_another(make):
    pandas = pytest.importorskip("pandas")
    whole = pandas.DataFrame({"n": [0, 1], "text": ["a", "b"]})
    script, q = {"__name__": "script", "WHOLE": whole, "HEAD": whole.head(1)}, make(0)
    exec("def count(): len(WHOLE); HEAD.iloc[0, 0] += 1; return HEAD.iloc[0, 0]", script)
    q.submit(script["count"])
    whole.iloc[1, 0] = 9
    assert q.submit(script["count"]).result() == 2


def test_a_file_is_not_importable_because_a_folder_shares_its_packages_name(tmp_path):
    (tmp_path / "checks").mkdir()
    (tmp_path / "elsewhere.py").write_text("def value(): return 3")
    run_script(
        tmp_path,
        """
        import callq, importlib.util, sys
        spec = importlib.util.spec_from_file_location("checks.test_it", "elsewhere.py")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        assert callq.TaskQueue(1).submit(module.value).result() == 3
        """,
    )


@pytest.mark.slow
def test_generators_are_never_copied(tmp_path):
    run_script(
        tmp_path,
        """
        import callq, functools, numpy, random as library
        from random import random, randint
        from numpy.random import rand
        PLAIN, MODERN = library.Random(1), {"rng": numpy.random.default_rng(1)}
        normal = numpy.random.RandomState(1).normal
        def draw():
            return random(), randint(0, 10**12), rand()
        bound, BITS = functools.partial(library.Random(1).random), numpy.random.PCG64(1)
        class Walk:
            rng = library.Random(1)
        def draw_own(default=library.Random(1)):
            held = bound(), BITS.random_raw(), Walk.rng.random(), default.random()
            return PLAIN.random(), MODERN["rng"].random(), normal(), *held
        with callq.TaskQueue(2) as q:
            futures = [f for fn in (draw, draw, draw_own, draw_own) for f in q.broadcast(fn)]
            assert len({x for f in futures for x in f.result()}) == 40
        with callq.TaskQueue(1, seed=1) as q, callq.TaskQueue(0, seed=1) as inline:
            assert q.submit(draw).result() == inline.submit(draw).result()
            first, second = (q.submit(draw_own).result() for _ in "ab")
            assert [inline.submit(draw_own).result() for _ in "ab"] == [first, second]
            assert len({*first, *second}) == 14
        """,
    )


def test_a_task_can_start_pools_of_its_own(tmp_path, backend):
    run_script(
        tmp_path,
        f"""
        import callq, concurrent.futures, multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def square(n):
            return n * n
        def nested():
            forks = multiprocessing.get_context("fork")
            with concurrent.futures.ProcessPoolExecutor(1, forks) as pool, callq.TaskQueue(1) as q:
                return pool.submit(square, 3).result(), q.submit(square, 4).result()
        with callq.TaskQueue(1, backend={backend!r}) as q:
            assert q.submit(nested).result() == (9, 16)
        """,
    )


def test_a_modules_lambdas_see_what_its_initializer_loaded(tmp_path):
    (tmp_path / "app.py").write_text(
        textwrap.dedent("""
            import callq
            MODEL, CACHE = None, {}
            def load():
                global MODEL
                MODEL = CACHE["model"] = "loaded"
            def unload():
                global MODEL
                MODEL = None
            def main():
                with callq.TaskQueue(1, initializer=load) as q:
                    seen = q.submit(lambda: (MODEL, CACHE)).result()
                    assert seen == ("loaded", {"model": "loaded"})
                    q.setup(unload)
                    assert q.submit(lambda: MODEL).result() is None
        """)
    )
    run_script(tmp_path, "import app; app.main()")


def test_a_modules_closures_and_functions_count_together(tmp_path):
    app = """
        import callq
        COUNT = 0
        def outer():
            global COUNT
            COUNT += 1
            return COUNT
        def main():
            def inner():
                global COUNT
                COUNT += 1
                return COUNT
            with callq.TaskQueue(1) as q:
                return [q.submit(fn).result() for fn in (inner, outer, outer, inner, inner, outer)]
    """
    (tmp_path / "app.py").write_text(textwrap.dedent(app))
    run_script(tmp_path, "import app; assert app.main() == [1, 2, 3, 4, 5, 6]")


@pytest.mark.slow
def test_a_queue_at_the_top_of_a_module_does_not_multiply(tmp_path):
    app = """
        import callq, psutil
        def load(): ...
        def children():
            return psutil.Process().children()
        q = callq.TaskQueue(1, initializer=load)
        q.setup(load).result()
    """
    (tmp_path / "app.py").write_text(textwrap.dedent(app))
    run_script(tmp_path, "import app; assert app.q.submit(app.children).result() == []")
    (tmp_path / "eager.py").write_text(textwrap.dedent(app) + "q.submit(load).result()")
    assert "a module of their own" in run_script(tmp_path, "import eager", check=False).stderr


def test_a_reloaded_module_is_never_stale(tmp_path):
    run_script(
        tmp_path,
        """
        import callq, importlib, pathlib, sys
        def write(value):
            pathlib.Path("later/helper.py").write_text(f"def value(): return {value}")
            importlib.invalidate_caches()
        with callq.TaskQueue(1) as q:
            q.ready().result()
            pathlib.Path("later").mkdir()
            sys.path.append("later")
            write(1)
            import helper
            assert q.submit(helper.value).result() == 1
            write(22)
            importlib.reload(helper)
            assert q.submit(lambda: helper.value()).result() == 22
            write(333)
            del sys.modules["helper"]
            import helper
            assert q.submit(helper.value).result() == 333
            assert q.status().crashes == 0
        """,
    )


def test_dash_c_works_beside_files_named_like_the_standard_library(tmp_path, backend):
    for name in ("subprocess", "struct", "select", "argparse"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    source = (
        f"import callq, os; q = callq.TaskQueue(1, backend={backend!r}); "
        "print(q.submit(lambda: os.getcwd()).result())"
    )
    shown = subprocess.check_output([sys.executable, "-P", "-c", source], cwd=tmp_path, text=True)
    assert shown.strip() == str(tmp_path)


def test_ipython_cells(tmp_path):
    run_script(
        tmp_path,
        r"""
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in [
            "import callq, traceback\nq = callq.TaskQueue(1)\nN = 0",
            "def count():\n    global N\n    N += 1\n    return N",
            "assert [q.submit(count).result() for _ in 'ab'] == [1, 2]",
            "def count():\n    return -N / 0",
            "error = q.submit(count).exception()",
            "assert 'return -N / 0' in ''.join(traceback.format_exception(error))",
            "assert await q.submit(lambda: N) == 2",
        ]:
            shell.run_cell(cell).raise_error()
        """,
        env={"IPYTHONDIR": str(tmp_path)},
    )
