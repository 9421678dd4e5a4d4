"""What a task reads is an input, whoever reads it, and nothing else is."""

import os
import shutil
import socket
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
from pipeline.workspace import build
from support import is_gone, unavailable, wait_until

import callq
from callq.pipeline import OutdatedWarning
from callq.pipeline.observed import seccomp

IMPORTS = """
import duckdb, glob, os, pathlib, shutil, sqlite3, subprocess, sys, tempfile
import numpy as np, pandas as pd, polars as pl, pyarrow.parquet as pq
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
ROOT, NAME = Path(__file__).parent, "a"
def load(path): return pl.read_parquet(path)
def output(*words, **options): return subprocess.check_output(words, text=True, **options)
"""
# Each gives the number in the data, and can be vouched for without a tracer.
READS = {
    "open": "int(open('d/a.csv').read().split()[1])",
    "path": "int((ROOT / 'd/a.csv').read_text().split()[1])",
    "thread": "int(ThreadPoolExecutor().submit(Path('d/a.csv').read_text).result().split()[1])",
    "numpy": "int(np.loadtxt('d/a.csv', skiprows=1))",
    "pandas": "int(pd.read_csv('d/a.csv').x[0])",
    "parquet": "int(pd.read_parquet('d/a.parquet').x[0])",
    "arrow": "pq.read_table('d/a.parquet', columns=['x'])['x'][0].as_py()",
    "polars": "pl.read_csv(f'd/{NAME}.csv')['x'][0]",
    "lazy": "pl.scan_parquet(ROOT / 'd' / 'a.parquet').collect()['x'][0]",
    "helper": "load(os.path.join('d', NAME + '.parquet'))['x'][0]",
    "pattern": "pl.read_csv('d/*.csv')['x'][0]",
    "duckdb": "duckdb.sql(\"select x from 'd/a.parquet'\").fetchall()[0][0]",
    "sqlite": "sqlite3.connect('d/a.db').execute('select x from t').fetchone()[0]",
    "cat": "int(output('cat', 'd/a.csv').split()[1])",
    "copied": "int(open(shutil.copy2('d/a.csv', tempfile.mkdtemp(dir='.'))).read().split()[1])",
    "link": "int(open('latest').read().split()[1])",
    "listing": "len(os.listdir('many'))",
    "glob": "len(glob.glob('many/*.txt'))",
    "rglob": "len(list(Path('many').rglob('*.txt')))",
    "absent": "1 + os.path.exists('many/2.txt')",
    "size": "os.path.getsize('sized')",
    "variable": "int(os.environ['NUMBER'])",
    "unset": "1 + ('SECOND' in os.environ)",
    "expanded": "int(os.path.expandvars('$NUMBER'))",
}
# These need one.
HIDDEN_READS = {
    "computed": "pl.read_parquet('teuqrap.a/d'[::-1])['x'][0]",
    "one_of_two": "pl.read_csv('fixed.csv').height * load(min(glob.glob('d/*.parquet')))['x'][0]",
    "table": "{'csv': pl.read_csv}['csv']('d/a.csv')['x'][0]",
    "parameter": "duckdb.execute('from read_csv(?)', ['d/a' + os.extsep + 'csv']).df().x[0]",
    "shell": "int(output('cd d && tail -n 1 a.csv', shell=True))",
    "shell_variable": "int(output('echo $NUMBER', shell=True))",
    "script": "int(output(sys.executable, 'tool.py'))",
}


def write_data(number, monkeypatch):
    for folder in ("d", "many"):
        Path(folder).mkdir(exist_ok=True)
    frame = pd.DataFrame({"x": [number]})
    frame.to_csv("d/a.csv", index=False)
    frame.to_parquet("d/a.parquet")
    with closing(sqlite3.connect("d/a.db")) as database:
        frame.to_sql("t", database, if_exists="replace")
    Path(f"many/{number}.txt").touch()
    Path("sized").write_text("x" * number)
    Path("fixed.csv").write_text("x\n0\n")
    Path("tool.py").write_text("import part; print(part.N)")
    Path("part.py").write_text(f"N = {number}")
    with suppress(FileExistsError):
        Path("latest").symlink_to("d/a.csv")
    monkeypatch.setenv("NUMBER", str(number))
    if number == 2:
        monkeypatch.setenv("SECOND", "")


def targets(expressions):
    return "".join(f"pipe.target(name={x!r})(lambda: {e})\n" for x, e in expressions.items())


@pytest.fixture(scope="module")
def tracing():
    if not seccomp.is_supported():
        unavailable("this system has no seccomp notifications")


@pytest.fixture(params=["traced", "lent", "inline"])
def way(request):
    return request.param


@pytest.fixture
def make(way, request, project):
    """Builds a pipeline in each of the ways to watch it, and gives the names of what ran."""
    if way == "traced":
        request.getfixturevalue("tracing")
    with callq.TaskQueue(int(way == "lent")) as queue:
        options = {"max_workers": 1} if way == "traced" else {"executor": queue}
        yield lambda pipe, **more: pipe.make(**options, **more).built


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_every_way_of_reading_is_seen(project, make, way, monkeypatch):
    names = [*READS, *HIDDEN_READS]
    always = [] if way == "traced" else list(HIDDEN_READS)
    project.write(flow=IMPORTS + targets(READS | HIDDEN_READS))
    write_data(1, monkeypatch)
    pipe = project.load()
    make(pipe)
    for unrelated in ("notes.txt", "d/notes.txt"):
        Path(unrelated).write_text("nothing reads this")
    os.utime("d/a.csv")
    monkeypatch.setenv("UNRELATED", "1")
    reasons = pipe.outdated()
    assert list(reasons) == always and all("cannot tell" in each for each in reasons.values())
    write_data(2, monkeypatch)
    reasons = pipe.outdated()
    assert reasons["pandas"] == reasons["polars"] == "file `d/a.csv` changed"
    assert reasons["listing"] == "folder `many` changed"
    assert reasons["absent"] == "file `many/2.txt` appeared"
    assert reasons["variable"] == "environment variable `NUMBER` changed"
    assert make(pipe) == names
    assert {name: pipe.read(name) for name in names} == dict.fromkeys(names, 2)


def test_a_file_is_followed_however_its_path_is_handed_down(project, make, way, monkeypatch):
    project.write(
        flow=IMPORTS
        + """
@pipe.target(file=True)
def folder(): return Path("d")
@pipe.target
def lazy(folder): return pl.scan_csv(folder / "a.csv")
@pipe.target
def names(folder): return sorted(x for x in os.listdir(folder) if x.endswith("csv"))
@pipe.target
def manifest(folder): return pd.DataFrame({"path": glob.glob(f"{folder}/*.csv")})
@pipe.target
def pattern(folder): return str(folder / "*.csv")
@pipe.target
def written(): return pd.read_csv("d/a.csv").to_csv("clean.csv") or Path("clean.csv")
@pipe.target
def by_lazy(lazy): return lazy.collect()["x"][0]
@pipe.target(map="names")
def by_name(names): return pl.read_csv(f"d/{names}")["x"][0]
@pipe.target
def by_manifest(manifest): return pd.read_csv(manifest.path[0]).x[0]
@pipe.target
def by_pattern(pattern): return pl.read_csv(pattern)["x"][0]
@pipe.target
def by_written(written): return pd.read_csv(written).x[0]"""
    )
    pipe = project.load()
    for number in (1, 2, 1):
        write_data(number, monkeypatch)
        make(pipe)
        found = [pipe.read(f"by_{x}") for x in ("lazy", "manifest", "pattern", "written")]
        assert found + pipe.read("by_name") == [number] * 5
    assert list(pipe.outdated()) == ([] if way == "traced" else ["by_lazy"])


def test_what_a_task_writes_or_imports_is_no_input(project, make):
    project.write(
        late="def one(): return 1",
        flow="""
            import logging, os, pathlib, tempfile, warnings
            @pipe.target(map={"n": range(3)})
            def busy(n):
                import colorsys, late, pandas
                with open("run.log", "a") as log: print(n, file=log)
                pandas.DataFrame({"x": [n]}).to_parquet("scratch.parquet")
                pandas.read_parquet("scratch.parquet")
                with tempfile.TemporaryDirectory(dir=".") as folder:
                    pathlib.Path(folder, "part").write_text("x")
                    [each.read_text() for each in pathlib.Path(folder).iterdir()]
                os.makedirs("out", exist_ok=True)
                pathlib.Path("scratch.txt").write_text("x")
                return pathlib.Path("scratch.txt").read_text(), late.one()""",
    )
    pipe = project.load()
    make(pipe)
    Path("run.log").unlink()
    Path("scratch.parquet").unlink()
    Path("scratch.txt").write_text("other")
    project.write(new="", late="# A comment.\ndef one(): return 1")
    assert project.load().outdated() == {}


def test_a_targets_own_workers_are_watched_but_their_imports_are_not_inputs(project, make, way):
    project.write(
        walk="import pathlib\ndef step(): return pathlib.Path('data').read_text()",
        flow="""
            import walk
            @pipe.target
            def nested():
                with callq.TaskQueue(1) as inner: return inner.submit(walk.step).result()""",
    )
    for text in "ab":
        Path("data").write_text(text)
        pipe = project.load()
        assert (make(pipe), pipe.read("nested")) == (["nested"], text)
    project.edit("walk", "import", "# A comment.\nimport")
    Path("unrelated").touch()
    assert list(project.load().outdated()) == ([] if way == "traced" else ["nested"])


def test_only_the_branch_that_read_a_file_reruns(project, make):
    project.write(
        flow="""
            import polars
            @pipe.target(map={"name": ["a", "b"]})
            def each(name):
                with open("log", "a") as log: log.write(name)
                return polars.read_csv(f"{name}.csv")["x"][0]"""
    )
    pipe = project.load()
    for name, number in ("a1", "b2"):
        Path(f"{name}.csv").write_text(f"x\n{number}\n")
    make(pipe)
    Path("b.csv").write_text("x\n3\n")
    make(pipe)
    assert (pipe.read("each"), Path("log").read_text()) == ([1, 3], "abb")


def test_a_new_file_that_matches_a_native_pattern_is_seen(project, make):
    project.write(flow=IMPORTS + targets({"rows": "pl.read_csv('d/**/*.csv').height"}))
    Path("d/deep").mkdir(parents=True)
    pipe = project.load()
    for count, path in enumerate(["d/a.csv", "d/deep/b.csv", "d/c.csv"], 1):
        Path(path).write_text("x\n1\n")
        assert (make(pipe), pipe.read("rows"), pipe.outdated()) == (["rows"], count, {})


def test_commits_that_are_still_in_a_databases_log_are_seen(project, make):
    project.write(
        flow="""
            import contextlib, sqlite3
            @pipe.target
            def rows():
                with contextlib.closing(sqlite3.connect("a.db")) as database:
                    return database.execute("select count(*) from t").fetchone()[0]"""
    )
    with closing(sqlite3.connect("a.db")) as database:
        database.executescript("pragma journal_mode=wal; create table t(x)")
    pipe = project.load()
    make(pipe)
    assert pipe.outdated() == {}
    with closing(sqlite3.connect("a.db", isolation_level=None)) as database:
        database.execute("insert into t values (1)")
        assert pipe.outdated() == {"rows": "file `a.db-wal` appeared"}


def test_a_file_that_changes_under_a_task_is_read_again(project, make):
    project.write(
        flow="""
            import pathlib
            @pipe.target
            def text():
                text = pathlib.Path("data").read_text()
                pathlib.Path("ready").write_text("x")  # A pipe, so each side waits for the other.
                pathlib.Path("ready").read_text()
                return text"""
    )
    Path("data").write_text("old")
    os.mkfifo("ready")
    editor = project.start(
        "-c", "open('ready').read(); open('data', 'w').write('new'); open('ready', 'w')"
    )
    pipe = project.load()
    make(pipe)
    editor.communicate()
    assert pipe.outdated() == {"text": "file `data` changed while it was read"}


def test_a_copy_of_the_project_follows_its_own_files(project, make, tmp_path_factory, monkeypatch):
    reads = {name: READS[name] for name in ("pandas", "path", "polars", "lazy", "duckdb")}
    rerun = {"spelled": f"Path({str(project.folder / 'fixed.csv')!r}).read_text()", "place": "ROOT"}
    project.write(flow=IMPORTS + targets(reads | rerun))
    write_data(1, monkeypatch)
    make(project.load())
    copy = type(project)(tmp_path_factory.mktemp("copy") / "project")
    shutil.copytree(project.folder, copy.folder, symlinks=True)
    write_data(2, monkeypatch)

    def outdated():
        return [x.partition(":")[0] for x in copy.callq("outdated", "flow.py")[0].splitlines()]

    assert outdated() == list(rerun)
    monkeypatch.chdir(copy.folder)
    write_data(2, monkeypatch)
    assert outdated() == [*reads, *rerun]


def test_a_build_from_the_wrong_folder_loses_nothing(project, make, monkeypatch):
    project.write(
        flow="""
            import glob, pathlib
            @pipe.target
            def text(): return pathlib.Path("data").read_text()
            @pipe.target
            def below(text): return text * 2
            @pipe.target
            def found(): return glob.glob("d*a")
            @pipe.target
            def resolved(): return pathlib.Path("other").resolve().read_text()"""
    )
    Path("sub").mkdir()
    for path in ("data", "other", "sub/other"):
        Path(path).write_text(path)
    pipe = project.load()
    make(pipe)
    monkeypatch.chdir("sub")
    assert make(pipe, keep_going=True) == ["found", "resolved"]
    with pytest.warns(OutdatedWarning):
        assert pipe.read("below") == "datadata"
    monkeypatch.chdir("..")
    assert [pipe.read(x) for x in ("below", "found", "resolved")] == ["datadata", ["data"], "other"]
    assert make(pipe) == []


def test_going_back_to_earlier_inputs_and_code_reuses_what_is_stored(project):
    for text, factor, runs in ("x11", "y11", "y21", "x10", "y20", "y10"):
        Path("data").write_text(text)
        body = f"pathlib.Path('data').read_text() * {factor}"
        project.write(flow="import pathlib\n" + targets({"a": body}))
        pipe = project.load()
        assert (build(pipe), pipe.read("a")) == (["a"] * int(runs), text * int(factor))
    pipe.prune()
    Path("data").write_text("x")
    assert build(pipe) == ["a"]


def test_an_unchanged_file_is_not_read_again(project):
    project.write(
        flow="import pathlib\n" + targets({"a": "len(pathlib.Path('data').read_bytes())"})
    )
    Path("data").write_bytes(b"small")
    pipe = project.load()
    wait_until(lambda: build(pipe) == [] and '"file"' in (pipe.store / "journal").read_text())
    spy = "import sys, flow; sys.addaudithook(lambda e, a: e == 'open' and print(a[0]))"
    opened = project.python("-c", f"{spy}; assert flow.pipe.outdated() == {{}}")[0].split()
    assert str(pipe.store / "journal") in opened and not any(x.endswith("data") for x in opened)


def test_variables_are_stored_as_digests_and_libraries_own_do_not_count(project, make, monkeypatch):
    project.write(
        flow="""
            import os, shutil, tempfile
            @pipe.target
            def a():
                shutil.get_terminal_size()
                os.environ["MINE"] = "set by the task"
                return len(os.getenv("SECRET")), os.environ["MINE"]
            @pipe.target
            def b(a): return "MINE" in os.environ
            @pipe.target
            def every(): return sorted(x for x in os.environ.copy() if x.startswith("APP_"))"""
    )
    pipe = project.load()
    monkeypatch.setenv("SECRET", "hunter2")
    make(pipe)
    assert pipe.read("b") is False
    assert not any(b"hunter2" in data for data in project.snapshot().values())
    monkeypatch.setenv("COLUMNS", "7")
    assert pipe.outdated() == {}
    monkeypatch.setenv("APP_MODE", "fast")
    assert (make(pipe), pipe.read("every")) == (["every"], ["APP_MODE"])


def test_a_kept_queue_gets_the_callers_variables_but_keeps_its_own(pipe, monkeypatch):
    pipe.target(name="site", cue="always")(lambda: os.environ["SITE"])
    pipe.target(name="device")(lambda: os.environ["DEVICE"])
    monkeypatch.setenv("SITE", "old")
    monkeypatch.setenv("DEVICE", "all")
    with callq.TaskQueue(1, env={"DEVICE": "0"}) as queue:
        pipe.make(executor=queue)
        monkeypatch.setenv("SITE", "new")
        pipe.make(executor=queue)
    assert (pipe.read("site"), pipe.read("device")) == ("new", "0")
    assert "another value for environment variable `DEVICE`" in pipe.outdated()["device"]


def test_a_connection_reruns_every_time_unless_it_is_ignored(project, make, caplog):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        local.bind("database")
        local.listen()
        project.write(
            flow=f"""
                import asyncio, socket
                def call(family=socket.AF_INET, address={server.getsockname()}):
                    with socket.socket(family) as line: line.connect(address)
                pipe.target(name="remote")(call)
                pipe.target(name="local")(lambda: call(socket.AF_UNIX, "database"))
                pipe.target(name="trusted", ignore=["Network"])(call)
                pipe.target(name="loop")(lambda: asyncio.run(asyncio.sleep(0)))
                pipe.target(name="below")(lambda remote: 1)"""
        )
        pipe = project.load()
        make(pipe)
        assert make(pipe) == ["remote", "local"]
    assert "`remote` reruns every time, because it uses the network (127.0.0.1:" in caplog.text
    assert "uses the network" in pipe.outdated()["remote"]


def test_a_connection_that_an_earlier_task_opened_counts(pipe):
    with socket.create_server(("127.0.0.1", 0)) as server, callq.TaskQueue(1) as queue:
        address = server.getsockname()
        queue.setup(lambda: setattr(socket, "kept", socket.create_connection(address))).result()
        pipe.target(name="a")(lambda: vars(socket)["kept"].sendall(b"?"))
        pipe.make(executor=queue)
    assert "uses the network" in pipe.outdated()["a"]


def test_ignored_paths_and_variables_rerun_nothing(project, make, monkeypatch):
    project.write(
        flow=IMPORTS
        + """
@pipe.target(ignore=["many", ROOT / "sized", "d/*.csv", "NUMBER", "$SECOND", "native"])
def a():
    Path("sized").read_text(), os.listdir("many"), pl.read_csv("vsc.a/d"[::-1])
    return os.environ["NUMBER"], os.getenv("SECOND"), Path("fixed.csv").read_text()"""
    )
    write_data(1, monkeypatch)
    pipe = project.load()
    make(pipe)
    write_data(2, monkeypatch)
    assert pipe.outdated() == {}
    Path("fixed.csv").write_text("")
    assert pipe.outdated() == {"a": "file `fixed.csv` changed"}
    project.edit("flow", '"many", ROOT', "ROOT")
    assert project.load().outdated() == {"a": "its `ignore` changed"}


@pytest.mark.parametrize("load", ["joblib.load('m')", "pickle.loads(Path('m').read_bytes())"])
def test_a_loaded_model_is_cached_until_its_class_changes(project, make, load):
    project.write(
        model="class Model:\n    def predict(self): return 1\ndef spare(): return 7",
        flow="import joblib, pickle\nfrom pathlib import Path\n"
        + targets({"a": load + ".predict()"}),
    )
    project.python("-c", "import pickle, model; pickle.dump(model.Model(), open('m', 'wb'))")
    make(project.load())
    project.edit("model", "7", "8")
    assert project.load().outdated() == {}
    project.edit("model", "1", "2")
    pipe = project.load()
    assert pipe.outdated() == {"a": "the code of something that it unpickled changed"}
    assert (make(pipe), pipe.read("a"), pipe.outdated()) == (["a"], 2, {})


def test_a_file_behind_a_workers_state_counts_for_every_task_that_uses_it(project, make):
    project.write(
        flow="""
            import pathlib
            @pipe.target(map={"n": [1, 2]})
            def a(n):
                state = callq.current().state
                if not hasattr(state, "model"): state.model = pathlib.Path("model").read_text()
                return state.model * n"""
    )
    pipe = project.load()
    for text in "ab":
        Path("model").write_text(text)
        make(pipe)
        assert pipe.read("a") == [text, text * 2]


def privileges():
    lines = Path("/proc/self/status").read_text().splitlines()
    return [x for x in lines if x.startswith(("NoNewPrivs", "Seccomp"))]


@pytest.mark.usefixtures("tracing")
def test_a_lent_queue_and_the_caller_are_left_as_they_were(pipe):
    def state():
        wrapped = os.stat, type(os.environ).__getitem__, socket.socket.send
        return os.getpid(), privileges(), str(wrapped), len(os.supports_fd)

    pipe.target(name="a", cue="always")(lambda: os.path.exists("data"))
    with callq.TaskQueue(1) as queue:
        before = state(), queue.submit(state).result()
        pipe.make(executor=queue)
        build(pipe)
        assert (state(), queue.submit(state).result()) == before


@pytest.mark.usefixtures("tracing")
def test_a_target_that_opts_out_gets_a_worker_without_the_filter(pipe):
    pipe.target(name="first")(lambda: privileges())
    pipe.target(name="plain", trace=False)(lambda first: privileges())
    pipe.target(name="last")(lambda plain: privileges())
    pipe.make(max_workers=1)
    assert pipe.read("first") == pipe.read("last") != pipe.read("plain") == privileges()


@pytest.mark.usefixtures("tracing")
def test_where_the_filter_is_refused_a_build_falls_back(project, monkeypatch):
    """A process tree can have one listener, as under some container runtimes."""
    reads = {"polars": READS["polars"], "computed": HIDDEN_READS["computed"]}
    project.write(flow=IMPORTS + targets(reads))
    write_data(1, monkeypatch)
    taken = "from callq.pipeline.observed.watch import tracer; assert tracer()"
    project.python("-c", f"{taken}; import flow; flow.pipe.make(max_workers=1)")
    pipe = project.load()
    assert list(pipe.outdated()) == ["computed"]
    write_data(2, monkeypatch)
    assert pipe.outdated()["polars"] == "file `d/a.csv` changed"


@pytest.mark.usefixtures("tracing")
def test_commands_are_seen_where_the_listener_may_read_only_the_worker(project):
    """That is Yama's rule, for which the listener's reads are made to fail here."""
    project.write(
        yama="""
            import subprocess
            from callq.pipeline.observed import tracer
            tracer._BOOT = tracer._BOOT.replace("main(*", '''
            from callq.pipeline.observed import seccomp
            def refuse(pid, *rest, read=seccomp.read_memory):
                if pid != int(sys.argv[-1]): raise PermissionError
                return read(pid, *rest)
            seccomp.read_memory = refuse
            main(*''')
            mine = tracer.Tracer()
            subprocess.run(["cat", "flow.py"], stdout=subprocess.DEVNULL)
            print(*(x.access.path for x in mine.events() if not x.is_worker))""",
        flow="",
    )
    assert str(project.folder / "flow.py") in project.python("yama.py")[0].split()


def listener_of(worker):
    for each in psutil.process_iter(["cmdline"]):
        words = each.info["cmdline"] or [""]
        if words[-1] == str(worker) and "observed.listener" in "".join(words):
            return each.pid
    return None


@pytest.mark.usefixtures("tracing")
def test_the_listener_outlasts_a_timeout_and_ends_with_its_worker(project):
    project.write(
        flow="""
            import os, pathlib, time
            pipe.target(name="slow", timeout=0.2)(lambda: time.sleep(100))
            pipe.target(name="a")(lambda: (os.getpid(), pathlib.Path("data").read_text()))"""
    )
    Path("data").write_text("x")
    pipe, listeners = project.load(), []

    def note(progress):
        if (progress.target, progress.state) == ("a", "built"):
            listeners.append(listener_of(pipe.read("a")[0]))

    assert pipe.make(max_workers=1, keep_going=True, progress=note).built == ["a"]
    assert "read data" in pipe.log("a") and listeners[0]
    wait_until(lambda: is_gone(listeners[0]))


@pytest.mark.usefixtures("tracing")
def test_a_worker_whose_listener_was_killed_is_replaced(pipe):
    pipe.target(name="a")(lambda: os.getpid())
    pipe.target(name="b")(lambda a: os.getpid() != a and os.path.exists(sys.executable))

    def kill(progress):
        if (progress.target, progress.state) == ("a", "built"):
            psutil.Process(listener_of(worker := pipe.read("a"))).kill()
            wait_until(lambda: is_gone(worker))

    pipe.make(max_workers=1, progress=kill)
    assert pipe.read("b") is True


def test_a_worker_that_has_other_files_cannot_be_vouched_for(project, tmp_path_factory):
    """The worker stands in for another machine, with an empty disk mounted over the project."""
    project.write(
        flow="""
            import pathlib
            pipe.target(name="large")(lambda: bytes(1_000_000))
            pipe.target(name="size")(lambda large: len(large))
            pipe.target(name="text")(lambda: pathlib.Path("data").read_text())"""
    )
    Path("data").write_text("ours")
    folder = str(project.folder)

    def move_away():
        import ctypes

        libc, new_mounts, private = ctypes.CDLL(None), 0x20000, 0x44000
        if libc.unshare(new_mounts) or libc.mount(b"none", b"/", None, private, None):
            return False
        assert libc.mount(b"none", folder.encode(), b"tmpfs", 0, None) == 0
        os.chdir(folder)
        return Path("data").write_text("theirs")

    pipe = project.load_as_script()
    with callq.TaskQueue(1) as queue:
        if not queue.submit(move_away).result():
            unavailable("mounting is not allowed")
        pipe.make(executor=queue)
    assert pipe.read("size") == 1_000_000
    assert list(pipe.outdated()) == ["text"]
    assert "whose files this process cannot see" in pipe.outdated()["text"]
