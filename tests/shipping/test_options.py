"""A task has the libraries' settings that its caller had at `submit`."""

import decimal
import threading

import numpy as np
import pytest
from support import run_script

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
    assert "state.CLIENT cannot be pickled" in run_script(tmp_path, source).stderr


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
    run_script(tmp_path, source)
