"""Finding the pool that a client belongs to, and starting its process if that is not running."""

import fcntl
import logging
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from callq import _compat, children
from callq.backend import WORKER_VARIABLE
from callq.errors import CallqError
from callq.named import folders, state
from callq.named.folders import Folder, Lock
from callq.named.history import History
from callq.named.line import Line
from callq.named.messages import Founding, Plan
from callq.shipping import sources
from callq.shipping.environment import OF_THE_SESSION
from callq.shipping.objects.changes import digest
from callq.wire.messages import PROTOCOL

_PATIENCE = 10.0  # for a dying pool's process to let go of its folder
_DYING_SECONDS = 1.0  # the same, once its socket has closed

# It forks at once, so that it is nobody's child: a web server reaps its own, and may take their
# exit codes for its workers'. Nothing here is text from the user: that comes as arguments.
_BOOT = (
    "import os, sys; os.fork() and os._exit(0); sys.path += sys.argv[3:]; "
    "from callq.named.server import main; main(*sys.argv[1:3])"
)


class Membership:
    def __init__(self, plan: Plan, initializer: bytes) -> None:
        self._plan, self._project = plan, os.getcwd()
        self._key = _key(plan, self._project, initializer)
        self._sources = sources.loaded()  # now, while they are the files that were imported
        self._lineage, self._variables = _lineage(), _variables()
        self._folder: Folder | None = None
        self._lease: Lock | None = None
        self._gone_by = 0.0  # when a pool that was seen to die will have let go of its folder

    def join(self, history: History) -> tuple[Line, list[Any]]:
        """Returns the line, and what the pool has said on it so far."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            with folders.turn(root := folders.users_folder()):
                folder = self._find(root, history) or self._found(root, history)
                self._enter(folder)
                if is_ours := not folder.is_running():
                    _start(folder)
            try:
                with ExitStack() as on_failure:
                    line = Line(on_failure.enter_context(folder.connect()))
                    said = line.ask(history.hello())
                    on_failure.pop_all()
                    return line, said
            except (EOFError, OSError) as error:
                if is_ours or time.monotonic() > deadline:
                    raise CallqError(f"its process ended at once{self._last_words()}") from error
            time.sleep(0.01)

    def _find(self, root: Path, history: History) -> Folder | None:
        """A fork stays with its parent's pool, whose code it has, unless it is another user now."""
        present = folders.sweep(root)
        if self._folder is not None and any(each.path == self._folder.path for each in present):
            return self._folder
        named = [each for each in present if each.path.name.startswith(self._key)]
        in_use = [each for each in named if each.is_in_use()]
        left = [each for each in named if each not in in_use and self._is_kin(each)]
        changes: list[str] = []
        for folder in (*in_use, *left) if history.failure is None else ():
            change = sources.difference(folder.sources, self._sources, self._differing(folder))
            if change is None:
                return folder
            changes += [change] if folder in in_use else []
        if changes:
            logging.getLogger("callq").warning(
                "starting another pool named %r, because %s has changed",
                self._plan.name,
                changes[0],
            )
        return None

    def _differing(self, folder: Folder) -> set[str]:
        try:
            (theirs,) = state.read(folder.variables)
        except FileNotFoundError:  # its founder died while making it
            theirs = {}
        names = {name for name, _ in theirs.items() ^ self._variables.items()}
        return names if all(map(OF_THE_SESSION.fullmatch, names)) else names | {sources.EVERY}

    def _is_kin(self, folder: Folder) -> bool:
        with suppress(FileNotFoundError):
            return folder.lineage.read_bytes() == self._lineage
        return False

    def _found(self, root: Path, history: History) -> Folder:
        """A pool that can start no worker is found by nobody else."""
        key = self._key if history.failure is None else "failed"
        (folder := Folder(root / f"{key}-{os.urandom(4).hex()}")).path.mkdir(0o700)
        founding = Founding(self._plan, self._project, history.initializer, history.failure)
        try:
            state.write(folder.founding, founding)
            folder.lineage.write_bytes(self._lineage)
            state.write(folder.variables, self._variables)
            sources.begin(folder.sources, self._sources)
        except OSError:
            folder.remove()
            raise
        return folder

    def _enter(self, folder: Folder) -> None:
        sources.append(folder.sources, self._sources)
        # A task that uses its own pool must not keep it alive.
        lease = None if folder.sources == sources.RECORD else folder.lease()
        self._folder, self._lease, earlier = folder, lease, self._lease
        if earlier is not None:
            earlier.close()

    def note_imports(self) -> None:
        """A set-up may bring code from modules that were imported after the queue was made."""
        self._sources += (new := sources.loaded(self._sources))
        if self._folder is not None:
            sources.append(self._folder.sources, new)

    def note_death(self, pid: int) -> str:
        """Returns what is known of it."""
        self._gone_by = time.monotonic() + _DYING_SECONDS
        how = f"died{words}" if (words := self._last_words()) else "was killed"
        return f"the process of the pool {self._plan.name!r} (pid {pid}) {how}"

    def _last_words(self) -> str:
        with suppress(OSError):
            if self._folder and (text := self._folder.log.read_text(errors="replace").strip()):
                return f". Its last lines on stderr:\n{text[-4000:]}"
        return ""

    def leave(self) -> None:
        """If the pool was killed, its last client tidies up."""
        if self._lease is not None:
            self._lease.close()
        if (folder := self._folder) is None:
            return
        with suppress(CallqError, OSError):
            # A dying process lets go of its socket a moment before it lets go of its log.
            while folder.is_running():
                if folder.is_in_use() or time.monotonic() >= self._gone_by:
                    return
                time.sleep(0.01)
            with folders.turn(root := folder.path.parent):
                folders.sweep(root)


def _key(plan: Plan, project: str, initializer: bytes) -> str:
    interpreter = sys.prefix, os.path.realpath(children.python()), sys.version, sys.flags.optimize
    parameters = plan._replace(name=plan.name.casefold(), variables=())
    variables = [sorted(each.items()) for each in plan.variables]
    whole = PROTOCOL, interpreter, project, parameters, variables, initializer
    return digest(ascii(whole).encode()).hex()


def _variables() -> dict[str, bytes]:
    """Digests, since a value may be a secret."""
    return {name: digest(os.fsencode(value)) for name, value in os.environ.copy().items()}


def _lineage() -> bytes:
    """The same for a web process and the one that its server starts in its place.

    Only such a one may take over a pool that has no client left. A program that is started anew
    must load everything anew, since its settings or its model's file may have changed.
    """
    parent = os.getppid()
    try:
        is_served = os.path.samefile("/proc/self/exe", f"/proc/{parent}/exe")
        starter: object = parent if is_served else os.getpid()
    except OSError:  # the parent is root, or there is no /proc; a shell makes a group for each run
        starter = parent, os.getpgrp()
    return digest(ascii((starter, sys.argv, sorted(os.environ.copy().items()))).encode())


def _start(folder: Folder) -> None:
    """It is given a socket that already listens, so that nobody has to wait for one to appear."""
    command = [children.python(), *_compat.interpreter_flags(), "-P", "-c", _BOOT, str(folder.path)]
    with children.no_forks, folder.listen() as listener, folder.log.open("wb") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        starter = children.spawn(
            [*command, str(listener.fileno()), *map(os.path.abspath, sys.path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            pass_fds=[listener.fileno()],
            env={**os.environ, WORKER_VARIABLE: "1", sources.VARIABLE: folder.sources},
        )
    starter.wait()
