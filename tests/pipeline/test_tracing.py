"""The kernel's filter and its tracer: who gets them, and what happens when they cannot work."""

import ctypes
import errno
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import is_gone, require, unavailable, wait_until

import callq
from callq.pipeline.observed.kernel import Syscall
from callq.pipeline.observed.syscalls import Decoder

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tracing")]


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
        pipe.make(max_workers=0)
        assert (state(), queue.submit(state).result()) == before


def test_a_target_that_opts_out_gets_a_worker_without_the_filter(pipe):
    pipe.target(name="first", map={"n": range(9)})(lambda n: privileges())
    pipe.target(name="plain", trace=False, map={"n": range(9)})(lambda first, n: privileges())
    pipe.target(name="last")(lambda plain: privileges())
    pipe.make(max_workers=3)
    assert pipe.read("first")[0] == pipe.read("last") != privileges()
    assert pipe.read("plain") == [privileges()] * 9


REFUSER = """
import ctypes, os, struct, sys
calls = {"aarch64": (117, 277, 270), "x86_64": (101, 317, 310)}[os.uname().machine]
number = dict(zip(["ptrace", "seccomp", "process_vm_readv"], calls))[sys.argv[1]]
verdict = {"fail": 0x50001, "kill": 0x80000000}[sys.argv[2]]
steps = (0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, verdict), (6, 0, 0, 0x7FFF0000)
program = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *x) for x in steps))
prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_long(0)
assert prctl(38, ctypes.c_long(1), zero, zero, zero) == 0
assert prctl(22, ctypes.c_long(2), struct.pack("HP", 4, ctypes.addressof(program))) == 0
import flow
flow.pipe.make(max_workers=1)
"""
TWO_READS = """
import pathlib, subprocess
pipe.target(name="plain")(lambda: pathlib.Path("data").read_text())
pipe.target(name="shell")(lambda: subprocess.getoutput("cat data"))
"""


def assert_untraced(pipe):
    assert (pipe.read("plain"), pipe.read("shell"), list(pipe.outdated())) == ("1", "1", ["shell"])
    Path("data").write_text("2")
    assert pipe.outdated()["plain"] == "file `data` changed"


@pytest.mark.parametrize(
    "refusal", ["ptrace fail", "ptrace kill", "seccomp kill", "process_vm_readv fail"]
)
def test_where_a_sandbox_refuses_a_build_falls_back(project, refusal):
    project.write(flow=TWO_READS, refuser=REFUSER)
    Path("data").write_text("1")
    project.python("refuser.py", *refusal.split())
    assert_untraced(project.load())


def test_so_does_a_build_that_is_traced_already(project):
    project.write(flow=TWO_READS)
    Path("data").write_text("1")
    taken = "from callq.pipeline.observed.watch import tracer; assert tracer()"
    project.python("-c", f"{taken}; import flow; flow.pipe.make(max_workers=1)")
    assert_untraced(project.load())


def test_a_python_without_memfd_create_can_trace(project):
    start = "from callq.pipeline.observed.watch import tracer; assert tracer()"
    project.python("-c", f"import os; vars(os).pop('memfd_create', None); {start}")


def tracer_of(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("TracerPid:")[2].split()[0])


def test_the_tracer_outlasts_a_timeout_and_ends_with_its_worker(project):
    project.write(
        flow="""
            import os, pathlib, time
            pipe.target(name="slow", timeout=0.2)(lambda: time.sleep(100))
            pipe.target(name="a")(lambda: (os.getpid(), pathlib.Path("data").read_text()))"""
    )
    Path("data").write_text("x")
    pipe, tracers = project.load(), []

    def note(progress):
        if (progress.target, progress.state) == ("a", "built"):
            tracers.append(tracer_of(pipe.read("a")[0]))

    assert pipe.make(max_workers=1, keep_going=True, progress=note).built == ["a"]
    assert "read data" in pipe.log("a") and tracers[0]
    wait_until(lambda: is_gone(tracers[0]))


def test_a_worker_whose_tracer_was_killed_is_replaced(pipe):
    pipe.target(name="a")(lambda: os.getpid())
    pipe.target(name="b")(lambda a: os.getpid() != a and os.path.exists(sys.executable))

    def kill(progress):
        if (progress.target, progress.state) == ("a", "built"):
            psutil.Process(tracer_of(worker := pipe.read("a"))).kill()
            wait_until(lambda: is_gone(worker))

    pipe.make(max_workers=1, progress=kill)
    assert pipe.read("b") is True


DAEMON = """
import os
for path in ("first", "second"):
    open(path).read()  # A pipe, which the test opens when it is ready.
    seen = sum(os.path.exists("daemon.py") for _ in range(2000))
    open(path, "w").write(str(seen))
"""


def test_a_daemon_keeps_working_and_nothing_grows_for_it(project):
    project.write(
        daemon=DAEMON,
        flow="""
            import subprocess, sys
            @pipe.target
            def server():
                command = ["sh", "-c", f"{sys.executable} daemon.py >/dev/null 2>&1 & echo $!"]
                return int(subprocess.check_output(command, start_new_session=True))""",
    )
    pipe = project.load()

    def let_it_work(path):
        tracer = tracer_of(pipe.read("server"))
        links = Path(f"/proc/{tracer}/fd").iterdir()
        (log,) = (each for each in links if "callq-trace" in os.readlink(each))
        before = log.stat().st_size
        Path(path).write_text("go")
        assert (Path(path).read_text(), log.stat().st_size) == ("2000", before)
        return tracer

    for path in ("first", "second"):
        os.mkfifo(path)
    tracers = []
    pipe.make(progress=lambda x: x.state == "built" and tracers.append(let_it_work("first")))
    assert tracers == [let_it_work("second")]
    wait_until(lambda: is_gone(tracers[0]))


def test_builds_leave_no_zombie_where_python_is_pid_1(project):
    alone = [require("unshare"), "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*alone, "true"]).returncode:
        unavailable("namespaces are not allowed")
    project.write(
        flow="""
            import pathlib, time
            pipe.target(name="slow", timeout=0.1)(lambda: time.sleep(100))
            @pipe.target(cue="always")
            def is_traced():
                return "TracerPid:\\t0" not in pathlib.Path("/proc/self/status").read_text()""",
        main="""
            import flow, os, psutil, time
            for _ in range(2):
                flow.pipe.make(max_workers=2, keep_going=True)
            assert os.getpid() == 1 and flow.pipe.read("is_traced")
            def is_left(x): return x.info["name"] == "callq-tracer" or x.info["status"] == "zombie"
            while any(map(is_left, psutil.process_iter(["name", "status"]))): time.sleep(0.01)""",
    )
    subprocess.run([*alone, "--kill-child", sys.executable, "main.py"], check=True, timeout=100)


def test_io_uring_cannot_be_set_up_since_its_opens_would_go_unseen(pipe):
    def set_up():
        libc = ctypes.CDLL(None, use_errno=True)
        return libc.syscall(425, 1, ctypes.create_string_buffer(120)), ctypes.get_errno()

    pipe.target(set_up)
    pipe.make(max_workers=1)
    assert pipe.read("set_up") == (-1, errno.ENOSYS)


def test_a_command_that_is_run_with_the_gil_held_is_seen(project):
    body = "ctypes.PyDLL(None).system(b'test $(cat data) = 1')"
    project.write(flow=f"import ctypes\npipe.target(name='a')(lambda: {body})")
    Path("data").write_text("1")
    pipe = project.load()
    pipe.make(max_workers=1)
    assert (pipe.read("a"), pipe.outdated()) == (0, {})
    Path("data").write_text("2")
    assert pipe.outdated() == {"a": "file `data` changed"}


def test_a_fork_that_exits_does_not_end_its_parents_trace(project):
    project.write(
        flow="""
            import os, pathlib, sys
            @pipe.target
            def a():
                os.waitpid(os.fork() or sys.exit(), 0)
                return pathlib.Path("data").read_text()"""
    )
    Path("data").write_text("1")
    project.run()
    assert "read data" in project.load().log("a")


def test_a_thread_from_before_the_tracer_is_traced_too(project):
    script = """
        import concurrent.futures, os
        from callq.pipeline.observed.watch import tracer
        threads = concurrent.futures.ThreadPoolExecutor(1)
        threads.submit(int).result()
        with tracer().recording(events := []):
            assert threads.submit(os.path.exists, "main.py").result()
        print([(x.is_worker, os.path.basename(x.access.path)) for x in events])
    """
    project.write(main=script)
    assert project.python("main.py")[0] == "[(True, 'main.py')]\n"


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
        ("stat", ["a"], ["measure a"]),
        ("lstat", ["a"], ["measure a"]),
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
    call = Syscall(os.getpid(), name, [*raw, *[0] * (6 - len(raw))])
    accesses = Decoder().accesses(call)
    assert [" ".join([x.action, os.path.relpath(x.path), *x.traits]) for x in accesses] == expected


def test_a_listing_is_traced_once_and_as_its_own_processs(project):
    script = """
        import os, subprocess, sys
        from callq.pipeline.observed.watch import tracer
        os.mkdir("data"), open("data/a", "w").close()
        code = "import os; fd = os.open('data', 0); print(flush=True); input(); os.listdir(fd)"
        with tracer().recording(events := []):
            next(entries := os.scandir("data"))
            child = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1)
            child.stdout.readline(), list(entries), child.communicate(b"\\n")
        lists = (x for x in events if x.access and x.access.action == "list")
        print([x.is_worker for x in lists if x.access.path.endswith("data")])
    """
    project.write(main=script)
    assert project.python("main.py")[0] == "[True, False]\n"
