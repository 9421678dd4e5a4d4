"""Forks that run none of Python's hooks, as uWSGI makes them."""

import json
import socket
import subprocess
import sys
import sysconfig
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest
from jobs.rig import on_stores
from support import unavailable

pytestmark = pytest.mark.slow

APP = """
import json, os, time, callq

queue = callq.JobQueue({name!r}, {uri!r}, lease=2)
queue.take()  # The master has an open connection, a token and a heartbeat to hand down.

def application(environ, start_response):
    job_id, job = queue.take()
    queue.publish([os.getpid(), job], "taken")
    while not os.path.exists("go"):
        time.sleep(0.01)
    queue.mark_done(job_id, os.getpid())
    start_response("200 OK", [])
    return [json.dumps(queue.status(job_id).result).encode()]
"""


@pytest.fixture
def run_forking(run):
    prelude = "fork = ctypes.PyDLL(None).fork\n"
    return lambda source, **options: run(prelude + textwrap.dedent(source), **options)


@pytest.fixture
def uwsgi(name, uri, tmp_path, stack):
    """Starts a master with three workers, and returns their address."""
    if not (program := Path(sysconfig.get_path("scripts"), "uwsgi")).exists():
        unavailable("uwsgi is not installed")
    (tmp_path / "app.py").write_text(APP.format(name=name, uri=uri))

    def start():
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        options = f"--http-socket fd://{listener.fileno()} --master --processes 3 --die-on-term"
        command = [program, *options.split(), "--need-app", "-H", sys.prefix, "--module", "app"]
        master = subprocess.Popen(command, cwd=tmp_path, pass_fds=[listener.fileno()])
        stack.enter_context(master)
        stack.callback(master.terminate)
        stack.callback((tmp_path / "go").touch)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    return start


def test_each_worker_of_uwsgi_holds_a_job_of_its_own(queue, uwsgi, tmp_path):
    def request():
        with urlopen(address, timeout=60) as response:
            return json.load(response)

    queue.add_jobs(["master's", "a", "b", "c"], keys=["master's", "a", "b", "c"])
    taken, address = queue.subscribe("taken"), uwsgi()
    with ThreadPoolExecutor(3) as threads:
        try:
            replies = [threads.submit(request) for _ in range(3)]
            jobs = dict(taken.get(60) for _ in replies)
            assert sorted(jobs.values()) == ["a", "b", "c"]
            psutil.Process(killed := min(jobs)).kill()
            # Only that worker's job comes back, though the others' leases are as old.
            assert queue.take(timeout=60)[0] == jobs.pop(killed)
            assert queue.take(timeout=1) is None
        finally:
            (tmp_path / "go").touch()
    assert sorted(each.result() for each in replies if not each.exception()) == sorted(jobs)
    assert {queue.status(job).result: job for job in jobs.values()} == jobs
    assert (queue.status("master's").state, queue.status("master's").failures) == ("held", [])


@on_stores("redis", "http")
def test_a_fork_that_frees_what_it_inherited_spares_its_parents_heartbeat(run_forking):
    program = run_forking(
        """
        import gc, psutil
        queue.take()
        [heartbeat] = psutil.Process().children()
        if (child := fork()) == 0:
            del queue
            gc.collect()
            os._exit(0)
        os.waitpid(child, 0)
        try:
            print("ended with", heartbeat.wait(0.5))
        except psutil.TimeoutExpired:
            print("running")
        """
    )
    assert program.hear() == "running"


@on_stores("sqlite")
@pytest.mark.parametrize("action", ["queue.count()", "sys.exit()"])
def test_an_inherited_connection_deletes_no_later_log(connect, run, run_forking, action):
    program = run_forking(
        f"""
        queue.add_job("parent")
        if fork() == 0:
            input()
            {action}
            os._exit(0)
        queue.close()
        print("closed")
        os.wait()
        """
    )
    assert program.hear() == "closed"
    assert run("queue.add_job('only in the log'); os._exit(0)").process.wait() == 0
    program.tell()
    assert program.process.wait() == 0
    assert connect().count() == 2


@on_stores("sqlite")
def test_a_fork_in_the_middle_of_a_transaction_says_so_and_harms_nothing(queue, run_forking):
    program = run_forking(
        """
        import threading
        from callq.jobs.stores.sqlite.space import DiskSpace
        inside, forked = threading.Event(), threading.Event()
        DiskSpace.allocate = lambda *_: (inside.set(), forked.wait())  # just before COMMIT
        threading.Thread(target=queue.add_job, args=["job"]).start()
        inside.wait()
        if fork() == 0:
            try:
                queue.count()
            except callq.jobs.StoreError as error:
                print(error)
            os._exit(0)
        os.wait()
        forked.set()
        """
    )
    assert "lazy-apps" in program.hear()
    assert (program.process.wait(), queue.count()) == (0, 1)


@on_stores("sqlite")
def test_an_inherited_future_raises_where_it_would_wait_for_ever(run):
    program = run(
        """
        future = queue.submit("job")
        if os.fork() == 0:
            try:
                future.result()
            except callq.jobs.StoreError as error:
                print(error)
            os._exit(0)
        os.wait()
        """
    )
    assert "future(job_id)" in program.hear()
