"""A named queue at awkward moments: forks, Ctrl-C, a killed pool, and a disk that is full."""

import os
import signal
from contextlib import suppress

import psutil
import pytest
from support import require, unavailable, wait_until

pytestmark = pytest.mark.slow

MODEL = """
    q = callq.TaskQueue(1, name="pool")
    model = q.resource(lib.Model, "small")
    def slow_model(name):
        lib.hold()
        return lib.Model(name)
"""
VERSION = "q.submit(model.version).result()"


def kill_pool(client):
    (pool := client.pool()).kill()
    wait_until(lambda: "was killed" in client.output and f"pid {pool.pid})" in client.output)


def test_forks_work_while_the_parent_connects_and_its_threads_submit(project):
    source = """
        import threading
        q = callq.TaskQueue(1, name="pool", seed=1)
        model, table = q.resource(lib.Model, "small"), q.share([1, 2])
        noted = q.setup(lib.note, "set up")
        def use():
            return q.submit(lambda m, t: (m.version(), t), model, table).result(60)
        def fork():
            if not (pid := os.fork()):
                signal.alarm(60)
                os._exit(use() != ("small", [1, 2]))
            return pid
        def keep_submitting():
            while len(forks) < 12:
                [future.result() for future in [q.submit(lambda: table) for _ in range(50)]]
        import signal
        forks = [fork(), fork()]
        threads = [threading.Thread(target=keep_submitting) for _ in range(2)]
        [thread.start() for thread in threads]
        while len(forks) < 12:
            use()
            forks.append(fork())
    """
    client = project.client(source)
    assert client("[os.waitpid(pid, 0)[1] for pid in forks]") == [0] * 12
    assert client("noted.result()") is None
    assert project.notes() == ["built small", "set up"]


def test_a_fork_that_exits_at_once_still_finishes_its_task(project):
    source = """
        q = callq.TaskQueue(1, name="pool")
        if not (pid := os.fork()):
            q.submit(lib.note, "ran")
            sys.exit()
    """
    assert project.client(source)("os.waitpid(pid, 0)[1]") == 0
    assert project.notes() == ["ran"]


def test_a_ctrl_c_stops_that_clients_task_and_spares_the_rest(project):
    first, second = project.client(), project.client()
    pids = second.pids()
    first.send("q.submit(lib.hold).result()")
    wait_until(lambda: project.has("task"))
    first.process.send_signal(signal.SIGINT)
    assert first.process.wait(60) == -signal.SIGINT
    assert second("q.submit(os.getpid).result()") == pids[0]


def test_a_ctrl_c_at_any_instruction_of_a_submit_leaves_the_queue_working(project):
    source = """
        import itertools, re
        q = callq.TaskQueue(1, name="pool")
        def submit_until(stop):
            count = itertools.count()
            def trace(frame, event, _):
                frame.f_trace_opcodes = True
                if not re.search("/callq/(named|pool)/", frame.f_code.co_filename):
                    return None
                if event == "opcode" and next(count) == stop:
                    raise KeyboardInterrupt
                return trace
            sys.settrace(trace)
            try:
                return q.submit(lib.note, stop)
            except KeyboardInterrupt:
                return None
            finally:
                sys.settrace(None)
        def sweep():
            for stop in range(400):
                assert q.submit(abs, -stop).result(60) == stop
                if future := submit_until(stop):
                    future.result(60)
            q.shutdown()
    """
    assert project.client(source)("sweep()") is None
    notes = project.notes()
    assert len(set(notes)) == len(notes) and "399" in notes and "0" not in notes


def test_sigterm_to_every_process_lets_the_work_finish_and_then_ends_them_all(project):
    client = project.client(MODEL + "    import signal; signal.signal(15, lambda *_: None)")
    client("held = q.submit(lib.hold); 0")
    wait_until(lambda: project.has("task"))
    for process in project.processes():
        process.terminate()
    project.write("open", "")
    assert client(f"held.result(), {VERSION}") == [None, "small"]
    client.end()
    wait_until(lambda: not project.processes())
    assert list(project.temporary.iterdir()) == []


@pytest.mark.parametrize("doing", ['swap(model, slow_model, "large")', "setup(lib.hold)"])
def test_what_a_killed_pool_had_not_finished_fails_and_is_not_resumed(project, doing):
    client = project.client(MODEL)
    pool = client.pool()
    client(f"future = q.{doing}; 0")
    wait_until(lambda: project.has("task"))
    pool.kill()
    assert client("future.result()").startswith("WorkerCrashed: the process of the pool")
    assert client(VERSION) == "small"


def test_every_future_ends_while_pools_are_killed_as_they_start_and_serve(project):
    source = """
        import threading
        errors, stop = set(), threading.Event()
        def use():
            while not stop.is_set():
                future = q.submit(model.version)
                future.running()
                errors.add(type(future.exception(60)).__name__)
        threads = [threading.Thread(target=use) for _ in range(3)]
    """
    clients = [project.client(MODEL + source.replace("\n    ", "\n")) for _ in range(2)]
    clients[0]('q.swap(model, lib.Model, "large").result()')
    for client in clients:
        client("[thread.start() for thread in threads]")

    def kill_one():
        """Every other one only once it has a worker."""
        for pool in project.pools():
            with suppress(psutil.Error):
                if pool.pid not in killed and (pool.children() or len(killed) % 2):
                    pool.kill()
                    killed.add(pool.pid)
                    return True
        return False

    killed = set()
    for _ in range(6):
        wait_until(kill_one)
    for client in clients:
        errors = client("stop.set(); [thread.join() for thread in threads]; sorted(errors)")
        assert set(errors) <= {"NoneType", "WorkerCrashed", "WorkerStartError"}
        wait_until(lambda client=client: client(VERSION) == "large")  # the last may yet be dying
        assert "Traceback" not in client.output
    assert clients[0].pids() == clients[1].pids()


def test_a_question_just_before_a_reconnect_is_answered(project):
    source = """
        from callq.wire.requests import GetTask
        q = callq.TaskQueue(1, name="pool")
        def ask_with_a_task_behind():
            mailbox, answers = q._client.mailbox, []
            receive = q._client.receive
            q._client.receive = lambda notice: (answers.append(notice), receive(notice))
            mailbox.post_quietly(GetTask(0, 7, 0))
            q.submit(abs, 1).result()
            return [each.id for each in answers if type(each).__name__ == "Answer"]
    """
    kill_pool(client := project.client(source))
    assert client("ask_with_a_task_behind()") == [7]


def test_an_idle_clients_swapped_resource_outlasts_a_killed_pool(project):
    """Only the freeing of the other resource shows that the time for such things has passed."""
    source = """
        class Brief:
            def __del__(self):
                lib.note("freed")
        q = callq.TaskQueue(1, name="pool")
    """
    idle, swapper = project.client(MODEL), project.client(MODEL)
    busy = project.client(source, script="busy.py")
    idle.pids()
    swapper('q.swap(model, lib.Model, "large").result()')
    swapper.end()
    kill_pool(busy)
    busy("q.submit(id, q.resource(Brief)).result()")
    wait_until(lambda: "freed" in project.notes())
    assert idle(VERSION) == "large"


def test_a_resize_straight_after_the_start_is_kept(project):
    client = project.client('q = callq.TaskQueue(1, name="pool"); q.resize(2)')
    assert (len(client.pids()), client("q.max_workers")) == (2, 2)


def test_an_initializer_that_cannot_be_sent_fails_each_task(project):
    client = project.client('q = callq.TaskQueue(1, None, print, [(n for n in "")], name="pool")')
    assert client("q.submit(abs, 1).result()").startswith("WorkerStartError")


def test_a_stray_file_among_the_pools_does_no_harm(project):
    (folder := project.temporary / f"callq-{os.geteuid()}").mkdir(0o700)
    (folder / ".DS_Store").touch()
    assert project.client()("q.submit(abs, -1).result()") == 1


def test_a_full_temporary_folder_is_named_and_can_be_recovered_from(project):
    if os.geteuid():
        unavailable("only root can mount")
    mount = 'mount -t tmpfs -o size=1m none "$TMPDIR"; exec "$@"'
    project.prefix = [require("unshare"), "--mount", "sh", "-ec", mount, "-"]
    source = """
        import contextlib, tempfile
        filler = os.path.join(tempfile.gettempdir(), "filler")
        def fill():
            with contextlib.suppress(OSError), open(filler, "wb") as file:
                file.write(bytes(2 << 20))
        fill()
    """
    client = project.client(source.replace("\n    ", "\n") + MODEL)
    for use in (VERSION, "q.broadcast(int)[0].result()", "q.session().submit(int).result()"):
        error = client(use)
        assert error.startswith("WorkerStartError") and "No space left" in error
    assert client('os.listdir(os.environ["TMPDIR"])') == ["filler"]
    assert client(f"os.remove(filler); {VERSION}") == "small"
    assert client(f'fill(); q.swap(model, lib.Model, "large").result(); {VERSION}') == "large"
    assert client("q.submit(lambda: __import__('numpy').ones(3).sum()).result()") == 3


def test_a_resource_that_was_just_dropped_never_stands_in_the_way_of_a_swap(project):
    source = """
        q = callq.TaskQueue(1, name="pool")
        model = q.resource(lib.Model, "first")
        def swap(n):
            holder = q.resource(dict, inner=[model], n=n)
            del holder
            return q.swap(model, lib.Model, str(n)).exception()
    """
    assert project.client(source)("[swap(n) for n in range(200)]") == [None] * 200
