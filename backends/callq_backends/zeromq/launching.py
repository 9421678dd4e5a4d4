"""The thread that calls a launcher, so that a slow `sbatch` never holds up scheduling."""

import logging
import threading
from collections.abc import Callable

from callq.errors import describe
from callq_backends.launchers import Command, Launcher, Running

_POLL_SECONDS = 0.1


class Launching:
    """Starts the commands that are wanted, and stops the rest. Each is known by its token."""

    def __init__(self, launcher: Launcher, on_failure: Callable[[str, str], None]) -> None:
        self._launcher, self._on_failure = launcher, on_failure
        self._wanted: dict[str, Command] = {}
        self._awaited: set[str] = set()  # launches that have not connected, and so are polled
        self._running: dict[str, Running] = {}
        self._changed = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="callq-launcher", daemon=True)
        self._thread.start()

    def start(self, command: Command) -> None:
        self._awaited.add(command.token)
        self._wanted[command.token] = command
        self._changed.set()

    def stop_watching(self, token: str) -> None:
        self._awaited.discard(token)

    def stop(self, token: str) -> None:
        self._awaited.discard(token)
        self._wanted.pop(token, None)
        self._changed.set()

    def close(self) -> None:
        self._closing = True
        self._changed.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closing:
            self._changed.wait(_POLL_SECONDS if self._awaited else None)
            self._changed.clear()
            for token in [token for token in self._running if token not in self._wanted]:
                self._stop(token)
            for token, command in self._wanted.copy().items():
                if token in self._awaited and not self._closing:
                    self._start_or_poll(command)
        for token in list(self._running):
            self._stop(token)

    def _start_or_poll(self, command: Command) -> None:
        try:
            if command.token not in self._running:
                self._running[command.token] = self._launcher.start(command)
            why = self._running[command.token].ended()
        except BaseException as error:  # even sys.exit, or every launch would wait for ever
            why = describe(error)
        if why is not None:
            self._awaited.discard(command.token)
            self._on_failure(command.token, why)

    def _stop(self, token: str) -> None:
        try:
            self._running.pop(token).stop()
        except BaseException:
            logging.getLogger("callq").exception("%r could not stop a launch", self._launcher)
