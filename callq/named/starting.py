"""Starting a pool's process."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

from callq import _compat, children
from callq.backend import WORKER_VARIABLE
from callq.named.folders import Folder
from callq.shipping import sources

# The process forks at once, so that it is no client's child: a web server reaps its children, and
# may take their exit codes for its workers'. It stays only if it can lock its stderr, the log.
# Nothing here is text from the user: that comes as arguments.
_BOOT = """
import fcntl, os, sys
if os.fork():
    os._exit(0)
try:
    fcntl.lockf(2, fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError:
    sys.exit(0)
finally:
    os.write(1, b"%d\\n" % os.getpid())
os.ftruncate(2, 0)
os.lseek(2, 0, 0)
os.dup2(0, 1)
sys.path += sys.argv[4:]
from callq.named.server import main
main(*sys.argv[1:4])
"""


def start(folder: Folder) -> None:
    """Returns once some process has the lock on the log."""
    files = folder.record.fileno(), folder.state.fileno()
    arguments = str(folder.path), *map(str, files), *map(os.path.abspath, sys.path)
    with children.spawn(
        [children.python(), *_compat.interpreter_flags(), "-P", "-c", _BOOT, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=folder.log,
        pass_fds=files,
        env={**os.environ, WORKER_VARIABLE: "1", sources.VARIABLE: str(folder.path)},
    ) as starter:
        assert starter.stdout is not None
        pid = int(starter.stdout.readline() or 0)
    if pid and _is_ours(pid):
        threading.Thread(target=_reap, args=[pid], name="callq-reaper", daemon=True).start()


def _is_ours(pid: int) -> bool:
    """Whether `pid` is a live child, as an orphan is of a container's first process. Reaps it."""
    with suppress(ChildProcessError):
        return not os.waitpid(pid, os.WNOHANG)[0]
    return False


def _reap(pid: int) -> None:
    while _is_ours(pid):  # under gevent, waiting in the kernel would stop every greenlet
        time.sleep(0.5)
