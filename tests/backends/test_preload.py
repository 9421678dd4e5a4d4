"""Workers that are forked from a template, and those that must not be."""

import importlib
import logging
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from support import is_gone, run_script, script_command, wait_until

import callq
from callq.testing.tasks import PATIENCE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
both = pytest.mark.parametrize("backend", ["subprocess", "zmq"])


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes the module `heavy`, whose IMPORTER is the pid of the process that ran it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source=""):
        preamble = f"import os\nIMPORTER, HERE = os.getpid(), {str(tmp_path)!r}\n"
        (tmp_path / "heavy.py").write_text(preamble + textwrap.dedent(source))
        importlib.invalidate_caches()
        return ["heavy"]

    yield write
    sys.modules.pop("heavy", None)


def ask(q, expression):
    """Its value in the preloaded module, in each worker."""
    futures = q.broadcast(lambda: eval(expression, vars(sys.modules["heavy"])))
    return [future.result(PATIENCE) for future in futures]


def held(gate):
    """Source that keeps the import waiting at the gate."""
    return f"""
        import pathlib, time
        pathlib.Path({str(gate.folder)!r}, "task.mark").touch()
        while not pathlib.Path({str(gate.folder)!r}, "open").exists():
            time.sleep(0.002)
    """


@both
def test_one_import_serves_every_worker_and_each_replacement(make, module, backend):
    before = psutil.Process().num_fds()
    q = make(3, backend=backend, preload=module())
    [template] = set(ask(q, "IMPORTER"))
    assert ask(q, "os.getppid()") == [template] * 3
    assert ask(q, "os.getsid(0) == os.getpid()") == [True] * 3
    assert q.submit(os._exit, 7).exception(PATIENCE).exitcode == 7
    q.ready().result(PATIENCE)
    assert ask(q, "IMPORTER") == [template] * 3
    pids = [template, *ask(q, "os.getpid()")]
    q.shutdown()
    assert not any(map(psutil.pid_exists, pids))
    del q
    assert psutil.Process().num_fds() <= before + 2  # the waker's, while the fixture has the queue


def test_a_fork_has_no_descriptor_that_a_spawned_worker_lacks_but_one(make, module):
    count = "len(os.listdir('/proc/self/fd'))"
    spawned = make(1, initializer=importlib.import_module, initargs=module())
    assert ask(make(3, preload=["heavy"]), count) == [ask(spawned, count)[0] + 1] * 3


def test_workers_share_a_template_only_with_their_own_environment(make, module):
    preload = module("SEEN = os.environ['SIDE'], os.environ['LOKY_MAX_CPU_COUNT']")
    q = make(4, preload=preload, env=lambda index: {"SIDE": "ab"[index % 2]})
    assert ask(q, "SEEN[0]") == list("abab")
    first, second, *others = ask(q, "IMPORTER")
    assert first != second and others == [first, second]


def test_the_import_sees_the_thread_cap_of_its_workers(make, module, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("callq.pool.environment.cpu_count", lambda: 4)
    q = make(1, preload=module("CAP = os.environ['OMP_NUM_THREADS']"))
    assert ask(q, "CAP") == ["4"]
    q.resize(2)
    assert ask(q, "CAP") == ["4", "2"]


@both
def test_the_queue_answers_and_ends_while_the_template_imports(make, module, gate, backend):
    q = make(2, backend=backend, preload=module(held(gate)))
    future = q.submit(int)
    gate.wait_for()
    assert q.status().pending == 1
    templates = [each for each in psutil.Process().children() if "template" in str(each.cmdline())]
    q.kill_workers()
    q.shutdown()
    assert future.cancelled()
    assert [each.is_running() for each in templates] == [False]


@both
def test_what_the_import_prints_logs_and_warns_is_shown_once(tmp_path, module, backend):
    module("""
        import logging, sys, warnings
        print("printed", end="")
        os.write(2, b"written\\n")
        logging.getLogger("heavy").info("logged")
        warnings.warn("warned")
        warnings.filterwarnings("ignore", "unwanted")
    """)
    source = f"""
        import logging, warnings, callq
        logging.basicConfig(level="INFO", format="%(name)s %(message)s")
        warnings.simplefilter("always")
        with callq.TaskQueue(3, backend={backend!r}, preload=["heavy"]) as q:
            q.ready().result()
            q.submit(warnings.warn, "unwanted").result()
    """
    finished = run_script(tmp_path, source)
    assert finished.stdout == "[callq worker 0] printed\n"
    expected = "[callq worker 0] written", "heavy logged", "UserWarning: warned", "unwanted"
    assert [finished.stderr.count(text) for text in expected] == [1, 1, 1, 0]


def test_forks_draw_independent_streams(make, module, tmp_path, monkeypatch):
    library = tmp_path / "site-packages"
    library.mkdir()
    (library / "installed.py").write_text(
        "from random import Random\n"
        "from numpy.random import RandomState, default_rng\n"
        "FREE = Random(), default_rng(), RandomState()\n"
        "FIXED = Random(1), default_rng(1), RandomState(1)\n"
    )
    monkeypatch.syspath_prepend(library)
    preload = module("""
        import random, installed, numpy as np
        np.random.seed(0)
        OWN = random.Random(0), np.random.default_rng(0)
    """)
    drawn = "[each.random() for each in (random, np.random, *OWN, *installed.FREE)]"
    q = make(3, preload=preload)
    assert len(set(ask(q, "IMPORTER"))) == 1
    assert len({number for numbers in ask(q, drawn) for number in numbers}) == 3 * 7
    assert len(set(ask(q, "str([each.random() for each in installed.FIXED])"))) == 1


@pytest.mark.parametrize("seed", [None, 0])
def test_set_ups_draw_alike_only_from_what_the_import_seeded(make, module, seed):
    module(f"""
        import random, numpy as np
        ALL = random, np.random, random.Random({seed}), np.random.default_rng({seed})
        ALL += (np.random.RandomState({seed}),)
        for default in ALL[:2] if {seed} == 0 else ():
            default.seed(0)
        def draw():
            global DRAWN
            DRAWN = [each.random() for each in ALL]
        draw()
    """)
    q = make(2, preload=["heavy"], initializer=lambda: sys.modules["heavy"].draw())
    assert [a == b for a, b in zip(*ask(q, "DRAWN"), strict=True)] == [seed == 0] * 5


def test_seeded_tasks_and_set_ups_draw_as_they_do_without_preload(make, module):
    module("""
        import numpy as np
        np.random.seed(3)
        RNG = np.random.default_rng(0)
        def set_up():
            global BUILT
            BUILT = RNG.random(), np.random.random()
        def draw():
            return BUILT, RNG.random(), np.random.random()
    """)
    heavy = importlib.import_module("heavy")
    queues = [make(2, seed=1, initializer=heavy.set_up, preload=each) for each in ([], [heavy])]
    spawned, forked = ([q.submit(heavy.draw).result(PATIENCE) for _ in range(4)] for q in queues)
    assert forked == spawned


@pytest.mark.slow
def test_torch_is_forked_and_works(make, module):
    pytest.importorskip("torch")
    preload = module("import torch, pandas; DRAWN = [torch.rand(1)]")
    set_up = "DRAWN = torch.rand(1).item()"
    q = make(2, preload=preload, env={"OMP_NUM_THREADS": "2"})
    q.setup(lambda: exec(set_up, vars(sys.modules["heavy"]))).result(PATIENCE)
    assert len(set(ask(q, "DRAWN"))) == 2
    assert len(set(ask(q, "IMPORTER"))) == 1
    assert len(set(ask(q, "torch.rand(1).item()"))) == 2
    assert ask(q, "(torch.ones(500, 500) @ torch.ones(500, 500)).mean().item()") == [500] * 2


def test_the_template_imports_what_was_shipped(make, module):
    module("VERSION = 'shipped'")
    heavy = importlib.import_module("heavy")
    q = make(2, ship=[heavy], preload=[heavy], idle_timeout=600)
    module("VERSION = 'on disk'")
    q.ready().result(PATIENCE)
    assert ask(q, "VERSION, IMPORTER == os.getppid()") == [("shipped", True)] * 2


@pytest.mark.parametrize("how", ["restart", "reload"])
def test_new_code_gets_a_new_template_and_the_old_one_ends(make, module, how):
    q = make(2, preload=module("VERSION = 1"))
    heavy = importlib.import_module("heavy")
    [old] = set(ask(q, "IMPORTER"))
    module("VERSION = 2")
    q.restart() if how == "restart" else importlib.reload(heavy)
    q.ready().result(PATIENCE)
    assert ask(q, "VERSION, IMPORTER == os.getppid()") == [(2, True)] * 2
    wait_until(lambda: is_gone(old))


@both
@pytest.mark.parametrize("how", ["restart", "reload"])
def test_new_code_reaches_workers_whose_template_was_importing(make, module, gate, how, backend):
    module()
    heavy = importlib.import_module("heavy")
    q = make(2, backend=backend, preload=module(textwrap.dedent(held(gate)) + "VERSION = 1"))
    session = q.session()
    gate.wait_for()
    module("VERSION = 2")
    q.restart() if how == "restart" else importlib.reload(heavy)
    future = session.submit(lambda: sys.modules["heavy"].VERSION)
    q.status()
    gate.open()
    assert future.result(PATIENCE) == 2
    assert ask(q, "VERSION") == [2, 2]
    assert q.status().crashes == 0


@both
def test_workers_outlive_their_template_and_another_is_started(make, module, gate, backend):
    q = make(1, backend=backend, preload=module())
    [(template, worker)] = ask(q, "IMPORTER, os.getpid()")
    running = q.submit(gate.hold)
    gate.wait_for()
    os.kill(template, signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(template))
    gate.open()
    assert running.result(PATIENCE) == "task"
    crash = q.submit(os._exit, 3).exception(PATIENCE)
    assert (crash.pid, crash.exitcode) == (worker, None)
    assert "died after its template had" in str(crash)
    [(new, parent)] = ask(q, "IMPORTER, os.getppid()")
    assert new == parent != template


def test_a_template_stays_through_the_sigterm_that_ends_a_service(make, module):
    q = make(1, preload=module())
    os.kill(template := ask(q, "IMPORTER")[0], signal.SIGTERM)
    assert q.submit(os._exit, 3).exception(PATIENCE).exitcode == 3
    assert ask(q, "IMPORTER") == [template]


@both
def test_a_killed_caller_takes_the_template_and_stuck_workers_along(tmp_path, backend):
    source = f"""
        import ctypes, os, subprocess, callq
        def stick():
            print(os.getppid(), os.getpid(), subprocess.Popen(["sleep", "600"]).pid, flush=True)
            ctypes.PyDLL(None).sleep(600)
        q = callq.TaskQueue(1, backend={backend!r}, preload=["json"], output="inherit")
        q.submit(stick).result()
    """
    with subprocess.Popen(script_command(tmp_path, source), stdout=subprocess.PIPE) as caller:
        pids = [int(pid) for pid in caller.stdout.readline().split()]
        caller.kill()
    assert len({caller.pid, *pids}) == 4
    wait_until(lambda: all(map(is_gone, pids)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("os.abort()", "SIGABRT"),
        (
            "import threading, time\n"
            "threading.Thread(target=time.sleep, args=[600], name='poller').start()",
            r"preload refuses heavy: .* threads running \(poller\)",
        ),
        (
            "from callq_backends.processes import hazards\n"
            "hazards._GPUS, DEVICE = ('/dev/full',), open('/dev/full')",
            "preload refuses heavy: importing it initialises a GPU",
        ),
    ],
    ids=["error", "crash", "thread", "device"],
)
def test_a_module_that_cannot_be_preloaded_is_named_until_it_is_mended(make, module, source, named):
    q = make(1, preload=["json", *module(source)])
    with pytest.raises(callq.WorkerStartError, match=named):
        q.submit(int).result(PATIENCE)
    module()
    q.restart()
    assert ask(q, "IMPORTER == os.getppid()") == [True]


UNFIT = {
    "leaves socket": "import socket; LINE = socket.socket()",
    "heavy.db open": "import sqlite3; DB = sqlite3.connect(HERE + '/heavy.db')",
    "maps shared memory": "import mmap; SCRATCH = mmap.mmap(-1, 10)",
    "starts a process": "import subprocess; HELPER = subprocess.Popen(['sleep', '600'])",
    "asks for the worker's index": "import callq; INDEX = callq.current().worker",
    "native threads": """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)
    """,
    "green ones": "import _thread; _thread.start_new_thread = lambda *_: 0",
    "leaves .* open": "import callq; QUEUE = callq.TaskQueue(1, preload=['heavy'])",
}


@pytest.mark.slow
@pytest.mark.parametrize("reason", UNFIT)
def test_what_forks_would_share_or_lose_is_imported_by_each_worker(make, module, caplog, reason):
    q = make(2, preload=module(UNFIT[reason]))
    assert ask(q, "IMPORTER == os.getpid()") == [True, True]
    [record] = [each for each in caplog.records if each.levelno == logging.WARNING]
    assert re.search(f"importing heavy .*{reason}", record.getMessage())


def test_each_fork_has_its_own_place_in_an_open_file(make, module, tmp_path):
    (tmp_path / "data").write_bytes(b"0123456789")
    preload = module("""
        DATA, LOG = open(HERE + "/data", "rb", 0), open(HERE + "/log", "ab", 0)
        DATA.read(2)
    """)
    q = make(2, preload=preload)
    assert (
        ask(q, "DATA.read(3), LOG.write(b'x'), IMPORTER == os.getppid()") == [(b"234", 1, True)] * 2
    )
    assert (tmp_path / "log").read_bytes() == b"xx"


def test_exit_handlers_run_in_workers_and_temporary_folders_outlast_them(make, module, tmp_path):
    preload = module("""
        import atexit, tempfile
        FOLDER = tempfile.TemporaryDirectory(dir=HERE)
        atexit.register(lambda: open(f"{HERE}/{os.getpid()}.exit", "x").close())
    """)
    q = make(1, preload=preload, max_tasks_per_child=1)
    seen = [ask(q, "os.getpid(), FOLDER.name, os.path.isdir(FOLDER.name)")[0] for _ in range(2)]
    q.shutdown()
    pids, folders, existed = zip(*seen, strict=True)
    assert existed == (True, True) and not Path(folders[0]).exists()
    assert {int(file.stem) for file in tmp_path.glob("*.exit")} >= set(pids)
