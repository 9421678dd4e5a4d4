"""Finding the pool that a client belongs to, and starting its process if that is not running."""

import fcntl
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from callq import _compat, children
from callq.backend import WORKER_VARIABLE
from callq.errors import CallqError
from callq.named import folders, state
from callq.named.folders import Folder, Lock
from callq.named.messages import Hello, Line, Plan, Step
from callq.shipping import sources
from callq.shipping.changes import digest
from callq.wire.messages import PROTOCOL
from callq.wire.notices import Reply

_PATIENCE = 10.0  # for a dying pool's process to let go of its folder

# It forks at once, so that it is nobody's child: a web server reaps its own, and may take their
# exit codes for its workers'. Nothing here is text from the user: that comes as arguments.
_BOOT = (
    "import os, sys; os.fork() and os._exit(0); sys.path += sys.argv[3:]; "
    "from callq.named.server import main; main(*sys.argv[1:3])"
)


class Membership:
    def __init__(self, plan: Plan, initializer: bytes) -> None:
        self.failure: Reply | None = None  # why there is no initializer
        interpreter = sys.prefix, os.path.realpath(sys.executable), sys.version, sys.flags.optimize
        parameters = plan._replace(name=plan.name.casefold(), variables=())
        variables = [sorted(each.items()) for each in plan.variables]
        self._plan, self._project = plan, os.getcwd()
        whole = PROTOCOL, interpreter, self._project, parameters, variables, initializer
        self._key = digest(ascii(whole).encode()).hex()
        self._sources = sources.loaded()  # now, while they are the files that were imported
        self._folder: Folder | None = None
        self._lease: Lock | None = None

    def join(self, first: Step, hello: Hello) -> tuple[Line, list[Any]]:
        """Returns the line, and what the pool has said on it so far."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            with folders.turn(root := folders.users_folder()):
                folder = self._choose(root, first)
                if is_ours := not folder.is_running():
                    _start(folder)
            line = None
            try:
                line = Line(folder.connect())
                return line, line.ask(hello)
            except (EOFError, OSError) as error:
                if line is not None:
                    line.socket.close()
                if is_ours or time.monotonic() > deadline:
                    raise CallqError(f"its process ended at once{self._last_words()}") from error
            time.sleep(0.01)

    def _choose(self, root: Path, first: Step) -> Folder:
        """A fork stays with its parent's pool, whose code it has, unless it is another user now."""
        present = folders.sweep(root)
        if self._folder is not None and any(each.path == self._folder.path for each in present):
            return self._folder
        key = self._key if self.failure is None else "failed"
        for folder in (each for each in present if each.path.name.startswith(self._key)):
            with suppress(FileNotFoundError):
                if self.failure is None and sources.agree(
                    sources.read(folder.sources), self._sources
                ):
                    break
        else:
            (path := root / f"{key}-{os.urandom(4).hex()}").mkdir(0o700)
            state.write(path / "plan", [[self._plan, self._project, first, self.failure]])
            Path((folder := Folder(path)).sources).touch()
        sources.append(folder.sources, set(self._sources) - sources.read(folder.sources))
        if self._lease is not None:
            self._lease.close()
        # A task that uses its own pool must not keep it alive.
        self._folder, self._lease = (
            folder,
            None if folder.sources == sources.RECORD else folder.lease(),
        )
        return folder

    def note_imports(self) -> None:
        """A set-up may bring code from modules that were imported after the queue was made."""
        self._sources += (new := sources.loaded(self._sources))
        if self._folder is not None:
            sources.append(self._folder.sources, new)

    def describe_death(self, pid: int) -> str:
        how = f"died{words}" if (words := self._last_words()) else "was killed"
        return f"the process of the pool {self._plan.name!r} (pid {pid}) {how}"

    def _last_words(self) -> str:
        with suppress(OSError):
            if self._folder and (text := self._folder.log.read_text(errors="replace").strip()):
                return f". Its last lines on stderr:\n{text[-4000:]}"
        return ""

    def leave(self) -> None:
        if self._lease is not None:
            self._lease.close()
        with suppress(CallqError, OSError):  # if the pool was killed, its last client tidies up
            if self._folder is not None and not self._folder.is_running():
                with folders.turn(root := self._folder.path.parent):
                    folders.sweep(root)


def _start(folder: Folder) -> None:
    """It is given a socket that already listens, so that nobody has to wait for one to appear."""
    command = [sys.executable, *_compat.interpreter_flags(), "-P", "-c", _BOOT, str(folder.path)]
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
