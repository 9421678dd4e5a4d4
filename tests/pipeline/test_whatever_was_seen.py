"""What a task, an import or a surviving process was seen to use counts, however it is spelled."""

import importlib
import os
import sys
from pathlib import Path

import pytest
from pipeline.reads import targets
from support import require

import callq
from callq.pipeline import StaleCode

pytestmark = pytest.mark.slow

LIBRARY = """
import os, pathlib
AT_IMPORT = os.getenv("EARLY_DEBUG_LEVEL")
THEME = pathlib.Path("toolsrc").read_text() if os.path.exists("toolsrc") else "plain"
os.environ["SCRATCH"] = os.getenv("SCRATCH", str(os.getpid()))
def base(): return os.getenv("SCORE_LOG_BASE"), os.getenv("OMP_NUM_THREADS", "")[:0]
def prefixed(): return [os.environ[x] for x in os.environ if x.startswith("APP_")]
def items(): return [value for name, value in os.environ.items() if name.startswith("APP_")]
def size(path): return os.stat(path).st_size
def load(path): global TABLE; TABLE = pathlib.Path(path).read_text()
def table(): return TABLE
def theme(): return THEME, AT_IMPORT
"""


@pytest.fixture
def tools(project, monkeypatch):
    """An installed library."""
    packages = project.folder / "site-packages"
    (info := packages / "tools-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: tools\nVersion: 1")
    (info / "RECORD").write_text("tools.py,,\n")
    (packages / "tools.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("SCRATCH", "")  # So that it is put back.
    monkeypatch.delenv("SCRATCH")


@pytest.fixture(params=[1, 0], ids=["traced", "inline"])
def workers(request):
    if request.param:
        request.getfixturevalue("tracing")
    return request.param


def test_a_variable_that_a_library_read_counts_whatever_its_name(
    project, tools, workers, monkeypatch
):
    bodies = {"base": "tools.base()", "prefixed": "tools.prefixed()", "text": "gettext.find('a')"}
    project.write(flow="import gettext, tools\n" + targets(bodies | {"items": "tools.items()"}))
    monkeypatch.setenv("APP_CACHE", "1")
    pipe = project.load()
    pipe.make(max_workers=workers)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert pipe.outdated() == {}
    names = {"base": "SCORE_LOG_BASE", "prefixed": "APP_CACHE", "text": "LANGUAGE"}
    for name in names.values():
        monkeypatch.setenv(name, "10")
    reasons = {x: f"environment variable `{name}` changed" for x, name in names.items()}
    assert pipe.outdated() == reasons | {"items": "the environment changed"}


def test_a_look_at_a_file_counts_its_size_and_time_unless_it_was_only_a_test(
    project, tools, workers
):
    measures = {
        "library": "tools.size('x/d'[::-1])",
        "after_a_test": "os.path.exists('x/d'[::-1]) and tools.size('x/d'[::-1])",
    }
    if workers:
        measures["native"] = "os.path.isfile('d/x') and FILES().get_file_info('d/x').size"
    tests = {
        "exists": "os.path.exists('d/x'), os.path.isfile('d/x'), os.access('d/x', os.F_OK)",
        "path": "Path('d/x').exists(), Path('d/x').is_dir(), Path('d/x').resolve().name",
        "listed": "glob.glob('d/*'), glob.glob('d/x'), len([*Path('d').rglob('*'), *os.walk('d')])",
    }
    bodies = measures | {"size": "os.path.getsize('d/x')"} | {x: f"({tests[x]})" for x in tests}
    top = "import glob, os, tools\nfrom pathlib import Path\n"
    project.write(flow=top + "from pyarrow.fs import LocalFileSystem as FILES\n" + targets(bodies))
    os.mkdir("d")
    Path("d/x").write_text("abc")
    Path("d/link").symlink_to("x")
    pipe = project.load()
    pipe.make(max_workers=workers)
    assert pipe.outdated() == {}
    os.utime("d/x", (1, 1))
    assert list(pipe.outdated()) == list(measures)
    Path("d/x").write_text("abcdef")
    assert pipe.make(max_workers=workers).built == [*measures, "size"]
    assert {pipe.read(name) for name in measures} == {6}


def test_a_command_reruns_when_its_name_finds_another_program(
    project, workers, monkeypatch, tmp_path_factory
):
    runs = {
        "direct": "output(['aligner'])",
        "found": "output([shutil.which('aligner')])",
        "shell": "output('cd /; aligner', shell=True)",
        "bash": f"output([{require('bash')!r}, '-c', 'aligner'])",
        "env": "output(['env', 'aligner'])",
    }
    runs = runs if workers else dict([*runs.items()][:2])
    tools, start = tmp_path_factory.mktemp("tools"), os.environ["PATH"]
    bodies = runs | {"by_path": f"output([{str(tools / 'v1/aligner')!r}])"}
    flow = targets(bodies).replace("name=", "ignore='native', name=")
    project.write(flow="import shutil\nfrom subprocess import check_output as output\n" + flow)
    for folder in ("v1", "v2", "links", "empty"):
        (tools / folder).mkdir()
    for version in ("v1", "v2"):
        (tools / version / "aligner").write_text(f"#!/bin/sh\nprintf {version}")
        (tools / version / "aligner").chmod(0o755)
    (tools / "links/aligner").symlink_to(tools / "v1/aligner")

    def search(*folders):
        monkeypatch.setenv("PATH", os.pathsep.join([*(str(tools / x) for x in folders), start]))

    search("v1")
    pipe = project.load()
    pipe.make(max_workers=workers)
    for same in [("empty", "v1", "v2"), ("links",)]:
        search(*same)
        assert pipe.outdated() == {}
    search("v2", "v1")
    assert pipe.outdated() == dict.fromkeys(runs, "program `aligner` changed")
    pipe.make(max_workers=workers)
    assert {pipe.read(name) for name in runs} == {b"v2"}
    search()
    assert pipe.outdated() == dict.fromkeys(runs, "program `aligner` is missing")


@pytest.mark.parametrize("place", ["top", "inside"])
def test_what_a_librarys_import_read_counts_for_all_its_users(project, tools, place, monkeypatch):
    project.write(
        flow=f"""
            {"import tools" * (place == "top")}
            def theme():
                {"import tools" * (place == "inside")}
                return tools.theme()
            pipe.target(name="first")(lambda: theme())
            pipe.target(name="second")(lambda: theme())
            pipe.target(name="other")(lambda: 0)"""
    )
    project.run()
    for text in ("red", "blue"):
        Path("toolsrc").write_text(text)
        built, values = project.run()
        assert (built, values["second"]) == (["first", "second"], repr((text, None)))
    monkeypatch.setenv("EARLY_DEBUG_LEVEL", "2")
    assert [project.run()[0], project.run()[0]] == [["first", "second"], []]


def test_a_projects_matplotlibrc_counts(project):
    colour = "matplotlib.figure.Figure().get_facecolor()[0]"
    project.write(flow="import matplotlib.figure\n" + targets({"figure": colour, "other": "0"}))
    project.run()
    Path("matplotlibrc").write_text("figure.facecolor: blue")
    assert project.run() == [["figure"], {"figure": "0.0", "other": "0"}]
    assert project.run()[0] == []


def test_a_lent_worker_whose_import_is_out_of_date_is_replaced(project, tools):
    project.write(flow="@pipe.target\ndef a():\n    import tools\n    return tools.theme()[0]")
    pipe = project.load()
    with callq.TaskQueue(1) as queue:
        for text in ("red", "blue"):
            Path("toolsrc").write_text(text)
            pipe.make(executor=queue)
            assert (pipe.read("a"), pipe.outdated()) == (text, {})


def test_a_file_that_a_module_has_a_library_load_counts_for_its_users(project, tools):
    project.write(
        tables="import tools\nDONE = tools.load('t' + 'able')\ndef get(): return tools.table()",
        flow="import tables\n" + targets({"a": "tables.get()", "other": "0"}),
    )
    Path("table").write_text("1")
    project.run()
    Path("table").write_text("2")
    assert project.run() == [["a"], {"a": "'2'", "other": "0"}]


CONFIG = """
import json, pathlib
CFG = json.loads(pathlib.Path("config.json").read_text())
DOSE, TITLE = CFG["dose"], CFG["title"]
def double(x): return 2 * x
"""
USES_CONFIG = "import config\nfrom config import DOSE\n" + targets(
    {
        "imported": "DOSE",
        "attribute": "config.CFG['dose']",
        "function": "config.double(1)",
    }
)


def configure(dose, title="A"):
    Path("config.json").write_text(f'{{"dose": {dose}, "title": "{title}"}}')


@pytest.mark.parametrize("built", ["here", "elsewhere", "never"])
def test_a_file_that_changed_after_a_module_read_it_is_stale_code(project, built):
    project.write(config=CONFIG, flow=USES_CONFIG)
    configure(9)
    if built == "elsewhere":
        project.run()
    pipe = project.load_as_script()
    if built == "here":
        pipe.make(max_workers=1)
        configure(9)
        assert pipe.outdated() == {}
    configure(7)
    report = pipe.make(max_workers=1, keep_going=True)
    assert report.failed == ["imported", "attribute"]
    assert all(
        type(x.error) is StaleCode and "config.json" in str(x.error) for x in report.failures
    )
    importlib.reload(sys.modules["config"])
    pipe.make("attribute", max_workers=1)
    assert pipe.read("attribute") == 7


def test_in_a_new_process_that_file_counts_by_the_values_made_from_it(project):
    project.write(config=CONFIG, flow=USES_CONFIG)
    configure(9)
    project.run()
    configure(9, title="B")
    assert project.run()[0] == ["attribute"]


def test_a_module_may_take_a_function_from_os_while_its_import_is_watched(project):
    project.write(helpers="from os import stat\ndef size(): return stat('data').st_size")
    project.write(flow="import helpers\n" + targets({"a": "helpers.size()"}))
    Path("data").write_text("abc")
    assert project.run() == [["a"], {"a": "3"}]


def test_a_target_may_rewrite_a_file_that_its_module_read(project):
    project.write(
        flow="""
            import pathlib
            LAST = int(pathlib.Path("count").read_text())
            pipe.target(name="a")(lambda: pathlib.Path("count").write_text(str(LAST + 1)))
            pipe.target(name="b")(lambda a: LAST)"""
    )
    Path("count").write_text("1")
    assert project.callq("make", "flow.py", "--workers", "1") and Path("count").read_text() == "2"


CACHING = """
import functools, pathlib
@functools.cache
def table(): return pathlib.Path("data").read_text()
def look_up(): return table()
"""


@pytest.mark.parametrize("ending", ["1", "1 / 0"])
def test_what_a_surviving_worker_read_counts_for_the_next_target_to_use_it(
    project, tracing, ending
):
    project.write(
        helpers=CACHING,
        flow=f"""
            import helpers
            from joblib.externals.loky import get_reusable_executor
            def ask(): return get_reusable_executor(1).submit(helpers.look_up).result()
            pipe.target(name="first")(lambda: ask() and {ending})
            pipe.target(name="second")(lambda: ask())""",
    )
    pipe = project.load()
    for text in ("old", "newer"):
        Path("data").write_text(text)
        pipe.make(max_workers=1, keep_going=True)
        assert (pipe.read("second"), pipe.outdated("second")) == (text, {})


def test_a_forkserver_pool_is_not_the_network_and_carries_no_reads_over(project, tracing):
    project.write(
        flow="""
            import multiprocessing, pathlib
            @pipe.target(map={"name": ["a", "b"]})
            def text(name):
                with open("log", "a") as log: log.write(name)
                with multiprocessing.get_context("forkserver").Pool(1) as pool:
                    return pool.apply(pathlib.Path(name).read_text)"""
    )
    for name in "ab":
        Path(name).write_text(name)
    pipe = project.load()
    pipe.make(max_workers=1)
    assert pipe.outdated() == {}
    Path("a").write_text("new")
    pipe.make(max_workers=1)
    assert (pipe.read("text"), Path("log").read_text()) == (["new", "b"], "aba")


NOTEBOOK = """
import os, pathlib, time
from IPython.core.interactiveshell import InteractiveShell
shell, path = InteractiveShell.instance(), pathlib.Path("helpers.py")
def cell(text): shell.run_cell(text, store_history=True).raise_error()
def edit(old, new, later=iter(range(10, 100, 10))):
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, (time.time() + next(later),) * 2)
    cell("report = pipe.make(max_workers=1, keep_going=True); print(report.built, end=' ')")
    cell("print(*[type(x.error).__name__ for x in report.failures] or [pipe.read('t')])")
cell("%load_ext autoreload\\n%autoreload 2")
cell("import callq, helpers\\nfrom helpers import f\\npipe = callq.Pipeline()")
cell("@pipe.target\\ndef t(): return f() + helpers.Model().size()")
edit("", "")
edit("1.5", "2.5")
edit("SCALE = 1", "SCALE = 10")
edit("extra=0", "extra=100")
edit("0.5", "999.5")
edit("import math", "import math  # a comment")
cell("%autoreload 0")
edit("SCALE = 10", "SCALE = 20")
"""


def test_under_autoreload_each_saved_edit_is_built(project, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(project.folder / "ipython"))
    helpers = """
        import math
        SCALE = 1
        def f(extra=0): return math.floor(1.5) * SCALE + extra
        class Model:
            def size(self): return max(math.floor(x) for x in [0.5])
    """
    project.write(helpers=helpers, notebook=NOTEBOOK)
    assert project.python("notebook.py")[0].splitlines() == [
        *(f"['t'] {value}" for value in (1, 2, 20, 120, 1119)),
        "[] 1119",
        "[] StaleCode",
    ]
