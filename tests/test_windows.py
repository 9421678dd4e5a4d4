"""What takes another route on Windows. The contracts of backends and of job stores cover the rest.

A process takes many seconds to start under emulation, so each test gets much out of its own.
"""

import _thread
import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import urllib.request
from contextlib import ExitStack

import pytest
from pipeline.workspace import Workspace, build
from support import free_port, is_gone, wait_until

import callq
from callq.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")

PATIENCE = 300

# Each script begins with this, which presses a key in its console when a file of that name appears.
KEYBOARD = """
import ctypes, os, signal, subprocess, sys, threading, time, callq, callq.cli

def press_keys():
    while not time.sleep(0.02):
        for key in {"ctrl-c", "ctrl-break"}.intersection(os.listdir()):
            try:
                os.rmdir(key)
            except PermissionError:  # whoever made it still has it open
                continue
            if key == "ctrl-c":
                os.kill(0, signal.CTRL_C_EVENT)
            else:  # wine's console does not have this one
                signal.raise_signal(signal.SIGBREAK)

ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # in case pytest was told to ignore it
threading.Thread(target=press_keys, daemon=True).start()
"""

HANDLERS = """
import os, time, callq

def handle(job):
    callq.current().progress("started")
    while not os.path.exists(job["until"]):
        time.sleep(0.02)
    return os.getpid()
"""


class Program(subprocess.Popen):
    """A script with a console of its own."""

    def __init__(self, folder, source):
        self.folder = folder
        (folder / "script.py").write_text(KEYBOARD + textwrap.dedent(source), encoding="utf-8")
        super().__init__(
            [sys.executable, "-u", "script.py"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            creationflags=subprocess.CREATE_NO_WINDOW,
        )

    def hear(self, words=""):
        heard = [self.stdout.readline()]
        while words not in heard[-1]:
            assert heard[-1] and "Exception in thread" not in heard[-1], "".join(heard)
            heard.append(self.stdout.readline())
        return heard[-1].strip()

    def press(self, key):
        (self.folder / key).mkdir()

    def __exit__(self, *details):
        self.kill()
        super().__exit__(*details)


@pytest.fixture
def start(tmp_path_factory):
    with ExitStack() as stack:
        yield lambda source, folder=None: stack.enter_context(
            Program(folder or tmp_path_factory.mktemp("program"), source)
        )


@pytest.mark.parametrize("name", ["subprocess", " ZMQ", "dask"])
def test_a_backend_for_posix_says_what_to_use(name):
    with pytest.raises(callq.Unsupported, match='use backend="loky"'):
        callq.TaskQueue(backend=name)
    with pytest.raises(callq.Unsupported, match='use backend="loky"'):
        __import__(f"callq_backends.{name.strip().lower()}")


def test_what_else_cannot_work_says_so(capsys):
    with pytest.raises(callq.Unsupported, match="redis://"):
        callq.JobQueue(uri="unix:///run/redis.sock")
    assert main(["worker", "tcp://127.0.0.1:1", "--key-file", "key"]) == 1
    assert "needs Linux or macOS" in capsys.readouterr().err


def test_green_threads_are_refused(monkeypatch):
    real = _thread.start_new_thread
    monkeypatch.setattr(_thread, "start_new_thread", lambda *args: real(*args))  # as gevent does
    with pytest.raises(callq.Unsupported, match="gevent"):
        callq.TaskQueue(1)


def test_a_stalled_holder_of_a_stores_lock_is_reported(tmp_path):
    from callq import _win32

    with callq.JobQueue("a", tmp_path / "jobs.db", reconnect=0) as queue:
        with (tmp_path / "jobs.db-lock").open("r+b") as other:  # a handle counts as a process
            assert _win32.lock_byte(other.fileno(), 0, exclusive=True, wait=False)
            with pytest.raises(callq.jobs.StoreUnavailable, match="another process holds the lock"):
                queue.add_job(1)
        queue.add_job(2)
        assert queue.take()[1] == 2


def test_the_default_queue(make, capsys):
    def talk():
        for number in range(300):
            print(number)
            os.write(1, b"")
        subprocess.run([os.environ["COMSPEC"], "/c", "echo from a command"], check=True)

    # Many programs set their workers up so.
    q = make(initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN), grace=PATIENCE)
    pid = q.submit(os.getpid).result()
    q.submit(talk).result()
    expected = [f"[callq worker 0] {line}" for line in (*range(300), "from a command")]
    assert capsys.readouterr().out.split("\n") == [*expected, ""]
    data = bytes(range(256)) * 50_000
    assert q.submit(bytes, data).result() == data
    for endless in (lambda: time.sleep(PATIENCE * 2), lambda: [0 for _ in iter(int, 1) if _]):
        assert isinstance(q.options(timeout=0.5).submit(endless).exception(), callq.TaskTimeout)
    assert q.submit(os.getpid).result() == pid


def test_ctrl_c_reaches_only_the_caller_whose_death_ends_its_workers(start):
    program = start("""
        def work():
            command = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(900)"])
            print("pids", os.getpid(), command.pid)
            time.sleep(900)

        q = callq.TaskQueue(1)
        future = q.submit(work)
        try:
            future.result()
        except KeyboardInterrupt:
            future.interrupt()
            print("caught", type(future.exception()).__name__, q.status().crashes)

        def hold_the_gil(caller):
            command = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(900)"])
            print("pids", caller, os.getpid(), command.pid)
            sum(range(10**15))

        q.submit(hold_the_gil, os.getpid()).result()
    """)
    first_worker = int(program.hear("pids").split()[-2])
    program.press("ctrl-c")
    assert program.hear("caught") == "caught TaskInterrupted 0"
    caller, worker, command = map(int, program.hear("pids").split()[-3:])
    assert worker == first_worker
    os.kill(caller, signal.SIGTERM)
    wait_until(lambda: is_gone(worker) and is_gone(command), PATIENCE)


def test_a_consumer_keeps_its_job_until_it_dies(start, tmp_path):
    store = str(tmp_path / "jobs.db")
    with callq.JobQueue("a", store) as queue:
        queue.add_job("held")
        program = start(f"""
            queue = callq.JobQueue("a", {store!r}, lease=0.2)
            print("took", queue.take()[1], os.getpid())
            sum(range(10**15))
        """)
        _, job, pid = program.hear("took").split()
        assert (job, queue.take(timeout=1)) == ("held", None)
        os.kill(int(pid), signal.SIGTERM)
        assert queue.take(timeout=PATIENCE)[1] == "held"


def test_processes_that_write_at_once_lose_nothing(start, tmp_path):
    store = str(tmp_path / "jobs.db")
    source = f"""
        queue = callq.JobQueue("a", {store!r})
        print("ready")
        while not queue.count():
            time.sleep(0.01)
        for number in range(50):
            queue.add_job([os.getpid(), number])
    """
    writers = [start(source), start(source)]
    with callq.JobQueue("a", store) as queue:
        for writer in writers:
            writer.hear("ready")
        queue.add_job("go")
        assert [writer.wait(PATIENCE) for writer in writers] == [0, 0]
        assert queue.count() == 101


def test_work_through_a_server_and_stopping_both(start, tmp_path):
    port, store = free_port(), str(tmp_path / "jobs.db")
    uri = f"http://127.0.0.1:{port}"
    command = "sys.exit(callq.cli.main({}))".format
    server = start(command(["server", "--store", store, "--port", str(port)]))
    server.hear("Serving")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(uri) as page:
        assert b"<title>" in page.read()
    (tmp_path / "handlers.py").write_text(HANDLERS)
    arguments = ["work", "a", r".\handlers.py:handle", "--store", uri, "--workers", "1"]
    work = start(command([*arguments, "--lease", "5"]), tmp_path)
    with callq.JobQueue("a", store) as queue:
        pid = queue.submit({"until": "."}).result(PATIENCE)
        stopped = queue.submit({"until": "never"})
        wait_until(lambda: stopped.progress, PATIENCE)
        stopped.interrupt()
        assert isinstance(stopped.exception(PATIENCE), callq.TaskInterrupted)

        drained = queue.submit({"until": "drained"})
        wait_until(lambda: drained.progress, PATIENCE)
        assert queue.take(timeout=7) is None  # its lease is being renewed
        work.press("ctrl-break")
        work.hear("Draining")
        (tmp_path / "drained").touch()
        assert (drained.result(PATIENCE), work.wait(PATIENCE)) == (pid, 0)
    server.press("ctrl-c")
    assert server.wait(PATIENCE) == 0


def test_ctrl_c_makes_work_give_its_job_back(start, tmp_path):
    (tmp_path / "handlers.py").write_text(HANDLERS)
    arguments = ["work", "a", "handlers:handle", "--store", "jobs.db", "--workers", "1"]
    work = start(f"sys.exit(callq.cli.main({arguments}))", tmp_path)
    with callq.JobQueue("a", tmp_path / "jobs.db") as queue:
        future = queue.submit({"until": "never"})
        wait_until(lambda: future.progress, PATIENCE)
        work.press("ctrl-c")
        assert work.wait(PATIENCE) == 130
        assert [(job.id, job.attempts) for job in queue.jobs()] == [(future.job_id, 0)]


FLOW = """
import os, shutil
from os.path import exists
from pathlib import Path

@pipe.target
def text():
    return Path("data/in.txt").read_text()

@pipe.target
def flag():
    return exists("flag")

@pipe.target(file=True)
def copy():
    return shutil.copy2("data/in.txt", "copy.txt")

@pipe.target
def large(text):
    return bytes(1_000_000)

@pipe.target
def size(large):
    return len(large)
"""


def test_a_pipeline_with_its_defaults_sees_what_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project, data = Workspace(tmp_path), tmp_path / "data/in.txt"
    has_copy2 = hasattr(ctypes.windll.kernel32, "CopyFile2")  # wine lacks it
    project.write(flow=FLOW if has_copy2 else FLOW.replace("copy2", "copy"))
    data.parent.mkdir()
    data.write_text("old")
    pipe = project.load_as_script()
    assert sorted(pipe.make().built) == ["copy", "flag", "large", "size", "text"]
    assert pipe.make().built == []

    (tmp_path / "flag").touch()
    assert (build(pipe), pipe.read("flag")) == (["flag"], True)

    before = data.stat()  # the same size and mtime, as unpacking an archive may leave
    data.write_text("new")
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    [large] = [path for path in project.store.glob("objects/*") if path.stat().st_size > 100_000]
    with large.open("rb"):
        assert sorted(build(pipe)) == ["copy", "large", "text"]
    assert (pipe.read("text"), (tmp_path / "copy.txt").read_text()) == ("new", "new")

    with (project.store / "journal").open("rb") as reader:
        threading.Timer(1, reader.close).start()
        pipe.prune()
    assert (build(pipe), pipe.read("size")) == ([], 1_000_000)


READS = {
    "backslash": r"open('d\\n.txt').read()",
    "other_case": "Path('D/N.TXT').read_text()",
    "whole_path": "Path('d/../d/n.txt').resolve().read_text()",
    "size": "os.path.getsize('d/n.txt')",
    "pattern": r"len(glob.glob('d\\*.csv'))",
    "pathlib_pattern": "len(list(Path().rglob('*.CSV')))",
    "walk": "sum(len(files) for _, _, files in os.walk('d'))",
    "present": "Path('d/2.csv').is_file()",
    "variable": "os.environ['number']",
    "array": "int(numpy.loadtxt('d/n.txt'))",
}
NO_READS = {
    "scratch": "tempfile.TemporaryFile().write(b'1')",
    "null": "open(os.devnull, 'w').write('1')",
    "loop": "asyncio.run(asyncio.to_thread(int))",
}
COMMAND = {"command": r"subprocess.check_output('type d\\n.txt', shell=True)"}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_pipeline_follows_reads_as_they_are_spelled_there(tmp_path, monkeypatch):
    def write_data(number):
        (tmp_path / "d/n.txt").write_text("1" * number)
        (tmp_path / f"d/{number}.csv").touch()
        monkeypatch.setenv("NUMBER", str(number))

    monkeypatch.chdir(tmp_path)
    source = "import asyncio, glob, numpy, os, subprocess, tempfile\nfrom pathlib import Path\n"
    for name, read in (READS | NO_READS | COMMAND).items():
        source += f"@pipe.target\ndef {name}(): return {read}\n"
    (project := Workspace(tmp_path)).write(flow=source)
    (tmp_path / "d").mkdir()
    write_data(1)
    build(pipe := project.load_as_script())
    assert list(pipe.outdated()) == ["command"]  # what that reads cannot be seen
    write_data(2)
    assert list(pipe.outdated()) == [*READS, "command"]
