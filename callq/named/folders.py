"""Where named pools are found, and what keeps one alive.

    <temporary folder>/callq-<user id>/<key>-<number>/
        record  state  log  socket

The key is a digest of the name, the parameters, the interpreter and the project's folder. Pools of
one key stand side by side when the code has changed, until the old one's clients have gone.

The pool and each of its clients keep the files open, so a cleaner can take only their names. On
Linux a newcomer then finds them among other processes' descriptors. Elsewhere it finds only the
socket, which the pool puts back, and raises rather than start a second pool.

The kernel drops each of the two locks however its holder ends. No client waits for a lock that
another holds, since that client may be stopped.

    the record   shared by the clients and their forks, as a lease. Whoever gets it alone may end
                 the pool, which is done by emptying the record.
    the log      held by the pool's process, and so shows whether that is running
"""

import fcntl
import os
import shutil
import socket
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import TypeAlias

from callq.errors import CallqError
from callq.named import sockets

FILES = "record", "state", "log"
Deleted: TypeAlias = Mapping[str, str]  # by a deleted file's name: a path that still opens it

_GONE = " (deleted)"  # how Linux ends the link to such a file
_ADVICE = "set TMPDIR to a shorter path"


def temporary_folder() -> Path:
    """As `tempfile` chooses it, except that one which is full or missing is not passed over."""
    named = [os.environ.get(name) for name in ("TMPDIR", "TEMP", "TMP")]
    usual = [*map(os.path.abspath, filter(None, named)), "/tmp", "/var/tmp", "/usr/tmp"]
    if tempfile.tempdir and (chosen := os.fsdecode(tempfile.tempdir)) not in (*usual, os.getcwd()):
        usual.insert(0, chosen)
    for path in usual:
        if os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK | os.X_OK):
            return Path(path).resolve()
    return Path.cwd()


def users_folder(temporary: Path) -> Path:
    return temporary / f"callq-{os.geteuid()}"


def check(root: Path) -> bool:
    """Returns whether the folder exists. Raises if another user could have written to it."""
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


def make(path: Path) -> None:
    """Make a pool's folder, and the user's folder around it."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    check(path.parent)
    path.mkdir(0o700, exist_ok=True)


def listed(root: Path) -> list[str]:
    with suppress(FileNotFoundError):
        return sorted(path.name for path in root.iterdir() if path.is_dir()) if check(root) else []
    return []


def can_find_deleted() -> bool:
    return os.path.isdir("/proc/self/fd")


def deleted(root: Path) -> dict[str, Deleted]:
    """By a pool's folder: the files that were deleted from it, and that some process has open."""
    found: dict[str, dict[str, str]] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.path.samefile(process / "ns/mnt", "/proc/self/ns/mnt"):  # else its /tmp differs
                for name, files in _deleted_by(process, root).items():
                    # A pool with an empty record has ended.
                    if "record" not in files or os.path.getsize(files["record"]):
                        found.setdefault(name, {}).update(files)
    return dict(found)


def _deleted_by(process: Path, root: Path) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {}
    for number in os.listdir(process / "fd"):
        with suppress(OSError):
            target = os.readlink(link := f"{process}/fd/{number}")
            if target.startswith(f"{root}/") and target.endswith(_GONE):
                file = Path(target.removesuffix(_GONE))
                found.setdefault(file.parent.name, {})[file.name] = link
    return found


def _open(path: Path, others: Deleted) -> FileIO:
    try:
        return FileIO(path, "r+")
    except FileNotFoundError:
        if path.name not in others:
            raise
    file = FileIO(others[path.name], "r+")
    # That descriptor may have been reused since, and it may be another user's.
    is_same = os.readlink(f"/proc/self/fd/{file.fileno()}") == f"{path}{_GONE}"
    if not is_same or os.fstat(file.fileno()).st_uid != os.geteuid():
        file.close()
        raise FileNotFoundError(path)
    return file


def _try_lock(file: FileIO, how: int) -> bool:
    try:
        fcntl.flock(file, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Folder:
    """One pool's open files."""

    def __init__(self, path: Path, record: FileIO, state: FileIO, log: FileIO) -> None:
        self.path, self.record, self.state, self.log = path, record, state, log
        self._lease: FileIO | None = None  # the record again, since a lock belongs to an opening
        self._socket_file: int | None = None

    @classmethod
    def open(cls, path: Path, others: Deleted) -> "Folder":
        """Raises FileNotFoundError."""
        with ExitStack() as opened:
            files = [opened.enter_context(_open(path / name, others)) for name in FILES]
            (folder := cls(path, *files))._lease = _open(path / "record", others)
            opened.pop_all()
        return folder

    @classmethod
    def create(cls, path: Path) -> "Folder":
        make(path)
        for name in FILES:
            (path / name).touch(0o600)
        return cls.open(path, {})

    def close(self) -> None:
        for file in filter(None, (self._lease, self.record, self.state, self.log)):
            file.close()

    def is_same(self, path: Path) -> bool:
        """Whether this is the pool that has that folder now."""
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self.record.fileno()), (path / "record").stat())
        return path == self.path

    @property
    def has_ended(self) -> bool:
        return not os.fstat(self.record.fileno()).st_size

    @property
    def is_nameless(self) -> bool:
        return not all(os.fstat(file.fileno()).st_nlink for file in (self.record, self.state))

    def is_running(self) -> bool:
        try:
            os.lockf(self.log.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
        return False

    def read_log_tail(self) -> str:
        start = max(os.fstat(self.log.fileno()).st_size - 4000, 0)
        return os.pread(self.log.fileno(), 4000, start).decode(errors="replace").strip()

    # The lease.

    def take_lease(self) -> bool:
        """Keep the pool alive until the lease is closed in every fork. False if it has ended."""
        assert self._lease is not None
        for _ in range(200):  # an exclusive lock is brief, unless its holder is stopped
            if _try_lock(self._lease, fcntl.LOCK_SH):
                return not self.has_ended
            time.sleep(0.005)
        return False

    def drop_lease(self) -> None:
        if self._lease is not None:
            self._lease.close()

    def is_in_use(self) -> bool:
        """Whether a client holds the lease. Also true while another newcomer is asking this."""
        if is_free := _try_lock(self.record, fcntl.LOCK_EX):
            fcntl.flock(self.record, fcntl.LOCK_UN)
        return not is_free

    @contextmanager
    def once_unused(self) -> Iterator[None]:
        fcntl.flock(self.record, fcntl.LOCK_EX)
        yield
        fcntl.flock(self.record, fcntl.LOCK_UN)

    def end_if_unused(self) -> bool:
        """Returns whether the pool was ended. No client can then find or join it."""
        if not _try_lock(self.record, fcntl.LOCK_EX):
            return False
        self.record.truncate(0)
        if self.is_same(self.path):
            remove(self.path)
        fcntl.flock(self.record, fcntl.LOCK_UN)
        return True

    # The socket.

    def listen(self) -> socket.socket:
        make(self.path)
        (self.path / "socket").unlink(missing_ok=True)
        end = sockets.listen(self.path / "socket", _ADVICE)
        if hasattr(os, "O_PATH"):  # an open descriptor lets /proc find the socket if it is deleted
            self._socket_file = os.open(self.path / "socket", os.O_PATH)
        return end


def remove(path: Path) -> None:
    """Rename the folder first, so that its name is free at once and nobody sees it half empty."""
    with suppress(OSError):
        shutil.rmtree(path.rename(path.with_name(f"{os.urandom(8).hex()}.gone")))
    with suppress(OSError):
        path.parent.rmdir()


def connect(path: Path, others: Deleted) -> socket.socket:
    return sockets.connect(Path(others.get("socket") or path / "socket"), _ADVICE)
