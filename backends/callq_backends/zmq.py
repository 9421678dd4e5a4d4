"""Workers dial a ZeroMQ ROUTER: over ipc on this machine, or over TCP from anywhere."""

import os
from typing import TYPE_CHECKING, cast

from callq.backend import Backend
from callq.plugins import hookimpl
from callq_backends import posix_only  # noqa: F401
from callq_backends.zeromq.ipc import IpcBackend

if TYPE_CHECKING:
    from callq_backends.launchers import Launcher


@hookimpl
def callq_backend(name: str) -> Backend:
    return ZmqBackend()


class ZmqBackend(IpcBackend):
    """Local unless given `listen` or `launcher`. docs/clusters.md describes the parameters."""

    # Over TCP, once the queue has been made: what to give `callq worker`.
    address: str
    key_file: str | os.PathLike[str] | None

    def __new__(
        cls,
        listen: str | None = None,
        *,
        key_file: str | os.PathLike[str] | None = None,
        launcher: "Launcher | None" = None,
        advertise: str | None = None,
        liveness: float = 20.0,
    ) -> "ZmqBackend":
        if listen is None and launcher is None:
            if key_file is not None or advertise is not None:
                raise ValueError("key_file and advertise are for TCP: give listen or launcher too")
            return super().__new__(cls)
        from callq_backends.zeromq.tcp import TcpBackend

        ZmqBackend.register(TcpBackend)
        return cast(ZmqBackend, TcpBackend(listen, key_file, launcher, advertise, liveness))
