"""How a named pool begins and ends, and whom it belongs to."""

import ctypes
import os
import re
import socket
import subprocess
import sys

import psutil
import pytest
from support import is_gone, unavailable, wait_until

import callq
from callq.named.endpoint import Endpoint

pytestmark = pytest.mark.slow

MODEL = """
    q = callq.TaskQueue(1, name="pool", initializer=lib.keep, initargs=["first", 1])
    model = q.resource(lib.Model, "small")
    table = q.share([1, 2, 3])
    def state():
        return lib.kept("first"), lib.kept("second"), model.version(), sum(table)
"""


def test_it_ends_with_its_workers_and_files_however_its_clients_went(project):
    first, second = project.client(), project.client()
    second.pids()
    first("held = q.submit(lib.hold); 0")
    wait_until(lambda: project.has("task"))
    first.process.kill()
    second.end()
    wait_until(lambda: not project.processes())
    assert list(project.temporary.iterdir()) == []


def test_a_client_that_dies_has_its_tasks_stopped_and_its_sessions_freed(project):
    source = """
        class State:
            def __del__(self):
                lib.note("freed")
        def remember():
            callq.current().session.state = State()
        q = callq.TaskQueue(1, name="pool")
    """
    first, second = project.client(source), project.client(source)
    pids = second.pids()
    first("s = q.session(); s.submit(remember).result()")
    first('fs = [q.submit(lib.hold), q.submit(lib.note, "ran")]; q.status()')
    wait_until(lambda: project.has("task"))
    first.process.kill()
    assert second("q.submit(os.getpid).result()") == pids[0]
    wait_until(lambda: project.has("notes") and project.notes() == ["freed"])


@pytest.mark.parametrize("end", ["shutdown", "kill_workers"])
def test_ending_a_queue_ends_only_that_clients_use(project, end):
    first, second = project.client(), project.client()
    pids = second.pids()
    first(f"q.ready().result(); q.{end}(); q.shutdown()")
    assert first("q.submit(abs, 1)").startswith("RuntimeError")
    assert second("q.submit(os.getpid).result()") == pids[0]


def test_a_killed_pool_fails_its_futures_and_comes_back_as_it_stood(project):
    first, second = project.client(MODEL), project.client(MODEL)
    pool = second.pool()
    first('q.setup(lib.keep, "second", q.share(2)).result()')
    first('q.swap(model, lib.Model, "large").result()')
    first.end()
    second("s = q.session(); held = q.submit(lib.hold); items = q.map(abs, range(3)); q.status()")
    wait_until(lambda: project.has("task"))
    workers = pool.children()
    pool.kill()
    expected = f"WorkerCrashed: the process of the pool 'pool' (pid {pool.pid}) was killed"
    assert second("held.result()") == second("list(items)") == expected
    assert second("q.submit(state).result()") == [1, 2, "large", 6]
    assert second("s.submit(abs, 1).result()").startswith("StateLost")
    wait_until(lambda: all(is_gone(worker.pid) for worker in workers))
    second.pool().kill()
    assert project.client(MODEL)("q.submit(state).result()") == [1, 2, "large", 6]


def test_nothing_is_resumed_or_left_once_a_killed_pools_clients_have_gone(project):
    client = project.client(MODEL)
    client('q.swap(model, lib.Model, "large").result()')
    (pool := client.pool()).kill()
    wait_until(lambda: is_gone(pool.pid))
    client.end()
    assert list(project.temporary.iterdir()) == []
    assert project.client(MODEL)("q.submit(model.version).result()") == "small"


def test_a_fork_goes_on_with_the_same_pool_and_leaves_its_parents_tasks_alone(project):
    source = """
    def forked():
        held, view = q.submit(lib.hold), q.options(priority=1)
        stream = view.stream(range, 3)
        if not (pid := os.fork()):
            refused = ""
            try:
                held.result()
            except callq.CallqError as error:
                refused = str(error)
            del stream
            open("open", "w").close()
            lib.note(("parent process" in refused, view.submit(state).result()))
            view.shutdown()
            q.shutdown()
            os._exit(0)
        return os.waitpid(pid, 0)[1], held.result(), list(stream), q.submit(state).result()
    q.setup(lib.keep, "second", 2)
    """
    client = project.client(MODEL + source)
    assert client("forked()") == [0, None, [0, 1, 2], [1, 2, "small", 6]]
    assert project.notes() == ["built small", "(True, (1, 2, 'small', 6))"]


@pytest.mark.parametrize("edited", ["lib.py", "helper.py"])
def test_a_process_that_starts_after_an_edit_never_gets_the_old_code(project, edited):
    """Only workers import helper.py."""
    old = project.client()
    assert old("q.submit(lib.code).result()") == ["old", "old"]
    project.write(edited, (project.path / edited).read_text().replace('"old"', '"new"'))
    first, second = project.client(), project.client()
    expected = ["new", "old"] if edited == "lib.py" else ["old", "new"]
    assert first("q.submit(lib.code).result()") == expected
    assert first.pids() == second.pids() != old.pids()
    assert old("q.submit(lib.code).result()") == ["old", "old"]


@pytest.mark.parametrize(
    "reading",
    [
        'os.environ.get("MODEL", "small")',
        'dict(os.environ).get("MODEL", "small")',
        'pathlib.Path("settings").read_text()',
    ],
)
def test_a_process_that_starts_after_a_setting_has_changed_never_gets_the_old_one(project, reading):
    scratch = 'f = tempfile.mkstemp()[1]; open(f).close(); os.remove(f); open("log", "a").close()'
    project.write("helper.py", f"import os, pathlib, tempfile; CODE = {reading}; {scratch}")
    project.write("settings", "small")
    old = project.client()
    assert old("q.submit(lib.code).result()") == ["old", "small"]
    project.write("settings", "small")
    project.env["SUPERVISOR_PROCESS_NAME"] = "second"
    assert project.client().pids() == old.pids()
    project.write("settings", "large")
    project.env["MODEL"] = "large"
    first, second = project.client(), project.client()
    assert first("q.submit(lib.code).result()") == ["old", "large"]
    assert first.pids() == second.pids() != old.pids()
    assert re.search(
        "another pool .*(MODEL|environment|settings) has", first.output + second.output
    )
    assert old("q.submit(lib.code).result()") == ["old", "small"]


def test_a_variable_that_a_factory_read_counts_and_one_that_a_task_reads_does_not(project):
    source = 'q = callq.TaskQueue(1, name="pool"); model = q.resource(os.getenv, "MODEL")'
    look = 'q.submit(lambda model: (model, os.environ["WHO"]), model).result()'
    clients = []
    for model, who in [("small", "a"), ("small", "b"), ("large", "b")]:
        project.env |= {"MODEL": model, "WHO": who}
        clients.append(project.client(source))
        assert clients[-1](look) == [model, who]
    assert clients[0].pids() == clients[1].pids() != clients[2].pids()


@pytest.mark.parametrize("value", ['"/cache"', "str(os.getpid())"])
def test_a_variable_that_the_workers_own_code_wrote_is_no_setting(project, value):
    """As importing torch sets one, in the worker and in any client that has imported it."""
    project.write("heavy.py", f'import os; os.environ["CACHE"] = os.getenv("CACHE", {value})')
    source = 'q = callq.TaskQueue(1, name="pool"); model = q.resource(exec, "import heavy", {})'
    first = project.client(source)
    assert first("q.submit(bool, model).result()") is False
    project.env["CACHE"] = "/cache"
    assert project.client(source).pids() == first.pids()


def test_a_pool_that_is_in_use_comes_before_one_that_was_left(project):
    project.env["WHO"] = "a"
    project.client().end()
    project.env["WHO"] = "b"
    pids = project.client().pids()
    project.env["WHO"] = "a"
    assert project.client().pids() == pids


def test_a_program_that_is_run_again_at_once_loads_its_data_again(project):
    source = """
        import callq, pathlib
        with callq.TaskQueue(1, name="pool") as q:
            print(q.submit(str, q.resource(pathlib.Path("weights").read_text)).result().strip())
    """
    project.write("once.py", source)
    line = 'echo old > weights; "$0" once.py; echo new > weights; "$0" once.py; true'
    command = ["sh", "-c", line, sys.executable]
    output = subprocess.check_output(command, cwd=project.path, env=project.env, text=True)
    assert output.split() == ["old", "new"]


def test_a_pool_belongs_to_one_name_folder_and_set_of_parameters(project):
    (project.path / "elsewhere").mkdir()
    client = project.client()
    pid = "callq.TaskQueue(1, {}).submit(os.getpid).result()".format
    same = [client(pid(each)) for each in ('name="pool"', 'name=" Pool\\n"')]
    different = ['name="other"', 'name="pool", grace=1', 'name="pool", initializer=dict']
    others = [client(pid(each)) for each in different]
    others.append(client('os.chdir("elsewhere"); ' + pid('name="pool"')))
    assert same == client.pids() * 2
    assert len({*same, *others}) == 5


def test_a_worker_that_imports_the_app_does_not_keep_its_pool_alive(project):
    project.write(
        "site_app.py", 'import callq\nq = callq.TaskQueue(1, name="pool")\ndef f(): return 1'
    )
    client = project.client("from site_app import q, f")
    assert client("q.submit(f).result()") == 1
    client.end()
    wait_until(lambda: not project.processes())


@pytest.mark.parametrize("name", ["", " ", "x" * 101, "a/b", "a\\b", "a\0b"])
def test_a_bad_name_is_refused(name):
    with pytest.raises(ValueError, match=r"name (must|cannot)"):
        callq.TaskQueue(1, name=name)


@pytest.mark.parametrize("fault", ["open", "link", "owner"])
def test_a_folder_that_others_could_write_to_is_refused(project, fault):
    folder = project.temporary / f"callq-{os.geteuid()}"
    if fault == "link":
        folder.symlink_to(project.path)
    else:
        folder.mkdir(0o700)
        if fault == "open":
            folder.chmod(0o777)
        elif os.geteuid():
            unavailable("only root can give a folder away")
        else:
            os.chown(folder, 65534, 65534)
    error = project.client("")('callq.TaskQueue(1, name="pool")')
    assert error.startswith(f"CallqError: {folder} must be a folder that belongs to this user")


def test_a_socket_of_another_user_is_refused_before_anything_is_read():
    if os.geteuid():
        unavailable("only root can act as another user")
    os.seteuid(65534)
    try:
        ours, theirs = socket.socketpair()
    finally:
        os.seteuid(0)
        ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, which a change of user turns off
    with ours, theirs, pytest.raises(callq.CallqError, match=r"another user \(65534\)"):
        Endpoint(ours)


def test_it_listens_on_no_port(project):
    pool = project.client().pool()
    assert pool.net_connections("inet") == []
    assert pool.ppid() not in [client.process.pid for client in project.clients]
    assert psutil.Process(pool.pid).status() != psutil.STATUS_ZOMBIE


def test_top_shows_the_pool_its_running_task_and_its_backlog(project):
    def top(*words):
        command = [sys.executable, "-m", "callq", "top", *words]
        return subprocess.run(command, env=project.env, capture_output=True, text=True)

    assert top("--once").stdout == "No named queue is running.\n"
    client = project.client()
    (pid,) = client.pids()
    client("fs = [q.submit(lib.hold) for _ in range(3)]; q.status()")
    wait_until(lambda: project.has("task"))
    title, counts, _, row = top("POOL", "--once").stdout.splitlines()
    assert title.startswith("pool  pid ") and title.endswith(str(project.path))
    assert counts.startswith("  1 client, 1 running, 2 pending, 0.0 tasks/s")
    assert row.split()[:3] == ["0", str(pid), "busy"] and " MB " in row and row.endswith("hold")
    assert (top("absent").returncode, "no queue named 'absent'" in top("absent").stderr) == (
        1,
        True,
    )
