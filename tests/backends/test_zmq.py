"""What is particular to the local zmq backend."""

import subprocess

from support import require, script_command, unavailable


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
