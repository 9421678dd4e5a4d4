"""What is particular to the local zmq backend."""

import subprocess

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
