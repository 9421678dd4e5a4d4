"""Graphs, branches, files, cues and failures."""

import itertools
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from pipeline.workspace import build

import callq
from callq.pipeline import BuildFailed, DefinitionError, NotBuilt, OutdatedWarning, Progress


def constants(pipe, **values):
    for name, value in values.items():
        pipe.target(name=name)(lambda value=value: value)


def note(path, line):
    with open(path, "a") as file:
        print(line, file=file)


def tally(path, line):
    """Reading the log back makes it an input, unless the target ignores it."""
    note(path, line)
    return len(Path(path).read_text().splitlines())


def test_cross_and_map(pipe):
    constants(pipe, a=[1, 2], b=("x", "y"), c=np.array([10, 20]), empty=range(0))
    pipe.target(name="crossed", cross=("a", "b"))(lambda a, b: b * a)
    pipe.target(name="zipped", map=("a", "b"))(lambda a, b, c: (b * a, len(c)))
    pipe.target(name="both", map=("a", "b"), cross="c")(lambda a, b, c: f"{b}{a + c}")
    pipe.target(name="chained", map="crossed")(lambda crossed: crossed.upper())
    pipe.target(name="gathered")(lambda chained: chained)
    pipe.target(name="none", map="empty")(lambda empty: 1 / 0)
    build(pipe)
    assert pipe.read("crossed") == ["x", "y", "xx", "yy"]
    assert pipe.read("zipped") == [("x", 2), ("yy", 2)]
    assert pipe.read("both") == ["x11", "x21", "y12", "y22"]
    assert pipe.read("gathered") == ["X", "Y", "XX", "YY"]
    assert pipe.read("none") == []
    assert pipe.outdated() == {}


def test_only_new_branches_run(tmp_path):
    log = tmp_path / "log"

    def sweep(sizes):
        log.write_text("")
        pipe = callq.Pipeline(tmp_path / "store")
        constants(pipe, size=sizes, walkers=[1, 2])

        @pipe.target(cross=("size", "walkers"))
        def run(size, walkers):
            note(log, size + walkers)
            return size + walkers

        pipe.target(name="summary")(lambda run: run)
        build(pipe)
        return log.read_text().split(), pipe.read("summary")

    assert sweep([10, 30]) == (["11", "12", "31", "32"], [11, 12, 31, 32])
    assert sweep([10, 20, 30, 20]) == (["21", "22"] * 2, [11, 12, 21, 22, 31, 32, 21, 22])
    assert sweep([30, 10]) == ([], [31, 32, 11, 12])


@pytest.mark.parametrize(
    ("a", "complaint"),
    [
        ([1], "`a` has 1, `b` has 2"),
        ("ab", "not str"),
        ({1, 2}, "not set"),
        (5, "not int"),
        (range(10**9), "limit"),
    ],
)
def test_what_cannot_be_branched_over_fails_clearly(pipe, a, complaint):
    constants(pipe, a=a, b=[1, 2])
    pipe.target(name="c", map=("a", "b"))(lambda a, b: 0)
    with pytest.raises(BuildFailed, match=complaint):
        build(pipe)
    assert complaint in pipe.outdated()["c"]


def test_make_by_name_builds_only_what_is_needed(pipe):
    constants(pipe, a=1, other=2)
    pipe.target(name="b")(lambda a: a + 1)
    assert build(pipe, "b") == ["a", "b"]
    assert pipe.outdated() == {"other": "it has never been built"}
    with pytest.raises(NotBuilt, match="never been built"):
        pipe.read("other")
    report = pipe.make(max_workers=0)
    assert (report.built, report.skipped, report.failed) == (["other"], ["a", "b"], [])


def test_cycles_and_unknown_names_are_refused_before_anything_runs(pipe):
    constants(pipe, data=1)
    with pytest.raises(DefinitionError, match=r"no target `Data` \(did you mean `data`"):
        pipe.make("Data")
    pipe.target(name="a")(lambda b: 0)
    with pytest.raises(DefinitionError, match=r"target `a` has a parameter .* `b`"):
        pipe.make()
    pipe.target(name="b")(lambda a: 0)
    with pytest.raises(DefinitionError, match="cycle: a -> b -> a"):
        pipe.make()
    assert not pipe.store.exists()


def test_a_mistyped_parameter_stops_only_what_needs_it_and_can_be_removed(pipe):
    constants(pipe, data=1, other=2)
    pipe.target(name="typo")(lambda dta: 0)
    pipe.target(name="below")(lambda typo: 0)
    assert (build(pipe, "data"), pipe.read("data"), pipe.outdated("data")) == (["data"], 1, {})
    with pytest.raises(DefinitionError, match=r"`typo` has a parameter .* `dta`"):
        pipe.make("below")
    report = pipe.make(max_workers=0, keep_going=True)
    assert (report.built, report.failed, report.blocked) == (["other"], ["typo"], ["below"])
    assert "did you mean `data`" in str(report.failures[0].error)
    for name in ("typo", "below", "other"):
        pipe.remove(name)
    assert pipe.make().skipped == ["data"]
    with pytest.raises(DefinitionError, match="no target `typo`"):
        pipe.remove("typo")
    constants(pipe, other=2)
    assert build(pipe) == []


@pytest.mark.slow
def test_a_pipelines_seed_changes_every_stream(tmp_path):
    def draws(store, **options):
        pipe = callq.Pipeline(tmp_path / store, **options)
        pipe.target(name="a", map={"n": [1, 1]})(lambda n: random.random())
        pipe.target(name="b")(lambda: callq.current().seed)
        built = build(pipe)
        assert pipe.debug("b") == pipe.read("b")
        return built, [*pipe.read("a"), pipe.read("b")]

    plain, zero, one = (draws("store", seed=seed) for seed in (None, 0, 1))
    assert plain[0] == zero[0] == one[0] == ["a", "b"]
    assert len({*plain[1], *zero[1], *one[1]}) == 9
    assert draws("other", seed=1) == one and draws("store") == ([], plain[1])
    with pytest.raises(DefinitionError, match="seed must be a whole number"):
        callq.Pipeline(seed="1")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"map": "y"}, "not one of its parameters"),
        ({"map": "x", "cross": "x"}, "twice"),
        ({"cue": "sometimes"}, "cue must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"retries": -1}, "retries must be"),
        ({"map": {"x": {1, 2}}}, "`x` must be a list, .* not set"),
        ({"map": {"x": "ab"}}, "not str"),
        ({"cross": {"x": itertools.count()}}, "limit"),
        ({"cross": {"y": [1]}}, "not one of its parameters"),
        ({"on_error": "skip"}, "needs `map` or `cross`"),
        ({"on_error": "ignore"}, "on_error must be"),
        ({"ignore": [3]}, "ignore takes"),
        ({"name": None}, "with a name"),
    ],
)
def test_bad_options_are_refused(pipe, options, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        pipe.target(**{"name": "a"} | options)(lambda x: 0)


def test_a_repeated_name_is_refused_unless_a_cell_is_run_again(pipe):
    cell = "@pipe.target\ndef a(): return {}\n"
    namespace = {"pipe": pipe, "__name__": "__main__"}
    for number in (1, 2):
        exec(cell.format(number), namespace)
        assert (build(pipe), pipe.read("a")) == (["a"], number)
    with pytest.raises(DefinitionError, match="already a target `a`"):
        exec(cell * 2, namespace)


def test_targets_and_branches_run_side_by_side(pipe, queue, tmp_path):
    def meet(place, name):
        (tmp_path / f"{place}-{name}").touch()
        while len(list(tmp_path.glob(f"{place}-*"))) < 2:
            time.sleep(0.01)
        return os.getpid()

    waits = {"timeout": 60, "ignore": tmp_path}
    pipe.target(name="a", **waits)(lambda: meet("targets", "a"))
    pipe.target(name="b", **waits)(lambda: meet("targets", "b"))
    pipe.target(name="n")(lambda a, b: [a, b])
    pipe.target(name="c", map="n", **waits)(lambda n: meet("branches", n))
    pipe.make(executor=queue)
    assert len({os.getpid(), *pipe.read("c")}) == 3


@pytest.mark.parametrize("backend", ["subprocess", "thread", "inline"])
def test_a_large_input_reaches_every_branch_unaltered(pipe, backend):
    pipe.target(name="big")(lambda: bytearray(1_000_000))
    constants(pipe, n=[1, 2, 3])

    @pipe.target(map="n")
    def total(big, n):
        big[n] = n
        return sum(big)

    pipe.make(max_workers=1, backend=backend)
    assert pipe.read("total") == [1, 2, 3]


def test_a_failure_costs_only_what_depends_on_it(pipe, queue, tmp_path):
    broken, log = tmp_path / "broken", tmp_path / "log"
    broken.touch()
    constants(pipe, n=[1, 2, 3])

    @pipe.target(map="n")
    def risky(n):
        if n == 2 and broken.exists():
            raise ValueError("no twos")
        return n

    pipe.target(name="each", map="risky")(lambda risky: note(log, risky) or risky)
    pipe.target(name="total")(lambda each: sum(each))
    pipe.target(name="apart")(lambda n: len(n))
    with pytest.raises(
        BuildFailed, match=r"(?s)`risky` failed for n=2.*test_make.py.*in risky.*no twos"
    ) as info:
        pipe.make(executor=queue)
    report = info.value.report
    assert (report.built, report.failed) == (["n", "apart"], ["risky"])
    assert report.skipped == report.blocked == ["each", "total"]
    assert isinstance(info.value.__cause__, ValueError)
    assert sorted(log.read_text().split()) == ["1", "3"]
    assert pipe.outdated()["risky"] == "its last build failed or did not finish"
    assert pipe.make(executor=queue, keep_going=True).failed == ["risky"]
    broken.unlink()
    assert pipe.make(executor=queue).built == ["risky", "each", "total"]
    assert (log.read_text().split()[2:], pipe.read("total")) == (["2"], 6)


def test_an_error_of_the_users_class_leaves_that_class_alone(pipe, queue):
    class Refusal(Exception):
        def __str__(self):
            return "not today"

    @pipe.target
    def refuse():
        raise Refusal

    method = Refusal.__str__
    (failure,) = pipe.make(executor=queue, keep_going=True).failures
    assert type(failure.error) is Refusal and Refusal.__str__ is method


@pytest.mark.parametrize("cue", ["changed", "always"])
def test_a_failure_leaves_the_last_good_value_with_a_warning(project, cue):
    project.write(
        flow=f"""
            @pipe.target(file=True)
            def path(): return "number"
            @pipe.target(cue={cue!r})
            def a({"path" * (cue == "changed")}):
                with open("number") as file: return int(file.read())
            @pipe.target
            def b(a): return a"""
    )
    pipe = project.load()
    Path("number").write_text("1")
    build(pipe)
    Path("number").write_text("one")
    build(pipe, keep_going=True)
    for name in "ab":
        with pytest.warns(OutdatedWarning, match="failed|upstream `a`"):
            assert pipe.read(name) == 1
    pipe.prune()
    with pytest.warns(OutdatedWarning):
        assert pipe.read("a") == 1


def test_read_warns_of_an_outdated_value(project):
    project.write(flow="@pipe.target\ndef a(): return 10")
    build(project.load())
    project.edit("flow", "10", "20")
    with pytest.warns(OutdatedWarning, match="its code changed"):
        assert project.load().read("a") == 10


@pytest.mark.slow
def test_timeouts_crashes_retries_and_unstorable_values(pipe, tmp_path):
    def flaky(name):
        if tally(tmp_path / name, "") < 3:
            raise ConnectionError
        return "at last"

    pipe.target(name="slow", timeout=0.2)(lambda: time.sleep(100))
    pipe.target(name="crash")(lambda: os._exit(3))
    pipe.target(name="lazy")(lambda: (n for n in ()))
    pipe.target(name="patient", retries=2)(lambda: flaky("patient"))
    pipe.target(name="hasty", retries=1)(lambda: flaky("hasty"))
    report = pipe.make(max_workers=2, keep_going=True)
    assert {failure.target: type(failure.error) for failure in report.failures} == {
        "slow": callq.TaskTimeout,
        "crash": callq.WorkerCrashed,
        "lazy": callq.SerializationError,
        "hasty": ConnectionError,
    }
    assert pipe.read("patient") == "at last"


def test_debugging_inline_goes_on_without_timeouts(pipe, caplog):
    pipe.target(name="pid", timeout=5)(lambda: os.getpid())
    build(pipe)
    assert pipe.read("pid") == os.getpid()
    assert "without its timeout" in caplog.text


def test_other_workers_that_cannot_be_stopped_refuse_a_timeout(pipe):
    pipe.target(name="limited", timeout=5)(lambda: 1)
    pipe.target(name="free")(lambda: 2)
    report = pipe.make(backend="thread", keep_going=True)
    assert (report.built, report.failed) == (["free"], ["limited"])
    assert isinstance(report.failures[0].error, callq.Unsupported)


def test_ctrl_c_ends_an_inline_build(pipe):
    constants(pipe, n=[1, 2, 3])
    pipe.target(name="each", map="n")(lambda n: n == 2 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        build(pipe)
    events = []
    with pytest.raises(KeyboardInterrupt):
        build(pipe, progress=events.append)
    assert events[-1] == Progress("each", "running", 0, 2)


def test_cues(project):
    project.write(
        flow="""
            @pipe.target(cue="always")
            def clock(): return 10
            @pipe.target
            def follower(clock): return clock
            @pipe.target(cue="never")
            def frozen(clock): return clock + 100"""
    )
    assert build(project.load()) == ["clock", "follower", "frozen"]
    assert project.load().outdated().keys() == {"clock", "follower"}
    assert build(project.load()) == ["clock"]
    project.edit("flow", "10", "20")
    pipe = project.load()
    assert (build(pipe), pipe.read("frozen")) == (["clock", "follower"], 110)


def test_files_count_by_their_contents(project):
    project.write(
        flow="""
            from pathlib import Path
            @pipe.target(file=True)
            def source(): return ["a.txt", Path("b.txt")]
            @pipe.target(map="source", file=True)
            def copy(source):
                with open("log", "a") as log: print(source, file=log)
                Path(f"{source}.out").write_text(Path(source).read_text().strip())
                return f"{source}.out"
            @pipe.target
            def joined(copy): return "".join(Path(path).read_text() for path in copy)"""
    )
    pipe, a, b = project.load(), Path("a.txt"), Path("b.txt")
    a.write_text("a")
    b.write_text("b")
    build(pipe)
    a.touch()
    assert build(pipe) == []
    before = a.stat()
    a.write_text("c")
    os.utime(a, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert pipe.outdated()["source"] == "file `a.txt` changed"
    assert (build(pipe), pipe.read("joined")) == (["source", "copy", "joined"], "cb")
    assert Path("log").read_text().split() == ["a.txt", "b.txt", "a.txt"]
    Path("b.txt.out").unlink()
    assert pipe.outdated()["copy"] == "file `b.txt.out` is missing"
    assert build(pipe) == ["copy"]
    b.unlink()
    with pytest.raises(BuildFailed, match=r"`b\.txt`, which cannot be read"):
        build(pipe)


@pytest.mark.parametrize("cue", ["changed", "never"])
def test_a_folder_counts_by_all_that_is_in_it(pipe, tmp_path, cue):
    pipe.target(name="folder", file=True, cue=cue)(lambda: tmp_path)
    pipe.target(name="names")(lambda folder: sorted(p.name for p in folder.glob("in/*")))
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a").touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    build(pipe)
    assert build(pipe) == []
    (tmp_path / "in" / "a").rename(tmp_path / "in" / "b")
    build(pipe)
    assert pipe.read("names") == ["b"]


def test_paths_that_are_passed_on_are_still_tracked(pipe, tmp_path):
    folder, log = tmp_path / "in", tmp_path / "log"
    folder.mkdir()
    for name in "ab":
        (folder / name).write_text(name)
    pipe.target(name="folder", file=True)(lambda: folder)
    pipe.target(name="entry")(lambda folder: [{"path": p} for p in sorted(folder.iterdir())])
    pipe.target(name="text", map="entry", ignore=log)(
        lambda entry: (entry["path"].read_text(), tally(log, ""))
    )
    build(pipe)
    (folder / "a").write_text("c")
    build(pipe)
    assert pipe.read("text") == [("c", 3), ("b", 2)]


def test_a_set_of_paths_is_tracked(pipe, tmp_path):
    path = tmp_path / "data"
    path.write_text("old")
    pipe.target(name="data", file=True)(lambda: {path})
    build(pipe)
    path.write_text("new")
    assert pipe.outdated() == {"data": f"file `{path}` changed"}


def test_a_large_file_is_read_again_after_any_write(pipe, tmp_path, monkeypatch):
    monkeypatch.setattr("callq.pipeline.filesystem._SETTLED_NS", 0)
    path = tmp_path / "large"
    path.write_bytes(bytes(1 << 20))
    pipe.target(name="large", file=True)(lambda: path)
    build(pipe)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"x" * (1 << 20))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert build(pipe) == ["large"]


def test_an_input_edited_during_the_build_is_not_trusted(pipe, tmp_path):
    path = tmp_path / "data"
    path.write_text("old")
    pipe.target(name="data", file=True)(lambda: path)
    pipe.target(name="text")(lambda data: data.write_text("new") and data.read_text())
    with pytest.raises(BuildFailed, match="changed while the pipeline ran"):
        build(pipe)


def test_progress_is_reported_as_branches_end(pipe):
    constants(pipe, n=[1, 2])
    pipe.target(name="each", map="n")(lambda n: n)
    build(pipe, "n")
    events = []
    build(pipe, progress=events.append)
    assert events == [
        Progress("n", "skipped", 0, 0),
        Progress("each", "running", 0, 2),
        Progress("each", "running", 1, 2),
        Progress("each", "built", 2, 2),
    ]


def test_a_build_within_its_own_build_is_refused_rather_than_left_waiting(pipe, tmp_path):
    store = pipe.store
    pipe.target(name="again")(lambda: callq.Pipeline(store).make())
    with pytest.raises(BuildFailed, match="within its own build"):
        build(pipe)


def test_a_target_that_reads_its_own_pipeline_is_never_cached(pipe):
    constants(pipe, a=1)
    build(pipe)
    pipe.target(name="b")(lambda: pipe.read("a"))
    build(pipe)
    assert "cannot use its pipeline" in pipe.outdated()["b"]


def test_equal_inputs_are_separate_branches_and_keep_their_values(project):
    def draws(sizes):
        target = f"pipe.target(name='a', map={{'n': {sizes}}})(lambda n: random.random())"
        project.write(flow=f"import random\n{target}")
        return project.load()

    build(pipe := draws([7]))
    (first,) = pipe.read("a")
    build(pipe := draws([7, 8, 7, 7]))
    values = pipe.read("a")
    assert values[0] == first and len(set(values)) == 4
    pipe = draws([8, 7, 7])
    assert (build(pipe), pipe.read("a")) == ([], [values[1], first, values[2]])


@pytest.mark.slow
def test_debug_has_the_seed_of_the_repeat_that_failed(pipe):
    def seed(n):
        if callq.current().seed not in good:
            raise ValueError(callq.current().seed)

    good = []
    pipe.target(map={"n": [1, 1]})(seed)
    first, second = pipe.make(max_workers=0, keep_going=True).failures
    good.append(first.error.args[0])
    build(pipe, keep_going=True)
    with pytest.raises(ValueError, match=str(second.error)):
        pipe.debug("seed")
