"""Where named pools are found, and what keeps one alive.

    <temporary folder>/callq-<user id>/<key>-<random>/
        socket  log  founding  lineage  variables  sources  state  step-<id>...

The key is a digest of the name, the parameters, the interpreter and the project's folder. Pools of
one key stand side by side when the code has changed, until the old one's clients have gone.

Three kinds of `flock` order everything, and the kernel drops each however its holder ends:

    the user's folder   held while a pool is chosen, started or removed, so only one process does
    a pool's folder     shared by its clients and their forks: the pool stays while any has it
    its log             held by the pool's process, and so shows whether that is running
"""

import fcntl
import os
import shutil
import socket
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from callq import children
from callq.errors import CallqError


def users_folder() -> Path:
    return Path(tempfile.gettempdir(), f"callq-{os.geteuid()}").absolute()


def check(root: Path) -> bool:
    """Returns whether it exists. Raises if anyone else could have put something there."""
    try:
        status = root.lstat()
    except FileNotFoundError:
        return False
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise CallqError(
            f"{root} must be a folder that belongs to this user and is closed to all others; "
            "remove it, or set TMPDIR to another place"
        )
    return True


class Lock:
    """An open file or folder, which can be locked."""

    def __init__(self, path: Path, flags: int = os.O_RDONLY) -> None:
        self.descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)

    def take(self, how: int = fcntl.LOCK_EX) -> None:
        fcntl.flock(self.descriptor, how)

    def release(self) -> None:
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        if (descriptor := self.descriptor) >= 0:
            self.descriptor = -1
            os.close(descriptor)


@contextmanager
def _locked(path: Path) -> Iterator[Lock]:
    """Raises BlockingIOError if anyone else has a lock on it."""
    with children.no_forks:
        lock = children.private(Lock(path))
    try:
        lock.take(fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield lock
    finally:
        lock.close()


def _is_held(path: Path) -> bool:
    try:
        with _locked(path):
            return False
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True


@contextmanager
def turn(root: Path) -> Iterator[None]:
    """Hold the user's folder. It is made for this, and removed afterwards if it is empty."""
    while True:
        with ExitStack() as held:
            with suppress(FileExistsError):
                root.mkdir(0o700)
            try:
                check(root)
                lock = held.enter_context(_locked(root))
                if not (check(root) and os.path.samestat(os.fstat(lock.descriptor), root.lstat())):
                    continue
            except FileNotFoundError:  # whoever had the last turn has removed it
                continue
            except BlockingIOError:  # under gevent, waiting in `flock` could stop its holder too
                time.sleep(0.005)
                continue
            held.callback(_remove_if_empty, root)
            yield
            return


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


class Folder:
    """One pool's."""

    def __init__(self, path: Path) -> None:
        self.path, self.log, self.sources = path, path / "log", str(path / "sources")
        self.founding, self.lineage = path / "founding", path / "lineage"
        self.variables = path / "variables"

    def is_running(self) -> bool:
        return _is_held(self.log)

    def is_in_use(self) -> bool:
        return _is_held(self.path)

    def lease(self) -> Lock:
        """Keep the pool alive until this is closed, here and in every fork."""
        (lock := Lock(self.path)).take(fcntl.LOCK_SH)
        return lock

    def remove(self) -> None:
        """It is renamed first, since its process may be about to save something there."""
        with suppress(OSError):
            shutil.rmtree(self.path.rename(self.path.with_suffix(".gone")), ignore_errors=True)

    def listen(self) -> socket.socket:
        (self.path / "socket").unlink(missing_ok=True)
        with self._address() as address:
            return socket.create_server(address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)

    def connect(self) -> socket.socket:
        with children.no_forks:  # a copy in a fork would hide this process's death from the pool
            end = children.private(socket.socket(socket.AF_UNIX))
        try:
            end.settimeout(None)
            with self._address() as address:
                end.connect(address)
        except BaseException:
            end.close()
            raise
        return end

    @contextmanager
    def _address(self) -> Iterator[str]:
        """A socket's path may have only about 100 bytes. Linux has a short way to any folder."""
        folder = Lock(self.path)
        try:
            short = f"/proc/self/fd/{folder.descriptor}"
            yield f"{short if os.path.isdir(short) else self.path}/socket"
        finally:
            folder.close()


def sweep(root: Path) -> list[Folder]:
    """During a `turn`: remove the folders of pools that have died unused, and return the rest."""
    kept = []
    for folder in map(Folder, sorted(filter(Path.is_dir, root.iterdir()))):
        if folder.is_running() or folder.is_in_use():
            kept.append(folder)
        else:
            folder.remove()
    return kept
