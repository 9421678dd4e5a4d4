"""The kernel's filter and its listener: who gets them, and what happens when they cannot work."""

import ctypes
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from pipeline.reads import HIDDEN_READS, IMPORTS, READS, targets, write_data
from pipeline.workspace import build
from support import is_gone, require, unavailable, wait_until

import callq
from callq.pipeline.observed.listener import _Listener
from callq.pipeline.observed.seccomp import Syscall

pytestmark = pytest.mark.usefixtures("tracing")


def privileges():
    lines = Path("/proc/self/status").read_text().splitlines()
    return [x for x in lines if x.startswith(("NoNewPrivs", "Seccomp"))]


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


def test_a_target_that_opts_out_gets_a_worker_without_the_filter(pipe):
    pipe.target(name="first", map={"n": range(9)})(lambda n: privileges())
    pipe.target(name="plain", trace=False, map={"n": range(9)})(lambda first, n: privileges())
    pipe.target(name="last")(lambda plain: privileges())
    pipe.make(max_workers=3)
    assert pipe.read("first")[0] == pipe.read("last") != privileges()
    assert pipe.read("plain") == [privileges()] * 9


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


def test_a_python_without_memfd_create_can_trace(project):
    start = "from callq.pipeline.observed.watch import tracer; assert tracer()"
    project.python("-c", f"import os; vars(os).pop('memfd_create', None); {start}")


def listener_of(worker):
    for each in psutil.process_iter(["cmdline"]):
        words = each.info["cmdline"] or [""]
        if words[-1] == str(worker) and "observed.listener" in "".join(words):
            return each.pid
    return None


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


def test_a_worker_whose_listener_was_killed_is_replaced(pipe):
    pipe.target(name="a")(lambda: os.getpid())
    pipe.target(name="b")(lambda a: os.getpid() != a and os.path.exists(sys.executable))

    def kill(progress):
        if (progress.target, progress.state) == ("a", "built"):
            psutil.Process(listener_of(worker := pipe.read("a"))).kill()
            wait_until(lambda: is_gone(worker))

    pipe.make(max_workers=1, progress=kill)
    assert pipe.read("b") is True


def test_a_command_with_mounts_of_its_own_cannot_be_vouched_for(pipe):
    command = [require("unshare"), "--map-root-user", "--mount", "true"]
    if subprocess.run(command).returncode:
        unavailable("namespaces are not allowed")
    pipe.target(name="a")(lambda: subprocess.check_call(command))
    pipe.make(max_workers=1)
    assert "cannot tell which files a command of its reads" in pipe.outdated()["a"]


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("open", ["a", os.O_RDONLY], ["read a"]),
        ("open", ["a", os.O_WRONLY | os.O_APPEND], ["append a"]),
        ("creat", ["b", 0o644], ["write b"]),
        ("creat", ["a", 0o644], ["write a"]),
        ("readlink", ["b"], ["probe b"]),
        ("stat", ["a"], ["probe a"]),
        ("lstat", ["a"], ["probe a"]),
        ("access", ["b", os.F_OK], ["probe b"]),
        ("access", ["a", os.X_OK], ["probe a execute permission"]),
        ("mkdir", ["b", 0o755], ["mkdir b"]),
        ("rmdir", ["b"], ["write b"]),
        ("unlink", ["a"], ["write a"]),
        ("rename", ["a", "b"], ["update a", "write b"]),
        ("link", ["a", "b"], ["read a", "write b"]),
    ],
)
def test_calls_without_a_folder_start_from_the_current_one(project, name, arguments, expected):
    """Only x86-64 has these, so they are decoded by hand on whichever machine this is."""
    Path("a").touch()
    paths = {each: ctypes.create_string_buffer(each.encode()) for each in "ab"}
    raw = [ctypes.addressof(paths[each]) if each in paths else each for each in arguments]
    call = Syscall(0, os.getpid(), name, [*raw, *[0] * (6 - len(raw))])
    accesses = _Listener(None, -1, os.getpid())._decode(call)
    assert [" ".join([x.action, os.path.relpath(x.path), *x.traits]) for x in accesses] == expected


def test_a_listing_is_traced_once_and_as_its_own_processs(project):
    script = """
        import os, subprocess, sys
        from callq.pipeline.observed.watch import tracer
        os.mkdir("data"), open("data/a", "w").close()
        trace = tracer()
        code = "import os; fd = os.open('data', 0); print(flush=True); input(); os.listdir(fd)"
        next(entries := os.scandir("data"))
        child = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1)
        child.stdout.readline(), list(entries), child.communicate(b"\\n")
        lists = (x for x in trace.events() if x.access and x.access.action == "list")
        print([x.is_worker for x in lists if x.access.path.endswith("data")])
    """
    project.write(main=script)
    assert project.python("main.py")[0] == "[True, False]\n"
