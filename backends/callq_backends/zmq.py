"""Workers dial a ZeroMQ ROUTER."""

from callq.backend import Backend
from callq.plugins import hookimpl
from callq_backends.zeromq.ipc import IpcBackend


@hookimpl
def callq_backend(name: str) -> Backend:
    return IpcBackend()
