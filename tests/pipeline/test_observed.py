"""What a task reads is an input, whoever reads it, and nothing else is."""

import os
import shutil
import socket
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from pipeline.reads import HIDDEN_READS, IMPORTS, READS, targets, write_data
from pipeline.workspace import build
from support import unavailable, wait_until

import callq
from callq.pipeline import OutdatedWarning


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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_copy_follows_its_own_files_beside_the_project_too(project):
    body = "(pathlib.Path(__file__).parent.parent / 'data').read_text()"
    project.write(
        **{
            "one/src/flow": "import callq, pathlib\npipe = callq.Pipeline()\n"
            + targets({"a": body})
        }
    )
    Path("one/data").write_text("a")
    project.callq("make", "one/src/flow.py", "--workers", "0")
    shutil.copytree("one", "two")
    assert project.callq("outdated", "two/src/flow.py")[0] == ""
    Path("two/data").write_text("b")
    assert "two/data" in project.callq("outdated", "two/src/flow.py")[0]


def test_an_input_is_not_taken_for_the_tasks_own_file(project, make):
    project.write(
        flow="""
            import contextlib, pathlib, tempfile
            @pipe.target
            def created_if_new():
                with contextlib.suppress(FileExistsError): open("data", "x").close()
                return pathlib.Path("data").read_text()
            @pipe.target
            def namesake():
                with tempfile.TemporaryDirectory() as folder: pathlib.Path(folder, "data").touch()
                return pathlib.Path("data").read_text()
            @pipe.target
            def appendable():
                with open("data", "a+") as file: return file.seek(0) or file.read()"""
    )
    Path("data").write_text("a")
    pipe = project.load()
    names = make(pipe)
    assert pipe.outdated() == {}
    Path("data").write_text("b")
    assert pipe.outdated() == dict.fromkeys(names, "file `data` changed")


def test_tasks_on_threads_keep_their_reads_apart(project):
    project.write(
        flow="""
            import pathlib, threading
            both = threading.Barrier(2)
            @pipe.target(map={"name": ["a", "b"]})
            def text(name):
                both.wait(30)
                text = pathlib.Path(name).read_text()
                both.wait(30)
                return text"""
    )
    for name in "ab":
        Path(name).touch()
    pipe = project.load()
    pipe.make(max_workers=2, backend="thread")
    assert [x for x in pipe.log().splitlines() if "read" in x] == ["  read a", "  read b"]


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_workers_thousandth_task_is_watched_like_its_first(pipe, monkeypatch):
    pipe.target(name="a", map={"n": range(1200)})(lambda n: f"FLAG_{n}" in os.environ)
    pipe.make(max_workers=1)
    monkeypatch.setenv("FLAG_1199", "")
    assert pipe.outdated() == {"a": "environment variable `FLAG_1199` changed"}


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


@pytest.mark.slow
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


@pytest.mark.slow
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
    assert pipe.outdated() == {"a": "the code of something that it loaded by name changed"}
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
