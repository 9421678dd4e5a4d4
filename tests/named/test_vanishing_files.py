"""A pool stays one, and keeps its swaps, whatever becomes of its files and of its process."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from support import is_gone, require, unavailable, wait_until

pytestmark = pytest.mark.slow

MODEL = """
    q = callq.TaskQueue(1, name="pool")
    model = q.resource(lib.Model, "small")
"""
VERSION = "q.submit(model.version).result()"
SWAP = 'q.swap(model, lib.Model, "large").result()'


def has_children(process):
    with suppress(psutil.NoSuchProcess):  # the process that starts a pool forks and exits
        return bool(process.children())
    return False


def delete_files(project):
    for path in [path for path in project.temporary.rglob("*") if path.is_file()]:
        path.unlink()


def delete_sockets(project):
    for path in [path for path in project.temporary.rglob("*") if path.is_socket()]:
        path.unlink()


def delete_everything(project):
    shutil.rmtree(project.temporary)


def kill(pool):
    pool.kill()
    wait_until(lambda: is_gone(pool.pid))


@pytest.mark.parametrize("clean", [delete_files, delete_sockets, delete_everything])
def test_a_cleaner_neither_splits_the_pool_nor_undoes_a_swap(project, clean):
    first = project.client(MODEL)
    first(f'q.setup(lib.keep, "set", 1); {SWAP}')
    clean(project)
    second = project.client(MODEL)
    assert (second(VERSION), second.pids()) == ("large", first.pids())
    top = [sys.executable, "-m", "callq", "top", "--once"]
    assert "2 clients" in subprocess.check_output(top, env=project.env, text=True)
    pool = first.pool()
    for client in (first, second):  # so that neither can help the newcomer
        client.process.send_signal(signal.SIGSTOP)
    kill(pool)
    third = project.client(MODEL)
    assert third(f'{VERSION}, q.submit(lib.kept, "set").result()') == ["large", 1]
    first.process.send_signal(signal.SIGCONT)
    assert (first(VERSION), first.pids()) == ("large", third.pids())


def test_a_newcomer_that_cannot_find_the_deleted_files_raises_rather_than_split(project):
    """As on macOS, or where other processes' descriptors are hidden."""
    blind = "    import callq.named.folders as folders; folders.deleted = lambda root: {}\n"
    first = project.client(MODEL)
    first(SWAP)
    delete_files(project)
    second = project.client(blind + MODEL, script="blind.py")
    assert "its files have been deleted" in second(VERSION)
    kill(pool := first.pool())
    wait_until(lambda: any(each != pool and has_children(each) for each in project.pools()))
    assert "its files have been deleted" in second(VERSION)
    assert first(VERSION) == "large"


@pytest.mark.parametrize("clean", [delete_sockets, delete_everything])
def test_with_no_proc_a_cleaner_leaves_one_pool_or_an_error(project, clean):
    """A stand-in for macOS. The newcomer has loaded already, so it comes at once."""
    blind = """
    import callq.named.joining, callq.named.folders as folders
    folders.deleted, folders.can_find_deleted = lambda root: {}, lambda: False
    """
    first, second = project.client(MODEL), project.client(blind, script="blind.py")
    assert [first(SWAP), second("0")] == [None, 0]
    clean(project)
    answer = second("; ".join([*map(str.strip, MODEL.strip().splitlines()), VERSION]))
    assert answer == "large" if clean is delete_sockets else "have been deleted" in answer
    assert (len(project.pools()), first(VERSION)) == (1, "large")


def test_a_newcomer_with_other_code_still_gets_another_pool_after_a_cleaner(project):
    old = project.client()
    assert old("q.submit(lib.code).result()") == ["old", "old"]
    delete_everything(project)
    project.write("helper.py", 'CODE = "new"')
    first, second = project.client(), project.client()
    assert first("q.submit(lib.code).result()") == ["old", "new"]
    assert first.pids() == second.pids() != old.pids()


def test_a_file_that_is_written_anew_unchanged_does_not_split_the_pool(project):
    first = project.client()
    first("q.submit(lib.code).result()")
    for name in ("lib.py", "helper.py"):
        (copy := project.path / "copy").write_bytes((project.path / name).read_bytes())
        copy.replace(project.path / name)
    assert project.client().pids() == first.pids()


def test_a_swap_holds_for_a_client_that_was_idle_while_the_pool_died_and_freed_it(project):
    source = """
    class Brief(lib.Model):
        def __del__(self):
            lib.note("freed")
    """
    idle = project.client(MODEL + source)
    kill(idle.pool())
    admin = project.client(MODEL + source)
    admin('q.swap(model, Brief, "large").result()')
    pool = admin.pool()
    admin.end()
    wait_until(lambda: "freed" in project.notes())
    kill(pool)
    assert idle(VERSION) == "large"


class TestFullFolder:
    SOURCE = """
    import contextlib, subprocess
    filler = os.environ["TMPDIR"] + "/filler"
    def fill():
        with contextlib.suppress(OSError), open(filler, "ab") as file:
            file.write(bytes(4 << 20))
    def newcomer():
        code = "import tempfile; tempfile.gettempdir(); import callq, lib\\nif 1:" + sys.argv[1]
        ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        return ended.stdout.strip() or ended.stderr
    """

    @pytest.fixture
    def client(self, project):
        if os.geteuid():
            unavailable("only root can mount")
        mount = 'mount -t tmpfs -o size=1m none "$TMPDIR"; exec "$@"'
        project.prefix = [require("unshare"), "--mount", "sh", "-ec", mount, "-"]
        project.env["TEMP"] = str(project.path)  # where `tempfile` turns when the first is full
        asks = f"{MODEL}    print({VERSION}, q.submit(lib.code).result()[1])"
        return project.client(self.SOURCE + MODEL, asks)

    def test_a_newcomer_joins_and_a_swap_outlasts_the_pools_process(self, client):
        client(f"{VERSION}; fill(); {SWAP}")
        client("q.submit(lambda: __import__('numpy').__name__).result()")  # too much to record
        assert client("newcomer()") == "large old"
        kill(client.pool())
        wait_until(lambda: "was killed" in client.output)
        assert client(VERSION) == "large"
        assert client("os.remove(filler); newcomer()") == "large old"

    def test_code_that_could_not_be_recorded_still_counts(self, project, client):
        client(f"{VERSION}; {SWAP}; fill()")
        client("q.submit(lambda: (__import__('numpy').__name__, lib.code())).result()")
        project.write("helper.py", 'CODE = "new"')
        assert "No space left" in client("newcomer()")

    def test_a_swap_that_cannot_be_recorded_raises_and_changes_nothing(self, client):
        client(f"{VERSION}; fill()")
        error = client('q.swap(model, lib.Model, "large", bytes(1 << 19)).result()')
        assert error.startswith("CallqError") and "No space left" in error
        assert client(VERSION) == "small"


def test_under_the_temporary_folder_of_a_mac_the_socket_has_room(project, tmp_path_factory):
    """A stand-in: no /proc, and a TMPDIR of 48 bytes."""
    mac = """
        import os
        isdir = os.path.isdir
        os.path.isdir = lambda path: not str(path).startswith("/proc") and isdir(path)
    """
    project.write("sitecustomize.py", mac)
    project.env["PYTHONPATH"] = str(project.path)
    folder = f"/tmp/{os.urandom(22).hex()}"[:48]
    use = 'tempfile.tempdir = {!r}; callq.TaskQueue(1, name="a").submit(abs, -1).result()'
    client = project.client("import tempfile")
    try:
        assert client(use.format(folder)) == 1
        assert "set TMPDIR to a shorter path" in client(use.format(f"{folder}/{'x' * 40}"))
    finally:
        shutil.rmtree(folder)
