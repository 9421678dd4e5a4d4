"""A traced task does what an untraced one does."""

import errno
import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import is_gone, wait_until

import callq

pytestmark = pytest.mark.usefixtures("tracing")

HABITS = """
import ctypes, io, os, pathlib, select, signal, socket, subprocess, sys, threading, time, tty
from concurrent.futures import ThreadPoolExecutor

def is_traced(): return "TracerPid:\\t0" not in pathlib.Path("/proc/self/status").read_text()

def shell(script, program="sh"):
    done = subprocess.run([program, "-c", script], capture_output=True, text=True)
    return done.returncode, done.stdout.split()

def look():
    return os.path.exists("in/0"), len(os.listdir("few")), pathlib.Path("in/0").read_text()

def timer():
    ticks = []
    before = signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    seen = set()
    while len(ticks) < 300: seen.add(look())
    signal.setitimer(signal.ITIMER_REAL, 0), signal.signal(signal.SIGALRM, before)
    return seen

def background(): return shell('for f in in/*; do [ -f "$f" ] && { cat "$f" & } done | wc -l')

def threads():
    with ThreadPoolExecutor(8) as pool:
        statuses = pool.map(subprocess.call, [["test", "-f", f"in/{n}"] for n in range(90, 110)])
        return set(pool.map(lambda _: look(), range(200))), sum(statuses)

def job_control():
    child = subprocess.Popen(["cat"], stdin=-1, stdout=-1, bufsize=0, process_group=0)
    seen = []
    for stop in (signal.SIGSTOP, signal.SIGTSTP):
        child.send_signal(stop)
        seen.append(os.WSTOPSIG(os.waitpid(child.pid, os.WUNTRACED)[1]) == stop)
        child.stdin.write(b"x")
        seen.append(not select.select([child.stdout], [], [], 0.2)[0])
        child.send_signal(signal.SIGCONT)
        seen.append(os.WIFCONTINUED(os.waitpid(child.pid, os.WCONTINUED)[1]))
        seen.append(child.stdout.read(1) == b"x")
    child.communicate()
    return seen

def signals():
    caught = shell("trap 'echo caught' USR1 TRAP; kill -USR1 $$; kill -TRAP $$; exit 3")
    return caught, shell("kill -TERM $$"), shell("kill -KILL $$"), shell("yes | head -n 1")

def forks():
    if (child := os.fork()) == 0: os._exit(look()[1])
    status = os.waitstatus_to_exitcode(os.wait()[1])
    try: return os.wait()
    except ChildProcessError: return status

def exec_in_a_thread():
    code = "import os, _thread, time; _thread.start_new_thread(os.execvp, ('cat', ['cat', 'in/0']))"
    return subprocess.check_output([sys.executable, "-c", code + "; time.sleep(100)"])

DATA = bytes(range(251)) * 8000
PARTS = [DATA[:10], DATA[10:1_500_000], b"", DATA[1_500_000:]]

def blocked(call, other_end, signals):
    # The call gets each signal while it is blocked, between two steps of its other end.
    def disturb(thread=threading.get_ident()):
        for number in signals:
            other_end(20_000)
            signal.pthread_kill(thread, number)
        other_end(len(DATA))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(disturb)
        return call()

def written(write, ends, signals=(signal.SIGCHLD, signal.SIGWINCH, signal.SIGHUP) * 9):
    got = bytearray()
    with open(ends[0], "rb") as reading, socket.socket(fileno=ends[1]) if ends[2:] else open(
        ends[1], "wb"
    ) as writing:
        def write_and_close():
            with writing: return write(writing)
        count = blocked(write_and_close, lambda size: got.extend(reading.read(size)), signals)
    return count == len(DATA), got == DATA[:count]

def sockets(): return [*(end.detach() for end in socket.socketpair()), "sockets"]

def received():
    ours, theirs = socket.socketpair()
    with ours, theirs, open(theirs.fileno(), "wb", closefd=False) as file:
        rest = io.BytesIO(DATA)
        send = lambda size: (file.write(rest.read(size)), file.flush())
        receive = lambda: ours.recv(len(DATA), socket.MSG_WAITALL)
        return blocked(receive, send, [signal.SIGCHLD] * 30) == DATA

def beside_a_busy_thread():  # which may take the signal that woke the writer
    def look_around():
        while not over.is_set(): os.path.exists("in/0")
    over, script = threading.Event(), "for n in $(seq 40); do head -c 9999; kill -CHLD $PPID; done"
    with ThreadPoolExecutor(1) as pool:
        pool.submit(look_around)
        with subprocess.Popen(["sh", "-c", script + "; cat"], stdin=-1, stdout=-3) as reader:
            count = os.write(reader.stdin.fileno(), DATA)
        over.set()
    return count == len(DATA)

def terminal():
    ends = os.openpty()
    tty.setraw(ends[1])
    return ends

def tcp():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client = socket.create_connection(server.getsockname())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return server.accept()[0].detach(), client.detach()

def pestered(call):
    def pester(thread=threading.get_ident()):
        while not over.wait(0.001): signal.pthread_kill(thread, signal.SIGCHLD)
    over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pester)
        try: return call()
        finally: over.set()

def small_writes():
    def copy(ends):
        def read_slowly():  # until the other end closes
            with open(ends[0], "rb", 0) as reading:
                while reading.read(1500): time.sleep(0.002)
        with ThreadPoolExecutor(1) as pool, open(ends[1], "wb", 0) as writing:
            pool.submit(read_slowly)
            return pestered(lambda: {writing.write(DATA[:4000]) for _ in range(50)})
    return copy(terminal()), copy(tcp())

def waits():  # through libc, since Python would retry
    libc, buffer = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(1 << 24)
    with select.epoll() as epoll:
        polled = pestered(lambda: libc.epoll_wait(epoll.fileno(), buffer, 1, 100))
    pestered(lambda: libc.sigtimedwait(bytes(128), None, (ctypes.c_long * 2)(0, 10**8)))
    cause = os.strerror(ctypes.get_errno())
    return polled, cause, pestered(lambda: libc.getrandom(buffer, 1 << 24, 0))

def device_reads():
    def counts(name):
        with open(name, "rb", 0) as file:
            fd, buffer = file.fileno(), bytearray(1 << 22)
            return {
                count
                for _ in range(3)
                for count in (
                    file.readinto(buffer), os.readv(fd, [buffer]), len(os.pread(fd, 1 << 22, 0)),
                    os.preadv(fd, [buffer], 0),
                )
            }
    return pestered(lambda: counts("/dev/urandom") | counts("/dev/zero"))

def socket_waits():
    libc, limit = ctypes.CDLL(None, use_errno=True), bytes((ctypes.c_long * 2)(0, 10**5))
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind(""), server.listen(0)
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        pestered(lambda: libc.accept(server.fileno(), None, None))
        accepting = ctypes.get_errno()
        client.connect(name := server.getsockname())  # which fills the backlog
        with socket.socket(socket.AF_UNIX) as late:
            late.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
            address = bytes(ctypes.c_short(socket.AF_UNIX)) + name
            pestered(lambda: libc.connect(late.fileno(), address, len(address)))
    return accepting, ctypes.get_errno()

def wait_with_a_mask():  # which lets in a signal that is otherwise blocked
    caught = []
    before = signal.signal(signal.SIGUSR1, lambda *_: caught.append(1))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    signal.raise_signal(signal.SIGUSR1)
    with select.epoll() as epoll:
        events = ctypes.create_string_buffer(64)
        polled = ctypes.CDLL(None).epoll_pwait(epoll.fileno(), events, 1, -1, bytes(128))
    pending = signal.sigpending()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
    signal.signal(signal.SIGUSR1, before)
    return polled, pending, caught

def ignored_signals():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    seen = {
        written(lambda file: os.write(file.fileno(), DATA), os.pipe()),
        written(lambda file: os.writev(file.fileno(), PARTS), os.pipe()),
        written(lambda end: end.send(DATA), sockets()),
        written(lambda end: end.sendmsg(PARTS), sockets()),
    }
    signal.signal(signal.SIGHUP, before)
    return seen, received(), beside_a_busy_thread(), signal.pthread_sigmask(signal.SIG_BLOCK, [])

def handled_signals():
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    signals = signal.SIGCHLD, signal.SIGUSR1, signal.SIGCHLD
    seen = written(lambda file: os.write(file.fileno(), DATA), os.pipe(), signals)
    signal.signal(signal.SIGUSR1, before)
    with subprocess.Popen(["head", "-c", "100000"], stdin=-1, stdout=-3, bufsize=0) as head:
        return seen, 100_000 <= head.stdin.write(DATA) < len(DATA)

for habit in (
    timer, background, threads, job_control, signals, forks, exec_in_a_thread, ignored_signals,
    handled_signals, small_writes, waits, device_reads, socket_waits, wait_with_a_mask, is_traced,
):
    pipe.target(name=f"traced {habit.__name__}")(habit)
    pipe.target(name=f"plain {habit.__name__}", trace=False)(habit)
"""
EXPECTED = {
    "timer": {(True, 2, "x\n")},
    "background": (0, ["100"]),
    "threads": ({(True, 2, "x\n")}, 10),
    "job_control": [True] * 8,
    "signals": ((3, ["caught", "caught"]), (-15, []), (-9, []), (0, ["y"])),
    "forks": 2,
    "exec_in_a_thread": b"x\n",
    "ignored_signals": ({(True, True)}, True, True, set()),
    "handled_signals": ((False, True), True),
    "small_writes": ({4000}, {4000}),
    "waits": (0, os.strerror(errno.EAGAIN), 1 << 24),
    "device_reads": {1 << 22},
    "socket_waits": (errno.EAGAIN, errno.EAGAIN),
    "wait_with_a_mask": (-1, set(), [1]),
}


@pytest.mark.parametrize("way", ["traced", "plain"])
def test_timers_commands_threads_and_job_control(project, way):
    project.write(flow=HABITS)
    for folder, count in ("in", 100), ("few", 2):
        os.mkdir(folder)
        for number in range(count):
            Path(folder, str(number)).write_text("x\n")
    expected = EXPECTED | {"is_traced": way == "traced"}
    pipe = project.load()
    pipe.make(*(f"{way} {name}" for name in expected), max_workers=1)
    assert {name: pipe.read(f"{way} {name}") for name in expected} == expected


STALLS = """
import os, pathlib, subprocess
def busy():
    try:
        pathlib.Path("worker").write_text(str(os.getpid()))
        while True: assert os.path.exists("flow.py")
    finally:
        pathlib.Path("tidied").touch()
def command(): subprocess.run("echo $$ > command; while :; do test -f flow.py; done", shell=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("trace", [True, False])
def test_a_timeout_stops_a_task_and_its_command(project, trace):
    project.write(
        flow=f"{STALLS}\nfor each in busy, command: pipe.target(timeout=2, trace={trace})(each)"
        f"\npipe.target(name='after', trace={trace})(lambda: os.path.exists('flow.py'))"
    )
    pipe = project.load()
    report = pipe.make(max_workers=1, keep_going=True)
    assert [type(each.error) for each in report.failures] == [callq.TaskTimeout] * 2
    assert Path("tidied").exists() and pipe.read("after") is True
    wait_until(lambda: is_gone(int(Path("command").read_text())))


@pytest.mark.slow
@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_build_that_is_interrupted_or_killed_leaves_nothing_running(project, trace, stop):
    project.write(flow=f"{STALLS}\npipe.target(trace={trace})(busy)")
    with project.start("flow.py") as build, ExitStack() as stack:
        stack.callback(build.kill)  # It never ends by itself.
        worker = int(wait_until(lambda: Path("worker").exists() and Path("worker").read_text()))
        status = Path(f"/proc/{worker}/status").read_text()
        tracer = int(status.partition("TracerPid:")[2].split()[0])
        build.send_signal(stop)
        build.communicate(timeout=60)
    assert (build.returncode, bool(tracer)) == (-stop, trace)
    wait_until(lambda: is_gone(worker) and (not trace or is_gone(tracer)))
