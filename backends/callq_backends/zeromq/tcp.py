"""The relay over TCP: supervisors dial a `Router`, and `Launching` runs the launcher."""

import logging
import os
import selectors
import shlex
import site
import socket
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from callq.backend import Frame, Launch
from callq.children import ExitCleaner
from callq.worker import context
from callq_backends.launchers import Command, Launcher, Manual
from callq_backends.remote import addresses
from callq_backends.remote.addresses import Address
from callq_backends.remote.files import write_private
from callq_backends.remote.placement import Peer
from callq_backends.remote.relay import Relay
from callq_backends.zeromq.keys import Key
from callq_backends.zeromq.launching import Launching
from callq_backends.zeromq.router import Router


class TcpBackend(Relay):
    address: str  # the address that workers dial
    known_once_open = "address", "key_file"

    def __init__(
        self,
        listen: str | None,
        key_file: str | os.PathLike[str] | None,
        launcher: Launcher | None,
        advertise: str | None,
        liveness: float,
    ) -> None:
        super().__init__(liveness)
        self._parameters = listen, key_file, launcher, advertise, liveness
        self._launcher = Manual() if launcher is None else launcher
        if not isinstance(self._launcher, Launcher):
            raise TypeError(f"launcher must be a Launcher, such as Manual(), not {launcher!r}")
        self.launches = not isinstance(self._launcher, Manual)
        self._listen = addresses.parse(self._launcher.listen if listen is None else listen)
        self._advertise = None if advertise is None else addresses.parse(advertise)
        self.key_file = key_file
        # A worker that imports an app's module makes its backend too, which must not need the port.
        self._is_copy = context.is_importing()
        if self._is_copy:
            self._listen = Address(self._listen.host if self.launches else "127.0.0.1", 0)
        self._key = Key() if key_file is None or self._is_copy else Key.load(key_file)
        self._places: dict[int, int] = {}  # each worker index's place
        self._place_sizes: Counter[int] = Counter()  # how many workers each place has

    def __reduce__(self) -> tuple[Any, ...]:
        """For a named pool's process, which reads or makes the key itself."""
        return TcpBackend, self._parameters

    def open(self) -> None:
        self._project = os.getcwd(), _project_path()
        with ExitStack() as resources:
            self._router = Router(self._listen, self._key, self.liveness)
            resources.callback(self._router.close)
            self._local, self._public = self._addresses()
            self.address = str(self._public)
            if self.key_file is None and not (self.launches or self._is_copy):
                self._publish_key(resources)
            self._launching = Launching(self._launcher, self._on_failure)
            resources.callback(self._launching.close)
            super().open()
            for descriptor in self._router.descriptors:
                self._selector.register(descriptor, selectors.EVENT_READ)
            self._resources = resources.pop_all()

    def _addresses(self) -> tuple[Address, Address]:
        """How to reach the socket from this machine, and from others."""
        local = public = self._router.bound
        if local.is_everywhere:
            local = local._replace(host="::1" if local.is_ipv6 else "127.0.0.1")
            public = public._replace(host=socket.gethostname())
        if self._advertise is not None:
            public = self._advertise._replace(port=self._advertise.port or local.port)
        return local, public

    def _publish_key(self, resources: ExitStack) -> None:
        """Workers that are started by hand can only get a one-time key from a file."""
        folder = tempfile.mkdtemp(prefix="callq-")
        resources.callback(ExitCleaner('rm -rf -- "$1"', folder).finish)
        self.key_file = os.path.join(folder, "callq.key")
        write_private(self.key_file, self._key.text)
        command = shlex.join(["callq", "worker", self.address, "--key-file", self.key_file])
        logging.getLogger("callq").warning("start workers for this queue with: %s", command)

    def _on_failure(self, token: str, why: str) -> None:
        self._later(self._failed, token, why)

    def launch(self, launch: Launch) -> None:
        # The launcher is asked here, where an error of its own fails a launch and not the queue.
        if self.launches and launch.worker not in self._places:
            workers = range(max(launch.pool_size, launch.worker + 1))
            places = {worker: self._launcher.place(worker) for worker in workers}
            self._places, self._place_sizes = places, Counter(places.values())
        super().launch(launch)

    def _place(self, worker: int) -> int | None:
        return self._places.get(worker)

    def _start(self, token: str, launch: Launch) -> None:
        place = self._places[launch.worker]
        workers = self._place_sizes[place]
        command = Command(place, workers, self._public, self._local, self._key.text, token)
        self._launching.start(command)

    def _admit(self, peer: Peer) -> tuple[str | None, list[str]]:
        if peer.token is None:
            return None, []
        self._launching.stop_watching(peer.token)
        return self._project

    def _release(self, peer: Peer) -> None:
        if isinstance(peer.link, bytes):
            self._router.hang_up(peer.link)
        if peer.token is not None:
            self._launching.stop(peer.token)

    def _transmit(self, link: Any, pieces: list[Frame]) -> None:
        self._router.send(link, pieces)

    def _longest_wait(self) -> float:
        return self._router.longest_wait()

    def _exchange(self) -> None:
        for link, chunk in self._router.exchange():
            if chunk is None:
                self._closed(link)
                self._router.hang_up(link)  # the relay knows only of links that sent something
            else:
                self._received(link, chunk)

    def close(self) -> None:
        with self._resources:
            super().close()


def _project_path() -> list[str]:
    """Where the caller finds its own modules. The other machine brings its own installation."""
    stdlib = os.path.dirname(os.__file__)
    installed = [stdlib, *site.getsitepackages(), site.getusersitepackages()]
    entries = (Path(os.path.abspath(entry)) for entry in sys.path)
    return [
        str(entry)
        for entry in entries
        if entry.exists() and not any(map(entry.is_relative_to, installed))
    ]
