"""A client that is stopped or blocked holds up no other, and a stalled pool holds up no caller."""

import os
import signal

import pytest
from support import require, unavailable, wait_until

pytestmark = pytest.mark.slow

UNBLOCKED = "unblocked.set()"
LOUD = """
    import threading
    q, unblocked = callq.TaskQueue(1, name="pool"), threading.Event()
    class Blocked:
        def write(self, text):
            unblocked.wait()
        def flush(self):
            pass
    def shout():
        lib.hold()
        for _ in range(20_000):
            print("x" * 1000)
        return "whole"
    def render():
        lib.hold()
        for step in range(3):
            callq.current().progress(step)
            print("rendering")
        return bytes(3_000_000)
"""


def stop(client):
    client.process.send_signal(signal.SIGSTOP)
    os.waitpid(client.process.pid, os.WUNTRACED)


@pytest.mark.parametrize("system", ["linux", "mac"])
def test_a_stopped_clients_unread_results_hold_up_nobody_and_are_kept(project, system):
    if system == "mac":  # a stand-in: its `send` ignores this flag
        project.write("sitecustomize.py", "import socket; socket.MSG_DONTWAIT = 0")
        project.env["PYTHONPATH"] = str(project.path)
    first, second = project.client(LOUD), project.client(LOUD)
    second.pids()
    first("futures = [q.submit(render) for _ in range(8)]; futures[-1].running()")
    stop(first)
    project.write("open", "")
    assert second("q.options(priority=-1).submit(abs, -1).result(60)") == 1
    first.process.send_signal(signal.SIGCONT)
    assert first("[(len(f.result()), f.progress) for f in futures]") == [[3_000_000, 2]] * 8
    assert first.output.count("rendering") == 24


@pytest.mark.parametrize("how", ["stopped", "blocked"])
def test_unread_output_is_dropped_after_ten_seconds_in_anothers_way(project, how):
    first, second = project.client(LOUD), project.client(LOUD)
    second.pids()
    first("sys.stdout = Blocked(); loud = q.submit(shout); 0")
    wait_until(lambda: project.has("task"))
    if how == "stopped":
        stop(first)
    second("began = time.monotonic(); open('open', 'w').close()")
    assert second("q.submit(abs, -1).result(60); time.monotonic() - began") >= 10
    first.process.send_signal(signal.SIGCONT)
    assert first(f"{UNBLOCKED}; loud.result()") == "whole"
    assert "prints and log records were dropped" in first.output
    wait_until(
        lambda: first('q.submit(lib.speak, "again").result()') or "log again" in first.output
    )


def test_output_is_kept_while_its_reader_is_slow_or_nobody_waits(project):
    source = """
    class Slow(Blocked):
        count = 0
        def write(self, text):
            Slow.count += text.count("\\n")
            unblocked.wait(sys.argv[1:] and 0.2 or None)
    """
    slow, stuck = project.client(LOUD + source, "slow"), project.client(LOUD + source)
    stuck('q = callq.TaskQueue(1, name="other"); 0')
    project.write("open", "")
    for client in (slow, stuck):
        client("sys.stdout = Slow(); loud = [q.submit(shout) for _ in range(3)]; 0")
    waiting = project.client(LOUD + source)
    error = waiting("q.options(priority=-1, deadline=13).submit(abs, -1).result()")
    assert error.startswith("TaskTimeout")
    for client in (slow, stuck):
        assert client(f"{UNBLOCKED}; [f.result() for f in loud]; Slow.count") == 60_000


@pytest.mark.parametrize("step", ["_write_founding", "_has_missed_one", "_greet"])
def test_a_client_that_is_stopped_while_it_starts_a_pool_holds_up_nobody(project, step):
    source = f"""
        from callq.named.joining import Membership
        def stopping(self, *args, usual=Membership.{step}):
            if sys.argv[1:] and any(temporary.glob("*/*")) and not os.path.exists("stopped"):
                lib.pathlib.Path("stopped").touch()
                os.kill(os.getpid(), 19)
            return usual(self, *args)
        temporary = lib.pathlib.Path(os.environ["TMPDIR"])
        Membership.{step} = stopping
        q = callq.TaskQueue(1, name="pool")
    """
    starter = project.client(source, "stops")
    os.waitpid(starter.process.pid, os.WUNTRACED)
    other = project.client(source)
    pids = other.pids()
    assert other('callq.TaskQueue(1, name="another").submit(abs, -1).result()') == 1
    starter.process.send_signal(signal.SIGCONT)
    assert starter.pids() == pids


def test_while_the_pool_is_stopped_deadlines_end_and_calls_return(project):
    source = """
        q = callq.TaskQueue(1, name="pool", max_pending=4)
        brief = q.options(deadline=0.2)
        def outcome(use):
            try:
                return use()
            except callq.CallqError as error:
                return type(error).__name__
        def late():
            return [outcome(use) for use in (
                lambda: brief.submit(lib.note, "ran").result(60),
                lambda: list(brief.map(lib.note, ["ran"])),
                lambda: list(brief.stream(lib.note, "ran")),
                lambda: brief.batched(lib.note, max_size=2).submit("ran").result(60),
            )]
    """
    client = project.client(source)
    (pool := client.pool()).suspend()
    newcomer = project.client(source)
    for each in (client, newcomer):
        assert each("late()") == ["TaskTimeout"] * 4
        assert each("status = q.status(); status.ready, status.workers") == [False, []]
    client("kept = [outcome(lambda: q.submit(abs, -1)) for _ in range(20)]; 0")
    assert client("kept[-1]") == "QueueFull"
    pool.resume()
    assert client("kept[0].result(60)") == 1
    assert newcomer.pids() == client.pids()
    assert not project.has("notes")


def test_a_client_that_was_stopped_past_a_deadline_gets_the_result_that_came_in_time(project):
    first, second = project.client(), project.client()
    second.pids()
    first("future = q.options(deadline=3).submit(lambda: lib.hold() or bytes(1 << 24)); 0")
    wait_until(lambda: project.has("task"))
    stop(first)
    project.write("open", "")
    second("q.options(timeout=3.5).submit(time.sleep, 60).exception()")
    first.process.send_signal(signal.SIGCONT)
    assert first("len(future.result())") == 1 << 24


def test_a_task_goes_to_a_worker_where_no_coroutine_needs_other_globals(project):
    source = """
        import asyncio
        WHO = sys.argv[1]
        async def wait():
            lib.note(WHO)
            while not os.path.exists("open"):
                await asyncio.sleep(0.005)
            return WHO
        q = callq.TaskQueue(2, name="pool", concurrency=8)
    """
    alice, bob = project.client(source, "alice"), project.client(source, "bob")
    alice.pids()
    alice("futures = [q.submit(wait)]; 0")
    wait_until(lambda: project.has("notes"))
    bob("futures = [q.submit(wait) for _ in range(6)]; 0")
    wait_until(lambda: project.notes().count("bob") == 6)
    project.write("open", "")
    assert bob("[f.result() for f in futures]") == ["bob"] * 6
    assert alice("futures[0].result()") == "alice"


def test_sigterm_to_every_process_drains_on_the_loaded_workers_and_loads_nothing(project):
    source = """
        import signal; signal.signal(15, lambda *_: None)
        q = callq.TaskQueue(1, name="pool", grace=0.1)
        model = q.resource(lib.Model, "small")
    """
    client = project.client(source)
    pids = client.pids()
    for process in project.processes():
        process.terminate()
    # A request that the server has accepted may submit well after the signal.
    assert client("time.sleep(1.5); q.submit(lambda m: os.getpid(), model).result()") == pids[0]
    client.end()
    wait_until(lambda: not project.processes())
    assert project.notes() == ["built small"]


def test_as_a_containers_first_process_a_client_leaves_no_zombie(project):
    if os.geteuid():
        unavailable("only root can make a pid namespace")
    project.prefix = [require("unshare"), "--pid", "--fork", "--mount-proc"]
    client = project.client('import psutil; q = callq.TaskQueue(1, name="pool")')
    assert client("q.submit(os.getppid).result() > os.getpid() == 1") is True
    client("q.shutdown()")
    wait_until(lambda: client("psutil.pids()") == [1])
