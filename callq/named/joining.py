"""Finding the pool that a client belongs to, and starting its process if that is not running.

A client looks for pools with its key, and joins one whose recorded code and environment match its
own: it takes the lease, connects and says `Hello`. If none matches, it creates a pool's folder.

No step waits for another client, which may be stopped. A new folder is made under a draft name, and
one `rename` decides between clients that found no pool. Any client can start the pool's process,
and of the processes started, the one that gets the lock on the log stays.
"""

import errno
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import count
from pathlib import Path
from typing import Any

from callq import children
from callq.backend import Backend
from callq.errors import CallqError, describe
from callq.named import folders, sockets, starting
from callq.named.connection import Connection
from callq.named.endpoint import Endpoint, Handshake
from callq.named.folders import Deleted, Folder
from callq.named.history import History
from callq.named.messages import Founding, Imported, Plan, Refusal, Welcome
from callq.named.record import Record
from callq.named.state import FOUNDING, Index, State
from callq.shipping import sources
from callq.shipping.objects.fingerprints import digest
from callq.shipping.sources import Source
from callq.wire.messages import PROTOCOL
from callq.wire.requests import SetUp, Swap

_ANSWER_SECONDS = 30.0  # for a pool's process to answer
_DYING_SECONDS = 1.0  # for a pool whose socket has closed to unlock its log
_SEARCH_SECONDS = 0.5  # between searches for a socket that has been deleted
_MOST_ROUNDS = 50
_ABANDONED_SECONDS = 600.0  # after which a draft folder counts as abandoned

# Variables that shells and process managers set anew for each command, terminal or process.
_SESSION_VARIABLES = {"_", "COLUMNS", "INVOCATION_ID", "LINES", "OLDPWD", "PWD", "SHLVL"}
_SESSION_PREFIXES = (
    "GUNICORN", "JOURNAL_STREAM", "LISTEN_FD", "LISTEN_PID", "MEMORY_PRESSURE", "NODE_APP",
    "NOTIFY_SOCKET", "PM2", "pm_", "SSH", "SUPERVISOR", "SYSTEMD", "TERM", "TMUX", "WATCHDOG",
    "XDG_SESSION",
)  # fmt: skip


class NamedConnection(Connection):
    def __init__(self, plan: Plan, signature: bytes, backend: Backend) -> None:
        """`signature` identifies the initializer's call, and a backend that was pickled."""
        super().__init__()
        self._name, self._backend = plan.name, backend
        self._membership = Membership(plan, signature, self._history)

    def open(self) -> None:
        folders.check(self._membership.root)

    def _join(self, on_wait: Callable[[], None]) -> Handshake:
        return self._membership.join(on_wait)

    def _explain(self, cause: Exception) -> str:
        return f"the pool {self._name!r} could not start: {describe(cause)}"

    def _on_welcome(self, welcome: Welcome) -> list[Any]:
        vars(self._backend).update(welcome.opened or {})
        return [Imported(0, self._membership.sources)]

    def _note(self, request: Any) -> list[Any]:
        if type(request) in (SetUp, Swap):
            return [Imported(0, self._membership.note_imports()), *super()._note(request)]
        return super()._note(request)

    def _on_disconnect(self) -> str:
        if self._membership.is_hidden:  # else a newcomer might start a second pool
            self._reconnect_at = 0.0
        return self._membership.note_death(self._pid)

    def _leave(self) -> None:
        self._membership.leave()


class Membership:
    def __init__(self, plan: Plan, signature: bytes, history: History) -> None:
        self._plan, self._project, self._history = plan, os.getcwd(), history
        self._key = _key(plan, self._project, signature)
        self._temporary = folders.temporary_folder()
        self.sources = sources.loaded()  # now, while they are the files that were imported
        self._lineage, self._variables = _lineage(), _variables()
        self._folder: Folder | None = None
        self._gone_by = 0.0  # when a pool that died will have unlocked its log
        self._on_wait: Callable[[], None] = lambda: None

    @property
    def root(self) -> Path:
        return folders.users_folder(self._temporary)

    @property
    def is_hidden(self) -> bool:
        """Whether a newcomer may be unable to find the pool's files unless its process runs."""
        return self._folder is not None and self._folder.is_nameless

    def join(self, on_wait: Callable[[], None]) -> Handshake:
        """A fork has its parent's code, so it joins its parent's pool, unless it changed user."""
        self._on_wait = on_wait
        if (folder := self._folder) is not None:
            is_ours = folder.path.parent == self.root and not folder.has_ended
            if is_ours and (handshake := self._greet(folder, None)):
                return handshake
            self._folder = None
            folder.close()
        for _ in range(_MOST_ROUNDS):
            seen: list[Folder] = []  # kept open, to tell a later pool of the same name apart
            try:
                if handshake := self._join_or_create(seen):
                    return handshake
            finally:
                for other in (each for each in seen if each is not self._folder):
                    other.close()
            on_wait()
            # Jitter, so that two clients do not collide again.
            time.sleep(os.urandom(1)[0] / 10_000)
        raise CallqError(f"a pool is running in {self.root}, but its files have been deleted")

    def _join_or_create(self, seen: list[Folder]) -> Handshake | None:
        """Returns None if another client created a pool meanwhile, so the search must repeat."""
        changes: list[str] = []
        for found in self._search(seen):
            by_use = [(not folder.is_running() or folder.is_in_use(), folder) for folder in found]
            for is_in_use, folder in sorted(by_use, key=lambda pair: not pair[0]):
                if handshake := self._try(folder, is_in_use, changes if is_in_use else []):
                    return handshake
        if not (folders.can_find_deleted() or self._has_missed_one(seen)):
            time.sleep(sockets.RESTORE_SECONDS)  # time for a pool to restore a deleted socket
        if self._has_missed_one(seen) or (new := self._create(seen)) is None:
            return None
        seen.append(new)
        if self._has_missed_one(seen):
            new.drop_lease()
            new.end_if_unused()
            return None
        if changes:
            message = "starting another pool named %r, because %s has changed"
            logging.getLogger("callq").warning(message, self._plan.name, changes[0])
        self._folder = new
        return self._greet(new, None)

    def _has_missed_one(self, seen: list[Folder]) -> bool:
        return any(_is_new(path, seen) for path in self._paths(folders.listed(self.root)))

    def _paths(self, names: Iterable[str]) -> list[Path]:
        """The folders with this key. A client whose initializer cannot be sent shares no pool."""
        key = self._key if self._history.failure is None else None
        return [self.root / name for name in names if name.partition("-")[0] == key]

    def _search(self, seen: list[Folder]) -> Iterator[list[Folder]]:
        """Yields this key's pools: those in the folder, and then those whose files were deleted."""
        yield _open_all(self._paths(folders.listed(self.root)), {}, seen)
        deleted = folders.deleted(self.root)
        _sweep(self.root, deleted)
        paths = self._paths(sorted({*folders.listed(self.root), *deleted}))
        yield _open_all([path for path in paths if _is_new(path, seen)], deleted, seen)

    def _try(self, folder: Folder, is_in_use: bool, changes: list[str]) -> Handshake | None:
        if not folder.is_running() and folder.end_if_unused():
            return None
        record = Record(folder.record)
        if not (is_in_use or record.lineage == self._lineage):
            return None
        handshake, change = None, self._difference(record, record.sources)
        # A task that uses its own pool must not keep it alive.
        if change is None and (str(folder.path) == sources.RECORD or folder.take_lease()):
            handshake = self._greet(folder, self._lineage)
        if handshake and (change := self._difference(record, handshake[1][0].unsaved)) is None:
            self._folder = folder
            return handshake
        if handshake:
            handshake[0].socket.close()
        folder.drop_lease()
        changes += [change] if change else []
        return None

    def _difference(self, record: Record, recorded: Iterable[Source]) -> str | None:
        names = {name for name, _ in record.variables.items() ^ self._variables.items()}
        if not all(name.startswith(_SESSION_PREFIXES) for name in names - _SESSION_VARIABLES):
            names.add(sources.EVERY)
        return sources.difference(recorded, self.sources, names)

    def _create(self, seen: list[Folder]) -> Folder | None:
        key = self._key if self._history.failure is None else f"failed{os.urandom(4).hex()}"
        taken = {folder.path for folder in seen if folder.path.exists() or not folder.has_ended}
        path = next(each for n in count() if (each := self.root / f"{key}-{n}") not in taken)
        draft = self.root / f"{os.urandom(8).hex()}.new"
        with ExitStack() as on_failure:
            on_failure.callback(folders.remove, draft)
            try:
                folder = on_failure.enter_context(closing(Folder.create(draft)))
                self._write_founding(folder)
                folder.take_lease()
                folder.path = draft.rename(path)
            except OSError as error:  # another client was first, or has just tidied up
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOENT):
                    raise
                return None
            on_failure.pop_all()
        return folder

    def _write_founding(self, folder: Folder) -> None:
        first, state = self._history.initializer, State(folder.state)
        founding = Founding(self._plan, self._project, first.settings, self._history.failure)
        state.put(FOUNDING, founding)
        steps = [] if first.setup is None else [first.setup.task.id]
        for id in steps:
            state.put(id, first)
        state.save(Index(steps, [], set(), None, []), steps)
        Record(folder.record).begin(self._lineage, self._variables, self.sources)

    def _greet(self, folder: Folder, lineage: str | None) -> Handshake | None:
        """Returns None if the pool has ended, or was left by clients of another lineage."""
        began = search_at = time.monotonic()
        was_started, deleted = False, dict[str, Deleted]()

        def wait() -> None:
            self._on_wait()
            if time.monotonic() > began + _ANSWER_SECONDS:
                raise CallqError(f"its process has not answered for {_ANSWER_SECONDS:g} s")

        while not folder.has_ended:
            if not folder.is_running():
                if was_started:
                    raise CallqError(f"its process ended{_describe_log(folder)}")
                starting.start(folder)
                was_started, search_at = True, time.monotonic() + _SEARCH_SECONDS
            with suppress(EOFError, OSError), ExitStack() as on_failure:
                end = folders.connect(folder.path, deleted.get(folder.path.name, {}))
                endpoint = Endpoint(on_failure.enter_context(end))
                received = endpoint.ask(self._history.hello(lineage), wait)
                if type(received[0]) is Refusal:
                    return None
                on_failure.pop_all()
                return endpoint, received
            wait()
            time.sleep(0.005)
            if time.monotonic() > search_at:
                deleted, search_at = folders.deleted(self.root), time.monotonic() + _SEARCH_SECONDS
        return None

    def note_imports(self) -> list[Source]:
        """A set-up may bring code from modules that were imported after the queue was made."""
        self.sources += (new := sources.loaded(self.sources))
        return new

    def note_death(self, pid: int) -> str:
        """Returns a description of the pool's death."""
        self._gone_by = time.monotonic() + _DYING_SECONDS
        tail = self._folder and _describe_log(self._folder)
        how = f"died{tail}" if tail else "was killed"
        return f"the process of the pool {self._plan.name!r} (pid {pid}) {how}"

    def leave(self) -> None:
        """If the pool was killed, its last client tidies up."""
        if (folder := self._folder) is None:
            return
        with closing(folder), suppress(OSError):
            folder.drop_lease()
            # A dying process lets go of its socket a moment before it lets go of its log.
            while folder.is_running():
                if time.monotonic() >= self._gone_by or folder.is_in_use():
                    return
                time.sleep(0.01)
            folder.end_if_unused()


def _is_new(path: Path, seen: list[Folder]) -> bool:
    return not any(folder.is_same(path) for folder in seen)


def _open_all(paths: list[Path], deleted: dict[str, Deleted], seen: list[Folder]) -> list[Folder]:
    found = []
    for path in paths:
        with suppress(FileNotFoundError):
            found.append(Folder.open(path, deleted.get(path.name, {})))
    seen += found
    return found


def _sweep(root: Path, deleted: dict[str, Deleted]) -> None:
    """Remove what is left of the pools, of any key, that have died unused."""
    for name in folders.listed(root):
        path, others = root / name, deleted.get(name, {})
        if path.suffix:  # a client is making or removing it
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    folders.remove(path)
            continue
        try:
            with closing(Folder.open(path, others)) as folder:
                if not folder.is_running():
                    folder.end_if_unused()
        except FileNotFoundError:
            _remove_remains(path, others)


def _remove_remains(path: Path, others: Deleted) -> None:
    """Remove the folder of a pool that has lost files, unless its process still answers."""
    if all((path / name).exists() for name in folders.FILES):  # a new pool has just taken its place
        return
    try:
        folders.connect(path, others).close()
    except OSError:
        if path.exists():
            folders.remove(path)


def _describe_log(folder: Folder) -> str:
    tail = folder.read_log_tail()
    return tail and f". Its last lines on stderr:\n{tail}"


def _key(plan: Plan, project: str, signature: bytes) -> str:
    """A digest of all that clients of one pool share. Short, to fit a socket's path on macOS."""
    interpreter = sys.prefix, os.path.realpath(children.python()), sys.version, sys.flags.optimize
    backend = plan.backend if isinstance(plan.backend, str) else ""  # equal objects' pickles differ
    parameters = plan._replace(name=plan.name.casefold(), backend=backend, variables=())
    variables = [sorted(each.items()) for each in plan.variables]
    whole = PROTOCOL, interpreter, project, parameters, variables, signature
    return digest(ascii(whole).encode()).hex()[:16]


def _variables() -> dict[str, str]:
    """The environment, with digests in place of values, since a value may be a secret."""
    return {name: digest(os.fsencode(value)).hex() for name, value in os.environ.copy().items()}


def _lineage() -> str:
    """A digest that a web process shares with the process that its server starts in its place.

    Only such a replacement may take over a pool that has no client left. A program that is started
    anew must load everything anew, since its settings or its model's file may have changed.
    """
    parent = os.getppid()
    try:
        is_served = os.path.samefile("/proc/self/exe", f"/proc/{parent}/exe")
        starter: object = parent if is_served else os.getpid()
    except OSError:  # the parent is root, or there is no /proc; a shell makes a group for each run
        starter = parent, os.getpgrp()
    return digest(ascii((starter, sys.argv, sorted(os.environ.copy().items()))).encode()).hex()
