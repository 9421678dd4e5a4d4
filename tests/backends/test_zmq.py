"""What is particular to the local zmq backend."""

import subprocess
import tempfile

import pytest
from support import require, run_script, script_command, unavailable


def test_a_full_temporary_folder_is_named(tmp_path):
    source = """
        import callq
        with callq.TaskQueue(1, backend="zmq") as q:
            print(q.submit(int).exception())
    """
    private = [require("unshare"), "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=200k tmpfs /mnt && TMPDIR=/mnt exec "$@"'
    if subprocess.run([*private, mount, "-", "true"], capture_output=True).returncode:
        unavailable("cannot make a mount namespace")
    shown = subprocess.check_output([*private, mount, "-", *script_command(tmp_path, source)])
    assert b"No space left on device in /mnt/callq-" in shown


@pytest.mark.parametrize("what", ["callq-*/queue", "callq-*", ""])
def test_workers_are_replaced_after_a_cleaner_has_deleted_the_sockets(tmp_path, what):
    source = f"""
        import callq, os, tempfile
        with callq.TaskQueue(2, backend="zmq") as q:
            q.ready().result()
            kept = q.options(worker=1).submit(os.getpid).result()
            assert os.system("rm -r $TMPDIR/{what}") == 0
            assert q.options(worker=0).submit(os._exit, 1).exception().exitcode == 1
            assert q.options(worker=0).submit(abs, -1).result(30) == 1
            assert q.options(worker=1).submit(os.getpid).result() == kept
        assert os.listdir(tempfile.gettempdir()) == []
    """
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket
        run_script(tmp_path, source, env={"TMPDIR": folder})


@pytest.mark.slow
def test_a_worker_ends_quietly_while_a_thread_is_still_reporting(tmp_path):
    source = """
        import callq, threading
        def chatter():
            reporter = callq.current()._reporter
            def report():
                while True:
                    reporter.report(callq.wire.messages.TIDYING, None)
            threading.Thread(target=report, daemon=True).start()
        for _ in range(3):
            with callq.TaskQueue(2, backend="zmq") as q:
                [future.result() for future in q.broadcast(chatter)]
    """
    assert run_script(tmp_path, source).stderr == ""
