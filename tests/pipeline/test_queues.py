"""A queue for each target: when it is open, and when a result depends on it."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from remote.servers import SlurmCluster, start_sshd
from support import is_gone, require_package, wait_until

import callq
from callq.pipeline import DefinitionError

FLOW = """
import json, os, subprocess, time
from functools import partial
def gpu():
    with open("opened.txt", "a") as log: print("gpu", file=log)
    return callq.TaskQueue(1, env={"DEVICE": "0"})
pipe = callq.Pipeline(queues={"gpu": gpu})
"""
DOUBT = "its queue `gpu` may set a variable that it uses; `make` will look"


def openings():
    return len(Path("opened.txt").read_text().split()) if Path("opened.txt").exists() else 0


def make(pipe, **options):
    return pipe.make(max_workers=1, **options).built


def take_env_from_a_file(project, text):
    project.edit("flow", '{"DEVICE": "0"}', "json.load(file)")
    project.edit("flow", "return callq", "with open('env.json') as file: return callq")
    Path("env.json").write_text(text)


@pytest.fixture(autouse=True)
def no_device(monkeypatch):
    monkeypatch.delenv("DEVICE", raising=False)


@pytest.mark.slow
def test_a_target_that_read_its_queues_variable_has_the_function_as_code(project, monkeypatch):
    project.write(
        flow=FLOW
        + """
@pipe.target(on="gpu")
def heavy(): return os.getenv("DEVICE")
@pipe.target(on="gpu")
def plain(): return os.getenv("SITE")
@pipe.target
def report(heavy): return heavy, os.getenv("DEVICE")"""
    )
    assert make(pipe := project.load()) == ["heavy", "plain", "report"]
    assert pipe.read("report") == ("0", None)
    monkeypatch.setenv("DEVICE", "7")
    assert (list(pipe.outdated()), make(pipe), openings()) == (["report"], ["report"], 1)
    project.edit("flow", '"0"', '"1"')
    reasons = project.load().outdated("heavy", "plain")
    assert reasons == {"heavy": "its queue `gpu` changed", "plain": DOUBT}
    assert make(pipe := project.load()) == ["heavy", "report"] and pipe.read("heavy") == "1"
    project.edit("flow", "TaskQueue(1", "TaskQueue(2")
    assert make(project.load()) == ["heavy"]
    project.edit("flow", 'TaskQueue(2, env={"DEVICE": "1"', 'TaskQueue(1, env={"DEVICE": "0"')
    assert (make(pipe := project.load()), pipe.read("heavy"), openings()) == ([], "0", 3)
    project.edit("flow", '(on="gpu")', "")
    assert make(pipe := project.load()) == ["heavy", "report"] and pipe.read("heavy") == "7"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "body", "expected"),
    [
        ("{'DEVICE': '0'}", "os.getenv('DEVICE')", "0"),
        ("dict(DEVICE='0', OTHER='1')", "dict(os.environ).get('DEVICE')", "0"),
        ("lambda i: {'DEVICE': i}", "subprocess.check_output('echo $DEVICE', shell=True)", b"0\n"),
        ("{'TZ': 'XXX-3'}", "time.localtime(0).tm_zone", "XXX"),
    ],
)
@pytest.mark.parametrize("form", ["partial(callq.TaskQueue, 1, env={})", "lambda: open_with({})"])
def test_moving_to_a_queue_reruns_only_those_that_use_its_variables(
    project, tracing, form, env, body, expected
):
    project.write(
        flow=f"""
            import os, subprocess, time
            from functools import partial
            def open_with(env): return callq.TaskQueue(1, env=env)
            pipe = callq.Pipeline(queues={{"gpu": {form.format(env)}}})
            pipe.target(name="user", on="default")(lambda: {body})
            pipe.target(name="other", on="default", ignore="TZ")(lambda: os.getenv("SITE"))"""
    )
    make(project.load())
    project.edit("flow", 'on="default"', 'on="gpu"')
    shows_env = form.startswith("partial") and not env.startswith("lambda")
    assert list((pipe := project.load()).outdated()) == ["user"] + ["other"] * (not shows_env)
    assert (make(pipe), pipe.read("user"), make(pipe), pipe.outdated()) == (
        ["user"],
        expected,
        [],
        {},
    )


def test_moving_a_target_that_used_no_variable_opens_nothing(project):
    project.write(flow=FLOW + "pipe.target(name='a', on='default')(lambda: 1)")
    make(project.load())
    project.edit("flow", "'default'", "'gpu'")
    assert (make(project.load()), openings()) == ([], 0)


def test_a_variable_that_is_neither_spelled_out_nor_seen_counts(project):
    project.write(flow=FLOW + "pipe.target(name='a', on='default')(lambda: time.tzname[0])")
    take_env_from_a_file(project, '{"TZ": "XXX-3"}')
    make(project.load())
    project.edit("flow", "'default'", "'gpu'")
    assert ((pipe := project.load()).outdated(), openings()) == ({"a": DOUBT}, 0)
    assert (make(pipe), pipe.read("a"), make(pipe), openings()) == (["a"], "XXX", [], 1)


@pytest.mark.slow
def test_prune_keeps_the_value_of_the_pipelines_queue_after_a_stand_in(tmp_path):
    own = partial(callq.TaskQueue, 1, env={"DEVICE": "0"})
    pipe = callq.Pipeline(tmp_path, queues={"default": own})
    pipe.target(name="a")(lambda: os.getenv("DEVICE"))
    assert pipe.make().built == make(pipe) == ["a"]
    pipe.prune()
    assert (pipe.outdated(), pipe.read("a")) == ({}, "0")


def test_a_result_of_a_stand_in_is_not_doubted_until_the_function_is_edited(project, queue):
    project.write(flow=FLOW + "pipe.target(name='a', on='gpu')(lambda: os.getenv('SITE'))")
    (pipe := project.load()).make(executor={"gpu": queue})
    assert (pipe.outdated(), openings()) == ({}, 0)
    project.edit("flow", "DEVICE", "SITE")
    assert project.load().outdated() == {"a": DOUBT}


@pytest.mark.slow
def test_a_stand_in_of_long_ago_does_not_hide_a_change_of_what_the_function_read(project, queue):
    project.write(flow=FLOW + "pipe.target(name='a', on='gpu')(lambda: os.getenv('SITE'))")
    take_env_from_a_file(project, "{}")
    (pipe := project.load()).make(executor={"gpu": queue})
    assert (make(pipe), pipe.outdated(), openings()) == ([], {}, 1)
    Path("env.json").write_text('{"SITE": "x"}')
    assert (pipe.outdated(), make(pipe), pipe.read("a")) == ({"a": DOUBT}, ["a"], "x")


@pytest.mark.slow
def test_a_value_that_a_target_is_given_may_read_a_variable_for_it(project, monkeypatch):
    monkeypatch.delenv("TZ", raising=False)
    project.write(
        flow=FLOW.replace('"DEVICE": "0"', '"TZ": "XXX-3"')
        + """
from datetime import datetime
import numpy
pipe.target(name="when")(lambda: datetime(1970, 1, 2))
pipe.target(name="array")(lambda: numpy.zeros(1))
pipe.target(name="seconds", on="default")(lambda when: when.timestamp())
pipe.target(name="size", on="default")(lambda array: array.size)"""
    )
    make(project.load())
    for name in "seconds", "size":
        project.edit("flow", f'"{name}", on="default"', f'"{name}", on="gpu"')
    assert (pipe := project.load()).outdated() == {"seconds": DOUBT, "size": DOUBT}
    assert (make(pipe), pipe.outdated()) == (["seconds", "size"], {})
    assert pipe.read("seconds") == 21 * 3600


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_function_that_cannot_be_followed_is_called_on_every_build(project):
    project.write(flow=FLOW + "pipe.target(name='a', on='gpu')(lambda: os.getenv('DEVICE'))")
    project.edit("flow", '"0"', "eval('str(0)')")
    assert (make(pipe := project.load()), make(pipe), openings()) == (["a"], [], 2)
    assert pipe.read("a") == "0"
    cause = "every `make` must look at its queue `gpu`, because helper `gpu` uses `eval`"
    assert pipe.outdated() == {"a": cause}


@pytest.mark.slow
def test_what_a_queues_function_read_counts(project, monkeypatch):
    project.write(
        flow=FLOW + "pipe.target(name='a', on='gpu')(lambda: os.getenv('DEVICE'))",
    )
    project.edit("flow", '{"DEVICE": "0"}', "json.loads(Path(os.environ['FILE']).read_text())")
    project.edit("flow", "def gpu", "from pathlib import Path\ndef gpu")
    pipe = project.load()
    for file, text, built, value in [
        ("one", "{}", ["a"], None),
        ("one", '{"DEVICE": "1"}', ["a"], "1"),
        ("one", '{"DEVICE":   "1"}', [], "1"),
        ("one", '{"DEVICE": "2"}', ["a"], "2"),
        ("two", '{"DEVICE": "3"}', ["a"], "3"),
    ]:
        Path(file).write_text(text)
        monkeypatch.setenv("FILE", file)
        assert (make(pipe), pipe.read("a"), make(pipe)) == (built, value, [])
    assert openings() == 5


@pytest.mark.slow
def test_functions_that_keep_count_of_their_calls_are_not_edited_by_them(tmp_path):
    calls = []

    def gpu():
        calls.append(len(calls))
        return callq.TaskQueue(1, env={"DEVICE": "0"})

    pipe = callq.Pipeline(tmp_path, queues={"gpu": gpu, "later": gpu})
    pipe.target(name="a", on="gpu")(lambda: os.environ["DEVICE"])
    pipe.target(name="b", on="later")(lambda a: os.environ["DEVICE"])
    assert make(pipe) == make(pipe, force=True) == ["a", "b"]
    assert (make(pipe), calls) == ([], [0, 1, 2, 3])


def test_a_backends_key_and_a_librarys_connection_are_not_code(project):
    project.write(
        flow="""
            import os, zmq
            from functools import partial
            from callq_backends.launchers import Slurm
            from callq_backends.zmq import ZmqBackend
            def open_with(backend, client): return callq.TaskQueue(1, env={"DEVICE": "0"})
            backend = ZmqBackend(launcher=Slurm(setup="module load tool/1"))
            client = zmq.Context.instance()
            pipe = callq.Pipeline(queues={"gpu": partial(open_with, backend, client)})
            pipe.target(name="a", on="gpu")(lambda: os.getenv("DEVICE"))"""
    )
    assert (make(project.load()), project.load().outdated()) == (["a"], {})
    project.edit("flow", "tool/1", "tool/2")
    assert project.load().outdated() == {"a": "its queue `gpu` changed"}


@pytest.mark.slow
def test_a_variable_that_an_initializer_set_is_never_cached(tmp_path):
    start = partial(callq.TaskQueue, 1, initializer=lambda: os.environ.update(DEVICE="0"))
    pipe = callq.Pipeline(tmp_path, queues={"default": start})
    pipe.target(name="a")(lambda: os.environ["DEVICE"])
    assert pipe.make().built == pipe.make().built == ["a"]


@pytest.mark.slow
def test_queues_run_side_by_side_and_are_open_only_while_needed(project):
    project.write(
        flow=FLOW
        + """
def until(test):
    deadline = time.monotonic() + 60
    while not test():
        assert time.monotonic() < deadline
        time.sleep(0.01)
def meet(mine, theirs):
    open(mine, "w").close()
    until(lambda: os.path.exists(theirs))
    return os.getpid()
@pipe.target
def first(): return os.path.exists("opened.txt")
@pipe.target(on="gpu")
def left(first): return meet("left", "right")
@pipe.target
def right(first): return meet("right", "left")
@pipe.target
def broken(left): return 1 / 0
@pipe.target
def last(left, broken=None, right=None): ...
@pipe.target
def after(left): until(lambda: not os.path.exists(f"/proc/{left}"))
@pipe.target(on="gpu")
def never(last, after): ..."""
    )
    report = (pipe := project.load()).make(max_workers=2, keep_going=True)
    assert (report.failed, report.blocked) == (["broken"], ["last", "never"])
    assert "after" in report.built and openings() == 1
    with pytest.warns(callq.pipeline.OutdatedWarning):
        assert pipe.read("first") is False


@pytest.mark.slow
def test_one_queue_has_two_names_only_if_it_is_lent(project):
    project.write(
        flow="""
            import functools, os
            one = functools.cache(lambda: callq.TaskQueue(1))
            pipe = callq.Pipeline(queues={"gpu": one, "big": one})
            pipe.target(name="a", on="gpu")(lambda: os.getpid())
            pipe.target(name="b", on="big")(lambda a: os.getpid())"""
    )
    (failure,) = (pipe := project.load()).make(keep_going=True).failures
    assert type(failure.error) is DefinitionError and "must make a new queue" in str(failure.error)
    with callq.TaskQueue(1) as q:
        assert pipe.make(executor={"gpu": q, "big": q}, force=True).built == ["a", "b"]
    assert pipe.read("a") == pipe.read("b")


@pytest.mark.slow
def test_lent_queues_stand_in_by_name_and_stay_open(project):
    project.write(
        flow=FLOW
        + """
pipe.target(name="device", on="gpu")(lambda: os.getenv("DEVICE"))
for name in ("default", "gpu", "big"): pipe.target(name=name, on=name)(lambda: os.getpid())"""
    )
    pipe = project.load()
    make_device = partial(pipe.make, "device")
    assert make_device().built == ["device"]
    with callq.TaskQueue(1) as cpu, callq.TaskQueue(1, env={"DEVICE": "0"}) as gpu:
        report = pipe.make(executor={"default": cpu, "gpu": gpu, "big": cpu})
        assert report.built == ["default", "gpu", "big"] and openings() == 1
        pids = [each.submit(os.getpid).result() for each in (cpu, gpu, cpu)]
        assert [pipe.read(name) for name in report.built] == pids
        assert make_device(executor={"gpu": cpu}).built == ["device"]
    assert (make_device().built, pipe.read("device")) == ([], "0")


def test_a_check_warns_of_an_unknown_queue_until_it_has_been_lent(pipe, queue, caplog):
    pipe.target(name="a", on="big")(lambda: 1)
    assert (list(pipe.outdated()), pipe.status()) == (["a"], {"a": "outdated"})
    assert caplog.text.count("`a` is on a queue that the pipeline does not have: `big`") == 2
    pipe.make(executor={"big": queue})
    pipe.prune()
    caplog.clear()
    assert (pipe.outdated(), caplog.text) == ({}, "")


def test_mistakes_with_queues_are_refused_before_anything_runs(tmp_path, queue):
    pipe = callq.Pipeline(tmp_path / "store", queues={"gpu": callq.TaskQueue})
    pipe.target(name="a")(lambda: 1)
    pipe.target(name="b", on="GPU")(lambda a: 1)
    for action, complaint in [
        (pipe.make, r"`b` is on a queue .* `GPU` \(did you mean `gpu`"),
        (partial(pipe.make, keep_going=True), "`b` is on a queue"),
        (partial(pipe.make, "a", executor={"gup": queue}), "executor's queue `gup`"),
        (partial(pipe.make, "a", executor={"gpu": callq.TaskQueue}), "executor must be"),
        (partial(pipe.make, "a", executor={"default": queue}, max_workers=1), "either"),
        (partial(callq.Pipeline, queues={"gpu": queue}), "functions that make"),
        (partial(callq.Pipeline, queues=["gpu"]), "must map names"),
        (partial(pipe.target, lambda: 1, name="c", on=queue), "on is the name"),
    ]:
        with pytest.raises(DefinitionError, match=complaint):
            action()
    assert not pipe.store.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("body", "error"), [("1 / 0", ZeroDivisionError), ("0", DefinitionError)])
def test_a_queue_that_cannot_be_opened_fails_only_its_own_targets(project, body, error):
    project.write(
        flow=FLOW.replace("return callq", f"return {body}  # callq")
        + """
pipe.target(name="a", on="gpu", map={"n": [1, 2]})(lambda n: n)
pipe.target(name="b", on="gpu")(lambda: 1)
pipe.target(name="c")(lambda: 1)
pipe.target(name="d")(lambda a: 1)"""
    )
    report = (pipe := project.load()).make(max_workers=0, keep_going=True)
    assert (report.built, report.failed, report.blocked) == (["c"], ["a", "b"], ["d"])
    assert {type(each.error) for each in report.failures} == {error} and openings() == 1
    assert "opening the queue `gpu`" in pipe.log("b")
    project.edit("flow", f"{body}  # ", "")
    assert make(project.load()) == ["a", "b", "d"]


@pytest.mark.slow
def test_ctrl_c_ends_the_workers_of_every_queue(project):
    project.write(
        flow=FLOW
        + """
def stall(n):
    if n: open(f"{os.getpid()}.pid", "w").close()
    while n and os.path.exists("stall"): time.sleep(0.01)
for name in ("default", "gpu"): pipe.target(name=name, on=name, map={"n": [0, 1]})(stall)"""
    )
    Path("stall").touch()
    with project.start("-m", "callq", "make", "flow.py", "--workers", "1") as process:
        try:
            wait_until(lambda: len(list(Path().glob("*.pid"))) == 2)
            wait_until(lambda: (project.store / "journal").read_text().count('"result"') == 2)
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130
    wait_until(lambda: all(is_gone(int(each.stem)) for each in Path().glob("*.pid")))
    Path("stall").unlink()
    events = []
    project.load().make(max_workers=1, progress=events.append)
    assert {each.target: each.total for each in events} == {"default": 1, "gpu": 1}


def test_a_named_queue_is_shared_with_others_so_it_is_not_traced(tmp_path, tracing):
    def tracer():
        return int(Path("/proc/self/status").read_text().partition("TracerPid:")[2].split()[0])

    functions = {"own": partial(callq.TaskQueue, 1)}
    functions["named"] = partial(callq.TaskQueue, 1, name=f"test-{os.getpid()}")
    pipe = callq.Pipeline(tmp_path, queues=functions)
    for name in functions:
        pipe.target(name=name, on=name)(tracer)
    pipe.make()
    assert pipe.read("own") and not pipe.read("named")


SLURM = """
import os, subprocess
from callq_backends.launchers import Slurm
from callq_backends.zmq import ZmqBackend
def cluster():
    launcher = Slurm(setup="PATH=$PWD/v1:$PATH")
    return callq.TaskQueue(1, backend=ZmqBackend(launcher=launcher), env={"UNIT": "lines"})
pipe = callq.Pipeline(queues={"cluster": cluster})
def shell(command): return subprocess.check_output(command, shell=True, text=True).strip()
@pipe.target(on="cluster")
def count(): return shell("echo $(wc -l < data) $UNIT")
@pipe.target(on="cluster")
def version(): return shell("aligner")
@pipe.target(on="cluster", ignore="SLURM_*")
def job(): return os.getenv("SLURM_JOB_ID")
@pipe.target
def report(count, version, job): return count, version, bool(job), os.getenv("SLURM_JOB_ID")
"""


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_shell_step_on_slurm_is_cached_beside_a_local_queue(
    project, tracing, tmp_path_factory, monkeypatch
):
    def build():
        argv = [*slurm.host.prefix, sys.executable, "-m", "callq", "make", "flow.py"]
        lines = subprocess.check_output(argv, text=True, timeout=100).splitlines()
        wait_until(lambda: not slurm.jobs())
        return {line.split()[1] for line in lines if line.startswith("built")}

    def read():
        return callq.pipeline.Results(project.store).read("report")

    def submitted():
        return len(slurm.ask("squeue", "--noheader", "--states=all"))

    project.write(flow=SLURM)
    Path("data").write_text("a\nb\n")
    for name in ("v1", "v2"):
        Path(name).mkdir()
        Path(name, "aligner").write_text(f"#!/bin/sh\necho {name}\n")
        Path(name, "aligner").chmod(0o755)
    with ExitStack() as resources:
        slurm = SlurmCluster(resources, tmp_path_factory.mktemp("slurm"))
        monkeypatch.setenv("SLURM_CONF", str(slurm.conf))
        assert build() == {"count", "version", "job", "report"}
        assert read() == ("2 lines", "v1", True, None)
        assert (build(), submitted()) == (set(), 1)
        Path("data").write_text("a\nb\nc\n")
        assert (build(), read()[0], submitted()) == ({"count", "report"}, "3 lines", 2)
        project.edit("flow", "v1", "v2")
        assert (build(), read()[1]) == ({"count", "version", "report"}, "v2")


REMOTE = """
import os, subprocess
def over_ssh():
    from callq_backends.launchers import SSH
    from callq_backends.zmq import ZmqBackend
    return ZmqBackend(launcher=SSH("one", options=["-F", "ssh/ssh config"]))
def on_dask():
    from callq_backends.dask import DaskBackend
    from distributed import Client
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    return DaskBackend(Client(processes=False, **options))
def remote():
    with open("opened.txt", "a") as log: print("remote", file=log)
    return callq.TaskQueue(1, backend=BACKEND(), env={"UNIT": "lines"})
pipe = callq.Pipeline(queues={"remote": remote})
@pipe.target(on="remote")
def count(): return subprocess.check_output("echo $(wc -l < data) $UNIT", shell=True, text=True)
@pipe.target
def report(count): return count.strip(), os.getenv("UNIT")
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["over_ssh", "on_dask"])
def test_a_shell_step_is_cached_over_ssh_and_on_dask(project, tracing, backend):
    def build():
        argv = [sys.executable, "-m", "callq", "make", "flow.py"]
        lines = subprocess.check_output(argv, text=True, timeout=100).splitlines()
        built = [line.split()[1] for line in lines if line.startswith("built")]
        return built, callq.pipeline.Results(project.store).read("report"), openings()

    project.write(flow=REMOTE.replace("BACKEND", backend))
    Path("data").write_text("a\nb\n")
    with ExitStack() as resources:
        if backend == "over_ssh":
            Path("ssh").mkdir()
            start_sshd(resources, Path("ssh").absolute())
        else:
            require_package("distributed")
        assert build() == (["count", "report"], ("2 lines", None), 1)
        assert build() == ([], ("2 lines", None), 1)
        Path("data").write_text("a\nb\nc\n")
        assert build() == (["count", "report"], ("3 lines", None), 2)


@pytest.mark.slow
def test_a_check_does_not_vouch_for_variables_that_come_from_a_file(project):
    project.write(flow=FLOW + "pipe.target(name='a', on='gpu')(lambda: os.getenv('DEVICE'))")
    take_env_from_a_file(project, "{}")
    make(project.load())
    for before, device in (None, "1"), ("1", "2"):
        Path("env.json").write_text(f'{{"DEVICE": "{device}"}}')
        assert list((pipe := project.load()).outdated()) == ["a"]
        with pytest.warns(callq.pipeline.OutdatedWarning):
            assert pipe.read("a") == before
        assert (make(pipe), pipe.read("a"), pipe.outdated()) == (["a"], device, {})
    project.edit("flow", "TaskQueue(1", "TaskQueue(2")
    with pytest.warns(callq.pipeline.OutdatedWarning):
        assert project.load().read("a") == "2"  # Not the value from when the queue set nothing.
