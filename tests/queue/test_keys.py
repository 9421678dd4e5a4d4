"""Keys belong to a pool, and so span the clients of a named one."""

import tempfile
from concurrent.futures import wait

import pytest
from support import run_script

import callq
from callq.testing.contract.keys import count, homes, where


@pytest.fixture
def join(make, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: make(2, name="keys")


def test_affinity_and_sessions_by_key_outlast_their_first_client(join):
    first, second = join(), join()
    first.ready().result()
    assert homes(first, 4) == [0, 1, 0, 1]
    assert [q.session("chat").submit(count).result() for q in (first, second)] == [1, 2]
    first.shutdown()
    wait(second.broadcast(where))  # so that no worker is still busy forgetting the first
    assert [second.options(affinity=key).submit(where).result() for key in (3, 0, 2, 1)] == [
        1,
        0,
        0,
        1,
    ]
    assert second.session("chat").submit(count).result() == 3
    join().session("chat").close()
    assert second.session("chat").submit(count).result() == 1


def test_a_keys_objects_keep_their_classes_between_two_runs_of_a_script(
    join, tmp_path, monkeypatch
):
    source = """
        import callq, enum
        Role = enum.Enum("Role", "USER")
        def add():
            roles = vars(callq.current().session).setdefault("roles", [])
            roles.append(Role.USER)
            return [role is Role.USER for role in roles]
        with callq.TaskQueue(2, name="keys") as q:
            print(q.session("chat").submit(add).result())
    """
    monkeypatch.chdir(tmp_path)
    join().ready().result()
    printed = [run_script(tmp_path, source, env={"TMPDIR": str(tmp_path)}).stdout for _ in "ab"]
    assert printed == ["[True]\n", "[True, True]\n"]


def test_a_fork_cannot_await_its_parents_future(tmp_path):
    source = """
        import callq, os, time
        with callq.TaskQueue(1, name="keys") as q:
            slow = q.submit(time.sleep, 600)
            if not os.fork():
                print(q.submit(str, slow).exception(), flush=True)
                os._exit(0)
            os.wait()
            slow.interrupt()
    """
    assert "parent process" in run_script(tmp_path, source, env={"TMPDIR": str(tmp_path)}).stdout


def test_a_busy_key_leaves_a_worker_that_is_to_go_and_is_told_once(make, gate):
    q = make(2)
    q.ready().result()
    q.session("first").submit(count).result()
    chat = q.session("chat")
    tasks = [chat.submit(lambda: gate.hold() and count())]
    q.resize(1)
    tasks += [chat.submit(count) for _ in range(3)]
    gate.open()
    assert isinstance(tasks.pop(1).exception(), callq.StateLost)
    assert [(task.result(), task.worker) for task in tasks] == [(1, 1), (1, 0), (2, 0)]
