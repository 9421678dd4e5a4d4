"""A task has what its caller's code changed in a library that callq knows nothing about."""

import os
import sys

import pytest
from shipping.test_other_modules import write
from support import run_script

STATE = """
import os
OPTIONS = {"steps": 1, "nested": {"a": 1}, "check": len, "num_threads": 1}
PATHS, _DIGITS, _IS_ON, _client, _is_connected, CALLS = ["a"], 2, False, None, False, []
PATHS[:0] = os.getenv("TOOLS", "").split()

class set_options:
    def __init__(self, **options): self.old = _apply(options)
    def __enter__(self): pass
    def __exit__(self, *_):
        OPTIONS.clear()
        OPTIONS.update(self.old)
def _apply(options, into=OPTIONS):
    old = dict(into)
    into.update(options)
    return old
def set_digits(digits):
    global _DIGITS
    old, _DIGITS = _DIGITS, digits
    CALLS.append("set_digits")
    return old
def enable_patch():
    global _IS_ON
    if not _IS_ON:
        _IS_ON = True
        CALLS.append("patched")
def configure(address):
    global _client, _is_connected
    _client, _is_connected = iter([address]), True
def ask():
    _is_connected or configure("default")
    return next(_client)
class Theme:
    name = "plain"
    def set_name(self, name): self.name = name
theme = Theme()
def get_context(): return theme
def look(): return dict(OPTIONS), list(PATHS), _DIGITS, theme.name
"""
PACKAGE = """
from tools import state
from tools.state import *
set_digits(3)
CALLS.clear()
"""
CHANGES = {
    "a class": "tools.set_options(steps=n)",
    "a new option": "tools.set_options(extra=[n])",
    "computed options": "options = {'steps': n}; tools.set_options(**options)",
    "a deep option": "tools.set_options(nested={'a': {'b': {'c': {'d': n}}}})",
    "a context": "tools.get_context().name = str(n)",
    "a function": "tools.set_digits(10 + n)",
    "a kept result": "old = tools.set_digits(10 + n)",
    "an imported name": "from tools import set_digits; set_digits(10 + n)",
    "a method": "tools.theme.set_name(str(n))",
    "an imported object": "from tools import theme; theme.name = str(n)",
    "an item": "tools.OPTIONS['nested']['a'] = n",
    "a list's method": "tools.state.PATHS.append(n)",
    "a whole list": "tools.state.PATHS = [n]",
}


@pytest.fixture
def run(tmp_path):
    write(package := tmp_path / "site-packages/tools", __init__=PACKAGE, state=STATE)
    path = os.pathsep.join([str(package.parent), *sys.path])
    return lambda source: run_script(tmp_path, source, env={"PYTHONPATH": path})


@pytest.mark.parametrize("task", ["tools.look", "late"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_follows(run, change, task):
    source = f"""
        import callq, tools
        def change(n): {CHANGES[change]}
        def late():
            from tools import look
            return look()
        with callq.TaskQueue(1) as q:
            for n in (2, 3):
                before = repr(tools.look())
                change(n)
                assert repr(q.submit({task}).result()) == repr(tools.look()) != before
            assert q.submit(lambda: tools.CALLS).result() == []
    """
    assert run(source).stderr == ""


def test_each_task_has_those_of_its_submit_unless_its_worker_set_its_own(run):
    run("""
        import callq, tools
        def options(*keys): return [tools.OPTIONS.get(key) for key in keys]
        with callq.TaskQueue(1) as q:
            with tools.set_options(steps=2, extra=1, num_threads=8):
                inside = q.submit(options, "steps", "extra", "num_threads")
            assert q.submit(options, "steps", "extra").result() == [1, None]
            assert inside.result() == [2, 1, 1]
            q.setup(tools.set_options, steps="own")
            tools.set_options(steps=3, extra=4)
            assert q.submit(options, "steps", "extra").result() == ["own", 4]
    """)


def test_a_set_ups_setting_stays_when_the_caller_imports_the_library_later(run):
    run("""
        import callq
        def prepare():
            import tools
            tools.set_digits(7)
            tools.theme.name = "own"
        def look():
            import tools
            return tools.look()[2:]
        with callq.TaskQueue(1, initializer=prepare) as q:
            assert q.submit(look).result() == (7, "own")
            import tools
            assert q.submit(look).result() == (7, "own")
    """)


def test_what_no_statement_names_stays_each_processs_own(run):
    run("""
        import callq, os, tools
        vars(tools)["OPTIONS"].__setitem__("token", "secret")
        tools.set_options(steps=2)
        tools.PATHS.append("b")
        with callq.TaskQueue(1, env={"TOOLS": "own"}) as q:
            options, paths, *_ = q.submit(tools.look).result()
        assert (options["steps"], options.get("token"), paths) == (2, None, ["own", "a", "b"])
    """)


def test_an_object_that_loads_when_it_is_read_is_left_alone(run, tmp_path):
    lazy = "class LazySettings:\n    def __getattr__(self, _): print('read')\nnow = LazySettings()"
    write(tmp_path / "site-packages", web=lazy)
    source = "import callq, web\ndef never(): web.now.DEBUG = 1\ncallq.TaskQueue(1).submit(int)"
    assert run(source).stdout == ""


@pytest.mark.slow
def test_matplotlibs_parameters_and_colours_follow_but_not_its_backend(run):
    pytest.importorskip("matplotlib")
    run("""
        import callq, matplotlib, matplotlib.pyplot as plt
        matplotlib.use("pdf")
        plt.rcParams["font.size"] = 5
        dict.update(matplotlib.colors.get_named_colors_mapping(), b=(0, 0.5, 1))
        def look():
            return plt.get_backend(), plt.rcParams["font.size"], matplotlib.colors.to_hex("b")
        with callq.TaskQueue(1, initializer=matplotlib.use, initargs=["svg"]) as q:
            assert q.submit(look).result() == ("svg", 5, "#0080ff")
    """)


def test_a_flag_stays_behind_with_what_it_stands_for(run):
    run("""
        import callq, tools
        tools.enable_patch(), tools.configure("server")
        with callq.TaskQueue(1, initializer=tools.enable_patch) as q:
            assert q.submit(lambda: (tools.CALLS, tools.ask())).result() == (["patched"], "default")
    """)


def test_the_script_overrides_a_module_that_a_task_imports_as_it_runs(run, tmp_path):
    write(tmp_path, style="import tools\ntools.set_digits(4)\nlook = tools.look")
    run("""
        import callq, style, tools
        tools.set_digits(5)
        def late():
            import style
            return style.look()
        assert callq.TaskQueue(1).submit(late).result() == tools.look()
    """)


def test_pythons_own_settings_and_a_compiled_librarys(run):
    pytest.importorskip("scipy")
    run("""
        import calendar, callq, csv, scipy.special, socket, sys
        def look():
            limits = csv.field_size_limit(), sys.get_int_max_str_digits()
            return calendar.month(1, 1), limits, socket.getdefaulttimeout(), scipy.special.geterr()
        with callq.TaskQueue(1) as q:
            assert q.submit(look).result() == look()
            calendar.setfirstweekday(6), csv.field_size_limit(9), sys.set_int_max_str_digits(0)
            socket.setdefaulttimeout(50), scipy.special.seterr(singular="raise")
            assert q.submit(look).result() == look()
    """)


def test_a_set_up_that_is_the_setter_itself_wins(run):
    run("""
        import callq, csv, tools
        def look(): return csv.field_size_limit(), tools.OPTIONS["steps"]
        with callq.TaskQueue(1) as q:
            q.setup(csv.field_size_limit, 7), q.setup(tools.set_options, steps=8)
            assert q.submit(look).result() == (7, 8)
    """)


@pytest.mark.parametrize("first", ["the caller", "a worker"])
def test_a_library_is_the_first_to_make_its_logger(run, tmp_path, first):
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
    assert run(source).stderr.split() == ["one", "two"]
