"""A task has the libraries' settings that its caller had at `submit`."""

import decimal
import os
import sys
import threading

import numpy as np
import pytest
from shipping.test_other_modules import write
from support import require_package, run_script, slow

import callq
from callq.shipping.settings.libraries import LIBRARIES
from callq.shipping.settings.surroundings import Surroundings


@pytest.fixture
def look():
    return lambda *_: (decimal.getcontext().prec, np.geterr()["over"])


@pytest.mark.parametrize("backend", ["subprocess", "zmq", "loky", "thread"])
def test_each_task_has_those_of_its_own_submit(make, backend, look, gate):
    q = make(backend=backend)
    q.options(priority=9).submit(gate.hold)
    early = q.options(priority=-1).submit(look)
    with decimal.localcontext(prec=5), np.errstate(over="raise"):
        late, mapped = q.submit(look), q.map(look, range(3))
    gate.open()
    assert (early.result(), late.result()) == ((28, "warn"), (5, "raise"))
    assert list(mapped) == [(5, "raise")] * 3


def test_an_inline_task_has_them_and_leaves_the_callers_alone(make, look):
    q = make(0)
    with decimal.localcontext(prec=5), np.errstate(over="raise"):
        assert q.submit(look).result() == (5, "raise")
        q.submit(lambda: setattr(decimal.getcontext(), "prec", 9)).result()
        assert look() == (5, "raise")


@pytest.mark.slow
def test_a_thread_worker_takes_what_is_kept_for_each_thread(make):
    sklearn = pytest.importorskip("sklearn")
    q = make(backend="thread")
    with sklearn.config_context(assume_finite=True):
        assert q.submit(sklearn.get_config).result()["assume_finite"]
    assert not q.submit(sklearn.get_config).result()["assume_finite"]


def test_what_a_set_up_has_changed_wins(make, look):
    q = make(initializer=lambda: np.seterr(over="ignore"))
    for mode in ("ignore", "raise", "warn"):
        with decimal.localcontext(prec=5), np.errstate(over=mode):
            assert q.submit(look).result() == (5, "ignore")


def test_a_task_has_the_locale_without_importing_it(tmp_path):
    source = """
        import callq, locale
        def look():
            import _locale
            return _locale.setlocale(_locale.LC_TIME)
        q = callq.TaskQueue(1)
        for name in ("C.UTF-8", "C"):
            locale.setlocale(locale.LC_ALL, name)
            print(q.submit(look).result())
    """
    assert run_script(tmp_path, source).stdout.split() == ["C.UTF-8", "C"]


def test_a_worker_sets_them_only_once_it_imports_the_library(tmp_path):
    source = """
        import callq, numpy, sys
        numpy.seterr(over="raise")
        def look(_):
            import numpy
            return numpy.geterr()["over"]
        with callq.TaskQueue(1) as q:
            assert not q.submit(lambda: "numpy" in sys.modules).result()
            assert list(q.map(look, range(3), chunksize=3)) == ["raise"] * 3
            assert q.submit(look, 0).result() == "raise"
            numpy.seterr(over="warn")
            assert q.submit(look, 0).result() == "warn"
    """
    run_script(tmp_path, source)


def test_the_script_overrides_what_its_module_set_on_import(tmp_path):
    (tmp_path / "style.py").write_text(
        "import decimal, numpy\n"
        "decimal.getcontext().prec = 3; numpy.seterr(over='raise', under='raise')\n"
        "def look(): return decimal.getcontext().prec, numpy.geterr()"
    )
    source = """
        import callq, decimal, numpy, style
        with callq.TaskQueue(1) as q:
            for decimal.getcontext().prec in (7, 28):
                numpy.seterr(over="warn")
                assert q.submit(style.look).result() == style.look()
    """
    run_script(tmp_path, source)


def test_a_setting_that_cannot_travel_is_named_and_stops_nothing(make, caplog):
    lock = threading.Lock()
    with np.printoptions(precision=2, formatter={"int": lambda _: str(lock)}):
        assert make().submit(lambda: np.get_printoptions()["precision"]).result() == 2
    assert "print.formatter" in caplog.text


def test_a_module_with_a_live_object_keeps_its_own_flags(tmp_path):
    (tmp_path / "state.py").write_text("LOADED = False\nCLIENT = None")
    source = """
        import callq, sqlite3, state
        def use():
            if not state.LOADED:
                state.CLIENT = sqlite3.connect(":memory:")
                state.LOADED = True
            return state.CLIENT.execute("select 1").fetchone()
        use()
        with callq.TaskQueue(1) as q:
            assert q.submit(use).result() == (1,)
    """
    assert run_script(tmp_path, source).stderr == ""


@pytest.mark.slow
def test_libraries_as_imported_add_nothing_to_a_call(tmp_path):
    """So every default that is written out in `libraries.py` is the library's."""
    source = f"""
        import contextlib, importlib
        from {Surroundings.__module__} import Surroundings
        for name in {list(LIBRARIES)}:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        assert (message := Surroundings().now()) is None, message
    """
    assert run_script(tmp_path, source, env={"KERAS_BACKEND": "jax"}).stderr == ""


OF_LIBRARIES = {
    "PIL": (
        "from PIL import Image, ImageFile",
        "Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES",
        "setattr(Image, 'MAX_IMAGE_PIXELS', None); ImageFile.LOAD_TRUNCATED_IMAGES = True",
    ),
    "dask": (
        "import dask",
        "[dask.config.get(x, 0) for x in ('random_state', 'array.chunk-size', 'a.b', 'scheduler')]",
        "dask.config.set({'array.chunk-size': '1MiB', 'a.b': [1]}, "
        "random_state=5, scheduler='sync')",
    ),
    "xarray": (
        "import xarray",
        "dict(xarray.get_options())",
        "xarray.set_options(keep_attrs=False, arithmetic_join='exact')",
    ),
    "keras": (
        "import keras",
        "keras.config.floatx(), keras.config.epsilon()",
        "keras.config.set_floatx('float64'), keras.config.set_epsilon(0.5)",
    ),
    "csv": (
        "import calendar, csv, socket, sys",
        "calendar.month(1, 1), csv.field_size_limit(), sys.get_int_max_str_digits(), "
        "socket.getdefaulttimeout()",
        "calendar.setfirstweekday(6), csv.field_size_limit(9), sys.set_int_max_str_digits(0), "
        "socket.setdefaulttimeout(50)",
    ),
}


@pytest.mark.parametrize("library", [x if x == "csv" else slow(x) for x in OF_LIBRARIES])
def test_a_librarys_settings_follow(tmp_path, library):
    require_package(library)
    imports, look, change = OF_LIBRARIES[library]
    source = f"""
        import callq
        {imports}
        def look(): return {look}
        with callq.TaskQueue(1) as q:
            assert q.submit(look).result() == (before := look())
            {change}
            assert q.submit(look).result() == look() != before
    """
    assert run_script(tmp_path, source, env={"KERAS_BACKEND": "jax"}).stderr == ""


@pytest.mark.slow
def test_a_row_whose_private_name_has_gone_is_logged_once_and_skipped(tmp_path):
    pytest.importorskip("pandas")
    source = """
        import callq, decimal, pandas
        del pandas._config.config._registered_options
        with callq.TaskQueue(1) as q:
            for decimal.getcontext().prec in (3, 4):
                assert q.submit(lambda: decimal.getcontext().prec).result() in (3, 4)
    """
    assert run_script(tmp_path, source).stderr.count("the settings of pandas") == 1


TOOLS = """
import contextvars
_options, level = {"steps": [1]}, contextvars.ContextVar("level", default=0)
def steps(): return list(_options["steps"])
def set_steps(steps): _options["steps"] = steps
def get_level(): return level.get()
def set_level(value): level.set(value)
def look(): return steps(), level.get()
"""


@pytest.fixture
def with_tools(tmp_path):
    write(folder := tmp_path / "site-packages", tools=TOOLS)
    path = os.pathsep.join([str(folder), *sys.path])
    return lambda source: run_script(tmp_path, source, env={"PYTHONPATH": path})


@pytest.mark.parametrize("backend", ["subprocess", "zmq", "loky", "thread", "inline"])
def test_a_declared_setting_follows(with_tools, backend):
    with_tools(f"""
        import callq, tools
        with callq.TaskQueue(1, backend={backend!r}) as q:
            assert q.submit(tools.look).result() == ([1], 0)
            callq.follow_setting(tools.steps, lambda steps: tools.set_steps(steps))
            callq.follow_setting(tools.get_level, tools.set_level)
            for n in (2, 3, 0):
                tools.set_steps([n]), tools.set_level(n)
                assert q.submit(tools.look).result() == ([n], n) == tools.look()
    """)


def test_a_library_is_each_processs_own_and_so_is_what_a_set_up_sets(with_tools):
    with_tools("""
        import callq, tools
        tools.set_steps([2])
        with callq.TaskQueue(1) as q:
            assert q.submit(tools.steps).result() == [1]
            callq.follow_setting(tools.steps, tools.set_steps)
            q.setup(tools.set_steps, ["own"])
            tools.set_steps([3])
            assert q.submit(tools.steps).result() == ["own"]
    """)


def test_a_declared_setting_outlasts_an_import_that_sets_it(with_tools, tmp_path):
    write(tmp_path, style="import tools\ntools.set_steps([4])\ndef look(): return tools.steps()")
    with_tools("""
        import callq, style, tools
        callq.follow_setting(tools.steps, tools.set_steps)
        tools.set_steps([5])
        assert callq.TaskQueue(1).submit(style.look).result() == [5]
    """)


def test_a_declaration_that_cannot_work_is_refused():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="two functions"):
        callq.follow_setting(1, print)
    with pytest.raises(callq.SerializationError, match="cannot be pickled"):
        callq.follow_setting(lambda: lock, print)


@pytest.mark.parametrize("first", ["the caller", "a worker"])
def test_a_library_is_the_first_to_make_its_logger(with_tools, tmp_path, first):
    library = """
        import logging
        class Own(logging.Logger):
            def prepare(self): self.setLevel(logging.INFO)
        logging.setLoggerClass(Own)
        log = logging.getLogger("stars")
        logging.setLoggerClass(logging.Logger)
        log.prepare()
    """
    write(tmp_path / "site-packages", stars=library)
    source = f"""
        import callq, logging
        {"import stars" if first == "the caller" else ""}
        logging.basicConfig(format="%(message)s")
        logging.getLogger("mine").setLevel(logging.DEBUG)
        def task():
            import stars
            stars.log.warning("one"), logging.getLogger("mine.own").debug("two")
        with callq.TaskQueue(1) as q:
            q.submit(task).result()
        import stars
    """
    assert with_tools(source).stderr.split() == ["one", "two"]


@pytest.mark.slow
def test_matplotlibs_parameters_and_colours_follow_but_not_its_backend(with_tools):
    pytest.importorskip("matplotlib")
    with_tools("""
        import callq, matplotlib, matplotlib.pyplot as plt
        matplotlib.use("pdf")
        plt.rcParams["font.size"] = 5
        dict.update(matplotlib.colors.get_named_colors_mapping(), b=(0, 0.5, 1))
        def look():
            return plt.get_backend(), plt.rcParams["font.size"], matplotlib.colors.to_hex("b")
        with callq.TaskQueue(1, initializer=matplotlib.use, initargs=["svg"]) as q:
            assert q.submit(look).result() == ("svg", 5, "#0080ff")
    """)
