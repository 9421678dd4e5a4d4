"""A task has the folder and the environment that its caller had at `submit`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import require, run_script, script_command


@pytest.fixture
def folders(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "data").write_text(name)
    monkeypatch.chdir(tmp_path / "a")
    return tmp_path / "a", tmp_path / "b"


@pytest.fixture
def look():
    return lambda *_: (Path("data").read_text(), os.getenv("COLOUR"), os.getenv("SHAPE"))


def test_each_task_has_those_of_its_own_submit(make, backend, folders, look, gate, monkeypatch):
    monkeypatch.setenv("SHAPE", "round")
    q = make(backend=backend, max_tasks_per_child=2)
    q.options(priority=9).submit(gate.hold)
    early = [q.options(priority=-1).submit(fn) for fn in (look, os.getcwd)]
    os.chdir(folders[1])
    monkeypatch.setenv("COLOUR", "red")
    monkeypatch.delenv("SHAPE")
    late = [q.submit(look), q.submit(os.getenv, "COLOUR"), q.submit(os.getcwd)]
    mapped = q.map(look, [0])
    gate.open()
    assert [future.result() for future in early] == [("a", None, "round"), str(folders[0])]
    assert [future.result() for future in late] == [("b", "red", None), "red", str(folders[1])]
    assert list(mapped) == [("b", "red", None)]
    monkeypatch.delenv("COLOUR")
    assert q.submit(os.getenv, "COLOUR").result() is None


def test_env_and_a_workers_own_changes_win(make, folders, look, monkeypatch, tmp_path):
    monkeypatch.setenv("COLOUR", "red")
    q = make(env={"COLOUR": "red"})
    q.submit(lambda: (os.environ.update(SHAPE="own"), os.chdir(folders[1]))).result()
    os.chdir(tmp_path)
    for name in ("COLOUR", "SHAPE", "OTHER"):
        monkeypatch.setenv(name, "callers")
    assert q.submit(look).result() == ("b", "red", "own")
    assert q.submit(os.getenv, "OTHER").result() == "callers"


def test_thread_caps_stay_until_the_caller_sets_its_own(make, monkeypatch):
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    q = make()
    cap = q.submit(os.getenv, "MKL_NUM_THREADS").result()
    monkeypatch.setenv("COLOUR", "red")
    assert q.submit(os.getenv, "MKL_NUM_THREADS").result() == cap is not None
    monkeypatch.setenv("MKL_NUM_THREADS", "77")
    assert q.submit(os.getenv, "MKL_NUM_THREADS").result() == "77"


def test_a_deleted_folder_stops_only_what_uses_it(make, backend, folders, look):
    q = make(backend=backend)
    assert q.submit(look).result()[0] == "a"
    os.chdir(folders[1])
    shutil.rmtree(folders[1])
    for each in (q, make(backend=backend)):
        assert each.submit(abs, -1).result() == 1
        assert isinstance(each.submit(look).exception(), FileNotFoundError)
    os.chdir(folders[0])
    assert q.submit(look).result()[0] == "a"


def test_a_folder_may_be_replaced_under_its_name(make, folders, look):
    q = make()
    q.submit(look).result()
    for expected in "ba" * 20:
        q.submit(int).result()
        old = folders[0].rename(folders[0].with_name("old"))
        os.chdir(folders[1].rename(folders[0]))
        old.rename(folders[1])
        assert q.submit(look).result()[0] == expected


def test_a_parent_of_the_folder_may_be_renamed(make, folders, look):
    (folders[0] / "inner").mkdir()
    os.chdir(folders[1].rename(folders[0] / "inner/b"))
    q = make(max_tasks_per_child=1)
    q.submit(look).result()
    folders[0].rename(folders[0].with_name("new"))
    assert [q.submit(look).result()[0] for _ in range(2)] == ["b", "b"]


def test_a_notebooks_modules_are_still_found_after_it_has_moved(tmp_path):
    (tmp_path / "helper.py").write_text("def read(): return open('data').read()")
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/data").write_text("inner")
    source = """
        import callq, os, sys
        sys.path[0] = ""
        import helper
        with callq.TaskQueue(1, max_tasks_per_child=1) as q:
            q.submit(helper.read).exception()
            os.chdir("inner")
            assert q.submit(helper.read).result() == "inner"
    """
    run_script(tmp_path, source)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows the umask")
def test_workers_have_the_umask_that_the_queue_was_made_with(tmp_path):
    source = """
        import callq, os
        os.umask(0o027)
        with callq.TaskQueue(1, max_tasks_per_child=1) as q:
            os.umask(0o077)
            assert [q.submit(os.umask, 0).result() for _ in range(3)] == [0o027] * 3
    """
    run_script(tmp_path, source)


HUNG_MOUNT = """
import ctypes, os, signal, struct, threading, callq

# A file system that answers the kernel's greeting, describes its root, and can do nothing else.
os.mkdir("mount")
device = os.open("/dev/fuse", os.O_RDWR)
options = b"fd=%d,rootmode=40000,user_id=0,group_id=0" % device
assert ctypes.CDLL(None).mount(b"test", b"mount", b"fuse", 0, options) == 0
if (server := os.fork()) == 0:
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # so that it ends with its parent
    while True:
        _, operation, unique = struct.unpack_from("IIQ", os.read(device, 1 << 20))
        body = {26: struct.pack("II56x", 7, 31), 3: struct.pack("16xQ52xI24x", 1, 0o40755)}
        answer = body.get(operation, b"")
        header = struct.pack("IiQ", 16 + len(answer), 0 if answer else -38, unique)
        os.write(device, header + answer)
os.close(device)

with callq.TaskQueue(1) as q:
    os.chdir("mount")
    assert q.submit(os.getcwd).result().endswith("mount")
    os.kill(server, signal.SIGSTOP)
    os.waitpid(server, os.WUNTRACED)
    thread = threading.Thread(target=q.submit, args=(abs, -1))
    thread.start()
    thread.join(0.5)  # it may wait for the mount, but must let this thread go on
    os.kill(server, signal.SIGKILL)
    thread.join()
"""


@pytest.mark.skipif(not os.access("/dev/fuse", os.W_OK), reason="needs FUSE")
def test_a_current_folder_on_a_hung_mount_freezes_no_other_thread(tmp_path):
    command = [
        require("unshare"),
        "--map-root-user",
        "--mount",
        *script_command(tmp_path, HUNG_MOUNT),
    ]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=20)
